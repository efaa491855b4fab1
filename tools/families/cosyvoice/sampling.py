"""Batches of samples from the llm of CosyVoice 2 or 3, and their probabilities.

Its own inference takes one utterance at a time, and draws again when a token repeats. Here a token comes
from the plain distribution. All stop tokens count as one end mark, since its inference ends at any of them.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.models.lm.sampling import Draw, Reader, Sample, sample_from

from .engine import NO_TOKENS, Inputs

#: For each token of the text, its inference holds a stop token back for so many speech tokens, and ends
#: after so many.
_FEWEST, _MOST = 2, 20


@torch.no_grad()
def sample(llm: Any, inputs: Sequence[Inputs], seeds: Sequence[int], temperature: float) -> list[Sample]:
    """The codes are (tokens, 1), and may be none."""
    prefixes = {id(each): each for each in inputs}
    embedded = {key: _prefix(llm, each) for key, each in prefixes.items()}
    device, lengths = _device(llm), torch.tensor([each["text"].shape[1] for each in inputs])

    def run(embeddings: Tensor, **more: Any) -> tuple[Tensor, Any]:
        result = llm.llm.model.model(inputs_embeds=embeddings, return_dict=True, **more)
        return result["last_hidden_state"], result

    reader = Reader(run, ["position_ids"], [embedded[id(each)] for each in inputs])

    def logits_of(step: int, live: list[int]) -> Tensor:
        return _logits(llm, reader.states, (step < _FEWEST * lengths[live]).to(device), temperature)

    draws = [Draw((), seed, _MOST * length) for seed, length in zip(seeds, lengths.tolist(), strict=True)]
    return sample_from(reader, logits_of, lambda _, ids: llm.speech_embedding(ids.to(device)), draws, 1, 1.0)


def log_probabilities(
    llm: Any, inputs: Sequence[Inputs], samples: Sequence[Sample], temperature: float
) -> Sequence[Tensor]:
    """For each sample, those of its tokens and of any end mark, as `sample` draws them."""
    device, rows, spans, targets, early = _device(llm), [], [], [], []
    for given, drawn in zip(inputs, samples, strict=True):
        own = F.pad(drawn.codes[:, 0], (0, int(drawn.ended)), value=llm.speech_token_size)
        prefix = _prefix(llm, given)
        rows.append(torch.cat([prefix, llm.speech_embedding(own[:-1].to(device))]))
        spans.append(torch.arange(len(own)) + len(prefix) - 1)
        targets.append(own)
        early.append(torch.arange(len(own)) < _FEWEST * given["text"].shape[1])
    padded = nn.utils.rnn.pad_sequence(rows, batch_first=True)  # On the right, where no token looks.
    states = llm.llm.model.model(inputs_embeds=padded, use_cache=False, return_dict=True)["last_hidden_state"]
    places = torch.cat([number * padded.shape[1] + span for number, span in enumerate(spans)]).to(device)
    logits = _logits(llm, states.flatten(0, 1)[places], torch.cat(early).to(device), temperature)
    scores = -F.cross_entropy(logits, torch.cat(targets).to(device), reduction="none")
    return scores.split([len(each) for each in targets])


def _logits(llm: Any, states: Tensor, early: Tensor, temperature: float) -> Tensor:
    """(N, speech tokens + 1) for states (N, D). Where it is `early` (N,), the first stop token is out."""
    logits = llm.llm_decoder(states).float() / temperature
    spoken, first, others = logits.tensor_split([llm.speech_token_size, llm.speech_token_size + 1], 1)
    stops = torch.cat([first.masked_fill(early[:, None], -math.inf), others], 1)
    return torch.cat([spoken, stops.logsumexp(1, keepdim=True)], 1)


def _prefix(llm: Any, inputs: Inputs) -> Tensor:
    """(T, D) all that goes before the first new token."""
    device, marks = _device(llm), getattr(llm, "llm_embedding", llm.speech_embedding).weight
    text = torch.cat([inputs.get("prompt_text", NO_TOKENS)[0], inputs["text"][0]]).to(device)
    heard = inputs.get("llm_prompt_speech_token", NO_TOKENS)[0].to(device)
    said = llm.llm.model.model.embed_tokens(text)
    return torch.cat([marks[llm.sos][None], said, marks[llm.task_id][None], llm.speech_embedding(heard)])


def _device(llm: Any) -> torch.device:
    return llm.speech_embedding.weight.device
