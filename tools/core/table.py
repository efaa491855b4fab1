"""The families that a recipe can name. An entry here is all that a new one needs outside its folder."""

from pathlib import Path
from typing import Any

from lockstep.conf.loader import RecipeError, nearest

from . import exported, plugins

_FOLDER = "lockstep.tools.families"
FAMILIES = {
    "flow_tts": "flow:Flow",
    "mel_regression": "regression:Regression",
    "vocoder": "vocoder:Vocoder",
    "gpt": "gpt:Gpt",
    "codec_lm": "codec_lm:CodecLm",
    "speech_lm": "speech_lm:SpeechLm",
}
DEFAULT = "flow_tts"


def family_named(name: Any, place: str) -> Any:
    """The class for `model.name`. A user's class that is no family is a model, which has a family too."""
    if plugins.names_code(name):
        found = plugins.find(name)
        is_family = isinstance(found, type) and issubclass(found, plugins.find("lockstep:Family"))
        return found if is_family else plugins.find(f"{_FOLDER}.own:OwnModel")
    if str(name) not in FAMILIES:
        hint = f"Did you mean {guess}? " if (guess := nearest(str(name), FAMILIES)) else ""
        raise RecipeError(
            f"{place}: model.name cannot be {name!r}. {hint}"
            f"The choices are {', '.join(FAMILIES)}, file.py:Class."
        )
    return plugins.find(f"{_FOLDER}.{FAMILIES[name]}")


def source_class(flags: Any) -> Any:
    """`--model` brings a recipe of CosyVoice's. So does `--pretrained`, unless it alone names ours."""
    pretrained, foreign = getattr(flags, "pretrained", None), getattr(flags, "model", None)
    foreign = foreign or (pretrained and (getattr(flags, "checkpoint", None) or not _is_ours(pretrained)))
    return plugins.find(
        f"{_FOLDER}.cosyvoice.source:CosyVoiceSource" if foreign else f"{__package__}.source:Source"
    )


def tuning_class(pretrained: str) -> Any:
    ours = _is_ours(pretrained)
    return plugins.find(
        f"{__package__}.tuning:Tuning" if ours else f"{_FOLDER}.cosyvoice.tuning:CosyVoiceTuning"
    )


def _is_ours(pretrained: str) -> bool:
    """A weights file, an export or a run's folder."""
    path = Path(pretrained).expanduser()
    is_run = any([*path.glob("best*.pt"), *path.glob("epoch_*.pt")]) and not any(path.glob("cosyvoice*.yaml"))
    return path.is_file() or exported.is_export(path) or is_run


def has_family(info: dict[str, Any]) -> bool:
    """Whether a checkpoint's YAML names its family. Any other needs `--model` or `--pretrained`."""
    name = info["recipe"].get("model", {}).get("name") if isinstance(info.get("recipe"), dict) else None
    return name in FAMILIES or plugins.names_code(name)
