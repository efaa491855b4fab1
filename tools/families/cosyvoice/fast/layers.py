"""The fast forwards share these: a second forward for a block, joined projections, and masks."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.products import linear
from lockstep.tools.core.networks import extend


class _TwoForwards(nn.Module):
    """Such a block runs `fast_forward` if it is called with `fast=True`. FSDP needs the block's own call."""

    fast_forward: Callable[..., Tensor]

    def forward(self, *args: object, fast: bool = False, **kwargs: object) -> object:
        return self.fast_forward(self, *args) if fast else super().forward(*args, **kwargs)


def give_fast_forward(blocks: Iterable[nn.Module], forward: Callable[..., Tensor]) -> None:
    for block in blocks:
        (block if isinstance(block, _TwoForwards) else extend(block, _TwoForwards)).fast_forward = forward


def projected(x: Tensor, *layers: Any) -> Tensor:
    """Return the outputs of linear layers side by side, from one product unless they have adapters."""
    if any(
        type(layer) is not nn.Linear or (layer.bias is None) != (layers[0].bias is None) for layer in layers
    ):
        return torch.cat([layer(x) for layer in layers], -1) if layers[1:] else layers[0](x)
    if len(layers) == 1:
        return linear(x, layers[0].weight, layers[0].bias)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return linear(x, torch.cat([layer.weight for layer in layers]), bias)


def attended(qkv: Tensor, heads: int, bias: Tensor | None) -> Tensor:
    """Turn queries, keys and values side by side (B, T, 3 * D) into attention's result (B, T, D)."""
    q, k, v = (each.transpose(1, 2) for each in qkv.unflatten(2, (3, heads, -1)).unbind(2))
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


def attention_bias(lengths: Tensor, chunks: Tensor, like: Tensor) -> Tensor | None:
    """Return (B, 1, T or 1, T) for `like` (B, T, ...), with 0 where a key is seen, or None if all are.

    `lengths` and `chunks` (B,) are on the host. Where a row's chunk is not 0, a position sees up to the end
    of its own.
    """
    size, device = like.shape[1], like.device
    ends, chunks = lengths[:, None], chunks.where(chunks > 0, size)[:, None]
    if min(chunks.flatten().tolist()) < size:
        ends = ends.minimum((torch.arange(size) // chunks + 1) * chunks)
    elif min(lengths.tolist()) == size:
        return None
    hidden = torch.arange(size, device=device) >= ends.to(device, non_blocking=True)[:, None, :, None]
    narrow = not like.is_meta and torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if narrow else like.dtype
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -math.inf)


def below(lengths: Tensor, size: int, device: torch.device) -> Tensor:
    """Return a mask (B, size, 1) that is true within the `lengths` (B,), which are on the host."""
    return (torch.arange(size) < lengths[:, None])[..., None].to(device, non_blocking=True)
