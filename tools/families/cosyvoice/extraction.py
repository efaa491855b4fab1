"""Speaker embeddings and speech tokens from the pretrained folder's ONNX files, computed once."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor
from torchaudio.compliance import kaldi

from lockstep.frontend.cache import cache_folder, digest, file_hash, locked
from lockstep.frontend.corpus.clips import Clip
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import BadClip, DataError
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.onnx_network import CUDA, OnnxModel, runtime_of
from lockstep.frontend.store import RecordStore
from lockstep.frontend.workers import Workers, cores_per_rank

VERSION = 1  # Raise it with any change that alters a result.
RATE = 16000
MAX_TOKEN_SECONDS = 30  # The speech tokenizers have no positions beyond that.
_PART, _LOCKS = 64, 256
#: Clips in the works at once. On a GPU, threads only decode and prepare its next input.
_MOST_THREADS, _GPU_THREADS = 32, 4


class Extracted(ABC):
    """A record of `width` values for each utterance of a corpus, shared by ranks and runs."""

    name: str

    def __init__(
        self, corpus: Corpus, path: Path, device: torch.device, width: int, dtype: type, *settings: int
    ) -> None:
        self._corpus, self._path, self._device, self.width = corpus, path, device, width
        runtime = runtime_of(path, device)
        self._on_gpu, name = runtime[1] == CUDA, digest(VERSION, file_hash(path), width, settings, runtime)
        self._folder = cache_folder(f"onnx/{name}", corpus.data.cache_dir, f"{self.name} by {path.name}")
        self._store = RecordStore(self._folder, corpus.column("key"), width, dtype)

    def complete(self, rows: np.ndarray) -> dict[int, BadClip]:
        """Compute what is missing of `rows`. Returns the faults of those that cannot be read.

        Each rank starts at its own place, and finds most of the rest done when it gets there.
        """
        parts, faults = self._corpus.parts(rows, _PART), dict[int, BadClip]()
        first = len(parts) * int(os.environ.get("RANK", 0)) // int(os.environ.get("WORLD_SIZE", 1))
        threads = min(cores_per_rank(), _GPU_THREADS if self._on_gpu else _MOST_THREADS)
        workers = Workers(self._attempt, threads if threads > 1 else 0, processes=False)
        keys = self._corpus.column("key")
        with progress(f"Computing {self.name}", len(rows)) as advance:
            for part in parts[first:] + parts[:first]:
                if self._store.get(part)[1].all():
                    advance(len(part))
                    continue
                with locked(self._folder / f"part-{int(keys[part[0]]) % _LOCKS}", f"some {self.name}"):
                    faults |= self._compute(part, workers, advance)
        workers.close()
        vars(self).pop("_model", None)  # On a GPU, training needs its memory.
        return faults

    def records(self, rows: np.ndarray) -> np.ndarray:
        """(n, width) for rows that `complete` has found readable."""
        records, found = self._store.get(rows)
        if not found.all():
            raise DataError(
                f"The cache at {self._folder} has lost {self.name} since they were computed. "
                "Run the same command again."
            )
        return records

    @cached_property
    def _model(self) -> OnnxModel:
        return OnnxModel(self._path, self._device)

    def _compute(
        self, part: np.ndarray, workers: Workers, advance: Callable[[int], object]
    ) -> dict[int, BadClip]:
        self._store.refresh()
        missing, faults = part[~self._store.get(part)[1]], {}
        advance(len(part) - len(missing))
        if len(missing):
            _ = self._model  # Opened once, ahead of the threads.
        for row, result in workers.map(self._corpus.read(missing), _PART):
            advance(1)
            if isinstance(result, BadClip):
                faults[row] = result
            else:
                self._store.put(np.array([row]), result[None])
        return faults

    @torch.no_grad()
    def _attempt(self, item: tuple[int, Clip]) -> tuple[int, np.ndarray | BadClip]:
        try:
            wav, rate = item[1].decode(self._corpus.data.max_seconds)
            return item[0], self._record(wav[None], rate)
        except BadClip as error:
            return item[0], error

    @abstractmethod
    def _record(self, wav: Tensor, rate: int) -> np.ndarray:
        """(1, N) samples to (width,)."""


class Embeddings(Extracted):
    """Of the whole clip, not scaled, as CosyVoice's preparation and its inference compute them."""

    name = "speaker embeddings"

    def __init__(self, corpus: Corpus, path: Path, device: torch.device, dim: int) -> None:
        super().__init__(corpus, path, device, dim, np.float32)

    def _record(self, wav: Tensor, rate: int) -> np.ndarray:
        wav = resampler(rate, RATE)(wav)
        wav = F.pad(wav, (0, max(0, RATE // 10 - wav.shape[1])))  # The network needs a few frames.
        features = kaldi.fbank(wav, num_mel_bins=80, dither=0, sample_frequency=RATE)
        vector = self._model((features - features.mean(0))[None].numpy()).ravel()
        if len(vector) != self.width:
            raise DataError(f"{self._path} gives {len(vector)} values, but spk_embed_dim is {self.width}.")
        return vector


class SpeechTokens(Extracted):
    """A record is 16-bit numbers: the count, then the tokens."""

    name = "speech tokens"

    def __init__(self, corpus: Corpus, path: Path, device: torch.device, rate: int, multiple: int) -> None:
        """With a `multiple`, a clip is first padded to a multiple of so many samples at `rate`."""
        self._rate, self._multiple = rate, multiple
        super().__init__(corpus, path, device, 50 * MAX_TOKEN_SECONDS // 2 + 2, np.uint32, rate, multiple)

    def tokens(self, rows: np.ndarray) -> list[np.ndarray]:
        return [record[1 : 1 + record[0]].astype(np.int64) for record in self.records(rows).view(np.uint16)]

    def _record(self, wav: Tensor, rate: int) -> np.ndarray:
        if wav.shape[1] > MAX_TOKEN_SECONDS * rate:
            raise BadClip("too_long_to_tokenize", f"speech tokens are made for up to {MAX_TOKEN_SECONDS} s")
        if self._multiple > 0:
            wav, rate = resampler(rate, self._rate)(wav), self._rate
            wav = F.pad(wav / wav.abs().max().clamp(min=1), (0, -wav.shape[1] % self._multiple))
        mel = whisper_log_mel(resampler(rate, RATE)(wav))
        tokens = self._model(mel.numpy(), np.array([mel.shape[2]], np.int32)).ravel()
        record = np.zeros(2 * self.width, np.uint16)
        if not 0 < len(tokens) < len(record) or not 0 <= tokens.min() <= tokens.max() < 2**16:
            raise DataError(f"{self._path} does not give speech tokens. Check that it is the right file.")
        record[0], record[1 : 1 + len(tokens)] = len(tokens), tokens
        return record.view(np.uint32)


def find_onnx(folder: Path | None, pattern: str, lacking: str) -> Path:
    """The file that `pattern` names. `lacking` says why it is needed."""
    if folder is None:
        raise DataError(f"{lacking}. To compute them, give the pretrained model's folder as --onnx_path.")
    found = sorted((path for path in folder.glob(pattern) if path.is_file()), key=lambda path: len(path.name))
    if len({re.split(r"\.", path.name)[0] for path in found}) != 1:
        has = ", ".join(path.name for path in found) or "none"
        raise DataError(f"{lacking}. --onnx_path {folder} should have one {pattern} for that, but has {has}.")
    return found[0]


def whisper_log_mel(wav: Tensor) -> Tensor:
    """(1, N) at 16 kHz to (1, 128, N // 160), on Whisper's scale."""
    wav = F.pad(wav, (0, max(0, 400 - wav.shape[1])))
    decades = _whisper_mel()(wav)[..., :-1].clamp(min=1e-10).log10()
    return decades.clamp(min=decades.max() - 8) / 4 + 1


@cache
def _whisper_mel() -> torchaudio.transforms.MelSpectrogram:
    return torchaudio.transforms.MelSpectrogram(
        RATE, n_fft=400, hop_length=160, n_mels=128, norm="slaney", mel_scale="slaney"
    )


@cache
def resampler(source: int, target: int) -> torchaudio.transforms.Resample:
    """With torchaudio's default filter, which is what the pretrained models have heard."""
    return torchaudio.transforms.Resample(source, target)
