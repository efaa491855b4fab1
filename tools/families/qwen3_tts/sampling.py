"""This module draws frames in batches: each first code from the talker, and the rest from the predictor."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.models.lm.sampling import Draw, Reader, Sample, sample_from

from .layout import Layout, Line
from .network import FEWEST_FRAMES, Network


def _talk(model: Network, inputs: Tensor, **more: Any) -> tuple[Tensor, Any]:
    result = model.talker.model(inputs_embeds=inputs, **more)
    return result.last_hidden_state, result


class _FrameReader(Reader):
    """A _FrameReader takes one code at a time. The talker reads a frame once that is whole."""

    def __init__(self, model: Network, layout: Layout, lines: Sequence[Line], penalty: float) -> None:
        self._model, self._penalty, self._tables = model, penalty, model.tables
        self._device = device = model.text_offsets.weight.device
        distinct = list({id(line): line for line in lines}.values())
        inputs = model.embed(layout.batch(distinct), device)[0]
        prefixes = {id(line): row[: line.length] for line, row in zip(distinct, inputs, strict=True)}
        # A method of its own would be a cycle, which keeps the cache on the device after the batch.
        super().__init__(partial(_talk, model), ["position_ids"], [prefixes[id(line)] for line in lines])

        rests = [torch.tensor([*line.text[line.length :], layout.pad]) for line in lines]
        ids, at = torch.nn.utils.rnn.pad_sequence(rests, True, layout.pad).unique(return_inverse=True)
        #: (B, L, D) the text side of the coming frames. Its last position is padding.
        self._text = F.embedding(at.to(device), model.embed_text(ids, device))
        #: (B, size + 1) the first codes that each row has drawn.
        self._seen = torch.zeros(len(lines), model.size + 1, dtype=torch.bool, device=device)
        self._frames = 0
        #: The embeddings (B, D) of this frame's codes so far, and the predictor's state and cache after them.
        self._codes: list[Tensor] = []
        self._inner: Any = None

    def logits(self) -> Tensor:
        """Return (B, size + 1) for the next code, with the end mark last."""
        talker = self._model.talker
        if self._codes:
            head = talker.code_predictor.lm_head[len(self._codes) - 1]
            return F.pad(head(self._inner.last_hidden_state[:, -1]).float(), (0, 1), value=-math.inf)
        may_end = torch.full((len(self.states),), self._frames >= FEWEST_FRAMES, device=self._device)
        logits = self._model.valid(talker.codec_head(self.states).float(), may_end)
        return logits.where(~self._seen, torch.minimum(logits * self._penalty, logits / self._penalty))

    def append(self, going: Tensor, inputs: Tensor) -> None:
        """Keep the rows `going` (n,), and give each its next code (n,). Rows leave only between frames."""
        going, codes = going.to(self._device), inputs.to(self._device)
        embedded = self._tables[len(self._codes)](codes)
        if not self._codes:
            self._kept, self._seen = going, self._seen[going].scatter(1, codes[:, None], True)
            self._predict(torch.stack([self.states[going].to(embedded.dtype), embedded], 1), None)
        elif len(self._codes) + 1 < len(self._tables):
            self._predict(embedded[:, None], self._inner.past_key_values)
        else:
            kept, self._seen = self._kept[going], self._seen[going]
            self._text = self._text[kept]
            text = self._text[:, min(self._frames, self._text.shape[1] - 1)]
            super().append(kept, torch.stack(self._codes).sum(0)[going] + embedded + text)
            self._codes, self._frames = [], self._frames + 1
            return
        self._codes.append(embedded)

    def _predict(self, inputs: Tensor, cache: Any) -> None:
        predictor = self._model.talker.code_predictor
        inputs = predictor.small_to_mtp_projection(inputs)
        self._inner = predictor.model(inputs_embeds=inputs, past_key_values=cache, use_cache=True)


@torch.no_grad()
def sample(
    model: Network,
    layout: Layout,
    lines: Sequence[Line],
    draws: Sequence[Draw],
    temperature: float,
    top_k: int = 0,
    repetition_penalty: float = 1.0,
) -> list[Sample]:
    """Continue each line by its draw's seed and limit. A line that is given several times is read once."""
    reader = _FrameReader(model, layout, lines, repetition_penalty)
    slots = len(model.tables)
    return sample_from(
        reader, lambda *_: reader.logits(), lambda _, codes: codes, draws, slots, temperature, top_k
    )
