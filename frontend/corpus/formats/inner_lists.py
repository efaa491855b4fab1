"""The lists below a folder that is no corpus itself, such as the root of a download."""

import logging
import os
import re
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from ...audio import AUDIO_SUFFIXES
from ...errors import DataError
from .rows import concatenate, strings, with_columns
from .source import Source
from .splits import files_of_split, split_of
from .tarred import NEMO_MANIFEST
from .tree import split_kind

logger = logging.getLogger("lockstep.frontend")

LIST_NAMES = (
    *("wav.scp", "data.list", "metadata.csv", "metadata.tsv", "metadata.jsonl"),
    *("manifest.jsonl", "manifest.json"),
)
# Likeliest first.
_PATTERNS = (
    "|".join(map(re.escape, (*LIST_NAMES, "content.txt", NEMO_MANIFEST))),
    r".*cuts.*\.jsonl?(\.gz)?",
    r".*supervisions.*\.jsonl?(\.gz)?",
    r".*\.(csv|tsv|list|jsonl(\.gz)?)|.*manifest.*\.json"
    r"|.*(transcri|metadata|filelist|train|txt\.done).*\.(txt|data)",
)
_MAX_OPENED = 2000  # text files that are looked into, where no name gives a list away


def inner_lists(source: Source) -> list[str]:
    """The one list of the right split, or its parts: lists of one name, but for their numbers."""
    if source.tree.paths("state.json") and source.tree.paths(".arrow"):
        raise DataError(
            f"{source.path} was written by save_to_disk. Write it as Parquet with to_parquet, and give that."
        )
    paths = source.tree.paths("")
    named = (
        [path for path in paths if re.fullmatch(pattern, os.path.basename(path).lower())]
        for pattern in _PATTERNS
    )
    lists = next(filter(None, named), None) or _by_content(source)
    return _of_one_corpus(source, lists) if lists else []


def split_lists(source: Source) -> list[str]:
    """As `inner_lists`, where lists such as train.csv or train/wav.scp stand beside another split's."""
    recordings = {_stem(path) for path in source.entries if path.lower().endswith(AUDIO_SUFFIXES)}
    paths: list[str] = []
    for path in source.entries:
        if split_kind(name := os.path.basename(path)) and os.path.isdir(path):
            paths += islice(filter(source.watch.stamp, (os.path.join(path, each) for each in LIST_NAMES)), 1)
        elif split_of(name)[1] and os.path.splitext(name)[0] not in recordings and os.path.isfile(path):
            paths.append(path)
    for pattern in (*_PATTERNS, r".*\.(txt|json)"):
        lists = [path for path in paths if re.fullmatch(pattern, os.path.basename(path).lower())]
        kinds = {split_of(os.path.relpath(path, source.path))[1] for path in lists}
        if "train" in kinds and len(kinds) > 1:
            return _of_one_corpus(source, lists)
    return []


def _of_one_corpus(source: Source, lists: list[str]) -> list[str]:
    lists = files_of_split(source, lists)
    splits = {split_of(os.path.relpath(path, source.path))[0] for path in lists}
    if len(splits) == len(lists) and all(re.search("clean|other", name) for name in splits):  # LibriSpeech's
        return lists
    folders = {os.path.dirname(path) for path in lists}
    names = {re.sub(r"\d+", "0", os.path.basename(path)) for path in lists}
    # In one folder, train1.txt and train2.txt may be two attempts. Kaldi folders are often subsets of others.
    are_parts = len(folders) == len(lists) and "wav.scp" not in names or "cuts" in min(names, default="")
    if len(lists) > 1 and not (len(names) == 1 and are_parts):
        choices = " or ".join(path.removesuffix("/wav.scp") for path in lists[:4])
        raise DataError(f"{source.path} is not a corpus itself. Did you mean {choices}?")
    return lists


def joined(source: Source, parts: dict[str, pa.Table]) -> pa.Table:
    """All their rows. Where ids start anew in each folder, the folders are speakers with one script."""
    logger.info("%s: reading %d lists, such as %s", source.path, len(parts), next(iter(parts)))
    table = concatenate(parts.values())
    ids = [pc.unique(part["utt"].filter(pc.not_equal(part["utt"], ""))) for part in parts.values()]
    common = os.path.commonpath(list(parts))
    folders = [os.path.relpath(os.path.dirname(path), common).split(os.sep)[0] for path in parts]
    is_unnamed = not pc.any(pc.not_equal(table["speaker"], "")).as_py()
    if len(set(folders)) > 1 and len(pc.unique(pa.chunked_array(ids))) < sum(map(len, ids)):
        speakers = [
            name for name, part in zip(folders, parts.values(), strict=True) for _ in range(len(part))
        ]
        table = with_columns(table, utt=[""] * len(table))  # They are named by their paths later.
        are_speakers = is_unnamed and not all(map(split_kind, folders))
        return with_columns(table, speaker=strings(speakers)) if are_speakers else table
    if is_unnamed and len(set(folders)) > 1:
        logger.warning("The %d lists below %s name no speakers, so their rows have none.", len(parts), common)
    return table


def _by_content(source: Source) -> list[str]:
    """The text files whose lines start with the name of an audio file."""
    stems = {_stem(path) for path in source.tree.paths(*AUDIO_SUFFIXES)}
    texts = [path for path in source.tree.paths("") if os.path.splitext(path)[1].lower() in ("", ".txt")]
    found = []
    for path in texts if stems and len(texts) <= _MAX_OPENED else ():
        with suppress(DataError):
            lines = [re.split(r"[\s|,;:]+", line, maxsplit=1) for line in source.at(path).head]
            if 2 * sum(len(cells) > 1 and _stem(cells[0]) in stems for cells in lines) >= len(lines) > 0:
                source.watch.stamp(path)
                found.append(path)
    return found


def _stem(path: str) -> str:
    name = re.split(r"[/\\]", path)[-1]
    return os.path.splitext(name)[0] if name.lower().endswith(AUDIO_SUFFIXES) else name
