"""Reading requests for speech, checking them, and writing their audio."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lockstep.executor.distributed.ranks import choose_device
from lockstep.frontend import DataError, write_audio
from lockstep.frontend.audio import MAX_SECONDS, decode_speech, resample
from lockstep.frontend.corpus.formats.lines import read_lines
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.encoder import RATE
from lockstep.frontend.text.sentences import LONGEST
from lockstep.models import ModelError

from ..errors import UsageError
from .flags import overrides_of
from .synthesizer import LABELS, Conditioning, Synthesizer
from .trained import Trained

log = logging.getLogger("lockstep.tools")

PROMPT_SECONDS = 30  # More tells nothing new about a voice, and costs memory.


@dataclass
class SpeechRequest:
    text: str
    prompt: Path | None
    labels: dict[str, str | None]
    out: Path
    where: str = ""  # The start of a message about it.


def read_requests(path: Path, out_dir: Path, default: SpeechRequest) -> list[SpeechRequest]:
    """What a row leaves out comes from `default`."""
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
        prompt = default.prompt
        if row.get("prompt"):
            places = [folder / Path(row["prompt"]).expanduser() for folder in (path.parent, Path())]
            if (prompt := next((place for place in places if place.is_file()), None)) is None:
                raise UsageError(
                    f"{where}there is no prompt {row['prompt']}, in that folder or the working one."
                )
        labels = {label: row.get(label, default.labels[label]) for label in LABELS}
        requests[utt] = SpeechRequest(row["text"], prompt, labels, out_dir / f"{utt}.wav", where)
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


def _voice(synthesizer: Synthesizer, model: Any, request: SpeechRequest) -> Conditioning:
    if synthesizer.takes_embedding:
        if request.prompt is None:
            raise UsageError("This model takes its voice from a recording, not from labels. Give a prompt.")
        return synthesizer.voice_of(_read_prompt(request.prompt, RATE))
    voice = synthesizer.voice_named(request.labels)
    speakers = synthesizer.task.learnt["labels"]["speaker"]
    if voice["speaker"] or not speakers:
        return voice
    if request.prompt is None:
        raise UsageError(f"Name a speaker, such as --speaker {speakers[0]}, or give a prompt.")
    name = synthesizer.nearest_speaker(model, _read_prompt(request.prompt, synthesizer.rate), voice)
    log.info("This model cannot copy a voice. %s is nearest in spectrum to %s.", name, request.prompt)
    return synthesizer.voice_named({**request.labels, "speaker": name})


def _check_text(synthesizer: Synthesizer, request: SpeechRequest) -> None:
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


def speak_requests(args: Any) -> None:
    requests = [
        SpeechRequest(args.text, args.prompt, {label: getattr(args, label) for label in LABELS}, args.out)
    ]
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
    voices: dict[Any, Conditioning] = {}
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
                wav = synthesizer.speak(model, request.text, voices[key], args.max_characters or LONGEST).wav
                write_audio(request.out, wav, synthesizer.rate)
                seconds += len(wav) / synthesizer.rate
                advance(1)
    except (UsageError, DataError, ModelError) as error:
        raise UsageError(f"{request.where}{error}") from error
    log.info("Wrote %.1f seconds of speech to %s.", seconds, args.out or args.out_dir)
