"""The options of each training stage: a fine-tune's defaults, and over them the user's overrides."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lockstep.conf.loader import Key
from lockstep.executor.secrets import without_secrets
from lockstep.frontend.cache import digest, file_hash

from ..core.arguments import setting
from ..core.errors import UsageError
from ..core.family import Stage
from ..core.opening import resolve_recipe
from ..core.options import ModelOptions
from ..core.plugins import class_name
from ..core.runs import content_of
from ..core.stored_recipe import result_settings
from .options import FinetuneOptions
from .own_code import source_files

#: A default gives way where the user sets any key of its group.
_GROUPS = (
    {"train_conf.max_steps", "train_conf.max_epoch"},
    {"train_conf.batches_per_step", "train_conf.accum_grad"},
    {"train_conf.cv_per_step", "train_conf.save_per_step", "train_conf.cv_per_epoch"},
)
#: Only the best weights of a stage are used.
_KEPT_FILES = {"train_conf.keep_last": 1, "train_conf.keep_best": None, "train_conf.keep_states": 1}
#: The value of such a key names a file even if it has no slash.
_PATH_KEYS = (
    *("pretrained", "weights", "vocoder", "exclude", "tokenizer", "reference"),
    *("asr_model", "speaker_model"),
)


def under(overrides: Sequence[str], *keys: str) -> list[str]:
    """Return the overrides of these sections or dotted keys."""
    prefixes = tuple(f"{key}." for key in keys)
    return [each for each in overrides if f"{each.partition('=')[0]}.".startswith(prefixes)]


def overrides_for(stage: str, stages: Sequence[Stage], overrides: Sequence[str]) -> list[str]:
    """Return the overrides for all stages, and then this one's, such as llm.train_conf.max_epoch=3."""
    of_one_stage = under(overrides, *(each.name for each in stages))
    own = [each.removeprefix(f"{stage}.") for each in under(overrides, stage)]
    return [each for each in overrides if each not in of_one_stage] + own


def options_for(stage: Stage, stages: Sequence[Stage], options: FinetuneOptions) -> ModelOptions:
    """Return the options on the model of a stage. This raises what `train` would raise for its recipe."""
    overrides = overrides_for(stage.name, stages, options.model.overrides)
    if options.asr_model:
        overrides.insert(0, setting("listening.asr_model", options.asr_model))
    if options.speaker_model:
        overrides.insert(0, setting("listening.speaker_model", options.speaker_model))
    model = replace(options.model, overrides=overrides, family_flags=stage.flags)
    resolved = resolve_recipe(model)
    family, conf, weights = resolved.recipe.family, resolved.recipe.train_conf, resolved.recipe.data.weights
    if conf.lora and find_spec("peft") is None:
        raise UsageError("LoRA needs peft: pip install peft")
    if weights and len(weights) != 1 + len(options.mix_data):
        raise UsageError("data.weights needs one number for all of --data, and then one for each --mix_data.")

    defaults: dict[str, object] = {"listening.utterances": 0, **_KEPT_FILES}
    if family.stores_recipe:  # The source may speak more clearly than any step, but not in the new voice.
        defaults["train_conf.cv_at_start"] = False
    if model.config is None:
        defaults |= family.finetune_settings
    if stage.by_speech:
        defaults["train_conf.monitor"] = options.measures[0]
        defaults |= {"listening.by_name": True, "listening.skip_losing_rounds": True}
    chosen = {".".join(key) for key in (*resolved.overridden, *(resolved.own if model.config else ()))}
    chosen = chosen.union(*(group for group in _GROUPS if group & chosen))
    beneath = [setting(key, value) for key, value in defaults.items() if key not in chosen]
    return replace(model, overrides=[*beneath, *overrides])


def inputs_of(model: ModelOptions, data: object, source: str, earlier: Sequence[Path]) -> dict[str, object]:
    """Return all that bears on a stage's result. `data` and `source` stand for the corpora and the model."""
    resolved = resolve_recipe(model)
    inputs = {
        "data": data,
        "pretrained": source,
        "init_from": resolved.start.init_from and file_hash(resolved.start.init_from),
        "earlier parts": list(map(file_hash, earlier)),
        "settings": settings_of(resolved.recipe.model_dump(mode="json")),
        "step size by the corpus": resolved.step_by_corpus,
    }
    if model.config and not resolved.recipe.family.stores_recipe:  # It says more than the settings do.
        inputs["config"] = file_hash(Path(model.config).expanduser())
    return inputs


def settings_of(recipe: Mapping[str, Any]) -> dict[str, object]:
    """Return the settings that bear on a stage's result, by dotted key. Files count by their content.

    The weights of earlier stages are left out, since the record has them under a key of their own.
    """
    values = result_settings(without_secrets(dict(recipe)))
    values.pop(("listening", "checkpoints"), None)
    values |= {
        ("synthesis", key): value for key, value in recipe["synthesis"].items()
    }  # The export has them.
    return {".".join(key): _by_content(key, value) for key, value in values.items()}


def _by_content(key: Key, value: object) -> object:
    if isinstance(value, list):
        return [_by_content(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _by_content((*key, name), item) for name, item in value.items()}
    if not isinstance(value, str) or not value.strip("./"):
        return value
    if (os.sep in value or key[-1] in _PATH_KEYS) and os.path.exists(path := os.path.expanduser(value)):
        return content_of(Path(path))
    if files := source_files(value):
        return f"{digest(sorted(map(file_hash, files)))}:{class_name(value)}"
    return value
