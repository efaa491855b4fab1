"""Opening a checkpoint or an export: its recipe, what was learnt from the data, and the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.conf.loader import Settings, parse_overrides
from lockstep.conf.validation import validate
from lockstep.executor.checkpoint.weights_files import load_weights, read_info, read_weights
from lockstep.executor.differences import differences

from .errors import UsageError
from ..training.networks import build_model
from .recipe import COSYVOICE, Recipe, load_recipe, names_code
from .data import Task
from .speech_data import learnt_in, task_for
from . import exported
from .runs import best_in

#: The sections that say what a model is, what its inputs mean, and how it speaks best.
MODEL_SECTIONS = ("model", "mel", "text", "speaker_encoder", "synthesis")
_COSYVOICE_FLAGS = "train and score take --config with --model, and export takes --pretrained."


@dataclass
class Trained:
    path: Path
    info: dict[str, Any]
    task: Task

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
        stored = stored_settings(info, path)
        if config is not None:
            recipe = load_recipe(config, overrides, base=stored)
        else:
            recipe = validate(stored.overlaid(parse_overrides(overrides)), Recipe)
        passed = load_recipe(config, overrides, base=inherited(info, path)) if config else None
        for section, name in (("model", recipe.model.name), ("dataset", recipe.dataset_name)):
            if names_code(name) and (passed is None or getattr(passed, section).name != name):
                raise UsageError(
                    f"{path} was trained with your own {section} {name}. Code that a checkpoint names "
                    "is never run: pass the recipe that names it as --config."
                )
        task = task_for(recipe.model_copy(update={"hooks": []}), device, learnt_in(info))
        refuse_other_inputs(info, task, path)
        if shard is not None and "speaker_encoder" in task.learnt:
            task.learnt["speaker_encoder"] = task.learnt["speaker_encoder"] | {"shard": str(shard)}
        return cls(path, info, task)

    def model(self) -> nn.Module:
        """In eval mode, on the task's device."""
        model = build_model(self.task)
        load_weights(model, self.weights(), self.path)
        return model.to(self.task.device).eval()

    def weights(self) -> dict[str, Any]:
        return read_tensors(self.path / exported.MODEL) if self.path.is_dir() else read_weights(self.path)[0]


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Copy the exported folder again, whole.") from None


def resolved(path: Path) -> Path:
    """A run's folder stands for the best weights of its newest run. A file or an export stands for itself."""
    return best_in(path) if path.is_dir() and not exported.is_export(path) else path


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
    if info["recipe"].get("model", {}).get("name") == COSYVOICE:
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
    return Settings(kept, stored.places)


def refuse_other_inputs(info: dict[str, Any], task: Task, path: Path) -> None:
    if changed := differences(info.get("identity", {}), task.settings()):
        raise UsageError(f"{path} was trained on other features ({'; '.join(changed)}). Keep those settings.")
