"""In Vocos (Siuzdak, 2023), ConvNeXt blocks predict a spectrum, and an inverse STFT follows.

It reads the files of the `vocos` package. Their class names are only compared, never imported.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor

from lockstep.products import fast_products

from ..errors import ModelError
from .convnext import ConvNeXt, sizes_in
from .joined import overlap_add, vocode_joined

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


class Vocos(ConvNeXt):
    def __init__(
        self, n_mels: int, width: int, hidden: int, layers: int, n_fft: int, hop_length: int, center: bool
    ) -> None:
        super().__init__(n_mels, width, hidden, layers, 2 * (n_fft // 2 + 1))
        if not 0 < hop_length < n_fft:
            raise ModelError(f"frames must overlap, but hop_length is {hop_length} and n_fft {n_fft}")
        self.n_fft, self.hop_length, self.center = n_fft, hop_length, center

    @classmethod
    def with_weights(cls, weights: Mapping[str, Tensor], mel: Mapping[str, Any]) -> "Vocos":
        """Build one in eval mode, with the sizes of `weights`. Bad ones raise KeyError or RuntimeError."""
        with torch.device("meta"):
            model = cls(mel["n_mels"], *sizes_in(weights), mel["n_fft"], mel["hop_length"], mel["center"])
        model.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
        return model.eval()

    @classmethod
    def load(cls, source: str, mel: Mapping[str, Any]) -> "Vocos":
        """Load a folder, a Hugging Face id, or `vocos`. Its features must have the settings in `mel`."""
        features, backbone, head = _read_config(_fetch(source, _FILES[0]))
        check_mel(source, _mel_of(features), mel)
        path = _fetch(source, _FILES[1])
        try:
            stored = torch.load(path, map_location="cpu", weights_only=True)
            parts = ("backbone.", "head.out.")
            weights = {
                name.partition(".")[2]: value for name, value in stored.items() if name.startswith(parts)
            }
            framing = {"n_fft": head["n_fft"], "center": head.get("padding") == "center"}
            model = cls.with_weights(weights, {**mel, **framing})
            sizes = [backbone[key] for key in ("dim", "intermediate_dim", "num_layers")]
            if head["hop_length"] != mel["hop_length"] or sizes != list(model.sizes.values()):
                raise ValueError("the head's hop_length or the backbone's sizes are wrong")
        except Exception as error:  # A damaged archive fails in many ways.
            cause = " ".join(str(error).split())[:300]
            raise ModelError(
                f"{path} is damaged or does not fit its config.yaml ({cause}); fetch both again"
            ) from None
        return model

    def forward(self, mel: Tensor) -> Tensor:
        """Turn a log-mel (T, n_mels) into a waveform (N,). It is not clipped."""
        return self.many([mel])[0]

    @torch.no_grad()
    def many(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Return the waveform of each log-mel, computed in batches."""
        sizes = self.embed.in_channels, self.n_fft, self.hop_length
        with fast_products(self):
            return vocode_joined(
                mels, lambda mel, mask, _: self._samples(mel[None], mask)[0], self._span, sizes
            )

    def spectrum(self, mel: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Turn log-mels (B, T, n_mels) into real and imaginary parts (B, T, n_fft // 2 + 1), in fp32."""
        log_magnitude, phase = self.outputs(mel, mask).chunk(2, dim=2)
        magnitude = log_magnitude.clamp(max=math.log(_LARGEST_MAGNITUDE)).exp()
        return magnitude * phase.cos(), magnitude * phase.sin()

    def generate(self, mel: Tensor) -> Tensor:
        """Turn log-mels (B, T, n_mels) into waveforms (B, N), with gradients."""
        return self._samples(mel, None)[:, self._span(mel.shape[1])]

    def _samples(self, mel: Tensor, mask: Tensor | None) -> Tensor:
        window = torch.hann_window(self.n_fft, device=mel.device).expand(mel.shape[1], -1)
        window = window if mask is None else window * mask
        frames = torch.fft.irfft(torch.complex(*self.spectrum(mel, mask)), self.n_fft) * window
        coverage = overlap_add(window.square(), self.hop_length).clamp(min=1e-11)
        return overlap_add(frames, self.hop_length) / coverage

    def _span(self, frames: int) -> slice:
        size = (frames - 1) * self.hop_length + self.n_fft
        start = (self.n_fft if self.center else self.n_fft - self.hop_length) // 2
        return slice(start, start + min(max(size - 2 * start, self.hop_length), frames * self.hop_length))


def _fetch(source: str, name: str) -> Path:
    folder = Path(source).expanduser()
    if folder.is_dir() and (source != "vocos" or (folder / name).is_file()):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} has no {name}; a Vocos folder holds {' and '.join(_FILES)}")
        return folder / name
    repo = PUBLISHED if source == "vocos" else source
    if repo.count("/") != 1 or repo.startswith(("/", ".", "~")):
        raise ModelError(
            f"the vocoder '{source}' is not griffin_lim, vocos, a checkpoint, a folder or a Hugging Face id"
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
            f"{' and '.join(_FILES)} into a folder and give that in its place"
        ) from error


def _read_config(path: Path) -> tuple[dict[str, Any], ...]:
    """Return the arguments of the feature extractor, the backbone and the head."""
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


def _mel_of(features: dict[str, Any]) -> dict[str, Any]:
    """Return the feature extractor's arguments as mel settings."""
    given = {key: value for key, value in features.items() if key != "padding"}
    rate = given["sample_rate"]
    fixed = {
        "f_min": 0,
        "f_max": rate / 2 if isinstance(rate, int) else None,
        "mel_scale": "htk",
        "floor": 1e-7,
    }
    return fixed | given | {"center": features["padding"] == "center"}


def check_mel(source: str, needed: Mapping[str, Any], mel: Mapping[str, Any]) -> None:
    """Refuse a vocoder that was made for the mel settings `needed`, unless `mel` has them."""
    wrong = [f"{key} {value}, not {mel.get(key)}" for key, value in needed.items() if mel.get(key) != value]
    if wrong:
        raise ModelError(
            f"the vocoder {source} takes other mels than this model makes: it needs {'; '.join(wrong)}. "
            "Use griffin_lim, or train both with the same settings (mel.preset: vocos for the published one)"
        )
