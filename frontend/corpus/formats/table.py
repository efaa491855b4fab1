"""This module reads pipe, tab, comma and semicolon tables, with a header or without.

The `csv` module will not do: in LJSpeech and its kin a quote is an ordinary character, and one that opens
a transcript would swallow the rows after it.
"""

import logging
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import get_args

import pyarrow as pa

from ...audio import AUDIO_SUFFIXES
from ...errors import DataError
from ..config import Column
from .columns import Columns, is_another_layout
from .fields import Fields
from .lines import MAX_LINE, TOO_LONG
from .paths import Finder
from .rows import Row, fault, table_of
from .seed_tts import LAYOUTS, lists_prompts
from .source import CorpusSource
from .values import NUMBER, SAMPLE, is_name, is_path

logger = logging.getLogger("lockstep.frontend")

_TITLE_LINES = 20  # lines above a header, at most
SEPARATORS = "|\t;,"
_SUFFIX = "(?i:" + "|".join(map(re.escape, AUDIO_SUFFIXES)) + ")"
_MAX_CELL_LINES = 10


def read_table(source: CorpusSource) -> pa.Table:
    return table_of(source.path, _Table(source).rows() if source.head else [])


class Splitter:
    """A splitter cuts lines into cells. A cell loses its quotes only if they follow the rules of CSV."""

    def __init__(self, separator: str, lines: Iterable[str] = ()) -> None:
        self.separator = separator
        mark = re.escape(separator)
        self._quoted = re.compile(rf' *"((?:[^"]|"")*)" *(?={mark}|$)')
        self._row_start = re.compile(rf'"?[^"\s{mark}]+"?{mark}\S|.*{_SUFFIX}"? *{mark}')
        self._spaced_start = re.compile(rf'[^"\s{mark}]+ *{mark} ')
        self._unquote = True
        self._unquote = separator in ",;" or self._written_with_quoting(lines)

    def split(self, line: str) -> list[str]:
        if '"' not in line or not self._unquote:
            return line.split(self.separator)
        return [cell for cell, _ in self._cells(line)]

    def records(self, lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        """Join the lines of a quoted cell that holds line breaks. A lone quote joins nothing."""
        lines, ahead = iter(lines), deque[tuple[int, str]]()
        while item := (ahead.popleft() if ahead else next(lines, None)):
            number, line = item
            while '"' in line and len(line) <= MAX_LINE and self._is_open(line):
                ahead.extend(islice(lines, _MAX_CELL_LINES - len(ahead)))
                count = self._lines_that_close(line, [more for _, more in ahead])
                if not count:
                    break
                line = "\n".join([line, *(ahead.popleft()[1] for _ in range(count))])
            yield number, line

    def _lines_that_close(self, line: str, following: list[str]) -> int:
        """Return how many of the following lines complete an open cell, or 0 if a new row starts first."""
        spaced, joined = self._spaced_start.match(line), line
        for count, more in enumerate(following, 1):
            if self._row_start.match(more) or spaced and self._spaced_start.match(more):
                break
            joined += "\n" + more
            if all(quoted for cell, quoted in self._cells(joined) if "\n" in cell):
                return count
        return 0

    def _is_open(self, line: str) -> bool:
        return any(not quoted and cell.lstrip(" ").startswith('"') for cell, quoted in self._cells(line))

    def _cells(self, line: str) -> Iterator[tuple[str, bool]]:
        """Yield each cell, and whether it was quoted."""
        position = 0
        while position <= len(line):
            if match := self._quoted.match(line, position):
                yield match[1].replace('""', '"'), True
                position = match.end() + 1
            else:
                end = line.find(self.separator, position)
                end = len(line) if end < 0 else end
                yield line[position:end], False
                position = end + 1

    def _written_with_quoting(self, lines: Iterable[str]) -> bool:
        """Return whether a CSV writer made a pipe or tab table. If not, quotes belong to the texts."""
        needed = for_comma = bare_comma = bare_quote = False
        for line in lines:
            if '"' not in line or len(line) > MAX_LINE:
                bare_comma = bare_comma or "," in line
                continue
            for position, (cell, quoted) in enumerate(self._cells(line)):
                if quoted and position == 0:
                    return True
                if quoted:
                    needed = needed or any(mark in cell for mark in ('"', "\n", self.separator))
                    for_comma = for_comma or "," in cell
                else:
                    bare_comma, bare_quote = bare_comma or "," in cell, bare_quote or '"' in cell
        # Excel also quotes the cells of a tab table that hold a comma.
        return not bare_quote and (needed or self.separator == "\t" and for_comma and not bare_comma)


class _Table:
    """This reader infers a table's layout from its first lines."""

    def __init__(self, source: CorpusSource) -> None:
        self._source, self._skips_indented = source, False
        self._skips_indented = _has_second_lines(list(islice(self._lines(), SAMPLE)))
        if self._skips_indented:
            logger.warning("%s has an indented line under each row; only the rows are read.", source.path)
        head = [item for item in islice(self._lines(), SAMPLE) if len(item[1]) <= MAX_LINE]
        self._header_line, self._header, self._separator = _find_header(source, head)
        self._joiner = Splitter(self._separator)
        if not self._header:
            self._header_line = _last_title(source, head, self._joiner)
        self._splitter = Splitter(self._separator, (line for _, line in self._joiner.records(self._lines())))
        records = self._joiner.records(head)
        self._sample = [self._splitter.split(line) for number, line in records if number > self._header_line]
        self._fields = Fields(self._header)
        if not self._fields.complete:
            names = self._names()
            logger.info("%s has no header; its columns are read as: %s", source.path, ", ".join(names))
            self._fields = Fields(names)
        self._surplus: dict[str, str] = {}

    def rows(self) -> Iterator[Row]:
        fields, width = self._fields, len(self._fields.names)
        ends_in_separator = all(len(cells) > width and not cells[-1].strip() for cells in self._sample)
        for number, line in self._joiner.records(self._lines()):
            if number <= self._header_line:
                continue
            if len(line) > MAX_LINE:
                yield fault(number, *TOO_LONG)
                continue
            cells = self._splitter.split(line)
            if cells == self._header:  # files that were joined
                continue
            if ends_in_separator and len(cells) > width and not cells[-1].strip():
                cells.pop()
            if len(cells) > width:
                self._check_surplus(number, cells)
                cells = _rejoin(cells, fields, self._separator)
            if len(cells) > width:
                yield fault(
                    number, "malformed_row", f"{len(cells)} cells for {width} columns; quote the text"
                )
            else:
                yield fields.row(number, cells if len(cells) == width else _padded(cells, fields))

    def _lines(self) -> Iterator[tuple[int, str]]:
        lines = (item for item in self._source.lines() if not _is_filler(item[1]))
        return (item for item in lines if not item[1][0].isspace()) if self._skips_indented else lines

    def _names(self) -> Sequence[str]:
        """Return the columns that the user has named, or else those that the rows show."""
        given = self._source.config.columns
        sample = [_glue_prose(cells, " ") for cells in self._sample if len(cells) > 1]
        widths = Counter(map(len, sample))
        width = min(widths, key=lambda width: (-widths[width], width), default=0)
        rows = [cells for cells in sample if len(cells) == width]
        if given:
            surplus = [cells for cells in rows if any(map(str.strip, cells[len(given) :]))]
            if len(surplus) > max(0.9 * len(sample), 1):
                raise self._columns(rows).refusal(
                    f"data.columns names {len(given)} columns, but it has {width}"
                )
            return given
        if self._header:
            lacking = "audio" if "text" in self._fields.positions else "text"
            cause = f"the header ({', '.join(self._header):.200}) has no {lacking} column"
            named = {at[0]: name for name, at in self._fields.positions.items() if name in get_args(Column)}
            raise self._columns(rows or [self._header]).refusal(cause, named=named)
        if self._separator == "|" and lists_prompts(self._source.name, rows):
            raise DataError(
                f"{self._source.path} is no corpus, but a list of requests in the form of Seed-TTS-eval's "
                f"meta.lst ({'|'.join(LAYOUTS[width])}): its prompts do not say the texts to be spoken. Give "
                "it as --requests to `lockstep synthesize` or `lockstep score`. If it is a corpus after all, "
                "name its columns in a header line."
            )
        return self._columns(rows).infer()

    def _columns(self, rows: list[list[str]]) -> Columns:
        return Columns(self._source.path, rows, Finder(self._source).file)

    def _check_surplus(self, number: int, cells: list[str]) -> None:
        """Raise if a row's surplus separators seem to come from a list with more columns."""
        first, width = min(self._fields.positions["text"]), len(self._fields.names)
        pieces = cells[first : first + len(cells) - width + 1]
        is_prose = self._separator in ",;"
        is_spaced = all(cell[:1] == " " for cell in cells[1:]) and first > 0 and cells[0][-1:] == " "
        pieces = [piece.strip() for piece in pieces] if is_spaced else pieces
        if not pieces[1].strip() or pieces[1][0] == " " or len(self._fields.positions["text"]) > 1:
            return
        if self._source.config.format:  # The user has read the refusal below.
            return
        # The same name before or after different texts.
        repeats = any(
            is_name(piece.strip()) and self._surplus.setdefault(piece, rest) != rest
            for piece, rest in ((pieces[0], pieces[1]), (pieces[-1], pieces[-2]))
        )
        looks = is_another_layout(pieces)
        if not (repeats and looks and pieces[0].isascii() if is_prose else repeats or looks):
            return
        cause = (
            f"most rows have {width} cells, but line {number} has {len(cells)}, as if two lists were joined"
        )
        advice = f"If the surplus {self._separator!r} belongs to the text, set data.format=table."
        if Fields(self._header).complete:
            raise DataError(f"{self._source.path}: {cause}. Give each its own file and header. {advice}")
        refusal = self._columns([cells]).refusal(cause, "That line")
        raise DataError(f"{refusal}\n{advice}")


def _has_second_lines(lines: list[tuple[int, str]]) -> bool:
    """Return whether every row has an indented line under it, as Baker's have their pinyin."""
    indented = [line[0].isspace() for _, line in lines]
    return len(lines) > 1 and not any(indented[0::2]) and all(indented[1::2])


def _padded(cells: list[str], fields: Fields) -> list[str]:
    """Fill up a short row at its end, or in the middle if it has only a file and a sentence."""
    text, width = min(fields.positions["text"]), len(fields.names)
    files = [at for name in ("utt", "audio") for at in fields.positions.get(name, ())]
    last = cells[-1].strip()
    is_sentence = last and not (is_name(last) or is_path(last) or NUMBER.fullmatch(last))
    if is_sentence and max(files) + 1 == len(cells) - 1 < text:
        cells = [*cells[:-1], *[""] * (text - len(cells) + 1), cells[-1]]
    return cells + [""] * (width - len(cells))


def _is_filler(line: str) -> bool:
    """Return whether a line is an empty row, a comment, Markdown's fence, or Excel's `sep=` hint."""
    return not line.strip(SEPARATORS + '" ') or line.startswith(("# ", "```")) or line[:-1].lower() == "sep="


def _find_header(source: CorpusSource, head: list[tuple[int, str]]) -> tuple[int, list[str], str]:
    """Return the header's line number and cells, or 0 and none, and the separator."""
    path = source.path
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
            "and its text, JSON Lines, a list of shards, or a folder. Save a spreadsheet as CSV."
        )
    cells = Splitter(found).split(head[0][1])
    known = Fields(cells).positions.keys() - {"maybe_speaker"}
    # A header with other names. Where the user names the columns, a first row may well have the id `file`.
    is_header = len(known) > 1 or "audio" in known or "utt" in known
    if is_header and not (source.config.columns and Finder(source).find(cells[0])):
        return head[0][0], cells, found
    return 0, [], found


def _last_title(source: CorpusSource, head: list[tuple[int, str]], splitter: Splitter) -> int:
    """Return the number of the last title line, or 0. A title is one cell or a phrase, and no file."""
    finder, last = Finder(source), 0
    for number, line in head[:_TITLE_LINES]:
        cells = [cell.strip() for cell in splitter.split(line) if cell.strip()]
        if (
            len(cells) > 1
            and " " not in cells[0]
            or any(is_path(cell) or finder.file(cell) for cell in cells)
        ):
            if last:
                logger.info("%s: the rows start at line %d, below a title", source.path, number)
            return last
        last = number
    return 0


def _rejoin(cells: list[str], fields: Fields, separator: str) -> list[str]:
    """Give the separators that a row has too many of back to its text."""
    surplus, texts = len(cells) - len(fields.names), sorted(fields.positions["text"])
    first = texts[0]
    if len(texts) == 1:
        stop = first + surplus + 1
        return [*cells[:first], separator.join(cells[first:stop]), *cells[stop:]]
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


def guess_separator(lines: Sequence[str]) -> str | None:
    """Return the separator of a table without a header: the one that follows the file name or the id."""
    patterns = (rf'{_SUFFIX}"? *([{SEPARATORS}])', rf'^"?[^\s{SEPARATORS}]+ *([{SEPARATORS}])', r"([|\t])")
    for pattern in (*patterns, r"([;,])"):
        votes = Counter(match[1] for line in lines if (match := re.search(pattern, line)))
        if 2 * votes.total() > len(lines):
            return votes.most_common(1)[0][0]
    return None
