"""A model gets its fast forward only where that gives what the checkout's own does."""

import logging
import random
from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from lockstep.device_errors import is_device_error
from lockstep.executor.batches import NOT_METRICS
from lockstep.executor.memory.host import trim_heap
from lockstep.executor.model_parts import requiring_grad
from lockstep.executor.seeding import kept_random_state, seed_all

from ..parts import CAUSAL_FLOWS, QWEN_LLMS, Part
from . import flow, llm

log = logging.getLogger("lockstep.tools")

Batch = Mapping[str, Any]
Forward = Callable[[Part, Batch, torch.device], Mapping[str, Any]]

CPU = torch.device("cpu")
#: By class: the module with its forward, and seeds of Python's generator that take each of its branches.
#: After 1 the first two draws lie below and above a half, and after 0 both above.
_FAST: dict[str, tuple[ModuleType, tuple[int, ...]]] = {
    **dict.fromkeys(QWEN_LLMS, (llm, (1,))),
    **dict.fromkeys(CAUSAL_FLOWS, (flow, (1, 0))),
}
#: The speech tokens of the two rows that are compared. The first is longer than a chunk of the stream.
_TOKENS = (40, 27)
_KEPT_OF_A_GRADIENT = 4096
#: The text table's gradient would take a gigabyte to make. Its rows meet nothing that the speech's do not.
_LARGEST_COMPARED = 2**26
_TOLERANCE = 1e-3


def has_fast_forward(model: nn.Module) -> TypeGuard[Part]:
    return isinstance(model, Part) and type(model).__name__ in _FAST


def choose_forward(model: Part, batch: Batch) -> None:
    """Choose for a whole model on the CPU. The rows are cut short, as the original may need much memory."""
    fast, seeds = _FAST[type(model).__name__]
    try:
        fast.prepare(model)
        short = _shortened(batch)
        found = (difference(model, fast.forward, short, seed) for seed in seeds)
        with requiring_grad([each for each in model.parameters() if each.numel() > _LARGEST_COMPARED], False):
            problem = next(filter(None, found), None)
        trim_heap()
    except Exception as error:  # Other code than the known fails in many ways.
        if is_device_error(error):
            raise
        problem = f"{type(error).__name__}: {error}"
    if problem is not None:
        log.info(
            "Training with the checkout's own forward, which is slower. Its %s is not the one that "
            "Lockstep's fast forward was written for (%.200s).",
            *(type(model).__name__, problem),
        )
        return
    model.uses_fast_forward = True


def difference(model: Part, fast: Forward, batch: Batch, seed: int) -> str | None:
    """Return what differs between the class's own forward and `fast`, in the loss or in any gradient."""
    theirs, ours = (_outcome(model, forward, batch, seed) for forward in (Part.own_forward, fast))
    if lacking := theirs.keys() - ours.keys():
        return f"it also has {min(lacking)}"
    # Some gradients, as that of a key's bias, are nothing but rounding.
    floor = 1e-3 * max(float(value.norm()) for name, value in theirs.items() if name.startswith("the grad"))
    for name, value in ours.items():
        known = theirs.get(name, torch.zeros_like(value))
        if not (value - known).norm() <= _TOLERANCE * (known.norm() + floor):
            return f"{name} differs"
    return None


def _outcome(model: Part, forward: Forward, batch: Batch, seed: int) -> dict[str, Tensor]:
    """Return the results, and each gradient's norm and a sample of it.

    No more than that is held at a time.
    """
    found: dict[str, Tensor] = {}

    def take(name: str, parameter: Tensor) -> None:
        assert parameter.grad is not None
        flat, parameter.grad = parameter.grad.flatten(), None
        sample = flat[:: len(flat) // _KEPT_OF_A_GRADIENT + 1]
        found[f"the gradient of {name}"], found[f"the gradient's norm of {name}"] = (
            sample.clone(),
            flat.norm(),
        )

    trained = [(name, each) for name, each in model.named_parameters() if each.requires_grad]
    hooks = [each.register_post_accumulate_grad_hook(partial(take, name)) for name, each in trained]
    # Fused attention draws its dropout otherwise. All other dropout is drawn alike, and stays on.
    for name, module in model.named_modules():
        module.training = not name.endswith(("self_attn", "self_attn.dropout"))
    try:
        with kept_random_state(CPU), torch.enable_grad():
            seed_all(CPU, seed)
            random.seed(seed)
            result = forward(model, batch, CPU)
            result["loss"].backward()
    finally:
        model.train()
        for hook in hooks:
            hook.remove()
    results = {key: value for key, value in result.items() if key not in NOT_METRICS}
    return {f"the {key}": torch.as_tensor(value).detach().float() for key, value in results.items()} | found


def _shortened(batch: Batch) -> dict[str, Any]:
    """Return the first and the last row, cut short. Without seeds, a fast forward draws as the original."""
    count = len(batch["utts"])
    short = {
        key: value[[0, -1]]
        for key, value in batch.items()
        if isinstance(value, Tensor) and value.shape[:1] == (count,) and key != "seeds"
    }
    tokens = short["speech_token_len"].minimum(torch.tensor(_TOKENS, dtype=torch.int32))
    # A row can be bistream only with over three speech tokens for each of its text.
    lengths = {
        "speech_token": tokens,
        "text_token": short["text_token_len"].minimum((tokens // 4).clamp(min=1)),
    }
    if "speech_feat" in short:
        lengths["speech_feat"] = tokens * (short["speech_feat_len"] // short["speech_token_len"])
    for key in [key for key in short if f"{key}_len" in short]:
        own = lengths.get(key, short[f"{key}_len"])
        short |= {key: short[key][:, : int(own.max())], f"{key}_len": own}
    return short
