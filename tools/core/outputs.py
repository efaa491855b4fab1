"""The guard on all that commands write: a file is replaced only if it shows that the command wrote it."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from lockstep.executor.files import checksum, sync_folder, writing

from .errors import UsageError

_SCRATCH = re.compile(r"\.export-[a-z0-9_]{8}")

#: In the folder that `lockstep finetune` exports to: the folder with its work, and the record in that.
WORK, WORK_RECORD = "work", "finetune.json"

#: The files that a command has put into a folder, by relative path, each with its CRC-32 if that is known.
Listing = Mapping[str, int | None]


def check_target(
    path: Path | None, flag: str, is_own: Callable[[Path], object], inputs: Iterable[str | Path] = ()
) -> None:
    """Refuse to write over one of the `inputs`, or over anything but an empty file or an earlier output."""
    if path is None or not os.path.exists(path):
        return
    if any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise UsageError(f"{path} is an input of this command, and would be overwritten. Change {flag}.")
    with suppress(OSError):
        if path.is_file() and (path.stat().st_size == 0 or is_own(path)):
            return
    raise UsageError(
        f"{path} exists, is not as this command wrote it, and would be overwritten. "
        f"Move it away, or change {flag}."
    )


def begins(pattern: str) -> Callable[[Path], bool]:
    """Knows a command's file by how it starts."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(200_000).decode(errors="replace")))

    return matches


def has_work(folder: Path) -> bool:
    """Whether `lockstep finetune` has made `folder/work`. It may have been killed before its first record."""
    work = folder / WORK
    return work.is_dir() and ((work / WORK_RECORD).is_file() or not any(work.glob("[!.]*")))


def entries_of(folder: Path) -> list[Path]:
    """All but the work of `lockstep finetune`, which is no part of an export."""
    return [path for path in sorted(folder.iterdir()) if path.name != WORK or not has_work(folder)]


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def listing_of(folder: Path) -> dict[str, int]:
    return {name: checksum(folder / name) for name in files_in(folder)}


def check_folder(out: Path, earlier: Listing | None) -> None:
    """Before the work: `out` is new or empty, or an earlier export, whose files have not changed."""
    _sweep(out)
    if earlier is None and out.exists() and (not out.is_dir() or entries_of(out)):
        raise UsageError(f"{out} exists and is no export. Give a new or an empty folder as --out.")
    for name, crc in (earlier or {}).items():
        if not (out / name).parent.resolve().is_relative_to(out.resolve()):
            raise UsageError(f"{out / name} lies outside the export {out}. Give a new folder as --out.")
        check_target(out / name, "--out", lambda path, crc=crc: crc in (None, checksum(path)))  # type: ignore[misc]


def replace_files(staged: Path, out: Path, manifest: str, earlier: Listing | None) -> None:
    """Exchange the `earlier` files of `out` for those of `staged`. Any other file there stays.

    Whenever this is killed, the `manifest` in `out` lists all of ours, and no two exports are mixed.
    """
    names = sorted(files_in(staged), key=lambda name: name != manifest)
    for name in set(names) - {manifest, *(earlier or ())}:
        check_target(out / name, "--out", lambda _: False)
    for name in earlier or ():
        (out / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (out / parent).rmdir()
    for name in names:
        with open(staged / name, "rb") as file:
            os.fsync(file.fileno())
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (staged / name).replace(out / name)
    sync_folder(out)


@contextmanager
def scratch_for(out: Path) -> Iterator[Path]:
    """An empty folder on the disk of `out`. If this process is killed, the next one there removes it."""
    with writing(out):
        home = out if out.is_dir() else out.absolute().parent
        home.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(prefix=".export-", dir=home, ignore_cleanup_errors=True) as scratch,
            FileLock(Path(scratch) / ".lock"),
        ):
            (staged := Path(scratch) / "new").mkdir()
            yield staged


def _sweep(out: Path) -> None:
    """Remove the scratch folders in and beside `out` whose makers are dead."""
    for scratch in (*out.glob(".export-*"), *out.absolute().parent.glob(".export-*")):
        with suppress(OSError):  # Such as the timeout on a living maker's lock.
            if _SCRATCH.fullmatch(scratch.name) and _is_scratch(scratch):
                with FileLock(scratch / ".lock", timeout=0):
                    shutil.rmtree(scratch)


def _is_scratch(folder: Path) -> bool:
    return not folder.is_symlink() and any((folder / name).exists() for name in ("new", "model.safetensors"))
