"""This module draws batches of samples from the llm of CosyVoice 2 or 3, and scores them.

Where its own inference draws a token that it has just written, it draws again from the others, and that
is where many of its errors come from. So these samples for GRPO do the same. A temperature stands in
for its cut to the likeliest tokens, which has no gradient. All stop tokens count as one end mark, since its
inference ends at any of them.
"""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.models.lm.sampling import Draw, Reader, Sample, sample_from

from .inference import NO_TOKENS, Inputs

#: For each token of the text, its inference holds a stop token back for so many speech tokens, and ends
#: after so many.
_FEWEST, _MOST = 2, 20
#: In place of the log of 0, whose gradients would not be numbers.
_NEVER = -1e4


def reader_of(llm: Any, prefixes: Sequence[Tensor]) -> Reader:
    """Read the embedded `prefixes` (T, D) with the llm's text model, but for its head."""
    backbone = llm.llm.model.model

    def run(embeddings: Tensor, **more: Any) -> tuple[Tensor, Any]:
        result = backbone(inputs_embeds=embeddings, return_dict=True, **more)
        return result["last_hidden_state"], result

    return Reader(run, inspect.signature(backbone.forward).parameters, prefixes)


@torch.no_grad()
def sample(llm: Any, inputs: Sequence[Inputs], seeds: Sequence[int], temperature: float) -> list[Sample]:
    """Draw a sample for each input. Its codes are (tokens, 1), and may be none."""
    prefixes = {id(each): each for each in inputs}
    embedded = {key: _prefix(llm, each) for key, each in prefixes.items()}
    device, lengths = _device(llm), torch.tensor([each["text"].shape[1] for each in inputs])
    reader = reader_of(llm, [embedded[id(each)] for each in inputs])
    window = repetition(llm)[0]
    recent, last = torch.full((len(inputs), window), -1), torch.empty(0)

    def logits_of(step: int, live: list[int]) -> Tensor:
        if step:
            recent[live] = torch.cat([recent[live], last[:, None]], 1)[:, 1:]
        return _scores(llm, reader.states, step < _FEWEST * lengths[live], recent[live], temperature)

    def inputs_of(step: int, ids: Tensor) -> Tensor:
        nonlocal last
        return llm.speech_embedding((last := ids).to(device))

    draws = [Draw((), seed, _MOST * length) for seed, length in zip(seeds, lengths.tolist(), strict=True)]
    return sample_from(reader, logits_of, inputs_of, draws, 1, 1.0)


def log_probabilities(
    llm: Any, inputs: Sequence[Inputs], samples: Sequence[Sample], temperature: float
) -> Sequence[Tensor]:
    """Return for each sample the log-probabilities of its tokens and any end mark, as `sample` draws them."""
    device, window = _device(llm), repetition(llm)[0]
    rows, spans, targets, early, recent = [], [], [], [], []
    for given, drawn in zip(inputs, samples, strict=True):
        own = F.pad(drawn.codes[:, 0], (0, int(drawn.ended)), value=llm.speech_token_size)
        prefix = _prefix(llm, given)
        rows.append(torch.cat([prefix, llm.speech_embedding(own[:-1].to(device))]))
        spans.append(torch.arange(len(own)) + len(prefix) - 1)
        targets.append(own)
        recent.append(F.pad(own, (window, 0), value=-1).unfold(0, window + 1, 1)[:, :-1])
        early.append(torch.arange(len(own)) < _FEWEST * given["text"].shape[1])
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)  # On the right, where no token looks.
    states = llm.llm.model.model(inputs_embeds=padded, use_cache=False, return_dict=True)["last_hidden_state"]
    places = torch.cat([number * padded.shape[1] + span for number, span in enumerate(spans)]).to(device)
    scores = _scores(llm, states.flatten(0, 1)[places], torch.cat(early), torch.cat(recent), temperature)
    return scores.gather(1, torch.cat(targets).to(device)[:, None])[:, 0].split(
        [len(each) for each in targets]
    )


def sampler_settings(llm: Any) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(llm.sampling).parameters.items()}


def repetition(llm: Any) -> tuple[int, float]:
    """A token is drawn again if it stands among so many last ones, so often. The YAML's `sampling` says."""
    settings = sampler_settings(llm)
    return (settings["win_size"], settings["win_size"] * settings["tau_r"]) if "tau_r" in settings else (0, 1)


def _scores(llm: Any, states: Tensor, early: Tensor, recent: Tensor, temperature: float) -> Tensor:
    """Return log-probabilities (N, speech tokens + 1) for states (N, D).

    Where it is `early` (N,), the first stop token is out. `recent` (N, W) are the last tokens, or -1.
    """
    logits, size = llm.llm_decoder(states).float(), llm.speech_token_size
    early, recent = early.to(logits.device), recent.to(logits.device)

    def plain(logits: Tensor) -> Tensor:
        spoken, first, others = logits.tensor_split([size, size + 1], 1)
        stops = torch.cat([first.masked_fill(early[:, None], -math.inf), others], 1)
        return torch.cat([spoken, stops.logsumexp(1, keepdim=True)], 1).log_softmax(1)

    if not recent.shape[1]:
        return plain(logits / temperature)
    # Each token that is drawn again gets one of the W places. The others point to a spare column.
    same = recent[:, :, None] == recent[:, None]
    barred = (recent >= 0) & (same.sum(2) >= repetition(llm)[1]) & ~same.tril(-1).any(2)
    places, itself = recent.where(barred, size + 1), torch.eye(recent.shape[1], device=logits.device) * _NEVER
    first, second = (F.pad(plain(each), (0, 1), value=_NEVER) for each in (logits / temperature, logits))
    own, free = second.gather(1, places), second.scatter(1, places, _NEVER).logsumexp(1, keepdim=True)
    # The chance that the first draw is this token, over the share of the second that the others have.
    passed_on = first.gather(1, places) - free.logaddexp((own[:, None] + itself).logsumexp(2))
    scores = first.logaddexp(second + passed_on.logsumexp(1, keepdim=True))
    return scores.scatter(1, places, own + (passed_on[:, None] + itself).logsumexp(2))[:, :-1]


def _prefix(llm: Any, inputs: Inputs) -> Tensor:
    """Return (T, D) all that goes before the first new token."""
    device, marks = _device(llm), getattr(llm, "llm_embedding", llm.speech_embedding).weight
    text = torch.cat([inputs.get("prompt_text", NO_TOKENS)[0], inputs["text"][0]]).to(device)
    heard = inputs.get("llm_prompt_speech_token", NO_TOKENS)[0].to(device)
    said = llm.llm.model.model.embed_tokens(text)
    return torch.cat([marks[llm.sos][None], said, marks[llm.task_id][None], llm.speech_embedding(heard)])


def _device(llm: Any) -> torch.device:
    return llm.speech_embedding.weight.device
