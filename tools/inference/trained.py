"""Opening a checkpoint: its recipe, what was learnt from the data, and the model with its weights."""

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

from ..errors import UsageError
from ..training.networks import build_model
from ..training.recipe import Recipe, load_recipe, names_code
from ..training.tasks import Task, learnt_in, task_for

#: The sections that say what a model is and what its inputs mean.
MODEL_SECTIONS = ("model", "mel", "text", "speaker_encoder")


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
    ) -> "Trained":
        """Read the YAML beside `path`. A recipe in `config` and `overrides` are laid over the stored one."""
        info = info or describe(path)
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
        return cls(path, info, task)

    def model(self) -> nn.Module:
        """In eval mode, on the task's device."""
        model = build_model(self.task)
        load_weights(model, read_weights(self.path)[0], self.path)
        return model.to(self.task.device).eval()


def describe(path: Path) -> dict[str, Any]:
    if not path.is_file():
        hint = f"Name a file in it, such as {path / 'best.pt'}." if path.is_dir() else "Check the path."
        raise UsageError(f"{path} is no checkpoint file. {hint}")
    info = read_info(path)
    if not isinstance(info.get("recipe"), dict):
        raise UsageError(
            f"{path.with_suffix('.yaml')} is missing or holds no recipe, so the model cannot be rebuilt. "
            "Copy it from the run's folder together with the weights."
        )
    return info


def stored_settings(info: dict[str, Any], path: Path) -> Settings:
    values = {key: value for key, value in info["recipe"].items() if key != "hooks"}
    return Settings(values, {(): str(path.with_suffix(".yaml"))})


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
