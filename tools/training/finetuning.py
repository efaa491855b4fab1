"""Runs whose model takes its starting weights before it is complete: LoRA, DPO and CosyVoice's models."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.start import StartPoint
from lockstep.executor.checkpoint.weights_files import read_info
from lockstep.executor.model_parts import matching
from lockstep.executor.seeding import seed_all
from lockstep.frontend.cache import file_hash
from lockstep.models.lm.preference import add_preference

from .lora import add_lora, target_layers
from .networks import build_model
from ..core.recipe import OwnModel
from ..core.data import Task
from ..core.speech_data import learnt_in

log = logging.getLogger("lockstep.tools")

#: The key of a run's metadata that names the files which every launch reads again, since no state holds them.
FROZEN_KEY = "frozen_weights"
_ROLES = {"base": ("LoRA's base", "--init_from"), "reference": ("DPO's reference", "--ref_model")}


@dataclass
class Sources:
    #: The weights that the model gets before it is adapted.
    start: Path | None
    #: The `path` and the `hash` of LoRA's `base` and of DPO's `reference`, as far as the run has them.
    frozen: dict[str, dict[str, str]] = field(default_factory=dict)
    #: On a resume, the model's keys in the state. They tell what the run trains beside its adapters.
    trained: list[str] | None = None


def is_adapted(task: Task) -> bool:
    conf = task.recipe.train_conf
    return bool(conf.lora or conf.dpo or task.loads_leniently)


def identity(task: Task) -> dict[str, Any]:
    """What a resumed run cannot change."""
    lora, dpo = task.recipe.train_conf.lora, task.recipe.train_conf.dpo
    return {"lora": lora and lora.model_dump(), "dpo": dpo is not None}


def find_sources(task: Task, point: StartPoint, stored: dict[str, Any], options: dict[str, Any]) -> Sources:
    """A run that goes on must find the very files that it began with, where they were or in `options`."""
    conf, resumes = task.recipe.train_conf, point.kind in ("own_state", "state")
    given = options.get("init_from") or options.get("checkpoint")
    known = {} if point.kind == "init" else stored.get(FROZEN_KEY, {})
    sources = Sources(None if resumes or point.kind == "fresh" else point.path)
    frozen, folder = sources.frozen, options.get("model_dir")
    if conf.lora and resumes and "base" in known:
        frozen["base"] = _found_again("base", known["base"], [Path(known["base"]["path"]), given])
        sources.start = Path(frozen["base"]["path"])
    elif conf.lora and sources.start:
        frozen["base"] = _noted("base", sources.start, folder)
    if conf.dpo:
        named = Path(conf.dpo.reference).expanduser() if conf.dpo.reference else None
        if before := known.get("reference"):
            places = [named] if named else [Path(before["path"]), given]
            frozen["reference"] = _found_again("reference", before, places)
        elif path := named or sources.start:
            frozen["reference"] = _noted("reference", path, folder)
        else:
            raise ExecutorError(
                "DPO needs a trained model as its reference. Give --init_from, or --ref_model."
            )
    return sources


def _noted(role: str, path: Path, model_dir: Path | None) -> dict[str, str]:
    what, flag = _ROLES[role]
    if not path.is_file():
        raise ExecutorError(f"There is no file {path}, which is to be {what}. Check {flag}.")
    if model_dir is not None and path.resolve().parent == model_dir.resolve():
        raise ExecutorError(
            f"{path} is {what}, which every resume reads again, and the run may replace or delete the "
            "files in its own folder. Give another --model_dir."
        )
    return {"path": str(path.absolute()), "hash": file_hash(path)}


def _found_again(role: str, known: dict[str, str], places: Sequence[Path | None]) -> dict[str, str]:
    files = [path for path in places if path is not None and path.is_file()]
    for path in files:
        if file_hash(path) == known["hash"]:
            return {**known, "path": str(path.absolute())}
    what, flag = _ROLES[role]
    problem = f"{files[0]} holds other weights now" if files else "that file is gone"
    raise ExecutorError(
        f"This run began with {known['path']} as {what}, and {problem}. Give a copy of the original as "
        f"{flag}, or start a new model_dir from one of this run's .pt files with --init_from."
    )


def adapt(model: nn.Module, task: Task, sources: Sources) -> None:
    """Load the starting weights into a whole model on the CPU, then add what the recipe asks for."""
    conf, grown = task.recipe.train_conf, []
    if sources.start is not None:
        grown = task.load_start(model, sources.start) or _tables_with_new_symbols(model, task, sources.start)
        log.info("%s the weights in %s.", "LoRA adapts" if conf.lora else "Starting from", sources.start)
    elif conf.lora and task.is_pretrained:
        task.prepare_model(model)
    elif conf.lora and sources.trained is None:
        grown = _drawn_at_random(model, task)
    if sources.trained is not None:
        grown = [key.replace(".base_layer.", ".") for key in sources.trained]
    reference = _reference(model, task, Path(sources.frozen["reference"]["path"])) if conf.dpo else None
    if conf.lora:
        seed_all(torch.device("cpu"), conf.seed, "lora")
        add_lora(model, conf.lora, also_trained=grown)
    if conf.dpo and reference is not None:
        add_preference(model, reference, task.token_scoring(), conf.dpo)


def _tables_with_new_symbols(model: nn.Module, task: Task, source: Path) -> list[str]:
    """A table of the user's may have rows to spare, and then takes new symbols without growing."""
    before = learnt_in(read_info(source))
    if not isinstance(task.recipe.model, OwnModel) or not before or _symbols(before) == _symbols(task.learnt):
        return []
    return [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)]


def _symbols(learnt: dict[str, Any]) -> list[Any]:
    parts = ("vocabulary", "symbols"), ("codec", "characters")
    return [learnt.get("labels"), *(learnt.get(part, {}).get(key) for part, key in parts)]


def _drawn_at_random(model: nn.Module, task: Task) -> list[str]:
    """The parameters that a user's constructor has not loaded, such as rows for new tokens or a new head.

    They come out otherwise from another seed. If most of LoRA's layers are among them, it is refused.
    """
    recipe, drawn = task.recipe, dict(model.named_parameters())
    assert recipe.train_conf.lora is not None
    if isinstance(recipe.model, OwnModel):
        other = build_model(task, seed=recipe.train_conf.seed + 1).state_dict()
        drawn = {name: value for name, value in drawn.items() if not torch.equal(value, other[name])}
    layers = target_layers(model, recipe.train_conf.lora.targets)
    if 2 * sum(bool(matching(drawn, [layer])) for layer in layers) > len(layers):
        flag = "--checkpoint" if task.loads_leniently else "--init_from"
        raise ExecutorError(
            f"LoRA would freeze random weights. Give trained ones as {flag}, or leave train_conf.lora out."
        )
    return list(drawn)


def _reference(model: nn.Module, task: Task, path: Path) -> nn.Module:
    theirs, ours = (
        each.get("vocabulary", {}).get("symbols") or [] for each in (read_info(path), task.learnt)
    )
    if theirs != ours[: len(theirs)]:
        raise ExecutorError(
            f"The reference {path} has another vocabulary than this run. Start from it with --init_from."
        )
    reference = copy.deepcopy(model)
    task.load_start(reference, path)
    return reference
