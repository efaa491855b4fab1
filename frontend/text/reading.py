"""From a text as it is written to the string of symbols that a model is given: its reading."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from .languages import LANGUAGES
from .phonemes import espeak_version, phonemize, voice_for
from .spelling import spell_out

#: Of the rules in this package that decide a reading.
VERSION = 1
#: The symbols that take the silence before and after an utterance.
START, END = "⟨", "⟩"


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
        language = self.languages.get(language, language) or self.language
        if self.phonemes:
            language = voice_for(language)
        # Where there is no table of words, espeak-ng reads figures better than num2words alone.
        if self.normalize and (not self.phonemes or language.partition("-")[0] in LANGUAGES):
            text = spell_out(text, language)
        if self.phonemes:
            text = phonemize(text, language)
        return f"{START}{text}{END}" if self.edges and text else text

    def versions(self) -> dict[str, Any]:
        """Of what decides a reading besides these settings."""
        return {"rules": VERSION, **({"espeak": espeak_version()} if self.phonemes else {})}
