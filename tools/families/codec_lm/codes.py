"""The codes of a corpus: computed once, kept on disk, and shared by ranks and runs."""

from collections import deque
from collections.abc import Iterable
from contextlib import closing

import numpy as np
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout
from torch import Tensor
from xxhash import xxh3_64_intdigest

from lockstep.frontend.audio import resample
from lockstep.frontend.cache import cache_folder, digest, writing
from lockstep.frontend.corpus.clips import Clip
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import BadClip
from lockstep.frontend.progress import progress
from lockstep.frontend.store import Store, read_records
from lockstep.frontend.workers import Workers

from .codec import Codec

VERSION = 1  # Raise it with any change that alters a code.
_PART, _LOCKS = 16, 256


class Codes:
    """Each clip is encoded alone and on one thread, so that no launch rounds it otherwise than another.

    A record has all `variants` of a clip: the number of frames of each, and then their codes.
    """

    def __init__(self, corpus: Corpus, codec: Codec, variants: int = 1, stretch: float = 0.0) -> None:
        self._corpus, self._codec, self._variants, self._stretch = corpus, codec, variants, stretch
        self._dtype = np.uint16 if codec.size <= 2**16 else np.uint32
        name = digest(VERSION, codec.cache_key, variants, stretch if variants > 1 else 0)
        self._folder = cache_folder(f"codes/{name}", corpus.data.cache_dir, f"codes of {codec.settings.name}")
        self._keys = corpus.column("key")
        if variants > 1:  # They go by the utterance's id, which a copy of the corpus has too.
            utts = corpus.table["utt"].to_pylist()
            self._keys = self._keys ^ np.array([xxh3_64_intdigest(utt.encode()) for utt in utts], np.uint64)
        self._store = Store(self._folder, self._keys)

    def complete(self, rows: np.ndarray) -> None:
        """Encode what is missing. A process takes the parts that nobody has locked, then waits."""
        self._store.refresh()
        parts = (part for part in self._corpus.parts(rows, _PART) if not self._store.has(part).all())
        todo = deque((part, False) for part in parts)
        with progress("Computing codes", sum(len(part) for part, _ in todo)) as advance:
            while todo:
                part, waits = todo.popleft()
                lock = FileLock(self._folder / f"part-{int(self._keys[part[0]]) % _LOCKS}.lock")
                with writing(self._folder):
                    try:
                        lock.acquire(blocking=waits)
                    except Timeout:
                        todo.append((part, True))
                        advance(len(part))  # Another process is at it.
                        continue
                try:
                    self._store.refresh()
                    self._compute(part[~self._store.has(part)])
                finally:
                    lock.release()
                advance(0 if waits else len(part))
        self._store.refresh()

    def of(self, rows: Iterable[int]) -> dict[int, list[Tensor] | BadClip]:
        """Each row's variants (frames, slots), or its fault. What the cache has lost is computed again."""
        wanted = np.unique(np.fromiter(rows, np.int64))
        stored = zip(wanted.tolist(), read_records(self._store.places(wanted)), strict=True)
        records: dict[int, bytes | BadClip] = {row: bytes(record) for row, record in stored if record}
        if len(records) < len(wanted):
            records |= self._compute(np.setdiff1d(wanted, list(records)))
            self._store.refresh()
        return {
            row: each if isinstance(each, BadClip) else self._unpack(each) for row, each in records.items()
        }

    def _compute(self, rows: np.ndarray) -> dict[int, bytes | BadClip]:
        if not len(rows):
            return {}
        threads = torch.get_num_threads() if self._codec.device.type == "cpu" else 1
        workers = Workers(self._record, min(threads, len(rows)) if threads > 1 else 0, processes=False)
        with self._codec.working(), closing(workers):
            found = dict(workers.map(self._corpus.read(rows), _PART))
        if good := {int(self._keys[row]): each for row, each in found.items() if isinstance(each, bytes)}:
            with writing(self._folder):
                self._folder.mkdir(parents=True, exist_ok=True)
                self._store.append(good)
        return found

    def _record(self, item: tuple[int, Clip]) -> tuple[int, bytes | BadClip]:
        (row, clip), codec = item, self._codec
        try:
            samples, rate = clip.decode(self._corpus.data.max_seconds)
        except BadClip as error:
            return row, error
        if abs((seconds := len(samples) / rate) - clip.seconds) > 0.1 + 0.1 * clip.seconds:
            return row, BadClip(
                "wrong_duration", f"{clip.name} lasts {seconds:.2f} s, not {clip.seconds:.2f} s"
            )
        samples = resample(samples, rate, codec.sample_rate)
        codes = [codec.encode(self._varied(samples, clip.utt, number)) for number in range(self._variants)]
        frames = np.array([len(each) for each in codes], np.uint32)
        return row, frames.tobytes() + torch.cat(codes).numpy().astype(self._dtype).tobytes()

    def _varied(self, samples: Tensor, utt: str, number: int) -> Tensor:
        """Variants begin at even steps within a frame, so that each gets other codes for the same sounds."""
        if not number:
            return samples
        random = np.random.default_rng([xxh3_64_intdigest(utt.encode()), number])
        length = round(200 * (1 + random.uniform(-self._stretch, self._stretch)))
        shift = round(self._codec.sample_rate / self._codec.frame_rate * number / self._variants)
        return F.pad(resample(samples, 200, length), (shift, 0))

    def _unpack(self, record: bytes) -> list[Tensor]:
        frames = np.frombuffer(record, np.uint32, self._variants)
        codes = np.frombuffer(record, self._dtype, offset=frames.nbytes).astype(np.int64)
        return list(torch.from_numpy(codes).view(-1, self._codec.slots).split(frames.tolist()))
