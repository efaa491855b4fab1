"""The speaker embeddings of a corpus: computed once per utterance, kept on disk, shared by ranks and runs."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice

import numpy as np
import pyarrow.compute as pc
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from ..audio import resample
from ..cache import cache_folder, digest, writing
from ..corpus.clips import Clip
from ..corpus.corpus import Corpus
from ..errors import BadClip, DataError
from ..progress import progress
from ..store import RecordStore
from ..workers import Workers
from .encoder import RATE, SpeakerEncoder, SpeakerEncoderConfig
from .onnx_network import OnnxNetwork, runtime_of

VERSION = 2  # raise it with any change to decoding, resampling or the network that alters a bit
SAMPLE = 256  # clips that the statistics are taken from
_PART = 32
# For `speaker_means`: the most speakers, the clips that they share, and the least and most clips of each.
_VOICES, _VOICE_CLIPS, _CLIPS_PER_VOICE = 5000, 4096, (4, 32)
_CPU_PART = 8  # clips are encoded alone there, and smaller parts let the ranks finish together
_LOCKS = 256
_REFRESH_SECONDS = 2.0


class SpeakerEmbeddings:
    """Gives each utterance a unit vector of `dim` values, as `config` asks. The encoder moves to `device`.

    On a CPU each clip is encoded alone and on one thread. In a batch its rounding would depend on its
    neighbours, and so on what happened to be cached.
    """

    def __init__(
        self,
        corpus: Corpus,
        encoder: SpeakerEncoder | None,
        config: SpeakerEncoderConfig,
        device: torch.device | str = "cpu",
    ) -> None:
        self.corpus, self.config = corpus, config
        self.stored_column: str | None = None
        if config.stored:
            self.stored_column = "utt_embedding" if config.embedding == "utterance" else "spk_embedding"
            self.dim = self._stored_dim(self.stored_column)
            return
        if encoder is None:
            raise ValueError("an encoder is needed unless speaker_encoder.stored is true")
        self.dim = encoder.dim
        self._encoder = encoder.to(device)
        self._on_cpu = encoder.device.type == "cpu"
        arithmetic = torch.backends.cpu.get_cpu_capability() if self._on_cpu else encoder.device.type
        runtime = runtime_of(encoder.network.path) if isinstance(encoder.network, OnnxNetwork) else None
        name = digest(VERSION, encoder.identity, torch.__version__, arithmetic, runtime)
        self._folder = cache_folder(f"embeddings/{name}", corpus.data.cache_dir, f"CAM++ {encoder.identity}")
        self._store = RecordStore(self._folder, corpus.column("key"), self.dim, np.float32)
        self._refreshed = time.monotonic()
        threads = torch.get_num_threads()
        self._threads = Workers(
            partial(_embed_alone, encoder), threads if threads > 1 else 0, processes=False
        )
        self._reader = Workers(partial(_read_16k, corpus.data.max_seconds), 0)

    def vectors(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        """The (dim,) embedding of each of the sorted `rows` that can be read, encoded now if need be."""
        if self.stored_column:
            found = {}
            for row, clip in self.corpus.read(rows, [self.stored_column]):
                with suppress(BadClip):
                    found[row] = stored_embedding(clip, self.stored_column, self.dim)
            return found
        if self.config.embedding == "utterance":
            return dict(self._shared_pass(rows))
        means, known = self.look_up(rows)
        found = dict(self._shared_pass(rows[self._speakers[rows] < 0]))
        return found | dict(zip(rows[known].tolist(), means[known], strict=True))

    def statistics(self) -> tuple[Tensor, Tensor]:
        """The (dim,) mean and standard deviation of a seeded sample of the embeddings, on the CPU."""
        found = self.vectors(self.corpus.sample(SAMPLE))
        if not found:
            raise DataError(f"no clip of {', '.join(self.corpus.sources)} gives a speaker embedding")
        sample = np.stack([found[row] for row in sorted(found)]).astype(np.float64)
        # With one speaker's mean the deviation is zero; the floor keeps a division by it harmless.
        return torch.tensor(sample.mean(0)).float(), torch.tensor(sample.std(0).clip(min=1e-4)).float()

    def speaker_means(self) -> dict[str, np.ndarray]:
        """The (dim,) mean of each speaker's embeddings over a seeded sample, or under "" that of everybody.

        It is not scaled to unit length, which would move it away from all that a model has seen of them.
        """
        corpus = self.corpus
        # Stored embeddings are cheap to read anywhere. Of large shards' audio, a sample reads only a part.
        rows = np.arange(len(corpus)) if self.stored_column else corpus.sample(len(corpus))
        rows = np.random.default_rng(0).permutation(rows)
        groups: dict[str, list[int]] = {}
        for row, name in zip(rows.tolist(), corpus.table["speaker"].take(rows).to_pylist(), strict=True):
            groups.setdefault(name, []).append(row)
        names = sorted(groups.keys() - {""} or groups, key=lambda name: (-len(groups[name]), name))[:_VOICES]
        count = np.clip(_VOICE_CLIPS // len(names), *_CLIPS_PER_VOICE)
        found = self.vectors(np.sort([row for name in names for row in groups[name][:count]]))
        own = {name: [found[row] for row in groups[name][:count] if row in found] for name in sorted(names)}
        return {name: np.array(each, float).mean(0).astype(np.float32) for name, each in own.items() if each}

    def prepare(self) -> None:
        """Do the full pass that speaker means need now, so that it does not stall a step."""
        if not self.stored_column and self.config.embedding == "speaker_mean":
            _ = self._means

    def refresh(self) -> None:
        """Take note of what other ranks and runs have computed."""
        if not self.stored_column:
            self._store.refresh()
            self._refreshed = time.monotonic()

    def look_up(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (n, dim) embeddings that need no encoding, and (n,) which rows have one."""
        vectors, found = self._store.get(rows)
        if not found.all() and time.monotonic() - self._refreshed > _REFRESH_SECONDS:
            self.refresh()
            vectors, found = self._store.get(rows)
        if self.config.embedding == "speaker_mean":  # an utterance without a speaker keeps its own
            speakers = self._speakers[rows]
            named = speakers >= 0
            vectors[named] = self._means[speakers[named]]
            found[named] = vectors[named].any(axis=1)
        return vectors, found

    def encode(self, rows: np.ndarray, wavs: Sequence[np.ndarray]) -> np.ndarray:
        """The (n, dim) embeddings of some rows, from their 16 kHz samples. They are added to the cache."""
        if self._on_cpu:
            vectors = np.stack(list(self._threads.map(wavs, ahead=len(wavs))))
        else:
            padded = torch.nn.utils.rnn.pad_sequence(
                [torch.from_numpy(wav) for wav in wavs], batch_first=True
            )
            vectors = self._encoder.embed(padded, [len(wav) for wav in wavs]).cpu().numpy()
        self._store.put(rows, vectors)
        return vectors

    @cached_property
    def _speakers(self) -> np.ndarray:
        """(N,) each utterance's speaker, counted from 0; -1 for none."""
        column = self.corpus.table["speaker"]
        names = pc.unique(column)
        return pc.index_in(column, names.filter(pc.not_equal(names, ""))).fill_null(-1).to_numpy()

    @cached_property
    def _means(self) -> np.ndarray:
        """(S, dim) each speaker's mean embedding at unit length; zero if none of their clips can be read."""
        sums = np.zeros((self._speakers.max() + 1, self.dim), np.int64)
        for row, vector in self._shared_pass(np.flatnonzero(self._speakers >= 0)):
            # Whole numbers add up to the same in any order, so the corpus's format cannot matter.
            sums[self._speakers[row]] += (vector.astype(np.float64) * 2**32).astype(np.int64)
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(min=1)).astype(np.float32)

    def _shared_pass(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each readable row's own embedding. Processes that do this at the same time share the work.

        A process first takes the parts that nobody has locked, then waits for the others.
        """
        keys, parts = self.corpus.column("key"), self.corpus.parts(rows, _CPU_PART if self._on_cpu else _PART)
        todo = deque((part, False) for part in parts)
        with progress("Embedding speakers", len(rows)) as advance:
            while todo:
                part, waits = todo.popleft()
                vectors, found = self._store.get(part)
                if not found.all():
                    name = self._folder / f"part-{int(keys[part[0]]) % _LOCKS}.lock"
                    with writing(name):
                        try:
                            with FileLock(name, blocking=waits):
                                vectors, found = self._complete(part)
                        except Timeout:
                            todo.append((part, True))
                            continue
                yield from zip(part[found].tolist(), vectors[found], strict=True)
                advance(len(part))

    def _complete(self, part: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Look up the sorted rows of `part`, and encode those that are still absent."""
        self.refresh()
        vectors, found = self._store.get(part)
        readable = (item for item in self._reader.map(self.corpus.read(part[~found]), 0) if item is not None)
        while batch := list(islice(readable, _PART)):
            rows = np.array([row for row, _ in batch])
            positions = np.searchsorted(part, rows)
            vectors[positions], found[positions] = self.encode(rows, [wav for _, wav in batch]), True
        return vectors, found

    def _stored_dim(self, column: str) -> int:
        lacking = np.flatnonzero(~self.corpus.has(column))
        if not len(lacking):
            for _, clip in self.corpus.read(self.corpus.sample(SAMPLE), [column]):
                if vector := getattr(clip, column):
                    return int(np.size(vector))
        path = self.corpus.table["path"][int(lacking[0]) if len(lacking) else 0]
        raise DataError(
            f"speaker_encoder.stored is true, but {path} has no {column}. Set it to false, or pack the "
            "corpus with `lockstep pack_shards --embeddings`."
        )


def stored_embedding(clip: Clip, column: str, dim: int) -> np.ndarray:
    """The (dim,) embedding from a shard's column, at unit length. Raises `BadClip`."""
    vector = np.array(getattr(clip, column) or [], np.float64).ravel()
    norm = np.linalg.norm(vector)
    if len(vector) != dim or not 0 < norm < np.inf:
        raise BadClip("bad_embedding", clip.fault or f"{clip.name}: {column} is not {dim} finite values")
    return (vector / norm).astype(np.float32)


def _embed_alone(encoder: SpeakerEncoder, wav: np.ndarray) -> np.ndarray:
    return encoder.embed(torch.from_numpy(wav))[0].numpy()


def _read_16k(max_seconds: float, item: tuple[int, Clip]) -> tuple[int, np.ndarray] | None:
    try:
        return item[0], resample(*item[1].decode(max_seconds), RATE).numpy()
    except BadClip:  # the loader reports it when its turn comes
        return None
