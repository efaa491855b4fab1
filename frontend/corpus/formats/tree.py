"""The files below a folder, and what the names of its subfolders mean."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable

from ...audio import AUDIO_SUFFIXES
from ...errors import DataError

SPLIT_KINDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "development", "cv"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_SPLIT = re.compile(rf"({'|'.join(SPLIT_KINDS)})([-_. ]?(clean|other|set|data|split|all|small|large|\d+h?))*")
_NOT_SPEAKERS = {"wav", "wavs", "audio", "clips", "flac", "mp3", "data"}
_GENERIC = re.compile(
    r"(wav|wave|audio|clip|flac|mp3|m4a|ogg|opus|data|dataset|recording|sound|speech|raw|file|part|chunk"
    r"|txt|text|transcript|transcription|prompt|script|lab|label)s?([-_ ]?\d\w*)?([-_ ].*)?"
)


class Tree:
    """`files` has the sorted names in each folder, without hidden ones. Links are followed, each once."""

    def __init__(self, root: str, strict: bool = True) -> None:
        def refuse(error: OSError) -> None:
            raise DataError(f"cannot list {error.filename}: {error.strerror}")

        self.root, self.files = root, dict[str, list[str]]()
        self.splits: set[str] = set()
        visited = set()
        for folder, subfolders, names in os.walk(root, onerror=refuse if strict else None, followlinks=True):
            if os.path.realpath(folder) in visited:
                subfolders.clear()
                continue
            visited.add(os.path.realpath(folder))
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__MACOSX")))
            self.files[folder] = sorted(name for name in names if not name.startswith("."))
            self.splits |= {os.path.join(folder, name) for name in splits_among(subfolders)}

    @property
    def has_audio(self) -> bool:
        return any(map(audio_files, self.files.values()))

    def paths(self, *suffixes: str) -> list[str]:
        return [
            os.path.join(folder, name)
            for folder, names in self.files.items()
            for name in names
            if name.lower().endswith(suffixes)
        ]

    def speaker(self, folder: str, stem: str, guess_freely: bool = False) -> str:
        """The outermost folder that the file's name starts with, as in 19/198/19_198_0.wav; else the top one.

        Splits and folders such as wav48 are passed over. `guess_freely` takes the latter if it is alone.
        """
        below, path = [], self.root
        for name in filter(None, folder[len(self.root) :].split(os.sep)):
            path = os.path.join(path, name)
            if path not in self.splits:
                below.append(name)
        root = os.path.basename(self.root)
        for name in [*below, *([] if split_kind(root) in ("train", "test") else [root])]:
            if stem.startswith((name + "_", name + "-")):
                return name
        below = [name for name in below if name.lower() not in _NOT_SPEAKERS]
        return next(
            (name for name in below if not is_generic(name)), below[0] if below and guess_freely else ""
        )


def split_kind(name: str) -> str | None:
    """`train`, `validation` or `test` for a name such as dev or train-clean-100."""
    match = _SPLIT.fullmatch(name.lower())
    return SPLIT_KINDS[match[1]] if match else None


def splits_among(names: Collection[str]) -> set[str]:
    """Those of the folders in one place that are splits. Among people's names, Val and Dev are people too."""
    kinds = {split_kind(name) for name in names if not is_generic(name)}
    return set(filter(split_kind, names)) if "train" in kinds or None not in kinds else set()


def is_generic(name: str) -> bool:
    """Whether a folder is named for the kind of its files, as wav48 and txt are."""
    return bool(_GENERIC.fullmatch(name.lower()))


def audio_files(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(AUDIO_SUFFIXES)]


def folded(name: str) -> str:
    """A name as Windows and macOS compare it."""
    return unicodedata.normalize("NFC", name).lower()
