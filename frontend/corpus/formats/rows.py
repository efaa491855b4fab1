"""The table that every corpus format is read into, and the column names that formats share."""

import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError
from ...text.vocabulary import normalize
from ..stamps import CHUNK

LABELS = ("speaker", "language", "emotion")
EMBEDDING_BITS = {"utt_embedding": 1, "spk_embedding": 2}  # of the column `stored`
#: For each column of speech tokens, the column of their number.
TOKEN_COUNTS = {"speech_token": "token_count", "reject_speech_token": "reject_count"}
#: Columns that most corpora lack. They then have Arrow's null type, which takes no memory.
OPTIONAL = {
    "instruct": pa.large_string(),
    "reject_speech_token": pa.large_list(pa.int32()),
    "reject_count": pa.int32(),
    "largest_token": pa.int64(),
    **dict.fromkeys(EMBEDDING_BITS, pa.large_list(pa.float32())),
}
SCHEMA = pa.schema(
    {
        "source": pa.dictionary(pa.int32(), pa.string()),
        "line": pa.int32(),
        "utt": pa.large_string(),
        "path": pa.large_string(),
        "text": pa.large_string(),
        **dict.fromkeys(LABELS, pa.large_string()),
        "seconds": pa.float64(),
        "start": pa.float64(),
        "end": pa.float64(),
        "speech_token": pa.large_list(pa.int32()),
        "reason": pa.string(),
        "detail": pa.string(),
        "group": pa.int32(),
        "row": pa.int32(),
        "group_bytes": pa.int64(),
        "token_count": pa.int32(),
        "stored": pa.int8(),
        **dict.fromkeys(OPTIONAL, pa.null()),
    }
)


class Row(NamedTuple):
    """What a list says about an utterance. A row that is unusable has a reason."""

    line: int
    utt: str = ""  # if empty, it is made from the path
    path: str = ""
    text: str = ""
    speaker: str = ""
    language: str = ""
    emotion: str = ""
    seconds: float = math.nan
    start: float = 0.0
    end: float = -1.0
    speech_token: list[int] | None = None
    reject_speech_token: list[int] | None = None
    instruct: str | None = None
    reason: str | None = None
    detail: str | None = None


def fault(line: int, reason: str, detail: str, utt: str = "") -> Row:
    return Row(line, utt, reason=reason, detail=detail)


# Accepted names of each field, best first.
NAMES = {
    "utt": ("utt", "utt_id", "uttid", "utterance_id", "id", "key"),
    "audio": (
        *("audio", "audio_filepath", "audio_path", "audio_file", "wav", "wav_path", "wav_file"),
        *("wav_filename", "path", "file_path", "filepath", "file_name", "filename", "file"),
    ),
    "text": (
        *("normalized_text", "normalized_transcription", "normalized_transcript", "text_normalized"),
        *("normalized", "text", "transcript", "transcription", "sentence", "txt"),
    ),
    "speaker": ("speaker", "spk", "speaker_name", "speaker_id", "spk_id", "client_id"),
    "language": ("language", "lang", "locale"),
    "emotion": ("emotion", "emo"),
    "duration": ("duration", "duration_s", "seconds"),
    "start": ("offset", "start", "start_time"),
    "end": ("end", "end_time"),
    "speech_token": ("speech_token", "speech_tokens"),
    "reject_speech_token": ("reject_speech_token", "reject_speech_tokens"),
    "instruct": ("instruct",),
}
_FIELD_OF = {name.replace("_", ""): field for field, names in NAMES.items() for name in names}
_RANK_OF = {name: rank for rank, name in enumerate(_FIELD_OF)}


class Fields:
    """Turns the values under some column names, or JSON keys, into a `Row`."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = [re.sub(r"[\W_]", "", name.lower()) for name in names]
        self.positions: dict[str, list[int]] = {}
        known = [position for position, name in enumerate(self.names) if name in _FIELD_OF]
        for position in sorted(known, key=lambda position: _RANK_OF[self.names[position]]):
            self.positions.setdefault(_FIELD_OF[self.names[position]], []).append(position)
        self.names_audio = "audio" in self.positions or "utt" in self.positions
        self.complete = self.names_audio and "text" in self.positions
        self._first = [self.positions.get(field, [-1])[0] for field in NAMES]
        self._other_texts = self.positions.get("text", [])[1:]

    def table(self, source: str, lines: Sequence[int], columns: Sequence[Sequence[Any]]) -> pa.Table:
        """Many rows at once: column by column if they hold plain text only, as nearly all do."""
        try:
            return self._plain_table(source, lines, columns)
        except (TypeError, ValueError, OverflowError):
            return table_of(source, map(self.row, lines, zip(*columns, strict=True)))

    def _plain_table(self, source: str, lines: Sequence[int], columns: Sequence[Sequence[Any]]) -> pa.Table:
        given = {field: columns[positions[0]] for field, positions in self.positions.items()}
        if {"start", *TOKEN_COUNTS} & set(given) or self._other_texts:
            raise ValueError("not plain")
        found: dict[str, Any] = {"line": lines}
        for name in {"utt", "text", *LABELS} & set(given):
            numbered = set(map(type, given[name])) != {str}
            found[name] = strings(list(map(as_text, given[name])) if numbered else given[name])
        found["path"] = list(map(str.strip, given.get("audio") or given["utt"]))
        if "instruct" in given:
            found["instruct"] = [as_text(value) or None for value in given["instruct"]]
        if "duration" in given:
            seconds = np.array(list(map(float, given["duration"])))
            found["seconds"] = np.where(np.isfinite(seconds), seconds, np.nan)
        return complete(source, found)

    def row(self, line: int, values: Iterable[Any]) -> Row:
        cells = [*values, ""]
        utt, path, text, speaker, language, emotion, duration, start, end, tokens, rejected, instruct = [
            cells[position] for position in self._first
        ]
        for position in self._other_texts:
            text = text if text and str(text).strip() else cells[position]
        if isinstance(path, dict):
            path = path.get("path")
        try:
            utt, path, text, speaker, language, emotion = [
                value if type(value) is str else as_text(value)
                for value in (utt, path, text, speaker, language, emotion)
            ]
            tokens = None if tokens in ("", None) else as_tokens(tokens)
            rejected = None if rejected in ("", None) else as_tokens(rejected, "reject_speech_token")
            instruct = instruct and as_text(instruct) or None
        except ValueError as error:
            return fault(line, "malformed_row", str(error))
        seconds, first, last = as_number(duration), 0.0, -1.0
        if start not in ("", None):
            first = as_number(start)
            if end not in ("", None):
                last = as_number(end)
            elif duration not in ("", None):
                last = first + seconds
            if not (first >= 0 and (last > first or last == -1)):
                return fault(line, "bad_segment", f"cannot cut from {start} for {duration or end} s", utt)
            seconds = last - first if last > 0 else math.nan
        path = path.strip() or ("" if "audio" in self.positions else utt.strip())
        labels = speaker, language, emotion
        return Row(line, utt, path, text, *labels, seconds, first, last, tokens, rejected, instruct)


def as_text(value: Any) -> str:
    if value is None or value != value:
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"expected text, found {str(value)[:40]}")
    return str(value)


def as_number(value: Any) -> float:
    """A finite number, with a decimal point or comma; NaN for anything else."""
    try:
        number = float(value.replace(",", ".") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
    return number if math.isfinite(number) else math.nan


def as_tokens(value: Any, name: str = "speech_token") -> list[int]:
    try:
        items = re.findall(r"[^\s,\[\]]+", value) if isinstance(value, str) else value
        tokens = [int(str(item)) for item in items]
        if all(0 <= token < 2**31 for token in tokens):
            return tokens
    except (TypeError, ValueError):
        pass
    raise ValueError(f"{name} is not a list of whole numbers from 0 up")


def table_of(source: str, rows: Iterable[Row]) -> pa.Table:
    """The rows of one file in `SCHEMA`, with ids, labels and text normalised."""
    rows, tables = iter(rows), [SCHEMA.empty_table()]
    while chunk := list(islice(rows, CHUNK)):
        try:
            tables.append(_convert(source, chunk))
        except UnicodeError:
            tables.append(_convert(source, [_encodable(row) for row in chunk]))
    return concatenate(tables)


def concatenate(tables: Iterable[pa.Table]) -> pa.Table:
    """Tables in `SCHEMA`, of which some may have optional columns that the others lack."""
    return pa.concat_tables(tables, promote_options="default")


def token_figures(lists: dict[str, pa.Array | pa.ChunkedArray]) -> dict[str, np.ndarray]:
    """The columns that sum up some columns of speech tokens: their counts, and each row's largest token."""
    figures = {}
    for name, column in lists.items():
        if column.null_count == len(column):
            continue
        counts = np.asarray(pc.list_value_length(column).fill_null(0))
        figures[TOKEN_COUNTS[name]] = counts
        largest = figures.setdefault("largest_token", np.zeros(len(column), np.int64))
        tokens, filled = pc.list_flatten(column), counts > 0
        if len(tokens) and (pa.types.is_integer(tokens.type) or pa.types.is_floating(tokens.type)):
            own = np.fmax.reduceat(np.asarray(tokens.fill_null(0)), (counts.cumsum() - counts)[filled])
            largest[filled] = np.fmax(largest[filled], own)
    return figures


def strings(values: Sequence[str]) -> pa.Array:
    """Normalised strings. Most columns need no change, which is quicker to see for all values at once."""
    if not _is_normal(" ".join(["a", *filter(None, values), "a"])):
        values = [value and normalize(value) for value in values]
    return pa.array(values, pa.large_string())


def _is_normal(text: str) -> bool:
    if not text.isascii():
        return text.isprintable() and "  " not in text and unicodedata.is_normalized("NFC", text)
    codes = np.frombuffer(text.encode(), np.uint8)
    spaces = codes == ord(" ")
    return bool(codes.min() >= ord(" ") and codes.max() <= ord("~") and not (spaces[1:] & spaces[:-1]).any())


def complete(source: str, columns: dict[str, Any]) -> pa.Table:
    """A table in `SCHEMA`, with defaults for the columns that are not given."""
    count = len(columns["line"])
    defaults = {**Row._field_defaults, "group": -1, "row": 0, "group_bytes": 0, "token_count": 0, "stored": 0}
    file = pa.array([os.fsencode(source).decode(errors="replace")])
    arrays = [pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), file)]
    for field in list(SCHEMA)[1:]:
        column, kind = columns.get(field.name), OPTIONAL.get(field.name, field.type)
        if column is None:
            arrays.append(pa.repeat(pa.scalar(defaults.get(field.name), field.type), count))
            continue
        is_arrow = isinstance(column, pa.Array | pa.ChunkedArray)
        column = column.cast(kind) if is_arrow else pa.array(column, kind)
        arrays.append(pa.nulls(count) if field.name in OPTIONAL and column.null_count == count else column)
    table = pa.table(arrays, names=SCHEMA.names)
    for name, values in token_figures({name: table[name] for name in TOKEN_COUNTS}).items():
        kind = OPTIONAL.get(name, SCHEMA.field(name).type)
        table = table.set_column(SCHEMA.get_field_index(name), name, pa.array(values, kind))
    return table


def refuse_command(source: str, line: int, path: str) -> None:
    if path.endswith("|") or path.startswith("|"):
        raise DataError(
            f"{source}:{line} gives a command in place of a file ({path[:80]}). Commands are never run: "
            "convert the audio to WAV, FLAC, MP3 or Ogg files and list those."
        )


def _convert(source: str, rows: list[Row]) -> pa.Table:
    columns: dict[str, Any] = dict(zip(Row._fields, zip(*rows, strict=True), strict=True))
    for name in ("utt", "text", *LABELS):
        columns[name] = strings(columns[name])
    return complete(source, columns)


def _encodable(row: Row) -> Row:
    try:
        "".join(value for value in row if isinstance(value, str)).encode()
    except UnicodeError:
        return fault(row.line, "malformed_row", f"{ascii(row.path)} or its text is not valid Unicode")
    return row
