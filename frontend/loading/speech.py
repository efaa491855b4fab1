"""The loader: one rank's batches of one epoch, finished and in a fixed order."""

import hashlib
import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from ..corpus.clips import ShardBuffer, clips_of
from ..corpus.corpus import Corpus
from ..errors import DataError
from ..speaker.embeddings import SpeakerEmbeddings
from ..text.vocabulary import Vocabulary
from .collate import Collated, CollateJob, Collator
from .plan import VERSION, Plan, Planner
from .workers import Workers

logger = logging.getLogger("lockstep.frontend")

MAX_BATCHES_AHEAD = 32  # whatever `prefetch` and `num_workers` multiply to; more only costs memory
_RECENT_CLIPS = 200  # a run stops when 90% of this many clips in a row are lost
_MAX_WARNINGS = 100

Batch = dict[str, Any]


class SpeechLoader:
    """Iterates over one rank's share of an epoch. A batch whose clips all broke is `None`.

    `labels` gives the names behind `speaker_id`, `language_id` and `emotion_id`; by default the corpus's
    own, so give a CV loader the training set's. With `speech_tokens`, batches have those in place of a mel.
    They have `wav_16k` if `wav_16k` is true, by default only when there are no `embeddings`.
    """

    def __init__(
        self,
        corpus: Corpus,
        vocabulary: Vocabulary,
        embeddings: SpeakerEmbeddings | None = None,
        *,
        train: bool,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        labels: Mapping[str, Sequence[str]] | None = None,
        speech_tokens: bool = False,
        wav_16k: bool | None = None,
        num_workers: int = 0,
        prefetch: int = 2,
        pin_memory: bool = False,
    ) -> None:
        if not 0 <= rank < world_size or num_workers < 0:
            raise ValueError(f"got rank {rank} of {world_size}, with {num_workers} workers")
        if embeddings is not None and not np.array_equal(
            embeddings.corpus.column("key"), corpus.column("key")
        ):
            raise ValueError("the embeddings belong to another corpus")
        self.corpus, self.train, self.rank, self.world_size, self.seed = corpus, train, rank, world_size, seed
        self._num_workers = num_workers
        self._ahead = min(num_workers * max(prefetch, 1), max(MAX_BATCHES_AHEAD, 2 * num_workers))
        self._pin_device = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None
        stored = (
            (embeddings.stored_column, embeddings.dim) if embeddings and embeddings.stored_column else None
        )
        self._embeddings = None if stored else embeddings
        if embeddings is not None:
            embeddings.prepare()
        self._collator = Collator(
            corpus.mel,
            vocabulary,
            corpus.labels() if labels is None else labels,
            corpus.data.max_seconds,
            seeds=not train,
            speech_tokens=speech_tokens,
            wav_16k=embeddings is None if wav_16k is None else wav_16k,
            stored=stored,
        )
        needs_audio = not speech_tokens or self._embeddings is not None or self._collator.wav_16k
        self._columns = (
            ["audio_data"] * needs_audio + ["speech_token"] * speech_tokens + [*(stored or ())][:1]
        )
        self._buffer = ShardBuffer(self._columns)
        same_reader = corpus.vocabulary().reader == vocabulary.reader
        self._has_readings = same_reader and "reading" in corpus.table.column_names
        self._collate: Callable[[CollateJob], Collated] = self._collator
        self._planner = planner_for(corpus, _usable_rows(corpus, speech_tokens), corpus.column("frames"))
        self._workers: Workers | None = None
        self._epoch = 0
        self._planned: tuple[int, Plan] | None = None
        self._consumed = [[0] * world_size]
        self._recent: deque[bool] = deque(maxlen=_RECENT_CLIPS)
        self._warned: set[str] = set()

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch if self.train else 0
        self._consumed = [[0] * self.world_size]

    def skip(self, consumed: Sequence[Sequence[int]]) -> None:
        """Leave out, in the next iteration, what earlier launches of this epoch took. Nothing is decoded.

        Each inner list has the batches that each rank of one launch consumed. The last belongs to the present
        world size and continues its dealing; after each earlier one, what was left is dealt anew.
        """
        if not consumed or len(consumed[-1]) != self.world_size or any(not c or min(c) < 0 for c in consumed):
            raise ValueError(
                f"expected batch counts that end with a list of {self.world_size}, got {consumed}"
            )
        self._consumed = [list(counts) for counts in consumed]

    def __len__(self) -> int:
        """This rank's batches in the whole epoch, whatever is skipped."""
        return len(self._plan().deal(self.rank, [[0] * self.world_size]))

    @property
    def total_batches(self) -> int:
        """The batches of all ranks in this epoch."""
        return len(self._plan())

    @cached_property
    def plan(self) -> str:
        """The settings that decide what each batch holds. A position in an epoch is valid under one plan."""
        planner = self._planner
        hasher = hashlib.blake2b(digest_size=6)
        for array in (planner.rows, planner.frames, planner.groups, planner.group_bytes):
            hasher.update(b"" if array is None else array.tobytes())
        buffer = f" shard_buffer_mb={self.corpus.data.shard_buffer_mb:g}" if self.corpus.streams else ""
        return (
            f"v{VERSION} max_frames={planner.max_frames} max_batch_size={planner.max_batch_size}{buffer} "
            f"seed={self.seed} lengths={hasher.hexdigest()}"
        )

    def __iter__(self) -> Iterator[Batch | None]:
        plan = self._plan()
        numbers = plan.deal(self.rank, self._consumed)
        self._consumed = [[0] * self.world_size]
        return self._batches(plan, numbers)

    def largest_batch(self) -> Batch | None:
        """The batch that should need the most memory. It is the same on all ranks, and moves no position."""
        plan = self._plan()
        starts = np.sort(plan.bounds[:, 0])
        sizes = np.diff(starts, append=len(plan.rows))
        sequence = self.corpus.column("token_count" if self._collator.speech_tokens else "frames")
        longest = np.maximum.reduceat(sequence[plan.rows], starts).astype(np.int64)
        text = np.maximum.reduceat(self.corpus.column("text_length")[plan.rows], starts)
        # Activations grow with the padded length; attention and alignment add a share that is quadratic.
        best = int(np.argmax(sizes * (longest + text) * (1 + longest / 4000)))
        task = self._task(plan.rows[starts[best] : starts[best] + sizes[best]], ShardBuffer(self._columns))
        return self._finish(self._pool().submit(task).result())

    def close(self) -> None:
        """End the workers and free the shards. Iterating again starts new ones."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None
        self._buffer.hold([])

    def _plan(self) -> Plan:
        if self._planned is None or self._planned[0] != self._epoch:
            self._planned = self._epoch, self._planner.plan((self.seed, self._epoch) if self.train else None)
        return self._planned[1]

    def _pool(self) -> Workers:
        if self._workers is None:
            finish = partial(_to_tensors, self._pin_device)
            self._workers = Workers(self._collate, self._num_workers, finish=finish)
        return self._workers

    def _batches(self, plan: Plan, numbers: np.ndarray) -> Iterator[Batch | None]:
        if not len(numbers):
            return
        if self._embeddings is not None:
            self._embeddings.refresh()
        kept = lost = 0
        cause = ""
        for result in self._pool().map(self._tasks(plan, numbers), self._ahead):
            count = len(result.batch.get("utts", ()))
            kept, lost = kept + count, lost + len(result.dropped)
            self._recent.extend([False] * count + [True] * len(result.dropped))
            for utt, cause in result.dropped:
                self._warn(utt, cause)
            if result.dropped and sum(self._recent) >= 0.9 * _RECENT_CLIPS:
                raise _mass_loss(sum(self._recent), len(self._recent), cause)
            yield self._finish(result)
        # A small corpus never fills the window. One rank's few clips must not stop the others, though.
        if lost >= 9 * kept and lost >= min(
            20, len(self.corpus) / (2 * self.world_size) + 1, len(self.corpus)
        ):
            raise _mass_loss(lost, lost + kept, cause)

    def _tasks(self, plan: Plan, numbers: np.ndarray) -> Iterator[CollateJob]:
        windows = plan.window[numbers]
        upcoming = deque(dict.fromkeys(windows[windows >= 0].tolist()))
        for number, window in zip(numbers.tolist(), windows.tolist(), strict=True):
            if upcoming and window == upcoming[0]:
                held = [upcoming.popleft(), *([upcoming[0]] if upcoming else [])]
                self._buffer.hold(
                    self.corpus.group_names(np.concatenate([plan.windows[each] for each in held]))
                )
            yield self._task(plan.batch(number), self._buffer)

    def _task(self, rows: np.ndarray, buffer: ShardBuffer) -> CollateJob:
        clips = clips_of(self.corpus.table, rows)
        buffer.fill(clips)
        readings = self.corpus.table["reading"].take(rows).to_pylist() if self._has_readings else None
        seed = (self.seed, self._epoch) if self.train else ()
        if self._embeddings is None:
            return CollateJob(rows, clips, None, np.zeros(len(rows), bool), readings, seed)
        vectors, found = self._embeddings.look_up(rows)
        return CollateJob(rows, clips, vectors, ~found, readings, seed)

    def _finish(self, result: Collated) -> Batch | None:
        if result.to_encode and self._embeddings is not None:
            positions, rows, wavs = zip(*result.to_encode, strict=True)
            vectors = self._embeddings.encode(np.array(rows), wavs)
            result.batch["embedding"][list(positions)] = torch.from_numpy(vectors)
        return result.batch or None

    def _warn(self, utt: str, cause: str) -> None:
        if utt not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(utt)
            last = ". Further ones go unreported; run check_data." * (len(self._warned) == _MAX_WARNINGS)
            logger.warning("Dropped %s from its batch: %s%s", utt, cause, last)


def _usable_rows(corpus: Corpus, speech_tokens: bool) -> np.ndarray:
    rows = np.arange(len(corpus))
    if speech_tokens:
        rows = np.flatnonzero(corpus.column("token_count") > 0)
        lacking = len(corpus) - len(rows)
        if not len(rows) or lacking > corpus.data.max_skipped_share * len(corpus):
            raise DataError(
                f"{lacking} of the {len(corpus)} utterances of {', '.join(corpus.sources)} have no "
                "speech_token, which this recipe needs. Extract them as CosyVoice's recipes do."
            )
        if lacking:
            logger.warning("Leaving out %d utterances that have no speech_token", lacking)
    return rows


def planner_for(corpus: Corpus, rows: np.ndarray, frames: np.ndarray) -> Planner:
    """Plans batches of `rows`. `frames` (N,) says what each utterance of the corpus takes of a batch."""
    data = corpus.data
    groups, sizes = (corpus.groups, corpus.group_bytes) if corpus.streams else (None, None)
    window = data.shard_buffer_mb * 2**20
    return Planner(rows, frames, data.max_frames, data.max_batch_size, groups, sizes, window)


def _to_tensors(pin_device: int | None, result: Collated) -> Collated:
    for name, value in result.batch.items():
        if isinstance(value, np.ndarray):
            result.batch[name] = torch.from_numpy(value)
            if pin_device is not None:
                with torch.cuda.device(pin_device):  # or this thread would open a context on GPU 0
                    result.batch[name] = result.batch[name].pin_memory()
    return result


def _mass_loss(lost: int, total: int, cause: str) -> DataError:
    return DataError(
        f"{lost} of the last {total} clips could not be used; the latest: {cause}. "
        "Check that the corpus is still mounted, then run the same command again."
    )
