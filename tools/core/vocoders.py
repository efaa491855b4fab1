"""Finding the vocoder that `synthesis.vocoder` names."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lockstep.executor.checkpoint.weights_files import read_weights
from lockstep.frontend import MelConfig, MelSpectrogram
from lockstep.models import GriffinLim, ModelError
from lockstep.models.vocoders.vocos import Vocos, check_mel

from .errors import UsageError
from .speech_data import SpeechTask
from . import exported
from .trained import describe, read_tensors, resolved


class Vocoding:
    """Between samples and mels, by the `mel` and the `synthesis.vocoder` of a task's recipe."""

    def __init__(self, task: SpeechTask) -> None:
        self.task, self.rate = task, task.recipe.mel.sample_rate
        self.spectrogram = MelSpectrogram(task.recipe.mel)

    @cached_property
    def vocoder(self) -> GriffinLim | Vocos:
        return load_vocoder(self.task.recipe.synthesis.vocoder, self.task.recipe.mel, self.task.device)

    def vocode(self, mel: Tensor, vocoder: Vocos | None = None) -> Tensor:
        """(T, n_mels) to (N,) on the CPU. What would clip is turned down instead."""
        device = self.task.device if vocoder is None else vocoder.out.weight.device
        wav = (vocoder or self.vocoder)(mel.to(device)).cpu()
        if not wav.isfinite().all():
            raise ModelError("the speech holds samples that are not numbers; check the weights")
        return wav / (wav.abs().max() / 0.99).clamp(min=1)


def load_vocoder(name: str, mel: MelConfig, device: torch.device) -> GriffinLim | Vocos:
    """What turns a log-mel (T, n_mels) on `device` into samples (N,). It must have been made for `mel`."""
    if name == "griffin_lim":
        return GriffinLim(MelSpectrogram(mel).filters, mel.n_fft, mel.hop_length, mel.center)
    path, wanted = Path(name).expanduser(), mel.model_dump(exclude={"preset"})
    if path.name == exported.VOCODER or exported.is_export(path):
        folder = path if path.is_dir() else path.parent
        recipe = exported.read_settings(folder)["recipe"]
        if recipe["synthesis"].get("vocoder") != exported.VOCODER:
            raise UsageError(f"{folder} was exported without a vocoder. Name another one, or griffin_lim.")
        own, weights = recipe["mel"], read_tensors(folder / exported.VOCODER)
    elif path.suffix == ".pt" or any(path.glob("*.pt")):
        own, weights = _trained(resolved(path))
    else:
        return Vocos.load(name, wanted).to(device)
    check_mel(name, {key: own.get(key) for key in wanted}, wanted)
    try:
        return Vocos.with_weights(weights, wanted).to(device)
    except (KeyError, RuntimeError):
        raise UsageError(
            f"The weights of the vocoder {name} do not fit its settings. Copy it again."
        ) from None


def _trained(path: Path) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The mel settings and the generator's weights of a checkpoint of conf/vocoder.yaml."""
    recipe = describe(path)["recipe"]
    if (kind := recipe.get("model", {}).get("name")) != "vocoder":
        raise UsageError(f"{path} is a {kind} model, not a vocoder. Train one with --config vocoder.")
    weights = read_weights(path)[0].items()
    return recipe["mel"], {
        key.partition(".")[2]: value for key, value in weights if key.startswith("generator.")
    }
