"""Cutting the lines of a table into cells.

The `csv` module will not do: in LJSpeech and its kin a quote is an ordinary character, and one that opens
a transcript would swallow the rows after it.
"""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from ...audio import AUDIO_SUFFIXES
from .lines import MAX_LINE

SEPARATORS = "|\t;,"
_SUFFIX = "(?i:" + "|".join(map(re.escape, AUDIO_SUFFIXES)) + ")"
_MAX_CELL_LINES = 10


def guess_separator(lines: Sequence[str]) -> str | None:
    """The separator of a table without a header: the one that follows the file name or the id."""
    patterns = (rf'{_SUFFIX}"? *([{SEPARATORS}])', rf'^"?[^\s{SEPARATORS}]+ *([{SEPARATORS}])', r"([|\t])")
    for pattern in (*patterns, r"([;,])"):
        votes = Counter(match[1] for line in lines if (match := re.search(pattern, line)))
        if 2 * votes.total() > len(lines):
            return votes.most_common(1)[0][0]
    return None


class Splitter:
    """Splits at `separator`. A cell loses its quotes only if it is quoted by the rules of CSV."""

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
        """How many of the following lines complete an open cell; 0 if a new row starts first."""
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
        """Each cell, and whether it was quoted."""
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
        """Whether a pipe or tab table comes from a CSV writer, or its quotes belong to the transcripts."""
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
