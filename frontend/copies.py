"""Local copies of what a command reads from a store. The ranks of a machine share them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from lockstep.storage import Entry, Store, is_current, split

from .cache import Lease, cache_root, digest, locked

#: What a list may name. Other kinds of address, such as reference://, would let a data file run things.
IN_A_LIST = re.compile(r"(s3a?|gc?s|az|abfss?|oss)://")

#: By the folder of a bucket's copies: its address, and what keeps it from being pruned.
_buckets: dict[Path, tuple[str, Lease]] = {}


def copy_of(address: str) -> Path:
    """Where it lies once it has been fetched."""
    scheme, bucket, key = split(address)
    if (root := cache_root() / "copies" / digest(scheme, bucket)) not in _buckets:
        _buckets[root] = f"{scheme}://{bucket}", Lease(root, f"{scheme}://{bucket}")
    return root / "files" / key


def with_addresses(text: str) -> str:
    """A message or a path, with each copy called by its address."""
    for root, (address, _) in _buckets.items():
        text = text.replace(str(root / "files"), address)
    return text


@contextmanager
def reading(address: str) -> Iterator[Store]:
    root = copy_of("{}://{}".format(*split(address))).parent
    with (store := Store(address)).explaining("read"), locked(root / "files", f"downloading {address}"):
        yield store


def fetch_folder(
    address: str, choose: Callable[[Mapping[str, Entry]], Collection[str]] = list, own: tuple[str, ...] = ()
) -> None:
    with reading(address) as store:
        store.pull(copy_of(address), choose, own)


def fetch_files(addresses: Collection[str]) -> None:
    """The copy of a file that the store lacks is deleted."""
    buckets: dict[str, dict[str, Path]] = {}
    for address in addresses:
        scheme, bucket, key = split(address)
        buckets.setdefault(f"{scheme}://{bucket}", {})[key] = copy_of(address)
    for bucket, paths in buckets.items():
        with reading(bucket) as store, ThreadPoolExecutor(16) as pool:
            entries = dict(zip(paths.values(), pool.map(store.file, paths), strict=True))
            stale = {
                path: entry for path, entry in entries.items() if not (entry and is_current(path, entry))
            }
            found = store.download({path: entry for path, entry in stale.items() if entry})
            for path in stale:
                if partial := found.get(path):
                    partial.replace(path)
                elif path.is_file():
                    path.unlink()
