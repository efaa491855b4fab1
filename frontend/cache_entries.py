"""This module lists what the cache holds, and removes from it what no process uses."""

import fcntl
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lockstep.migrations import EARLIER_CACHE_KINDS

from .cache import MARKER

_DIGEST = "[0-9a-f]{24}"
_REMOVED = ".removed-"
#: Kinds with a folder per entry.
_NESTED = ("features", "embeddings", "precomputed", "corpora", "copies", "weights", *EARLIER_CACHE_KINDS)
#: Kinds that are one entry, and the names of their files. The cache may share a folder with a user's files.
_FLAT = {
    "durations": r"[0-9a-f]{16}\.(places|records)",
    "tokens": _DIGEST + r"\.bin(\..*)?",
    "metrics": _DIGEST + r"\.json(\..*)?",
    "shards": _DIGEST + r"\.block|blocks\.bytes",
}
KINDS = (*_NESTED, *_FLAT)


@dataclass(frozen=True)
class Entry:
    """An Entry is a part of the cache that is removed as a whole, and computed again when it is needed."""

    kind: str
    folder: Path
    bytes: int
    last_used: float

    @property
    def about(self) -> str:
        try:
            return (self.folder / MARKER).read_text(errors="replace").partition("\n")[0]
        except OSError:
            return ""

    @property
    def in_use(self) -> bool:
        with self._alone() as alone:
            return not alone

    def remove(self) -> bool:
        """Remove the entry unless a process uses it or it is not ours, and return whether it is gone."""
        with self._alone() as alone, suppress(OSError):
            if not alone:
                return False
            if self.kind in _FLAT:
                for file in _files(self.kind, self.folder):
                    os.unlink(file)
                return True
            # Under another name first, so that nobody starts to use what is half gone.
            doomed = self.folder.rename(self.folder.with_name(_REMOVED + uuid.uuid4().hex[:24]))
            shutil.rmtree(doomed, ignore_errors=True)
            return True
        return False

    @contextmanager
    def _alone(self) -> Iterator[bool]:
        """Yield whether no process has a lease. None can take one meanwhile."""
        descriptor, alone = -1, False
        with suppress(OSError):  # Where locks do not work, anything may be in use.
            descriptor = os.open(self.folder / MARKER, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            alone = True
        try:
            yield alone
        finally:
            if descriptor >= 0:
                os.close(descriptor)


def list_entries(root: Path, kinds: Iterable[str] = KINDS) -> list[Entry]:
    """Return the entries under `root`, those that were used longest ago first."""
    entries = []
    for kind in kinds:
        folders = [root / kind]
        if kind in _NESTED:
            folders = [Path(each) for each in _listing(root / kind) if _is_ours(each)]
        for folder in folders:
            if facts := _facts(_files(kind, folder)):
                times = [each.st_mtime for each in facts + _facts([folder / MARKER]) if each.st_size]
                entries.append(
                    Entry(kind, folder, sum(each.st_size for each in facts), max(times, default=0))
                )
    return sorted(entries, key=lambda entry: entry.last_used)


def shrink(entries: list[Entry], limit: float) -> list[Entry]:
    """Remove entries in their order until the rest has at most `limit` bytes, and return those."""
    total, removed = sum(entry.bytes for entry in entries), []
    for entry in entries:
        if (total > limit or not limit) and entry.remove():
            total -= entry.bytes
            removed.append(entry)
    return removed


def _is_ours(folder: os.DirEntry[str]) -> bool:
    """A user's folder may be named by a hash too, but has no marker."""
    if not re.fullmatch(f"({re.escape(_REMOVED)})?{_DIGEST}", folder.name):
        return False
    return folder.name.startswith(_REMOVED) or os.path.exists(Path(folder, MARKER))


def _listing(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _files(kind: str, folder: Path) -> list[os.DirEntry[str]]:
    names = re.compile(_FLAT.get(kind, ".*"))
    own = [each for each in _listing(folder) if each.name != MARKER and names.fullmatch(each.name)]
    return [file for each in own for file in (_files(kind, Path(each)) if each.is_dir() else [each])]


def _facts(paths: Iterable[os.PathLike[str]]) -> list[os.stat_result]:
    facts = []
    for path in paths:
        with suppress(OSError):  # Another process may be pruning.
            facts.append(os.stat(path))
    return facts
