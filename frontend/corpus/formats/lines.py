"""Text files as editors and spreadsheets save them."""

import gzip
import io
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import IO, Any

import chardet

from ...errors import DataError

logger = logging.getLogger("lockstep.frontend")

_BLOCK = 1 << 21
MAX_LINE = 100_000  # characters
TOO_LONG = ("line_too_long", f"the line has more than {MAX_LINE:,} characters")
_SAMPLE = 1 << 16  # bytes that the encoding is told from
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
_EAST_ASIAN = ("gb18030", "big5hkscs", "cp932", "cp949")
_CODE_PAGES = ("cp874", *(f"cp{number}" for number in range(1250, 1258)))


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
            found = _encoding_of(_sample(file), path, encoding)
            file.seek(0)
            with io.TextIOWrapper(file, found) as text:
                yield text
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error
    except UnicodeDecodeError as error:
        before = error.object[max(error.start - 60, 0) : error.start].decode(found, "ignore")
        raise DataError(
            f"{path} is not {found} after {before!r}. Save the file as UTF-8, or name "
            "its encoding, as in data.encoding=gbk."
        ) from error
    except UnicodeError as error:
        raise DataError(f"{path} is not valid text ({error}). Save it as UTF-8.") from error


def _sample(file: IO[bytes]) -> bytes:
    """A file's first lines that are not ASCII. The others say nothing of its encoding."""
    sample = b""
    while len(sample) < _SAMPLE and (block := file.read(_SAMPLE)):
        if b"\0" in block:  # UTF-16 or UTF-32, whose lines cannot be found yet. A single word is too short.
            return sample + block * (1 + 64 // len(block))
        block += file.readline(4 * MAX_LINE)
        if not block.isascii():
            sample += b"".join(line + b"\n" for line in block.splitlines() if not line.isascii())
    return sample


def _encoding_of(sample: bytes, path: str, stated: str | None) -> str:
    if not sample:
        return "utf-8"
    found = chardet.detect(
        sample, include_encodings=(*_UNICODE, *_EAST_ASIAN, *_CODE_PAGES), compat_names=False
    )
    name = found["encoding"]
    if name is None and b"\0" in sample:
        raise DataError(
            f"{path} is not a text file, but perhaps a spreadsheet or audio ({found['mime_type']}). "
            "Save a spreadsheet as CSV, and unpack an archive."
        )
    if name is None or name in _UNICODE:  # None for text with control characters
        return name or "utf-8"
    if stated:
        return stated
    # A few accented letters do not tell one code page from another.
    name = "cp1252" if name in _CODE_PAGES and found["confidence"] < chardet.MINIMUM_THRESHOLD else name
    example = sample.splitlines()[0].decode(name, "replace")
    logger.warning(
        "%s is not Unicode; reading it as %s: %.200r. If that looks wrong, set data.encoding.",
        path,
        name,
        example,
    )
    return name
