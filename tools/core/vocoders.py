"""This module finds the vocoder that `synthesis.vocoder` names."""

from pathlib import Path
from typing import Any

import torch

from lockstep.device_errors import is_device_error
from lockstep.executor.checkpoint.weights_files import read_info, read_weights
from lockstep.frontend.mel import MelConfig, MelSpectrogram
from lockstep.models import GriffinLim
from lockstep.models.vocoders.correction import Correction
from lockstep.models.vocoders.vocos import Vocos, check_mel

from . import exported
from .errors import UsageError
from .runs import resolved

Vocoder = GriffinLim | Vocos


def griffin_lim(mel: MelConfig) -> GriffinLim:
    return GriffinLim(MelSpectrogram(mel).filters, mel.n_fft, mel.hop_length, mel.center)


def load_vocoder(name: str, mel: MelConfig, device: torch.device) -> Vocoder:
    """Return what turns a log-mel (T, n_mels) on `device` into samples (N,). It must be made for `mel`."""
    if name == "griffin_lim":
        return griffin_lim(mel)
    path, wanted = Path(name).expanduser(), mel.model_dump(exclude={"preset"})
    if path.name == exported.VOCODER or exported.is_export(path):
        folder = path if path.is_dir() else path.parent
        recipe = exported.read_settings(folder)["recipe"]
        if recipe["synthesis"].get("vocoder") != exported.VOCODER:
            raise UsageError(f"{folder} was exported without a vocoder. Name another one, or griffin_lim.")
        own, weights = recipe["mel"], exported.read_tensors(folder / exported.VOCODER)
    elif path.suffix == ".pt" or any(path.glob("*.pt")):
        own, weights = _trained(resolved(path))
    else:
        return Vocos.load(name, wanted).to(device)
    check_mel(name, {key: own.get(key) for key in wanted}, wanted)
    try:
        if len(weights["out.bias"]) == mel.n_fft // 2 + 1:  # Vocos has a phase too.
            return griffin_lim(mel).corrected(Correction.with_weights(weights, wanted).to(device))
        return Vocos.with_weights(weights, wanted).to(device)
    except (KeyError, RuntimeError) as error:
        if is_device_error(error):
            raise
        raise UsageError(
            f"The weights of the vocoder {name} do not fit its settings. Copy it again."
        ) from None


def _trained(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return the mel settings and the generator's weights of a vocoder's checkpoint."""
    stored, recipe = read_weights(path)[0], read_info(path).get("recipe", {})
    weights = {key.partition(".")[2]: value for key, value in stored.items() if key.startswith("generator.")}
    if not weights or not recipe:
        raise UsageError(f"{path} is not a vocoder, or lacks its YAML. Train one with --config vocoder.")
    return recipe["mel"], weights
