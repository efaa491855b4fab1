"""Drawing codes from a `CodecLM`: batched, with a key-value cache, and among valid tokens alone."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError
from .codec_lm import CodecLM


class Draw(NamedTuple):
    """What one sample depends on."""

    #: The tokens up to where the speech begins.
    prefix: Sequence[int]
    seed: int
    most_frames: int


class Sample(NamedTuple):
    codes: Tensor  # (frames, slots), at least one frame
    #: Whether it drew the end mark before it reached its limit.
    ended: bool
    #: Of each code and of any end mark, under the distribution that it was drawn from.
    log_probabilities: Tensor


@torch.no_grad()
def sample(model: CodecLM, draws: Sequence[Draw], temperature: float = 1.0, top_k: int = 0) -> list[Sample]:
    """Use eval mode. Temperature 0 takes the likeliest token, and `top_k` 0 allows all that are valid.

    Each sample has a generator of its own, on the CPU. A token is the largest of the scores plus Gumbel
    noise, so the rounding that a batch or a device brings changes it only in a near tie.
    """
    if not (0 <= temperature < math.inf and top_k >= 0 and all(draw.most_frames > 0 for draw in draws)):
        raise ModelError("temperature and top_k must be 0 or more, and a sample needs room for one frame")
    reader = _Reader(model, [draw.prefix for draw in draws])
    if len(draws) > 1 and not reader.takes_batches:
        return [sample(model, [draw], temperature, top_k)[0] for draw in draws]
    tokens, rows, live = model.tokens, model.valid_rows(), list(range(len(draws)))
    generators = [torch.Generator().manual_seed(draw.seed % 2**64) for draw in draws]
    drawn: list[list[tuple[int, float]]] = [[] for _ in draws]
    while live:
        step = len(drawn[live[0]])
        slot, states = step % tokens.slots, reader.states
        may_end = torch.full((len(live),), step > 0 and slot == 0, device=states.device)
        logits = model.logits(states, *rows[slot], may_end).cpu().double()
        scores = _narrowed(logits, temperature, top_k).log_softmax(1)
        noise = [torch.rand(tokens.size + 1, generator=generators[n], dtype=torch.float64) for n in live]
        choices = (scores - (-torch.stack(noise).log()).log()).argmax(1)
        for number, choice, row in zip(live, choices.tolist(), scores, strict=True):
            drawn[number].append((choice, float(row[choice])))
        limits = torch.tensor([draws[number].most_frames * tokens.slots for number in live])
        going = ((choices < tokens.size) & (step + 1 < limits)).nonzero()[:, 0]
        live = [live[at] for at in going.tolist()]
        if live:
            reader.append(going, tokens.first + slot * tokens.size + choices[going])
    return [_sample_of(each, tokens.slots, tokens.size) for each in drawn]


def _narrowed(logits: Tensor, temperature: float, top_k: int) -> Tensor:
    if not logits[:, :-1].isfinite().all() or not (logits[:, -1] < math.inf).all():
        raise ModelError("the model's scores are not finite; check the weights")
    if top_k := 1 if temperature == 0 else min(top_k, logits.shape[1]):
        best = logits.topk(top_k)
        logits = torch.full_like(logits, -math.inf).scatter(1, best.indices, best.values)
    return (logits - logits.amax(1, keepdim=True)) / (temperature or 1)


def _sample_of(drawn: list[tuple[int, float]], slots: int, end: int) -> Sample:
    choices, scores = zip(*drawn, strict=True)
    ended = choices[-1] == end
    return Sample(torch.tensor(choices[: len(choices) - ended]).view(-1, slots), ended, torch.tensor(scores))


class _Reader:
    """Runs the model over rows that grow. They are padded on the left, so all are at the same slot.

    That takes positions and a cache. A model without, such as Mamba, is given one row at a time.
    """

    def __init__(self, model: CodecLM, prefixes: Sequence[Sequence[int]]) -> None:
        takes, self._model = inspect.signature(model.lm.forward).parameters, model
        self._cache_key = "cache" if "cache" in takes else "past_key_values"  # The older name.
        self._pads = "position_ids" in takes
        self._cache: Any = None
        device, rows = next(model.parameters()).device, [torch.tensor(prefix) for prefix in prefixes]
        self._ids, self._mask = (
            nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left").to(device)
            for each in (rows, [torch.ones_like(row) for row in rows])
        )
        self._read()
        self.takes_batches = self._pads and self._cache is not None

    def append(self, going: Tensor, ids: Tensor) -> None:
        """Keep the rows `going` (n,), and give each its next token (n,)."""
        going, ids = going.to(self._ids.device), ids[:, None].to(self._ids.device)
        if self._cache is not None and len(going) < len(self._mask):
            self._cache.reorder_cache(going)
        self._ids = torch.cat([self._ids, ids], 1) if self._cache is None else ids
        self._mask = F.pad(self._mask[going], (0, 1), value=1)
        self._read()

    def _read(self) -> None:
        inputs: dict[str, Any] = {} if self._cache is None else {self._cache_key: self._cache}
        if self._pads:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._ids.shape[1] :]
            inputs |= {"attention_mask": self._mask, "position_ids": positions}
        states, result = self._model.states(input_ids=self._ids, use_cache=True, **inputs)
        #: (B, D) at the last token of each row.
        self.states: Tensor = states[:, -1]
        self._cache = result.get(self._cache_key)
