"""This module makes a family's model ready to train: adapted, frozen, sharded as it is made, and compiled."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from lockstep.conf.loader import RecipeError, nearest
from lockstep.device_errors import is_out_of_memory
from lockstep.executor.distributed.fsdp import blocks_of, shard
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.memory.host import free_at_once
from lockstep.executor.model_parts import matching
from lockstep.protocols import supports

from ..core.family import Family
from ..core.networks import construct, initialise
from ..core.protocols import TakesStatistics
from ..core.recipe import TrainConf
from .heap import is_large_on_cpu

log = logging.getLogger("lockstep.tools")


def build_for_training(
    family: Family, ranks: Ranks, adapt: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    """Build the same initial weights at any world size. Under FSDP a rank holds one whole block at a time.

    That is unless it is to `adapt` the model, which gets the whole of it on the CPU.
    """
    conf = family.recipe.train_conf
    model = construct(family, conf.seed)
    if is_large_on_cpu(model, ranks):
        free_at_once()  # The gaps in the heap would be twice as large as such a model's activations.
    if adapt is not None:
        initialise(model, model, conf.seed)
        _set_statistics(model, family)
        adapt(model)
    _freeze(model, conf.freeze)
    sharded = conf.parallel == "fsdp" and ranks.world_size > 1
    _announce(model, conf, ranks, sharded)
    if sharded:
        name, gather = type(model).__name__, torch.bfloat16 if conf.fsdp_gather == "bf16" else None
        shard(model, ranks, lambda part: initialise(model, part, conf.seed), gather)
        type(model).__name__ = name  # FSDP has made a class of its own, and CosyVoice's llm checks the name.
    else:
        initialise(model, model, conf.seed)
        try:
            model.to(ranks.device)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise RecipeError(
                f"The weights alone do not fit into {ranks.device}. Set train_conf.parallel=fsdp on several "
                "ranks, or use a smaller model."
            ) from None
    if adapt is None:
        _set_statistics(model, family)
    for block in blocks_of(model) if conf.compile else ():
        # One graph serves all blocks of a kind and all lengths, so compiling ends after the first steps.
        # Torch builds another graph only where a dimension is 1.
        block.forward = torch.compile(block.forward, dynamic=True)
    return model


def _set_statistics(model: nn.Module, family: Family) -> None:
    if supports(model, TakesStatistics):
        model.set_statistics(**family.data.statistics())


def chosen_parameters(model: nn.Module, patterns: list[str], key: str) -> dict[str, nn.Parameter]:
    """Return the parameters that the recipe's `key` names, in the model's order."""
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        if not matching(parameters, [pattern]):
            guess = nearest(pattern, (name for name, _ in model.named_modules()))
            parts = ", ".join(name for name, _ in model.named_children())
            hint = f"Did you mean {guess}?" if guess else f"The model's parts are {parts}."
            raise RecipeError(f"{key}: '{pattern}' matches no parameter. {hint}")
    return {name: parameters[name] for name in matching(parameters, patterns)}


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    for parameter in chosen_parameters(model, patterns, "train_conf.freeze").values():
        parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise RecipeError("The model has nothing left to train. Check train_conf.freeze.")


def _announce(model: nn.Module, conf: TrainConf, ranks: Ranks, sharded: bool) -> None:
    parameters = list(model.parameters())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    share = 2**30 * (ranks.world_size if sharded else 1)
    weights, gradients = (
        sum(p.numel() * p.element_size() for p in some) / share for some in (parameters, trained)
    )
    parts = {"weights": weights, "gradients": gradients, "optimizer": 2 * gradients}
    parts |= {"DDP's buckets": gradients} if ranks.world_size > 1 and not sharded else {}
    parts |= {"EMA": gradients} if conf.ema_decay else {}
    log.info(
        "Model: %s parameters, %s of them trained. Memory per rank before activations: %.2f GiB (%s).",
        *(f"{sum(p.numel() for p in some):,}" for some in (parameters, trained)),
        sum(parts.values()),
        ", ".join(f"{name} {size:.2f}" for name, size in parts.items()),
    )
