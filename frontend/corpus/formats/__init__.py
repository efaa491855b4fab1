"""Recognising the format of a corpus and reading its rows."""

import os
import re
from itertools import islice

import pyarrow as pa

from ...errors import DataError
from ..config import DataConfig
from ..stamps import Watch
from .folder import read_folder
from .jsonl import read_jsonl
from .kaldi import read_kaldi
from .lines import read_lines
from .paths import resolve
from .rows import table_of
from .shards import is_parquet, listed_shards, read_shard
from .table import read_table

LIST_NAMES = (
    "data.list",
    "metadata.csv",
    "metadata.tsv",
    "metadata.jsonl",
    "manifest.jsonl",
    "manifest.json",
)
_SHARD = re.compile(r"""\.(tar|parquet)["']?\s*$""")


def read_source(source: str, config: DataConfig, watch: Watch) -> pa.Table:
    """The rows of a corpus in any format, with absolute paths and the stamps of their files."""
    table, folder = _read(source, config, watch)
    if not len(table):
        raise DataError(f"{source} holds no utterances: it lists nothing, or is a folder without audio files")
    return resolve(table, folder, watch)


def _read(source: str, config: DataConfig, watch: Watch) -> tuple[pa.Table, str]:
    if os.path.isdir(source):
        return _read_folder(source, config, watch)
    if not watch.stamp(source):
        raise DataError(f"the corpus {source} does not exist")
    if not os.path.isfile(source):
        raise DataError(f"the corpus {source} is a pipe or a device; save it to a file")
    folder, name = os.path.split(source)
    if name in ("wav.scp", "text", "segments") and watch.stamp(os.path.join(folder, "wav.scp")):
        return read_kaldi(folder, watch, config.encoding), folder
    if is_parquet(source):
        return read_shard(source), folder
    lines = (line.strip() for _, line in read_lines(source, config.encoding))
    head = list(islice((line for line in lines if not line.startswith(("#", "// "))), 5))
    if not head:
        return table_of(source, []), folder
    if any(re.match(r'\{\s*("|$)', line) for line in head) or re.match(r"\[\s*(\{|\]|$)", head[0]):
        return read_jsonl(source, config.encoding), folder
    if _SHARD.search(head[0]) or name.endswith(".list") and not re.search(r"[|\t,;]", head[0]):
        return pa.concat_tables(map(read_shard, listed_shards(source, watch, config.encoding))), folder
    return table_of(source, read_table(source, config)), folder


def _read_folder(folder: str, config: DataConfig, watch: Watch) -> tuple[pa.Table, str]:
    for name in ("wav.scp", *LIST_NAMES):
        if watch.stamp(os.path.join(folder, name)):
            return _read(os.path.join(folder, name), config, watch)
    watch.stamp(folder)
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise DataError(f"cannot list {folder}: {error.strerror}") from error
    paths = [os.path.join(folder, name) for name in names]
    if shards := [path for path in paths if _SHARD.search(path) and watch.stamp(path) and is_parquet(path)]:
        return pa.concat_tables(map(read_shard, shards)), folder
    table = table_of(folder, read_folder(folder, watch, config.encoding))
    if not any(text.as_py() for text in table["text"]):
        inner = [os.path.join(path, name) for path in paths for name in ("wav.scp", *LIST_NAMES)]
        inner += [path for path in paths if path.endswith((".csv", ".tsv", ".jsonl", ".list"))]
        if found := [path.removesuffix("/wav.scp") for path in inner if os.path.isfile(path)]:
            raise DataError(f"{folder} is not a corpus itself. Did you mean {' or '.join(found[:4])}?")
    return table, folder
