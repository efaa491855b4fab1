"""Words to IPA with espeak-ng. Each character of the result is one symbol of the model's input."""

import functools
import re
import threading
from typing import Any

from ..errors import DataError

#: The punctuation that the model sees, and the marks that count as each. Few kinds give each many examples.
_MARKS = {"?": "?؟？", "!": "!！", ".": ".…。।॥۔", ",": ",;:()[]—–-،؛，；：、（）"}
# Punctuation ends a clause, unless it stands inside a word or a number.
_CLAUSE_END = re.compile(
    r"""((?: [.,;:!?]+ (?=[\s"'”’»)\]]|$) | \.{2,} | (?<!\S)[-–]+(?!\S) | -{2,}
           | [()\[\]—…؟،؛۔।॥？！。，；：、（）] )+)""",
    re.VERBOSE,
)
# espeak-ng's separator of phonemes, its notes of a change of language, and its mark of a joined word.
_NOT_SOUNDS = re.compile(r"_|\([\w-]+\)|-")
#: Languages whose usual code is not the name of an espeak-ng voice.
_VOICES = {"en": "en-us", "en-uk": "en-gb", "fr": "fr-fr", "zh": "cmn", "no": "nb", "es-mx": "es-419"}
_lock = threading.Lock()  # espeak-ng keeps its state in globals


def phonemize(text: str, language: str) -> str:
    """`Hello, world` gives `həlˈoʊ, wˈɜːld`. The text must be on one line."""
    parts = _CLAUSE_END.split(text)
    spoken = ""
    with _lock:
        espeak = _espeak(voice_for(language))
        for clause, marks in zip(parts[::2], [*parts[1::2], ""], strict=True):
            sounds = " ".join(_NOT_SOUNDS.sub("", espeak.text_to_phonemes(clause)).split())
            mark = next((own for own, kinds in _MARKS.items() if any(kind in marks for kind in kinds)), "")
            if sounds:
                spoken += f" {sounds}{mark}"
            elif spoken.endswith(",") and mark:  # As in "(aside)." or a closing quote between two marks.
                spoken = spoken[:-1] + mark
    return spoken.lstrip()


@functools.cache
def voice_for(language: str) -> str:
    """The espeak-ng voice for a code such as `en`, `en_GB` or `pt-BR`, or for a name such as `German`."""
    tag = language.lower().replace("_", "-")
    voices = _espeak(None).available_voices()
    known = {voice.name.lower(): voice.language for voice in voices}
    known |= {"english": "en-us", "french": "fr-fr", "spanish": "es", "portuguese": "pt", "chinese": "cmn"}
    known |= {voice.language.lower(): voice.language for voice in voices} | _VOICES
    if (voice := known.get(tag) or known.get(tag.partition("-")[0])) is None:
        raise DataError(
            f"espeak-ng has no language '{language}'. Use a code such as en-us, de or pt-br, or say which "
            f"one it means: 'text.languages={{{language}: en-us}}'."
        )
    return voice


def espeak_version() -> str:
    return ".".join(map(str, _espeak(None).version))


@functools.cache
def _espeak(voice: str | None) -> Any:
    """A copy of the library that is set to one voice."""
    try:
        import espeakng_loader
        from phonemizer.backend.espeak.wrapper import EspeakWrapper
    except ImportError:
        raise DataError(
            "text.kind: phonemes needs espeak-ng (GPL-3.0): pip install phonemizer espeakng-loader"
        ) from None
    EspeakWrapper.set_library(espeakng_loader.get_library_path())
    EspeakWrapper.set_data_path(espeakng_loader.get_data_path())
    espeak = EspeakWrapper()
    if voice is not None:
        espeak.set_voice(voice)
    return espeak
