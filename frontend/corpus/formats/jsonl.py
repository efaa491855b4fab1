"""JSON Lines, with our keys or NeMo's. A JSON array of the same objects is read too."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.json as pa_json

from lockstep.decoding import open_text

from ...errors import DataError
from ..stamps import CHUNK
from .fields import Fields
from .lines import MAX_LINE, TOO_LONG, read_lines
from .rows import LABELS, Row, concatenate, fault, table_of
from .source import Source

# Fractions stay text, so that an id or a transcript such as 1.10 keeps its spelling.
_DECODER = json.JSONDecoder(parse_float=str, strict=False)
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_BETWEEN = re.compile(r"[\s,\[\]]*")


def is_jsonl(source: Source) -> bool:
    objects = any(re.match(r'\{\s*("|$)', line) for line in source.head)
    return objects or any(re.match(r"\[\s*(\{|\]|$)", line) for line in source.head[:1])


def read_jsonl(source: Source) -> pa.Table:
    path, encoding = source.path, source.config.encoding
    tables = [table_of(path, [])]
    if _spans_lines(source):
        items = _whole_file(path, encoding)
        while objects := list(islice(items, CHUNK)):
            tables += _mixed(path, objects)
    else:
        lines = read_lines(path, encoding)
        while chunk := list(islice(lines, CHUNK)):
            tables += _uniform(path, chunk) or _mixed(path, _line_by_line(chunk))
    return concatenate(tables)


def json_items(source: Source) -> Iterator[tuple[int, Any]]:
    """Each value with its line number; in place of one that cannot be read, its faulty `Row`."""
    if _spans_lines(source):
        return _whole_file(source.path, source.config.encoding)
    return _line_by_line(source.lines())


def _spans_lines(source: Source) -> bool:
    with open_text(source.path, DataError, source.config.encoding) as file:
        return bool(re.match(r"\s*(\[|\{[ \t]*\n)", file.read(4096)))


def _uniform(path: str, chunk: list[tuple[int, str]]) -> list[pa.Table]:
    """Arrow's parser is several times quicker, but fits only lines that all have the first one's form."""
    numbers, lines = zip(*chunk, strict=True)
    try:
        first = json.loads(lines[0])
        fields, kinds = Fields(list(first)), [_ARROW_TYPES[type(value)] for value in first.values()]
        for position in fields.positions.get("duration", []):
            kinds[position] = pa.float64()
        spelt = [at for name in ("utt", "audio", "text", *LABELS) for at in fields.positions.get(name, [])]
        if (
            not fields.complete
            or any(kinds[at] == pa.float64() for at in spelt)
            or max(map(len, lines)) > MAX_LINE
        ):
            return []
        schema = pa.schema(zip(first, kinds, strict=True))
        table = pa_json.read_json(
            pa.BufferReader("\n".join(lines).encode()),
            pa_json.ReadOptions(use_threads=False),
            pa_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        if len(table) != len(lines) or any(column.null_count for column in table.columns):
            return []
        return [fields.table(path, numbers, [column.to_pylist() for column in table.columns])]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, pa.ArrowException):
        return []


def _mixed(path: str, items: Iterable[tuple[int, Any]]) -> list[pa.Table]:
    tables, faults = [], []
    layouts: defaultdict[tuple[str, ...], list[tuple[Any, ...]]] = defaultdict(list)
    for number, item in items:
        if isinstance(item, dict):
            layouts[tuple(item)].append((number, *item.values()))
        else:
            faults.append(item if isinstance(item, Row) else fault(number, "malformed_row", "not an object"))
    for keys, records in layouts.items():
        fields, (numbers, *columns) = Fields(keys), zip(*records, strict=True)
        if fields.complete:
            tables.append(fields.table(path, numbers, columns))
            continue
        reason, key = ("no_transcript", "text") if fields.names_audio else ("missing_audio", "audio")
        detail = f"there is no key {key} among: {', '.join(keys):.200}"
        faults += [fault(number, reason, detail) for number in numbers]
    return [*tables, table_of(path, faults)]


def _line_by_line(lines: Iterable[tuple[int, str]]) -> Iterator[tuple[int, Any]]:
    for number, line in lines:
        if len(line) > MAX_LINE:
            yield number, fault(number, *TOO_LONG)
            continue
        line = line.strip()
        try:
            item, end = _DECODER.raw_decode(line)
            yield number, item
            while end < len(line) and (rest := line[end:].lstrip(", \t\ufeff")):
                line = rest  # two files were joined, and the first had no final line end
                item, end = _DECODER.raw_decode(line)
                yield number, item
        except (ValueError, RecursionError) as error:
            if not line.startswith(("#", "//", "```")):
                yield number, fault(number, "malformed_row", f"not JSON: {getattr(error, 'msg', error)}")


def _whole_file(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with open_text(path, DataError, encoding) as file:
        content = file.read()
    number, counted, position = 1, 0, 0
    while (between := _BETWEEN.match(content, position)) and between.end() < len(content):
        number, counted = number + content.count("\n", counted, between.end()), between.end()
        try:
            item, position = _DECODER.raw_decode(content, counted)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}. Write one object per line.") from None
        if isinstance(item, dict) and item and all(isinstance(each, dict) for each in item.values()):
            # SpeechBrain keys its objects by id, and has the text under `words`.
            for utt, each in item.items():
                yield number, {"utt": utt, **{key.replace("words", "wrd"): each[key] for key in each}}
            continue
        yield number, fault(number, *TOO_LONG) if position - counted > MAX_LINE else item
