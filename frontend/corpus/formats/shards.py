"""CosyVoice's Parquet shards, and the `data.list` that names them."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ...errors import DataError
from ..stamps import Watch
from .lines import read_lines
from .paths import spellings
from .rows import (
    EMBEDDING_BITS,
    LABELS,
    TOKEN_COUNTS,
    Fields,
    as_text,
    complete,
    concatenate,
    strings,
    token_figures,
)
from .source import Source

FORMAT_VERSION = 1
VERSION_KEY = b"lockstep.format_version"
ALL_COLUMNS = "*"
_SHARD = re.compile(r"""\.(tar|parquet)["']?\s*$""")


def is_shards(source: Source) -> bool:
    if source.is_folder:
        return bool(_shards_in(source))
    if is_parquet(source.path):
        return True
    return any(
        _SHARD.search(line) or source.name.endswith(".list") and not re.search(r"[|\t,;]|^[\[{]", line)
        for line in source.head[:1]
    )


def read_shards(source: Source) -> pa.Table:
    if source.is_folder:
        paths = _shards_in(source)
    elif is_parquet(source.path):
        paths = [source.path]
    else:
        paths = list(listed_shards(source.path, source.watch, source.config.encoding))
    return concatenate([complete(source.path, {"line": []}), *map(read_shard, paths)])


def _shards_in(source: Source) -> list[str]:
    return [
        path
        for path in source.entries
        if _SHARD.search(path) and source.watch.stamp(path) and is_parquet(path)
    ]


def is_parquet(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(4) == b"PAR1"
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error


def listed_shards(path: str, watch: Watch, encoding: str | None) -> Iterator[str]:
    folder = os.path.dirname(path)
    for number, line in read_lines(path, encoding):
        if line.lstrip().startswith("#"):
            continue
        names = spellings(line.strip())
        # CosyVoice lists absolute paths, which break when the folder moves, so look beside the list last.
        for base, name in [
            *((base, name) for base in (folder, os.getcwd()) for name in names),
            (folder, os.path.basename(names[-1].replace("\\", "/"))),
        ]:
            watch.used_working_directory |= base != folder and not os.path.isabs(name)
            if watch.stamp(shard := os.path.join(base, name)):
                yield shard
                break
        else:
            raise DataError(f"{path}:{number}: the shard {line.strip():.200} does not exist")


def read_shard(path: str) -> pa.Table:
    """The rows of a shard, without its audio. `line` counts rows from 1."""
    with _opened(path) as file:
        names = file.schema_arrow.names
        version = (file.schema_arrow.metadata or {}).get(VERSION_KEY, b"1")
        if version != str(FORMAT_VERSION).encode():
            raise DataError(f"{path} has shard format {version.decode()}; upgrade lockstep-tts to read it")
        wanted = {field: names[positions[0]] for field, positions in Fields(names).positions.items()}
        for required in ("utt", "text", "audio_data"):
            if required not in wanted and required not in names:
                raise DataError(f"the shard {path} has no column {required}; it has: {', '.join(names)}")
        audio_type = file.schema_arrow.field("audio_data").type
        if audio_type not in (pa.binary(), pa.large_binary(), pa.null()):
            raise DataError(f"audio_data in {path} must hold the bytes of audio files, not {audio_type}")
        fields = [field for field in ("utt", "text", *LABELS, "duration", "instruct") if field in wanted]
        tokens = [name for name in TOKEN_COUNTS if name in names]
        table = file.read([*(wanted[field] for field in fields), *tokens], use_threads=False)
        groups = [file.metadata.row_group(group) for group in range(file.num_row_groups)]
        counts = np.array([group.num_rows for group in groups], dtype=np.int64)
        lines = np.arange(len(table))
        columns = {
            "line": lines + 1,
            "path": [path] * len(table),
            "group": np.repeat(np.arange(len(groups)), counts),
            "row": lines - np.repeat(counts.cumsum() - counts, counts),
            "group_bytes": np.repeat(np.array([group.total_byte_size for group in groups], np.int64), counts),
            "stored": [sum(bit for name, bit in EMBEDDING_BITS.items() if name in names)] * len(table),
        }
        for field in fields:
            column = table[wanted[field]]
            if field == "duration":
                columns["seconds"] = column.cast(pa.float64()).fill_null(np.nan)
            elif field == "instruct":
                columns[field] = [as_text(value) or None for value in column.to_pylist()]
            else:
                columns[field] = strings([as_text(value) for value in column.to_pylist()])
        columns |= token_figures({name: table[name] for name in tokens})
        if pc.any(pc.equal(columns["utt"], "")).as_py():
            raise DataError(f"the shard {path} has rows without an id in the column utt")
        return complete(path, columns)


def read_group(path: str, group: int, columns: Sequence[str]) -> pa.Table:
    """Those of `columns` that one row group has."""
    with _opened(path) as file:
        present = [name for name in file.schema_arrow.names if name in columns or ALL_COLUMNS in columns]
        return file.read_row_group(group, present, use_threads=False)


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pa.OSFile(path) as raw:
            yield pq.ParquetFile(raw, pre_buffer=False, page_checksum_verification=True)
    except (OSError, ValueError, IndexError, pa.ArrowException) as error:
        raise DataError(
            f"{path} cannot be read as a Parquet shard ({str(error).strip():.200}). "
            "Copy it again, or remove it from the list."
        ) from error
