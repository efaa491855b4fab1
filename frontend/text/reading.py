"""From a text as it is written to the string of symbols that a model is given: its reading."""

import functools
import re
from contextlib import suppress
from importlib import metadata
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..errors import DataError
from . import japanese, mandarin
from .languages import LANGUAGES, base_of
from .markup import without_markup
from .phonemes import espeak_version, phonemize, unread, voice_for
from .spelling import spell_out

#: Of the rules in this package that decide a reading.
VERSION = 2
#: The symbols that take the silence before and after an utterance.
START, END = "⟨", "⟩"
#: The languages that have a phonemiser of their own.
PHONEMISERS: dict[str, Any] = {"zh": mandarin, "ja": japanese}
#: espeak-ng has voices for these, which lose their tones or vowels.
_MISREAD = {"th": "Thai", "my": "Burmese", "shn": "Shan"}
#: It guesses the vowels of these, unless they are written: a word of the language, and a vowel's mark.
_VOWELS = {"ar": ("[ء-ي]{3}", "[\u064b-\u0652]"), "he": ("[א-ת]{3}", "[\u05b0-\u05bc]")}
_LATIN, _OTHER_LETTER = re.compile("[A-Za-z]"), re.compile(r"(?![\x00-\u036f\u1e00-\u1eff])[^\W\d]")


class Unreadable(DataError):
    """One text would be read wrongly."""


class Reader(BaseModel):
    """The defaults leave a text as it is."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    phonemes: bool = False
    normalize: bool = False
    edges: bool = False
    language: str = "en-us"
    languages: dict[str, str] = {}
    #: The languages that a model has learnt from espeak-ng, which it keeps even if it reads them badly.
    espeak_languages: list[str] = []

    @property
    def rewrites(self) -> bool:
        return self.phonemes or self.normalize or self.edges

    def read(self, text: str, language: str = "") -> str:
        """`language` is a row's label, if it has one. A text with nothing to say gives an empty string."""
        return self.sounded(self.spelt(text, language), language)

    def spelt(self, text: str, language: str = "") -> str:
        """The first half of `read`: no markup, and figures, signs and abbreviations as words."""
        return self.worded(" ".join(without_markup(text).split()), language) if self.normalize else text

    def worded(self, text: str, language: str = "") -> str:
        """`spelt`, for a text whose markup is gone."""
        if not self.normalize:
            return text
        code = self.code_of(language)
        has_table = code.partition("-")[0] in LANGUAGES
        # Where there is no table of words, espeak-ng reads figures better than num2words alone.
        if self.phonemes and not has_table and base_of(code) not in PHONEMISERS:
            return text
        # A row without a label may be Chinese or Russian, and English words would not be what is said.
        return text if has_table and not self.phonemes and _is_not_latin(text) else spell_out(text, code)

    def sounded(self, text: str, language: str = "") -> str:
        """The second half of `read`: phonemes, and the symbols at the edges."""
        if self.phonemes:
            voice = self.code_of(language)
            own = self._phonemiser(voice)
            text = own.phonemize(text) if own else phonemize(text, voice)
        return f"{START}{text}{END}" if self.edges and text else text

    def mute_signs(self, spelt: str, language: str = "") -> list[str]:
        """The signs that `sounded` has no words for. Raises `Unreadable` if it would get words wrong."""
        if not self.phonemes:
            return []
        voice = self.code_of(language)
        if voice not in self._espeak_voices():
            _check_language(spelt, base_of(voice))
        own = self._phonemiser(voice)
        lost = own.unread(spelt) if own else unread(spelt, voice)
        if letters := "".join(filter(str.isalpha, lost)):
            raise Unreadable(
                f"{letters[:20]!r} cannot be read as {voice}. If the text is in another language, name that "
                "as its language, or as text.language. Otherwise write those words as they sound."
            )
        return lost

    def code_of(self, language: str) -> str:
        code = self.languages.get(language, language) or self.language
        if not self.phonemes:
            return code
        if code in self.espeak_languages and code.lower()[:3] in ("zh-", "zh_"):
            return "cmn"  # It was taken for Mandarin, whatever its region.
        return voice_for(code)

    def versions(self) -> dict[str, Any]:
        """Of what decides a reading besides these settings."""
        packages = ["num2words", "wetext"] * self.normalize
        packages += [own.PACKAGE for own in PHONEMISERS.values()] * self.phonemes
        found = {name: version for name in packages if (version := _version_of(name))}
        return {"rules": VERSION, **({"espeak": espeak_version()} if self.phonemes else {}), **found}

    def _phonemiser(self, voice: str) -> Any:
        """None for espeak-ng."""
        return None if voice in self._espeak_voices() else PHONEMISERS.get(base_of(voice))

    def _espeak_voices(self) -> set[str]:
        voices = set()
        for code in self.espeak_languages:
            with suppress(DataError):  # `language` need not be valid if every row has a label.
                voices.add(self.model_copy(update={"languages": {}}).code_of(code))
        return voices


def _check_language(text: str, code: str) -> None:
    if code in _MISREAD:
        raise Unreadable(f"espeak-ng reads {_MISREAD[code]} wrongly. Train with text.kind=characters.")
    if code in _VOWELS and re.search(_VOWELS[code][0], text) and not re.search(_VOWELS[code][1], text):
        raise Unreadable(
            "it has no vowel marks, and espeak-ng would guess its vowels. Add them, or train with "
            "text.kind=characters."
        )


@functools.cache
def _version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _is_not_latin(text: str) -> bool:
    return (
        not text.isascii()
        and sum(map(str.isalpha, _OTHER_LETTER.findall(text))) > len(_LATIN.findall(text)) / 2
    )
