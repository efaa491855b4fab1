"""The table of corpus formats. To add a format, write its two functions and give them an entry."""

import os
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from ...errors import DataError
from .folder import read_folder
from .jsonl import is_jsonl, read_jsonl
from .kaldi import is_kaldi, read_kaldi
from .paths import resolve
from .shards import is_shards, read_shards
from .source import Source
from .table import read_table


class Format(NamedTuple):
    recognises: Callable[[Source], bool]
    #: The rows in `rows.SCHEMA`. Their paths may be relative to the source's folder.
    read: Callable[[Source], pa.Table]
    #: Whether the source is a file, so that a folder stands for the list in it.
    is_list: bool = False


#: By the name that `data.format` takes. Without that key, the first that recognises a source reads it.
FORMATS = {
    "kaldi": Format(is_kaldi, read_kaldi),
    "shards": Format(is_shards, read_shards, is_list=True),
    "folder": Format(lambda source: source.is_folder, read_folder),
    "jsonl": Format(is_jsonl, read_jsonl, is_list=True),
    "table": Format(lambda source: True, read_table, is_list=True),
}
LIST_NAMES = (
    *("wav.scp", "data.list", "metadata.csv", "metadata.tsv", "metadata.jsonl"),
    *("manifest.jsonl", "manifest.json"),
)


def read_source(source: Source) -> pa.Table:
    """The rows of a corpus in any format, with absolute paths and the stamps of their files."""
    chosen = FORMATS.get(source.config.format or "")
    if source.is_folder and (chosen is None or chosen.is_list):
        lists = (os.path.join(source.path, name) for name in LIST_NAMES)
        source = source.at(next(filter(source.watch.stamp, lists), source.path))
    if not source.is_folder:
        if not source.watch.stamp(source.path):
            raise DataError(f"the corpus {source.path} does not exist")
        if not os.path.isfile(source.path):
            raise DataError(f"the corpus {source.path} is a pipe or a device; save it to a file")
    table = (chosen or next(each for each in FORMATS.values() if each.recognises(source))).read(source)
    if source.is_folder and not any(text.as_py() for text in table["text"]):
        inner = [os.path.join(path, name) for path in source.entries for name in LIST_NAMES]
        inner += [path for path in source.entries if path.endswith((".csv", ".tsv", ".jsonl", ".list"))]
        if found := [path.removesuffix("/wav.scp") for path in inner if os.path.isfile(path)]:
            raise DataError(f"{source.path} is not a corpus itself. Did you mean {' or '.join(found[:4])}?")
    if not len(table):
        raise DataError(
            f"{source.path} holds no utterances: it lists nothing, or is a folder without audio files"
        )
    return resolve(table, source.folder, source.watch)
