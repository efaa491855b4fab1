"""This module embeds voices with a speaker verification model of transformers, such as WavLM."""

from collections.abc import Sequence
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.length_groups import map_groups

from .metric_cache import model_identity
from .pretrained import Batcher, inferring, load_whole, loading, pieces_of

_LEAST_SECONDS = 0.5  # Less audio leaves the pooling no two frames.


class SpeakerModel:
    def __init__(self, name: str) -> None:
        way_out = (
            "Give --speaker_model the Hugging Face id or the folder of a speaker verification model, such as "
            "microsoft/wavlm-base-plus-sv."
        )
        with loading(f"the speaker model {name}", way_out):
            from transformers import AutoModelForAudioXVector

            self.model = load_whole(AutoModelForAudioXVector, name)
            self._batcher = Batcher(name, self.model)
        self.identity, self.sample_rate = model_identity(name), self._batcher.sample_rate

    def embed_clips(self, clips: Sequence[Tensor]) -> Tensor:
        """Turn B clips of (N_i,) samples into unit vectors (B, dim). A long clip gets its pieces' mean."""
        least = round(_LEAST_SECONDS * self.sample_rate)
        by_clip = [pieces_of(F.pad(clip, (0, max(0, least - len(clip)))), self.sample_rate) for clip in clips]
        pieces = [piece for own in by_clip for piece in own]
        with inferring(self.model):
            vectors = iter(map_groups(self._weighted, pieces, self._batcher.groups(pieces)))
            sums = [torch.stack(list(islice(vectors, len(own)))).sum(0) for own in by_clip]
            return F.normalize(torch.stack(sums), dim=1)

    def _weighted(self, wavs: list[Tensor]) -> list[Tensor]:
        """Return each embedding, as long as its clip. The model's own pooling takes in some padding."""
        frames: list[Tensor] = []
        with self.model.tdnn[-1].register_forward_hook(lambda _, __, output: frames.extend(output)):
            _, paddings = self._batcher.forward(wavs)
        own = [each[: len(each) - padding] for each, padding in zip(frames, paddings, strict=True)]
        pooled = torch.stack([torch.cat([each.mean(0), each.std(0)]) for each in own])
        vectors = F.normalize(self.model.feature_extractor(pooled), dim=1)
        return [vector * len(wav) for vector, wav in zip(vectors, wavs, strict=True)]
