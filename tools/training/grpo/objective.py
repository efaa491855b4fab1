"""This is GRPO's loss, as the forward of the model that it trains.

Each sample serves for one step, under the very weights that drew it. So there is no ratio of probabilities
to clip, and the gradient is the plain one of the expected reward.
"""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from lockstep.conf.loader import RecipeError
from lockstep.executor.distributed.fsdp import blocks_of
from lockstep.executor.memory.blocks import recompute
from lockstep.executor.protocols import supports

from ...core.family import Family
from ...core.grpo import GrpoSection
from ...core.networks import extend
from ...core.recipe import Recipe, TrainConf
from ...core.speech import Request
from ..frozen import WithReference
from ..lora import Adapter, without_adapters

#: Over the trained parameters of its blocks, this gives CosyVoice 2 the 1e-6 of its own recipe.
_RATE_TIMES_SIZE, _HIGHEST_RATE = 400, 3e-4


class Rollout(NamedTuple):
    """A Rollout holds the samples of one text."""

    request: Request
    samples: list[object]
    #: For each sample, its `reward` and what that is made of.
    metrics: list[dict[str, float]]


def temperature_of(recipe: Recipe) -> float:
    grpo = recipe.train_conf.grpo
    assert grpo is not None
    if not (temperature := grpo.temperature or recipe.synthesis.temperature):
        raise RecipeError("At temperature 0 all samples are the same. Set train_conf.grpo.temperature=0.7.")
    return temperature


def rate_by_size(conf: TrainConf, model: nn.Module) -> dict[str, object]:
    """Return the changes to `conf` that set a new GRPO run's learning rate by the model's size.

    Adam moves each weight alike, so one rate changes a large model far more than a small one.
    """
    if not (conf.grpo and conf.grpo.lr_by_size):
        return {}
    blocks = blocks_of(model) or [model]
    size = sum(each.numel() for block in blocks for each in block.parameters() if each.requires_grad)
    rate = float(f"{min(max(_RATE_TIMES_SIZE / max(size, 1), conf.optim_conf.lr), _HIGHEST_RATE):.2g}")
    return {
        "optim_conf": conf.optim_conf.model_copy(update={"lr": rate}),
        "grpo": conf.grpo.model_copy(update={"lr_by_size": False}),
    }


class _Checkpointing(Protocol):
    #: A layer of transformers heeds this in training mode alone.
    gradient_checkpointing: bool


class Policy(WithReference):
    """Such a model trains on rollouts. Under LoRA it has no `reference`, since it serves without adapters."""

    grpo_family: Family

    def forward(self, batch: Mapping[str, list[Rollout]], device: torch.device) -> dict[str, Tensor | float]:
        return _loss(self, self.grpo_family, batch["rollouts"], device)

    def train(self, mode: bool = True) -> "Policy":
        """Dropout stays off, or the probabilities that train would not be those that were sampled from."""
        for module in self.modules():
            module.training = mode and (module is self or isinstance(module, Adapter))
        return self

    def derived_metrics(self, means: Mapping[str, float]) -> dict[str, float]:
        return {}  # This loss has no perplexity.


def add_grpo(model: nn.Module, reference: nn.Module | None, family: Family) -> None:
    policy = extend(model, Policy)
    policy.grpo_family = family
    policy.set_reference(reference)
    for block in blocks_of(policy):
        if supports(block, _Checkpointing) and block.gradient_checkpointing:
            recompute(block)
    policy.train()


def _loss(
    model: Policy, family: Family, rollouts: list[Rollout], device: torch.device
) -> dict[str, Tensor | float]:
    """Return means over the samples. The loss is the negative reward, and in training the KL's cost too."""
    metrics = [each for rollout in rollouts for each in rollout.metrics]
    names = dict.fromkeys(["reward", *(name for each in metrics for name in each)])
    means = {name: fmean(each[name] for each in metrics if name in each) for name in names}
    rewards = torch.tensor(
        [[each["reward"] for each in one.metrics] for one in rollouts], dtype=torch.float64
    )
    teaches = (rewards != rewards[:, :1]).any(1, keepdim=True)
    result: dict[str, Tensor | float] = {"loss": torch.tensor(-means["reward"], device=device), **means}
    result["weight"] = len(metrics)
    result["equal_groups"] = 1 - float(teaches.double().mean())
    if not model.training:
        return result

    conf = family.recipe.train_conf
    assert conf.grpo is not None
    requests = [rollout.request for rollout in rollouts for _ in rollout.samples]
    samples = [sample for rollout in rollouts for sample in rollout.samples]

    def scored(scorer: nn.Module) -> tuple[Tensor, list[int]]:
        """Return log-probabilities (B, T), with 0 after a sample's end, and each sample's length."""
        rows = family.log_probabilities(scorer, requests, samples, temperature_of(family.recipe))
        return nn.utils.rnn.pad_sequence([row.float() for row in rows], batch_first=True), [*map(len, rows)]

    known = None
    if conf.lora or model.reference is not None:
        with torch.no_grad(), without_adapters(model):
            known = scored(model if model.reference is None else model.reference)[0]
    own, lengths = scored(model)
    # Not divided by the group's spread, which would blow up groups that differ by noise alone.
    advantages = ((rewards - rewards.mean(1, keepdim=True)) * teaches).flatten().to(own)
    losses = -advantages * (own - own.detach()).sum(1)
    if known is not None:
        divergences = ((known - own).expm1() - (known - own)).sum(1)
        costs = _kl_costs(conf.grpo, divergences.detach().view_as(rewards), torch.tensor(lengths))
        losses = losses + (costs * teaches.to(own) * divergences.view_as(rewards)).flatten()
        result["kl"] = divergences.detach().mean()
    return result | {"loss": result["loss"] + losses.mean()}


def _kl_costs(grpo: GrpoSection, divergences: Tensor, lengths: Tensor) -> Tensor:
    """Return (G, 1) what a nat costs in each group, from its samples' divergences (G, S) and lengths.

    Adam's steps on noisy rewards wander, and some models stray ten times as fast as others at the same rate.
    So beyond the target, the cost grows with the square of the group's divergence per token.
    """
    tokens = lengths.view_as(divergences).sum(1, keepdim=True).clamp(min=1).to(divergences)
    per_token = divergences.sum(1, keepdim=True) / tokens
    return grpo.kl * (per_token / (grpo.kl_target or math.inf)).clamp(min=1).square()
