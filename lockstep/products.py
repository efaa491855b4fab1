"""This module computes linear layers as convolutions, on the CPUs where that is faster.

torch's fp32 product on a CPU is MKL's, which leaves AVX-512 unused on AMD's processors. Its convolution is
oneDNN's, and twice as fast there.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
#: A product with a shorter side than this gains nothing from oneDNN, unless its weights are large.
_LEAST_SIDE = 64
#: Weights of this many numbers gain from as few as `_LEAST_ROWS` rows on, as in the steps of a decoder.
_LARGE_WEIGHTS, _LEAST_ROWS = 2**17, 8


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`, as a convolution where that is faster."""
    if not (_HAS_AVX512 and x.is_cpu) or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return F.linear(x, weight, bias)
    rows = x.shape[:-1].numel()
    is_step = _LEAST_ROWS <= rows <= len(weight) // 2 and weight.numel() >= _LARGE_WEIGHTS
    if is_step and not torch.is_grad_enabled():
        # oneDNN copies the kernel into its own layout on every call, so the smaller factor takes that role.
        found = _convolved(weight, x.reshape(rows, -1), None).T.contiguous()
        return (found if bias is None else found.add_(bias)).view(*x.shape[:-1], -1)
    if min(rows, *weight.shape) >= _LEAST_SIDE:
        return _convolved(x, weight, bias).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


def _convolved(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Multiply the N rows of `x` (..., C) by `kernel` (D, C), and return (N, D).

    The dilation changes nothing, but keeps torch from choosing MKL.
    """
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    found = F.conv2d(image, kernel[:, None, None].permute(0, 3, 1, 2), bias, dilation=2)
    return found.permute(0, 2, 3, 1).view(-1, len(kernel))


@contextmanager
def fast_products(model: nn.Module) -> Iterator[None]:
    """Within this block, the plain fp32 linear layers that `model` has on a CPU go through `linear`.

    Entering costs a walk over the modules, so wrap a whole decoding loop and not each step.
    """
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, nn.Linear)
        and type(layer).forward is nn.Linear.forward
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
        and "forward" not in vars(layer)
    ]
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


def _forward(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)
