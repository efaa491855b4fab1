"""Where caches live, and how processes share them."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from .errors import DataError

logger = logging.getLogger("lockstep.frontend")


def cache_folder(name: str, root: str | None = None) -> Path:
    """The folder `name`, created under `root`, else $LOCKSTEP_CACHE, else the user's cache folder."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "lockstep"
    folder = Path(root or os.environ.get("LOCKSTEP_CACHE") or user_cache).expanduser().absolute() / name
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def digest(*values: Any) -> str:
    """A short name for some JSON values."""
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).hexdigest()


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full or read-only cache into an error that names the way out."""
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot write the cache at {path}: {error.strerror or error}. "
            "Set LOCKSTEP_CACHE or data.cache_dir to a writable folder with free space."
        ) from error


@contextmanager
def locked(path: Path, work: str) -> Iterator[None]:
    """Hold the lock that guards `path`. The system releases it when its holder dies."""
    lock = FileLock(f"{path}.lock")
    with writing(path):
        try:
            lock.acquire(timeout=10)
        except Timeout:
            logger.info("Waiting for another process to finish %s", work)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path`, whole or not at all. The caller holds the lock."""
    scratch = path.with_name(path.name + ".partial")
    with writing(path):
        try:
            yield scratch
            with open(scratch, "rb+") as file:
                os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
