"""The words of each part's `lockstep train`: the family's, then a fine-tune's defaults, then the user's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from lockstep.conf.loader import leaves, parse_overrides
from lockstep.executor.secrets import without_secrets
from lockstep.frontend.corpus.config import DataConfig

from .. import train
from ..core.arguments import flag, setting
from ..core.errors import UsageError
from ..core.measures import MEASURES, measure_of
from ..core.settings import ListeningSection
from ..core.stored_recipe import PER_LAUNCH, Asked
from ..core.tuning import Part
from ..training.command import launch_of
from .steps import free_memory

_ENDS = ("max_steps", "max_epoch")
#: A default gives way where the user sets any key of its group.
_RIVALS = (
    {"train_conf.max_steps", "train_conf.max_epoch"},
    {"train_conf.batches_per_step", "train_conf.accum_grad"},
    {"train_conf.cv_per_step", "train_conf.save_per_step", "train_conf.cv_per_epoch"},
)


@dataclass
class Training:
    """What is left of a part's recipe once it has been checked. The recipe itself may hold a whole model."""

    words: list[str]
    #: The user's values that bear on the result, by dotted key, and those at which the run ends.
    settings: dict[str, Any]
    ends: dict[str, int | None]
    data: DataConfig
    listening: ListeningSection
    speaker_encoder: str


def under(overrides: Sequence[str], *keys: str) -> list[str]:
    """The overrides of these sections or dotted keys."""
    return [
        word for word in overrides if f"{word.partition('=')[0]}.".startswith(tuple(f"{k}." for k in keys))
    ]


def overrides_for(name: str, names: Collection[str], overrides: Sequence[str]) -> list[str]:
    """Those for all parts, then those that begin with this part's name, as in llm.train_conf.max_epoch=3."""
    special = under(overrides, *names)
    own = [word.removeprefix(f"{name}.") for word in under(overrides, name)]
    return [word for word in overrides if word not in special] + own


def training_of(part: Part, overrides: Sequence[str], args: Any) -> Training:
    """Raises what `lockstep train` would raise for its recipe."""
    words = [
        *part.words,
        *flag("device", None if args.device == "auto" else args.device),
        *["--use_amp"] * args.use_amp,
    ]
    recogniser = {"listening.asr_model": args.asr_model} if args.asr_model else {}
    overrides = [*_words(recogniser), *overrides]
    asked = _asked([*words, *overrides])
    conf = asked.recipe.train_conf
    if conf.lora and find_spec("peft") is None:
        raise UsageError("LoRA needs peft: pip install peft")
    if (weights := asked.recipe.data.weights) and len(weights) != 1 + len(args.mix_data):
        raise UsageError("data.weights needs one number for all of --data, and then one for each --mix_data.")
    defaults = part.defaults | {"listening.utterances": 0}
    if conf.accum_grad or not conf.batches_per_step:  # Or the ranks would decide the size of a step.
        defaults["train_conf.batches_per_step"] = conf.accum_grad or 1
    if part.by_speech:
        defaults |= {"train_conf.monitor": args.measures[0], "listening.by_name": True}
    own = asked.own if args.config else {}
    chosen = {".".join(key) for key in (*asked.overridden, *own)}
    chosen = chosen.union(*(group for group in _RIVALS if group & chosen))
    defaults = {key: value for key, value in defaults.items() if key not in chosen}
    given = own | leaves(parse_overrides([*_words(defaults), *overrides]).values)
    listens = part.by_speech or measure_of(conf.monitor) in MEASURES
    settings = {
        ".".join(key): without_secrets({key[-1]: value})[key[-1]]
        for key, value in given.items()
        if not any(
            key[: len(each)] == each for each in (*PER_LAUNCH, *(("train_conf", end) for end in _ENDS))
        )
        and (listens or key[0] != "listening")
    }
    settings |= {"hooks": without_secrets(given.get(("hooks",))), "use_amp": args.use_amp}
    settings["train_conf.early_stop_patience"] = conf.early_stop_patience  # Its default goes by the ends.
    ends = {end: defaults.get(f"train_conf.{end}", getattr(conf, end)) for end in _ENDS}
    data, recipe = asked.recipe.data, asked.recipe
    if "data.max_seconds" not in chosen:
        data = data.model_copy(update={"max_seconds": min(data.max_seconds, DataConfig().max_seconds)})
    words += [*_words(defaults), *overrides]
    training = Training(words, settings, ends, data, recipe.listening, recipe.speaker_encoder.weights)
    del asked, recipe
    free_memory()
    return training


def _asked(words: Sequence[str]) -> Asked:
    return launch_of(train.parse([*words, "--print_config"]))[1]


def _words(values: dict[str, Any]) -> list[str]:
    return [setting(key, value) for key, value in values.items()]
