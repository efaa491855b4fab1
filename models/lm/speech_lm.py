"""This model leads from a text and a speaker embedding to speech tokens, by the transformer of `gpt.py`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.row_random import RowRandom

from ..config import SpeechLMConfig
from ..errors import ModelError
from ..layers.basic import Linear, length_mask, weight_flops
from ..layers.statistics import Standardising
from ..layers.transformer import Transformer
from .gpt import IGNORED, Sampler, check_ids, perplexity_of, token_report
from .preference import TokenScoring

_KEYS = ("text", "text_lengths", "embedding", "speech_token", "speech_token_lengths")


class SpeechTokenLM(Standardising):
    """This reads `speaker, text, boundary, speech tokens`, and predicts those tokens and a last boundary."""

    def __init__(self, config: SpeechLMConfig, *, vocab_size: int, embedding_dim: int) -> None:
        super().__init__(embedding_dim=embedding_dim)
        self.config = config
        self.boundary = config.speech_vocab_size
        self.speaker = Linear(embedding_dim, config.width)
        self.text_embedding = nn.Embedding(vocab_size, config.width)
        self.speech_embedding = nn.Embedding(self.boundary + 1, config.width)
        self.transformer = Transformer(config, causal=True, checkpointing=config.activation_checkpointing)
        self.head = Linear(config.width, self.boundary + 1, gain=0.25, bias=False)

    def forward(self, batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Tensor]:
        """Return the loss and the accuracy per speech token, the closing boundary included."""
        return token_report(*self.logits_and_targets(batch, device), per_example=True)

    def logits_and_targets(
        self, batch: Mapping[str, Any], device: torch.device | str
    ) -> tuple[Tensor, Tensor]:
        """Return the logits (B, S + 1, V) and the targets (B, S + 1), for S speech tokens."""
        if "speech_token" not in batch:
            raise ModelError("the batch has no speech_token; train this model on shards with that column")
        text, text_lengths, embedding, speech, lengths = (
            batch[k].to(device, non_blocking=True) for k in _KEYS
        )
        RowRandom(batch, device, text.shape[0]).seed_dropout(self)
        speech = speech.long().masked_fill(~length_mask(lengths, speech.shape[1]), 0)
        if speech.device.type == "cpu" and not torch.compiler.is_compiling():
            check_ids("speech token (see speech_vocab_size)", speech, self.boundary)
        position = torch.arange(speech.shape[1] + 1, device=speech.device)
        targets = F.pad(speech, (0, 1)).masked_fill(position == lengths[:, None], self.boundary)
        targets = targets.masked_fill(position > lengths[:, None], IGNORED)
        return self.head(self._states(text, text_lengths, embedding, speech)), targets

    def generate(
        self,
        text: Tensor,
        embedding: Tensor,
        max_new_tokens: int,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        seed: int = 0,
        frame: int = 0,
    ) -> Tensor:
        """Return speech tokens (S,) for text (L,) and an embedding (D,), up to the boundary. Use eval mode.

        With a `frame` of so many tokens, the boundary can only follow a whole frame.
        """
        sampler = Sampler(max_new_tokens, temperature, top_k, seed)
        return self.generate_many([(text, embedding)], [sampler], frame)[0]

    @torch.no_grad()
    def generate_many(
        self, inputs: Sequence[tuple[Tensor, Tensor]], samplers: Sequence[Sampler], frame: int = 0
    ) -> list[Tensor]:
        """Return what `generate` gives for each text and embedding. A row that ends leaves the batch."""
        for text, embedding in inputs:
            if text.ndim != 1 or len(text) == 0 or embedding.ndim != 1:
                raise ModelError("give one text of at least one token, and one speaker embedding")
            check_ids("text token", text, self.text_embedding.num_embeddings)
        device = self.embedding_mean.device
        prompts = (
            nn.utils.rnn.pad_sequence([text.to(device) for text, _ in inputs], batch_first=True),
            torch.tensor([len(text) for text, _ in inputs], device=device),
            torch.stack([embedding.to(device) for _, embedding in inputs]),
        )
        drawn: list[list[int]] = [[] for _ in inputs]
        for step in range(max(sampler.max_new_tokens for sampler in samplers)):
            live = [n for n, row in enumerate(drawn) if len(row) == step < samplers[n].max_new_tokens]
            if not live:
                break
            speech = torch.tensor([drawn[row] for row in live], dtype=torch.long, device=device)
            texts, lengths, voices = (each[live] for each in prompts)
            logits = self.head(self._states(texts, lengths, voices, speech)[:, -1]).cpu()
            may_end = not frame or (step > 0 and step % frame == 0)
            for row, scores in zip(live, logits if may_end else logits[:, :-1], strict=True):
                if (token := samplers[row].draw(scores)) != self.boundary:
                    drawn[row].append(token)
        return [torch.tensor(row, dtype=torch.long, device=device) for row in drawn]

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return perplexity_of(means)

    def flops(self, batch: Mapping[str, Any]) -> float:
        """Return the operations in the products of a training forward and backward, by the padded shapes."""
        examples, speech = batch["speech_token"].shape
        body = self.transformer.flops(examples, batch["text"].shape[1] + speech + 2)
        return body + weight_flops(examples * (speech + 1), self.head)

    def _states(self, text: Tensor, text_lengths: Tensor, embedding: Tensor, speech: Tensor) -> Tensor:
        """Return (B, S + 1, width) the states at the boundary and at each speech token."""
        voice = self.speaker(self._standard_embedding(embedding))[:, None]
        spoken = self.speech_embedding(F.pad(speech, (1, 0), value=self.boundary))
        parts = torch.cat([voice.to(spoken.dtype), self.text_embedding(text), spoken], 1)
        # Close the gap that text padding leaves, so that all padding is at the end and out of sight.
        position = torch.arange(parts.shape[1], device=parts.device)
        gap = text.shape[1] - text_lengths[:, None]
        source = torch.where(position > text_lengths[:, None], position + gap, position)
        hidden = self.transformer(_rows(parts, source.clamp(max=parts.shape[1] - 1)))
        return _rows(hidden, position[: spoken.shape[1]] + text_lengths[:, None] + 1)


def _score(
    model: SpeechTokenLM, batch: Mapping[str, Any], device: Any
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    logits, targets = model.logits_and_targets(batch, device)
    losses = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="none")
    counts = (targets != IGNORED).sum(1)
    return token_report(logits, targets, per_example=True), -losses.view_as(targets).sum(1), counts


TOKEN_SCORING = TokenScoring(_score, lambda _, batch: float((batch["speech_token_lengths"] + 1).sum()))


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """Return (B, N, C) the rows of x (B, T, C) at positions (B, N)."""
    return x.gather(1, index[..., None].expand(-1, -1, x.shape[2]))
