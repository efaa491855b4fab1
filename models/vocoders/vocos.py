"""Vocos (Siuzdak, 2023) for inference: ConvNeXt blocks predict a spectrum, and an inverse STFT follows.

It reads the files of the `vocos` package. Their class names are only compared, never imported.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import yaml
from torch import Tensor, nn

from ..errors import ModelError

PUBLISHED = "charactr/vocos-mel-24khz"
_FILES = ("config.yaml", "pytorch_model.bin")
_CLASSES = {
    "feature_extractor": "vocos.feature_extractors.MelSpectrogramFeatures",
    "backbone": "vocos.models.VocosBackbone",
    "head": "vocos.heads.ISTFTHead",
}
_FEATURE_DEFAULTS = {
    "sample_rate": 24000,
    "n_fft": 1024,
    "hop_length": 256,
    "n_mels": 100,
    "padding": "center",
}
_LARGEST_MAGNITUDE = 100.0


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = nn.Linear(width, hidden)
        self.pwconv2 = nn.Linear(hidden, width)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        """(T, width) -> the same."""
        return x + self.gamma * self.pwconv2(F.gelu(self.pwconv1(self.norm(self.dwconv(x.T).T))))


class Vocos(nn.Module):
    """Its parts carry the names that they have in the published weights."""

    def __init__(
        self, n_mels: int, width: int, hidden: int, layers: int, n_fft: int, hop_length: int, center: bool
    ) -> None:
        super().__init__()
        self.n_fft, self.hop_length, self.center = n_fft, hop_length, center
        self.embed = nn.Conv1d(n_mels, width, 7, padding=3)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.convnext = nn.Sequential(*(_Block(width, hidden) for _ in range(layers)))
        self.final_layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.out = nn.Linear(width, n_fft + 2)

    @classmethod
    def load(cls, source: str, mel: Mapping[str, Any]) -> "Vocos":
        """From a folder, a Hugging Face id, or `vocos`. Its features must have the settings in `mel`."""
        features, backbone, head = _read_config(_fetch(source, _FILES[0]))
        _check_mel(source, features, mel)
        path = _fetch(source, _FILES[1])
        try:
            sizes = [backbone[key] for key in ("input_channels", "dim", "intermediate_dim", "num_layers")]
            stored = torch.load(path, map_location="cpu", weights_only=True)
            if head["hop_length"] != mel["hop_length"] or not 0 < sizes[3] < len(stored):
                raise ValueError("the head's hop_length or num_layers is wrong")
            with torch.device("meta"):
                model = cls(*sizes, head["n_fft"], head["hop_length"], head.get("padding") == "center")  # type: ignore[call-arg]
            weights = {
                name.partition(".")[2]: value.float()
                for name, value in stored.items()
                if name.startswith(("backbone.", "head.out."))
            }
            model.load_state_dict(weights, assign=True)
        except Exception as error:  # A damaged archive fails in many ways.
            cause = " ".join(str(error).split())[:300]
            raise ModelError(
                f"{path} is damaged or does not fit its config.yaml ({cause}); fetch both again"
            ) from None
        return model.eval()

    @torch.no_grad()
    def forward(self, mel: Tensor) -> Tensor:
        """Log-mel (T, n_mels) -> a waveform (N,). It is not clipped."""
        if mel.ndim != 2 or len(mel) == 0 or mel.shape[1] != self.embed.in_channels:
            raise ModelError(
                f"the vocoder takes a mel of (frames, {self.embed.in_channels}), not {tuple(mel.shape)}"
            )
        if not mel.isfinite().all():
            raise ModelError("the mel holds values that are not numbers; check the model's weights")
        x = self.convnext(self.norm(self.embed(mel.float().T).T))
        log_magnitude, phase = self.out(self.final_layer_norm(x)).chunk(2, dim=1)
        spectrum = torch.polar(log_magnitude.exp().clamp(max=_LARGEST_MAGNITUDE), phase)

        window = torch.hann_window(self.n_fft, device=mel.device)
        frames = torch.stack(
            [torch.fft.irfft(spectrum, self.n_fft) * window, window.square().expand(len(mel), -1)]
        )
        size = (len(mel) - 1) * self.hop_length + self.n_fft
        wav, coverage = F.fold(frames.mT, (1, size), (1, self.n_fft), stride=(1, self.hop_length)).flatten(1)
        start = (self.n_fft if self.center else self.n_fft - self.hop_length) // 2
        kept = slice(start, max(size - start, start + self.hop_length))
        return wav[kept] / coverage[kept].clamp(min=1e-11)


def _fetch(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir() and (source != "vocos" or (folder / name).is_file()):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} has no {name}; a Vocos folder holds {' and '.join(_FILES)}")
        return folder / name
    repo = PUBLISHED if source == "vocos" else source
    if repo.count("/") != 1 or repo.startswith(("/", ".", "~")):
        raise ModelError(
            f"synthesis.vocoder: '{source}' is not griffin_lim, vocos, a folder or a Hugging Face id"
        )
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise ModelError("downloading Vocos needs: pip install huggingface_hub") from None
    try:
        return Path(hf_hub_download(repo, name))
    except Exception as error:  # The hub's client fails in many ways.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"{repo} is no folder, and its {name} cannot be downloaded ({cause}); put its "
            f"{' and '.join(_FILES)} into a folder and give that as synthesis.vocoder"
        ) from error


def _read_config(path: Path) -> tuple[dict[str, Any], ...]:
    """The arguments of the feature extractor, the backbone and the head."""
    try:
        config = yaml.safe_load(path.read_bytes())
        found = {part: config[part]["class_path"] for part in _CLASSES}
        features, backbone, head = (dict(config[part]["init_args"]) for part in _CLASSES)
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not the configuration of a Vocos model ({error!r})") from None
    for part, name in found.items():
        if name != _CLASSES[part]:
            raise ModelError(f"{path}: the {part} is {name}, but only {_CLASSES[part]} is supported")
    return _FEATURE_DEFAULTS | features, backbone, head


def _check_mel(source: str, features: dict[str, Any], mel: Mapping[str, Any]) -> None:
    given = {key: value for key, value in features.items() if key != "padding"}
    fixed = {"f_min": 0, "f_max": mel["sample_rate"] / 2, "mel_scale": "htk", "floor": 1e-7}
    if isinstance(given["sample_rate"], int):
        fixed["f_max"] = given["sample_rate"] / 2
    needed = fixed | given | {"center": features["padding"] == "center"}
    wrong = [f"{key} {value}, not {mel.get(key)}" for key, value in needed.items() if mel.get(key) != value]
    if wrong:
        raise ModelError(
            f"the vocoder {source} takes other mels than this model makes: it needs {'; '.join(wrong)}. "
            "Use griffin_lim, or train with those settings (mel.preset: vocos for the published model)"
        )
