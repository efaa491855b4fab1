"""Opening a checkpoint or an export: its recipe, its family and its model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.conf.loader import Settings
from lockstep.executor.checkpoint.weights_files import read_info, read_weights
from lockstep.executor.differences import differences

from . import exported
from .data import learnt_in
from .errors import UsageError
from .family import Family
from .networks import build_model
from .plugins import names_code
from .recipe import checked, layered
from .runs import resolved
from .table import has_family

#: The sections that say what a model is, what its inputs mean, and how it speaks best.
MODEL_SECTIONS = ("model", "codec", "mel", "text", "speaker_encoder", "synthesis")
_COSYVOICE_FLAGS = "give the folder of the model that it belongs to as --pretrained."


@dataclass
class Trained:
    path: Path
    info: dict[str, Any]
    family: Family

    @classmethod
    def open(
        cls,
        path: Path,
        device: torch.device,
        config: str | None = None,
        overrides: Sequence[str] = (),
        info: dict[str, Any] | None = None,
        shard: str | Path | None = None,
    ) -> "Trained":
        """A weights file, a run's folder or an export. `config` and `overrides` are laid over its recipe.

        `shard` holds some of the stored embeddings that the model was trained on.
        """
        path = resolved(path)
        info = info or (exported.as_checkpoint(path) if path.is_dir() else describe(path))
        settings = layered(config, overrides, stored_settings(info, path))
        passed = layered(config, overrides, inherited(info, path)).values
        for section in ("model", "dataset", "codec"):
            name = (settings.values.get(section) or {}).get("name")
            if names_code(name) and (passed.get(section) or {}).get("name") != name:
                raise UsageError(
                    f"{path} was trained with your own {section} {name}. Code that a checkpoint names "
                    "is never run: pass the recipe that names it as --config."
                )
        recipe, learnt = checked(settings).model_copy(update={"hooks": []}), learnt_in(info)
        if shard is not None and "speaker_encoder" in learnt:
            learnt["speaker_encoder"] = learnt["speaker_encoder"] | {"shard": str(shard)}
        family = recipe.family(recipe, device, learnt)
        refuse_other_inputs(info, family, path)
        return cls(path, info, family)

    def model(self) -> nn.Module:
        """In eval mode, on the family's device."""
        model, path = build_model(self.family), self.path
        if path.is_dir():
            self.family.load_export(model, path)
        else:
            self.family.load(model, read_weights(path)[0], path)
        return model.to(self.family.device).eval()


def weights_file(source: Path) -> Path:
    """What --init_from stands for."""
    if not source.exists():
        raise UsageError(f"--init_from needs a weights file, and there is none at {source}. Check the path.")
    if (path := resolved(source)).is_dir():
        raise UsageError(f"{source} is an export. Give --init_from a weights file or a run's folder.")
    return path


def describe(path: Path) -> dict[str, Any]:
    if not path.is_file():
        hint = f"Name a file in it, such as {path / 'best.pt'}." if path.is_dir() else "Check the path."
        raise UsageError(f"{path} is no checkpoint file. {hint}")
    info = read_info(path)
    if not isinstance(info.get("recipe"), dict):
        raise UsageError(
            f"{path.with_suffix('.yaml')} is missing or holds no recipe, so the model cannot be rebuilt. "
            "Copy it from the run's folder together with the weights. For a CosyVoice model, "
            + _COSYVOICE_FLAGS
        )
    if not has_family(info):
        raise UsageError(
            f"{path} is a part of CosyVoice, whose code only the command line may name: {_COSYVOICE_FLAGS}"
        )
    return info


def stored_settings(info: dict[str, Any], path: Path) -> Settings:
    values = {key: value for key, value in info["recipe"].items() if key != "hooks"}
    return Settings(
        values, {(): str(path / exported.SETTINGS if path.is_dir() else path.with_suffix(".yaml"))}
    )


def inherited(info: dict[str, Any], path: Path) -> Settings:
    """What a new recipe may take over from a checkpoint: the model's sections, but no name of any code."""
    stored = stored_settings(info, path)
    kept = {key: stored.values[key] for key in MODEL_SECTIONS if isinstance(stored.values.get(key), dict)}
    if names_code(kept.get("model", {}).get("name")):
        del kept["model"]
    if names_code(kept.get("codec", {}).get("name")):
        kept["codec"] = {key: value for key, value in kept["codec"].items() if key != "name"}
    return Settings(kept, stored.places)


def refuse_other_inputs(info: dict[str, Any], family: Family, path: Path) -> None:
    if changed := differences(info.get("identity", {}), family.identity()):
        raise UsageError(f"{path} was trained on other features ({'; '.join(changed)}). Keep those settings.")
