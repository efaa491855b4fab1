"""The work of a loader worker: from clips to padded arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..audio import resample
from ..corpus.clips import Clip
from ..corpus.formats.rows import LABELS
from ..corpus.stamps import hash64
from ..errors import BadClip
from ..mel import MelConfig, MelSpectrogram
from ..speaker.embeddings import stored_embedding
from ..speaker.encoder import RATE
from ..text.vocabulary import Vocabulary
from .feature_cache import FeatureCache, Features, Stamped
from .shapes import rounded_up


class StaleCache(Exception):
    """The cache has lost a clip whose shard was left unread. The loader sends the job again."""


@dataclass
class CollateJob:
    rows: np.ndarray  # (n,)
    clips: Sequence[Clip]
    embeddings: np.ndarray | None  # (n, D), valid where `to_encode` is false
    to_encode: np.ndarray  # (n,) bool
    readings: list[str] | None = None  # where the index has them
    seed: tuple[int, ...] = ()  # the run's seed and the epoch; empty in CV
    frames: int = 0  # to pad to, where the plan bounds the shapes
    places: list[Stamped] | None = None  # in the feature cache
    unread: np.ndarray | None = None  # (n,) bool: the clip lacks its shard's columns, since it is cached

    def cached(self, cache: FeatureCache | None) -> list[Features | None]:
        """What the cache holds of each clip. A clip for which it gives None can be decoded."""
        if cache is None or self.places is None:
            return [None] * len(self.clips)
        found = cache.read(self.places, [clip.path for clip in self.clips])
        if self.unread is not None and any(found[at] is None for at in np.flatnonzero(self.unread)):
            raise StaleCache
        return found

    def store(self, cache: FeatureCache | None, computed: Mapping[int, Features]) -> None:
        """Add the features of some clips, by their position, to the cache."""
        if cache is not None and self.places is not None and computed:
            paths = [self.clips[position].path for position in computed]
            cache.write([self.places[position] for position in computed], paths, list(computed.values()))

    def __str__(self) -> str:
        return ", ".join(clip.utt for clip in self.clips[:8]) + (" and more" if len(self.clips) > 8 else "")


@dataclass
class Collated:
    batch: dict[str, Any] = field(default_factory=dict)  # empty if every clip was dropped
    dropped: list[tuple[str, str]] = field(default_factory=list)  # id and cause
    # Position in the batch, row and 16 kHz samples of each clip that still lacks its embedding.
    to_encode: list[tuple[int, int, np.ndarray]] = field(default_factory=list)
    again: CollateJob | None = None  # the job, if it met a `StaleCache`

    def pin_memory(self) -> "Collated":
        self.batch = {k: v.pin_memory() if torch.is_tensor(v) else v for k, v in self.batch.items()}
        return self


@dataclass
class Collator:
    """Makes the batch of a job, of NumPy arrays."""

    mel: MelConfig
    vocabulary: Vocabulary
    labels: Mapping[str, Sequence[str]]
    max_seconds: float
    seeds: bool
    speech_tokens: bool
    wav_16k: bool
    stored: tuple[str, int] | None  # the shards' embedding column and its size
    cache: FeatureCache | None = None
    #: In place of `mel`, give `mirrored_wav` (B, N): what `MelSpectrogram.of_mirrored` makes it of.
    defers_mel: bool = False
    #: Whether speech tokens come with the rejected ones that DPO compares them to.
    pairs: bool = False

    def __post_init__(self) -> None:
        self._spectrogram = MelSpectrogram(self.mel)
        self._ids = {
            label: {name: number for number, name in enumerate(self.labels.get(label, ()), 1)}
            for label in LABELS
        }

    @property
    def token_columns(self) -> list[str]:
        return ["speech_token", "reject_speech_token"][: self.speech_tokens + self.pairs]

    def __call__(self, task: CollateJob) -> Collated:
        result, examples = Collated(), []
        kept: list[int] = []
        computed: dict[int, Features] = {}
        for position, (clip, features) in enumerate(zip(task.clips, task.cached(self.cache), strict=True)):
            to_encode, wav_16k = bool(task.to_encode[position]), None
            try:
                if features is None:
                    features, wav_16k = self._features(clip, to_encode)
                    computed[position] = features
                elif to_encode:
                    wav_16k = resample(*self._decode(clip), RATE).numpy()
                text = self._text(clip, task.readings[position] if task.readings else None, features)
            except BadClip as error:
                result.dropped.append((clip.utt, error.detail))
                continue
            if to_encode and wav_16k is not None:
                result.to_encode.append((len(kept), int(task.rows[position]), wav_16k))
            kept.append(position)
            examples.append({**features, "text": text})
        task.store(self.cache, computed)
        if not kept:
            return result

        clips, batch = [task.clips[position] for position in kept], result.batch
        batch["utts"] = [clip.utt for clip in clips]
        batch["speakers"] = [clip.speaker for clip in clips]
        batch["text"], batch["text_lengths"] = _pad(
            [example["text"] for example in examples], task.frames > 0
        )
        for key in self.token_columns:
            batch[key], batch[f"{key}_lengths"] = _pad(
                [example[key] for example in examples], task.frames > 0
            )
        if not self.speech_tokens:
            batch |= self._mels(examples, task.frames)
        if self.wav_16k:
            batch["wav_16k"], batch["wav_lengths"] = _pad([example["wav_16k"] for example in examples])
        if self.stored:
            batch["embedding"] = np.stack([example["embedding"] for example in examples])
        elif task.embeddings is not None:
            batch["embedding"] = task.embeddings[kept]
        for label, ids in self._ids.items():
            batch[f"{label}_id"] = np.array([ids.get(getattr(clip, label), 0) for clip in clips], np.int64)
        if self.seeds:
            batch["seeds"] = np.array([hash64(clip.utt) >> 2 for clip in clips], np.int64)
        batch["audio_seconds"] = sum(clip.seconds for clip in clips)
        return result

    def _mels(self, examples: list[Features], planned: int) -> dict[str, np.ndarray]:
        lengths = np.array([self._frames(example) for example in examples], np.int64)
        longest = int(lengths.max())  # It exceeds the plan only where a stated duration was too short.
        frames = max(planned, rounded_up(longest)) if planned else longest
        if not self.defers_mel:
            return {"mel": _stack([example["mel"] for example in examples], frames), "mel_lengths": lengths}
        samples = frames * self.mel.hop_length + self.mel.n_fft - 1
        wavs = _stack([example["mirrored_wav"] for example in examples], samples)
        return {"mirrored_wav": wavs, "mel_lengths": lengths}

    def _frames(self, features: Features) -> int:
        if self.defers_mel:
            return int(self.mel.frames(len(features["mirrored_wav"]) - 2 * self.mel.padding))
        return len(features["mel"])

    def _text(self, clip: Clip, reading: str | None, features: Features) -> np.ndarray:
        reading = reading or self.vocabulary.read(clip.text, clip.language)
        text = np.array(self.vocabulary.encode_reading(reading), np.int64)
        if not self.speech_tokens and len(text) > self._frames(features):
            raise BadClip("text_too_long", f"{clip.name} has more symbols than frames")
        return text

    @torch.no_grad()
    def _features(self, clip: Clip, to_encode: bool) -> tuple[Features, np.ndarray | None]:
        """All that a batch needs of a clip's audio and shard, and its 16 kHz samples if any are needed."""
        if clip.fault:
            raise BadClip("unreadable_audio", clip.fault)
        features = {}
        if self.stored:
            features["embedding"] = stored_embedding(clip, *self.stored)
        for key in self.token_columns:
            tokens = np.array(getattr(clip, key) or [-1], np.float64)
            if tokens.ndim != 1 or not (tokens >= 0).all():
                raise BadClip("malformed_row", f"{clip.name}: {key} is not a list of numbers from 0 up")
            features[key] = tokens.astype(np.int64)
        if self.speech_tokens and not (to_encode or self.wav_16k):
            return features, None
        wav, rate = self._decode(clip)
        wav_16k = resample(wav, rate, RATE).numpy() if to_encode or self.wav_16k else None
        if self.wav_16k and wav_16k is not None:
            features["wav_16k"] = wav_16k
        if not self.speech_tokens:
            mirrored = self._spectrogram.mirrored(resample(wav, rate, self.mel.sample_rate))
            if self.defers_mel:
                features["mirrored_wav"] = mirrored.numpy()
            else:
                features["mel"] = self._spectrogram.of_mirrored(mirrored).numpy()
        return features, wav_16k

    def _decode(self, clip: Clip) -> tuple[torch.Tensor, int]:
        wav, rate = clip.decode(self.max_seconds)
        seconds = len(wav) / rate
        # A longer clip would burst the batch's budget, and a shorter one has lost words.
        if abs(seconds - clip.seconds) > 0.1 + 0.1 * clip.seconds:
            raise BadClip("wrong_duration", f"{clip.name} lasts {seconds:.2f} s, not {clip.seconds:.2f} s")
        return wav, rate


def _pad(arrays: list[np.ndarray], aligned: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """B arrays (T_i, ...) to one (B, T, ...) with zeros after each, and their (B,) lengths."""
    lengths = np.array([len(array) for array in arrays], np.int64)
    longest = int(lengths.max())
    return _stack(arrays, rounded_up(longest) if aligned else longest), lengths


def _stack(arrays: list[np.ndarray], length: int) -> np.ndarray:
    padded = np.empty((len(arrays), length, *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)], row[len(array) :] = array, 0
    return padded
