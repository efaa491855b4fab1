"""The token encoder of version 2's flow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import attention_bias, give_fast_forward, projected

#: On a CPU, longer rows go through attention in runs of about so many queries. A run needs fewer relative
#: positions, and when streaming fewer keys. A GPU would lose more by the further launches.
_QUERIES = 200


def prepare(encoder: Any) -> None:
    give_fast_forward([*encoder.encoders, *encoder.up_encoders], _layer)


def encode(encoder: Any, x: Tensor, lengths: Tensor, streaming: bool) -> Tensor:
    """Embedded tokens (B, T, D) -> (B, stride * T, D). `lengths` (B,) are on the host."""
    chunk, stride = encoder.static_chunk_size * streaming, encoder.up_layer.stride
    x, positions, _ = encoder.embed(x, None)
    x = _stack(encoder.encoders, encoder.pre_lookahead_layer(x), positions, lengths, chunk)
    x, positions, _ = encoder.up_embed(_upsampled(encoder.up_layer, x), None)
    return encoder.after_norm(_stack(encoder.up_encoders, x, positions, stride * lengths, stride * chunk))


def _upsampled(layer: Any, x: Tensor) -> Tensor:
    """Five taps over doubled frames meet only three tokens, so the taps on one token are added up first."""
    if type(conv := layer.conv) is not nn.Conv1d or layer.stride != 2:
        return layer(x.mT, 0)[0].mT.contiguous()
    a, b, c, d, e = conv.weight.unbind(2)
    weight = torch.cat([torch.cat([a + b, c + d, e], 1), torch.cat([a, b + c, d + e], 1)])
    padded = F.pad(x, (0, 0, 2, 0))
    tokens = torch.cat([padded[:, :-2], padded[:, 1:-1], x], 2)
    return F.linear(tokens, weight, layer.conv.bias.repeat(2)).view(len(x), -1, conv.out_channels)


def _stack(layers: Any, x: Tensor, positions: Tensor, lengths: Tensor, chunk: int) -> Tensor:
    size, bias = x.shape[1], attention_bias(lengths, chunk, x)
    step = -(-size // max(1, size // _QUERIES if x.is_cpu else 1))
    step += -step % (chunk or 1)
    #: Each has its first query, the one after its last, the number of its keys, and its mask.
    runs = []
    for start in range(0, size, step):
        stop = min(start + step, size)
        keys, rows = stop if chunk else size, slice(start, stop) if 0 < chunk < size else slice(None)
        runs.append((start, stop, keys, None if bias is None else bias[:, :, rows, :keys]))
    for layer in layers:
        x = layer(x, positions, runs, fast=True)
    return x


def _layer(layer: Any, x: Tensor, positions: Tensor, runs: list[Any]) -> Tensor:
    x = x + layer.dropout(_attention(layer.self_attn, layer.norm_mha(x), positions, runs))
    return x + layer.dropout(layer.feed_forward(layer.norm_ff(x)))


def _attention(attention: Any, x: Tensor, positions: Tensor, runs: list[Any]) -> Tensor:
    """x (B, T, D), and the 2 T - 1 relative `positions` (1, 2 T - 1, D), from T - 1 down."""
    (batch, size, _), heads, width = x.shape, attention.h, attention.d_k
    qkv = projected(x, attention.linear_q, attention.linear_k, attention.linear_v)
    q, k, v = (each.transpose(1, 2) for each in qkv.unflatten(2, (3, heads, width)).unbind(2))
    table = attention.linear_pos(positions).view(-1, heads, width).permute(1, 2, 0)
    dropout, outputs = attention.dropout.p * attention.dropout.training, []
    for (start, stop, keys, mask), own in zip(runs, q.split(runs[0][1], 2) if runs[1:] else [q], strict=True):
        count = stop - start
        columns = keys + count - 1
        asking = (own + attention.pos_bias_v[:, None]).transpose(0, 1).reshape(heads, batch * count, width)
        scores = torch.bmm(asking, table[:, :, size - stop : size - stop + columns] * width**-0.5)
        # Each query's keys begin one column earlier than those of the query before.
        strides = count * columns, batch * count * columns, columns - 1, 1
        bias = scores.as_strided((batch, heads, count, keys), strides, count - 1)
        bias = bias.contiguous() if mask is None else bias + mask
        seen = (k, v) if keys == size else (k[:, :, :keys], v[:, :, :keys])
        own = own + attention.pos_bias_u[:, None]
        outputs.append(_attended(own, *seen, bias, dropout).transpose(1, 2))
    return attention.linear_out((torch.cat(outputs, 1) if runs[1:] else outputs[0]).flatten(2))


def _attended(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: float) -> Tensor:
    if q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v, bias, dropout)
    # No fused kernel of a CPU gives a bias its gradient, and torch's substitute makes several more passes.
    scores = torch.baddbmm(bias.flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=q.shape[3] ** -0.5)
    return torch.bmm(F.dropout(scores.softmax(2), dropout), v.flatten(0, 1)).view(q.shape)
