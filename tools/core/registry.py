"""The families that a recipe can name: Lockstep's own, and those of installed packages."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING

from lockstep.conf.loader import RecipeError, nearest

from . import plugins
from .options import Flag

if TYPE_CHECKING:
    from .family import Family

GROUP = "lockstep.families"
_PACKAGE = "lockstep.tools.families"
BUILT_IN = {
    "flow_tts": "flow:Flow",
    "mel_regression": "regression:Regression",
    "vocoder": "vocoder:Vocoder",
    "gpt": "gpt:Gpt",
    "codec_lm": "codec_lm:CodecLm",
    "speech_lm": "speech_lm:SpeechLm",
    "cosyvoice": "cosyvoice.family:CosyVoice",
    "qwen3_tts": "qwen3_tts:Qwen3Tts",
}
DEFAULT = "flow_tts"
#: Where built-in families define their `flags`. These modules import no torch, so that --help is quick.
_FLAGS = {"cosyvoice": "cosyvoice.flags:FLAGS"}
#: The family that takes a user's plain `torch.nn.Module`.
_PLAIN_MODEL = "own:OwnModel"


@cache
def installed() -> dict[str, EntryPoint]:
    """Return the families that installed packages add, by name. None of them replaces a built-in one."""
    return {point.name: point for point in entry_points(group=GROUP) if point.name not in BUILT_IN}


def names() -> list[str]:
    return [*BUILT_IN, *installed()]


def family_named(name: object, place: str = "The recipe") -> type["Family"]:
    """Return the class for a recipe's `model.name`. `place` is where that was written, for messages."""
    from .family import Family

    if isinstance(name, str) and name in BUILT_IN:
        return _load(BUILT_IN[name])
    if isinstance(name, str) and name in installed():
        return _load_installed(installed()[name])
    if plugins.names_code(name):
        found = plugins.find(str(name))
        return found if isinstance(found, type) and issubclass(found, Family) else _load(_PLAIN_MODEL)
    hint = f"Did you mean {guess}? " if (guess := nearest(str(name), names())) else ""
    raise RecipeError(
        f"{place}: model.name cannot be {name!r}. {hint}The choices are {', '.join(names())}, file.py:Class. "
        "A family of another package needs that package installed."
    )


def built_in_flags() -> dict[str, Sequence[Flag]]:
    """Return the flags of each built-in family that has some."""
    return {name: EntryPoint(name, f"{_PACKAGE}.{place}", GROUP).load() for name, place in _FLAGS.items()}


def installed_flags() -> dict[str, Sequence[Flag]]:
    """Return the flags of each installed family. This imports them all."""
    return {name: family_named(name).flags for name in installed()}


def owner_of_flag(flag: str) -> str:
    """Return the name of the family that has declared a flag."""
    return next(
        name
        for flags in (built_in_flags, installed_flags)
        for name, own in flags().items()
        if any(each.name == flag for each in own)
    )


def _load(place: str) -> type["Family"]:
    return EntryPoint(place, f"{_PACKAGE}.{place}", GROUP).load()


def _load_installed(point: EntryPoint) -> type["Family"]:
    from .family import Family

    package = point.dist.name if point.dist else point.module
    try:
        found = point.load()
    except (ImportError, AttributeError) as error:
        raise RecipeError(
            f"The family {point.name} cannot be imported ({error}). Install {package} again, or uninstall it."
        ) from error
    if not (isinstance(found, type) and issubclass(found, Family)):
        raise RecipeError(
            f"{point.value} does not derive from lockstep.Family. Correct {package}'s entry point."
        )
    return found
