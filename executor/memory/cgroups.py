"""This module reads the memory limits that containers and Slurm set, which psutil does not see."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

#: By the controller's name in versions 2 and 1: the file of the limit, and memory.stat's key of what is used.
_FILES = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def spare_bytes(
    listing: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """Yield what is left of each limit on this process. Cached files count as free."""
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _FILES:
            continue
        (limit, used), own = _FILES[controller], Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / controller / group
            # A container hides the outer groups, and a group without a limit has the word "max" in its file.
            with suppress(OSError, ValueError):
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield max(int((folder / limit).read_text()) - int(stat.get(used, 0)), 0)
