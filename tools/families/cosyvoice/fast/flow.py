"""This is the flow's loss. It reads nothing from a GPU."""

import random
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.row_random import RowDropout, RowRandom

from . import conformer, estimators
from .layers import below

Batch = Mapping[str, Any]

#: So much of a clip may be given as its prompt.
_PROMPT_SHARE = 0.3


class _BatchDraws:
    """These are the random numbers of the original, in its order, by which the two can be compared."""

    def __init__(self, frames: Tensor, device: torch.device) -> None:
        self._device = device
        #: (B,) whether each row is streamed, and how many of its frames are its prompt.
        self.streaming = torch.tensor(random.random() < 0.5).expand(len(frames))
        longest = (_PROMPT_SHARE * frames).long().tolist()
        self.prompts = torch.tensor([0 if random.random() < 0.5 else random.randint(0, n) for n in longest])

    def uniform(self, name: str) -> Tensor:
        return torch.rand(len(self.prompts), device=self._device)

    def normal(self, name: str, length: int, width: int) -> Tensor:
        return torch.randn(len(self.prompts), width, length, device=self._device).mT


class _RowDraws(RowRandom):
    """These have the same distributions, but each row's come from its own seed."""

    def __init__(self, batch: Batch, frames: Tensor, device: torch.device) -> None:
        super().__init__(batch, device)
        self.streaming = self.uniform("streaming") < 0.5
        lengths = self.uniform("prompt length").double() * ((_PROMPT_SHARE * frames).long() + 1)
        self.prompts = lengths.long() * (self.uniform("prompt") >= 0.5)


def prepare(flow: Any) -> None:
    for module in flow.modules():
        if type(module) is nn.Dropout:  # With `extend`, torch.compile would make a graph for each row count.
            module.__class__ = RowDropout
    if hasattr(flow, "encoder"):
        conformer.prepare(flow.encoder)
        estimators.prepare_unet(flow.decoder.estimator)
    else:
        estimators.prepare_dit(flow.decoder.estimator)


def encoded(
    flow: Any,
    tokens: Tensor,
    counts: Tensor,
    streaming: Tensor,
    hides_padding: bool = True,
    step_seed: int | None = None,
) -> Tensor:
    """Turn tokens (B, T) into (B, frames, bins). `counts` and `streaming` (B,) are on the host."""
    real = below(counts, tokens.shape[1], tokens.device)
    x = flow.input_embedding(tokens.clamp(min=0)) * real
    if not hasattr(flow, "encoder"):
        return flow.pre_lookahead_layer(x).repeat_interleave(flow.token_mel_ratio, 1)
    mask = real if hides_padding else None
    return flow.encoder_proj(conformer.encode(flow.encoder, x, counts, streaming, mask, step_seed))


def estimated(flow: Any, lengths: Tensor, streaming: Tensor, *inputs: Tensor) -> Tensor:
    """Return the velocity (B, bins, T) for the noisy mel, the encoded tokens, time, voice and prompt."""
    estimate, net = estimators.unet if hasattr(flow, "encoder") else estimators.dit, flow.decoder.estimator
    return estimate(net, lengths, net.static_chunk_size * streaming, *inputs)


def forward(flow: Any, batch: Batch, device: torch.device) -> dict[str, Any]:
    """With `batch["seeds"]`, each row's loss is the one that it would have alone."""
    keys = "speech_token", "speech_feat", "embedding"
    tokens, mel, voice = (batch[key].to(device, non_blocking=True) for key in keys)
    counts, frames = batch["speech_token_len"].cpu(), batch["speech_feat_len"].cpu()
    draws = _RowDraws(batch, frames, device) if "seeds" in batch else _BatchDraws(frames, device)
    if isinstance(draws, _RowDraws):
        draws.seed_dropout(flow)

    # The original looks ahead from a row's last tokens into its padding, which inference never has.
    alone = isinstance(draws, _RowDraws)
    x = encoded(flow, tokens, counts, draws.streaming, hides_padding=alone, step_seed=batch.get("step_seed"))
    known = mel.where(below(draws.prompts, mel.shape[1], device), 0)
    voice = flow.spk_embed_affine_layer(F.normalize(voice))

    decoder, lengths = flow.decoder, flow.token_mel_ratio * counts
    time = draws.uniform("time").to(device, non_blocking=True)
    noise = draws.normal("noise", *mel.shape[1:])
    velocity = mel - (1 - decoder.sigma_min) * noise
    noisy = torch.addcmul(noise, time[:, None, None], velocity)
    if decoder.training_cfg_rate > 0:
        kept = (draws.uniform("condition") > decoder.training_cfg_rate).to(device, non_blocking=True)
        x, voice, known = x * kept[:, None, None], voice * kept[:, None], known * kept[:, None, None]
    found = estimated(flow, lengths, draws.streaming, noisy.mT, x.mT, time, voice, known.mT).mT
    errors = (found.float() - velocity).square().mean(2, keepdim=True)
    sums = errors.where(below(lengths, mel.shape[1], device), 0).sum((1, 2))
    weight, each = float(sum(lengths.tolist())), lengths.to(device, non_blocking=True)
    losses = {"per_example": sums.detach() / each, "per_example_weight": each}
    return {"loss": sums.sum() / weight, "weight": weight, **losses}
