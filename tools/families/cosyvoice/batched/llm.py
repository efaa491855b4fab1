"""This is the llm's inference for a batch, with CosyVoice's own sampler and a generator for each row."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from ..inference import Row, drawing_from, generator_of, kept_tokens, speech_tokens
from ..sampling import reader_of, repetition, sampler_settings


class Start(NamedTuple):
    """A Start is what CosyVoice's inference has prepared when it begins its loop."""

    row: Row
    prefix: Tensor  # (T, D)
    #: For so many tokens the first stop token is held back, and after so many the loop ends.
    fewest: int
    most: int


def start_of(model: Any, row: Row) -> Start:
    """Run CosyVoice's own inference up to its loop, so that its layout, limits and checks hold."""
    starts = []

    def note(inputs: Tensor, _sampling: int, fewest: int, most: int, *_: object) -> list[int]:
        starts.append(Start(row, inputs[0], fewest, most))
        return []

    with patch.object(model.llm, "inference_wrapper", note):
        speech_tokens(model, row.inputs)
    return starts[0]


def write(model: Any, starts: Sequence[Start]) -> None:
    """Give each start's row its tokens."""
    llm, stops = model.llm, set(model.llm.stop_token_ids)
    reader = reader_of(llm, [each.prefix for each in starts])
    written: list[list[int]] = [[] for _ in starts]
    live = list(range(len(starts)))
    while live:
        early = [len(written[n]) < starts[n].fewest for n in live]
        histories, generators = [written[n] for n in live], [starts[n].row.generator for n in live]
        tokens, going = _drawn(llm, llm.llm_decoder(reader.states), early, histories, generators), []
        for place, (number, token) in enumerate(zip(live, tokens.tolist(), strict=True)):
            if token not in stops and len(written[number]) < starts[number].most:
                written[number].append(token)
                going += [place] * (len(written[number]) < starts[number].most)
        if live := [live[place] for place in going]:
            places = torch.tensor(going).to(tokens.device, non_blocking=True)
            reader.append(places, llm.speech_embedding(tokens[places]))
    for start, own in zip(starts, written, strict=True):
        start.row.tokens, start.row.ended = kept_tokens(model, start.row.inputs, own), len(own) < start.most


def _drawn(
    llm: Any,
    logits: Tensor,
    early: Sequence[bool],
    written: Sequence[list[int]],
    generators: Sequence[torch.Generator],
) -> Tensor:
    """Return the (N,) tokens that CosyVoice's `sampling_ids` draws from each row of `logits` (N, V).

    It draws among the likeliest tokens. If that one repeats a recent token, it draws again from all others.
    """
    settings, (window, repeats) = sampler_settings(llm), repetition(llm)
    held_back = torch.tensor(early).to(logits.device, non_blocking=True)
    logits[:, llm.speech_token_size].masked_fill_(held_back, -math.inf)
    chances, likeliest = logits.softmax(1).topk(min(settings["top_k"], logits.shape[1]))
    allowed = chances.cumsum(1) - chances < settings["top_p"]
    if 0 in (counts := allowed.sum(1).tolist()):
        raise RuntimeError("the llm's scores are not numbers")
    tokens = likeliest.gather(1, _multinomial(chances, counts, generators)[:, None])[:, 0]
    if again := [
        n for n, token in enumerate(tokens.tolist()) if written[n][-window:].count(token) >= repeats
    ]:
        rows = torch.tensor(again).to(logits.device, non_blocking=True)
        others = logits[rows].scatter_(1, tokens[rows, None], -math.inf).softmax(1)
        tokens[rows] = _multinomial(others, [others.shape[1]] * len(again), [generators[n] for n in again])
    return tokens


def _multinomial(chances: Tensor, counts: Sequence[int], generators: Sequence[torch.Generator]) -> Tensor:
    """Return `chances[n, : counts[n]].multinomial(1, generator=generators[n])` for each row.

    These are the steps that torch takes for it, of which only the noise needs an operator for each row.
    """
    noise = torch.full_like(chances, math.inf)
    for row, count, generator in zip(noise, counts, generators, strict=True):
        row[:count].exponential_(generator=generator)
    return (chances / noise).argmax(1)


def check(llm: Any, device: torch.device) -> None:
    """Compare what the checkout's sampler draws with ours, from flat scores and from sharp ones."""
    if (llm.sampling.func if isinstance(llm.sampling, partial) else llm.sampling).__name__ != "ras_sampling":
        raise ValueError("the YAML names another sampler than ras_sampling")
    size, count = llm.speech_token_size, 12
    logits = torch.randn(count, llm.llm_decoder.out_features, generator=torch.Generator().manual_seed(0))
    logits = (logits * torch.linspace(0.5, 4, count)[:, None]).to(device)
    logits[::3, size] = 20
    early = [n % 2 == 0 for n in range(count)]
    written = [logits[n].topk(n % 4).indices.tolist() for n in range(count)]

    def generators() -> list[torch.Generator]:
        return [generator_of(n, device) for n in range(count)]

    theirs = []
    for scores, history, is_early, generator in zip(logits, written, early, generators(), strict=True):
        with drawing_from(generator):
            theirs.append(llm.sampling_ids(scores.log_softmax(0), history, 25, ignore_eos=is_early))
    if _drawn(llm, logits, early, written, generators()).tolist() != theirs:
        raise ValueError("its sampler draws other tokens")
