"""Each utterance's features, computed once and kept on disk for all ranks, workers and runs.

A record goes by what it is made of, so a change to a corpus costs only the rows that it concerns. Each
version of a corpus adds to a folder of its own, and reads from all that have the same settings. So a folder
whose audio has changed falls out of use, and makes room. A record is a line of JSON with each array's name,
type and shape, and then their bytes.
"""

import json
import logging
import math
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import soundfile
import torch
import torchaudio
from xxhash import xxh3_64_intdigest

from ..cache import Lease, cache_root, digest
from ..cache_entries import list_entries, shrink
from ..corpus.corpus import Corpus
from ..corpus.stamps import stamp
from ..store import PLACE_BYTES, Place, Store, read_records

logger = logging.getLogger("lockstep.frontend")

FORMAT_VERSION = 3
VERSION = 1  # raise it with any change to decoding, resampling or the mel that alters a bit
#: The cache leaves this share of its disk free, within these bounds in bytes. Checkpoints may go there too.
_FREE_SHARE, _FREE_BOUNDS = 0.1, (2e9, 100e9)
#: A writer looks at the size of the cache again after this share of the room, or so many bytes.
_ALLOWANCE_SHARE, _MOST_ALLOWED = 1 / 64, 64e6
_FULL = "full"  # A file whose time says when a writer last found no room.
_LINE = re.compile(rb".*\n")

#: Where a row's record lies, and the stamp of its audio file in the index.
Stamped = tuple[Place, int]
Features = dict[str, np.ndarray]


class FeatureCache:
    """Named arrays for each row of a corpus. `settings` are JSON values that cover all they depend on.

    The process that plans batches calls `refresh` and `places`. Any process or thread that is given those
    places may `read` and `write`. No method raises for the state of the disk. All corpora together take up to
    `limit_gb`: those used longest ago make room, and after that nothing is added.
    """

    def __init__(self, corpus: Corpus, settings: Any, limit_gb: float) -> None:
        libraries = torch.__version__, torchaudio.__version__, soundfile.__libsndfile_version__
        arithmetic = *libraries, torch.backends.cpu.get_cpu_capability()
        self._family = digest(FORMAT_VERSION, VERSION, arithmetic, settings)[:12]
        self._root = cache_root(corpus.data.cache_dir)
        self.folder = self._root / "features" / (self._family + digest(corpus.report.stem)[:12])
        self._about, self._limit = ", ".join(corpus.sources), limit_gb * 1e9
        self._store, self._stamps = Store(self.folder, _keys(corpus)), corpus.column("stamp")
        self._leases: list[Lease] = []
        #: By process: the bytes that it may write before it looks for room again; None once it has stopped.
        self._allowed: dict[int, float | None] = {}
        self._opened, self._warned = time.time(), False

    def refresh(self) -> None:
        """Take note of what has been written since the last call, by any process."""
        try:
            self._store.refresh(self.folder.parent.glob(self._family + "*"))
            self._leases = [Lease(folder, self._about) for folder in {self.folder, *self._store.folders()}]
        except OSError as error:
            return self._warn(f"Cannot write the feature cache at {self.folder} ({error.strerror})")
        with suppress(OSError):
            if (self.folder / _FULL).stat().st_mtime >= self._opened - 1:
                self._warn(f"The feature cache at {self.folder.parent} has no room: {self._why_full()}")

    def places(self, rows: np.ndarray) -> list[Stamped]:
        """As of the last `refresh`."""
        return list(zip(self._store.places(rows), self._stamps[rows].tolist(), strict=True))

    def has(self, rows: np.ndarray | slice) -> np.ndarray:
        """(n,) whether each row has a record, as of the last `refresh`."""
        return self._store.has(rows)

    def read(self, places: Sequence[Stamped], paths: Sequence[str]) -> list[Features | None]:
        """The arrays of each place. None where they are absent or damaged, or its audio file has changed.

        So a file that breaks during a run is dropped from its batch, whether or not it was cached.
        The arrays are read-only views of the cache's files.
        """
        stamp_of, records = cache(stamp), read_records(place for place, _ in places)
        return [
            _unpack(record) if record and stamp_of(path) == indexed else None
            for record, (_, indexed), path in zip(records, places, paths, strict=True)
        ]

    def write(self, places: Sequence[Stamped], paths: Sequence[str], features: Sequence[Features]) -> None:
        """Add the arrays of some places, as far as there is room. `paths` are their audio files."""
        if (allowed := self._allowed.get(os.getpid(), 0)) is None:
            return
        stamp_of = cache(stamp)
        records = {
            place[0]: _pack(arrays)
            for (place, indexed), path, arrays in zip(places, paths, features, strict=True)
            if stamp_of(path) == indexed
        }
        needed = sum(map(len, records.values())) + len(records) * PLACE_BYTES
        try:
            self._allowed[os.getpid()] = (allowed if needed <= allowed else self._make_room(needed)) - needed
            if records:
                self._store.append(records)
        except OSError as error:
            self._allowed[os.getpid()] = None
            with suppress(OSError):
                (self.folder / _FULL).write_text(error.strerror or str(error))

    def _make_room(self, needed: int) -> float:
        """A writer's share of what is left, in bytes. Raises `OSError` if not even `needed` is."""
        entries = list_entries(self._root, ["features"])
        used, disk = sum(entry.bytes for entry in entries), shutil.disk_usage(self.folder)
        spared = float(np.clip(_FREE_SHARE * disk.total, *_FREE_BOUNDS))
        most = min(self._limit, used + disk.free - spared)
        used -= sum(entry.bytes for entry in shrink(entries, most - needed))
        if used + needed <= most:
            return max(needed, min((most - used) * _ALLOWANCE_SHARE, _MOST_ALLOWED))
        if most < self._limit:
            raise OSError(f"it leaves the last {spared / 1e9:.0f} GB of its disk free")
        raise OSError(f"its limit is {self._limit / 1e9:g} GB")

    def _why_full(self) -> str:
        reason = (self.folder / _FULL).read_text(errors="replace")
        return reason or "its disk is full"

    def _warn(self, what: str) -> None:
        if not self._warned and os.environ.get("LOCAL_RANK", "0") == "0":
            logger.warning(
                "%s. What it lacks is computed again in every epoch. Raise loader.feature_cache_gb, run "
                "`lockstep cache --prune`, or set data.cache_dir to another disk.",
                what,
            )
        self._warned = True


def _keys(corpus: Corpus) -> np.ndarray:
    """(N,) a hash of each row's audio, of what could refuse it, and of the tokens and vectors in its list."""
    seconds, limit = corpus.column("seconds").astype(np.float64), corpus.data.max_seconds
    keys = corpus.column("key") + seconds.view(np.uint64)
    if corpus.trusted:  # Only a clip that is longer than it was said to be can exceed the limit.
        keys += (1.1 * seconds + 0.1 > limit) * np.uint64(limit * 1000)
    for name, column in zip(corpus.table.column_names, corpus.table.columns, strict=True):
        if pa.types.is_large_list(column.type) and column.null_count < len(column):
            seed = xxh3_64_intdigest(name.encode())
            lists = (values for chunk in column.chunks for values in chunk.to_numpy(zero_copy_only=False))
            hashes = (0 if values is None else xxh3_64_intdigest(values, seed) for values in lists)
            keys += np.fromiter(hashes, np.uint64)
    return keys


def _pack(features: Mapping[str, Any]) -> bytes:
    arrays = {name: np.asarray(array) for name, array in features.items()}
    header = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()])
    return b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])


def _unpack(record: memoryview) -> Features:
    header = _LINE.match(record)
    assert header is not None
    start, features = header.end(), {}
    for name, dtype, shape in json.loads(header[0]):
        features[name] = np.frombuffer(record, dtype, math.prod(shape), start).reshape(shape)
        start += features[name].nbytes
    return features
