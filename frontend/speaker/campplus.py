"""This is the CAM++ network (Wang et al., 2023), for inference only.

It is built from a published state dict, with every batch norm folded into a neighbouring layer.
The clips of a batch lie end to end on one time axis with a few zero frames between them. No work
is spent on padding, and each convolution sees zeros beyond a clip's ends, as it would for the clip alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import onednn

State = Mapping[str, Tensor]

BLOCKS = ((12, 1), (24, 2), (16, 2))  # layers and dilation
GROWTH = 32
BOTTLENECK = 128
SEGMENT = 100  # frames that share a gate
REACH = 2  # frames that a dense layer sees on each side, at most
_HEAD_REACH = 10  # frames that the head sees on each side
# oneDNN compiles kernels for each new shape, which takes as long as a short clip, and keeps 1,024 of them. So
# lengths are multiples of a step, and on a CPU the head and the projections take a long clip in tiles.
_STEP, _CPU_TILE, _CPU_ROWS = 16, 512 - 2 * _HEAD_REACH, 256
_CPU_MANY_ROWS = 4 * _CPU_ROWS  # A batch of clips takes fewer calls in such tiles.
_STAGES = ("layer1.0", "layer1.1", "layer2.0", "layer2.1")


def state_shapes(dim: int) -> dict[str, tuple[int, ...]]:
    """Return the keys and shapes of a published weight file whose embedding has `dim` values."""
    shapes: dict[str, tuple[int, ...]] = {}

    def norm(name: str, channels: int, affine: bool = True) -> None:
        for field in ("weight", "bias") * affine + ("running_mean", "running_var"):
            shapes[f"{name}.{field}"] = (channels,)
        shapes[f"{name}.num_batches_tracked"] = ()

    for prefix in ("head", *(f"head.{stage}" for stage in _STAGES)):
        for number in (1, 2):
            shapes[f"{prefix}.conv{number}.weight"] = (32, 1 if (prefix, number) == ("head", 1) else 32, 3, 3)
            norm(f"{prefix}.bn{number}", 32)
        if prefix.endswith(".0"):
            shapes[f"{prefix}.shortcut.0.weight"] = (32, 32, 1, 1)
            norm(f"{prefix}.shortcut.1", 32)
    channels = 128
    shapes["xvector.tdnn.linear.weight"] = (channels, 320, 5)
    norm("xvector.tdnn.nonlinear.batchnorm", channels)
    for block, (layers, _) in enumerate(BLOCKS, 1):
        for layer in range(1, layers + 1):
            name = f"xvector.block{block}.tdnnd{layer}"
            norm(f"{name}.nonlinear1.batchnorm", channels)
            shapes[f"{name}.linear1.weight"] = (BOTTLENECK, channels, 1)
            norm(f"{name}.nonlinear2.batchnorm", BOTTLENECK)
            shapes[f"{name}.cam_layer.linear_local.weight"] = (GROWTH, BOTTLENECK, 3)
            for part, size in (("linear1", (64, BOTTLENECK, 1)), ("linear2", (GROWTH, 64, 1))):
                shapes[f"{name}.cam_layer.{part}.weight"] = size
                shapes[f"{name}.cam_layer.{part}.bias"] = size[:1]
            channels += GROWTH
        norm(f"xvector.transit{block}.nonlinear.batchnorm", channels)
        shapes[f"xvector.transit{block}.linear.weight"] = (channels // 2, channels, 1)
        channels //= 2
    norm("xvector.out_nonlinear.batchnorm", channels)
    shapes["xvector.dense.linear.weight"] = (dim, 2 * channels, 1)
    norm("xvector.dense.nonlinear.batchnorm", dim, affine=False)
    return shapes


def untrained_state(dim: int = 192) -> dict[str, Tensor]:
    """Return random convolutions and neutral batch norms, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    state = {}
    for key, shape in state_shapes(dim).items():
        if len(shape) > 1:
            bound = math.sqrt(6 / math.prod(shape[1:]))
            state[key] = torch.empty(shape).uniform_(-bound, bound, generator=generator)
        else:
            state[key] = torch.full(shape, float(key.endswith(("weight", "running_var"))))
    return state


def _affine(state: State, norm: str) -> tuple[Tensor, Tensor]:
    """Return a batch norm in eval mode as a scale and a shift, each (C,) float64."""
    scale = (state[f"{norm}.running_var"].double() + 1e-5).rsqrt() * state.get(f"{norm}.weight", 1.0)
    return scale, state.get(f"{norm}.bias", 0.0) - scale * state[f"{norm}.running_mean"]


def _folded(state: State, layer: str, norm: str | None) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a layer, together with the batch norm after it."""
    weight = state[f"{layer}.weight"].double()
    if norm is None:
        return weight, weight.new_zeros(len(weight))
    scale, shift = _affine(state, norm)
    return weight * scale.view(-1, *[1] * (weight.dim() - 1)), shift


class _Frozen(nn.Module):
    """Such a module holds its numbers as buffers that no optimizer, DDP wrapper or state dict picks up."""

    weight: Tensor
    bias: Tensor

    def keep(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            # Weight decay leaves values so small that their products are subnormal, which CPUs are slow at.
            tensor = F.hardshrink(tensor.float(), 1e-20)
            layout = torch.channels_last if tensor.dim() == 4 else torch.contiguous_format
            self.register_buffer(name, tensor.clone(memory_format=layout), persistent=False)


class _Conv(_Frozen):
    """This is a convolution with its batch norm on (1, C, time, frequency), stored channels last."""

    def __init__(self, state: State, layer: str, norm: str, stride: int = 1) -> None:
        super().__init__()
        weight, bias = _folded(state, layer, norm)
        self.keep(weight=weight.transpose(2, 3), bias=bias)
        self.stride, self.padding = (1, stride), (weight.shape[2] // 2,) * 2

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and onednn.is_usable():  # F.conv2d would give a short clip's first layer a slower kernel.
            return torch.mkldnn_convolution(x, self.weight, self.bias, self.padding, self.stride, (1, 1), 1)
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding)


class _Residual(nn.Module):
    def __init__(self, state: State, name: str) -> None:
        super().__init__()
        halves = f"{name}.shortcut.0.weight" in state
        self.first = _Conv(state, f"{name}.conv1", f"{name}.bn1", 2 if halves else 1)
        self.second = _Conv(state, f"{name}.conv2", f"{name}.bn2")
        self.shortcut = _Conv(state, f"{name}.shortcut.0", f"{name}.shortcut.1", 2) if halves else None

    def forward(self, x: Tensor, gaps: Tensor | slice) -> Tensor:
        y = self.second(_activate(self.first(x), gaps))
        return _activate(y.add_(x if self.shortcut is None else self.shortcut(x)), gaps)


def _activate(x: Tensor, gaps: Tensor | slice) -> Tensor:
    """Apply ReLU to (1, C, time, frequency), and zero the frames between clips again."""
    if isinstance(gaps, slice):
        x[:, :, gaps].zero_()
    else:
        x.index_fill_(2, gaps, 0)
    return x.relu_()


class _Linear(_Frozen):
    """This is a product with (C, C') weights, and perhaps a ReLU."""

    #: The weights for oneDNN lie outside the modules, which can so be copied and moved.
    _packed: "WeakKeyDictionary[_Linear, Tensor]" = WeakKeyDictionary()

    def __init__(self, weight: Tensor, bias: Tensor, relu: bool) -> None:
        super().__init__()
        self.keep(weight=weight, bias=bias)
        self.relu = relu
        self._least_rows = onednn.LEAST_PRODUCTS / weight.numel()

    def forward(self, x: Tensor) -> Tensor:
        """Turn (T, C) into (T, C')."""
        if x.is_cpu and x.shape[0] > self._least_rows and onednn.is_usable():
            if (packed := self._packed.get(self)) is None:
                packed = self._packed[self] = onednn.pack(self.weight)
            return onednn.linear(x, packed, self.bias, self.relu)
        y = torch.addmm(self.bias, x, self.weight)
        return y.relu_() if self.relu else y


class _Projection(_Linear):
    """This is a batch norm, ReLU, a 1x1 convolution and maybe a second norm and ReLU: a clamp and a product.

    relu(s x + b) is s max(x, -b / s) + b where s is positive, and has min for max where it is negative.
    So the clamp takes the place of the ReLU, and s and b move into the convolution.
    """

    low: Tensor
    high: Tensor

    def __init__(self, state: State, before: str, layer: str, after: str | None) -> None:
        weight, bias = _folded(state, layer, after)
        weight = weight[:, :, 0]
        scale, shift = _affine(state, before)
        constant = scale.abs() < 1e-9
        scale, shift = scale.masked_fill(constant, 0), torch.where(constant, shift.relu(), shift)
        super().__init__((weight * scale).T, bias + weight @ shift, relu=after is not None)
        self.keep(
            low=torch.where(scale > 0, -shift / scale, -math.inf),
            high=torch.where(scale < 0, -shift / scale, math.inf),
        )

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_cpu or (count := x.shape[0]) <= _CPU_ROWS:
            return self._projected(x)
        whole = count - count % _CPU_MANY_ROWS
        starts = [*range(0, whole, _CPU_MANY_ROWS), *range(whole, count, _CPU_ROWS)]
        return torch.cat([self._projected(rows) for rows in x.tensor_split(starts[1:])])

    def _projected(self, x: Tensor) -> Tensor:
        return super().forward(torch.clamp(x, self.low, self.high))


class _Timeline(NamedTuple):
    """This says where the clips lie among the T frames of the dense blocks, and in their S segments."""

    used: Tensor  # (T, 1) 1 in a clip, and else 0
    segment: Tensor  # (T,) each frame's segment
    context: Tensor  # (S, T) gives each segment's mean plus its clip's mean
    clip: Tensor  # (T,) each frame's clip
    average: Tensor  # (B, T) gives each clip's mean
    counts: Tensor  # (B, 1) frames of each clip

    @classmethod
    def build(cls, spans: Sequence[tuple[int, int]], total: int, device: torch.device) -> "_Timeline":
        """`spans` holds each clip's first frame and its number of frames."""
        segment, clip = torch.full((2, total), -1)
        owners: list[int] = []
        for index, (start, count) in enumerate(spans):
            clip[start : start + count] = index
            segment[start : start + count] = len(owners) + torch.arange(count) // SEGMENT
            owners += [index] * math.ceil(count / SEGMENT)
        segment, clip, owner = (
            tensor.to(device, non_blocking=True) for tensor in (segment, clip, torch.tensor(owners))
        )
        in_clip = (clip == torch.arange(len(spans), device=device)[:, None]).float()
        in_segment = (segment == torch.arange(len(owners), device=device)[:, None]).float()
        counts = in_clip.sum(1, keepdim=True)
        average = in_clip / counts
        context = in_segment / in_segment.sum(1, keepdim=True) + average[owner]
        return cls(in_clip.sum(0)[:, None], segment.clamp(min=0), context, clip.clamp(min=0), average, counts)


class _DenseLayer(_Frozen):
    squeeze: Tensor
    squeeze_bias: Tensor
    excite: Tensor
    excite_bias: Tensor

    def __init__(self, state: State, name: str) -> None:
        super().__init__()
        self.bottleneck = _Projection(
            state, f"{name}.nonlinear1.batchnorm", f"{name}.linear1", f"{name}.nonlinear2.batchnorm"
        )
        taps = state[f"{name}.cam_layer.linear_local.weight"].permute(1, 2, 0).flatten(1)
        self.taps = _Linear(taps, taps.new_zeros(3 * GROWTH), relu=False)
        self.keep(
            squeeze=state[f"{name}.cam_layer.linear1.weight"][:, :, 0].T,
            squeeze_bias=state[f"{name}.cam_layer.linear1.bias"],
            excite=state[f"{name}.cam_layer.linear2.weight"][:, :, 0].T,
            excite_bias=state[f"{name}.cam_layer.linear2.bias"],
        )


class _DenseBlock(nn.Module):
    def __init__(self, state: State, number: int, output_norm: str | None) -> None:
        super().__init__()
        layers, self.dilation = BLOCKS[number - 1]
        self.layers = [_DenseLayer(state, f"xvector.block{number}.tdnnd{i + 1}") for i in range(layers)]
        self.registered = nn.ModuleList(self.layers)
        name = f"xvector.transit{number}"
        self.transit = _Projection(state, f"{name}.nonlinear.batchnorm", f"{name}.linear", output_norm)

    def forward(self, x: Tensor, timeline: _Timeline) -> Tensor:
        """Turn (T, C) into (T, C'). Each layer writes into one shared buffer, so nothing is concatenated."""
        frames, channels = x.shape
        # 16 spare columns keep the rows from all starting in the same few cache sets.
        features = x.new_empty(frames, channels + GROWTH * len(self.layers) + 16)
        features[:, :channels] = x
        # The local convolution is one product for its three taps, then a sum of shifted views.
        taps = x.new_zeros(frames + 2 * self.dilation, 3 * GROWTH)
        inner = taps[self.dilation : -self.dilation]
        before, now, after = (
            taps[tap * self.dilation :][:frames, tap * GROWTH : (tap + 1) * GROWTH] for tap in range(3)
        )
        many_segments = len(timeline.context) > 1
        for layer in self.layers:
            hidden = layer.bottleneck.forward(features[:, :channels])
            gate = torch.addmm(layer.squeeze_bias, timeline.context.mm(hidden), layer.squeeze).relu_()
            gate = torch.addmm(layer.excite_bias, gate, layer.excite).sigmoid_()
            if many_segments:
                gate = gate.index_select(0, timeline.segment)
            torch.mul(layer.taps.forward(hidden), timeline.used, out=inner)
            torch.mul(before.add(now).add_(after), gate, out=features[:, channels : channels + GROWTH])
            channels += GROWTH
        return self.transit(features[:, :channels])


class CAMPlusPlus(_Frozen):
    def __init__(self, state: State) -> None:
        super().__init__()
        # glibc keeps freed memory up to twice the largest block that it has seen freed. Without this one, it
        # would return each clip's activations to the system, and page faults would take a tenth of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
        self.stem = _Conv(state, "head.conv1", "head.bn1")
        self.stages = nn.ModuleList(_Residual(state, f"head.{stage}") for stage in _STAGES)
        self.neck = _Conv(state, "head.conv2", "head.bn2", 2)
        weight, bias = _folded(state, "xvector.tdnn.linear", "xvector.tdnn.nonlinear.batchnorm")
        # Its inputs in the order that the head leaves them in memory: time, frequency, channel.
        self.tdnn = _Linear(weight.view(-1, 32, 10, 5).permute(3, 2, 1, 0).flatten(0, 2), bias, relu=True)
        self.blocks = nn.ModuleList(
            _DenseBlock(state, number, "xvector.out_nonlinear.batchnorm" if number == 3 else None)
            for number in (1, 2, 3)
        )
        weight, bias = _folded(state, "xvector.dense.linear", "xvector.dense.nonlinear.batchnorm")
        self.keep(weight=weight[:, :, 0].T, bias=bias)

    def forward(self, clips: Sequence[Tensor]) -> Tensor:
        """Turn B fbank matrices (T_i, 80), each less its mean, into (B, dim) embeddings, not normalised."""
        device = self.weight.device
        starts = [0]
        for clip in clips[:-1]:  # even, so that the stride of 2 meets each clip at its first frame
            starts.append(starts[-1] + len(clip) + len(clip) % 2 + 2 * REACH)
        total = starts[-1] + len(clips[-1])
        x, unused = self.weight.new_zeros(total + _STEP, 80), torch.ones(total + _STEP, dtype=torch.bool)
        for start, clip in zip(starts, clips, strict=True):
            x[start : start + len(clip)] = clip
            unused[start : start + len(clip)] = False

        # Two zero frames come first, for the window of the layer after the head.
        maps = x.new_zeros(2 * _rounded((total + 1) // 2) + 3, 320)
        tile = _CPU_TILE if x.is_cpu else total
        for start in range(0, total, tile):
            first, stop = max(0, start - _HEAD_REACH), min(total, start + tile)
            seen = slice(first, first + _rounded(min(total, stop + _HEAD_REACH) - first))
            gaps = (
                unused[seen].nonzero()[:, 0].to(device, non_blocking=True)
                if clips[1:]
                else slice(total - first, None)
            )
            maps[2 + start : 2 + stop] = self._head(x[seen], gaps)[start - first : stop - first]
        x = self.tdnn(maps.flatten().unfold(0, 5 * 320, 2 * 320))

        spans = [(start // 2, (len(clip) + 1) // 2) for start, clip in zip(starts, clips, strict=True)]
        timeline = _Timeline.build(spans, len(x), device)
        for block in self.blocks:
            x = block(x, timeline)

        mean = timeline.average @ x
        variance = timeline.average @ (x - mean[timeline.clip]).square_()
        deviation = (variance * timeline.counts / (timeline.counts - 1).clamp(min=1)).sqrt_()
        return torch.addmm(self.bias, torch.cat([mean, deviation], 1), self.weight)

    def _head(self, x: Tensor, gaps: Tensor | slice) -> Tensor:
        """Turn (T, 80) into (T, 320)."""
        x = _activate(self.stem(x.view(1, -1, 80, 1).permute(0, 3, 1, 2)), gaps)
        for stage in self.stages:
            x = stage(x, gaps)
        return _activate(self.neck(x), gaps).permute(0, 2, 3, 1).reshape(-1, 320)


def _rounded(frames: int) -> int:
    return -(-frames // _STEP) * _STEP
