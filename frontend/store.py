"""A persistent map from 64-bit keys to fixed-size records, shared by any number of processes.

Each writer appends to a pair of files of its own, so nothing is locked and network file systems are
safe. `NAME.keys` lists the keys and `NAME.records` the values, each with a checksum that includes its
key. Whatever a kill or a full disk leaves behind fails the checksum and counts as absent.
"""

import logging
import os
import uuid
import weakref
from pathlib import Path

import numpy as np

logger = logging.getLogger("lockstep.frontend")

FORMAT_VERSION = 1
_KEYS_PER_READ = 1 << 20
_MOST_OPEN = 128


class RecordStore:
    """The records of `keys` (N,), addressed by position in `keys`. A record is `width` 32-bit values."""

    def __init__(self, folder: Path, keys: np.ndarray, width: int, dtype: type) -> None:
        self._folder = folder
        self._distinct, self._slot = np.unique(keys, return_inverse=True)
        self._layout = np.dtype([("check", "<u8"), ("value", dtype, (width,))])
        self._factors = np.arange(1, 2 * width, 2, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
        self._file = np.full(len(self._distinct), -1, dtype=np.int32)
        self._record = np.zeros(len(self._distinct), dtype=np.int64)
        self._names: list[str] = []
        self._keys_read: dict[str, int] = {}
        self._own = f"v{FORMAT_VERSION}-{uuid.uuid4().hex}"
        self._writable = True
        self._open: dict[int, int] = {}  # descriptors, by the number of the file
        weakref.finalize(self, _close, self._open)
        self.refresh()

    def refresh(self) -> None:
        """Take note of what other processes have added."""
        _close(self._open)  # NFS shows what another machine has appended only to those who open anew.
        for path in sorted(self._folder.glob(f"v{FORMAT_VERSION}-*.keys")):
            try:
                while (known := self._keys_read.get(path.stem, 0)) < path.stat().st_size // 8:
                    keys = np.fromfile(path, "<u8", _KEYS_PER_READ, offset=8 * known)
                    if not len(keys):
                        break
                    self._note(path.stem, keys)
            except OSError:  # someone is clearing the cache
                continue

    def get(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (n, width) values of some rows, and (n,) whether each was found."""
        slots = self._slot[rows]
        files = self._file[slots]
        content = b"".join(map(self._read, files.tolist(), self._record[slots].tolist()))
        records = np.frombuffer(content, self._layout)
        found = (files >= 0) & (records["check"] == self._checksum(self._distinct[slots], records["value"]))
        return records["value"].copy(), found

    def put(self, rows: np.ndarray, values: np.ndarray) -> None:
        if not self._writable or not len(rows):
            return
        keys = self._distinct[self._slot[rows]]
        records = np.zeros(len(rows), self._layout)
        records["value"] = values
        records["check"] = self._checksum(keys, records["value"])
        try:
            for suffix, content in ((".records", records), (".keys", keys.astype("<u8"))):
                with open(self._folder / (self._own + suffix), "ab") as file:
                    file.write(content.tobytes())
        except OSError as error:
            self._writable = False
            logger.warning("Cannot write the cache at %s (%s); going on without", self._folder, error)
            return
        self._note(self._own, keys)

    def _note(self, name: str, keys: np.ndarray) -> None:
        if name not in self._keys_read:
            self._names.append(name)
        first = self._keys_read.get(name, 0)
        self._keys_read[name] = first + len(keys)
        if len(self._distinct):
            slots = np.searchsorted(self._distinct, keys).clip(max=len(self._distinct) - 1)
            ours = np.flatnonzero(self._distinct[slots] == keys)
            self._file[slots[ours]] = self._names.index(name)
            self._record[slots[ours]] = first + ours

    def _read(self, file: int, position: int) -> bytes:
        """One record, or zeros where it cannot be read."""
        size = self._layout.itemsize
        if file < 0:
            return bytes(size)
        try:
            if file not in self._open:
                if len(self._open) >= _MOST_OPEN:
                    os.close(self._open.popitem()[1])
                self._open[file] = os.open(self._folder / f"{self._names[file]}.records", os.O_RDONLY)
            return os.pread(self._open[file], size, position * size).ljust(size, b"\0")
        except OSError:
            return bytes(size)

    def _checksum(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        words = np.ascontiguousarray(values).view(np.uint32)
        return (words * self._factors).sum(axis=1, dtype=np.uint64) ^ keys


def _close(descriptors: dict[int, int]) -> None:
    while descriptors:
        os.close(descriptors.popitem()[1])
