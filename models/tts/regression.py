"""This model turns text and labels into a mel, and learns by masked squared error."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..config import MelRegressionConfig
from ..errors import ModelError
from .acoustic import AcousticModel, Batch, Device, Synthesis
from .aligner import Layout, squared_error

LABELS = ("speaker", "language", "emotion")


class RegressionInputs(NamedTuple):
    """These are the arguments of one call of `synthesize`."""

    text: Tensor
    speaker: int
    language: int
    emotion: int
    speed: float


class MelRegression(AcousticModel):
    """This predicts the mel in one pass. Label ids count from 1; 0 means no label and adds nothing."""

    def __init__(
        self,
        config: MelRegressionConfig,
        *,
        vocab_size: int,
        n_mels: int,
        speakers: int,
        languages: int,
        emotions: int,
    ) -> None:
        super().__init__(config, vocab_size=vocab_size, n_mels=n_mels, decoder_inputs=n_mels)
        self.config = config
        self.speaker = nn.Embedding(speakers + 1, config.encoder.width, padding_idx=0)
        self.language = nn.Embedding(languages + 1, config.encoder.width, padding_idx=0)
        self.emotion = nn.Embedding(emotions + 1, config.encoder.width, padding_idx=0)

    def forward(self, batch: Batch, device: Device) -> dict[str, Tensor]:
        """Return the losses per frame."""
        self._random(batch, device)
        voice = self._voice(batch, device)
        mel, layout, sums = self._align(batch, voice)
        error = squared_error(self._decode(layout, voice), mel, layout.mask)
        return self._report({"mel_loss": error, **sums}, layout)

    def synthesize(
        self, text: Tensor, *, speaker: int = 0, language: int = 0, emotion: int = 0, speed: float = 1.0
    ) -> Synthesis:
        """Speak text (L,) with the given label ids. Call it in eval mode."""
        return self.synthesize_many([RegressionInputs(text, speaker, language, emotion, speed)])[0]

    @torch.no_grad()
    def synthesize_many(self, inputs: Sequence[RegressionInputs]) -> list[Synthesis]:
        """Return what `synthesize` gives for each, to rounding."""
        texts, *columns, speeds = zip(*inputs, strict=True)
        labels = {}
        for name, ids in zip(LABELS, columns, strict=True):
            known = getattr(self, name).num_embeddings - 1
            if wrong := [label for label in ids if not 0 <= label <= known]:
                raise ModelError(f"{name} id {wrong[0]} is outside 0..{known}, the ids that this model knows")
            labels[f"{name}_id"] = torch.tensor(ids)
        voice = self._voice(labels, self.mel_mean.device)
        return self._synthesize(texts, voice, speeds, lambda _rows, _frames, *laid: self._decode(*laid))

    def _voice(self, batch: Batch, device: Device) -> Tensor:
        speaker, language, emotion = (batch[f"{name}_id"].to(device, non_blocking=True) for name in LABELS)
        return 0.5 * (self.speaker(speaker) + self.language(language) + self.emotion(emotion))

    def _decode(self, layout: Layout, voice: Tensor) -> Tensor:
        prior = layout.prior.detach()
        return prior + self.decoder(prior, layout, voice)
