"""Addresses such as s3://bucket/run on a command line: what each flag needs from the store, and uploads."""

import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from lockstep.frontend.copies import IN_A_LIST, copy_of, fetch_files, fetch_folder, reading, with_addresses
from lockstep.storage import (
    Entry,
    StorageError,
    Store,
    address_of,
    files_below,
    is_address,
    is_current,
    working_folder,
)

from .errors import UsageError

log = logging.getLogger("lockstep.tools")

Listing = Mapping[str, Entry]

#: What `score --watch` writes into a run's folder.
SCORES = ("scores/", "tensorboard/score/")
#: Of each kind of export, the file that lists the others.
_MANIFESTS = ("voice.json", "lockstep_export.json", "shipped.json")
_WORK = ("work/",)
_RETRY_SECONDS = 15
_CORPORA = ("", "--train_data", "--cv_data", "--data", "--mix_data", "--prompts", "--requests")
_WEIGHTS = ("--checkpoint", "--init_from", "--pretrained", "--ref_model", "--vocoder", "--src_path")
_OTHERS = ("--onnx_path", "--qwen_pretrain_path", "--prompt", "--stored_embeddings", "--scores")
_SHARDS = (".tar", ".tar.gz", ".tgz", ".parquet")
_RECORDINGS = (".wav", ".flac", ".mp3", ".m4a", ".ogg", ".opus", ".mp4", ".mkv", ".webm")

#: `finetune` runs `export` within its own.
_publishing: list[Path] = []


def local_for(tool: str, flag: str, address: str) -> tuple[Path, Callable[[], Any]] | None:
    """The path that stands for a flag's address, and what fetches it. None if the flag takes none."""
    if (tool, flag) == ("train", "--model_dir"):
        return working_folder(address), lambda: None
    if tool in ("export", "finetune") and flag == "--out":
        return working_folder(address, "exports"), lambda: None
    fetch: Callable[[], Any]
    if tool == "status":
        fetch = partial(
            fetch_files, [f"{address.rstrip('/')}/{name}" for name in ("status.json", ".heartbeat")]
        )
    elif flag in _CORPORA:
        fetch = partial(_fetch_corpus, address)
    elif flag in (*_WEIGHTS, *_OTHERS):
        fetch = partial(fetch_weights, address, _CHOICES.get((tool, flag), _best))
    else:
        return None
    return copy_of(address), fetch


def _all_weights(listing: Listing) -> list[str]:
    events = ("tensorboard/", "state/", "earlier/", ".lease/", *_WORK)
    return [name for name in listing if not name.startswith(events) or name.startswith(SCORES)]


def _best(listing: Listing) -> list[str]:
    """Of a run, the weights that its folder stands for. Of any other folder, all."""
    names = [name for name in _all_weights(listing) if not name.startswith(SCORES)]
    # Only a run of Lockstep's has a status. Without a best.pt it has had no CV, and stands for its latest.
    found = (re.fullmatch(r"epoch_(\d+)_(?:whole|step_(\d+)).*\.pt", name) for name in names)
    places = {each[0]: (int(each[1]), float(each[2] or "inf")) for each in found if each}
    numbered = places if "status.json" in names else {}
    kept = [] if "best.pt" in names else [name for name in numbered if places[name] == max(places.values())]
    return [name for name in names if name not in numbered or name in kept]


def with_states(listing: Listing) -> list[str]:
    return [*_best(listing), *(name for name in listing if name.startswith("state/"))]


_CHOICES = {
    ("score", "--checkpoint"): _all_weights,
    ("average", "--src_path"): _all_weights,
    ("train", "--checkpoint"): with_states,
}


def fetch_weights(address: str, choose: Callable[[Listing], list[str]] = _best) -> Path:
    """A folder, or a file with its YAML. A file of a pretrained folder brings that folder."""
    folder, _, name = address.rstrip("/").rpartition("/")
    with reading(address) as store:
        is_file = store.file() is not None
    if not is_file and not name.endswith(".pt"):
        fetch_folder(address, choose, SCORES)
        return copy_of(address)
    with reading(folder) as store:
        beside = store.listing(depth=1)
    if name.endswith(".pt") and any(each.endswith(".onnx") for each in beside):
        fetch_folder(folder)
    elif name.endswith(".pt") and any(each.startswith(("best.", "epoch_")) for each in beside):
        starts = (name.removesuffix("pt"), *["state/"] * (choose is with_states))
        fetch_folder(folder, lambda listing: [each for each in listing if each.startswith(starts)], SCORES)
    else:
        stem = os.path.splitext(address)[0]
        fetch_files([address, *[f"{stem}.yaml", f"{stem}.yml"] * name.endswith(".pt")])
    return copy_of(address)


def _fetch_corpus(address: str) -> None:
    """A list brings its folder, since it may name anything there."""
    folder, _, name = address.rstrip("/").rpartition("/")
    if not folder.endswith("/"):  # It is no whole bucket.
        name = name.partition(":")[0]  # As in DATA:SPLIT.
        address, pattern = f"{folder}/{name}", re.sub(r"\{\d+\.\.\d+\}", "*", name)
        if "*" in pattern and name.endswith(_SHARDS):
            return fetch_folder(
                folder, lambda listing: [each for each in listing if fnmatchcase(each, pattern)]
            )
        if name.lower().endswith(_RECORDINGS):  # With its script or its subtitles.
            stem = os.path.splitext(name)[0] + "."
            return fetch_folder(folder, lambda listing: [each for each in listing if each.startswith(stem)])
        fetch_files([address])
        if (path := copy_of(address)).is_file():
            with path.open(errors="replace") as file:
                if name.endswith(_SHARDS) or IN_A_LIST.match(file.read(20)):
                    return
        address = folder if path.is_file() or "*" in pattern else address
    fetch_folder(address)


def refresh(run: Path) -> bool:
    """For a watcher, if `run` is a copy. It waits for a store that is down, and says whether it had to."""
    waited = False
    while is_address(address := with_addresses(str(run))):
        try:
            fetch_folder(address, _all_weights, SCORES)
            break
        except StorageError as error:
            log.warning("%s Trying again in %d s.", error, _RETRY_SECONDS)
            time.sleep(_RETRY_SECONDS)
            waited = True
    return waited


def others_scores(run: Path, own: Path) -> dict[str, int]:
    """What a watcher with the folder `own` must not upload: its copies of those may be old."""
    copied = files_below(run) if is_address(with_addresses(str(run))) else []
    names = (name for name in copied if name.startswith(SCORES) and own not in (run / name).parents)
    return {name: (run / name).stat().st_mtime_ns for name in names}


def upload_scores(run: Path, sent: dict[str, int]) -> None:
    """Those that have changed since they were `sent`, if `run` is a copy."""
    if not is_address(address := with_addresses(str(run))):
        return
    try:
        with (store := Store(address)).explaining("write"):
            for name in sorted(files_below(run), reverse=True):
                is_score = name.startswith(SCORES) and "/." not in name
                if is_score and sent.get(name) != (changed := (run / name).stat().st_mtime_ns):
                    store.put(run / name, name)
                    sent[name] = changed
    except StorageError as error:
        log.warning("The scores stay on this machine for now. %s", error)


@contextmanager
def publishing(out: Path) -> Iterator[None]:
    """Around a command that writes the export `out`. If that stands for an address, it is uploaded."""
    is_inner = any(map(out.is_relative_to, _publishing))
    if (address := address_of(out, "exports")) is None or is_inner or int(os.environ.get("RANK", 0)) > 0:
        yield
        return
    store = Store(address)
    out.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(out.with_name(f".{out.name}.lock")):
        with store.explaining("read"):
            if (earlier := store.listing()) and not earlier.keys() & {*_MANIFESTS}:
                raise UsageError(f"{address} holds files and is no export. Give a new folder as --out.")
            earlier = store.pull(out, own=_WORK)
        _publishing.append(out)
        try:
            yield
        finally:
            _publishing.pop()
        names = [name for name in files_below(out) if not name.startswith(_WORK)]
        kept = {name for name in names if name in earlier and is_current(out / name, earlier[name])}
        with store.explaining("write"):  # As on a disk: whenever this is killed, no two exports are mixed.
            for name in earlier.keys() - kept - {*_MANIFESTS}.intersection(names):
                store.remove(name)
            for name in sorted({*names} - kept, key=lambda name: name not in _MANIFESTS):
                store.put(out / name, name)
    log.info("Uploaded it to %s.", address)
