"""This module finds which words of a script each phrase says, by a transcript or by the subtitles' times."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Levenshtein

from .cues import Cue
from .pauses import Phrase
from .words import Break, Word

_GRAM = 6  # letters that have to agree to anchor the two texts
_REACH = 8  # letters by which the first guess of an edge may be off
_MISHEARD = 0.45  # the share of letters above which a phrase is other speech
_FEW = 12  # letters of the script that a recogniser may miss at an edge
_SLURRED = 30  # letters at a sentence's edge that may have been said too badly to be matched
_COMMON = 30  # places of a run of letters that are looked at
_OFF_SECONDS = 0.6  # by which a subtitle's time may miss its pause
_SHORT_WORD = 0.2  # seconds


@dataclass(frozen=True)
class Piece:
    """A piece is some phrases with their words. One that cannot be used has a `reason`."""

    phrases: range
    words: range = range(0)
    reason: str = ""
    detail: str = ""
    #: It grows from 0 with the chance of a wrong word. Right words seldom reach 1.
    uncertainty: float = 0.0

    def touches(self, later: "Piece") -> bool:
        """Return whether the two share a phrase or a word."""
        shares_word = bool(self.words and later.words) and later.words.start < self.words.stop
        return shares_word or later.phrases.start < self.phrases.stop

    def joined(self, later: "Piece") -> "Piece":
        both = [each for each in (self.words, later.words) if each] or [range(0)]
        words = range(both[0].start, both[-1].stop)
        phrases = range(
            min(self.phrases.start, later.phrases.start), max(self.phrases.stop, later.phrases.stop)
        )
        uncertainty = max(self.uncertainty, later.uncertainty)
        return replace(self if self.reason else later, phrases=phrases, words=words, uncertainty=uncertainty)


def match_heard(heard: Sequence[str], words: Sequence[Word]) -> list[Piece]:
    """Match by the letters heard in each phrase. All phrases come back in order; some may have no words."""
    script = _Script(words)
    pieces = [Piece(range(at, at + 1)) for at in range(len(heard))]
    # A passage may have been moved. Out of its order, a phrase has to fit better.
    for search, misheard in ((script.in_order, _MISHEARD), (script.anywhere, 0.3), (script.in_order, 0.3)):
        waiting = [at for at, piece in enumerate(pieces) if heard[at] and not piece.words]
        for at, guesses in search(waiting, heard):
            pieces[at] = replace(pieces[at], words=script.claim(heard[at], guesses, misheard))
    return _mended(pieces, heard, script)


class _Script:
    def __init__(self, words: Sequence[Word]) -> None:
        self.words, self.letters = words, "".join(word.letters for word in words)
        self.edges = [0, *accumulate(len(word.letters) for word in words)]
        self.free, self.grams = np.ones(len(self.letters), bool), _grams(self.letters)

    def letters_in(self, words: range) -> str:
        return self.letters[self.edges[words.start] : self.edges[words.stop]]

    def is_free(self, words: range) -> bool:
        return bool(self.free[self.edges[words.start] : self.edges[words.stop]].all())

    def take(self, words: range) -> range:
        self.free[self.edges[words.start] : self.edges[words.stop]] = False
        return words

    def break_at(self, edge: int) -> Break:
        return self.words[edge - 1].after if edge else Break.SENTENCE

    def in_order(self, waiting: list[int], heard: Sequence[str]) -> list[tuple[int, list[int]]]:
        """Return the letters of the script near which each phrase may start, with the surest phrase first."""
        places = np.flatnonzero(self.free[: len(self.grams)])
        said, written = _grams("".join(heard[at] for at in waiting)), self.grams[places]
        blocks = Levenshtein.opcodes(said.tolist(), written.tolist()).as_matching_blocks()
        # The starts of both texts are an anchor too.
        source = np.concatenate([[-1], *(np.arange(block.a, block.a + block.size) for block in blocks)])
        target = np.concatenate([[0], *(places[block.b : block.b + block.size] for block in blocks)])
        found, start = [], 0
        for at in waiting:
            first, last = np.searchsorted(source, [start, start + len(heard[at])])
            near = [(first + last) // 2] if last > first else [first - 1, min(first, len(source) - 1)]
            found.append((first - last, at, [int(target[each] + start - source[each]) for each in near]))
            start += len(heard[at])
        return [(at, guesses) for _, at, guesses in sorted(found)]

    def anywhere(self, waiting: list[int], heard: Sequence[str]) -> list[tuple[int, list[int]]]:
        """Return the same as `in_order`, but for each phrase by itself, by where its n-grams point."""
        places = np.flatnonzero(self.free[: len(self.grams)])
        places = places[np.argsort(self.grams[places], kind="stable")]
        written, found = self.grams[places], []
        for at in waiting:
            bounds = (np.searchsorted(written, _grams(heard[at]), side) for side in ("left", "right"))
            starts = [
                (place - offset) // _REACH
                for offset, (first, last) in enumerate(zip(*bounds, strict=True))
                for place in places[first : min(last, first + _COMMON)].tolist()
            ]
            if likeliest := Counter(starts).most_common(3):
                found.append((-likeliest[0][1], at, [start * _REACH for start, _ in likeliest]))
        return [(at, guesses) for _, at, guesses in sorted(found)]

    def claim(self, heard: str, guesses: list[int], misheard: float) -> range:
        """Take the free words near a guess that are most like `heard`, or none if none are like it."""
        options = []
        for guess in guesses:
            low = max(min(guess - len(heard) // 2 - 30, len(self.letters) - 1), 0)
            high = max(guess, low) + len(heard) * 3 // 2 + 30
            window = "".join(
                letter if free else "#"
                for letter, free in zip(self.letters[low:high], self.free[low:high], strict=True)
            )
            spot = fuzz.partial_ratio_alignment(heard, window)
            assert spot is not None
            # A text may repeat itself, so the place of the guess is tried as well as the best one.
            for start, end in {(low + spot.dest_start, low + spot.dest_end), (guess, guess + len(heard))}:
                for first, last in product(self._edges_near(start), self._edges_near(end)):
                    if first < last and self.is_free(words := range(first, last)):
                        letters = self.letters_in(words)
                        errors = Levenshtein.distance(heard, letters)
                        if errors <= misheard * max(len(heard), len(letters)):
                            firmness = self.break_at(first) + self.break_at(last)
                            distance = min(abs(self.edges[first] - guess) / 30, 2)
                            options.append((errors - 0.4 * firmness + distance, first, last))
        return self.take(range(*min(options)[1:])) if options else range(0)

    def _edges_near(self, letter: int) -> range:
        first = max(bisect_right(self.edges, letter - _REACH) - 1, 0)
        return range(first, min(bisect_left(self.edges, letter + _REACH) + 1, len(self.edges)))

    def completed(self, words: range) -> range:
        """Add the few free words that it takes to reach the ends of the line or the sentence."""

        def reached(edge: int, step: int) -> int:
            to = edge
            while self.break_at(to) < Break.LINE:
                to += step
                more = range(min(edge, to), max(edge, to))
                if not self.is_free(more) or len(self.letters_in(more)) > _SLURRED:
                    return edge
            return to

        return self.take(range(reached(words.start, -1), reached(words.stop, 1)))


def _grams(text: str) -> np.ndarray:
    """Return a number for each n-gram of letters."""
    letters = np.frombuffer(text.encode(), np.uint8)
    codes = np.zeros(max(len(letters) - _GRAM + 1, 0), np.int64)
    for at in range(_GRAM):
        codes = codes * 131 + letters[at : at + len(codes)]
    return codes


def _mended(pieces: list[Piece], heard: Sequence[str], script: _Script) -> list[Piece]:
    """Put back the words that were misheard beside a pause, and join phrases whose pause lies in a word.

    Each piece is checked against its speech afterwards, which catches a wrong repair.
    """

    def said(piece: Piece) -> str:
        return "".join(heard[at] for at in piece.phrases)

    def errors(piece: Piece) -> int:
        return Levenshtein.distance(said(piece), script.letters_in(piece.words))

    def belong_together(some: list[Piece]) -> bool:
        first, last = some[0], some[-1]
        gain = errors(first) + errors(last) - errors(first.joined(last))
        if first.words and last.words:
            gap = range(first.words.stop, last.words.start)
            if gap.start > gap.stop or not script.is_free(gap) or len(script.letters_in(gap)) > _FEW:
                return False
            if not gap and len(some) == 2:
                return gain > 1
            is_inside = all(script.break_at(edge) < Break.LINE for edge in (*gap, gap.stop))
            return is_inside and sum(map(errors, some[1:-1])) <= _FEW
        if len(some) > 2 or not (first.words or last.words):
            return False
        known, other = (first, last) if first.words else (last, first)
        # The other phrase may be a word at this edge, in which little or nothing was heard.
        rest = replace(known, words=known.words[:-1] if first.words else known.words[1:])
        letters = len(script.letters_in(known.words)) - len(script.letters_in(rest.words))
        is_missing = errors(rest) <= errors(known) - max(letters - 1, 1)
        return gain > max(errors(other) / 2, 1) or is_missing and errors(other) <= _FEW

    mended: list[Piece] = []
    for piece in pieces:
        mended.append(replace(piece, words=script.completed(piece.words)) if piece.words else piece)
        while len(mended) > 1:
            count = 3 if len(mended) > 2 and not mended[-2].words else 2
            if not (count := next((n for n in {2, count} if belong_together(mended[-n:])), 0)):
                break
            mended[-count:] = [mended[-count].joined(mended[-1])]
            script.take(mended[-1].words)
    return mended


def match_times(phrases: Sequence[Phrase], cues: Sequence[Cue], words: Sequence[Word]) -> list[Piece]:
    """Move each cue's start and end into the nearest pause, and join cues with no pause between them."""
    starts = np.array([phrase.speech_start for phrase in phrases])
    ends = np.array([phrase.speech_end for phrase in phrases])
    pauses = np.concatenate([[starts[0]], starts[1:] - ends[:-1], [ends[-1]]]).clip(max=0.5)

    def nearest(times: np.ndarray, time: float, pause: np.ndarray) -> tuple[int, bool]:
        """Return the best pause and whether it is near. A longer one beats one that is a little nearer."""
        at = int(np.argmin(abs(times - min(time, ends[-1])) - 0.6 * pause))
        return at, bool(abs(times[at] - min(time, ends[-1])) <= _OFF_SECONDS)

    def under_cue(cue: Cue) -> range:
        first, starts_there = nearest(starts, cue.start, pauses[:-1])
        last, ends_there = nearest(ends, cue.end, pauses[1:])
        first = first if starts_there else int(np.searchsorted(ends, cue.start))
        last = last if ends_there else int(np.searchsorted(starts, cue.end)) - 1
        if first > last and not (first == last + 1 and cue.end - cue.start < _OFF_SECONDS):
            return range(0)
        return range(min(first, last), max(first, last) + 1)

    def under_word(cue: Cue) -> range:
        """Return the phrase that is nearest to the word's middle. Only its start is known."""
        middle = cue.start + min(cue.end - cue.start, _SHORT_WORD) / 2
        distances = np.maximum(starts - middle, middle - ends)
        at = int(distances.argmin())
        return range(at, at + 1) if distances[at] <= _OFF_SECONDS else range(0)

    found: list[Piece] = []
    firsts, stops = [word.cues.start for word in words], [word.cues.stop for word in words]
    for number, cue in enumerate(cues):
        own = range(bisect_right(stops, number), bisect_right(firsts, number))
        if not own or not (spoken := under_word(cue) if cue.is_word else under_cue(cue)):
            continue
        found.append(Piece(spoken, own))
        while len(found) > 1 and found[-2].touches(found[-1]):
            found[-2:] = [found[-2].joined(found[-1])]
    taken = {at for piece in found for at in piece.phrases}
    rest = [Piece(range(at, at + 1)) for at in range(len(phrases)) if at not in taken]
    return sorted([*found, *rest], key=lambda piece: piece.phrases.start)
