"""Both trained vocoders run these ConvNeXt blocks over the frames of a mel."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


class _Block(nn.Module):
    def __init__(self, width: int, hidden: int, scale: float) -> None:
        super().__init__()
        self.dwconv = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = nn.Linear(width, hidden)
        self.pwconv2 = nn.Linear(hidden, width)
        self.gamma = nn.Parameter(torch.empty(width))
        self.scale = scale
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.gamma, self.scale)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Transform (B, T, width), and keep that shape."""
        # Seen as (B, width, 1, T) the input is already channels-last, which is several times quicker.
        weight, image = self.dwconv.weight.view(-1, 1, 1, 7), _masked(x, mask).mT[:, :, None]
        mixed = F.conv2d(image, weight, self.dwconv.bias, padding=(0, 3), groups=len(weight))[:, :, 0].mT
        return x + self.gamma * self.pwconv2(F.gelu(self.pwconv1(self.norm(mixed))))


class ConvNeXt(nn.Module):
    """This network's parts carry the names that they have in the published weights of Vocos."""

    def __init__(self, n_mels: int, width: int, hidden: int, layers: int, outputs: int) -> None:
        super().__init__()
        self.sizes = {"width": width, "hidden": hidden, "layers": layers}
        self.embed = nn.Conv1d(n_mels, width, 7, padding=3)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.convnext = nn.Sequential(*(_Block(width, hidden, 1 / layers) for _ in range(layers)))
        self.final_layer_norm = nn.LayerNorm(width, eps=1e-6)
        self.out = nn.Linear(width, outputs)

    def outputs(self, mel: Tensor, mask: Tensor | None = None) -> Tensor:
        """Turn log-mels (B, T, n_mels) into (B, T, outputs), in fp32, since a phase needs all its bits.

        A convolution sees nothing where `mask` (T, 1) is 0, as beyond the ends of a clip.
        """
        x = self.norm(self.embed(_masked(mel, mask).mT).mT)
        for block in self.convnext:
            x = block(x, mask)
        x = self.final_layer_norm(x)
        with torch.autocast("cuda" if mel.is_cuda else "cpu", enabled=False):
            return self.out(x.float())


def sizes_in(weights: Mapping[str, Tensor]) -> tuple[int, int, int]:
    """Return the width, the inner width and the layers of a stored `ConvNeXt`."""
    hidden, width = weights["convnext.0.pwconv1.weight"].shape
    return width, hidden, sum(name.endswith(".gamma") for name in weights)
