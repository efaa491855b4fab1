"""Pipe, tab, comma and semicolon tables, with a header or without."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import islice

import pyarrow as pa

from ...audio import AUDIO_SUFFIXES
from ...errors import DataError
from ..config import DataConfig
from .cells import SEPARATORS, Splitter, guess_separator
from .lines import MAX_LINE, TOO_LONG, read_lines
from .rows import NAMES, Fields, Row, fault, table_of
from .source import Source

logger = logging.getLogger("lockstep.frontend")

_SAMPLE = 2000  # lines that the layout is inferred from
_TITLE_LINES = 20  # lines above a header, at most


def read_table(source: Source) -> pa.Table:
    return table_of(source.path, _rows(source.path, source.config) if source.head else [])


def _rows(path: str, config: DataConfig) -> Iterator[Row]:
    def lines() -> Iterator[tuple[int, str]]:
        return (item for item in read_lines(path, config.encoding) if not _is_filler(item[1]))

    head = [item for item in islice(lines(), _SAMPLE) if len(item[1]) <= MAX_LINE]
    header_line, header, separator = _find_header(path, head, config)
    joiner = Splitter(separator)
    splitter = Splitter(separator, (line for _, line in joiner.records(lines())))
    sample = [splitter.split(line) for number, line in joiner.records(head) if number > header_line]
    if header:
        fields = Fields(header)
    else:
        names = config.columns or _infer_columns(path, sample)
        logger.info("%s has no header; its columns are read as: %s", path, ", ".join(names))
        fields = Fields(names)
    width = len(fields.names)
    ends_in_separator = all(len(cells) > width and not cells[-1].strip() for cells in sample)

    for number, line in joiner.records(lines()):
        if number <= header_line:
            continue
        if len(line) > MAX_LINE:
            yield fault(number, *TOO_LONG)
            continue
        cells = splitter.split(line)
        if cells == header:  # files that were joined
            continue
        if ends_in_separator and len(cells) > width and not cells[-1].strip():
            cells.pop()
        if len(cells) > width:
            cells = _rejoin(cells, fields, separator)
        if len(cells) > width:
            yield fault(number, "malformed_row", f"{len(cells)} cells for {width} columns; quote the text")
        else:
            yield fields.row(number, cells + [""] * (width - len(cells)))


def _is_filler(line: str) -> bool:
    """An empty row of a spreadsheet, a comment, or Excel's hint at the separator."""
    return not line.strip(SEPARATORS + '" ') or line.startswith("# ") or line[:-1].lower() == "sep="


def _find_header(path: str, head: list[tuple[int, str]], config: DataConfig) -> tuple[int, list[str], str]:
    """The header's line number and cells, or 0 and none, and the separator."""
    for number, line in head[:_TITLE_LINES]:
        for separator in SEPARATORS:
            cells = Splitter(separator).split(line)
            fields = Fields(cells)
            if fields.complete:
                for positions in fields.positions.values():
                    if len(positions) > 1 and fields.names[positions[0]] == fields.names[positions[1]]:
                        raise DataError(f"{path}:{number} has two columns {cells[positions[0]]}; rename one")
                return number, cells, separator
    found = guess_separator([line for _, line in head])
    if found is None:
        raise DataError(
            f"{path} is not a corpus: expected a table with |, tab, comma or semicolon between an audio file "
            "and its text, JSON Lines, a list of Parquet shards, or a folder"
        )
    cells = Splitter(found).split(head[0][1])
    known = Fields(cells).positions
    if not config.columns and ("audio" in known or "utt" in known or len(known) > 1):
        lacking = "audio" if "text" in known else "text"
        raise DataError(
            f"{path}:{head[0][0]}: the header ({', '.join(cells):.200}) has no {lacking} column. "
            f"Name it one of: {', '.join(NAMES[lacking])}."
        )
    return 0, [], found


def _rejoin(cells: list[str], fields: Fields, separator: str) -> list[str]:
    """Give the separators that a row has too many of back to its text."""
    surplus, texts = len(cells) - len(fields.names), sorted(fields.positions["text"])
    first = texts[0]
    if len(texts) == 1:
        return [
            *cells[:first],
            separator.join(cells[first : first + surplus + 1]),
            *cells[first + surplus + 1 :],
        ]
    glued = _glue_prose(cells, separator)
    if len(glued) == len(fields.names):
        return glued
    if texts == [first, first + 1] and surplus % 2 == 0:  # the raw and the normalised text, cut alike
        middle, last = first + surplus // 2 + 1, first + surplus + 2
        both = separator.join(cells[first:middle]), separator.join(cells[middle:last])
        return [*cells[:first], *both, *cells[last:]]
    return cells


def _glue_prose(cells: list[str], separator: str) -> list[str]:
    """Take a separator with a space after it as punctuation, unless the row's first one has a space too."""
    if len(cells) < 3 or cells[1].startswith(" "):
        return cells
    glued = cells[:2]
    for cell in cells[2:]:
        if cell.startswith(" "):
            glued[-1] += separator + cell
        else:
            glued.append(cell)
    return glued


def _infer_columns(path: str, sample: list[list[str]]) -> list[str]:
    """Name the columns by what they hold. Where two readings are plausible, ask."""
    sample = [_glue_prose(cells, " ") for cells in sample if len(cells) > 1]
    widths = Counter(map(len, sample))
    width = min(widths, key=lambda width: (-widths[width], width), default=0)
    rows = [cells for cells in sample if len(cells) == width]
    columns = {at: [cells[at].strip() for cells in rows] for at in range(width)}
    filled = [at for at in columns if any(columns[at])]
    names = ["ignore"] * width

    def mostly(at: int, test: Callable[[str], object]) -> bool:
        values = [value for value in columns[at] if value]
        return sum(bool(test(value)) for value in values) > 0.8 * len(values)

    paths = [at for at in filled if mostly(at, lambda value: value.lower().endswith(AUDIO_SUFFIXES))]
    rest = [at for at in filled if at not in paths[:1]]
    if paths:
        names[paths[0]] = "audio"
    if rest and (not paths or rest[0] < paths[0] and len(rest) > 1 and _are_ids(columns[rest[0]])):
        names[rest.pop(0)] = "utt"
    for at in [at for at in rest if mostly(at, re.compile(r"\d+[.,]\d+").fullmatch)][: len(rest) - 1][:1]:
        names[at] = "duration"
        rest.remove(at)

    if len(rest) == 2 and _same_words(columns[rest[0]], columns[rest[1]]):  # LJSpeech
        names[rest[0]], names[rest[1]] = "text", "normalized_text"
        return names
    texts = rest
    for could_be_text in (
        lambda at: not mostly(at, str.isdigit),
        lambda at: 2 * len(set(columns[at])) > len(rows),
        lambda at: any(" " in value for value in columns[at]),
    ):
        texts = [at for at in texts if could_be_text(at)] or texts
    labels = [at for at in rest if at not in texts]
    is_language = re.compile(r"[A-Za-z]{2,3}([-_]\w+)?").fullmatch
    plain_labels = all(mostly(at, lambda value: len(value.split()) < 4) for at in labels)
    if (
        len(texts) == 1
        and plain_labels
        and (len(labels) < 2 or len(labels) == 2 and mostly(labels[1], is_language))
    ):
        for at, name in zip([*texts, *labels], ("text", "speaker", "language"), strict=False):
            names[at] = name
        return names
    raise DataError(
        f"{path} has no header, and its rows, such as {str(rows[0] if rows else [])[:200]}, do not show "
        "which column is the text. Add a header line, or set, say, data.columns=[audio,text,speaker]."
    )


def _are_ids(values: Sequence[str]) -> bool:
    return len(set(values)) > 0.8 * len(values) and not any(" " in value for value in values)


def _same_words(one: Sequence[str], other: Sequence[str]) -> bool:
    pairs = [(a.lower()[:200], b.lower()[:200]) for a, b in zip(one, other, strict=True) if a and b][:200]
    return 2 * sum(a == b or SequenceMatcher(None, a, b).ratio() > 0.6 for a, b in pairs) >= len(pairs) > 0
