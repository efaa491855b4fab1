"""The loader: one rank's batches of one epoch, finished and in a fixed order."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..corpus.clips import ShardBuffer
from ..corpus.corpus import Corpus
from ..errors import DataError
from ..mel import MelSpectrogram
from ..speaker.embeddings import SpeakerEmbeddings
from ..text.vocabulary import Vocabulary
from .collate import Collated, CollateJob, Collator
from .feature_cache import FeatureCache
from .planned import Batch, PlannedLoader, planner_for

logger = logging.getLogger("lockstep.frontend")


class SpeechLoader(PlannedLoader):
    """Iterates over one rank's share of an epoch. A batch whose clips all broke is `None`.

    `labels` gives the names behind `speaker_id`, `language_id` and `emotion_id`; by default the corpus's
    own, so give a CV loader the training set's. With `speech_tokens`, batches have those in place of a mel,
    and with `pairs` also `reject_speech_token`.
    They have `wav_16k` if `wav_16k` is true, by default only when there are no `embeddings`.

    With a `feature_cache_gb` above 0, each utterance is decoded once, and read from a `FeatureCache` after
    that. With a `mel_device`, workers only decode, and the mel is made there for a whole batch, uncached.
    The `options` are `rank`, `world_size`, `seed`, `num_workers`, `prefetch` and `pin_memory`.
    """

    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        embeddings: SpeakerEmbeddings | None = None,
        *,
        train: bool,
        labels: Mapping[str, Sequence[str]] | None = None,
        speech_tokens: bool = False,
        wav_16k: bool | None = None,
        feature_cache_gb: float = 0.0,
        mel_device: torch.device | str | None = None,
        pairs: bool = False,
        **options: Any,
    ) -> None:
        if embeddings is not None and not np.array_equal(
            embeddings.corpus.column("key"), corpus.column("key")
        ):
            raise ValueError("the embeddings belong to another corpus")
        stored = (
            (embeddings.stored_column, embeddings.dim) if embeddings and embeddings.stored_column else None
        )
        self._embeddings = None if stored else embeddings
        if embeddings is not None:
            embeddings.prepare()
        wav_16k = embeddings is None if wav_16k is None else wav_16k
        defers_mel = mel_device is not None and not speech_tokens
        self._device_mel = MelSpectrogram(corpus.mel).to(mel_device) if defers_mel else None
        features = None
        if feature_cache_gb > 0 and not defers_mel:
            settings = [speech_tokens or corpus.mel.model_dump(exclude={"preset"}), wav_16k, stored, pairs]
            features = FeatureCache(corpus, settings, feature_cache_gb)
        self._collator = Collator(
            corpus.mel,
            vocabulary,
            corpus.labels() if labels is None else labels,
            corpus.data.max_seconds,
            seeds=not train,
            speech_tokens=speech_tokens,
            wav_16k=wav_16k,
            stored=stored,
            cache=features,
            defers_mel=defers_mel,
            pairs=pairs and speech_tokens,
        )
        needs_audio = not speech_tokens or self._embeddings is not None or wav_16k
        same_reader = corpus.vocabulary().reader == vocabulary.reader
        self._has_readings = same_reader and "reading" in corpus.table.column_names
        super().__init__(
            corpus,
            planner_for(corpus, _usable_rows(corpus, self._collator.token_columns), corpus.column("frames")),
            self._collator,
            ["audio_data"] * needs_audio + self._collator.token_columns + [*(stored or ())][:1],
            features,
            train=train,
            **options,
        )

    def largest_batch(self) -> Batch | None:
        batch = super().largest_batch()
        if batch is not None and self._device_mel is not None:  # It is sent to ranks on other devices.
            batch["mel"] = batch["mel"].cpu()
        return batch

    def _lengths(self) -> tuple[np.ndarray, np.ndarray]:
        tokens, planner = self._collator.speech_tokens, self._planner
        speech = self.corpus.column("token_count") if tokens else planner.padded(planner.frames)
        return speech, self.corpus.column("text_length")

    def _refresh(self) -> None:
        super()._refresh()
        if self._embeddings is not None:
            self._embeddings.refresh()

    def _task(self, rows: np.ndarray, buffer: ShardBuffer) -> CollateJob:
        vectors, found = (None, None) if self._embeddings is None else self._embeddings.look_up(rows)
        job = self._job(rows, buffer, None if found is None else ~found)
        job.embeddings = vectors
        job.readings = self.corpus.table["reading"].take(rows).to_pylist() if self._has_readings else None
        return job

    def _finish(self, result: Collated) -> Batch | None:
        if result.to_encode and self._embeddings is not None:
            positions, rows, wavs = zip(*result.to_encode, strict=True)
            vectors = self._embeddings.encode(np.array(rows), wavs)
            result.batch["embedding"][list(positions)] = torch.from_numpy(vectors)
        if self._device_mel is not None and result.batch:
            wavs = result.batch.pop("mirrored_wav")
            result.batch["mel"] = _batched_mel(self._device_mel, wavs, result.batch["mel_lengths"])
        return result.batch or None


def _usable_rows(corpus: Corpus, token_columns: Sequence[str]) -> np.ndarray:
    usable = np.ones(len(corpus), bool)
    for column in token_columns:
        lacking = int((~corpus.has(column)).sum())
        usable &= corpus.has(column)
        if not usable.any() or lacking > corpus.data.max_skipped_share * len(corpus):
            raise DataError(
                f"{lacking} of the {len(corpus)} utterances of {', '.join(corpus.sources)} have no "
                f"{column}, which this recipe needs. Extract them as CosyVoice's recipes do."
            )
        if lacking:
            logger.warning("Leaving out %d utterances that have no %s", lacking, column)
    return np.flatnonzero(usable)


@torch.no_grad()
def _batched_mel(spectrogram: MelSpectrogram, wavs: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """Mirrored clips (B, N) and their frames (B,) to (B, T, n_mels) on the device, without waiting for it."""
    wavs, lengths = (each.to(spectrogram.window.device, non_blocking=True) for each in (wavs, lengths))
    mel = spectrogram.of_mirrored(wavs)
    padding = torch.arange(mel.shape[1], device=mel.device) >= lengths[:, None]
    return mel.masked_fill_(padding[..., None], 0.0)
