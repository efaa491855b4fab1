"""From a text as it is written to the string of symbols that a model is given: its reading."""

import re
from typing import Any

from pydantic import BaseModel, ConfigDict

from .languages import LANGUAGES
from .phonemes import espeak_version, phonemize, voice_for
from .spelling import spell_out

#: Of the rules in this package that decide a reading.
VERSION = 1
#: The symbols that take the silence before and after an utterance.
START, END = "⟨", "⟩"
_LATIN, _OTHER_LETTER = re.compile("[A-Za-z]"), re.compile(r"(?![\x00-\u036f\u1e00-\u1eff])[^\W\d]")


class Reader(BaseModel):
    """The defaults leave a text as it is."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    phonemes: bool = False
    normalize: bool = False
    edges: bool = False
    language: str = "en-us"
    languages: dict[str, str] = {}

    @property
    def rewrites(self) -> bool:
        return self.phonemes or self.normalize or self.edges

    def read(self, text: str, language: str = "") -> str:
        """`language` is a row's label, if it has one. A text with nothing to say gives an empty string."""
        return self.sounded(self.spelt(text, language), language)

    def spelt(self, text: str, language: str = "") -> str:
        """The first half of `read`: figures and abbreviations as words."""
        if not self.normalize:
            return text
        code = self.code_of(language)
        has_table = code.partition("-")[0] in LANGUAGES
        # Where there is no table of words, espeak-ng reads figures better than num2words alone.
        if self.phonemes and not has_table:
            return text
        # A row without a label may be Chinese or Russian, and English words would not be what is said.
        return text if has_table and not self.phonemes and _is_not_latin(text) else spell_out(text, code)

    def sounded(self, text: str, language: str = "") -> str:
        """The second half of `read`: phonemes, and the symbols at the edges."""
        if self.phonemes:
            text = phonemize(text, self.code_of(language))
        return f"{START}{text}{END}" if self.edges and text else text

    def code_of(self, language: str) -> str:
        code = self.languages.get(language, language) or self.language
        return voice_for(code) if self.phonemes else code

    def versions(self) -> dict[str, Any]:
        """Of what decides a reading besides these settings."""
        return {"rules": VERSION, **({"espeak": espeak_version()} if self.phonemes else {})}


def _is_not_latin(text: str) -> bool:
    return (
        not text.isascii()
        and sum(map(str.isalpha, _OTHER_LETTER.findall(text))) > len(_LATIN.findall(text)) / 2
    )
