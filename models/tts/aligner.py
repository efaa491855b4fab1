"""This module has the text encoder, its alignment with a mel, and the durations that it learns from that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..config import AcousticConfig
from ..errors import ModelError
from ..layers.basic import DepthwiseConv, Linear, length_mask, weight_flops
from ..layers.transformer import Transformer
from .search import search_durations

MAX_FRAMES = 20_000  # of one synthesis; attention over more would exhaust memory rather than make speech
TIMING_FEATURES = 4


class Layout(NamedTuple):
    """A Layout is an encoded text, laid out over T frames. Everything per frame is zero in the padding."""

    hidden: Tensor  # (B, L, width) encoder states
    durations: Tensor  # (B, L) frames per token
    path: Tensor  # (B, T, L) one where the frame belongs to the token
    prior: Tensor  # (B, T, n_mels) the mean standardised mel of the frame's token
    timing: Tensor  # (B, T, TIMING_FEATURES) where the frame lies within its token
    mask: Tensor  # (B, T) true on real frames


class Aligner(nn.Module):
    """An Aligner gives each token a state, a mean mel frame (the prior) and a duration."""

    def __init__(self, config: AcousticConfig, *, vocab_size: int, n_mels: int) -> None:
        super().__init__()
        width = config.encoder.width
        self.diagonal_prior = config.diagonal_prior
        self.embedding = nn.Embedding(vocab_size, width)
        self.encoder = Transformer(config.encoder, checkpointing=config.activation_checkpointing)
        # Small, so that the first alignments are nearly even; not zero, which would make paths tie.
        self.prior = Linear(width, n_mels, gain=0.1)
        self.duration = nn.Sequential(
            DepthwiseConv(width, 3), Linear(width, width), nn.SiLU(), Linear(width, 1, gain=0.1)
        )

    def forward(
        self, text: Tensor, text_lengths: Tensor, voice: Tensor, mel: Tensor, mel_lengths: Tensor
    ) -> tuple[Layout, Tensor, Tensor]:
        """Align text (B, L) in a voice (B, width) with a standardised mel (B, T, n_mels).

        It returns the layout, and the prior and duration losses (B,), as sums to be divided by frames.
        """
        tokens = length_mask(text_lengths, text.shape[1])
        hidden, means, log_durations = self._encode(text, tokens, voice)
        with torch.autocast("cuda" if mel.is_cuda else "cpu", enabled=False):
            scores = self._scores(means.detach(), text_lengths, mel, mel_lengths)
            durations = search_durations(scores, text_lengths, mel_lengths)
            layout = lay_out(hidden, means, durations, mel.shape[1])
            # Poisson deviance. Its optimum is the mean duration; squared error on logarithms would give
            # the geometric mean, and so hurried speech.
            target = durations.clamp(min=1).float()
            deviance = target * (target.log() - log_durations - 1) + log_durations.exp()
            return layout, squared_error(layout.prior, mel, layout.mask), (deviance * tokens).sum(1)

    def predict(
        self, texts: Sequence[Tensor], voice: Tensor, speeds: Sequence[float]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the states, means and durations of texts (L,) in voices (B, width), for `lay_out`."""
        for text, speed in zip(texts, speeds, strict=True):
            if text.ndim != 1 or len(text) == 0:
                raise ModelError(f"the text must be one row of at least one token, not {tuple(text.shape)}")
            if not 0 < speed < math.inf:
                raise ModelError(f"speed must be above 0, not {speed}")
        padded = nn.utils.rnn.pad_sequence(list(texts), batch_first=True)
        if int(padded.min()) < 0 or int(padded.max()) >= self.embedding.num_embeddings:
            raise ModelError(
                f"token ids must lie in 0..{self.embedding.num_embeddings - 1}; "
                "encode the text with this checkpoint's vocabulary"
            )
        mask = length_mask(torch.tensor(list(map(len, texts)), device=voice.device), padded.shape[1])
        speed_column = torch.tensor(speeds, dtype=torch.float32, device=voice.device)[:, None]
        hidden, means, ends = self.predict_ends(padded.to(voice.device), mask, voice, speed_column)
        frames = float(ends.max())
        if math.isnan(frames):
            raise ModelError("the predicted durations are not numbers; check the weights and the prompt")
        if frames > MAX_FRAMES:
            raise ModelError(
                f"the speech would take {frames:.0f} frames, over the limit of {MAX_FRAMES}; "
                "split the text or raise the speed"
            )
        return hidden, means, F.pad(ends.long(), (1, 0)).diff()

    def predict_ends(
        self, text: Tensor, mask: Tensor, voice: Tensor, speed: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return for texts (B, L) their states, their means, and (B, L) the frame after each token's last."""
        hidden, means, log_durations = self._encode(text, mask, voice)
        durations = (log_durations.exp() / speed).clamp(min=1) * mask
        # Rounding the ends, not the durations, keeps the errors from adding up.
        return hidden, means, (durations.double().cumsum(1) + 0.5).floor()

    def flops(self, examples: int, tokens: int, frames: int) -> float:
        """Return the forward and backward operations, without those of the search."""
        scores_and_prior = 6.0 * examples * tokens * frames * self.prior.out_features
        heads = weight_flops(examples * tokens, self.prior, self.duration)
        return self.encoder.flops(examples, tokens) + heads + scores_and_prior

    def _encode(self, text: Tensor, mask: Tensor, voice: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.encoder(self.embedding(text) + voice[:, None], mask) * mask[..., None]
        return hidden, self.prior(hidden).float(), self.duration(hidden.detach()).float().squeeze(-1)

    def _scores(self, means: Tensor, text_lengths: Tensor, mel: Tensor, mel_lengths: Tensor) -> Tensor:
        """Return (B, L, T) the log-likelihood of each frame under each token, up to a constant per frame."""
        fit = means @ mel.transpose(1, 2) - 0.5 * means.square().sum(2, keepdim=True)
        token = (torch.arange(means.shape[1], device=mel.device) + 0.5) / text_lengths[:, None]
        frame = (torch.arange(mel.shape[1], device=mel.device) + 0.5) / mel_lengths[:, None]
        # A Gaussian about the diagonal, with the variance of a binomial over the tokens.
        stiffness = 2 * self.diagonal_prior * text_lengths[:, None, None]
        return fit - stiffness * (token[:, :, None] - frame[:, None]).square()


def squared_error(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """Return (B,) the mean over bins of two mels (B, T, n_mels), summed over the frames in a mask (B, T)."""
    return ((predicted.float() - target).square().mean(2) * mask).sum(1)


def lay_out(hidden: Tensor, means: Tensor, durations: Tensor, frames: int) -> Layout:
    """Give each token of states (B, L, width) and means (B, L, n_mels) its `durations` (B, L) of `frames`."""
    ends = durations.cumsum(1)
    frame = torch.arange(frames, device=ends.device)
    inside = (frame[:, None] >= (ends - durations)[:, None]) & (frame[:, None] < ends[:, None])
    mask = frame < ends[:, -1:]
    token = inside.byte().argmax(2)
    length = durations.gather(1, token).clamp(min=1)
    left = (ends.gather(1, token) - frame - 0.5).clamp(min=0) / length
    timing = torch.stack(
        [(math.pi * left).cos(), (math.pi * left).sin(), (2 * math.pi * left).sin(), length.log() / 2], -1
    )
    path = inside.to(means.dtype)
    # A product rather than a gather, whose backward pass on a GPU adds in no fixed order.
    return Layout(hidden, durations, path, path @ means, timing * mask[..., None], mask)
