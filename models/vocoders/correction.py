"""This vocoder starts as Griffin-Lim, and learns the fine structure of the spectrum that a mel has lost.

Griffin-Lim finds a good phase for true magnitudes. What makes it sound rough is the smooth spectrum that it
guesses from a mel, which has no harmonics above the lowest few.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..config import VocoderConfig
from ..errors import ModelError
from .convnext import ConvNeXt, sizes_in
from .griffin_lim import GriffinLim

#: About the mean and the spread of the log-mels of speech.
_LEVEL, _SPREAD = -5.0, 2.0
_LARGEST_LOG_FACTOR = 12.0
#: Magnitudes are compared at this power, which is near their loudness.
_POWER, _QUIETEST = 0.3, 1e-5


class Correction(ConvNeXt):
    """A Correction scales Griffin-Lim's magnitudes. An untrained one changes nothing."""

    def __init__(self, n_mels: int, width: int, hidden: int, layers: int, n_fft: int) -> None:
        super().__init__(n_mels, width, hidden, layers, n_fft // 2 + 1)
        for parameter in self.out.parameters():
            nn.init.zeros_(parameter)

    @classmethod
    def with_weights(cls, weights: Mapping[str, Tensor], mel: Mapping[str, Any]) -> "Correction":
        """Build one in eval mode, with the sizes of `weights`. Bad ones raise KeyError or RuntimeError."""
        with torch.device("meta"):
            model = cls(mel["n_mels"], *sizes_in(weights), mel["n_fft"])
        model.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
        return model.eval()

    def forward(self, mel: Tensor, mask: Tensor | None = None) -> Tensor:
        """Turn log-mels (B, T, n_mels) into a factor (B, T, bins) for each of Griffin-Lim's magnitudes."""
        return self.outputs((mel - _LEVEL) / _SPREAD, mask).clamp(max=_LARGEST_LOG_FACTOR).exp()


class CorrectedGriffinLim(nn.Module):
    """This model reads batches of crops: `mel` (B, T, n_mels) and its samples `wav` (B, T * hop_length)."""

    def __init__(self, config: VocoderConfig, plain: GriffinLim) -> None:
        super().__init__()
        self.plain = plain
        self.generator = Correction(
            len(plain.filters), config.width, config.hidden, config.layers, plain.n_fft
        )

    def forward(self, batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Tensor]:
        """Return the mean distance per crop from the true magnitudes, in the frames wholly inside it."""
        mel, wav = (batch[key].to(device, non_blocking=True) for key in ("mel", "wav"))
        n_fft, hop, padding = self.plain.n_fft, self.plain.hop_length, self.plain.padding
        first = -(-padding // hop)
        if (inner := wav[:, first * hop - padding :]).shape[1] < n_fft:
            raise ModelError(
                f"a crop of {mel.shape[1]} frames holds no whole window; raise dataset.crop_frames"
            )
        with torch.autocast("cuda" if mel.is_cuda else "cpu", enabled=False):
            true = torch.fft.rfft(
                inner.unfold(1, n_fft, hop) * torch.hann_window(n_fft, device=wav.device)
            ).abs()
            frames = slice(first, first + true.shape[1])
            guessed = self.plain.magnitude(mel[:, frames].flatten(0, 1)).view_as(true)
        own, true = (
            (each + _QUIETEST) ** _POWER for each in (guessed * self.generator(mel)[:, frames], true)
        )
        distances = (own - true).abs().mean((1, 2))
        result = {"loss": distances.mean(), "weight": mel.new_full((), len(mel))}
        return result if self.training else result | {"per_example": distances.detach()}

    def vocode(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Turn log-mels (T, n_mels) into waveforms (N,)."""
        return self.plain.corrected(self.generator).many(mels)
