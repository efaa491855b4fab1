"""Text files as editors and spreadsheets save them."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import IO, Any

from ...errors import DataError

logger = logging.getLogger("lockstep.frontend")

_BLOCK = 1 << 21
MAX_LINE = 100_000  # characters
TOO_LONG = ("line_too_long", f"the line has more than {MAX_LINE:,} characters")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_WESTERN = set("ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜßàáâãäåæçèéêëìíîïñòóôõöøùúûüÿŒœ‘’“”„–—…«»¿¡°£€§©®ªº\xa0")
_BINARY = {b"PK\x03\x04": "a zip file or a spreadsheet", b"\xd0\xcf\x11\xe0": "a spreadsheet"}
_BINARY |= dict.fromkeys((b"RIFF", b"fLaC", b"OggS", b"ID3\x03", b"ID3\x04"), "an audio file")


def read_lines(path: str, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number and without its line end.

    A line above the limit is cut to MAX_LINE + 1 characters, so that its length gives it away.
    """
    for numbers, lines in read_blocks(path, encoding):
        yield from zip(numbers, lines, strict=True)


def read_blocks(path: str, encoding: str | None = None) -> Iterator[tuple[Sequence[int], Sequence[str]]]:
    """The numbers and the lines of `read_lines`, many at a time."""
    with open_text(path, encoding) as file:
        count = 0
        while text := file.read(_BLOCK):
            text += (rest := file.readline(MAX_LINE + 1))
            while rest and rest[-1] != "\n":
                rest = file.readline(MAX_LINE)
            lines = text.removesuffix("\n").split("\n")
            numbers: Sequence[int] = range(count + 1, count + len(lines) + 1)
            count += len(lines)
            if "\ufeff" in text or "\x1a" in text:  # files that were joined have marks in the middle
                lines = [line if len(line) > MAX_LINE else line.strip("\ufeff\x1a") for line in lines]
            filled = list(map(str.strip, lines))
            if not all(filled):
                numbers, lines = list(compress(numbers, filled)), list(compress(lines, filled))
            if lines and max(map(len, lines)) > MAX_LINE:
                lines = [line[: MAX_LINE + 1] for line in lines]
            if lines:
                yield numbers, lines


@contextmanager
def open_text(path: str, encoding: str | None = None) -> Iterator[IO[str]]:
    """Open a file, gzipped or not, in its encoding. `encoding` is for files that are not Unicode."""
    try:
        with open(path, "rb") as raw:
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            found = _encoding_of(file, path, encoding)
            file.seek(0)
            with io.TextIOWrapper(file, found) as text:
                yield text
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except UnicodeError as error:
        raise DataError(f"{path} is not valid text ({error}). Save it as UTF-8.") from error


def _encoding_of(file: IO[bytes], path: str, fallback: str | None) -> str:
    head = file.read(4096)
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if head[:4] in _BINARY and b"\0" in head or even and odd and min(even, odd) * 4 > max(even, odd):
        kind = _BINARY.get(head[:4], "not a text file")
        raise DataError(f"{path} is {kind}. Give a Kaldi folder, a data.list, JSON Lines, a CSV or a folder.")
    if max(even, odd) > 1 + len(head) // 50:
        return "utf-16-le" if odd > even else "utf-16-be"
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        while block := file.read(1 << 16):
            decoder.decode(block)
        decoder.decode(b"", final=True)
        return "utf-8"
    except UnicodeDecodeError:
        pass
    if fallback:
        return fallback
    file.seek(0)
    if _looks_western(file):
        logger.warning("%s is not UTF-8; reading it as Windows-1252. Set data.encoding if it is not.", path)
        return "cp1252"
    file.seek(0)
    line = 1
    while (text := file.readline(4 * MAX_LINE)) and "\ufffd" not in text.decode(errors="replace"):
        line += 1
    raise DataError(
        f"{path}:{line} is not UTF-8. Save the file as UTF-8, or name its encoding, as in data.encoding=gbk."
    )


def _looks_western(file: IO[bytes]) -> bool:
    """Western text has a few accented letters among plain ones; other scripts come in runs of high bytes."""
    runs = long_runs = 0
    while block := file.read(1 << 20):
        for run in re.findall(rb"[\x80-\xff]+", block):
            is_utf8 = re.match(rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80[\x80-\xbf]", run)
            if is_utf8 or not set(run.decode("cp1252", "replace")) <= _WESTERN:
                return False
            runs, long_runs = runs + 1, long_runs + (len(run) > 2)
    return long_runs * 10 <= runs
