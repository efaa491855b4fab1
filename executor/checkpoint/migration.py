"""Reading training states of earlier format versions."""

from typing import Any

import torch

from .nested import TENSOR


def from_version_1(tensors: dict[str, Any], meta: dict[str, Any]) -> dict[str, Any]:
    """The outlines of today's parts. Version 1 had one optimizer, and stored its moments by name."""

    def section(name: str) -> dict[str, Any]:
        return {
            key.removeprefix(f"{name}/"): {TENSOR: key} if isinstance(value, torch.Tensor) else value
            for key, value in tensors.items()
            if key.startswith(f"{name}/")
        }

    moments: dict[str, dict[str, Any]] = {}
    for path, value in section("optimizer").items():
        parameter, _, key = path.rpartition("/")
        moments.setdefault(parameter, {})[key] = value
    settings = {
        when: {**of, "schedulers": [of["scheduler"]]} for when, of in meta["optimizer or scheduler"].items()
    }
    states = [{"state": dict(enumerate(moments.values()))}]
    progress, tally, marks = meta["progress"], meta["tally"], meta["reports"]
    parts = {
        "run": {key: meta[key] for key in ("settings", "world_size", "identity", "metadata")},
        "progress": {**progress, "last_good_step": progress["step"] - tally["streak"]},
        "model": section("model"),
        "ema": section("ema"),
        "optimizer": {**settings, "names": [list(moments)], "states": states, "moments_only": True},
        "metrics": {"sums": tally["sums"], "latest": tally["latest"], "streaks": {"": tally["streak"]}},
        "loggers": {"jsonl": {"bytes": marks["sizes"].get("metrics.jsonl", 0)}, "tensorboard": marks},
    }
    if meta["loss_scale"] is not None:
        parts["loss scale"] = meta["loss_scale"]
    # The first hook of a class had the number 1.
    return parts | {key.removesuffix(" 1"): state for key, state in meta.items() if key.startswith("hook ")}
