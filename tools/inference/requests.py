"""This module reads requests for speech, checks them, and writes their audio."""

import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.distributed.ranks import choose_device
from lockstep.frontend.audio import comment_of, write_audio
from lockstep.frontend.copies import fetch_on_demand
from lockstep.frontend.corpus.formats.lines import MAX_LINE, read_lines
from lockstep.frontend.progress import progress

from ..core.errors import UsageError
from ..core.flags import LABELS, SETTINGS, WORDS
from ..core.opening import open_model
from ..core.outputs import check_target
from .options import SynthesizeOptions
from .request_keys import understood
from .speaker import ScriptWriter, naming, speak_scripts

log = logging.getLogger("lockstep.tools")

#: In each file that this command writes, so that it knows what it may replace.
MARK = "Made by lockstep synthesize"
#: Written where a model ends at once, since many programs fail on a file without samples.
SILENCE_SECONDS = 0.25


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
            fetch_on_demand(places := _places(row["prompt"], path))
            if (prompt := next((place for place in places if os.path.isfile(place)), None)) is None:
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


def _places(name: str, listing: Path) -> list[Path]:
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


def _marks(requests: list[SpeechRequest], listing: Path | None) -> list[str]:
    """Return the mark of each request's file, once it is sure that writing them all destroys nothing.

    A file that some row names has a mark of its own. So one that was made before, and is now listed as a
    recording, is safe, while a row may still say where its own speech goes.
    """
    outs = {request.out.name for request in requests}
    names = (name for request in requests for name in request.others if os.path.basename(name) in outs)
    named = {place.resolve() for name in names for place in _places(name, listing or Path())}
    prompts = {request.prompt.resolve() for request in requests if request.prompt}
    marks = []
    for request in requests:
        out = request.out.resolve()
        marks.append(MARK + ", where its request says" * (out in named))
        with naming(request.where):
            check_target(
                request.out,
                "--out_dir" if listing else "--out",
                lambda path: comment_of(path).startswith(marks[-1]),
                {out} & prompts,
            )
    return marks


def synthesize(options: SynthesizeOptions) -> None:
    """Speak one text or a file of requests into audio files."""
    trained = open_model(options.model, choose_device(options.device))
    writer = ScriptWriter(trained.family, trained.model())
    out = options.out or options.out_dir or Path()
    requests = [SpeechRequest(options.text or "", options.prompt, dict(options.request), out)]
    if options.requests is not None:
        requests = read_requests(options.requests, out, requests[0], bool(writer.family.speakers))
    marks, scripts = _marks(requests, options.requests), []
    with progress("Checking the requests", len(requests), "request") as advance:
        for request in requests:  # Find every fault before the long work.
            with naming(request.where):
                scripts.append(writer.write(request.text, prompt=request.prompt, **request.options))
            advance(1)
    seconds, count = 0.0, sum(len(script.pieces) for script in scripts)
    empty, endless = list[str](), list[str]()
    with progress("Synthesising", count, "sentence") as advance:
        spoken = speak_scripts(scripts, advance)
        for request, script, mark, outcomes in zip(requests, scripts, marks, spoken, strict=True):
            with naming(request.where):
                sentences = list(script.sentences(outcomes))
                speech = script.speech(sentences)
                samples = torch.from_numpy(speech.samples)
                samples = (
                    samples if len(samples) else torch.zeros(round(SILENCE_SECONDS * speech.sample_rate))
                )
                write_audio(request.out, samples, speech.sample_rate, mark)
            seconds += speech.seconds
            empty += [request.out.stem] * (not all(each.samples.any() for each in sentences))
            endless += [request.out.stem] * (not speech.ended)
    faults = "".join(
        f" In {len(names)} of {len(requests)} requests the model {fault} ({some_of(names)})."
        for fault, names in (("ended at once", empty), ("did not end", endless))
        if names
    )
    level = logging.WARNING if faults else logging.INFO
    log.log(level, "Wrote %.1f seconds of speech to %s.%s", seconds, out, faults)
