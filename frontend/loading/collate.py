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


@dataclass
class CollateJob:
    rows: np.ndarray  # (n,)
    clips: list[Clip]
    embeddings: np.ndarray | None  # (n, D), valid where `to_encode` is false
    to_encode: np.ndarray  # (n,) bool
    readings: list[str] | None = None  # where the index has them
    seed: tuple[int, ...] = ()  # the run's seed and the epoch; empty in CV

    def __str__(self) -> str:
        return ", ".join(clip.utt for clip in self.clips[:8]) + (" and more" if len(self.clips) > 8 else "")


@dataclass
class Collated:
    batch: dict[str, Any] = field(default_factory=dict)  # empty if every clip was dropped
    dropped: list[tuple[str, str]] = field(default_factory=list)  # id and cause
    # Position in the batch, row and 16 kHz samples of each clip that still lacks its embedding.
    to_encode: list[tuple[int, int, np.ndarray]] = field(default_factory=list)


@dataclass
class Collator:
    """Arrays stay in NumPy here, because tensors would cross to the parent as open file descriptors."""

    mel: MelConfig
    vocabulary: Vocabulary
    labels: Mapping[str, Sequence[str]]
    max_seconds: float
    seeds: bool
    speech_tokens: bool
    wav_16k: bool
    stored: tuple[str, int] | None  # the shards' embedding column and its size

    def __post_init__(self) -> None:
        self._spectrogram = MelSpectrogram(self.mel)
        self._ids = {
            label: {name: number for number, name in enumerate(self.labels.get(label, ()), 1)}
            for label in LABELS
        }

    def __call__(self, task: CollateJob) -> Collated:
        result, examples = Collated(), []
        kept: list[int] = []
        for position, clip in enumerate(task.clips):
            try:
                reading = task.readings[position] if task.readings else None
                example = self._example(clip, reading, bool(task.to_encode[position]))
            except BadClip as error:
                result.dropped.append((clip.utt, error.detail))
                continue
            if task.to_encode[position]:
                result.to_encode.append((len(kept), int(task.rows[position]), example["wav_16k"]))
            kept.append(position)
            examples.append(example)
        if not kept:
            return result

        clips, batch = [task.clips[position] for position in kept], result.batch
        batch["utts"] = [clip.utt for clip in clips]
        batch["speakers"] = [clip.speaker for clip in clips]
        for name in ("text", "speech_token" if self.speech_tokens else "mel"):
            batch[name], batch[f"{name}_lengths"] = _pad([example[name] for example in examples])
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

    @torch.no_grad()
    def _example(self, clip: Clip, reading: str | None, to_encode: bool) -> dict[str, np.ndarray]:
        if clip.fault:
            raise BadClip("unreadable_audio", clip.fault)
        reading = reading or self.vocabulary.read(clip.text, clip.language)
        example = {"text": np.array(self.vocabulary.encode_reading(reading), np.int64)}
        if self.stored:
            example["embedding"] = stored_embedding(clip, *self.stored)
        if self.speech_tokens:
            tokens = np.array(clip.speech_token or [-1], np.float64)
            if tokens.ndim != 1 or not (tokens >= 0).all():
                raise BadClip(
                    "malformed_row", f"{clip.name}: speech_token is not a list of numbers from 0 up"
                )
            example["speech_token"] = tokens.astype(np.int64)
            if not (to_encode or self.wav_16k):
                return example
        wav, rate = clip.decode(self.max_seconds)
        seconds = len(wav) / rate
        # A longer clip would burst the batch's budget, and a shorter one has lost words.
        if abs(seconds - clip.seconds) > 0.1 + 0.1 * clip.seconds:
            raise BadClip("wrong_duration", f"{clip.name} lasts {seconds:.2f} s, not {clip.seconds:.2f} s")
        if to_encode or self.wav_16k:
            example["wav_16k"] = resample(wav, rate, RATE).numpy()
        if not self.speech_tokens:
            example["mel"] = self._spectrogram(resample(wav, rate, self.mel.sample_rate)).numpy()
            if len(example["text"]) > len(example["mel"]):
                raise BadClip("text_too_long", f"{clip.name} has more symbols than frames")
        return example


def _pad(arrays: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """B arrays (T_i, ...) to one (B, T, ...) with zeros after each, and their (B,) lengths."""
    lengths = np.array([len(array) for array in arrays], np.int64)
    padded = np.zeros((len(arrays), lengths.max(), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return padded, lengths
