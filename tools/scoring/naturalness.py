"""This module predicts the mean opinion score of speech, with DistillMOS."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from statistics import fmean
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.length_groups import length_groups, map_groups
from lockstep.loaded_models import loaded_once

from ..core.errors import UsageError
from .pretrained import inferring

WINDOW = 122880  # The samples that DistillMOS takes at a time. It pads a shorter clip with zeros.
_MOST_HOP, _FRAME = 16000, 320
#: A frame of its convolutions sees fewer than so many frames on each side.
_REACH = 6
_STEP = 16 * _FRAME  # Lengths are multiples of this, since each new shape costs a kernel.
#: The samples that go through the convolutions together, and the windows that go through the transformer.
_CPU_SAMPLES, _GPU_SAMPLES = WINDOW, 16 * WINDOW
_CPU_WINDOWS, _GPU_WINDOWS = 4, 32


class Naturalness:
    """This callable gives each clip the score that DistillMOS gives it alone, but for rounding."""

    def __init__(self) -> None:
        try:
            from distillmos import ConvTransformerSQAModel
        except ImportError as error:
            raise UsageError(f"mos needs DistillMOS: pip install distillmos ({error})") from None
        with redirect_stdout(io.StringIO()):  # It prints where its weights lie.
            self.model: Any = loaded_once(lambda: Naturalness, ConvTransformerSQAModel).eval()
        self.model.cnn.to(memory_format=torch.channels_last)

    def __call__(self, wavs_16k: Sequence[Tensor]) -> list[float]:
        """Return the opinion score of each clip of (N_i,) samples, from 1 to 5."""
        by_clip = list(map(_windows, wavs_16k))
        windows, device = [window for own in by_clip for window in own], next(self.model.parameters()).device
        most = _CPU_WINDOWS if device.type == "cpu" else _GPU_WINDOWS
        order = sorted(range(len(windows)), key=lambda number: -len(windows[number]))
        groups = [order[first : first + most] for first in range(0, len(order), most)]
        with inferring(self.model):
            scores = iter(map_groups(lambda some: self._scores(some, device), windows, groups))
        return [fmean(islice(scores, len(own))) for own in by_clip]

    def _scores(self, windows: list[Tensor], device: torch.device) -> list[float]:
        budget = _CPU_SAMPLES if device.type == "cpu" else _GPU_SAMPLES
        groups = length_groups(list(map(_padded_length, windows)), budget)
        features = torch.stack(map_groups(lambda some: self._features(some, device), windows, groups))
        return (1 + 4 * self.model.transformer_pool_attn(features.mT)).tolist()

    def _features(self, windows: list[Tensor], device: torch.device) -> list[Tensor]:
        """Return (C, 384) for each window. The convolutions see little of the zeros that fill a short one.

        Those give the same frame again and again, but for the last few.
        """
        length = max(map(_padded_length, windows))
        x = torch.stack([F.pad(window, (0, length - len(window))) for window in windows]).to(device)
        features = self.model.cnn(x / (x.abs().amax(1, keepdim=True) + 1e-8))
        sound, silence, edge = features.tensor_split([-_REACH - 1, -_REACH], 2)
        return list(torch.cat([sound, silence.expand(-1, -1, 1 + (WINDOW - length) // _FRAME), edge], 2))


def _padded_length(window: Tensor) -> int:
    return min(WINDOW, math.ceil((len(window) + (2 * _REACH + 1) * _FRAME) / _STEP) * _STEP)


def _windows(wav: Tensor) -> list[Tensor]:
    """Return the windows whose scores DistillMOS averages: evenly spread, and at most a second apart."""
    excess = max(len(wav) - WINDOW, 0)
    starts = (int(share * excess) for share in np.linspace(0, 1, math.ceil(excess / _MOST_HOP) + 1))
    return [wav[start : start + WINDOW] for start in starts]
