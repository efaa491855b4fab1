"""Building the model that a recipe names: seeded, sharded as it is made, frozen and compiled as asked."""

import inspect
import logging
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lockstep.conf.loader import RecipeError, nearest
from lockstep.executor.distributed.fsdp import blocks_of, shard
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.model_parts import matching
from lockstep.executor.seeding import seed_all

from ..core import plugins
from .model_table import MODELS
from ..core.recipe import OwnModel, TrainConf
from ..core.data import Task

log = logging.getLogger("lockstep.tools")

CPU = torch.device("cpu")


def build_model(task: Task, seed: int | None = None) -> nn.Module:
    """The whole model on the CPU, ready to take stored weights. The seed is by default the recipe's."""
    seed = task.recipe.train_conf.seed if seed is None else seed
    model = _construct(task, seed)
    _initialise(model, model, seed)
    return model


def build_for_training(
    task: Task, ranks: Ranks, adapt: Callable[[nn.Module], None] | None = None
) -> nn.Module:
    """The same initial weights at any world size. Under FSDP a rank holds one whole block at a time.

    That is unless it is to `adapt` the model, which gets the whole of it on the CPU.
    """
    conf, config = task.recipe.train_conf, task.recipe.model
    model = _construct(task, conf.seed)
    if adapt is not None:
        _initialise(model, model, conf.seed)
        _set_statistics(model, task)
        adapt(model)
    _freeze(model, conf.freeze)
    sharded = conf.parallel == "fsdp" and ranks.world_size > 1
    _announce(model, conf, ranks, sharded)
    if sharded:
        name, gather = type(model).__name__, torch.bfloat16 if conf.fsdp_gather == "bf16" else None
        shard(model, ranks, lambda part: _initialise(model, part, conf.seed), gather)
        type(model).__name__ = name  # FSDP has made a class of its own, and CosyVoice's llm checks the name.
    else:
        _initialise(model, model, conf.seed)
        model.to(ranks.device)
    if adapt is None:
        _set_statistics(model, task)
    for block in blocks_of(model):
        if isinstance(config, OwnModel) and config.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if conf.compile:
            # One graph serves all blocks of a kind and all lengths, so compiling ends after the first steps.
            block.forward = torch.compile(block.forward, dynamic=True)
    return model


def _set_statistics(model: nn.Module, task: Task) -> None:
    if hasattr(model, "set_statistics"):
        model.set_statistics(**task.statistics())  # type: ignore[operator]


def _construct(task: Task, seed: int) -> nn.Module:
    if (model := task.construct()) is not None:
        return model
    config, sizes = task.recipe.model, task.sizes()
    seed_all(CPU, seed, "model")
    if isinstance(config, OwnModel):
        with torch.device("meta") if config.meta_init else nullcontext():
            model = plugins.create(config.name, args=config.args, offered=sizes)
        if not isinstance(model, nn.Module):
            raise RecipeError(f"{config.name} is no torch.nn.Module. Check model.name.")
        if config.meta_init and len([*model.named_parameters(remove_duplicate=False)]) > len(
            [*model.parameters()]
        ):
            raise RecipeError(
                f"{config.name} has tied weights, which model.meta_init would untie. Turn it off."
            )
        return model
    kind = MODELS[config.name].model
    sizes |= {
        key: value for key, value in task.recipe.dataset.model_dump().items() if key == "vocab_size" and value
    }
    needed = [name for name in inspect.signature(kind).parameters if name != "config"]
    if missing := [name for name in needed if name not in sizes]:
        raise RecipeError(
            f"The model {config.name} needs {', '.join(missing)}, which this dataset does not tell."
        )
    with torch.device("meta"):
        return kind(config, **{name: sizes[name] for name in needed})


def _initialise(model: nn.Module, part: nn.Module, seed: int) -> None:
    """Give memory and values to what is still on the meta device in `part`. Each module has its own seed."""
    members = set(part.modules())
    for name, module in model.named_modules():
        own = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if module in members and any(tensor.is_meta for tensor in own):
            if not hasattr(module, "reset_parameters"):
                raise RecipeError(f"model.meta_init needs reset_parameters on {type(module).__name__}.")
            seed_all(CPU, seed, "model", name)
            module.to_empty(device=CPU, recurse=False).reset_parameters()


def chosen_parameters(model: nn.Module, patterns: list[str], key: str) -> dict[str, nn.Parameter]:
    """The parameters that the recipe's `key` names, in the model's order."""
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
    available = _memory_per_rank(ranks.device) / 2**30
    if sum(parts.values()) > available and ranks.rank == 0:
        advice = "Use more ranks" if sharded else "Set train_conf.parallel=fsdp on several ranks"
        log.warning(
            "That cannot fit into the %.1f GiB that a rank has. %s, or a smaller model.", available, advice
        )


def _memory_per_rank(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return machine / int(os.environ.get("LOCAL_WORLD_SIZE", 1))
