"""The vocoders take a batch as one long mel, with gaps between the clips. That needs no padding."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.length_groups import length_groups, map_groups

from ..errors import ModelError

#: Frames at once: what stays in a CPU's cache, and about 1 GB on a GPU.
_CPU_FRAMES, _GPU_FRAMES = 2000, 32000
_REACH = 3  # Of a convolution of the ConvNeXt, to each side.


def vocode_joined(
    mels: Sequence[Tensor],
    waveform: Callable[[Tensor, Tensor, list[int]], Tensor],
    span: Callable[[int], slice],
    sizes: tuple[int, int, int],
) -> list[Tensor]:
    """Turn log-mels (T, n_mels) into waveforms (N,). `sizes` are n_mels, n_fft and the hop.

    `waveform(mel, mask, frames)` gets the joined mel, (T, 1) which is 0 in the gaps, and the frames of each
    clip with its gap. It returns all the samples of its windows. `span` says which of them a clip of so many
    frames keeps.
    """
    n_mels, n_fft, hop = sizes
    gap = max(_REACH, -(-n_fft // hop))
    for mel in mels:
        if mel.ndim != 2 or len(mel) == 0 or mel.shape[1] != n_mels:
            raise ModelError(f"the vocoder takes a mel of (frames, {n_mels}), not {tuple(mel.shape)}")

    def run(group: list[Tensor]) -> list[Tensor]:
        joined = torch.cat([F.pad(mel.float(), (0, 0, 0, gap)) for mel in group])
        if joined.isnan().any():
            raise ModelError("the mel holds values that are not numbers; check the model's weights")
        mask = torch.cat([torch.arange(len(mel) + gap) < len(mel) for mel in group]).to(joined)
        frames = [len(mel) + gap for mel in group]
        samples = waveform(joined, mask[:, None], frames)
        starts = accumulate(frames, initial=0)
        return [samples[start * hop :][span(len(mel))] for mel, start in zip(group, starts, strict=False)]

    budget = _CPU_FRAMES if all(mel.is_cpu for mel in mels) else _GPU_FRAMES
    return map_groups(run, mels, length_groups(list(map(len, mels)), budget))


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Turn (..., T, window) into (..., N) and perhaps some zeros. This is quicker than `F.fold`."""
    count, parts = frames.shape[-2], frames.split(hop, -1)
    sums = frames.new_zeros(*frames.shape[:-2], count + len(parts) - 1, hop)
    for number, part in enumerate(parts):
        sums[..., number : number + count, : part.shape[-1]].add_(part)
    return sums.flatten(-2)
