"""What the files of a run say about themselves, whether Lockstep or CosyVoice wrote them."""

import re
from pathlib import Path
from typing import Any

import yaml

from lockstep.executor.checkpoint.weights_files import read_info

from lockstep.tools.core.recipe import COSYVOICE


def read_any_info(weights: Path) -> dict[str, Any]:
    """As `read_info`, but CosyVoice's own YAML gives `epoch`, `step` and `loss_dict` too."""
    if info := read_info(weights):
        return info
    try:
        # This loader reads every value as text, and builds none of the objects that the file may name.
        theirs = yaml.load(weights.with_suffix(".yaml").read_bytes(), yaml.BaseLoader)
        # Within an epoch, CosyVoice notes the step before the one that it names the file after.
        named = re.fullmatch(r"epoch_\d+_step_(\d+)", weights.stem)
        return {
            "epoch": int(theirs["epoch"]),
            "step": int(named[1] if named else theirs["step"]),
            "loss_dict": {name: _number(value) for name, value in theirs["loss_dict"].items()},
        }
    except (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError):
        return {}  # Such as init.yaml, which has no loss.


def is_cosyvoice(info: dict[str, Any]) -> bool:
    """Whether a checkpoint may be of a CosyVoice model: it has no recipe for one of Lockstep's."""
    return "recipe" not in info or info["recipe"].get("model", {}).get("name") == COSYVOICE


def _number(text: str) -> float:
    return float(text.replace(".inf", "inf").replace(".nan", "nan"))
