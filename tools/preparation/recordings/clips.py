"""This module cuts a recording into clips, writes their files, and makes a row of metrics for each."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.audio import write_audio
from lockstep.frontend.errors import BadClip
from lockstep.frontend.levels import is_clipped, levelled, signal_to_noise, sounding
from lockstep.frontend.recordings.cutting import cut
from lockstep.frontend.recordings.matching import Piece
from lockstep.frontend.recordings.tags import tagged_edges
from lockstep.frontend.recordings.words import Word, text_of
from lockstep.frontend.speaker.clustering import TELLING, Voice
from lockstep.frontend.speaker.encoder import RATE

from ...scoring.naturalness import WINDOW
from .folder import note_clip
from .pairing import TAG_REACH, paired
from .rows import Row
from .work import Span, Work, at_16k

REVISION = 2  # Raise it when a recording is cut or filtered differently.
_NO_SPEECH = 3.0  # seconds; a longer pause is reported, with its beginning to hear
_VOICE_WINDOW = 1.5  # seconds of speech that tell a voice


def language_of(work: Work) -> str:
    """Detect the language in phrases from all over, since an opening is often music or an announcer."""
    spans = [phrase[:2] for phrase in work.phrases[:: len(work.phrases) // 8 + 1]]
    return work.cached(
        ("language", work.models.asr_key),
        lambda: work.models.transcriber.language_of(list(map(at_16k, work.recording.read(spans)))),
    )


def rows_of(work: Work, language: Callable[[], str], out: Path) -> list[Row]:
    """Return a recording's rows, or one rejected row if it is faulty. `language` is called for speech."""
    recording = work.recording

    def rows(code: str) -> list[Row]:
        if not work.seconds:
            raise BadClip("empty_audio", f"{recording.clip.name} holds no samples")
        if not work.phrases:
            return _written(
                work, [_row((0.0, work.seconds), "", "no_speech", "no speech was found in it")], out
            )
        pieces, words = paired(work, code)
        voices = _voices(work, [piece for piece in pieces if not piece.reason])
        clips = cut(pieces, work.phrases, words, work.settings.max_seconds, voices)
        spoken = [_of_clip(work, clip, words, voices) | {"language": code} for clip in clips]
        timed = sorted([*spoken, *_pauses(work)], key=lambda row: row["source_start"])
        return [*_written(work, timed, out), *_unspoken(clips, words)]

    try:
        if recording.fault:
            raise recording.fault
        code = language() if work.phrases else ""
        about = "rows", REVISION, work.models.key, recording.name, recording.cues, code
        return work.cached(about, lambda: rows(code), lambda rows: _exist(rows, out))
    except BadClip as fault:
        return [_row(None, recording.clip.text, fault.reason, fault.detail) | {"is_fault": recording.is_file}]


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


def _voices(work: Work, pieces: list[Piece]) -> dict[int, Voice]:
    """Return each piece's speaker embeddings, by its first phrase."""

    def embedded(some: range, clips: list[tuple[np.ndarray, int]]) -> list[tuple[Tensor, Tensor]]:
        parts = []
        for at, wav in zip(some, map(at_16k, clips), strict=True):
            own = [work.phrases[each] for each in pieces[at].phrases]
            spans = ((round((time - own[0].start) * RATE) for time in phrase[2:]) for phrase in own)
            speech = torch.cat([wav[start:end] for start, end in spans]) / wav.abs().max().clamp(min=1e-6)
            parts.append(speech.tensor_split(max(math.floor(len(speech) / RATE / _VOICE_WINDOW + 0.25), 1)))
        vectors = work.models.encoder.embed_clips([part for own in parts for part in own]).cpu()
        return [
            (own_vectors.clone(), torch.tensor(list(map(len, own))) / RATE)
            for own_vectors, own in zip(vectors.split(list(map(len, parts))), parts, strict=True)
        ]

    spans, weights = [work.span(piece.phrases) for piece in pieces], work.models.encoder_key
    results = zip(pieces, work.each("embedding speakers", spans, lambda _: weights, embedded), strict=True)
    return {piece.phrases.start: Voice(*(each.numpy() for each in found)) for piece, found in results}


def _of_clip(work: Work, clip: Piece, words: list[Word], voices: dict[int, Voice]) -> Row:
    own = words[clip.words.start : clip.words.stop]
    row = _row(work.span(clip.phrases), text_of(own), clip.reason, clip.detail)
    row |= {"uncertainty": clip.uncertainty, "is_transcribed": not work.recording.cues}
    if clip.reason:
        return row
    row["source_start"], row["source_end"] = _with_room_for_tags(work, clip, row["text"])
    names = Counter(work.recording.cues[word.cues.start].speaker for word in own if work.recording.cues)
    voice = Voice.joined([voices[at] for at in clip.phrases if at in voices])
    return row | {
        "voice": tuple(map(torch.from_numpy, voice)),
        "label": max(names, key=names.__getitem__, default=""),
    }


def _with_room_for_tags(work: Work, clip: Piece, text: str) -> Span:
    """Return a clip's span, with more of the pause where a tag stands. A breath is no speech to the VAD."""
    (start, end), (first, last), phrases = work.span(clip.phrases), tagged_edges(text), work.phrases
    reach = min(TAG_REACH, (work.settings.max_seconds - (end - start)) / 2)
    earliest = (phrases[clip.phrases.start - 1].end + start) / 2 if clip.phrases.start else 0.0
    is_last = clip.phrases.stop == len(phrases)
    latest = work.seconds if is_last else (end + phrases[clip.phrases.stop].start) / 2
    return max(start - reach, earliest) if first else start, min(end + reach, latest) if last else end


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
    """Write the clips. Rejected ones get a file too, so that they can be heard."""
    longest, name = work.settings.max_seconds, work.recording.name
    spans = [
        (start, min(end, start + longest) if row["reason"] else end)
        for row in rows
        for start, end in [(row["source_start"], row["source_end"])]
    ]

    def measured(some: range, clips: list[tuple[np.ndarray, int]]) -> list[Row]:
        found: list[Row] = []
        rated: list[tuple[Row, Tensor]] = []
        for at, (samples, rate) in zip(some, clips, strict=True):
            kept = slice(0, len(samples)) if rows[at]["reason"] else sounding(samples, rate)
            start, end = (round((spans[at][0] + edge / rate) * 1000) for edge in (kept.start, kept.stop))
            folder = f"{name}-{work.recording.key[:6]}" if work.seconds > longest else work.recording.key[:2]
            audio = f"clips/{folder}/{name}_{start:08d}-{end:08d}.flac"
            wav = levelled(samples, rate)
            if not (out / audio).exists():  # Its name says what it holds, and the user may have retouched it.
                write_audio(out / audio, wav[kept], rate)
                note_clip(out, audio)
            found.append({"audio": audio})
            if not rows[at]["reason"]:
                found[-1] |= {"source_start": start / 1000, "source_end": end / 1000}
                heard = at_16k((wav.numpy(), rate))
                snr = signal_to_noise(heard.numpy(), RATE)
                found[-1] |= {"clipped": is_clipped(samples), "snr": snr, "mos": None}
                if rows[at]["voice"][1].sum() >= TELLING:  # DistillMOS rates any single word low.
                    middle = max(len(heard) - WINDOW, 0) // 2
                    rated.append((found[-1], heard[middle : middle + WINDOW]))
        scores = work.models.naturalness([wav for _, wav in rated]) if rated else []
        for (row, _), score in zip(rated, scores, strict=True):
            row["mos"] = score
        return found

    def about(some: range) -> Any:
        return REVISION, name, longest, [bool(rows[at]["reason"]) for at in some]

    results = work.each("cutting", spans, about, measured, lambda found: _exist(found, out))
    return [row | result for row, result in zip(rows, results, strict=True)]
