"""CAM++ written layer by layer, as other toolkits run it: the peer for the frontend's version."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchaudio.compliance import kaldi

from lockstep.frontend.speaker.campplus import BLOCKS, SEGMENT


def kaldi_fbank(wav: Tensor) -> Tensor:
    """(N,) samples at 16 kHz to (T, 80), less their mean."""
    features = kaldi.fbank(wav[None], num_mel_bins=80, dither=0.0, sample_frequency=16000)
    return features - features.mean(0)


class PlainCAMPlusPlus(nn.Module):
    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.state = state

    def forward(self, features: Tensor) -> Tensor:
        """(B, T, 80) to (B, dim), not normalised. Padding counts as speech."""
        x = self._conv_norm(features.transpose(1, 2)[:, None], "head.conv1", "head.bn1").relu()
        for stage in ("head.layer1", "head.layer2"):
            for block, stride in ((f"{stage}.0", 2), (f"{stage}.1", 1)):
                y = self._conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
                if stride == 2:
                    x = self._conv_norm(x, f"{block}.shortcut.0", f"{block}.shortcut.1", stride)
                x = (x + self._conv_norm(y, f"{block}.conv2", f"{block}.bn2")).relu()
        x = self._conv_norm(x, "head.conv2", "head.bn2", 2).relu().flatten(1, 2)
        x = self._active(self._conv(x, "xvector.tdnn.linear", stride=2), "xvector.tdnn.nonlinear")
        for number, (layers, dilation) in enumerate(BLOCKS, 1):
            for layer in range(1, layers + 1):
                x = torch.cat([x, self._dense(x, f"xvector.block{number}.tdnnd{layer}", dilation)], 1)
            transit = f"xvector.transit{number}"
            x = self._conv(self._active(x, f"{transit}.nonlinear"), f"{transit}.linear")
        x = self._active(x, "xvector.out_nonlinear")
        pooled = torch.cat([x.mean(2), x.std(2)], 1)[..., None]
        return self._norm(self._conv(pooled, "xvector.dense.linear"), "xvector.dense.nonlinear.batchnorm")[
            ..., 0
        ]

    def _dense(self, x: Tensor, name: str, dilation: int) -> Tensor:
        x = self._conv(self._active(x, f"{name}.nonlinear1"), f"{name}.linear1")
        x = self._active(x, f"{name}.nonlinear2")
        segments = F.avg_pool1d(x, SEGMENT, SEGMENT, ceil_mode=True, count_include_pad=False)
        context = (
            x.mean(2, keepdim=True)
            + segments[..., None].expand(-1, -1, -1, SEGMENT).flatten(2)[..., : x.shape[2]]
        )
        gate = self._conv(
            self._conv(context, f"{name}.cam_layer.linear1").relu(), f"{name}.cam_layer.linear2"
        )
        return self._conv(x, f"{name}.cam_layer.linear_local", dilation=dilation) * gate.sigmoid()

    def _conv(self, x: Tensor, name: str, stride: int = 1, dilation: int = 1) -> Tensor:
        weight = self.state[f"{name}.weight"]
        padding = int(weight.shape[2]) // 2 * dilation
        return F.conv1d(x, weight, self.state.get(f"{name}.bias"), stride, padding, dilation)

    def _conv_norm(self, x: Tensor, conv: str, norm: str, stride: int = 1) -> Tensor:
        weight = self.state[f"{conv}.weight"]
        return self._norm(F.conv2d(x, weight, None, (stride, 1), int(weight.shape[2]) // 2), norm)

    def _norm(self, x: Tensor, name: str) -> Tensor:
        mean, variance = self.state[f"{name}.running_mean"], self.state[f"{name}.running_var"]
        return F.batch_norm(
            x, mean, variance, self.state.get(f"{name}.weight"), self.state.get(f"{name}.bias")
        )

    def _active(self, x: Tensor, name: str) -> Tensor:
        return self._norm(x, f"{name}.batchnorm").relu()
