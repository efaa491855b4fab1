"""A CosyVoice model's folder: finding it, and telling which of its parts a checkpoint is."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.executor.checkpoint.weights_files import read_weights, some_of
from lockstep.frontend.cache import cache_folder, locked
from lockstep.tools.core.errors import UsageError

from .parts import with_present_names

log = logging.getLogger("lockstep.tools")

#: By version, in the order in which `AutoModel` looks for them.
YAMLS = {1: "cosyvoice.yaml", 2: "cosyvoice2.yaml", 3: "cosyvoice3.yaml"}
#: By `--model`, the name of what speaks.
NETWORKS = {"llm": "llm", "flow": "flow", "hifigan": "hift"}

Weights = dict[str, Any]


@dataclass(frozen=True)
class Folder:
    path: Path
    version: int

    @classmethod
    def at(cls, path: Path | None) -> "Folder | None":
        """None unless it holds a whole model."""
        if path is None or _lacking(path):
            return None
        return cls(path, next(version for version, name in YAMLS.items() if (path / name).is_file()))

    @classmethod
    def named(cls, name: str, others: str = "") -> "Folder":
        """From `--pretrained`. `others` is what else that flag takes, for the message."""
        path = Path(name).expanduser()
        if not path.exists() and not path.parent.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            path = _download(name)
        if (folder := cls.at(path)) is None:
            problem = f"lacks {', '.join(_lacking(path))}" if path.is_dir() else "is no folder"
            raise UsageError(
                f"{path} {problem}. Give --pretrained {others}a CosyVoice model's folder, or a ModelScope id "
                "such as iic/CosyVoice2-0.5B."
            )
        return folder

    @property
    def yaml(self) -> Path:
        return self.path / YAMLS[self.version]

    def file(self, part: str) -> Path:
        return self.path / f"{NETWORKS[part]}.pt"

    def weights(self, part: str) -> Weights:
        return shipped(read_weights(self.file(part))[0])

    def part_of(self, weights: Weights, path: Path) -> str:
        """The part whose keys and shapes the `weights` from `path` have."""
        own, layouts = _layout(shipped(weights)), {part: _layout(self.weights(part)) for part in NETWORKS}
        part = max(NETWORKS, key=lambda each: len(own.keys() & layouts[each].keys()))
        if differing := sorted({key for key, _ in own.items() ^ layouts[part].items()}):
            raise UsageError(
                f"{path} is none of the models in {self.path}. It is nearest to {self.file(part).name}, but "
                f"differs in {some_of(differing)}. Give the folder that the run started from as --pretrained."
            )
        return part


def shipped(weights: Mapping[str, Any]) -> Weights:
    """Of a GAN, the generator under its own keys."""
    generator = {key.partition(".")[2]: weights[key] for key in weights if key.startswith("generator.")}
    return generator or dict(weights)


def _layout(weights: Weights) -> dict[str, Any]:
    return {key: tuple(getattr(value, "shape", ())) for key, value in with_present_names(weights).items()}


def _lacking(path: Path) -> list[str]:
    files = [f"{name}.pt" for name in NETWORKS.values() if not (path / f"{name}.pt").is_file()]
    return files if any((path / name).is_file() for name in YAMLS.values()) else ["cosyvoice*.yaml", *files]


def _download(model_id: str) -> Path:
    """Once for all ranks and runs. Later commands need no network, and get the same files."""
    target = cache_folder("pretrained", None) / model_id.replace("/", "--")
    with locked(target, f"downloading {model_id}"):
        if not target.is_dir():
            from modelscope.hub.snapshot_download import snapshot_download

            log.info("Downloading %s from ModelScope to %s.", model_id, target)
            staging = target.with_name(f"{target.name}.download")
            try:
                snapshot_download(model_id, local_dir=str(staging))
            except Exception as error:  # Its type depends on the version of modelscope.
                raise UsageError(
                    f"There is no folder {model_id}, and ModelScope does not give that model ({error}). "
                    "Check the name, or download the model and give its folder as --pretrained."
                ) from None
            if _lacking(staging):
                return staging
            staging.rename(target)
    return target
