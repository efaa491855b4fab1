"""This is the token encoder of version 2's flow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.products import linear
from lockstep.row_random import RowDropout, RowRandom

from .layers import attention_bias, give_fast_forward, projected

#: On a CPU, longer rows go through attention in runs of about so many queries. A run needs fewer relative
#: positions, and when streaming fewer keys. A GPU would lose more by the further launches.
_QUERIES = 200
#: No two positions of a row are so far apart.
_FARTHEST = 2**16


def prepare(encoder: Any) -> None:
    give_fast_forward([*encoder.encoders, *encoder.up_encoders], _layer)


def encode(
    encoder: Any, x: Tensor, lengths: Tensor, streaming: Tensor, mask: Tensor | None, step_seed: int | None
) -> Tensor:
    """Turn embedded tokens (B, T, D) into (B, stride * T, D). `lengths` and `streaming` (B,) are on the host.

    A `mask` (B, T, 1) hides the padding from the look-ahead.
    """
    chunks, stride = encoder.static_chunk_size * streaming, encoder.up_layer.stride
    x, positions = _embedded(encoder.embed, x, step_seed)
    x = encoder.pre_lookahead_layer(x if mask is None else x * mask)
    x = _stack(encoder.encoders, x, positions, lengths, chunks)
    x, positions = _embedded(encoder.up_embed, _upsampled(encoder.up_layer, x), step_seed and step_seed + 1)
    return encoder.after_norm(_stack(encoder.up_encoders, x, positions, stride * lengths, stride * chunks))


def _embedded(embed: Any, x: Tensor, step_seed: int | None) -> tuple[Tensor, Tensor]:
    """Return x (B, T, D), and the relative positions (1, 2 T - 1, D).

    All rows share the positions, so their dropout goes by the step's seed, and by the distance alone.
    """
    encoding, size = embed.pos_enc, x.shape[1]
    if step_seed is None or not encoding.dropout.is_active:
        return embed(x, None)[:2]
    x = embed.out(x)
    encoding.extend_pe(x)
    dropout = RowDropout(encoding.dropout.p)
    RowRandom({"seeds": torch.tensor([step_seed])}, x.device).seed_dropout(dropout)
    positions = encoding.position_encoding(size=size, offset=0)
    mask = dropout.mask(_FARTHEST - size + 1, 2 * size - 1, positions)
    return encoding.dropout(x * encoding.xscale), positions * mask


def _upsampled(layer: Any, x: Tensor) -> Tensor:
    """Five taps over doubled frames meet only three tokens, so the taps on one token are added up first."""
    if type(conv := layer.conv) is not nn.Conv1d or layer.stride != 2:
        return layer(x.mT, 0)[0].mT.contiguous()
    a, b, c, d, e = conv.weight.unbind(2)
    weight = torch.cat([torch.cat([a + b, c + d, e], 1), torch.cat([a, b + c, d + e], 1)])
    padded = F.pad(x, (0, 0, 2, 0))
    tokens = torch.cat([padded[:, :-2], padded[:, 1:-1], x], 2)
    return linear(tokens, weight, layer.conv.bias.repeat(2)).reshape(len(x), -1, conv.out_channels)


def _stack(layers: Any, x: Tensor, positions: Tensor, lengths: Tensor, chunks: Tensor) -> Tensor:
    size, bias, chunk = x.shape[1], attention_bias(lengths, chunks, x), max(chunks.tolist())
    step = -(-size // max(1, size // _QUERIES if x.is_cpu else 1))
    step += -step % (chunk or 1)
    #: Each has its first query, the one after its last, the number of its keys, and its mask.
    runs = []
    for start in range(0, size, step):
        stop = min(start + step, size)
        keys = stop if min(chunks.tolist()) else size
        rows = slice(start, stop) if 0 < chunk < size else slice(None)
        runs.append((start, stop, keys, None if bias is None else bias[:, :, rows, :keys].transpose(0, 1)))
    for layer in layers:
        x = layer(x, positions[0], runs, fast=True)
    return x


def _layer(layer: Any, x: Tensor, positions: Tensor, runs: list[Any]) -> Tensor:
    x = x + layer.dropout(_attention(layer.self_attn, layer.norm_mha(x), positions, runs))
    ff = layer.feed_forward
    hidden = ff.dropout(ff.activation(projected(layer.norm_ff(x), ff.w_1)))
    return x + layer.dropout(projected(hidden, ff.w_2), use=1)


def _attention(attention: Any, x: Tensor, positions: Tensor, runs: list[Any]) -> Tensor:
    """Attend over x (B, T, D), with the relative `positions` (2 T - 1, D) from T - 1 down.

    The heads come first in each tensor, so that a head's positions meet all rows in one product.
    """
    (batch, size, _), heads, width = x.shape, attention.h, attention.d_k
    qkv = projected(x, attention.linear_q, attention.linear_k, attention.linear_v)
    q, k, v = qkv.unflatten(2, (3, heads, width)).permute(2, 3, 0, 1, 4).contiguous().unbind()
    table = (projected(positions, attention.linear_pos) * width**-0.5).view(-1, heads, width).permute(1, 2, 0)
    outputs = []
    for (start, stop, keys, mask), own in zip(runs, q.split(runs[0][1], 2) if runs[1:] else [q], strict=True):
        count, columns = stop - start, keys + stop - start - 1
        reached = table[:, :, size - stop :][:, :, :columns] if runs[1:] else table
        scores = torch.bmm((own + attention.pos_bias_v[:, None, None]).flatten(1, 2), reached)
        # Each query's keys begin one column earlier than those of the query before.
        strides = batch * count * columns, count * columns, columns - 1, 1
        bias = scores.as_strided((heads, batch, count, keys), strides, count - 1)
        seen = (k, v) if keys == size else (k[:, :, :keys], v[:, :, :keys])
        bias, own = bias if mask is None else bias + mask, own + attention.pos_bias_u[:, None, None]
        outputs.append(_attended(own, *seen, bias, attention.dropout, start).permute(1, 2, 0, 3))
    joined = torch.cat(outputs, 1) if runs[1:] else outputs[0].contiguous()
    return projected(joined.flatten(2), attention.linear_out)


def _attended(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, dropout: RowDropout, start: int) -> Tensor:
    """Attend with the queries (H, B, N, W), of which the first has the position `start`."""
    (heads, batch, count, width), by_row = q.shape, dropout.is_active and dropout.offsets is not None
    if q.is_cuda and not by_row:  # A fused kernel's dropout goes by the place in the batch.
        return F.scaled_dot_product_attention(q, k, v, bias.contiguous(), dropout.p * dropout.training)
    # No fused kernel of a CPU gives a bias its gradient, and torch's substitute makes several more passes.
    scores = torch.baddbmm(bias.flatten(0, 1), q.flatten(0, 1), k.flatten(0, 1).mT, alpha=width**-0.5)
    weights = scores.softmax(2)
    if by_row:
        mask = dropout.mask(start * heads, count * heads, weights).view(batch, count, heads, -1)
        weights = (weights.view(heads, batch, count, -1) * mask.permute(2, 0, 1, 3)).flatten(0, 1)
    else:
        weights = dropout(weights)
    return torch.bmm(weights, v.flatten(0, 1)).view(q.shape)
