"""The frozen speaker encoder turns each clip of 16 kHz audio into one unit vector."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torchaudio.compliance.kaldi import get_mel_banks

from lockstep.loaded_models import loaded_once

from ..cache import file_hash
from .campplus import CAMPlusPlus, State, untrained_state
from .onnx_network import OnnxNetwork
from .weights import DEFAULT_WEIGHTS, content_hash, locate, read_state

logger = logging.getLogger("lockstep.frontend")

RATE = 16000
_WINDOW, _HOP, _FFT, _BINS = 400, 160, 512, 80
_LEAST = _WINDOW + 2 * _HOP  # samples that give the final pooling two frames; shorter clips get zeros
# Frames in one pass through the network: about 0.5 GB on a GPU. A CPU works through them in tiles.
_CPU_FRAMES, _GPU_FRAMES = 6000, 16000

Lengths = Tensor | Sequence[int] | None


class SpeakerEncoderConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    # A ModelScope id, a state dict's or an ONNX file, a folder, or "untrained".
    weights: str = Field(default=DEFAULT_WEIGHTS, min_length=1)
    embedding: Literal["utterance", "speaker_mean"] = "utterance"
    # Take the embeddings that the shards hold instead of running the encoder.
    stored: bool = False


class SpeakerEncoder(nn.Module):
    """This is CAM++ without parameters or a training mode. It computes in float32, also under autocast.

    `identity` is a hash of the weights, or "untrained". `dim` is the size of an embedding.
    """

    sample_rate = RATE
    window: Tensor
    filters: Tensor

    def __init__(self, state: State | OnnxNetwork, identity: str) -> None:
        super().__init__()
        self.identity = identity
        self.network = state if isinstance(state, OnnxNetwork) else CAMPlusPlus(state)
        self.dim = self.network.dim if isinstance(self.network, OnnxNetwork) else len(self.network.bias)
        filters, _ = get_mel_banks(_BINS, _FFT, float(RATE), 20.0, 0.0, 100.0, -500.0, 1.0)
        self.register_buffer("filters", F.pad(filters, (0, 1)).T.contiguous(), persistent=False)
        self.register_buffer("window", torch.hann_window(_WINDOW, periodic=False) ** 0.85, persistent=False)
        self.eval()

    @classmethod
    def load(
        cls, weights: str | os.PathLike[str] = DEFAULT_WEIGHTS, *, cache_dir: str | None = None
    ) -> "SpeakerEncoder":
        """Load a ModelScope id, a file, a folder or "untrained". The encoder starts on the CPU."""
        if weights == "untrained":
            logger.warning("The speaker encoder is untrained: good for a demo or a test, not for real voices")
            return loaded_once(lambda: ("CAM++", weights), lambda: cls(untrained_state(), "untrained"))
        path = locate(os.fspath(weights), cache_dir)
        return loaded_once(lambda: ("CAM++", file_hash(path)), lambda: cls._of_file(path))

    @classmethod
    def _of_file(cls, path: Path) -> "SpeakerEncoder":
        if path.suffix.lower() == ".onnx":
            return cls(OnnxNetwork(path), file_hash(path))
        state = read_state(path)
        return cls(state, content_hash(state))

    def train(self, mode: bool = True) -> "SpeakerEncoder":
        return super().train(False)

    @property
    def device(self) -> torch.device:
        return self.window.device

    @torch.no_grad()
    def embed(self, wav_16k: Tensor, lengths: Lengths = None) -> Tensor:
        """Turn (B, N) samples and (B,) lengths into (B, dim), on the encoder's device. Padding has no effect.

        Lengths on the CPU spare a wait for the GPU.
        """
        return self.embed_clips(self._clips(wav_16k, lengths))

    @torch.no_grad()
    def embed_clips(self, clips_16k: Sequence[Tensor]) -> Tensor:
        """Turn B clips of (N_i,) samples into (B, dim), on the encoder's device."""
        return self._embed(self._fbanks(clips_16k))

    @torch.no_grad()
    def fbank(self, wav_16k: Tensor, lengths: Lengths = None) -> Tensor:
        """Turn (B, N) samples into (B, T, 80): Kaldi's fbank less each clip's mean, zero after its end."""
        return nn.utils.rnn.pad_sequence(self._fbanks(self._clips(wav_16k, lengths)), batch_first=True)

    @torch.no_grad()
    def forward(self, features: Tensor, lengths: Lengths = None) -> Tensor:
        """Turn (B, T, 80) from `fbank` into unit vectors (B, dim). `lengths` counts frames.

        Without lengths, the all-zero frames that `fbank` puts after a clip's end count as padding.
        """
        features = features.to(self.device, torch.float32)
        if lengths is None:
            positions = torch.arange(1, features.shape[1] + 1, device=self.device)
            lengths = (features.ne(0).any(2) * positions).amax(1).clamp(min=1)
        return self._embed(_unpadded(features, lengths))

    def _clips(self, wav: Tensor, lengths: Lengths) -> list[Tensor]:
        wav = torch.atleast_2d(wav).to(self.device, torch.float32, non_blocking=True)
        if wav.dim() != 2:
            raise ValueError(f"expected mono audio of shape (batch, samples), got {tuple(wav.shape)}")
        return _unpadded(wav, lengths)

    def _fbanks(self, clips: Sequence[Tensor]) -> list[Tensor]:
        windows = [
            (clip if len(clip) >= _LEAST else F.pad(clip, (0, _LEAST - len(clip)))).unfold(0, _WINDOW, _HOP)
            for clip in (each.to(self.device, torch.float32, non_blocking=True) for each in clips)
        ]
        with torch.autocast(self.device.type, enabled=False):
            return [clip for group in self._groups(windows) for clip in self._log_mel(group)]

    def _log_mel(self, windows: list[Tensor]) -> list[Tensor]:
        """Turn each clip's (T_i, 400) windows into (T_i, 80), in one transform."""
        frames = torch.cat(windows)
        frames -= frames.mean(1, keepdim=True)
        # Pre-emphasis. The first sample needs none, since the window is zero there.
        padded = frames.new_zeros(len(frames), _FFT)
        torch.sub(frames[:, 1:], frames[:, :-1], alpha=0.97, out=padded[:, 1:_WINDOW])
        padded[:, :_WINDOW].mul_(self.window)
        squares = torch.view_as_real(torch.fft.rfft(padded)).square_()
        energies = (squares[..., 0] + squares[..., 1]) @ self.filters
        features = energies.clamp_(min=torch.finfo(torch.float32).eps).log_()
        return [clip - clip.mean(0) for clip in features.split([len(clip) for clip in windows])]

    def _embed(self, clips: list[Tensor]) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            with torch.inference_mode():  # Quicker than no_grad, but autograd could not keep its tensors.
                vectors = [self.network(group) for group in self._groups(clips)]
            return F.normalize(torch.cat(vectors), dim=1)

    def _groups(self, clips: list[Tensor]) -> Iterator[list[Tensor]]:
        budget = _CPU_FRAMES if self.device.type == "cpu" else _GPU_FRAMES
        group: list[Tensor] = []
        frames = 0
        for clip in clips:
            if group and frames + len(clip) > budget:
                yield group
                group, frames = [], 0
            group.append(clip)
            frames += len(clip)
        yield group


def _unpadded(batch: Tensor, lengths: Lengths) -> list[Tensor]:
    if lengths is None:
        return list(batch)
    sizes = lengths.tolist() if isinstance(lengths, Tensor) else list(lengths)
    if len(sizes) != len(batch) or not all(1 <= size <= batch.shape[1] for size in sizes):
        raise ValueError(f"expected {len(batch)} lengths between 1 and {batch.shape[1]}, got {sizes}")
    return [row[: int(size)] for row, size in zip(batch, sizes, strict=True)]
