"""This vocoder has no weights. It undoes the mel filters, and then searches for a phase that fits."""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.products import linear

from ..errors import ModelError
from .joined import overlap_add, vocode_joined

_INVERSION_STEPS = 64
_PHASE_FRAMES = 256
_LOUDEST_LOG_MEL = 20.0  # far above any recording; keeps an untrained model's output finite


class GriffinLim:
    """This is fast Griffin-Lim (Perraudin et al., 2013) for natural-log magnitude mels under a Hann window.

    torchaudio's version knows centred frames only and fails on clips shorter than a window.
    `filters` is (n_mels, n_fft // 2 + 1). Without `center` the analysis padded by (n_fft - hop_length) / 2.
    """

    def __init__(
        self,
        filters: Tensor,
        n_fft: int,
        hop_length: int,
        center: bool,
        *,
        iterations: int = 64,
        momentum: float = 0.99,
    ) -> None:
        if filters.ndim != 2 or filters.shape[1] != n_fft // 2 + 1:
            raise ModelError(f"mel filters must be (n_mels, {n_fft // 2 + 1}), not {tuple(filters.shape)}")
        if not 0 < hop_length < n_fft:
            raise ModelError(f"frames must overlap, but hop_length is {hop_length} and n_fft {n_fft}")
        self.filters = filters.float().contiguous()
        self.n_fft = n_fft
        self.hop_length = hop_length
        self.center = center
        self.padding = (n_fft if center else n_fft - hop_length) // 2
        self.correction: nn.Module | None = None
        self.iterations = iterations
        self.momentum = momentum
        generator = torch.Generator().manual_seed(0)
        self._phases = 2 * math.pi * torch.rand(_PHASE_FRAMES, filters.shape[1], generator=generator)

    def corrected(self, correction: nn.Module) -> "GriffinLim":
        """Return a copy that multiplies its magnitudes by the `correction` of log-mels (B, T, n_mels)."""
        other = copy.copy(self)
        other.correction = correction
        return other

    def __call__(self, mel: Tensor) -> Tensor:
        """Turn a log-mel (T, n_mels) into a waveform (N,) whose analysis has T frames. It is not clipped."""
        return self.many([mel])[0]

    @torch.no_grad()
    def many(self, mels: Sequence[Tensor]) -> list[Tensor]:
        """Return the waveform of each log-mel, computed in batches."""
        sizes = len(self.filters), self.n_fft, self.hop_length
        return vocode_joined(mels, self._search_phase, self._span, sizes)

    def _span(self, frames: int) -> slice:
        samples = frames * self.hop_length - (self.hop_length // 2 if self.center else 0)
        return slice(self.padding, self.padding + samples)

    def _search_phase(self, mel: Tensor, mask: Tensor, frames: list[int]) -> Tensor:
        magnitude, hop = self.magnitude(mel, mask) * mask, self.hop_length
        window = torch.hann_window(self.n_fft, device=mel.device)
        coverage = overlap_add(window.square() * mask, hop).clamp(min=1e-2)

        def waveform(spectrum: Tensor) -> Tensor:
            real, imaginary = spectrum.real, spectrum.imag  # Several times quicker than `sgn`.
            scale = (real * real).addcmul_(imaginary, imaginary).clamp_(min=1e-24).rsqrt_().mul_(magnitude)
            windows = torch.fft.irfft(torch.complex(real * scale, imaginary * scale), self.n_fft)
            return overlap_add(windows.mul_(window), hop).div_(coverage)

        phase = torch.cat([self.first_phase(count) for count in frames]).to(mel.device)
        estimate = previous = torch.polar(magnitude, phase)
        for _ in range(self.iterations):
            rebuilt = torch.fft.rfft(waveform(estimate).unfold(0, self.n_fft, hop)[: len(mel)] * window)
            pair = torch.view_as_real(previous), torch.view_as_real(rebuilt)
            estimate, previous = torch.view_as_complex(torch.lerp(*pair, 1 + self.momentum)), rebuilt
        return waveform(estimate)

    def first_phase(self, frames: int) -> Tensor:
        """Return (frames, bins) scattered angles.

        They come from a table, so an exported graph has the same.
        """
        return self._phases[torch.arange(frames) % _PHASE_FRAMES]

    def magnitude(self, mel: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return a non-negative spectrum (T, bins) with this log-mel, by Richardson-Lucy steps."""
        mel, filters = mel.float().clamp(max=_LOUDEST_LOG_MEL), self.filters.to(mel.device)
        shares, bands = (filters / filters.sum(0).clamp(min=1e-12)).T.contiguous(), mel.exp()
        magnitude = mel.new_ones(mel.shape[0], filters.shape[1])
        for _ in range(_INVERSION_STEPS):
            magnitude = magnitude * linear(bands / linear(magnitude, filters).clamp(min=1e-12), shares)
        return magnitude if self.correction is None else magnitude * self.correction(mel[None], mask)[0]
