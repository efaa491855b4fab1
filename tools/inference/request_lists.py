"""This module reads a list of requests for speech: JSON Lines, or Seed-TTS-eval's `meta.lst`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.frontend.audio import AUDIO_SUFFIXES
from lockstep.frontend.copies import fetch_on_demand
from lockstep.frontend.corpus.formats.lines import MAX_LINE, read_lines
from lockstep.frontend.corpus.formats.seed_tts import LAYOUTS
from lockstep.frontend.corpus.formats.table import Splitter
from lockstep.frontend.corpus.formats.values import is_name, is_punctuated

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
    #: The name of a real recording of the text, which only `score` looks for.
    ground_truth: str = ""
    #: Whether it is a line of a meta.lst.
    is_seed_tts: bool = False


def read_requests(path: Path, out_dir: Path, default: SpeechRequest, by_name: bool) -> list[SpeechRequest]:
    """What a row leaves out comes from `default`. With `by_name`, its speaker beats the default prompt."""
    requests: dict[str, SpeechRequest] = {}
    lines = list(read_lines(str(path)))
    is_seed_tts = any("|" in line and not line.lstrip().startswith("{") for _, line in lines[:1])
    splitter = Splitter("|", (line for _, line in lines if is_seed_tts))
    for number, line in lines:
        where = f"{path}:{number}: "
        if len(line) > MAX_LINE:
            raise UsageError(
                f"{where}the line has more than {MAX_LINE:,} characters. Split its text among rows."
            )
        row, others = _read_fields(splitter.split(line), where) if is_seed_tts else _read_json(line, where)
        utt = row["utt"]
        if set(utt) & set("/\\\0") or not utt.strip() or len(utt.encode()) > 240:
            raise UsageError(
                f"{where}the utt {utt!r:.80} cannot be a file's name. Use a short one without slashes."
            )
        if utt in requests:
            raise UsageError(f"{where}the utt {utt!r} is there twice. Give each row its own.")
        prompt = None if by_name and row.get("speaker") else default.prompt
        if row.get("prompt") and (prompt := find_file(row["prompt"], path)) is None:
            raise UsageError(
                f"{where}there is no prompt {row['prompt']:.200}, in that folder or the working one."
            )
        options = dict(default.options)
        if prompt is not default.prompt:
            options.pop("prompt_text", None)
        options |= {key: row[key] for key in (*WORDS, *LABELS, *SETTINGS) if row.get(key, "") != ""}
        out, truth = out_dir / f"{utt}.wav", row.get("ground_truth", "")
        requests[utt] = SpeechRequest(row["text"], prompt, options, out, where, others, truth, is_seed_tts)
    if not requests:
        raise UsageError(f"{path} holds no request.")
    return list(requests.values())


def places(name: str, listing: Path) -> list[Path]:
    return [folder / os.path.expanduser(name) for folder in (listing.parent, Path())]


def find_file(name: str, listing: Path) -> Path | None:
    """Return the file that a list names, if there is one."""
    fetch_on_demand(found := places(name, listing))
    return next((place for place in found if os.path.isfile(place)), None)


def _read_fields(cells: list[str], where: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return what a line of a meta.lst asks for, and the ground truth that it names."""
    cells = [cell.strip() for cell in cells]
    row = dict(zip(LAYOUTS.get(len(cells), ()), cells, strict=False))
    files = [key for key in ("prompt", "ground_truth") if row.get(key)]
    if not row:
        fault = f"the line has {len(cells)} field{'s' * (len(cells) > 1)}"
    elif wrong := [key for key in files if not row[key].lower().endswith(AUDIO_SUFFIXES)]:
        fault = f"the {wrong[0]} {row[wrong[0]]!r:.80} is no audio file"
    elif not row["text"]:
        fault = "the text is empty"
    elif is_punctuated(row["utt"]) and is_name(row["text"]):
        fault = f"the utt {row['utt']!r:.80} looks like the text"
    else:
        if len(cells) == 3:  # The benchmark's scripts drop the suffix in this form alone.
            row["utt"] = row["utt"].removesuffix(".wav")
        return row, tuple(_strings(cells[4:]))
    layouts = " or ".join(map("|".join, LAYOUTS.values()))
    raise UsageError(f"{where}{fault}. A line of a meta.lst is {layouts}. A text with a | needs JSON Lines.")


def _read_json(line: str, where: str) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return what the row asks for, and the strings in its other columns."""
    example = 'A row looks like {"utt": "a", "text": "hello", "prompt": "voice.wav"}.'
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        other = " A meta.lst has lines such as a|hello|voice.wav." * (not line.lstrip().startswith("{"))
        raise UsageError(f"{where}this is not valid JSON ({error}). {example}{other}") from None
    truth = row.get("ground_truth") if isinstance(row, dict) else None
    row, foreign = understood(row, where) if isinstance(row, dict) else ({}, [])
    if "utt" not in row or "text" not in row:
        raise UsageError(f"{where}a row needs utt and text. {example}")
    fields = {key: row[key] for key in ("utt", "text", "prompt", *WORDS, *LABELS) if row.get(key) is not None}
    if wrong := [key for key, value in fields.items() if type(value) not in (str, int)]:
        raise UsageError(f"{where}{wrong[0]} must be a string. {example}")
    if isinstance(truth, str):
        fields["ground_truth"] = truth
    settings = {key: row[key] for key in SETTINGS if row.get(key) is not None}
    return {key: str(value) for key, value in fields.items()} | settings, tuple(_strings(foreign))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
    elif isinstance(value, str) and "\0" not in value:
        yield value
