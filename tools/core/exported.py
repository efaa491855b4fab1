"""The layout of an exported folder, and reading its settings. Importing this does not import torch."""

import json
from pathlib import Path
from typing import Any

from lockstep.migrations import run_metadata

from .errors import UsageError

FORMAT_VERSION = 1
SETTINGS = "voice.json"
MODEL, VOCODER, SPEAKER_ENCODER = "model.safetensors", "vocoder.safetensors", "speaker_encoder.safetensors"
SPEAKER_GRAPH = "speaker_encoder.onnx"  # In place of the weights, where training had such a file.
CODEC = "codec"  # A folder.
GRAPHS = {name: f"{name}.onnx" for name in ("encoder", "decoder", "vocoder")}
#: With a number after it, the label in place of a dropped speaker's. The others must keep their ids.
DROPPED = "(dropped) "
_SECTIONS = ("model", "mel", "text", "speaker_encoder", "synthesis")


def is_export(path: Path) -> bool:
    return (path / SETTINGS).is_file()


def read_settings(folder: Path) -> dict[str, Any]:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_bytes())
        version = settings["format_version"]
        if version == FORMAT_VERSION and not all(
            isinstance(settings["recipe"][key], dict) for key in _SECTIONS
        ):
            raise ValueError("its recipe lacks a section")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"Cannot read {path} ({error!r}). Copy the exported folder again, whole.") from None
    if version != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}; this Lockstep reads {FORMAT_VERSION}. Upgrade it."
        )
    return run_metadata(settings)


def written_files(folder: Path) -> dict[str, int | None] | None:
    """What an earlier export has put into `folder`, beside its settings. None if it is no export."""
    try:
        settings = read_settings(folder)
    except UsageError:
        return None
    if "lockstep" not in settings:
        return None
    if "files" in settings:
        return dict(settings["files"])
    # An export without a list of its files.
    named = (
        settings["recipe"]["synthesis"].get("vocoder"),
        settings["recipe"]["speaker_encoder"].get("weights"),
    )
    names = [MODEL, *{VOCODER, SPEAKER_ENCODER, SPEAKER_GRAPH}.intersection(named)]
    if all((folder / name).exists() for name in GRAPHS.values()):
        names += [name + end for name in GRAPHS.values() for end in ("", ".data")]
    return dict.fromkeys(names)


def rate_of(conf: Any) -> dict[str, Any]:
    """What an export's settings keep of a `train_conf`, for a fine-tune to take its learning rate from."""
    from .plugins import names_code  # It brings PyYAML, which OnnxVoice's installation lacks.

    knows_rate = "lr" in conf.optim_conf.model_fields_set and not names_code(conf.optim)
    return {"rate": {"lr": conf.optim_conf.lr, "source_lr_share": conf.source_lr_share}} if knows_rate else {}


def as_checkpoint(folder: Path) -> dict[str, Any]:
    """The settings in the form of a checkpoint's YAML, with the paths that its files have on this machine."""
    settings = read_settings(folder)
    recipe, folder = settings["recipe"], folder.absolute()
    if recipe["synthesis"].get("vocoder") == VOCODER:
        recipe["synthesis"]["vocoder"] = str(folder / VOCODER)
    if recipe["speaker_encoder"].get("weights") in (SPEAKER_ENCODER, SPEAKER_GRAPH):
        recipe["speaker_encoder"]["weights"] = str(folder / recipe["speaker_encoder"]["weights"])
    for section, key, own in (("model", "pretrained", "."), ("codec", "weights", CODEC)):
        if recipe.get(section, {}).get(key) == own:
            recipe[section][key] = str(folder / own)
    recipe["train_conf"] = {"max_steps": 1}  # A recipe must have an end, though nothing is trained here.
    if rate := settings.get("rate"):  # A fine-tune takes its own from that.
        share = rate.get("source_lr_share")
        recipe["train_conf"] |= {
            "optim": "adamw",
            "optim_conf": {"lr": rate.get("lr")},
            "source_lr_share": share,
        }
    return settings


def read_tensors(path: Path) -> dict[str, Any]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise UsageError(f"Cannot read {path} ({error}). Copy the exported folder again, whole.") from None
