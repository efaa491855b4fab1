"""This module prepares a text for synthesis: it cuts it into sentences, and gives each its token ids."""

import math
from operator import methodcaller
from typing import NamedTuple

from .markup import MARKS, between, without_markup
from .normalization import END, START, TextNormalizer
from .phonemes import signs_in
from .sentences import LONGEST, shorten, split_sentences, spoken_length
from .vocabulary import UNKNOWN, Vocabulary, clean_text

PAUSE_SECONDS = 0.2  # of silence between two sentences


class Piece(NamedTuple):
    text: str
    #: Without unknown symbols, since training has never seen their id. Empty if nothing else is left.
    ids: list[int]
    unknown: list[str]


def pieces_of(
    vocabulary: Vocabulary, text: str, language: str = "", longest: int | None = LONGEST
) -> list[Piece]:
    """Return a piece for each sentence, and several for one with over `longest` characters.

    This raises `Unreadable`, unless `longest` is None. That is for a corpus's own text, and gives one piece.
    """
    normalizer = vocabulary.normalizer
    if normalizer.normalize or (
        vocabulary.kind == "characters" and MARKS.intersection(text) - {*vocabulary.symbols}
    ):
        text = without_markup(text)  # Before the cuts, since an emphasis may span sentences.
    whole = longest is None or (vocabulary.kind == "tokens" and len(text.split()) <= longest)
    limit = math.inf if whole or longest is None else longest
    pieces = []
    for sentence in [text] if whole else split_sentences(text, math.inf):
        sentence = clean_text(sentence)
        # Spelt out first, so that a cut goes by what is said, and never through a time or a date.
        spelt = _normalizer_for(vocabulary, sentence).verbalized(sentence, language)
        for piece in shorten(spelt, limit, spoken_length):
            mute = [] if longest is None else normalizer.unspoken_signs(piece, language)
            blanked = methodcaller("translate", dict.fromkeys(map(ord, mute), " "))
            said = between(normalizer.tags, piece, blanked)
            symbols = vocabulary.adapted(normalizer.phonemized(said, language))
            ids = [index for index in vocabulary.encode_normalized(symbols) if index > UNKNOWN]
            audible = any(vocabulary.symbol(index).strip(f" ▁Ġ{START}{END}") for index in ids)
            unknown = mute + vocabulary.unknown_in_normalized(symbols)
            pieces.append(Piece(piece, ids if audible else [], unknown))
    return pieces


def _normalizer_for(vocabulary: Vocabulary, sentence: str) -> TextNormalizer:
    """Return the normaliser to use. A model trained without one gets words for the signs that it lacks."""
    figures = {*filter(str.isdigit, sentence), *signs_in(sentence)}
    if vocabulary.kind == "characters" and not figures.issubset(vocabulary.symbols):
        return vocabulary.normalizer.model_copy(update={"normalize": True})
    return vocabulary.normalizer
