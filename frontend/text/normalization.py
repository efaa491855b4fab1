"""This module normalises text: it takes out markup, spells out numbers, and may convert to phonemes.

The result is the normalised text, which is the string of symbols that a model is given.
"""

import functools
import re
from contextlib import suppress
from importlib import metadata
from types import ModuleType
from typing import Any

from pydantic import BaseModel, ConfigDict

from ..errors import DataError
from . import chinese, japanese
from .identification import has_tone_digits, is_not_latin, plain_language
from .languages import LANGUAGES, base_of, tag_of
from .markup import between, split_at, without_markup
from .phonemes import espeak_version, phonemize, unread, voice_for
from .spelling import spell_out

#: Raise this version when the rules in this package normalise some text in another way.
VERSION = 3
#: The language of rows that name none. It is only assumed: any other setting is believed, `en` too.
DEFAULT_LANGUAGE = "en-us"
#: The symbols that take the silence before and after an utterance.
START, END = "⟨", "⟩"
#: The languages that have a phonemiser of their own.
PHONEMISERS: dict[str, ModuleType] = {"zh": chinese, "ja": japanese}
#: espeak-ng has voices for these, which lose their tones or vowels.
_MISREAD = {"th": "Thai", "my": "Burmese", "shn": "Shan"}
#: It guesses the vowels of these, unless they are written: a word of the language, and a vowel's mark.
_VOWELS = {"ar": ("[ء-ي]{3}", "[\u064b-\u0652]"), "he": ("[א-ת]{3}", "[\u05b0-\u05bc]")}


class Unreadable(DataError):
    """A text would be pronounced wrongly."""


class TextNormalizer(BaseModel):
    """A normaliser turns written text into a model's symbols. With the defaults, it changes nothing."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    phonemes: bool = False
    normalize: bool = False
    edges: bool = False
    language: str = DEFAULT_LANGUAGE
    languages: dict[str, str] = {}
    #: The languages that a model has learnt from espeak-ng, which it keeps even if it reads them badly.
    espeak_languages: list[str] = []
    #: The model has learnt from rows that named no language and were not English. So English is not assumed.
    unnamed_languages: bool = False
    #: The version of the rules that a model has learnt by. Before 3, only a code such as `de` named the
    #: language of numbers, and the tones of pinyin were spelt out as numbers.
    rules: int = VERSION
    #: The tags that are symbols of the model. They stay as they are written.
    tags: list[str] = []

    @property
    def rewrites(self) -> bool:
        return self.phonemes or self.normalize or self.edges

    def named_language(self, language: str = "") -> str:
        """Return the language that a row's label or the settings name. It is empty if neither does."""
        code = self.languages.get(language, language)
        return code or ("" if self.language == DEFAULT_LANGUAGE else self.language)

    def normalized(self, text: str, language: str = "") -> str:
        """Return the normalised text, which is empty if there is nothing to say. `language` is a label."""
        return self.phonemized(self.spelt(text, language), language)

    def spelt(self, text: str, language: str = "") -> str:
        """Return the text without markup, and with words for its numbers, signs and abbreviations."""
        return self.verbalized(" ".join(without_markup(text).split()), language) if self.normalize else text

    def verbalized(self, text: str, language: str = "") -> str:
        """Return `spelt` for a text whose markup is gone already."""
        if not self.normalize or self._doubts_english(text, language):
            return text
        code = self._code_of_figures(language)
        has_table = code.partition("-")[0] in LANGUAGES
        # Where there is no table of words, espeak-ng reads numbers better than num2words alone.
        if self.phonemes and not has_table and base_of(code) not in PHONEMISERS:
            return text
        # A row without a label may be Chinese or Russian, and English words would not be what is said.
        if has_table and not self.phonemes and is_not_latin(self._words_of(text)):
            return text
        return between(self.tags, text, lambda words: spell_out(words, code))

    def phonemized(self, text: str, language: str = "") -> str:
        """Finish the normalisation of a `spelt` text: convert to phonemes, and add the edge symbols."""
        if self.phonemes:
            voice = self.code_of(language)
            own = self._phonemiser(voice)
            if self.tags:  # A mark counts only behind a word.
                text = re.sub(f"((?: ?(?:{'|'.join(map(re.escape, self.tags))}))+)([.,;:!?]+)", r"\2\1", text)
            text = between(self.tags, text, own.phonemize if own else lambda words: phonemize(words, voice))
        return f"{START}{text}{END}" if self.edges and text else text

    def unspoken_signs(self, spelt: str, language: str = "") -> list[str]:
        """Return the signs that `phonemized` would drop. Raise `Unreadable` if it would get words wrong."""
        if not self.phonemes:
            return []
        spelt = self._words_of(spelt)
        if re.search(r"\d", spelt) and self._doubts_english(spelt, language):
            raise Unreadable(
                "its figures would be read in English, which it may not be. Name its language, or set "
                "text.language."
            )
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
        """Return the versions of the rules and the libraries that the normalised text depends on."""
        packages = ["num2words", "wetext"] * self.normalize
        packages += [own.PACKAGE for own in PHONEMISERS.values()] * self.phonemes
        packages += ["py3langid"] * self.unnamed_languages
        found = {name: version for name in packages if (version := _version_of(name))}
        return {"rules": self.rules, **({"espeak": espeak_version()} if self.phonemes else {}), **found}

    def _words_of(self, text: str) -> str:
        return " ".join(split_at(self.tags, text)[::2])

    def _doubts_english(self, text: str, language: str) -> bool:
        """Tell whether English is merely assumed for a text that may well be in another language."""
        if self.named_language(language):
            return False
        if self.unnamed_languages:
            return plain_language(text) != "en"
        return self.rules >= 3 and bool(re.search(r"[a-zü]\d", text)) and has_tone_digits(text)

    def _code_of_figures(self, language: str) -> str:
        code = self.code_of(language)
        if self.rules >= 3:
            return tag_of(code)
        return code if base_of(code) in (*PHONEMISERS, re.split("[-_]", code.lower())[0]) else "und"

    def _phonemiser(self, voice: str) -> ModuleType | None:
        """Return the module that phonemises a language, or None for espeak-ng."""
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
