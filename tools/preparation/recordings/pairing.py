"""This module pairs a recording's phrases with words: those of its text, or those of a transcript."""

import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from lockstep.frontend.recordings.cues import Cue
from lockstep.frontend.recordings.matching import Piece, match_heard, match_times
from lockstep.frontend.recordings.pauses import Phrase
from lockstep.frontend.recordings.tags import tagged_edges, without_tags
from lockstep.frontend.recordings.words import Word, tagged_gaps, text_of, words_of
from lockstep.frontend.text.chinese import in_one_script

from ...core.errors import UsageError
from .asr import Transcript, greedy_letters, mismatch
from .work import Work, at_16k

# A word is wrong if the first ASR model has a mismatch there, and Whisper prefers another word too.
_SURE, _SURE_AT_AN_EDGE = 5.0, 2.0  # mismatches that need no second check; Whisper overlooks a lost end
_MOST_REGRET = {True: 2.0, False: 5.0}  # nats, by whether the first model was the CTC aligner
TAG_REACH = 1.0  # seconds from its word, within which a tag's sound starts
_LONGEST_SOUND = 3.0
_UNSURE = -0.7  # the mean log-probability of a phrase's tokens
_SLOWEST, _FASTEST = 4.0, 32.0  # letters a second; speech has about 14


def paired(work: Work, language: str) -> tuple[list[Piece], list[Word]]:
    """Return pieces that cover all phrases. Those without a `reason` have the right words."""
    recording, phrases = work.recording, work.phrases
    if not recording.cues:
        return _transcribed(work, language)
    words = words_of(recording.cues, language)
    # A short clip stays whole, with all of its text.
    is_clip = work.seconds <= work.settings.max_seconds and not recording.cues[0].is_timed
    whole = [Piece(range(len(phrases)), range(len(words)))]
    if work.settings.trust_text:
        if not is_clip and not recording.cues[0].is_timed:
            raise UsageError(
                f"{recording.clip.name} lasts {work.seconds:.0f} s, and its text has no times to cut by. "
                "Leave --trust_text out, or raise --max_seconds."
            )
        pieces = whole if is_clip else match_times(phrases, recording.cues, words)
        pieces = _with_tagged_sounds(pieces, phrases, words)
        return [_if_wordless(piece, "no subtitle lies over it") for piece in pieces], words
    if language == "en":
        heard = list(map(greedy_letters, _emissions(work)))
    else:
        heard = [_letters(each.text, language) for each in _transcripts(work, language)]
    pieces = whole if is_clip else match_heard(heard, words)
    pieces = _checked(work, _with_tagged_sounds(pieces, phrases, words), words, heard, language)
    return [_if_wordless(piece, "the text has nothing like it") for piece in pieces], words


def _with_tagged_sounds(pieces: list[Piece], phrases: Sequence[Phrase], words: list[Word]) -> list[Piece]:
    """Join a short phrase without words, such as a laugh, to the neighbour that has a tag on that side."""

    def belongs(sound: Piece, piece: Piece) -> bool:
        if sound.words or not piece.words or len(sound.phrases) > 1:
            return False
        own, is_after = phrases[sound.phrases.start], sound.phrases.start > piece.phrases.start
        before, after = (phrases[piece.phrases[-1]], own) if is_after else (own, phrases[piece.phrases[0]])
        is_near = after.speech_start - before.speech_end < TAG_REACH and own.end - own.start < _LONGEST_SOUND
        return is_near and tagged_edges(words[piece.words[-1 if is_after else 0]].text)[is_after]

    joined: list[Piece] = []
    has_grown = False
    for piece in pieces:
        if joined and not has_grown and belongs(piece, joined[-1]):
            joined[-1], has_grown = joined[-1].joined(piece), True
            continue
        if joined and belongs(joined[-1], piece):
            piece = joined.pop().joined(piece)
        joined.append(piece)
        has_grown = False
    return joined


def _if_wordless(piece: Piece, detail: str) -> Piece:
    return piece if piece.words else replace(piece, reason="not_in_text", detail=detail)


def _letters(text: str, language: str) -> str:
    return "".join(word.letters for word in words_of([Cue(text)], language))


def _emissions(work: Work) -> Iterator[Tensor]:
    return work.each(
        "recognising",
        [phrase[:2] for phrase in work.phrases],
        lambda _: work.models.aligner_key,
        lambda _, clips: work.models.aligner.emissions(list(map(at_16k, clips))),
    )


def _transcripts(work: Work, language: str) -> list[Transcript]:
    """Transcribe each phrase, and once more where Whisper has skipped a sentence or fallen into a loop.

    The words of a phrase that got none may have gone to one close by, so that is transcribed again alone.
    """

    def transcribe(numbers: Sequence[int], task: str) -> Iterator[Transcript]:
        found: Iterator[Any] = work.each(
            task,
            [work.phrases[at][:2] for at in numbers],
            lambda _: (work.models.asr_key, language),
            lambda _, clips: list(
                map(tuple, work.models.transcriber.transcribe(list(map(at_16k, clips)), language))
            ),
        )
        return (Transcript(*each) for each in found)

    heard = list(transcribe(range(len(work.phrases)), "transcribing"))
    wordless = {at for at, each in enumerate(heard) if not _letters(each.text, language)}
    again = [at for at, each in enumerate(heard) if _fault(work, at, each, language)]
    for at, each in zip(
        again, transcribe(again, "transcribing again") if len(heard) > len(again) else (), strict=False
    ):
        if not _fault(work, at, each, language):
            heard[at] = each
    close = [{at, at + 1} for at, (one, two) in enumerate(pairwise(work.phrases)) if two.start <= one.end]
    beside = sorted({at for pair in close if pair & wordless for at in pair - wordless})
    for at, each in zip(beside, transcribe(beside, "transcribing apart"), strict=True):
        heard[at] = each
    return heard


def _fault(work: Work, phrase: int, heard: Transcript, language: str) -> str:
    letters = len(_letters(heard.text, language))
    seconds = work.phrases[phrase].speech_end - work.phrases[phrase].speech_start
    if not letters:
        return "the recogniser heard no words"
    if not _SLOWEST * (seconds - 0.6) <= letters <= _FASTEST * (seconds + 0.2):
        return f"the recogniser wrote {letters} letters for {seconds:.1f} s of sound"
    return "the recogniser was unsure of its words" if heard.log_probability < _UNSURE else ""


def _transcribed(work: Work, language: str) -> tuple[list[Piece], list[Word]]:
    heard = _transcripts(work, language)
    cues = [Cue(in_one_script(without_tags(each.text), language)) for each in heard]
    words = words_of(cues, language, lines=False)
    firsts, stops = [word.cues.start for word in words], [word.cues.stop for word in words]
    pieces: list[Piece] = []
    for at, each in enumerate(heard):
        own = range(bisect_right(stops, at), bisect_right(firsts, at))
        fault = _fault(work, at, each, language) or ("" if own else "the recogniser heard no words")
        uncertainty = each.log_probability / _UNSURE
        pieces.append(Piece(range(at, at + 1), own, "unsure" * bool(fault), fault, uncertainty))
        if len(pieces) > 1 and pieces[-2].touches(pieces[-1]):  # A price is one word, and may hold a pause.
            pieces[-2:] = [pieces[-2].joined(pieces[-1])]
    if language == "en":  # Whisper is sure of many of its mistakes, which a second model does not share.
        for at, found in enumerate(_ctc_mismatches(work, pieces, words)):
            pieces[at] = replace(pieces[at], uncertainty=pieces[at].uncertainty + float(found.max(initial=0)))
    return pieces, words


def _ctc_mismatches(work: Work, pieces: Sequence[Piece], words: list[Word]) -> list[np.ndarray]:
    """Return the CTC aligner's mismatch for each word of each piece. The pieces cover all phrases."""
    emissions, found = _emissions(work), []
    for piece in pieces:
        scores, own = list(islice(emissions, len(piece.phrases))), words[piece.words.start : piece.words.stop]
        found.append(mismatch(torch.cat(scores), own) if own else np.zeros(0))
    return found


def _checked(
    work: Work, pieces: list[Piece], words: list[Word], heard: list[str], language: str
) -> list[Piece]:
    def words_in(piece: Piece) -> list[Word]:
        return words[piece.words.start : piece.words.stop]

    mismatches: dict[int, np.ndarray] = {}
    if language == "en":
        of_pieces = _ctc_mismatches(work, pieces, words)
    else:
        of_pieces = [_misheard("".join(heard[at] for at in each.phrases), words_in(each)) for each in pieces]
    for at, found in enumerate(of_pieces):
        pieces[at] = replace(pieces[at], uncertainty=float(found.max(initial=0)))
        if found.max(initial=0) > 1:
            mismatches[at] = found
    # Whisper hears 30 s at most, and what is longer gives no clip anyway.
    asked = [
        at
        for at in mismatches
        if np.diff(work.span(pieces[at].phrases))[0] < 29 and mismatches[at].min() < math.inf
    ]
    texts = [words_in(pieces[at]) for at in asked]
    regrets = work.each(
        "checking",
        [work.span(pieces[at].phrases) for at in asked],
        lambda some: (work.models.asr_key, language, [text_of(texts[at]) for at in some]),
        lambda some, clips: work.models.transcriber.word_regrets(
            list(map(at_16k, clips)), texts[some.start : some.stop], language
        ),
    )
    second = dict(zip(asked, regrets, strict=True))
    for at, first in mismatches.items():
        wrong = first > 1
        if at in second:  # An added or a missing word shows at its neighbours.
            sure = np.full(len(first), _SURE)
            sure[[0, -1]] = _SURE_AT_AN_EDGE
            nearby = np.convolve(second[at], np.ones(3))[1:-1]
            wrong &= (nearby > _MOST_REGRET[language == "en"]) | (first > sure)
        if wrong.any():
            word = words_in(pieces[at])[int(np.where(wrong, first, 0).argmax())].text.strip()
            pieces[at] = replace(
                pieces[at], reason="text_differs", detail=f"the speech differs near {word!r}"
            )
    return pieces


def _misheard(heard: str, words: Sequence[Word]) -> np.ndarray:
    """Return a mismatch for each word that a transcript has wrong in three letters, or over a quarter.

    A word with none of its letters gets a higher one, which settles it at a clip's edge.
    """
    ends = list(accumulate(len(word.letters) for word in words))
    errors, unheard = np.zeros((2, len(words)))
    tagged = {end for end, is_tagged in zip([0, *ends], tagged_gaps(words), strict=True) if is_tagged}
    for edit in Levenshtein.editops("".join(word.letters for word in words), heard) if words else ():
        if edit.tag == "insert" and edit.src_pos in tagged:
            continue
        errors[at := min(bisect_right(ends, edit.src_pos), len(words) - 1)] += 1
        unheard[at] += edit.tag != "insert"
    sizes = np.diff([0, *ends])
    return (errors > np.minimum(sizes / 4, 2)) * np.where((unheard < sizes) | (sizes == 0), 1.5, 3.0)
