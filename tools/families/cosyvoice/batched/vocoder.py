"""This runs the `inference` of CosyVoice's HiFT vocoders on a batch, with padding kept out of each row."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..fast.layers import below
from ..inference import drawing_from, generator_of
from .comparison import require_close


class Mel(NamedTuple):
    frames: Tensor  # (bins, T)
    #: Version 2 draws the noise of its source from it.
    generator: torch.Generator


def samples_alone(hift: Any, mel: Mel) -> Tensor:
    with drawing_from(mel.generator):
        return hift.inference(speech_feat=mel.frames[None])[0][0]


def samples(hift: Any, mels: Sequence[Mel]) -> list[Tensor]:
    """Return each mel's (N,) samples.

    Each convolution finds zeros beyond a row's end, as it does alone. The source and the Fourier transforms
    treat that end in ways of their own. They are little work, and run row by row.
    """
    if len(mels) == 1:
        return [samples_alone(hift, mels[0])]
    batch = _padded([mel.frames for mel in mels])
    longest, own_source, own_stft, own_istft = batch.shape[2], hift.m_source.forward, hift._stft, hift._istft

    def lengths_at(size: int) -> list[int]:
        """A tensor of the vocoder has a whole number of positions for each frame, and perhaps one more."""
        return [size - (longest - mel.frames.shape[1]) * (size // longest) for mel in mels]

    def rows_of(x: Tensor) -> list[Tensor]:
        return [x[n : n + 1, ..., :length] for n, length in enumerate(lengths_at(x.shape[-1]))]

    @cache
    def mask(size: int) -> Tensor:
        return below(torch.tensor(lengths_at(size)), size, batch.device).mT

    def masked(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return inputs[0] * mask(inputs[0].shape[2]), *inputs[1:]

    def source(pitch: Tensor) -> tuple[Tensor, None, None]:
        waves = []
        for row, mel in zip(rows_of(pitch.mT), mels, strict=True):
            with drawing_from(mel.generator):
                waves.append(own_source(row.mT)[0][0])
        return pad_sequence(waves, batch_first=True), None, None

    def stft(wave: Tensor) -> list[Tensor]:
        spectra = [own_stft(row) for row in rows_of(wave)]
        return [_padded([row[0] for row in part]) for part in zip(*spectra, strict=True)]

    def istft(magnitude: Tensor, phase: Tensor) -> Tensor:
        waves = [each[0] for each in map(own_istft, rows_of(magnitude), rows_of(phase))]
        return pad_sequence(waves, batch_first=True)

    with ExitStack() as stack:
        for module in hift.modules():
            if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
                stack.enter_context(module.register_forward_pre_hook(masked))
        stack.enter_context(patch.object(hift.m_source, "forward", source))
        stack.enter_context(patch.multiple(hift, _stft=stft, _istft=istft))
        return [row[0] for row in rows_of(hift.inference(speech_feat=batch)[0])]


def _padded(rows: Sequence[Tensor]) -> Tensor:
    """Turn rows (C, T) into (B, C, the longest T)."""
    return pad_sequence([row.T for row in rows], batch_first=True).mT.contiguous()


def check(hift: Any, device: torch.device) -> None:
    """Compare the samples of a short mel beside a longer one with what the checkout makes of it alone."""
    frames = torch.randn(hift.conv_pre.in_channels, 9, generator=torch.Generator().manual_seed(0)).to(device)
    short, again, long = (Mel(frames[:, :count] - 5, generator_of(0, device)) for count in (6, 6, 9))
    require_close(samples(hift, [long, short])[1], samples_alone(hift, again))
