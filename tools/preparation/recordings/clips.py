"""From a recording to its clips: their files, and a row for each with what was measured."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lockstep.frontend.audio import write_audio
from lockstep.frontend.errors import BadClip
from lockstep.frontend.levels import is_clipped, levelled, signal_to_noise
from lockstep.frontend.recordings.cutting import cut
from lockstep.frontend.recordings.matching import Piece
from lockstep.frontend.recordings.words import Word, text_of
from lockstep.frontend.speaker.encoder import RATE

from .pairing import paired
from .work import Span, Work, at_16k

Row = dict[str, Any]

#: Seconds of speech that it takes to judge a clip's naturalness, or to found a new speaker.
TELLING = 1.2
_NO_SPEECH = 3.0  # seconds; a longer pause is reported, with its beginning to hear
_VOICE_WINDOW = 1.5  # seconds of speech that tell a voice
_JUDGED = 122880  # samples that DistillMOS takes at a time


def language_of(work: Work) -> str:
    """By some phrases from all over the recording, since an opening is often music or an announcer."""
    spans = [phrase[:2] for phrase in work.phrases[:: len(work.phrases) // 8 + 1]]
    return work.saved(
        ("language", work.settings.asr_model),
        lambda: work.models.transcriber.language_of(list(map(at_16k, work.recording.read(spans)))),
    )


def rows_of(work: Work, language: Callable[[], str], out: Path) -> list[Row]:
    """`language` is called if there is speech. A recording that cannot be read gives one rejected row."""
    recording = work.recording

    def rows() -> list[Row]:
        if not work.seconds:
            raise BadClip("empty_audio", f"{recording.clip.name} holds no samples")
        if not work.phrases:
            return _written(
                work, [_row((0.0, work.seconds), "", "no_speech", "no speech was found in it")], out
            )
        pieces, words = paired(work, code := language())
        clips = cut(pieces, work.phrases, words, work.settings.max_seconds)
        spoken = [_of_clip(work, clip, words) | {"language": code} for clip in clips]
        timed = sorted([*spoken, *_pauses(work)], key=lambda row: row["source_start"])
        return [*_written(work, timed, out), *_unspoken(clips, words)]

    try:
        if recording.fault:
            raise recording.fault
        about = "rows", asdict(work.settings), recording.name, recording.cues, recording.language
        return work.saved(about, rows, lambda rows: _exist(rows, out))
    except BadClip as fault:
        return [_row(None, recording.clip.text, fault.reason, fault.detail)]


def _row(span: Span | None, text: str, reason: str = "", detail: str = "") -> Row:
    start, end = span or (None, None)
    return {
        "audio": None,
        "text": text,
        "source_start": start,
        "source_end": end,
        "reason": reason,
        "detail": detail,
    }


def _exist(rows: Sequence[Row], out: Path) -> bool:
    return all((out / row["audio"]).is_file() for row in rows if row["audio"])


def _of_clip(work: Work, clip: Piece, words: list[Word]) -> Row:
    own = words[clip.words.start : clip.words.stop]
    names = Counter(work.recording.cues[word.cues.start].speaker for word in own if work.recording.cues)
    speech = [work.phrases[at][2:] for at in clip.phrases]
    row = _row(work.span(clip.phrases), text_of(own), clip.reason, clip.detail)
    return row | {"speech": speech, "label": max(names, key=names.__getitem__, default="")}


def _pauses(work: Work) -> Iterator[Row]:
    times = [0.0, *(time for phrase in work.phrases for time in phrase[:2]), work.seconds]
    for start, end in zip(times[::2], times[1::2], strict=True):
        if end - start > _NO_SPEECH:
            yield _row((start, end), "", "no_speech", "it holds silence, noise or music")


def _unspoken(clips: Sequence[Piece], words: list[Word]) -> Iterator[Row]:
    spoken = {at for clip in clips for at in clip.words}
    for is_spoken, run in groupby(range(len(words)), spoken.__contains__):
        if not is_spoken:
            yield _row(None, text_of([words[at] for at in run]), "not_spoken", "this text was not heard")


def _written(work: Work, rows: list[Row], out: Path) -> list[Row]:
    """Rejected clips get a file too, so that they can be heard."""
    longest, name = work.settings.max_seconds, work.recording.name
    spans = [
        (start, min(end, start + longest) if row["reason"] else end)
        for row in rows
        for start, end in [(row["source_start"], row["source_end"])]
    ]

    def measured(some: range, clips: list[tuple[np.ndarray, int]]) -> list[Row]:
        found = []
        for at, (samples, rate) in zip(some, clips, strict=True):
            start, end = (round(time * 1000) for time in spans[at])
            folder = f"{name}-{work.recording.key[:6]}" if work.seconds > longest else work.recording.key[:2]
            audio = f"clips/{folder}/{name}_{start:08d}-{end:08d}.flac"
            wav = levelled(samples, rate)
            write_audio(out / audio, wav, rate)
            figures = (
                {} if rows[at]["reason"] else _figures(work, rows[at], samples, at_16k((wav.numpy(), rate)))
            )
            found.append({"audio": audio, **figures})
        return found

    def about(some: range) -> Any:
        return name, work.settings.speaker_weights, longest, [bool(rows[at]["reason"]) for at in some]

    results = work.each("cutting", spans, about, measured, lambda found: _exist(found, out))
    return [row | result for row, result in zip(rows, results, strict=True)]


def _figures(work: Work, row: Row, samples: np.ndarray, wav: torch.Tensor) -> Row:
    """`voices` (n, D) has the embedding of each stretch of the clip's speech."""
    spans = ((round((time - row["source_start"]) * RATE) for time in span) for span in row["speech"])
    speech = torch.cat([wav[start:end] for start, end in spans])
    parts = speech.tensor_split(max(math.floor(len(speech) / RATE / _VOICE_WINDOW + 0.25), 1))
    padded = torch.nn.utils.rnn.pad_sequence(list(parts), batch_first=True)
    is_telling = len(speech) >= TELLING * RATE  # DistillMOS rates any single word low.
    middle = max(len(wav) - _JUDGED, 0) // 2
    return {
        "clipped": is_clipped(samples),
        "snr": signal_to_noise(wav.numpy(), RATE),
        "mos": work.models.naturalness(wav[middle : middle + _JUDGED]) if is_telling else None,
        "speech_seconds": len(speech) / RATE,
        "voices": work.models.encoder.embed(padded, list(map(len, parts))).cpu().half(),
    }
