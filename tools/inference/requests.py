"""Reading requests for speech, checking them, and writing their audio."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lockstep.conf import RecipeError
from lockstep.executor.distributed.ranks import choose_device
from lockstep.frontend import DataError
from lockstep.frontend.corpus.formats.lines import read_lines
from lockstep.frontend.progress import progress
from lockstep.models import ModelError

from ..errors import UsageError
from .flags import LABELS, SETTINGS, overrides_of
from .scripts import ScriptWriter
from .trained import Trained

log = logging.getLogger("lockstep.tools")


@dataclass
class SpeechRequest:
    text: str
    prompt: Path | None
    #: Labels, and the synthesis settings that it sets for itself.
    options: dict[str, Any]
    out: Path
    where: str = ""  # The start of a message about it.


def read_requests(path: Path, out_dir: Path, default: SpeechRequest, by_name: bool) -> list[SpeechRequest]:
    """What a row leaves out comes from `default`. With `by_name`, its speaker beats the default prompt."""
    requests: dict[str, SpeechRequest] = {}
    for number, line in read_lines(str(path)):
        where = f"{path}:{number}: "
        row = _read_row(line, where)
        utt = row["utt"]
        if set(utt) & set("/\\\0") or not utt.strip() or len(utt.encode()) > 240:
            raise UsageError(
                f"{where}the utt {utt!r} cannot be a file's name. Use a short one without slashes."
            )
        if utt in requests:
            raise UsageError(f"{where}the utt {utt!r} is there twice. Give each row its own.")
        prompt = None if by_name and row.get("speaker") else default.prompt
        if row.get("prompt"):
            places = [folder / Path(row["prompt"]).expanduser() for folder in (path.parent, Path())]
            if (prompt := next((place for place in places if place.is_file()), None)) is None:
                raise UsageError(
                    f"{where}there is no prompt {row['prompt']}, in that folder or the working one."
                )
        options = default.options | {key: row[key] for key in (*LABELS, *SETTINGS) if row.get(key, "") != ""}
        requests[utt] = SpeechRequest(row["text"], prompt, options, out_dir / f"{utt}.wav", where)
    if not requests:
        raise UsageError(f"{path} holds no request.")
    return list(requests.values())


def _read_row(line: str, where: str) -> dict[str, Any]:
    example = 'A row looks like {"utt": "a", "text": "hello", "prompt": "voice.wav"}.'
    try:
        row = json.loads(line)
        json.dumps(row, ensure_ascii=False).encode()
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where}this is not valid JSON ({error}). {example}") from None
    if not isinstance(row, dict) or row.get("utt") is None or row.get("text") is None:
        raise UsageError(f"{where}a row needs utt and text. {example}")
    fields = {key: row[key] for key in ("utt", "text", "prompt", *LABELS) if row.get(key) is not None}
    if wrong := [key for key, value in fields.items() if type(value) not in (str, int)]:
        raise UsageError(f"{where}{wrong[0]} must be a string. {example}")
    settings = {key: row[key] for key in SETTINGS if row.get(key) is not None}
    return {key: str(value) for key, value in fields.items()} | settings


@contextmanager
def _naming(request: SpeechRequest) -> Iterator[None]:
    try:
        yield
    except (UsageError, DataError, ModelError, RecipeError) as error:
        raise UsageError(f"{request.where}{error}") from error


def speak_requests(args: Any) -> None:
    writer = ScriptWriter(
        Trained.open(args.checkpoint, choose_device(args.device), args.config, overrides_of(args))
    )
    requests = [
        SpeechRequest(args.text, args.prompt, {label: getattr(args, label) for label in LABELS}, args.out)
    ]
    if args.requests is not None:
        requests = read_requests(args.requests, args.out_dir, requests[0], bool(writer.synthesizer.speakers))
    prompts = {request.prompt.resolve() for request in requests if request.prompt}
    scripts = []
    with progress("Checking the requests", len(requests), "request") as advance:
        for request in requests:  # Find every fault before the long work.
            with _naming(request):
                if request.out.resolve() in prompts:
                    raise UsageError(f"{request.out} is a prompt, and would be overwritten. Write elsewhere.")
                scripts.append(
                    writer.write(request.text, request.where, prompt=request.prompt, **request.options)
                )
            advance(1)
    seconds, count = 0.0, sum(bool(piece.ids) for script in scripts for piece in script.pieces)
    with progress("Synthesising", count, "sentence") as advance:
        for request, script in zip(requests, scripts, strict=True):
            with _naming(request):
                sentences = []
                for sentence in script.sentences():
                    sentences.append(sentence)
                    advance(1)
                speech = script.joined(sentences)
                speech.save(request.out)
            seconds += speech.seconds
    log.info("Wrote %.1f seconds of speech to %s.", seconds, args.out or args.out_dir)
