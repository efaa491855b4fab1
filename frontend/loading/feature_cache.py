"""Each utterance's features, computed once and kept on disk for all ranks, workers and runs.

A corpus has a folder for each set of settings. Every process that writes appends to a pair of files of its
own, so nothing is locked. `NAME.records` holds the utterances' arrays, and `NAME.places` says
where each record lies, with a checksum. What a kill or a full disk leaves behind fails that, and is
computed again. A record is a line of JSON with each array's name, type and shape, and then their bytes.
"""

import json
import logging
import math
import mmap
import os
import secrets
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
import torchaudio
from xxhash import xxh3_64_intdigest

from ..cache import Lease, cache_root, digest
from ..cache_entries import list_entries, shrink
from ..corpus.corpus import Corpus
from ..corpus.stamps import stamp

logger = logging.getLogger("lockstep.frontend")

FORMAT_VERSION = 2
VERSION = 1  # raise it with any change to decoding, resampling or the mel that alters a bit
#: The cache leaves this share of its disk free, within these bounds in bytes. Checkpoints may go there too.
_FREE_SHARE, _FREE_BOUNDS = 0.1, (2e9, 100e9)
#: A writer looks at the size of the cache again after this share of the room, or so many bytes.
_ALLOWANCE_SHARE, _MOST_ALLOWED = 1 / 64, 64e6
_FULL = "full"  # A file whose time says when a writer last found no room.

_STORED = np.dtype([(name, "<u8") for name in ("row", "offset", "size", "check")])
#: Where a row's record lies; `size` is 0 if it has none. `stamp` is that of its audio file in the index.
PLACE = np.dtype([(name, "<u8") for name in ("row", "offset", "size", "check", "file", "stamp")])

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
        name = digest(
            FORMAT_VERSION, VERSION, arithmetic, corpus.report.stem, corpus.data.max_seconds, settings
        )
        self._root = cache_root(corpus.data.cache_dir)
        self.folder, self._limit = self._root / "features" / name, limit_gb * 1e9
        self._about = ", ".join(corpus.sources)
        self._lease: Lease | None = None
        self._places = np.zeros(len(corpus), PLACE)
        self._places["row"], self._places["stamp"] = np.arange(len(corpus)), corpus.column("stamp")
        self._places_read: dict[str, int] = {}
        self._writers: dict[tuple[int, int], _Writer] = {}
        self._opened, self._warned = time.time(), False

    def refresh(self) -> None:
        """Take note of what has been written since the last call, by any process."""
        try:
            self._lease = Lease(self.folder, self._about)
            paths = sorted(self.folder.glob("?" * 16 + ".places"))  # Later writers come last, and win.
            if self._places_read.keys() - {path.stem for path in paths}:  # Someone has deleted files.
                self._places["size"], self._places_read = 0, {}
        except OSError as error:
            return self._warn(f"Cannot write the feature cache at {self.folder} ({error.strerror})")
        for path in paths:
            with suppress(OSError, ValueError):
                self._read_places(path)
        with suppress(OSError):
            if (self.folder / _FULL).stat().st_mtime >= self._opened - 1:
                self._warn(f"The feature cache at {self.folder.parent} has no room: {self._why_full()}")

    def places(self, rows: np.ndarray) -> np.ndarray:
        """(n,) of `PLACE`, as of the last `refresh`."""
        return self._places[rows]

    def has(self, rows: np.ndarray | slice) -> np.ndarray:
        """(n,) whether each row has a record, as of the last `refresh`."""
        return self._places["size"][rows] > 0

    def read(self, places: np.ndarray, paths: Sequence[str]) -> list[Features | None]:
        """The arrays of each place. None where they are absent or damaged, or its audio file has changed.

        So a file that breaks during a run is dropped from its batch, whether or not it was cached.
        The arrays are read-only views of the cache's files, which stay mapped as long as a view lives.
        """
        stamps, files = _Stamps(), _MappedFiles(self.folder)
        return [
            _unpack(files[file], row, offset, size, check) if size and stamps[path] == indexed else None
            for (row, offset, size, check, file, indexed), path in zip(places.tolist(), paths, strict=True)
        ]

    def write(self, places: np.ndarray, paths: Sequence[str], features: Sequence[Mapping[str, Any]]) -> None:
        """Add the arrays of some places, as far as there is room. `paths` are their audio files."""
        owner = os.getpid(), threading.get_ident()
        if owner not in self._writers:
            self._writers[owner] = _Writer(self._root, self.folder, self._limit)
        if (writer := self._writers[owner]).stopped:
            return
        stamps = _Stamps()
        records = {
            row: _pack(arrays)
            for (row, indexed), path, arrays in zip(
                places[["row", "stamp"]].tolist(), paths, features, strict=True
            )
            if stamps[path] == indexed
        }
        if records:
            writer.append(records)

    def _read_places(self, path: Path) -> None:
        file, known = int(path.stem, 16), self._places_read.get(path.stem, 0)
        count = path.stat().st_size // _STORED.itemsize - known
        if count > 0:
            stored = np.fromfile(path, _STORED, count, offset=known * _STORED.itemsize)
            self._places_read[path.stem] = known + len(stored)
            stored = stored[(stored["row"] < len(self._places)) & (stored["size"] > 0)]
            for name in ("offset", "size", "check"):
                self._places[name][stored["row"]] = stored[name]
            self._places["file"][stored["row"]] = file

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


def _pack(features: Mapping[str, Any]) -> bytes:
    arrays = {name: np.asarray(array) for name, array in features.items()}
    header = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()])
    return b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])


def _unpack(file: mmap.mmap | None, row: int, offset: int, size: int, check: int) -> Features | None:
    if file is None or offset + size > len(file):
        return None
    skipped = offset % mmap.PAGESIZE
    file.madvise(mmap.MADV_WILLNEED, offset - skipped, skipped + size)  # A disk reads it in one request.
    if xxh3_64_intdigest(memoryview(file)[offset : offset + size], row) != check:
        return None
    start, features = file.find(b"\n", offset) + 1, {}
    for name, dtype, shape in json.loads(file[offset:start]):
        features[name] = np.frombuffer(file, dtype, math.prod(shape), start).reshape(shape)
        start += features[name].nbytes
    return features


class _MappedFiles(dict[int, mmap.mmap | None]):
    """Files are mapped for one batch at a time, so that no process grows with the cache."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __missing__(self, number: int) -> mmap.mmap | None:
        self[number] = None
        # ValueError: the file is empty.
        with suppress(OSError, ValueError), open(self._folder / f"{number:016x}.records", "rb") as file:
            self[number] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return self[number]


class _Stamps(dict[str, int]):
    def __missing__(self, path: str) -> int:
        return self.setdefault(path, stamp(path))


class _Writer:
    """The files of one thread of one process."""

    def __init__(self, root: Path, folder: Path, limit: float) -> None:
        self._root, self._folder, self._limit = root, folder, limit
        self._name = f"{time.time_ns() >> 20:011x}{secrets.randbits(20):05x}"
        self._allowed = 0.0
        self.stopped = False

    def append(self, records: Mapping[int, bytes]) -> None:
        needed = sum(map(len, records.values())) + len(records) * _STORED.itemsize
        try:
            if needed > self._allowed and (obstacle := self._make_room(needed)):
                return self._stop(obstacle)
            self._allowed -= needed
            places = []
            with open(self._folder / f"{self._name}.records", "ab") as file:
                for row, record in records.items():
                    places.append((row, file.tell(), len(record), xxh3_64_intdigest(record, row)))
                    file.write(record)
            with open(self._folder / f"{self._name}.places", "ab") as file:
                file.write(np.array(places, _STORED).tobytes())
        except OSError as error:
            self._stop(error.strerror or str(error))

    def _make_room(self, needed: int) -> str | None:
        """Allow this writer a share of what is left. Returns the obstacle, if not even `needed` is."""
        entries = list_entries(self._root, ["features"])
        used, disk = sum(entry.bytes for entry in entries), shutil.disk_usage(self._folder)
        spared = float(np.clip(_FREE_SHARE * disk.total, *_FREE_BOUNDS))
        most = min(self._limit, used + disk.free - spared)
        used -= sum(entry.bytes for entry in shrink(entries, most - needed))
        if used + needed <= most:
            self._allowed = max(needed, min((most - used) * _ALLOWANCE_SHARE, _MOST_ALLOWED))
            return None
        if most < self._limit:
            return f"it leaves the last {spared / 1e9:.0f} GB of its disk free"
        return f"its limit is {self._limit / 1e9:g} GB"

    def _stop(self, reason: str) -> None:
        self.stopped = True
        with suppress(OSError):
            (self._folder / _FULL).write_text(reason)
