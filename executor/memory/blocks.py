"""Two ways to save a block's memory: computing it again in the backward, and keeping it on the host."""

import random
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Activation checkpointing. The second run gets the first one's random numbers, of any generator."""
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)

    def call(*values: Any) -> Any:  # torch finds the device's generator only by positional arguments.
        return forward(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    again = _drawing_from(random.getstate(), np.random.get_state())
    return checkpoint(
        call, *args, *kwargs.values(), use_reentrant=False, context_fn=lambda: (nullcontext(), again)
    )


@contextmanager
def _drawing_from(python: Any, numpy: Any) -> Iterator[None]:
    now = random.getstate(), np.random.get_state()
    random.setstate(python)
    np.random.set_state(numpy)
    try:
        yield
    finally:
        random.setstate(now[0])
        np.random.set_state(now[1])


def recompute(block: nn.Module, wanted: bool = True) -> None:
    is_on = getattr(block.forward, "func", None) is recomputed
    if wanted != is_on:
        block.forward = partial(recomputed, block.forward) if wanted else block.forward.args[0]  # type: ignore[attr-defined]


@contextmanager
def counting_activations(blocks: Sequence[nn.Module]) -> Iterator[Counter[nn.Module | None]]:
    """Counts the bytes that forwards would keep for their backward, by block or None, and keeps nothing."""
    kept: Counter[nn.Module | None] = Counter()
    inside: list[nn.Module | None] = [None]
    seen: weakref.WeakSet[Any] = weakref.WeakSet()

    def count(tensor: Tensor) -> Callable[[], Tensor]:
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if is_plain and not is_weight and (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            kept[inside[-1]] += storage.nbytes()
        return partial(torch.zeros, tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def leave(*_: Any) -> None:
        inside.pop()

    with ExitStack() as stack:
        for block in blocks:
            stack.enter_context(block.register_forward_pre_hook(lambda block, _: inside.append(block)))
            stack.enter_context(block.register_forward_hook(leave))
        # A forward that takes a gradient itself, as for a penalty, gets zeros.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda zeros: zeros()))
        yield kept


def keep_on_host(block: nn.Module) -> None:
    """For a frozen block on a GPU that runs without gradients. Its weights are there only while it runs."""
    homes = [(each, each.device, each.detach().cpu().pin_memory()) for each in block.parameters()]

    def fetch(*hooked: Any) -> None:
        for parameter, device, held in homes:
            parameter.data = held.to(device, non_blocking=True)

    def drop(*hooked: Any) -> None:
        for parameter, _, held in homes:
            parameter.data = held

    block.register_forward_pre_hook(fetch)
    block.register_forward_hook(drop, always_call=True)
    drop()
