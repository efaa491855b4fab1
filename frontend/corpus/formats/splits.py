"""Choosing among the splits of a published corpus."""

import logging
import os
import re

from ...errors import DataError
from .source import Source
from .tree import SPLIT_KINDS, split_kind

logger = logging.getLogger("lockstep.frontend")

_NUMBERING = re.compile(r"[-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?$")


def choose_split(source: Source, paths: list[str]) -> list[str]:
    """Those of a folder's files that are in the split that was asked for, or that suits the use."""
    splits = [_split_of(os.path.relpath(path, source.path)) for path in paths]
    kinds = dict(splits)
    if source.split is not None:
        chosen = [name for name in kinds if name == source.split]
    elif set(kinds.values()) == {"train"} and not source.train:
        name = next(iter(kinds))
        raise DataError(
            f"{source.path} has only the split {name}, and none for CV. "
            f"Give other data, or {source.path}:{name} if that is meant."
        )
    elif len(kinds) < 2 or not any(kinds.values()):
        return paths
    else:
        source.watch.splits_chosen += 1
        wanted = "train" if source.train else "validation" if "validation" in kinds.values() else "test"
        chosen = [name for name, kind in kinds.items() if kind == wanted]
    if not chosen:
        raise DataError(
            f"{source.path} has the splits {', '.join(kinds):.300}. "
            f"Name one of them, as in {source.path}:{next(iter(kinds))}"
        )
    logger.info("%s has the splits %.300s; reading %s", source.path, ", ".join(kinds), ", ".join(chosen))
    return [path for path, (name, _) in zip(paths, splits, strict=True) if name in chosen]


def _split_of(relative: str) -> tuple[str, str | None]:
    """The name and the kind of a file's split, as in data/dev-00000-of-00002.parquet or en/dev/0000.tar."""
    *folders, file = relative.split(os.sep)
    stem = _NUMBERING.sub("", re.sub(r"(\.tar|\.jsonl)?\.\w+$", "", file))
    for name in [*filter(split_kind, folders), stem, *folders]:
        for word in re.findall(r"[a-z]+", name.lower()):
            if word in SPLIT_KINDS and (word != "cv" or split_kind(name)):  # cv also stands for Common Voice
                return name, SPLIT_KINDS[word]
    return stem or "".join(folders[-1:]), None
