"""This module holds the settings of GRPO, and the defaults that it brings for the rest of `train_conf`."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from lockstep.conf.loader import FOLDER, Key, Settings, leaves, nested, read_recipe
from lockstep.conf.validation import Section

from .metrics import SPEECH_METRICS, base_metric
from .plugins import names_code

KEY = ("train_conf", "grpo")
#: `mcd` needs a recording of the text.
REWARDS = [name for name in SPEECH_METRICS if name != "mcd"]
_MONITOR = ("train_conf", "monitor")
_RATE = ("train_conf", "optim_conf", "lr")
_ENDS = {("train_conf", "max_epoch"), ("train_conf", "max_steps")}


class GrpoSection(Section):
    #: The samples of one text.
    samples: Annotated[int, Field(ge=2)] = 8
    texts_per_batch: PositiveInt = 1
    #: Weights by the name of a metric or of a function. A metric that should be low counts negatively.
    rewards: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {
        "wer": 1.0,
        "similarity": 0.5,
        "mos": 0.1,
        "runaway": 0.5,
    }
    #: The reward that one nat of a sample's divergence from the starting weights costs.
    kl: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.002
    #: The nats per token beyond which that cost rises steeply. The recipe `grpo` sets it.
    kl_target: PositiveFloat | None = None
    #: Without --cv_data, this share of the sentences serves for CV. The recipe `grpo` sets it.
    holdout: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    #: By default `synthesis.temperature`.
    temperature: PositiveFloat | None = None
    #: Whether the first launch is still to set the learning rate by the model's size.
    lr_by_size: bool = False

    @field_validator("rewards")
    @classmethod
    def _check_rewards(cls, rewards: dict[str, float]) -> dict[str, float]:
        if unknown := [name for name in rewards if name not in REWARDS and not names_code(name)]:
            raise ValueError(f"{unknown[0]!r} is none of {', '.join(REWARDS)} or file.py:function")
        if not any(rewards.values()):
            raise ValueError("no reward has a weight; give all that you want, such as {wer: 1, mos: 0.1}")
        return rewards


def is_on(settings: Settings) -> bool:
    conf = settings.values.get("train_conf")
    return isinstance(conf, Mapping) and conf.get("grpo") is not None


def own_keys(own: Mapping[Key, object]) -> set[Key]:
    """Return the keys of the user's files, or none if those do not mention GRPO and so would be too fast."""
    return set(own) if any(key[:2] == KEY for key in own) else set()


def defaults(own: Mapping[Key, object], given: Settings) -> Settings:
    """Return GRPO's defaults for the keys that the user's `own` files and `given` overrides leave open."""
    chosen = {*leaves(given.values), *own_keys(own)}
    values = leaves(read_recipe(FOLDER / "grpo.yaml").values)
    values[(*KEY, "lr_by_size")] = not {_RATE, ("train_conf", "source_lr_share")} & chosen
    values |= dict.fromkeys(_ENDS) if _ENDS & chosen else {}  # The user's own end is the only one.
    chosen |= {("train_conf", "batches_per_step")} if ("train_conf", "accum_grad") in chosen else set()
    monitor = {**own, **leaves(given.values)}[_MONITOR] if _MONITOR in chosen else "loss"
    values["train_conf", "monitor_mode"] = {**SPEECH_METRICS, "reward": "max"}.get(
        base_metric(str(monitor)), "min"
    )
    return Settings(nested({key: value for key, value in values.items() if key not in chosen}))
