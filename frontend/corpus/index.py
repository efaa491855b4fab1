"""The corpus index: an Arrow file of the kept rows, sorted by id, that every process maps into memory.

The cache has a folder for each combination of sources and settings:

    watch.arrow    every path that was looked at, with its stamp, and the name of the index that they gave
    NAME.arrow     an index; never changed or removed, since a running job may have it mapped
    NAME.tsv       its skipped rows
    checked        a random word, new whenever a process has checked the stamps
"""

import csv
import gc
import hashlib
import json
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..cache import cache_folder, digest, locked, replacing, writing
from ..mel import MelConfig
from ..text.vocabulary import Vocabulary
from .config import DataConfig
from .formats import read_source
from .formats.rows import LABELS
from .screening import Screening, Skipped, texts_of
from .stamps import Watch, unchanged

FORMAT_VERSION = 1
_CONTENT = ("utt", "text", *LABELS, "token_count")
_COLUMNS = (
    *_CONTENT,
    *("path", "start", "end", "group", "row", "group_bytes", "stored", "stamp", "key"),
    *("seconds", "frames", "text_length", "speech_token"),
)
_SETTINGS = {"min_seconds", "max_seconds", "trust_durations_above", "columns", "encoding"}


@dataclass(frozen=True)
class Index:
    path: Path
    table: pa.Table
    metadata: dict[str, Any]  # identity, skipped, examples, symbols, trusted

    @property
    def report(self) -> Path:
        return self.path.with_suffix(".tsv")

    @classmethod
    def open(cls, path: Path) -> "Index | None":
        """None for a file that is absent or damaged."""
        mapped = _map(path)
        return cls(path, *mapped) if mapped and path.with_suffix(".tsv").is_file() else None

    def earlier_versions(self) -> list["Index"]:
        """The other indexes of the same sources and settings."""
        paths = sorted(path.with_suffix(".arrow") for path in self.path.parent.glob("*.tsv"))
        return [index for path in paths if path != self.path and (index := Index.open(path))]


def load_index(sources: list[str], data: DataConfig, mel: MelConfig, vocabulary: Vocabulary) -> Index:
    """Map the cached index, after building it if there is none or a file has changed."""
    framing = (mel.sample_rate, mel.n_fft, mel.hop_length, mel.center)
    name = digest(FORMAT_VERSION, sources, data.model_dump(include=_SETTINGS), framing, vocabulary.to_dict())
    folder = cache_folder(f"corpora/{name}", data.cache_dir)
    checked = folder / "checked"
    word_before = checked.read_bytes() if checked.is_file() else b""
    with locked(folder / "index", f"indexing {', '.join(sources)}"):
        # Ranks start together. If one checked the files while this one waited, that check counts for both.
        just_checked = checked.is_file() and checked.read_bytes() != word_before
        index = None
        if mapped := _map(folder / "watch.arrow"):
            watched, metadata = mapped
            if metadata["working_directory"] in (None, os.getcwd()) and (just_checked or unchanged(watched)):
                index = Index.open(folder / metadata["index"])
        if index is None:
            with _no_garbage_collection():
                index = Index.open(_build(folder, sources, data, mel, vocabulary))
            pa.default_memory_pool().release_unused()
        if not just_checked:
            with writing(checked):
                checked.write_text(uuid.uuid4().hex)
    assert index is not None
    return index


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Millions of short-lived rows would set off many full collections, none of which finds anything."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _build(
    folder: Path, sources: list[str], data: DataConfig, mel: MelConfig, vocabulary: Vocabulary
) -> Path:
    watch = Watch()
    screening = Screening(pa.concat_tables(read_source(source, data, watch) for source in sources))
    screening.run(data, mel, vocabulary)

    order = pc.sort_indices(screening.table["utt"]).to_numpy()
    order = order[screening.kept[order]]
    unsorted = {name: screening.table[name] for name in _COLUMNS}
    skipped, trusted = screening.skipped, screening.trusted
    del screening  # so that each column is freed as soon as its sorted copy exists
    table = pa.table({name: unsorted.pop(name).take(order).combine_chunks() for name in _COLUMNS})

    seconds = table["seconds"].to_numpy()
    symbols: set[str] = set()
    for texts, languages in texts_of(table):
        symbols |= vocabulary.symbols_in(texts, languages)
    examples = {row.reason: f"{_place(row)}: {row.detail}" for row in reversed(skipped)}
    metadata = {
        "identity": {
            "utterances": len(table),
            "hours": round(float(seconds.sum()) / 3600, 4),
            "digest": _hash([*(table[name] for name in _CONTENT), pa.array(np.rint(seconds * 1000))]),
        },
        "skipped": dict(Counter(row.reason for row in skipped).most_common()),
        "examples": examples,
        "symbols": sorted(symbols),
        "trusted": trusted,
    }
    path = (
        folder
        / f"{digest(metadata, _hash([table['key'], table['path']]), skipped, _token_hash(table))}.arrow"
    )
    if Index.open(path) is None:
        _write(path, table, metadata)
        with (
            replacing(path.with_suffix(".tsv")) as scratch,
            scratch.open("w", encoding="utf-8", newline="") as file,
        ):
            csv.writer(file, delimiter="\t", lineterminator="\n").writerows([Skipped._fields, *skipped])
    working_directory = os.getcwd() if watch.used_working_directory else None
    _write(
        folder / "watch.arrow", watch.table(), {"index": path.name, "working_directory": working_directory}
    )
    return path


def _place(row: Skipped) -> str:
    return f"{row.file}:{row.line}" if row.line else row.file


def _token_hash(table: pa.Table) -> str:
    return _hash([pc.list_flatten(table["speech_token"])])


def _hash(columns: list[Any]) -> str:
    """A hash of the values of columns of numbers or strings, whatever their layout in memory."""
    hasher = hashlib.blake2b(digest_size=12)
    for column in columns:
        if column.type != pa.large_string():
            hasher.update(column.to_numpy().tobytes())
            continue
        hasher.update(pc.binary_length(column).to_numpy().tobytes())
        for chunk in column.chunks:
            if len(chunk):
                _, offsets, content = chunk.buffers()
                first, last = np.frombuffer(offsets, np.int64)[[chunk.offset, chunk.offset + len(chunk)]]
                hasher.update(memoryview(content)[first:last] if last > first else b"")
    return hasher.hexdigest()


def _write(path: Path, table: pa.Table, metadata: dict[str, Any]) -> None:
    table = table.replace_schema_metadata(
        {"lockstep": json.dumps({"format_version": FORMAT_VERSION, **metadata})}
    )
    with (
        replacing(path) as scratch,
        pa.OSFile(str(scratch), "wb") as file,
        pa.ipc.new_file(file, table.schema) as writer,
    ):
        writer.write_table(table)


def _map(path: Path) -> tuple[pa.Table, dict[str, Any]] | None:
    try:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        table.validate()
        return table, json.loads(table.schema.metadata[b"lockstep"])
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None
