"""A run whose `model_dir` is in a store: it writes to a local folder, and a thread uploads what changes.

The store gets the files in the order in which the disk does: weights, then states with their marker last,
and deletions after those. So it always holds what a kill could have left on a disk. Only the run's own files
are ever deleted there: those that its manifest lists, and its states and weights.
"""

import json
import logging
import os
import re
import shutil
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from lockstep.storage import STAGED, Entry, StorageError, Store, address_of, files_below, is_staged, split

from .. import files
from ..errors import ExecutorError
from . import lease

log = logging.getLogger("lockstep.executor")

#: Between uploads of the logs. A save is uploaded at once.
INTERVAL_SECONDS = 30.0
#: In the local folder: what this knows of the store, and the files of the upload that is under way.
_RECORD, _OUTBOX = ".store.json", ".outbox"
#: Files by which a user asks the run for something. They go the other way.
_REQUESTS = ("SAVE", "STOP")
_HEARTBEAT = ".heartbeat"
_LOCAL = (_RECORD, ".lock", _HEARTBEAT, _OUTBOX, *_REQUESTS)
#: What a resume does not need, and what a watcher writes.
_NOT_PULLED = (f"{lease.FOLDER}/", "earlier/", "scores/", "tensorboard/score/", _HEARTBEAT, *_REQUESTS)
_NUMBERED = r"epoch_[^/]*\.pt"
_MARKER = re.compile(r"state/\d+_step_\d+/part_0\.json")
#: The executor deletes such files only if they carry the run's id. So they need no line in the manifest, as
#: in a run that was copied into the store.
_SAVES = re.compile(
    r"state/\d+_step_\d+/part_\d+\.(pt|json)|(best|epoch_\d+_(whole|step_\d+))(_ema)?\.(pt|ya?ml)"
)
#: In the store: the names of the files that this run has uploaded.
_MANIFEST = f"{lease.FOLDER}/files.json"

_open: dict[Path, "Mirror"] = {}


def mirror_of(folder: Path | None) -> "Mirror | None":
    """On rank 0, once the folder is claimed."""
    return None if folder is None else _open.get(folder)


def open_mirror(folder: Path) -> str:
    """Take the store's folder, and bring the locked local one up to date. Returns a name for this launch."""
    if folder not in _open:
        with _as_executor_error():
            _open[folder] = Mirror(folder)
    return _open[folder].record["launch"]


def fetch_weights(folder: Path) -> None:
    _open[folder].fetch_weights()


def flush_mirror(folder: Path, patience: float | None) -> None:
    _open[folder].flush(patience)


def close_mirror(folder: Path, patience: float | None) -> None:
    if (mirror := _open.pop(folder, None)) is not None:
        mirror.close(patience)


def launch_in(folder: Path) -> str | None:
    with suppress(OSError):
        os.listdir(folder)  # This makes an NFS client look again.
    return _record_in(folder).get("launch")


def follow(folder: Path, launch: str) -> None:
    """On a node with a disk of its own, in a locked folder: fetch the states that rank 0 has."""
    with _as_executor_error(), (store := Store(str(address_of(folder)))).explaining("read"):
        _set_aside_unsent(folder)
        store.pull(folder, _whole_states, (*_LOCAL, *_inner_runs(folder)))
    files.write_atomically({folder / _RECORD: json.dumps({"launch": launch})})


class Mirror:
    def __init__(self, folder: Path) -> None:
        self._folder, self._store = folder, Store(str(address_of(folder)))
        self._lease, self.record = lease.Lease(self._store), _record_in(folder)
        #: Held while a save is written.
        self.lock, self._uploading = threading.Lock(), threading.Lock()
        with self._store.explaining("write to"):
            self._refuse_nested_runs()
            last = self._lease.wait_until_free(self.record.get("folder"))
            # Only if no other machine has had the run meanwhile is this disk ahead of the store.
            if not (is_ahead := "sent" in self.record and last.get("folder") == self.record["folder"]):
                _set_aside_unsent(folder)
                self._note(folder=uuid.uuid4().hex, anew=True)
            self._lease.take(self.record["folder"])
        self._fatal: ExecutorError | None = None
        self._closed, self._due, self._done = threading.Event(), threading.Event(), threading.Condition()
        self._begun = self._ended = 0
        self._trouble: Exception | None = None
        #: The run's files that someone else has deleted in the store, and that cannot be uploaded again.
        self._deleted: set[str] = set()
        self._progress = time.monotonic()
        self._beating = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._beating.start()
        try:
            with self._store.explaining("read"):
                self._settle()
                self._stored = {*self._store.listing()}
                self._own: set[str] = {*(self._store.read_json(_MANIFEST) or ())}
                self._listed = set(self._own)
                # What the disk has lost since the last launch may have been removed only to make room.
                lost = self.record.get("sent", {}).keys() - _versions(folder).keys()
                if is_ahead:
                    self._note(
                        sent={name: each for name, each in self.record["sent"].items() if name not in lost}
                    )
                    self._upload()
                if lost or not is_ahead:
                    self._pull()
        except BaseException:
            self._closed.set()
            raise
        self._note(launch=uuid.uuid4().hex)
        threading.Thread(target=self._serve, name="mirror", daemon=True).start()

    def nudge(self) -> None:
        self._due.set()

    def check(self) -> None:
        if self._fatal is not None:
            raise self._fatal

    def flush(self, patience: float | None) -> None:
        """Return when the store has all that the folder holds, or fail after `patience` seconds of errors."""
        with self._done:
            wanted, self._progress = self._begun + 1, time.monotonic()
            self.nudge()
            period = min(patience or 10, 10)
            while not self._done.wait_for(lambda: self._ended >= wanted or self._fatal is not None, period):
                log.info("Waiting for the upload to %s.", self._store.address)
                if self._trouble and patience and time.monotonic() - self._progress > patience:
                    raise ExecutorError(
                        f"Cannot upload to {self._store.address} ({self._trouble}). The saves are in "
                        f"{self._folder}. Run the same command on this machine to upload them."
                    )
        self.check()

    def close(self, patience: float | None) -> None:
        try:
            self.flush(patience)
        finally:
            self._closed.set()
            self.nudge()
        if self._deleted:
            log.warning(
                "%s lacks files of the run, which were deleted there, and of which this machine has no "
                "copy: %.500s.",
                *(self._store.address, ", ".join(sorted(self._deleted))),
            )
        else:
            log.info("%s holds all of the run.", self._store.address)
        self._beating.join(lease.BEAT_SECONDS)
        with suppress(Exception):  # The next job would only have to wait.
            self._lease.beat(released=True)

    def fetch_weights(self) -> None:
        """The numbered weights files, which a resume needs only to choose those that it deletes."""
        with _as_executor_error(), self._store.explaining("read"), self._uploading:
            listing, known = self._store.listing(), self.record["sent"].keys() | _versions(self._folder)
            wanted = [name for name in listing if re.fullmatch(_NUMBERED, name) and name not in known]
            for path, scratch in self._store.download(
                {self._folder / name: listing[name] for name in wanted}
            ).items():
                if scratch is not None:
                    scratch.replace(path)
            versions = _versions(self._folder)
            self._note(sent=self.record["sent"] | {name: versions.get(name) for name in wanted})

    def _refuse_nested_runs(self) -> None:
        """A new run may neither hold another run nor lie within one."""
        address, listing = self._store.address, self._store.listing()
        scheme, bucket, key = split(address)
        if key and any(name.startswith(f"{lease.FOLDER}/") for name in listing):
            return
        if not key or _inner_runs(self._folder) or any(map(_is_inner_lease, listing)):
            raise ExecutorError(
                f"{address} is a whole bucket, or holds other runs. Use {address}/NAME as model_dir."
            )
        for parent in PurePosixPath(key).parents[:-1]:
            outer = f"{scheme}://{bucket}/{parent}"
            with suppress(PermissionError):  # The credentials may cover this run's prefix alone.
                if Store(f"{outer}/{lease.FOLDER}").listing():
                    raise ExecutorError(f"{address} lies within the run {outer}. Use a model_dir beside it.")

    def _pull(self) -> None:
        def wanted(listing: Mapping[str, Entry]) -> list[str]:
            inner = {
                name.partition(f"/{lease.FOLDER}/")[0] + "/" for name in listing if _is_inner_lease(name)
            }
            others = (name for name in listing if not name.startswith((*_NOT_PULLED, "state/", *inner)))
            return [*_whole_states(listing), *(name for name in others if not re.fullmatch(_NUMBERED, name))]

        listing = self._store.pull(self._folder, wanted, (*_LOCAL, *_inner_runs(self._folder)))
        # The first upload deletes those of them that were not pulled.
        unfinished = (name for name in listing if name.startswith("state/") and _SAVES.fullmatch(name))
        self._note(sent=dict.fromkeys(unfinished) | _versions(self._folder))

    def _beat(self) -> None:
        while not self._closed.wait(lease.BEAT_SECONDS):
            try:
                self._lease.beat()
                self._store.fs.pipe_file(self._store.key(_HEARTBEAT), b".")  # For `lockstep status`.
            except ExecutorError as error:
                self._fatal = error
                return
            except Exception:  # The uploads tell of a store that is down.
                pass

    def _serve(self) -> None:
        while self._fatal is None:
            self._due.wait(2 if self._trouble else INTERVAL_SECONDS)
            self._due.clear()
            if self._closed.is_set():
                return
            with self._done:
                self._begun += 1
            try:
                with self._uploading:
                    if self._trouble:
                        self._settle()
                    self._upload()
                for name in filter(self._store.file, _REQUESTS):
                    self._store.remove(name)
                    (self._folder / name).touch()
            except ExecutorError as error:
                self._fatal = error
            except Exception as error:  # Each store's client has errors of its own.
                if self._trouble is None:
                    log.warning(
                        "Cannot upload to %s for now (%s). It is tried again.", self._store.address, error
                    )
                self._trouble = error
                continue
            if self._trouble is not None and self._fatal is None:
                log.info("The uploads to %s have caught up.", self._store.address)
            with self._done:
                self._trouble, self._ended = None, self._begun
                self._done.notify_all()

    def _upload(self) -> None:
        """It sends a snapshot, so training may replace and delete files however long that takes."""
        folder, outbox, sent = self._folder, self._folder / _OUTBOX, self.record["sent"]
        shutil.rmtree(outbox, ignore_errors=True)
        self._stored = {*self._store.listing()}
        missing = {name for name in {*sent, *self._own} - self._stored if self._is_own(name)}
        sent = sent | dict.fromkeys(missing & sent.keys())  # They are sent again.
        with self.lock:
            present = _versions(folder)
            changed = {
                name for name in present if present[name] != sent.get(name) and _is_settled(folder, name)
            }
            changed |= {each for name in changed for each in _sent_with(name) if each in present}
            for name in changed:
                (outbox / name).parent.mkdir(parents=True, exist_ok=True)
                (os.link if name.endswith(".pt") else shutil.copyfile)(folder / name, outbox / name)
        self._deleted = (self._deleted | (missing & self._own) - sent.keys()) - present.keys()
        self._own -= missing
        self._note(sent=sent | dict.fromkeys(changed))
        for name in sorted(changed, key=_upload_order):
            if not any(each in changed for each in _sent_with(name) if each.endswith(".pt")):
                self._lease.check()
                self._send(outbox, name, names := [each for each in _sent_with(name) if each in changed])
                self._stored |= {name, *names}
                self._own |= {name, *names}
                self._progress = time.monotonic() if name.endswith(".pt") else self._progress
                self._note(sent=self.record["sent"] | {each: present[each] for each in (name, *names)})
        shutil.rmtree(outbox, ignore_errors=True)
        self._note()  # It stops a mirror whose folder is gone, before that deletes the same in the store.
        gone = sent.keys() - present.keys()
        if not any(name.startswith("state/") for name in present):
            gone = {name for name in gone if not name.startswith("state/")}
        doomed = set(filter(self._is_own, gone))
        if (listed := self._own - doomed) != self._listed:  # It never lists a file that the run has deleted.
            self._lease.check()
            self._store.write_json(_MANIFEST, sorted(listed))
            self._listed = listed
        for name in sorted(gone, key=lambda name: (not _MARKER.fullmatch(name), not name.endswith(".pt"))):
            if name in doomed:
                self._lease.check()
                self._store.remove(name)
                self._stored.discard(name)
                self._own.discard(name)
            self._note(sent={each: version for each, version in self.record["sent"].items() if each != name})

    def _is_own(self, name: str) -> bool:
        return name in self._own or bool(_SAVES.fullmatch(name))

    def _send(self, outbox: Path, name: str, markers: list[str]) -> None:
        store = self._store
        if name.startswith("state/") or not markers:
            for marker in self._stored.intersection(markers):
                store.remove(marker)
            order = {each: each for each in (name, *markers)}
        elif name in self._stored:
            order = {each: f"{STAGED}/{each}" for each in (name, *markers)}
        else:  # Whoever sees weights can read what they are.
            order = {each: each for each in (*markers, name)}
        for source, target in order.items():
            store.put(outbox / source, target)
        if order[name] != name:
            self._settle()

    def _settle(self) -> None:
        """Move staged weights into their place, or drop them if their YAML has not followed."""
        store = self._store
        self._lease.check()
        found = Store(f"{store.address}/{STAGED}").listing()
        ours = (name for name in found if is_staged(f"{STAGED}/{name}"))
        staged = sorted(ours, key=lambda name: name.endswith(".pt"))
        whole = {Path(name).stem for name in staged if not name.endswith(".pt")}
        for name in (name for name in reversed(staged) if Path(name).stem in whole):
            store.copy(f"{STAGED}/{name}", name)
        for name in staged:
            store.remove(f"{STAGED}/{name}")

    def _note(self, anew: bool = False, **values: Any) -> None:
        if not anew and not (self._folder / _RECORD).exists():
            raise ExecutorError(f"{self._folder} was deleted. The same command goes on from the store.")
        self.record = values if anew else self.record | values
        scratch = self._folder / f"{_RECORD}.new"
        scratch.write_text(json.dumps(self.record))
        scratch.replace(self._folder / _RECORD)


@contextmanager
def _as_executor_error() -> Iterator[None]:
    """Only that kind reaches the other ranks."""
    try:
        yield
    except StorageError as error:
        raise ExecutorError(str(error)) from None


def _record_in(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / _RECORD).read_bytes())
    except (OSError, ValueError):
        return {}


def _is_inner_lease(name: str) -> bool:
    return f"/{lease.FOLDER}/" in name


def _inner_runs(folder: Path) -> list[str]:
    """Return the prefixes of the local folders of other runs within `folder`, which are left alone."""
    return [f"{path.parent.relative_to(folder)}/" for path in folder.glob(f"*/**/{_RECORD}")]


def _versions(folder: Path) -> dict[str, list[int]]:
    found, skipped = {}, (*_LOCAL, *_inner_runs(folder))
    for name in files_below(folder):
        if not name.startswith(skipped) and not name.endswith((files.PARTIAL, ".download")):
            with suppress(FileNotFoundError):
                found[name] = [(stat := (folder / name).stat()).st_size, stat.st_mtime_ns]
    return found


def _is_settled(folder: Path, name: str) -> bool:
    """False for what a kill has left half written, until the resume has dealt with it."""
    path = folder / name
    if name.startswith("state/"):
        return path.with_suffix(".json").exists()
    return not path.with_name(f".{path.stem}.pt{files.PARTIAL}").exists()


def _sent_with(name: str) -> list[str]:
    """The files that describe weights or a state, and the reverse."""
    stem, suffix = os.path.splitext(name)
    ends = (".json",) if name.startswith("state/") else (".yaml", ".yml") if "/" not in name else ()
    return [stem + end for end in ends] if suffix == ".pt" else [f"{stem}.pt"] * (suffix in ends)


def _upload_order(name: str) -> tuple[Any, ...]:
    """A state counts on the logs and the weights. A watcher takes the status for the last word."""
    return name == "status.json", name.startswith("state/"), name.endswith(".pt"), name


def _whole_states(listing: Mapping[str, Entry]) -> list[str]:
    whole = tuple(name.removesuffix("part_0.json") for name in listing if _MARKER.fullmatch(name))
    return [name for name in listing if name.startswith(whole)]


def _set_aside_unsent(folder: Path) -> None:
    """Before the store's run replaces this disk's: keep the saves that never got there."""
    record = _record_in(folder)
    versions = _versions(folder) if "sent" in record else {}
    unsent = [
        name for name in versions if name.endswith(".pt") and versions[name] != record["sent"].get(name)
    ]
    aside = folder.with_name(f"{folder.name}.unsent-{time.strftime('%Y%m%d-%H%M%S')}")
    for name in versions.keys() & {*unsent, *(each for weights in unsent for each in _sent_with(weights))}:
        (aside / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).replace(aside / name)
    if unsent:
        log.warning(
            "The run in the store is no longer this disk's. Saves that were never uploaded are in %s.", aside
        )
    (folder / _RECORD).unlink(missing_ok=True)
