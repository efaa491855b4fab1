"""The texts that GRPO has a model say: from a text file, from JSON Lines, or from a speech corpus."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.formats.fields import Fields
from lockstep.frontend.corpus.formats.lines import MAX_LINE, read_lines
from lockstep.frontend.errors import DataError

from ...inference.request_keys import understood

_LABELS = ("speaker", "language", "instruct")
#: A line of a corpus's list has columns, or begins with an id or a file's name.
_LISTED = re.compile(r".*[|\t]|\(?\s*[^\s:]*(\d|\.(wav|flac|mp3|ogg))")
_HEAD = 50


class Text(NamedTuple):
    #: Where it stands, for messages.
    utt: str
    text: str
    speaker: str = ""
    language: str = ""
    instruct: str = ""


def has_no_audio(source: str, encoding: str | None) -> bool:
    suffix = Path(source.lower().removesuffix(".gz")).suffix
    if suffix not in (".txt", ".jsonl") or not Path(source).is_file():
        return False
    head = list(islice(read_lines(source, encoding), _HEAD))
    if suffix == ".txt":
        return not head or not all(_LISTED.match(line.strip()) for _, line in head)
    keys = Fields(tuple(_object(head[0][1]) or ())).positions if head else {"text": 0}
    return "text" in keys and "audio" not in keys


def read_texts(source: str, encoding: str | None, index: Callable[[str], Corpus]) -> Iterator[Text]:
    """`index` reads a source that is a corpus."""
    if not has_no_audio(source, encoding):
        table = index(source).table
        columns = ([value or "" for value in table[name].to_pylist()] for name in Text._fields)
        yield from map(Text, *columns)
        return
    for number, line in read_lines(source, encoding):
        where = f"{source}:{number}"
        if len(line) > MAX_LINE:
            raise DataError(f"{where}: the line has more than {MAX_LINE:,} characters. Split it.")
        if not source.lower().removesuffix(".gz").endswith(".jsonl"):
            yield Text(where, line.strip())
            continue
        row = understood(_object(line) or {}, f"{where}: ")[0]
        if not isinstance(row.get("text"), str):
            raise DataError(f'{where}: a row must be a JSON object with a text, as in {{"text": "Hello."}}.')
        yield Text(where, row["text"].strip(), *(str(row.get(name, "")).strip() for name in _LABELS))


def _object(line: str) -> dict[str, object] | None:
    try:
        return row if isinstance(row := json.loads(line), dict) else None
    except (ValueError, RecursionError):
        return None
