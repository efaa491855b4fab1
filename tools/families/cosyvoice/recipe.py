"""A CosyVoice YAML as a recipe: its `train_conf` and its limits on rows and batches, under the overrides."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lockstep.conf.loader import RecipeError, Settings, leaves, parse_overrides
from lockstep.conf.validation import Section, validate
from lockstep.executor.optim.build import OptimConf, SchedulerConf
from lockstep.frontend.audio import MAX_SECONDS
from lockstep.tools.core.recipe import schema_for
from lockstep.tools.core.stored_recipe import Asked

from .config import CosyVoiceConfig
from .stages import Pipeline

SECTIONS = ("model", "data", "loader", "hooks", "train_conf")
_OPTIM_KEYS = ("optim", "optim_conf", "scheduler", "scheduler_conf", "param_groups")
_WARMUP_STEPS = 25_000
_NO_LIMIT = 2**40


class PartSection(Section):
    name: Literal["cosyvoice"]
    part: str
    #: The name of its class.
    kind: str
    #: For rows that have none.
    instruct: str | None = None
    #: Run each stage of the YAML on each row in every epoch, also where the result is known or unused.
    run_all_stages: bool = False


def asked_of(config: CosyVoiceConfig, overrides: Sequence[str], family: Any) -> Asked:
    given = parse_overrides(overrides)
    if foreign := [key for key in given.values if key not in SECTIONS]:
        raise RecipeError(
            f"With --model, overrides go under {', '.join(SECTIONS)}; a GAN's too under train_conf. "
            f"For anything like {foreign[0]}, edit {config.path}."
        )
    pipeline = Pipeline.of(config)
    limits, batch = pipeline.settings("filter"), pipeline.settings("batch")
    data = {
        "min_seconds": limits.get("min_length", 0) / 100,
        "max_seconds": min(limits.get("max_length", _NO_LIMIT) / 100, MAX_SECONDS),
    }
    if batch.get("batch_type") == "dynamic":
        data["max_frames"] = batch["max_frames_in_batch"]
    elif batch.get("batch_type") == "static":
        data |= {"max_frames": _NO_LIMIT, "max_batch_size": batch["batch_size"]}
    else:
        raise RecipeError(f"{config.path}: the stage `batch` needs a batch_type of dynamic or static.")
    own = {"name": "cosyvoice", "part": config.part, "kind": type(config.model).__name__}
    values = {"data": data, "train_conf": _plain(config.section("train_conf", Mapping))}
    if own["kind"] == "HiFiGan":  # Its whole loss rises and falls with the discriminator's skill.
        values["train_conf"].setdefault("monitor", "loss_mel")
    layers = Settings(values | {"model": own}, {(): str(config.path)})
    settings = layers.overlaid(given).overlaid(Settings({"model": own}))
    plain = leaves(_translated(layers.values, config.part))
    settings.values = _translated(settings.values, config.part)
    # An override of a GAN's optimizer turns up under its phase.
    moved = {key for key, value in leaves(settings.values).items() if plain.get(key) != value}
    recipe = validate(settings, schema_for(family))
    if recipe.data.frame_shapes is not None:
        raise RecipeError(
            "With --model, the YAML's `padding` shapes the batches. Leave data.frame_shapes out."
        )
    return Asked(recipe, None, plain, moved | set(leaves(given.values)), set(SECTIONS))


def _translated(values: dict[str, Any], part: str) -> dict[str, Any]:
    if not isinstance(conf := values["train_conf"], dict):
        return values
    return values | {"train_conf": _as_phases(conf) if part == "hifigan" else conf | _optimizer(conf)}


def _plain(value: Any) -> Any:
    """Without the YAML library's own containers."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _as_phases(conf: dict[str, Any]) -> dict[str, Any]:
    """The discriminator's keys end in `_d`."""
    endings = {"discriminator": "_d", "generator": ""}
    phases = {name: {"parameters": [name], **_optimizer(conf, ending)} for name, ending in endings.items()}
    taken = {key + ending for key in _OPTIM_KEYS for ending in endings.values()}
    return {"phases": phases} | {key: value for key, value in conf.items() if key not in taken}


def _optimizer(conf: dict[str, Any], ending: str = "") -> dict[str, Any]:
    """CosyVoice passes `optim_conf` and `scheduler_conf` to the classes as they are."""
    found = {key: conf[key + ending] for key in _OPTIM_KEYS if conf.get(key + ending) is not None}
    options, schedule = found.get("optim_conf", {}), found.get("scheduler_conf", {})
    if not isinstance(options, dict) or not isinstance(schedule, dict):
        return found  # The schema says what is wrong.
    torchs = {key: options[key] for key in ("amsgrad", "maximize", "capturable", "foreach") if key in options}
    if torchs:
        ours = {
            key: value for key, value in options.items() if key in OptimConf.model_fields or key not in torchs
        }
        found["optim_conf"] = {"fused": False, **ours, "args": torchs}
    name = found.get("scheduler")
    if name == "warmuplr":
        found["scheduler_conf"] = {"warmup_steps": _WARMUP_STEPS, **schedule}
    elif name == "NoamHoldAnnealing":
        found |= {"scheduler": f"cosyvoice.utils.scheduler.{name}", "scheduler_conf": {"args": schedule}}
    elif name == "constantlr":  # It ignores what was meant for another schedule.
        found["scheduler_conf"] = {
            key: schedule[key] for key in schedule if key in SchedulerConf.model_fields
        }
    return found
