"""Turn text into speech with a checkpoint: one text, or a JSONL file of requests."""

import json
import logging
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from executor.ranks import choose_device
from frontend import DataError, write_audio
from frontend.audio import MAX_SECONDS, decode_speech, resample
from frontend.formats.lines import read_lines
from frontend.progress import progress
from frontend.speaker_encoder import RATE
from models import ModelError
from tools.arguments import Parser, positive
from tools.cli import UsageError, run
from tools.sentences import LONGEST
from tools.speaking import LABELS, Synthesizer, Voice
from tools.trained import Trained

log = logging.getLogger("lockstep.tools")

PROMPT_SECONDS = 30  # More tells nothing new about a voice, and costs memory.
SETTINGS = {
    "steps": (int, "Euler steps"),
    "guidance": (float, "0 is none; more gives a clearer and less varied voice"),
    "temperature": (float, "the scale of the starting noise"),
    "speed": (float, "1.25 is a quarter faster"),
    "seed": (int, "the same seed gives the same speech"),
    "vocoder": (str, "griffin_lim, vocos, or the folder or Hugging Face id of a Vocos model"),
}


@dataclass
class Request:
    text: str
    prompt: Path | None
    labels: dict[str, str | None]
    out: Path
    where: str = ""  # The start of a message about it.


def add_settings(parser: Parser) -> None:
    for name, (kind, purpose) in SETTINGS.items():
        parser.add_argument(f"--{name}", type=kind, help=f"{purpose} (synthesis.{name})")


def overrides_of(args: Any) -> list[str]:
    given = {name: getattr(args, name) for name in SETTINGS if getattr(args, name) is not None}
    return [*args.overrides, *(f"synthesis.{name}={json.dumps(value)}" for name, value in given.items())]


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("synthesize", __doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, type=Path)
    add("--text")
    add("--prompt", type=Path, metavar="WAV", help="a recording of the voice to speak in")
    add("--out", type=Path, metavar="WAV")
    add("--requests", type=Path, metavar="JSONL", help="rows with utt, text and prompt")
    add("--out_dir", type=Path, help="takes UTT.wav for each request")
    for label in LABELS:
        add(f"--{label}", metavar="NAME", help="for a model that was trained on labels")
    add_settings(parser)
    add("--max_characters", type=positive, default=LONGEST, metavar="N", help="cut longer sentences")
    add("--config", help="a recipe to lay over the stored one; a model of your own needs it")
    parser.add_device()
    args = parser.parse(argv)
    given = {name for name in ("text", "out", "requests", "out_dir") if getattr(args, name) is not None}
    if given not in ({"text", "out"}, {"requests", "out_dir"}):
        parser.error("give either --text and --out, or --requests and --out_dir")
    return args


def read_requests(path: Path, out_dir: Path, default: Request) -> list[Request]:
    """What a row leaves out comes from `default`."""
    requests: dict[str, Request] = {}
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
        prompt = default.prompt
        if row.get("prompt"):
            places = [folder / Path(row["prompt"]).expanduser() for folder in (path.parent, Path())]
            if (prompt := next((place for place in places if place.is_file()), None)) is None:
                raise UsageError(
                    f"{where}there is no prompt {row['prompt']}, in that folder or the working one."
                )
        labels = {label: row.get(label, default.labels[label]) for label in LABELS}
        requests[utt] = Request(row["text"], prompt, labels, out_dir / f"{utt}.wav", where)
    if not requests:
        raise UsageError(f"{path} holds no request.")
    return list(requests.values())


def _read_row(line: str, where: str) -> dict[str, str]:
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
    return {key: str(value) for key, value in fields.items()}


def _read_prompt(path: Path, rate: int) -> torch.Tensor:
    samples, own_rate = decode_speech(str(path), str(path), 0.0, -1.0, MAX_SECONDS)
    return resample(torch.from_numpy(samples[: PROMPT_SECONDS * own_rate]), own_rate, rate)


def _voice(synthesizer: Synthesizer, model: Any, request: Request) -> Voice:
    if synthesizer.takes_embedding:
        if request.prompt is None:
            raise UsageError("This model takes its voice from a recording, not from labels. Give a prompt.")
        return synthesizer.voice_of(_read_prompt(request.prompt, RATE))
    voice = synthesizer.voice_named(request.labels)
    speakers = synthesizer.task.facts["labels"]["speaker"]
    if voice["speaker"] or not speakers:
        return voice
    if request.prompt is None:
        raise UsageError(f"Name a speaker, such as --speaker {speakers[0]}, or give a prompt.")
    name = synthesizer.nearest_speaker(model, _read_prompt(request.prompt, synthesizer.rate), voice)
    log.info("This model cannot copy a voice. %s is nearest in spectrum to %s.", name, request.prompt)
    return synthesizer.voice_named({**request.labels, "speaker": name})


def _check_text(synthesizer: Synthesizer, request: Request) -> None:
    text, vocabulary = synthesizer.respelt(request.text), synthesizer.vocabulary
    unknown = vocabulary.unknown(text)
    if not text.strip():
        raise UsageError("The text is empty.")
    if set(synthesizer.ids_of(text).tolist()) <= set(vocabulary.encode("a a")[1:-1]):  # Spaces at most.
        known = f" It knows: {' '.join(vocabulary.symbols[:200])}" if vocabulary.symbols else ""
        raise UsageError(f"The model knows no symbol of {request.text!r}.{known}")
    if unknown:
        listed = ", ".join(map(repr, unknown))
        log.warning("%sLeaving out what is unknown to the model: %s", request.where, listed)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    requests = [Request(args.text, args.prompt, {label: getattr(args, label) for label in LABELS}, args.out)]
    if args.requests is not None:
        requests = read_requests(args.requests, args.out_dir, requests[0])
    trained = Trained.open(args.checkpoint, choose_device(args.device), args.config, overrides_of(args))
    model = trained.model()
    synthesizer = Synthesizer(trained.task, model)
    _ = synthesizer.vocoder
    if synthesizer.takes_embedding:
        _ = synthesizer.task.encoder
        if trained.task.recipe.speaker_encoder.stored:
            log.warning(
                "The model was trained on stored embeddings: speaker_encoder.weights must be their maker."
            )

    prompts = {request.prompt.resolve() for request in requests if request.prompt}
    voices: dict[Any, Voice] = {}
    keys = [(request.prompt, *request.labels.values()) for request in requests]
    seconds = 0.0
    try:
        for request, key in zip(requests, keys, strict=True):  # Find every fault before the long work.
            if request.out.resolve() in prompts:
                raise UsageError(f"{request.out} is a prompt, and would be overwritten. Write elsewhere.")
            _check_text(synthesizer, request)
            if key not in voices:
                voices[key] = _voice(synthesizer, model, request)
        with progress("Synthesising", len(requests)) as advance:
            for request, key in zip(requests, keys, strict=True):
                wav = synthesizer.speak(model, request.text, voices[key], args.max_characters).wav
                write_audio(request.out, wav, synthesizer.rate)
                seconds += len(wav) / synthesizer.rate
                advance(1)
    except (UsageError, DataError, ModelError) as error:
        raise UsageError(f"{request.where}{error}") from error
    log.info("Wrote %.1f seconds of speech to %s.", seconds, args.out or args.out_dir)


if __name__ == "__main__":
    run(main)
