"""This module draws valid tokens from a language model, in batches and with a key-value cache."""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import ModelError
from .codec_lm import CodecLM


class Draw(NamedTuple):
    """A Draw holds all that one sample depends on."""

    #: The tokens up to where the speech begins.
    prefix: Sequence[int]
    seed: int
    most_frames: int


class Sample(NamedTuple):
    codes: Tensor  # (frames, slots)
    #: Whether it drew the end mark before it reached its limit.
    ended: bool
    #: Of each code and of any end mark, under the distribution that it was drawn from.
    log_probabilities: Tensor


class Reader:
    """A Reader runs a model of transformers over rows that grow. They are padded on the left.

    That takes positions and a cache. A model without, such as Mamba, must be given one row at a time.
    """

    def __init__(
        self, run: Callable[..., tuple[Tensor, Any]], takes: Collection[str], prefixes: Sequence[Tensor]
    ) -> None:
        """`run(inputs, **more)` gives the states (B, T, D) and the model's result, and `takes` those names.

        A prefix is ids (T,) or embeddings (T, D). One tensor that is given several times is read once.
        """
        self._run, self._pads = run, "position_ids" in takes
        self._cache_key = "cache" if "cache" in takes else "past_key_values"  # The older name.
        #: (B, D) at the last token of each row.
        self.states: Tensor
        self._cache: Any = None
        distinct, device = {id(prefix): prefix for prefix in prefixes}, prefixes[0].device
        ones = [torch.ones(len(row), dtype=torch.long, device=device) for row in distinct.values()]
        self._inputs, self._mask = (
            nn.utils.rnn.pad_sequence(each, batch_first=True, padding_side="left")
            for each in (list(distinct.values()), ones)
        )
        self._read()
        self.takes_batches = self._pads and self._cache is not None
        if self._pads and self._cache is not None and len(distinct) < len(prefixes):
            rows = torch.tensor([list(distinct).index(id(prefix)) for prefix in prefixes], device=device)
            self._cache.reorder_cache(rows)
            self.states, self._mask = self.states[rows], self._mask[rows]

    def append(self, going: Tensor, inputs: Tensor) -> None:
        """Keep the rows `going` (n,), and give each its next id (n,) or embedding (n, D)."""
        going, inputs = going.to(self._mask.device), inputs[:, None].to(self._mask.device)
        if self._cache is not None and len(going) < len(self._mask):
            self._cache.reorder_cache(going)
        self._inputs = torch.cat([self._inputs, inputs], 1) if self._cache is None else inputs
        self._mask = F.pad(self._mask[going], (0, 1), value=1)
        self._read()

    def _read(self) -> None:
        more: dict[str, Any] = {} if self._cache is None else {self._cache_key: self._cache}
        if self._pads:
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -self._inputs.shape[1] :]
            more |= {"attention_mask": self._mask, "position_ids": positions}
        states, result = self._run(self._inputs, use_cache=True, **more)
        self.states = states[:, -1]
        self._cache = result.get(self._cache_key)


def sample_from(
    reader: Reader,
    logits_of: Callable[[int, list[int]], Tensor],
    inputs_of: Callable[[int, Tensor], Tensor],
    draws: Sequence[Draw],
    slots: int,
    temperature: float,
    top_k: int = 0,
) -> list[Sample]:
    """Draw a sample for each of `draws`. Temperature 0 takes the likeliest token, and `top_k` 0 allows all.

    `logits_of(step, numbers)` is (n, choices) for the samples that go on, with the end mark as the last
    choice. `inputs_of(step, choices)` is what the model then reads.

    Each sample has a generator of its own, on the CPU. A token is the largest of the scores plus Gumbel
    noise, so the rounding that a batch or a device brings changes it only in a near tie.
    """
    if not (0 <= temperature < math.inf and top_k >= 0 and all(draw.most_frames > 0 for draw in draws)):
        raise ModelError("temperature and top_k must be 0 or more, and a sample needs room for one frame")
    generators = [torch.Generator().manual_seed(draw.seed % 2**64) for draw in draws]
    drawn: list[list[tuple[int, float]]] = [[] for _ in draws]
    live, step, end = list(range(len(draws))), 0, 0
    while live:
        scores = _narrowed(logits_of(step, live).cpu().double(), temperature, top_k).log_softmax(1)
        end = scores.shape[1] - 1
        noise = [torch.rand(end + 1, generator=generators[n], dtype=torch.float64) for n in live]
        choices = (scores - (-torch.stack(noise).log()).log()).argmax(1)
        chosen = scores.gather(1, choices[:, None])[:, 0].tolist()
        for number, choice, score in zip(live, choices.tolist(), chosen, strict=True):
            drawn[number].append((choice, score))
        limits = torch.tensor([draws[number].most_frames * slots for number in live])
        going = ((choices < end) & (step + 1 < limits)).nonzero()[:, 0]
        if live := [live[at] for at in going.tolist()]:
            reader.append(going, inputs_of(step, choices[going]))
        step += 1
    return [_sample_of(each, slots, end) for each in drawn]


@torch.no_grad()
def sample(model: CodecLM, draws: Sequence[Draw], temperature: float = 1.0, top_k: int = 0) -> list[Sample]:
    """Run `sample_from` for a `CodecLM` in eval mode. Each sample has at least one frame."""
    device, tokens, rows = next(model.parameters()).device, model.tokens, model.valid_rows()
    prefixes = {tuple(draw.prefix): torch.tensor(draw.prefix, device=device) for draw in draws}
    reader = Reader(
        lambda ids, **more: model.states(input_ids=ids, **more),
        inspect.signature(model.lm.forward).parameters,
        [prefixes[tuple(draw.prefix)] for draw in draws],
    )
    if len(draws) > 1 and not reader.takes_batches:
        return [sample(model, [draw], temperature, top_k)[0] for draw in draws]

    def logits_of(step: int, live: list[int]) -> Tensor:
        may_end = torch.full((len(live),), step > 0 and step % tokens.slots == 0, device=device)
        return model.logits(reader.states, *rows[step % tokens.slots], may_end)

    def ids_of(step: int, choices: Tensor) -> Tensor:
        return tokens.first + step % tokens.slots * tokens.size + choices

    return sample_from(reader, logits_of, ids_of, draws, tokens.slots, temperature, top_k)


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
    codes = torch.tensor(choices[: len(choices) - ended], dtype=torch.long)
    return Sample(codes.view(-1, slots), ended, torch.tensor(scores))
