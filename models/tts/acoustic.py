"""The text-to-mel models share this: it reads a speech batch, aligns it, and reports losses per frame."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lockstep.length_groups import length_groups, map_groups
from lockstep.row_random import RowRandom

from ..config import AcousticConfig
from ..layers.basic import length_mask
from ..layers.statistics import Standardising
from .aligner import Aligner, Layout, lay_out
from .decoder import FrameDecoder

Batch = Mapping[str, Any]
Device = torch.device | str

#: The padded frames that synthesis decodes at once. On a CPU, more would only add padding.
_CPU_FRAMES, _GPU_FRAMES = 2000, 32000


@dataclass(frozen=True)
class Synthesis:
    """A Synthesis is one synthesised utterance, on the model's device."""

    mel: Tensor  # (T, n_mels) raw log-mel
    durations: Tensor  # (L,) frames per token; they sum to T


class AcousticModel(Standardising):
    """This is an aligner and a frame decoder.

    A subclass says what the voice is and what the decoder learns.
    """

    def __init__(
        self,
        config: AcousticConfig,
        *,
        vocab_size: int,
        n_mels: int,
        decoder_inputs: int,
        embedding_dim: int = 0,
    ) -> None:
        super().__init__(n_mels=n_mels, embedding_dim=embedding_dim)
        self.term_weights = {"prior_loss": config.prior_weight, "duration_loss": config.duration_weight}
        self.aligner = Aligner(config, vocab_size=vocab_size, n_mels=n_mels)
        self.decoder = FrameDecoder(config, inputs=decoder_inputs, n_mels=n_mels)

    @torch.no_grad()
    def align(self, batch: Batch, device: Device) -> Tensor:
        """Return the searched alignment (B, L, T), which is 1 where a frame is a token's. Use eval mode."""
        _, layout, _ = self._align(batch, self._voice(batch, device))
        return layout.path.transpose(1, 2)

    def flops(self, batch: Batch) -> float:
        """Return the operations in the products of a training forward and backward, by the padded shapes."""
        shape = (*batch["text"].shape, batch["mel"].shape[1])
        return self.aligner.flops(*shape) + self.decoder.flops(*shape)

    def _random(self, batch: Batch, device: Device) -> RowRandom:
        """Return the batch's random numbers, and give them to the dropout."""
        random = RowRandom(batch, device, batch["text"].shape[0])
        random.seed_dropout(self)
        return random

    def _voice(self, batch: Batch, device: Device) -> Tensor:
        """Return (B, encoder width) who speaks, and how."""
        raise NotImplementedError

    def _align(self, batch: Batch, voice: Tensor) -> tuple[Tensor, Layout, dict[str, Tensor]]:
        """Return the standardised mel (B, T, n_mels), padded with 0, its layout, and the aligner's sums."""
        text, text_lengths, mel, mel_lengths = (
            batch[key].to(voice.device, non_blocking=True)
            for key in ("text", "text_lengths", "mel", "mel_lengths")
        )
        mel = torch.where(length_mask(mel_lengths, mel.shape[1])[..., None], self._standard_mel(mel), 0.0)
        layout, prior, duration = self.aligner(text, text_lengths, voice, mel, mel_lengths)
        return mel, layout, {"prior_loss": prior, "duration_loss": duration}

    def _report(self, sums: dict[str, Tensor], layout: Layout) -> dict[str, Tensor]:
        """Turn each term's sums per example (B,) into means over the batch's frames."""
        frames = layout.mask.sum(1).float()
        weight = frames.sum()
        total = torch.stack([value * self.term_weights.get(name, 1.0) for name, value in sums.items()]).sum(0)
        result = {"loss": total.sum() / weight, "weight": weight}
        result |= {name: value.detach().sum() / weight for name, value in sums.items()}
        return result | {"per_example": total.detach() / frames, "per_example_weight": frames}

    def _synthesize(
        self,
        texts: Sequence[Tensor],
        voice: Tensor,
        speeds: Sequence[float],
        decode: Callable[[list[int], list[int], Layout, Tensor], Tensor],
    ) -> list[Synthesis]:
        """Lay the texts out, and decode them in groups of similar lengths.

        `decode(rows, frames, layout, voice)` returns the standardised mels (B, T, n_mels) of those rows.
        """
        hidden, means, durations = self.aligner.predict(texts, voice, speeds)
        lengths = durations.sum(1).tolist()

        def run(rows: list[int]) -> list[Synthesis]:
            frames, tokens = [lengths[row] for row in rows], max(len(texts[row]) for row in rows)
            own = rows, slice(tokens)
            layout = lay_out(hidden[own], means[own], durations[own], max(frames))
            mels = self._raw_mel(decode(rows, frames, layout, voice[rows]))
            return [
                Synthesis(mel[: lengths[row]], durations[row, : len(texts[row])])
                for row, mel in zip(rows, mels, strict=True)
            ]

        budget = _CPU_FRAMES if voice.is_cpu else _GPU_FRAMES
        return map_groups(run, range(len(texts)), length_groups(lengths, budget))
