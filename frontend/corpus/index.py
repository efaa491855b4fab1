"""This module builds a corpus's index, and finds it in the cache while its files are unchanged.

An index is an Arrow file of the kept rows, sorted by id, that every process maps into memory. The cache has
a folder for each combination of sources and settings:

    NAME.arrow        an index; never changed or removed, since a running job may have it mapped
    NAME.tsv          its skipped rows
    NAME.disjoint     in their place, where a CV corpus has nothing to take out of an index
    watch-USE.arrow   every path that was looked at, with its signature, and the name of their index
    watch-USE.checked a random word, new whenever a process has checked the signatures
"""

import csv
import hashlib
import json
import logging
import os
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lockstep import decoding
from lockstep.garbage import no_garbage_collection

from ..cache import cache_folder, digest, locked, replacing, writing
from ..mel import MelConfig
from ..text.vocabulary import Vocabulary
from .config import DataConfig
from .filters import RowFilter, Skipped, normalized_texts, read_excluded
from .formats.detection import read_source
from .formats.rows import EMBEDDING_BITS, LABELS, OPTIONAL, TOKEN_COUNTS, concatenate
from .formats.source import CorpusSource
from .signatures import Watch, unchanged
from .unnamed_languages import count_unnamed_languages

logger = logging.getLogger("lockstep.frontend")

#: Raise it when some corpus is read differently, so that cached indexes are built again. For packed shards,
#: see also `formats/shard_index.py`.
REVISION = 10
#: Training rows that the CV data holds too are skipped for this reason, and an identity has it as a key.
IN_CV = "in_cv"
_CONTENT = ("utt", "text", *LABELS, "token_count")
_COLUMNS = (
    *_CONTENT,
    *("path", "start", "end", "group", "row", "group_bytes", "stored", "signature", "key"),
    *("seconds", "frames", "text_length", "speech_token", "samples", "sample_rate", "fingerprint"),
    "flaws",
    "origin",  # which of the sources that were given the row comes from
    *OPTIONAL,
)
#: These keys of `data` bear on an index.
_LIMITS = {"min_seconds", "max_seconds", "trust_durations_above", "exclude"}
_SETTINGS = _LIMITS | {"format", "columns", "encoding"}
_WARNINGS_OF_A_KIND = 10


@dataclass(frozen=True)
class Index:
    path: Path
    table: pa.Table
    metadata: dict[str, Any]  # identity, extended, skipped, examples, symbols, trusted, unsplit and more

    @property
    def report(self) -> Path:
        return self.path.with_suffix(".tsv")

    @classmethod
    def open(cls, path: Path) -> "Index | None":
        """Map an index, or return None for a file that is absent, damaged or of another revision."""
        mapped = map_table(path)
        is_whole = mapped and mapped[1].get("revision") == REVISION and path.with_suffix(".tsv").is_file()
        return cls(path, *mapped) if mapped and is_whole else None

    @property
    def extended_identity(self) -> dict[str, Any]:
        return {**self.metadata["identity"], **self.metadata["extended"]}

    def has_identity(self, identity: Mapping[str, Any]) -> bool:
        """Return whether this is its plain or its extended identity, whatever was left out for CV."""
        identity = {key: value for key, value in identity.items() if key != IN_CV}
        return identity in (self.metadata["identity"], self.extended_identity)

    def earlier_versions(self, identity: Mapping[str, Any], anywhere: bool = False) -> Iterator["Index"]:
        """Yield the indexes with an identity: of these sources and settings, or `anywhere` in the cache."""
        folder = self.path.parent
        for report in sorted(folder.parent.glob("*/*.tsv") if anywhere else folder.glob("*.tsv")):
            if (index := Index.open(report.with_suffix(".arrow"))) and index.has_identity(identity):
                yield index


def write_report(path: Path, skipped: list[Skipped], after: Path | None = None) -> None:
    """Write the skipped rows. A spreadsheet would run a cell such as =1+1, so it gets an apostrophe."""
    rows = (
        [f"'{cell}" if str(cell).startswith(tuple("=+-@\t\r")) else cell for cell in row] for row in skipped
    )
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        file.write(after.read_bytes().decode() if after else "\t".join(Skipped._fields) + "\n")
        csv.writer(file, delimiter="\t", lineterminator="\n").writerows(rows)


def write_table(path: Path, table: pa.Table, metadata: dict[str, Any]) -> None:
    table = table.replace_schema_metadata({"lockstep": json.dumps({"revision": REVISION, **metadata})})
    with (
        replacing(path) as scratch,
        pa.OSFile(str(scratch), "wb") as file,
        pa.ipc.new_file(file, table.schema) as writer,
    ):
        writer.write_table(table)


def map_table(path: Path) -> tuple[pa.Table, dict[str, Any]] | None:
    try:
        table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()
        table.validate()
        return table, json.loads(table.schema.metadata[b"lockstep"])
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None


@dataclass(frozen=True)
class IndexSpec:
    """A spec holds all that an index is made from."""

    sources: list[str]
    data: DataConfig
    mel: MelConfig
    vocabulary: Vocabulary
    train: bool

    @cached_property
    def folder(self) -> Path:
        framing = (self.mel.sample_rate, self.mel.n_fft, self.mel.hop_length, self.mel.center)
        settings = self.data.model_dump(include=_SETTINGS)
        name = digest(REVISION, self.sources, settings, framing, self.vocabulary.to_dict())
        return cache_folder(f"corpora/{name}", self.data.cache_dir, ", ".join(self.sources))

    @property
    def watch_file(self) -> Path:
        return self.folder / ("watch-train.arrow" if self.train else "watch-cv.arrow")


def load_index(spec: IndexSpec) -> Index:
    """Map the cached index, after building it if there is none or a file has changed."""
    checked = spec.watch_file.with_suffix(".checked")
    word_before = checked.read_bytes() if checked.is_file() else b""
    with locked(spec.folder / "index", f"indexing {', '.join(spec.sources)}"):
        # Ranks start together. If one checked the files while this one waited, that check counts for both.
        just_checked = checked.is_file() and checked.read_bytes() != word_before
        index = _watched_index(spec.watch_file, just_checked)
        if index is None:
            with no_garbage_collection():
                index = Index.open(_build(spec))
            pa.default_memory_pool().release_unused()
        if not just_checked:
            with writing(checked):
                checked.write_text(uuid.uuid4().hex)
    assert index is not None
    return index


def _watched_index(watch_file: Path, just_checked: bool) -> Index | None:
    if not (mapped := map_table(watch_file)):
        return None
    watched, metadata = mapped
    if metadata["working_directory"] not in (None, os.getcwd()) or not (just_checked or unchanged(watched)):
        return None
    index = Index.open(watch_file.parent / metadata["index"])
    for warning in metadata["warnings"] if index and not just_checked else ():
        logger.warning("%s", warning)
    return index


@contextmanager
def _kept_warnings() -> Iterator[list[str]]:
    """Collect the warnings about how the sources were read, so that each use of the index repeats them.

    Each is given once, however often a file is opened, and only for the first few files that it concerns.
    """
    warnings: list[str] = []
    kinds: Counter[str] = Counter()

    def keep(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        if is_new := record.getMessage() not in warnings and kinds[record.msg] < _WARNINGS_OF_A_KIND:
            warnings.append(record.getMessage())
            kinds[record.msg] += 1
        return is_new

    for each in (logger, decoding.logger):
        each.addFilter(keep)
    try:
        yield warnings
    finally:
        for each in (logger, decoding.logger):
            each.removeFilter(keep)


def _build(spec: IndexSpec) -> Path:
    data, vocabulary, watch = spec.data, spec.vocabulary, Watch()
    with _kept_warnings() as warnings:
        excluded = read_excluded(data, watch)
        tables, unsplit = [], {}
        for origin, given in enumerate(spec.sources):
            chosen = watch.splits_chosen
            source = CorpusSource(given, data, watch, spec.train)
            table = concatenate(map(read_source, source.expanded()))
            tables.append(table.append_column("origin", pa.repeat(pa.scalar(origin, pa.int32()), len(table))))
            if watch.splits_chosen == chosen:
                unsplit[given] = origin
        filters = RowFilter(concatenate(tables))
        del tables, table
    watched = map_table(spec.watch_file)
    earlier = watched and Index.open(spec.folder / watched[1]["index"])
    filters.run(data, spec.mel, vocabulary, excluded, earlier.table if earlier else None)

    order = pc.sort_indices(filters.table["utt"]).to_numpy()
    order = order[filters.kept[order]]
    columns = (*_COLUMNS, *["normalized"] * vocabulary.normalizer.rewrites)
    unsorted = {name: filters.table[name] for name in columns}
    skipped, trusted = filters.skipped, filters.trusted
    del filters  # so that each column is freed as soon as its sorted copy exists
    table = pa.table({name: unsorted.pop(name).take(order).combine_chunks() for name in columns})

    seconds = table["seconds"].to_numpy()
    examples = {row.reason: f"{_place(row)}: {row.detail}" for row in reversed(skipped)}
    metadata = {
        "identity": {
            "utterances": len(table),
            "hours": round(float(seconds.sum()) / 3600, 4),
            "digest": hash_columns([*(table[name] for name in _CONTENT), pa.array(np.rint(seconds * 1000))]),
        },
        "extended": {
            name: hash_columns([table[column].fill_null(empty)])
            for name, column, empty in (
                ("instruct", "instruct", ""),
                ("reject_speech_token", "reject_count", 0),
            )
            if table[column].null_count < len(table) and pc.any(pc.not_equal(table[column], empty)).as_py()
        },
        "skipped": dict(Counter(row.reason for row in skipped).most_common()),
        "examples": examples,
        "symbols": symbols_in(table, vocabulary),
        "trusted": trusted,
        "unnamed_languages": count_unnamed_languages(table, vocabulary.normalizer),
        "unsplit": unsplit,  # the sources that give the same rows for either use, with their `origin`
    }
    lists = [table[name] for name in (*TOKEN_COUNTS, *EMBEDDING_BITS) if table[name].type != pa.null()]
    places = ["key", "path", "stored", *["origin"] * (len(spec.sources) > 1)]
    content = hash_columns([*(table[name] for name in places), *map(pc.list_flatten, lists)])
    path = spec.folder / f"{digest(REVISION, metadata, content, skipped)}.arrow"
    if Index.open(path) is None:
        write_table(path, table, metadata)
        write_report(path.with_suffix(".tsv"), skipped)
    working_directory = os.getcwd() if watch.used_working_directory else None
    watched_for = {"index": path.name, "working_directory": working_directory, "warnings": warnings}
    write_table(spec.watch_file, watch.table(), watched_for)
    return path


def symbols_in(table: pa.Table, vocabulary: Vocabulary) -> list[str]:
    return sorted(set[str]().union(*map(vocabulary.symbols_in, normalized_texts(table))))


def _place(row: Skipped) -> str:
    return f"{row.file}:{row.line}" if row.line else row.file


def hash_columns(columns: list[Any]) -> str:
    """Hash the values in columns of numbers or strings, whatever their layout in memory."""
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
