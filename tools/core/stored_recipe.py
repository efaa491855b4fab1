"""A run keeps its own recipe. A resume starts from that, and only what the user has changed goes on top."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lockstep import migrations
from lockstep.conf.loader import Key, RecipeError, Settings, leaves, nested, parse_overrides
from lockstep.conf.validation import validate
from lockstep.executor.checkpoint.weights_files import Info
from lockstep.executor.differences import differences
from lockstep.executor.secrets import HIDDEN, without_secrets

from . import registry
from .metrics import SPEECH_METRICS, base_metric
from .options import RunStart
from .plugins import class_name, code_names, names_code
from .recipe import Recipe, checked

log = logging.getLogger("lockstep.tools")

#: The key of a run's metadata that holds `ResolvedRecipe.record`.
RECORD_KEY = "asked"
#: These concern one launch or one machine, and no run keeps them.
PER_LAUNCH = (
    *(("loader",), ("hooks",)),
    *(("data", key) for key in ("cache_dir", "index_workers", "shard_cache_gb")),
    *(("train_conf", key) for key in ("max_hours", "allow_changed", "timeout", "threads", "loggers")),
    ("train_conf", "memory_gib"),
)
#: These change how a run is computed, shown or stored. Its weights stay the same, but for rounding.
_WITHOUT_EFFECT = (
    *(("model", key) for key in ("activation_checkpointing", "meta_init")),
    *(
        ("train_conf", key)
        for key in ("log_interval", "estimate_train_loss", "probe_memory", "max_nonfinite")
    ),
    *(("train_conf", key) for key in ("keep_last", "keep_best", "keep_states", "state_minutes")),
    *(("train_conf", key) for key in ("save_by_time", "parallel", "compile", "deterministic")),
    *(("listening", key) for key in ("utterances", "sentences")),
)
_ENDS = (("train_conf", "max_steps"), ("train_conf", "max_epoch"))
_MONITOR, _MODE = ("train_conf", "monitor"), ("train_conf", "monitor_mode")
_REWARDS = ("train_conf", "grpo", "rewards")
#: A flag turns each of these on, and says nothing about its keys.
_SWITCHES = {("train_conf", "grpo"), ("train_conf", "dpo")}
_STEP_SIZE = {("train_conf", "accum_grad"), ("train_conf", "batches_per_step")}
_SAVING = {("train_conf", "save_per_step"), ("train_conf", "save_per_epoch")}


def affects_result(key: Key, recipe: Mapping[str, Any]) -> bool:
    """Return whether a key of this recipe can change the run's weights, or which of them are the best."""
    if key[0] != "hooks" and any(key[: len(each)] == each for each in (*PER_LAUNCH, *_WITHOUT_EFFECT)):
        return False
    if key[0] == "model" and (name := recipe.get("model", {}).get("name")) in registry.names():
        return key[-1] not in registry.family_named(name).neutral_settings
    conf = recipe.get("train_conf", {})
    metrics = {"similarity"} if key == ("listening", "speaker_model") else SPEECH_METRICS.keys()
    is_used = conf.get("grpo") is not None or base_metric(conf.get("monitor", "")) in metrics
    return is_used or key[0] not in ("listening", "synthesis")


def result_settings(recipe: Mapping[str, Any]) -> dict[Key, object]:
    """Return the values of a recipe that bear on the run's result."""
    return {key: value for key, value in leaves(recipe).items() if affects_result(key, recipe)}


@dataclass
class ResolvedRecipe:
    """A ResolvedRecipe is the recipe that a launch asks for, and says what of it the user has written."""

    #: The recipe as a new run would get it.
    recipe: Recipe
    #: The name of the bundled recipe that lies beneath the user's files.
    bundled: str | None
    #: The values in the user's files, and the keys that the command line sets.
    own: dict[Key, object]
    overridden: set[Key]
    #: The run's folder, and the weights that the flags stand for.
    start: RunStart
    #: The sections that the user can set, if not all.
    sections: set[str] | None = None
    #: Whether a large corpus raises `batches_per_step`.
    step_by_corpus: bool = False

    @classmethod
    def of(cls, settings: Settings, overrides: Sequence[str], start: RunStart) -> "ResolvedRecipe":
        """Check `settings`, which has all layers of a recipe, `overrides` among them."""
        overridden = set(leaves(parse_overrides(overrides).values))
        return cls(checked(settings), settings.bundled, settings.own, overridden, start)

    def sets(self, *key: str) -> bool:
        """Return whether the user has given this key."""
        return key in self.own or key in self.overridden

    def record(self, stored: Info) -> dict[str, object]:
        """Return what the next launch compares itself with. `stored` is the metadata of the run so far."""
        earlier = {tuple(key) for key in stored.get(RECORD_KEY, {}).get("overridden", ())}
        return {
            "bundled": self.bundled,
            "own": without_secrets(nested(self.own)),
            "overridden": sorted(map(list, self.overridden | earlier)),
        }

    def resumed(self, stored: Info, step: int, epoch: int) -> Recipe:
        """Return the recipe to go on with, for a run with the metadata `stored` at this step and epoch."""
        record = migrations.recipe_record(stored.get(RECORD_KEY), self.bundled)
        names = {class_name(name) for name in (stored["recipe"]["model"]["name"], self.recipe.model.name)}
        if len(names) > 1 or record["bundled"] != self.bundled:
            return self.recipe  # Naming another recipe changes every key.
        before, today = leaves(stored["recipe"]), leaves(self.recipe.model_dump(mode="json"))
        stays_on = {key for key in _SWITCHES if stored["recipe"][key[0]].get(key[1]) and key not in today}
        changed = [*PER_LAUNCH, *(self.overridden - stays_on), *self._edited(record)]
        changed += [_REWARDS] if any(key[:3] == _REWARDS for key in changed) else []
        changed += [key for key, value in before.items() if HIDDEN in str(value)]
        changed += _STEP_SIZE if _STEP_SIZE & {*changed} else ()
        changed += [("train_conf", "save_by_time")] if _SAVING & {*changed} else []
        changed += [_MODE] if _MONITOR in changed and before.get(_MONITOR) != today[_MONITOR] else []
        if any(done >= (before.get(key) or done + 1) for key, done in zip(_ENDS, (step, epoch), strict=True)):
            # Leaving out an end that the run has reached lets it go on.
            changed += [key for key in _ENDS if list(key) in record["overridden"]]

        def is_changed(key: Key) -> bool:
            return any(key[: len(each)] == each[: len(key)] for each in changed)

        values = {key: value for key, value in before.items() if not is_changed(key)}
        values |= {key: value for key, value in today.items() if is_changed(key)}
        merged, requested = nested(values), nested(today)
        for section, kind in (("mel", "preset"), ("text", "kind")):
            if merged[section].get(kind) != stored["recipe"][section].get(kind):
                merged[section] = requested[section]  # Another kind of thing inherits nothing.
        if unrequested := sorted({*_code_in(merged)} - {*_code_in(requested)}):
            raise RecipeError(
                f"This run was trained with {unrequested[0]}. Code that a checkpoint names is never run: "
                "name it in your recipe or on the command line."
            )
        recipe = validate(Settings(merged, {(): "the run's stored recipe"}), type(self.recipe))
        for line in differences(requested, recipe.model_dump(mode="json")):
            log.info("Keeping the run's own setting; an override changes it. %s", line)
        return recipe

    def _edited(self, record: Info) -> list[Key]:
        """Return the keys that the user's files have gained, lost or changed since the last launch."""
        before, now = leaves(record["own"]), leaves(without_secrets(nested(self.own)))
        return [key for key in before | now if key not in before or key not in now or before[key] != now[key]]


def _code_in(recipe: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the user's classes and functions in a recipe."""

    def within(value: object, key: str) -> Iterator[object]:
        if isinstance(value, dict) and key != "args":
            yield from (name for each, item in value.items() for name in within(item, each))
        elif isinstance(value, list):
            yield from (name for item in value for name in within(item, key))
        elif key in ("optim", "scheduler"):
            yield value

    grpo = recipe["train_conf"].get("grpo") or {}
    names = code_names(recipe).values()
    found = [*names, *grpo.get("rewards", ()), *within(recipe["train_conf"], "")]
    return (str(name) for name in found if names_code(name))
