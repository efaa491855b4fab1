"""Cutting a long text into pieces of the kind that a model was trained on."""

import re

#: No piece is longer, unless the caller says so: about 15 seconds of English.
LONGEST = 250

_CLOSERS = "\"'”’»)\\]」』）"
_END = re.compile(rf"[.!?…।؟]+[{_CLOSERS}]*(?=\s)|[。！？]+[{_CLOSERS}]*|\n\s*\n")
_ABBREVIATION = re.compile(r"(?<!\w)(?:[A-HJ-Z]|Mrs?|Ms|Dr|Prof|St|Jr|Sr|vs|e\.g|i\.e)\.$")
_PAUSES = (re.compile(r"[,;:–—](?=\s)|[，；：、]"), re.compile(r"\s"))


def split_sentences(text: str, longest: int = LONGEST) -> list[str]:
    """The sentences of `text`. Nothing but white space is lost, and no piece is empty."""
    pieces, start = [], 0
    for end in _END.finditer(text):
        sentence = text[start : end.end()]
        goes_on = end.group() == "." and _ABBREVIATION.search(sentence)
        if not goes_on and any(character.isalnum() for character in sentence):
            pieces.append(sentence)
            start = end.end()
    rest = text[start:]
    if pieces and not any(character.isalnum() for character in rest):
        rest = pieces.pop() + rest
    return [part for piece in [*pieces, rest] for part in _shorten(" ".join(piece.split()), longest) if part]


def _shorten(sentence: str, longest: int) -> list[str]:
    """Cut at the comma nearest the middle, else at such a space, else in the middle."""
    if len(sentence) <= longest:
        return [sentence]
    middle = cut = len(sentence) // 2
    for pause in _PAUSES:
        if places := [found.end() for found in pause.finditer(sentence, middle // 4, middle * 7 // 4)]:
            cut = min(places, key=lambda place: abs(place - middle))
            break
    return _shorten(sentence[:cut].strip(), longest) + _shorten(sentence[cut:].strip(), longest)
