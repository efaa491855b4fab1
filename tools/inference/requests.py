"""This module speaks requests, and writes their audio."""

import logging
import os
from pathlib import Path

import torch

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.distributed.ranks import choose_device
from lockstep.frontend.audio import comment_of, write_audio
from lockstep.frontend.progress import progress

from ..core.opening import open_model
from ..core.outputs import check_target
from .options import SynthesizeOptions
from .request_lists import SpeechRequest, places, read_requests
from .speaker import ScriptWriter, naming, speak_scripts

log = logging.getLogger("lockstep.tools")

#: In each file that this command writes, so that it knows what it may replace.
MARK = "Made by lockstep synthesize"
#: Written where a model ends at once, since many programs fail on a file without samples.
SILENCE_SECONDS = 0.25


def _marks(requests: list[SpeechRequest], listing: Path | None) -> list[str]:
    """Return the mark of each request's file, once it is sure that writing them all destroys nothing.

    A file that some row names has a mark of its own. So one that was made before, and is now listed as a
    recording, is safe, while a row may still say where its own speech goes.
    """
    outs = {request.out.name for request in requests}
    names = (name for request in requests for name in request.others if os.path.basename(name) in outs)
    named = {place.resolve() for name in names for place in places(name, listing or Path())}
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
