"""This is a causal language model of transformers that writes the codes of a neural codec."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import ModelError
from .gpt import perplexity_of
from .preference import TokenScoring

Batch = Mapping[str, Any]

MOST_LOGITS = 2**26  # At one time: 256 MB.
#: Stands in for the head's result, to show what a model does to its logits afterwards.
_PROBE = (2.0**-12, -3.0, 20.0, 2.0**40)


@dataclass(frozen=True)
class CodeTokens:
    """This says where speech lies in a vocabulary. A frame has `slots` codes, each with `size` tokens."""

    first: int
    slots: int
    size: int
    #: The end mark. It is valid after each whole frame.
    end: int

    def of(self, codes: Tensor) -> list[int]:
        """Return the tokens for codes (frames, slots)."""
        return (self.first + self.size * torch.arange(self.slots) + codes).flatten().tolist()


class Line(NamedTuple):
    """A Line is one sequence of tokens, and says for each whether the model is to predict it."""

    ids: list[int]
    predicted: list[bool]


def batch_of(lines: Sequence[Line]) -> dict[str, Tensor]:
    """Return `input_ids` (B, T), the N `targets`, their `places` in the flat ids, and their `counts` (B,).

    Padding is on the right, where a causal model never looks. Vectors stay on the host, so nothing waits.
    """
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    ids, predicted = (pad([torch.tensor(each) for each in part]) for part in zip(*lines, strict=True))
    places = predicted.flatten().nonzero()[:, 0]
    return {"input_ids": ids, "targets": ids.flatten()[places], "places": places, "counts": predicted.sum(1)}


class CodecLM(nn.Module):
    """A CodecLM runs the head of `lm` itself, on a few positions at a time and only where there is a target.

    With `valid_only`, the loss is over the tokens that are valid at each place, not over the vocabulary.
    """

    def __init__(self, lm: Any, tokens: CodeTokens, valid_only: bool = False) -> None:
        super().__init__()
        self.lm, self.tokens, self.valid_only = lm, tokens, valid_only
        ends = {lm.get_input_embeddings(), lm.get_output_embeddings()}
        #: The tables with a row for each token.
        self.growing_keys = [
            key
            for name, each in self.named_modules()
            if each in ends
            for key, _ in each.named_parameters(name)
        ]
        #: The tables that have rows which no training has touched yet. LoRA trains them in full.
        self.untrained_keys: list[str] = []
        self._scale_and_cap: tuple[float, float] | None = None
        # Dropout draws by the shape of a batch, and experts may take only so many tokens of one.
        drawn = (value for key, value in lm.config.to_dict().items() if re.search("drop|expert|jitter", key))
        draws = any(drawn) or any(isinstance(each, nn.Dropout) and each.p for each in lm.modules())
        self.independent_rows = not draws

    def forward(self, batch: Batch, device: torch.device | str) -> dict[str, Tensor]:
        """Return the loss and the accuracy per speech token, the end marks included.

        Without `valid_only`, the loss equals the one that `lm` gives with `labels=`.
        """
        return self.scored(batch, device)[0]

    def scored(self, batch: Batch, device: torch.device | str) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return `forward`'s result, (B,) each row's summed log-probability, and (B,) its length."""
        scores, hits = self.log_probabilities(batch, device, valid_only=self.valid_only)
        sums, counts = scores.sum(1), batch["counts"].to(device, non_blocking=True).float()
        weight = counts.sum()
        result = {"loss": -sums.sum() / weight, "accuracy": hits / weight, "weight": weight}
        result |= {"per_example": -sums.detach() / counts, "per_example_weight": counts}
        return result, sums, counts

    def log_probabilities(
        self, batch: Batch, device: torch.device | str, *, valid_only: bool, temperature: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Return (B, T) each target's log-probability, with 0 elsewhere, and how many were the likeliest.

        With `valid_only`, they are those that `sample` draws from at this temperature.
        """
        ids = batch["input_ids"].to(device, non_blocking=True)
        states = self.states(input_ids=ids, use_cache=False)[0].flatten(0, 1)
        places, scores, hits = [], [], []
        for own, targets, weight, bias, may_end in self._choices(batch, device, valid_only):
            score = partial(self._score, weight, bias, temperature)
            if torch.is_grad_enabled() and (not valid_only or len(states) * len(weight) > MOST_LOGITS):
                score = partial(checkpoint, score, use_reentrant=False, preserve_rng_state=False)
            rows = max(1, MOST_LOGITS // len(weight))
            before = states.index_select(0, own - 1).split(rows)  # This is the one shift.
            for number, part in enumerate(zip(before, targets.split(rows), strict=True)):
                found = score(*part, None if may_end is None else may_end[number * rows :][:rows])
                scores.append(found[0])
                hits.append(found[1])
            places.append(own)
        flat = torch.zeros(ids.numel(), device=ids.device).index_copy(0, torch.cat(places), torch.cat(scores))
        return flat.view_as(ids), torch.stack(hits).sum()

    def states(self, **inputs: Any) -> tuple[Tensor, Any]:
        """Return (B, T, D) what the head would get, and the rest of the result, with its cache."""
        head, taken = self._head(), []

        def take(_: nn.Module, given: tuple[Tensor, ...]) -> Tensor:
            taken.append(given[0])
            return given[0][:, :0]

        def probe(_: nn.Module, given: Any, result: Tensor) -> Tensor | None:
            return None if self._scale_and_cap else torch.tensor([[_PROBE]], device=result.device)

        with head.register_forward_pre_hook(take), head.register_forward_hook(probe):
            result = self.lm(**inputs, return_dict=True)
        self._scale_and_cap = self._scale_and_cap or _scale_and_cap(result.logits.flatten().tolist())
        return taken[0], result

    def valid_rows(self) -> list[tuple[Tensor, Tensor | None]]:
        """Return for each slot the head's weight (size + 1, D) and bias, for its codes and the end mark."""
        head, tokens = self._head(), self.tokens
        index = tokens.first + torch.arange(tokens.slots * tokens.size, device=head.weight.device)
        index = F.pad(index.view(tokens.slots, -1), (0, 1), value=tokens.end)
        biases = [None] * tokens.slots if head.bias is None else head.bias[index]
        return list(zip(F.embedding(index, head.weight), biases, strict=True))

    def logits(self, states: Tensor, weight: Tensor, bias: Tensor | None, may_end: Tensor | None) -> Tensor:
        """Return (N, rows of `weight`) for states (N, D).

        Where `may_end` (N,) is false, the last is ruled out.
        """
        assert self._scale_and_cap is not None
        (scale, cap), logits = self._scale_and_cap, F.linear(states, weight, bias).float()
        logits = logits if scale == 1 else logits * scale
        logits = logits if cap == math.inf else (logits / cap).tanh() * cap
        if may_end is None:
            return logits
        return torch.cat([logits[:, :-1], logits[:, -1:].masked_fill(~may_end[:, None], -math.inf)], 1)

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return perplexity_of({"loss": means.get("sft_loss", means["loss"])})

    def _head(self) -> Any:
        if type(head := self.lm.get_output_embeddings()).forward is not nn.Linear.forward:
            raise ModelError(
                "the head of the model must be a plain linear layer; keep it out of lora.targets"
            )
        return head

    def _choices(self, batch: Batch, device: torch.device | str, valid_only: bool) -> Iterator[Any]:
        """Yield groups of targets that choose among the same rows of the head, each numbered among those."""
        places, targets, tokens = batch["places"], batch["targets"], self.tokens
        moved = partial(Tensor.to, device=device, non_blocking=True)
        if not valid_only:
            yield moved(places), moved(targets), self._head().weight, self._head().bias, None
            return
        ends, codes = targets == tokens.end, targets - tokens.first
        slots, choices = (
            (codes // tokens.size).where(~ends, 0),
            (codes % tokens.size).where(~ends, tokens.size),
        )
        may_end = (slots == 0) & F.pad(places.diff() == 1, (1, 0))
        for slot, rows in enumerate(self.valid_rows()):
            own = slots == slot
            yield moved(places[own]), moved(choices[own]), *rows, moved(may_end[own])

    def _score(
        self,
        weight: Tensor,
        bias: Tensor | None,
        temperature: float,
        states: Tensor,
        targets: Tensor,
        may_end: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        logits = self.logits(states, weight, bias, may_end)
        logits = logits if temperature == 1 else logits / temperature
        return -F.cross_entropy(logits, targets, reduction="none"), (logits.argmax(1) == targets).sum()


def _scale_and_cap(probed: list[float]) -> tuple[float, float]:
    """Some models scale their logits, and some bound them by a tanh. Each has its own settings for that."""
    scale, cap = probed[0] / _PROBE[0], probed[-1]
    cap = cap if cap < scale * _PROBE[-1] / 2 else math.inf
    expected = (scale * x if cap == math.inf else cap * math.tanh(scale * x / cap) for x in _PROBE)
    if not all(math.isclose(*pair, rel_tol=1e-4) for pair in zip(probed, expected, strict=False)):
        raise ModelError("this model changes its logits by more than a factor and a bound; use another")
    return scale, cap


TOKEN_SCORING = TokenScoring(CodecLM.scored, lambda _, batch: float(len(batch["targets"])), "input_ids")
