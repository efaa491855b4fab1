"""This module reads a list of requests for speech, and checks its rows."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.frontend.copies import fetch_on_demand
from lockstep.frontend.corpus.formats.lines import MAX_LINE, read_lines

from ..core.errors import UsageError
from ..core.flags import LABELS, SETTINGS, WORDS
from .request_keys import understood


@dataclass
class SpeechRequest:
    text: str
    prompt: Path | None
    #: Labels, and the synthesis settings that it sets for itself.
    options: dict[str, Any]
    out: Path
    where: str = ""  # The start of a message about it.
    #: The other values of its row, any of which may name a recording.
    others: tuple[str, ...] = ()


def read_requests(path: Path, out_dir: Path, default: SpeechRequest, by_name: bool) -> list[SpeechRequest]:
    """What a row leaves out comes from `default`. With `by_name`, its speaker beats the default prompt."""
    requests: dict[str, SpeechRequest] = {}
    for number, line in read_lines(str(path)):
        where = f"{path}:{number}: "
        row, others = _read_row(line, where)
        utt = row["utt"]
        if set(utt) & set("/\\\0") or not utt.strip() or len(utt.encode()) > 240:
            raise UsageError(
                f"{where}the utt {utt!r:.80} cannot be a file's name. Use a short one without slashes."
            )
        if utt in requests:
            raise UsageError(f"{where}the utt {utt!r} is there twice. Give each row its own.")
        prompt = None if by_name and row.get("speaker") else default.prompt
        if row.get("prompt"):
            fetch_on_demand(found := places(row["prompt"], path))
            if (prompt := next((place for place in found if os.path.isfile(place)), None)) is None:
                raise UsageError(
                    f"{where}there is no prompt {row['prompt']:.200}, in that folder or the working one."
                )
        options = dict(default.options)
        if prompt is not default.prompt:
            options.pop("prompt_text", None)
        options |= {key: row[key] for key in (*WORDS, *LABELS, *SETTINGS) if row.get(key, "") != ""}
        requests[utt] = SpeechRequest(row["text"], prompt, options, out_dir / f"{utt}.wav", where, others)
    if not requests:
        raise UsageError(f"{path} holds no request.")
    return list(requests.values())


def places(name: str, listing: Path) -> list[Path]:
    return [folder / os.path.expanduser(name) for folder in (listing.parent, Path())]


def _read_row(line: str, where: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return what the row asks for, and the strings in its other columns."""
    if len(line) > MAX_LINE:
        raise UsageError(f"{where}the line has more than {MAX_LINE:,} characters. Split its text among rows.")
    example = 'A row looks like {"utt": "a", "text": "hello", "prompt": "voice.wav"}.'
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}this is not valid JSON ({error}). {example}") from None
    row, foreign = understood(row, where) if isinstance(row, dict) else ({}, [])
    if "utt" not in row or "text" not in row:
        raise UsageError(f"{where}a row needs utt and text. {example}")
    fields = {key: row[key] for key in ("utt", "text", "prompt", *WORDS, *LABELS) if row.get(key) is not None}
    if wrong := [key for key, value in fields.items() if type(value) not in (str, int)]:
        raise UsageError(f"{where}{wrong[0]} must be a string. {example}")
    settings = {key: row[key] for key in SETTINGS if row.get(key) is not None}
    return {key: str(value) for key, value in fields.items()} | settings, tuple(_strings(foreign))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif isinstance(value, str) and "\0" not in value:
        yield value
