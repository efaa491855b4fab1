"""A CosyVoice YAML becomes a recipe: its `train_conf` and limits, then our defaults, then the overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from lockstep.conf.loader import RecipeError, Settings, leaves, parse_overrides
from lockstep.conf.validation import Section, validate
from lockstep.executor.optim.build import OptimConf, SchedulerConf
from lockstep.frontend.audio import MAX_SECONDS
from lockstep.tools.core import grpo
from lockstep.tools.core.family import Family
from lockstep.tools.core.options import RunStart
from lockstep.tools.core.recipe import Recipe, schema_for
from lockstep.tools.core.stored_recipe import ResolvedRecipe
from lockstep.tools.core.tags import NewTokens

from .config import CosyVoiceConfig
from .stages import Pipeline
from .texts import STANDARD_INSTRUCTION

SECTIONS = (
    *("model", "data", "text", "loader", "hooks", "train_conf"),
    *("speaker_encoder", "synthesis", "listening"),
)
#: Of these sections, the other keys are CosyVoice's own business.
_SETTABLE = {
    "text": ("language", "languages"),
    "speaker_encoder": ("weights",),
    "synthesis": ("seed", "speed", "max_characters"),
}
_OPTIM_KEYS = ("optim", "optim_conf", "scheduler", "scheduler_conf", "param_groups")
_WARMUP_STEPS = 25_000
_NO_LIMIT = 2**40
#: A YAML with this many epochs, or with a schedule, is one for pretraining.
_PRETRAINING_EPOCHS = 100
#: Of a fine-tune. On a few minutes of speech, the flow improves for hundreds of steps, with a noisy CV loss.
_ENDS = {
    "llm": {"max_epoch": 20, "early_stop_patience": 3},
    "flow": {"max_epoch": 150, "max_steps": 20_000, "early_stop_patience": 50},
    "hifigan": {"max_epoch": 20, "early_stop_patience": 5},
}
#: CosyVoice's recipes average the five best epochs.
_KEPT_FILES = {"keep_best": 5, "keep_last": 1}
#: What CosyVoice's recipes advise for a fine-tune of the llm or the flow.
_FINE_TUNING = {"optim_conf": {"lr": 1e-5}, "scheduler": "constantlr"}


class PartSection(NewTokens, Section):
    name: Literal["cosyvoice"]
    part: str
    #: The name of its class.
    kind: str
    #: For rows that have none.
    instruct: str | None = None
    #: Give each row its speaker's mean embedding, and not its own. By default as the YAML says.
    use_spk_embedding: bool | None = None
    #: Without CV data, this share of the clips is kept back for it.
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    #: Run each stage of the YAML on each row in every epoch, also where the result is known or unused.
    run_all_stages: bool = False
    #: Train by Lockstep's own forward, where that gives the loss and the gradients of the checkout's.
    fast_forward: bool = True


def speaking_recipe(
    family: type[Family], overrides: Sequence[str], version: int, instruct: str | None
) -> Recipe:
    """Return the recipe of all three parts together, in which nothing is trained."""
    own = {"name": "cosyvoice", "part": "all", "kind": f"CosyVoice {version}", "instruct": instruct}
    mel = {"preset": "hifigan" if version == 1 else "cosyvoice2"} | ({"f_max": 12000} if version == 3 else {})
    values = {"model": own, "mel": mel, "train_conf": {"max_steps": 1}}
    return validate(Settings(values).overlaid(_given(overrides, "its YAML")), schema_for(family))


def _given(overrides: Sequence[str], yaml: Path | str) -> Settings:
    given = parse_overrides(overrides)
    if foreign := [key for key in given.values if key not in SECTIONS]:
        raise RecipeError(
            f"With CosyVoice, overrides go under {', '.join(SECTIONS)}; a GAN's too under train_conf. "
            f"For anything like {foreign[0]}, edit {yaml}."
        )
    for key in leaves(given.values):
        if key[0] in _SETTABLE and not {*key[1:2]} & {*_SETTABLE[key[0]]}:
            settable = ", ".join(_SETTABLE[key[0]])
            raise RecipeError(f"CosyVoice has no setting {'.'.join(key)}, only {settable}. Leave it out.")
    return given


def _defaults(config: CosyVoiceConfig, pipeline: Pipeline, given: Settings) -> dict[str, Any]:
    """Return what goes over the YAML and beneath the overrides."""
    part, theirs = config.part, config.section("train_conf", Mapping)
    model = {"use_spk_embedding": pipeline.settings("padding").get("use_spk_embedding")}
    if config.kind == "CosyVoice3LM":
        model["instruct"] = STANDARD_INSTRUCTION
    if not config.fine_tunes:
        return {"model": model}
    conf: dict[str, Any] = {"log_interval": min(10, theirs.get("log_interval", 10))}
    conf |= {key: count for key, count in _KEPT_FILES.items() if key not in theirs}
    if part == "llm" and "monitor" not in theirs:
        conf["monitor"] = "wer"
    if part != "hifigan" and theirs.get("scheduler") != "constantlr":
        conf |= _FINE_TUNING
    if (theirs.get("max_epoch") or _PRETRAINING_EPOCHS) >= _PRETRAINING_EPOCHS:
        if {("train_conf", "max_epoch"), ("train_conf", "max_steps")} & leaves(given.values).keys():
            conf["max_epoch"] = None  # The user's own end is the only one.
        else:
            conf |= _ENDS[part]
    return {"model": model | {"use_spk_embedding": True, "holdout": 0.1}, "train_conf": conf}


def resolved_recipe(
    config: CosyVoiceConfig, overrides: Sequence[str], family: type[Family], start: RunStart | None = None
) -> ResolvedRecipe:
    given = _given(overrides, config.path)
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
    own = {"name": "cosyvoice", "part": config.part, "kind": config.kind}
    values = {"data": data, "train_conf": _plain(config.section("train_conf", Mapping))}
    if own["kind"] == "HiFiGan":  # Its whole loss rises and falls with the discriminator's skill.
        values["train_conf"].setdefault("monitor", "loss_mel")
    if config.pretrained is not None and (encoder := config.pretrained / "campplus.onnx").is_file():
        values["speaker_encoder"] = {"weights": str(encoder.absolute())}
    layers = Settings(values | {"model": own}, {(): str(config.path)})
    written = leaves(_translated(layers.values, config.part))
    layers = layers.overlaid(Settings(_defaults(config, pipeline, given)))
    if grpo.is_on(layers.overlaid(given)):
        layers = layers.overlaid(grpo.defaults({}, given))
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
    overridden = moved | set(leaves(given.values))
    return ResolvedRecipe(recipe, None, written, overridden, start or RunStart(), set(SECTIONS))


def _translated(values: dict[str, Any], part: str) -> dict[str, Any]:
    if not isinstance(conf := values["train_conf"], dict):
        return values
    return values | {"train_conf": _as_phases(conf) if part == "hifigan" else conf | _optimizer(conf)}


def _plain(value: Any) -> Any:
    """Return a value without the YAML library's own containers."""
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
