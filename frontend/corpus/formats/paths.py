"""Finding the audio files that a list names."""

import os
import unicodedata
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from ...audio import AUDIO_SUFFIXES
from ..stamps import CHUNK, Watch

_AUDIO_FOLDERS = ("wavs", "wav", "audio", "clips")


def spellings(name: str) -> list[str]:
    """A path as it is written, then as it may be meant: unquoted, from Windows, or with other accents."""
    plain = name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "\"'" else name
    plain = os.path.expanduser(plain.replace("\\", "/").removeprefix("file://"))
    forms = (unicodedata.normalize("NFC", plain), unicodedata.normalize("NFD", plain))
    return list(dict.fromkeys([name, plain, *forms]))


def resolve(table: pa.Table, folder: str, watch: Watch) -> pa.Table:
    """Make `path` absolute and add `stamp`, which is 0 for a file that is nowhere to be found."""
    finder, prefix = _Finder(folder, watch), os.path.join(folder, "")
    paths, stamps = [], [np.zeros(0, np.uint64)]
    for offset in range(0, len(table), CHUNK):
        names = table["path"].slice(offset, CHUNK).to_pylist()
        chunk = [name if not name or name[0] == "/" else prefix + name for name in names]
        found = watch.stamps(chunk)
        for row in np.flatnonzero(found == 0).tolist():
            if names[row] and (hit := finder.find(names[row])):
                chunk[row], found[row] = hit
        paths.append(pa.array(chunk, pa.large_string()))
        stamps.append(found)
    column = pa.chunked_array(paths, pa.large_string())
    table = table.set_column(table.schema.get_field_index("path"), "path", column)
    return table.append_column("stamp", pa.array(np.concatenate(stamps)))


class _Finder:
    """Looks further for a file that is not simply relative to its list."""

    def __init__(self, folder: str, watch: Watch) -> None:
        self._folder, self._watch, self._working = folder, watch, os.getcwd()
        self._subfolders: list[str] | None = None
        self._suffixes = list(AUDIO_SUFFIXES)

    def find(self, name: str) -> tuple[str, int] | None:
        self._watch.used_working_directory |= not os.path.isabs(name)
        for path, suffix in self._candidates(name):
            if found := self._watch.stamp(path + suffix):
                if suffix:  # the next id most likely has the same one
                    self._suffixes.sort(key=lambda other: other != suffix)
                return path + suffix, found
        return None

    def _candidates(self, name: str) -> Iterator[tuple[str, str]]:
        names = spellings(name)
        for base in (self._folder, self._working):
            for spelling in names:
                yield os.path.join(base, spelling), ""
        if self._subfolders is None:  # LJSpeech names ids, and keeps ID.wav in wavs/
            folders = (os.path.join(self._folder, subfolder) for subfolder in _AUDIO_FOLDERS)
            self._subfolders = [folder for folder in folders if self._watch.stamp(folder)]
        for suffix in [""] if names[-1].lower().endswith(AUDIO_SUFFIXES) else list(self._suffixes):
            for base in (*self._subfolders, self._folder, self._working):
                for spelling in names:
                    yield os.path.join(base, spelling), suffix
