"""Folders of audio with a transcript beside each file, as LibriTTS has."""

import os
import unicodedata
from collections.abc import Iterator

import pyarrow as pa

from ...audio import AUDIO_SUFFIXES
from ...errors import DataError
from ..stamps import Watch
from .lines import MAX_LINE, TOO_LONG, open_text, read_lines
from .rows import Row, table_of
from .source import Source

TRANSCRIPT_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".original.txt")
_NOT_SPEAKERS = {"wav", "wavs", "audio", "clips", "flac", "mp3", "data"}


def read_folder(source: Source) -> pa.Table:
    return table_of(source.path, _rows(source.path, source.watch, source.config.encoding))


def _rows(root: str, watch: Watch, encoding: str | None) -> Iterator[Row]:
    """Rows have the line number 0, since each is a file of its own."""
    visited = set()

    def refuse(error: OSError) -> None:
        raise DataError(f"cannot list {error.filename}: {error.strerror}")

    for folder, subfolders, names in os.walk(root, onerror=refuse, followlinks=True):
        if os.path.realpath(folder) in visited:
            subfolders.clear()
            continue
        visited.add(os.path.realpath(folder))
        watch.stamp(folder)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
        files = {_folded(name): name for name in names if not name.startswith(".")}
        exact = set(names)
        listed: dict[str, str] = {}
        for name in sorted(name for name in files.values() if name.endswith(".trans.txt")):  # LibriSpeech
            watch.stamp(os.path.join(folder, name))
            for _, line in read_lines(os.path.join(folder, name), encoding):
                key, *words = line.split() or [""]
                listed[key] = " ".join(words)
        for name in sorted(names):
            stem, suffix = os.path.splitext(name)
            if suffix.lower() not in AUDIO_SUFFIXES or name.startswith("."):
                continue
            row = Row(0, "", os.path.join(folder, name), listed.get(stem, ""), _speaker(root, folder, stem))
            for wanted in [*(stem + suffix for suffix in TRANSCRIPT_SUFFIXES), name + ".txt"]:
                if found := wanted if wanted in exact else files.get(_folded(wanted)):
                    row = _with_transcript(row, os.path.join(folder, found), watch, encoding)
                    break
            yield row


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def _with_transcript(row: Row, path: str, watch: Watch, encoding: str | None) -> Row:
    watch.stamp(path)
    try:
        with open_text(path, encoding) as file:
            text = file.read(MAX_LINE + 1)
    except DataError as error:
        return row._replace(reason="no_transcript", detail=str(error))
    if len(text) > MAX_LINE:
        return row._replace(reason=TOO_LONG[0], detail=f"{path}: {TOO_LONG[1]}")
    return row._replace(text=text)


def _speaker(root: str, folder: str, stem: str) -> str:
    """The outermost folder that the file's name starts with, as in 19/198/19_198_0.wav; else the top one."""
    below = [name for name in folder[len(root) :].split(os.sep) if name]
    for name in [*below, os.path.basename(root)]:
        if stem.startswith((name + "_", name + "-")):
            return name
    return next((name for name in below if name.lower() not in _NOT_SPEAKERS), "")
