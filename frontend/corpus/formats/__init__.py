"""The table of corpus formats. To add a format, write its two functions and give them an entry."""

import os
from collections.abc import Callable
from typing import NamedTuple

import pyarrow as pa

from ...errors import DataError
from .cut_clips import without_source_times
from .folder import is_audio_folder, read_folder
from .inner_lists import LIST_NAMES, inner_lists, joined
from .jsonl import is_jsonl, read_jsonl
from .kaldi import is_kaldi, read_kaldi
from .lhotse import is_lhotse, read_lhotse
from .paths import resolve
from .shards import is_huggingface, is_shards, is_webdataset, read_huggingface, read_shards, read_webdataset
from .source import Source
from .table import read_table
from .tarred import placed_in, tars_of
from .transcripts import is_transcripts, read_transcripts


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
    "folder": Format(is_audio_folder, read_folder),
    "huggingface": Format(is_huggingface, read_huggingface),
    "webdataset": Format(is_webdataset, read_webdataset),
    "lhotse": Format(is_lhotse, read_lhotse, is_list=True),
    "jsonl": Format(is_jsonl, read_jsonl, is_list=True),
    "transcripts": Format(is_transcripts, read_transcripts, is_list=True),
    "table": Format(lambda source: not source.is_folder, read_table, is_list=True),
}


def read_source(source: Source) -> pa.Table:
    """The rows of a corpus in any format, with absolute paths and the stamps of their files."""
    chosen = FORMATS.get(source.config.format or "")
    if source.split is not None:
        return _read_split(source)
    if source.is_folder and (chosen is None or chosen.is_list):
        lists = (os.path.join(source.path, name) for name in LIST_NAMES)
        if inner := next(filter(source.watch.stamp, lists), None):
            source = source.at(inner)
    if not source.is_folder:
        if not source.watch.stamp(source.path):
            raise DataError(f"the corpus {source.path} does not exist")
        if not os.path.isfile(source.path):
            raise DataError(f"the corpus {source.path} is a pipe or a device; save it to a file")
    if chosen is None:
        chosen = next((each for each in FORMATS.values() if each.recognises(source)), None)
    elif chosen.is_list and source.is_folder and not chosen.recognises(source):
        chosen = None
    if chosen is None and (found := inner_lists(source)):
        return _read_lists(source, found)
    return _read(source, chosen or FORMATS["folder"])  # which reports each file as lacking its transcript


def _read(source: Source, chosen: Format) -> pa.Table:
    table = chosen.read(source)
    if not len(table):
        cause = "it lists nothing, or is a folder without audio files"
        if source.config.format:
            cause = f"it has none in the format {source.config.format}; check data.format"
        raise DataError(f"{source.path} holds no utterances: {cause}")
    if tars := tars_of(source):
        return resolve(placed_in(tars, table), source)
    return without_source_times(resolve(table, source), source.path)


def _read_split(source: Source) -> pa.Table:
    """A source that was given as FOLDER:SPLIT."""
    for name in ("huggingface", "webdataset"):
        if source.config.format in (None, name) and FORMATS[name].recognises(source):
            return _read(source, FORMATS[name])
    if os.path.isdir(inner := os.path.join(source.path, source.split or "")):
        return read_source(source.at(inner))
    if found := inner_lists(source):
        return _read_lists(source, found)
    raise DataError(f"{source.path} has no splits. Give it without :{source.split}")


def _read_lists(source: Source, lists: list[str]) -> pa.Table:
    parts = {path: read_source(source.at(path)) for path in lists}
    return joined(source, parts) if len(parts) > 1 else parts[lists[0]]
