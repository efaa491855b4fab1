"""Weights files: a plain state dict, and a YAML beside it that says what it is."""

import logging
import math
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from ..distributed.fsdp import cut_like
from ..errors import DamagedFile, ExecutorError
from ..files import move_aside, write_atomically

log = logging.getLogger("lockstep.executor")

FORMAT_VERSION = 1
EMA_SUFFIX = "_ema"
NUMBERED = re.compile(r"epoch_\d+_(whole|step_\d+)")


def check_version(found: Any, known: int, path: Path) -> None:
    if isinstance(found, int) and found > known:
        raise ExecutorError(
            f"{path} has format version {found}; this Lockstep reads up to {known}. Upgrade it."
        )


def read_info(weights: Path) -> dict[str, Any]:
    """The YAML beside a weights file. Empty if there is none, or if Lockstep did not write it."""
    path = weights.with_suffix(".yaml")
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not re.search(r"^format_version:", text, re.MULTILINE):
            return {}
        info = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except FileNotFoundError:
        return {}
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise DamagedFile(f"Cannot read {path}: {error}\nCopy it again from the run's folder.") from error
    check_version(info["format_version"], FORMAT_VERSION, path)
    return info


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The state dict in a file, and the `step` and `epoch` entries that CosyVoice stores among it."""
    if not path.is_file():
        raise ExecutorError(f"There is no weights file {path}. Check the path.")
    try:
        with open(path, "rb") as file:
            is_zip = file.read(2) == b"PK"
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zip)
    except pickle.UnpicklingError:
        raise DamagedFile(
            f"{path} is damaged, or holds Python objects, which are never loaded. "
            "Give a file made by torch.save(model.state_dict(), ...)."
        ) from None
    except Exception as error:  # A damaged archive fails in many ways.
        raise DamagedFile(f"{path} is cut off or is no weights file ({error}). Use another one.") from None
    if not isinstance(stored, Mapping):
        raise ExecutorError(f"{path} holds a {type(stored).__name__}, not a state dict.")
    counters = {key: stored[key] for key in ("step", "epoch") if isinstance(stored.get(key), int)}
    if isinstance(stored.get("model"), Mapping):
        return dict(stored["model"]), counters
    return {key: value for key, value in stored.items() if key not in counters}, counters


def load_weights(model: nn.Module, stored: Mapping[str, Any], source: Path) -> None:
    """Load strictly, into a whole model or a sharded one. Nothing is changed unless everything fits."""
    own = model.state_dict()
    shapes = [
        f"{key} is {tuple(stored[key].shape)} there and {tuple(value.shape)} here"
        for key, value in own.items()
        if hasattr(value, "shape") and hasattr(stored.get(key), "shape") and value.shape != stored[key].shape
    ]
    found = {
        "missing there": [key for key in own if key not in stored],
        "unknown here": [key for key in stored if key not in own],
        "other shapes": shapes,
    }
    problems = [
        f"{kind}: {', '.join(keys[:5])}" + (f" and {len(keys) - 5} more" if len(keys) > 5 else "")
        for kind, keys in found.items()
        if keys
    ]
    if problems:
        raise ExecutorError(
            f"{source} does not fit this model ({'; '.join(problems)}). Use the model that it was saved from."
        )
    model.load_state_dict({key: cut_like(stored[key], value) for key, value in own.items()})


def write_weights(path: Path, weights: Mapping[str, Any], info: Mapping[str, Any]) -> None:
    """The YAML appears first, so whoever sees a weights file can read what it is."""
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)  # The slow one would hold the GIL from training.
    text = yaml.dump(
        {"format_version": FORMAT_VERSION, **info}, Dumper=dumper, sort_keys=False, allow_unicode=True
    )
    write_atomically({path.with_suffix(".yaml"): text, path: weights})


class RunWeights:
    """The weights files of one run. It overwrites and deletes no others."""

    def __init__(self, model_dir: Path, run_id: str) -> None:
        self._folder, self._run_id = model_dir, run_id
        self._numbered: dict[Path, dict[str, Any]] | None = None

    def loss_of(self, name: str) -> float:
        path = self._folder / f"{name}.pt"
        return _loss(self._own_info(path)) if path.exists() else math.inf

    def write(self, name: str, weights: Mapping[str, Any], info: Mapping[str, Any]) -> None:
        path = self._folder / f"{name}.pt"
        if path.exists() and not self._own_info(path):
            move_aside([path, path.with_suffix(".yaml")], self._folder)
        write_weights(path, weights, {"run_id": self._run_id, **info})
        if self._numbered is not None and NUMBERED.fullmatch(name):
            self._numbered[path] = dict(info)

    def prune(self, keep_last: int | None, keep_best: int | None) -> None:
        """The newest file always stays; with `keep_best` alone, so do those without a score."""
        if keep_last is None and keep_best is None:
            return
        if self._numbered is None:
            paths = [path for path in self._folder.glob("epoch_*.pt") if NUMBERED.fullmatch(path.stem)]
            self._numbered = {path: info for path in paths if (info := self._own_info(path))}
        infos = self._numbered
        by_age = sorted(infos, key=lambda path: (infos[path]["step"], infos[path]["epoch"], path.name))
        scored = sorted(
            (path for path in by_age if _loss(infos[path]) < math.inf), key=lambda p: _loss(infos[p])
        )
        kept = {*by_age[-(keep_last or 1) :], *scored[: keep_best or 0]}
        for path in by_age if keep_last else scored:
            if path not in kept:
                del infos[path]
                for each in (path, path.with_name(f"{path.stem}{EMA_SUFFIX}.pt")):
                    if self._own_info(each):
                        each.unlink(missing_ok=True)
                        each.with_suffix(".yaml").unlink(missing_ok=True)

    def _own_info(self, path: Path) -> dict[str, Any]:
        try:
            info = read_info(path)
        except ExecutorError:
            return {}
        return info if info.get("run_id") == self._run_id else {}


def _loss(info: Mapping[str, Any]) -> float:
    loss = info.get("loss_dict", {}).get("loss", math.inf)
    return loss if math.isfinite(loss) else math.inf
