"""JSON Lines, with our keys or NeMo's. A JSON array of the same objects is read too."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

import pyarrow as pa

from frontend.errors import DataError
from frontend.formats.lines import MAX_LINE, TOO_LONG, open_text, read_lines
from frontend.formats.rows import Fields, Row, fault, table_of
from frontend.stamps import CHUNK

# Fractions stay text, so that an id or a transcript such as 1.10 keeps its spelling.
_DECODER = json.JSONDecoder(parse_float=str, strict=False)
_BETWEEN = re.compile(r"[\s,\[\]]*")


def read_jsonl(path: str, encoding: str | None) -> pa.Table:
    with open_text(path, encoding) as file:
        spans_lines = re.match(r"\s*(\[|\{[ \t]*\n)", file.read(4096))
    items, tables = (_whole_file if spans_lines else _line_by_line)(path, encoding), [table_of(path, [])]
    while chunk := list(islice(items, CHUNK)):
        faults = []
        layouts: defaultdict[tuple[str, ...], list[tuple[int, Any]]] = defaultdict(list)
        for number, item in chunk:
            if isinstance(item, dict):
                layouts[tuple(item)].append((number, item.values()))
            else:
                faults.append(
                    item if isinstance(item, Row) else fault(number, "malformed_row", "not an object")
                )
        for keys, records in layouts.items():
            fields = Fields(keys)
            if fields.complete:
                tables.append(fields.table(path, *zip(*records, strict=True)))
                continue
            reason, key = ("no_transcript", "text") if fields.names_audio else ("missing_audio", "audio")
            detail = f"there is no key {key} among: {', '.join(keys):.200}"
            faults += [fault(number, reason, detail) for number, _ in records]
        tables.append(table_of(path, faults))
    return pa.concat_tables(tables)


def _line_by_line(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    for number, line in read_lines(path, encoding):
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
            if not line.startswith(("#", "//")):
                yield number, fault(number, "malformed_row", f"not JSON: {getattr(error, 'msg', error)}")


def _whole_file(path: str, encoding: str | None) -> Iterator[tuple[int, Any]]:
    with open_text(path, encoding) as file:
        content = file.read()
    number, counted, position = 1, 0, 0
    while (between := _BETWEEN.match(content, position)) and between.end() < len(content):
        number, counted = number + content.count("\n", counted, between.end()), between.end()
        try:
            item, position = _DECODER.raw_decode(content, counted)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} is not valid JSON: {error}. Write one object per line.") from None
        yield number, fault(number, *TOO_LONG) if position - counted > MAX_LINE else item
