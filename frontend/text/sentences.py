"""Cutting a long text into pieces of the kind that a model was trained on."""

import re
from collections.abc import Iterable

from .languages import ENGLISH, LANGUAGES

#: No piece is longer, unless the caller says so: about 15 seconds of English.
LONGEST = 250

_CLOSERS = "\"'”’»)\\]」』）"
# A run of marks is tried from its start only, or a long one would take its length squared.
_END = re.compile(rf"(?<![.!?…।؟])[.!?…।؟]+[{_CLOSERS}]*(?=\s)|[。！？]+[{_CLOSERS}]*|\n\s*\n")
_NEXT_LETTER, _ALPHANUMERIC = re.compile(r"\W*(\w?)"), re.compile(r"[^\W_]")
_PAUSES = (re.compile(r"[,;:–—](?=\s)|[，；：、]"), re.compile(r"\s"))
_REACH = 24  # characters on each side of a full stop that say what it is


def _ending_in(*words: str) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(words)})\.$")


def any_of(words: Iterable[str]) -> str:
    """A pattern for the longest of `words` that fits, in which their spaces may be left out."""
    return "|".join(re.escape(word).replace(r"\ ", " ?") for word in sorted(words, key=len, reverse=True))


_TITLES, _MONTHS, _OTHERS = (
    any_of(word for table in LANGUAGES.values() for word in getattr(table, kind))
    for kind in ("titles", "short_months", "abbreviations")
)
_TITLE = _ending_in("[A-HJ-Z]", "Jr", _TITLES)
_BEFORE_NUMBER = _ending_in("[Nn]os?", "pp?", "[Ff]ig", "[Vv]ol", "[Cc]h", _MONTHS)
_AMBIGUOUS = _ending_in(r"(?<![A-Za-z])\d*[AaPp]\.[Mm]", _OTHERS, _MONTHS)
_ROMAN_ORDINAL = _ending_in("[IVX]{2,6}")  # As in "Ludwig XIV. war".
_TWO_LETTERS = re.compile(r"(?<!\w)[a-z]\. (?:[A-Za-z]|ex|ej)\.")  # The first stop of "z. B."
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_CALENDAR = re.compile(
    rf"\s*(?:{'|'.join([*_DAYS.split(), *ENGLISH.months, *ENGLISH.short_months])}|[A-Z]{{2,4}})\b"
)
_GERMAN_MONTH = re.compile(rf"\s(?:{'|'.join([*LANGUAGES['de'].months, *LANGUAGES['de'].short_months])})\b")
#: After these, a number with a full stop is a German ordinal.
GERMAN_ARTICLES = r"\b(?<!I )(?i:der|die|das|den|dem|des|am|im|zum|zur|vom|beim)"
#: German nouns have capitals, so only these show that a sentence has ended with "Mio."
GERMAN_OPENING = re.compile(
    r"\s*$|\s(?:D(?:er|ie|as|ies|ann|och|amit)|E(?:r|s|ine?)|Sie|Wir|Ich|I[mn]|A[mb]|Aber)\b"
)
_GERMAN_SCALE = _ending_in("Mio", "Mrd", "Tsd")
_GERMAN_ORDINAL = re.compile(rf"{GERMAN_ARTICLES} \d{{1,3}}\.$")


def starts_sentence(text: str, at: int = 0) -> bool:
    """Whether what follows an abbreviation's full stop, from `at` on, is a new sentence or the text's end."""
    first = _NEXT_LETTER.match(text, at)
    if text.startswith(tuple(",;:!?."), at) or first is None:
        return False
    return not first[1] or (first[1].isupper() and not _CALENDAR.match(text, at))


def _goes_on(before: str, rest: str) -> bool:
    """Whether the full stop that `before` ends in belongs to an abbreviation inside a sentence."""
    return bool(
        _TITLE.search(before)
        or (_BEFORE_NUMBER.search(before) and rest.lstrip()[:1].isdigit())
        or (_ROMAN_ORDINAL.search(before) and rest.lstrip()[:1].islower())
        or (_AMBIGUOUS.search(before) and not starts_sentence(rest))
        or _TWO_LETTERS.match(before[-3:] + rest, len(before[-3:]) - 2)
        or _GERMAN_ORDINAL.search(before)
        or (_GERMAN_SCALE.search(before) and not GERMAN_OPENING.match(rest))
        or (re.search(r"(?<!\S)\d\d?\.$", before) and _GERMAN_MONTH.match(rest))
    )


def split_sentences(text: str, longest: float = LONGEST) -> list[str]:
    """The sentences of `text`. Nothing but white space is lost, and no piece is empty."""
    pieces, start, letter = [], 0, _ALPHANUMERIC.search(text)
    for end in _END.finditer(text):
        at = end.end()
        if letter is None or letter.start() >= at:  # Marks alone are no sentence.
            continue
        if end.group() != "." or not _goes_on(text[max(start, at - _REACH) : at], text[at : at + _REACH]):
            pieces.append(text[start:at])
            start, letter = at, _ALPHANUMERIC.search(text, at)
    rest = text[start:]
    if pieces and letter is None:
        rest = pieces.pop() + rest
    return [part for piece in [*pieces, rest] for part in shorten(" ".join(piece.split()), longest) if part]


def shorten(sentence: str, longest: float) -> list[str]:
    """Cut at the comma nearest the middle, else at such a space, else in the middle."""
    if len(sentence) <= longest:
        return [sentence]
    middle = cut = len(sentence) // 2
    for pause in _PAUSES:
        if places := [found.end() for found in pause.finditer(sentence, middle // 4, middle * 7 // 4)]:
            cut = min(places, key=lambda place: abs(place - middle))
            break
    return shorten(sentence[:cut].strip(), longest) + shorten(sentence[cut:].strip(), longest)
