"""A text as words that can be compared with what was heard, and how firmly each is parted from the next."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import NamedTuple

from anyascii import anyascii
from rapidfuzz.distance import Indel

from ..text.markup import HAN
from ..text.sentences import split_sentences
from ..text.spelling import spell_out
from .scripts import Cue

#: The scripts that put no spaces between words: Han, kana, Thai, Lao, Myanmar and Khmer.
UNSPACED = f"{HAN}\u3005\u3040-\u30ff\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_WORD = re.compile(
    rf"\W*(?:[{UNSPACED}][^\w\s“‘「『（《]*|[^\s{UNSPACED}—–]+[—–]*)(?:\s*[^\w\s]+(?=\s|$))*\s*"
)
_TOUCHING = re.compile(rf"[{UNSPACED}，。！？；：、]")
_CLAUSE_END = re.compile(r"[,;:–—，；：、][\W_]*$")
_PASSAGE = 2000  # characters that are spelt and compared at a time


class Break(IntEnum):
    NONE = 0
    CLAUSE = 1
    LINE = 2
    SENTENCE = 3


class Word(NamedTuple):
    """Several written words are one here if they are read together, as `$3 million` is."""

    text: str  # as it is written, with the space after it
    letters: str
    after: Break
    cues: range  # those that it stands in


def letters_of(spelt: str) -> str:
    """Lower-case Latin letters. Homophones in Chinese, and its two ways of writing, give the same ones."""
    return re.sub("[^a-z0-9]", "", anyascii("".join(filter(_is_sound, spelt))).lower())


def _is_sound(character: str) -> bool:
    return character.isalnum() or "\u0900" <= character <= "\u109f"  # Indic vowels are marks.


def text_of(words: Sequence[Word]) -> str:
    return "".join(word.text for word in words).strip()


def words_of(cues: Sequence[Cue], language: str, lines: bool = True) -> list[Word]:
    """Without `lines`, the end of a cue is no break."""
    texts = [" ".join(cue.text.split()) for cue in cues]
    texts = [
        text + " " * bool(text and not (_TOUCHING.match(text[-1:]) and _TOUCHING.match(following[:1])))
        for text, following in zip(texts, [*texts[1:], ""], strict=False)
    ]
    whole, ends = "".join(texts), list(accumulate(map(len, texts)))
    are_lines = lines and whole.count(" ") + len(_TOUCHING.findall(whole)) > 1.5 * len(
        cues
    )  # not single words
    is_punctuated = len(re.findall("[.!?。！？।؟]", whole)) > len(whole) / 400
    breaks = {len(whole): Break.SENTENCE}
    for cue, end, following in zip(cues, ends, cues[1:], strict=False):
        if cue.ends_paragraph or cue.speaker != following.speaker:
            breaks[end] = Break.SENTENCE
        elif are_lines:
            breaks[end] = Break.LINE if is_punctuated else Break.SENTENCE
    words: list[Word] = []
    at = 0
    for sentence in split_sentences(whole, float("inf")):
        at = whole.index(sentence, at)
        written = _WORD.findall(whole[at : at + len(sentence) + (whole[at + len(sentence) :][:1] == " ")])
        for text, letters in _read(written, language):
            own_cues = range(bisect_right(ends, at), bisect_right(ends, at + len(text.rstrip()) - 1) + 1)
            at += len(text)
            own = Break.LINE if text.rstrip().endswith(")") or whole.startswith("(", at) else Break.NONE
            after = max(breaks.get(at, own), Break(bool(_CLAUSE_END.search(text))))
            if letters or not words:
                words.append(Word(text, letters, after, own_cues))
            else:
                words[-1] = words[-1]._replace(text=words[-1].text + text, after=max(after, words[-1].after))
        if words:
            words[-1] = words[-1]._replace(after=Break.SENTENCE)
    return words


def _read(written: list[str], language: str) -> Iterator[tuple[str, str]]:
    """Each word with its letters as they are spoken. A figure is spelt in its context."""
    for first in range(0, len(written), _PASSAGE):
        part = written[first : first + _PASSAGE]
        spoken = list(map(letters_of, _WORD.findall(spell_out("".join(part), language))))
        text, letters = "", ""
        for edit in [*Indel.opcodes(list(map(letters_of, part)), spoken), None]:
            if edit is not None and edit.tag != "equal":
                text += "".join(part[edit.src_start : edit.src_end])
                letters += "".join(spoken[edit.dest_start : edit.dest_end])
                continue
            pairs = (
                []
                if edit is None
                else list(zip(part[edit.src_start : edit.src_end], spoken[edit.dest_start :], strict=False))
            )
            if text or letters and not pairs:
                yield text, letters
            elif letters:
                pairs[0] = (pairs[0][0], letters + pairs[0][1])
            yield from pairs
            text, letters = "", ""
