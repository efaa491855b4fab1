"""This module computes matrix products as convolutions, on the CPUs where that is faster.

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
#: Weights of this many numbers gain with few rows too, as in the steps of a decoder.
_LARGE_WEIGHTS, _FEW_ROWS = 2**19, range(8, 257)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`, as a convolution where that is faster."""
    if not _gains(x):
        return F.linear(x, weight, bias)
    rows, shape = x.shape[:-1].numel(), (*x.shape[:-1], len(weight))
    if rows in _FEW_ROWS and weight.numel() >= _LARGE_WEIGHTS and not torch.is_grad_enabled():
        # oneDNN copies the kernel into its own layout on every call, so the smaller factor takes that role.
        found = _convolved(weight, x.reshape(rows, -1, 1, 1)).contiguous().view(shape)
        return found if bias is None else found.add_(bias)
    if min(rows, *weight.shape) >= _LEAST_SIDE:
        found = _convolved(x.contiguous(), weight.reshape(*weight.shape, 1, 1), bias)
        return found.permute(0, 2, 3, 1).view(shape)
    return F.linear(x, weight, bias)


def _gains(x: Tensor) -> bool:
    is_plain = x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    return _HAS_AVX512 and is_plain


def _convolved(x: Tensor, kernel: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """Multiply the N rows of `x` (..., C) by `kernel` (D, C / groups, 1, 1), and return (1, D, 1, N).

    The channels come last in memory. The dilation changes nothing, but keeps torch from choosing MKL.
    """
    image = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
    return F.conv2d(image, kernel, bias, dilation=2, groups=groups)


def attention(qkv: Tensor, heads: int) -> Tensor:
    """Turn queries, keys and values side by side (B, T, 3 * D) into unmasked attention's result (B, T, D).

    This is for inference on long rows. On a CPU it holds the (T, T) weights of two heads at a time.
    """
    rows, length, _ = qkv.shape
    q, k, v = qkv.view(rows, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    if not _gains(qkv) or heads % 2:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    size, pairs = q.shape[-1], rows * heads // 2
    queries = q.unflatten(1, (-1, 2)).transpose(2, 3).reshape(pairs, length, -1) * size**-0.5
    keys, values = k.reshape(pairs, -1, size, 1, 1), v.mT.reshape(pairs, -1, length, 1, 1)
    found = torch.cat(list(map(_attended, queries, keys, values))).view(rows, -1, 2 * size, length)
    return found.permute(0, 3, 1, 2).reshape(rows, length, -1)


def _attended(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Return (1, 2 * size, 1, T) for the (T, 2 * size) queries of two heads, each a group of channels."""
    scores = _convolved(queries, keys, groups=2)
    rows = scores.permute(0, 2, 3, 1).view(-1, len(queries))
    torch.softmax(rows, 1, out=rows)
    return F.conv2d(scores, values, dilation=2, groups=2)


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
