"""Batches for a vocoder: from each clip one crop of its samples, with the mel frames that belong to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..audio import resample
from ..corpus.corpus import Corpus
from ..corpus.stamps import hash64
from ..errors import BadClip
from ..mel import MelConfig, MelSpectrogram
from .collate import Collated, CollateJob
from .planned import planner_for
from .speech import SpeechLoader

_LONGEST_CROP = 1024  # frames, of those that are looked for


@dataclass
class CropCollator:
    """Where a crop lies depends on the job's seed and the clip's id alone."""

    mel: MelConfig
    frames: int
    max_seconds: float

    def __post_init__(self) -> None:
        self._spectrogram = MelSpectrogram(self.mel)

    @torch.no_grad()
    def __call__(self, task: CollateJob) -> Collated:
        result, clips, crops = Collated(), [], []
        for clip in task.clips:
            try:
                wav = resample(*clip.decode(self.max_seconds), self.mel.sample_rate)
            except BadClip as error:
                result.dropped.append((clip.utt, error.detail))
                continue
            clips.append(clip)
            crops.append(self._crop(wav, np.random.default_rng([*task.seed, hash64(clip.utt)])))
        if clips:
            wavs, mels = (torch.stack(part).numpy() for part in zip(*crops, strict=True))
            result.batch = {
                "utts": [clip.utt for clip in clips],
                "speakers": [clip.speaker for clip in clips],
                "wav": wavs,
                "mel": mels,
                "audio_seconds": wavs.size / self.mel.sample_rate,
            }
        return result

    def _crop(self, wav: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Samples (frames * hop_length,), and the frames (frames, n_mels) that the whole clip has there."""
        hop = self.mel.hop_length
        wav = F.pad(wav, (0, max(0, (self.frames + 1) * hop - len(wav))))
        first = int(random.integers(len(wav) // hop - self.frames))
        reach = -(-self.mel.n_fft // hop)  # Frames beyond which a window sees nothing of the crop.
        before = min(first, reach)
        mel = self._spectrogram(wav[(first - before) * hop : (first + self.frames + reach) * hop])
        return wav[first * hop : (first + self.frames) * hop], mel[before : before + self.frames]


class CropLoader(SpeechLoader):
    """An epoch takes one crop of `frames` frames from each clip. In CV it is the same one every time.

    A batch has `data.max_frames // frames` crops. The options are those of `SpeechLoader`.
    """

    def __init__(self, corpus: Corpus, frames: int, **options: Any) -> None:
        super().__init__(corpus, corpus.vocabulary(), **options)
        self._collate = CropCollator(corpus.mel, frames, corpus.data.max_seconds)
        self._planner = planner_for(corpus, np.arange(len(corpus)), np.full(len(corpus), frames, np.int32))

    def _possible_frames(self) -> Iterator[np.ndarray]:
        """A plan names the length of its crops only through a hash."""
        yield from super()._possible_frames()
        yield from (np.full(len(self.corpus), frames, np.int32) for frames in range(1, _LONGEST_CROP + 1))
