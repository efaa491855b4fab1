"""This module says what every kind of recogniser is given, and what it can do."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import langcodes
from torch import Tensor

from lockstep.frontend.text.languages import base_of


class Utterance(NamedTuple):
    #: The (N,) samples at the recogniser's rate, on the CPU.
    wav: Tensor
    #: What it should say, and in which language. Either may be empty. No model is shown the text.
    text: str = ""
    language: str = ""


class AsrModel(ABC):
    model: Any
    tokenizer: Any
    sample_rate: int
    #: The model's own code for each of its languages, by `standard_code`. It is empty if that is not stated.
    codes: dict[str, str]

    @abstractmethod
    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        """Return each utterance's greedy transcript."""

    def code_of(self, language: str) -> str | None:
        """Return the model's code for a language. Without one for Cantonese, it is heard as Chinese."""
        code = standard_code(language)
        return self.codes.get(code) or (self.codes.get("zh") if code == "yue" else None)

    def is_foreign(self, language: str) -> bool:
        """Return whether there is a sign that the model has not learnt this language."""
        return bool(self.codes) and self.code_of(language) is None

    def can_write(self, text: str) -> bool:
        """Return whether the model has tokens for most letters of a text, in upper or lower case."""
        letters = [letter for letter in text if letter.isalpha()]
        return 2 * sum(map(self.has_letter, letters)) >= len(letters)

    def has_letter(self, letter: str) -> bool:
        spellings = self.tokenizer([letter.lower(), letter.upper()], add_special_tokens=False).input_ids
        return any(ids and self.tokenizer.unk_token_id not in ids for ids in spellings)


def standard_code(language: str) -> str:
    """Return one code for all names of a language. Whisper has some old ones, such as `jw` and `tl`."""
    code = base_of(language)
    code = str(langcodes.Language.get(code)) if langcodes.tag_is_valid(code) else code
    return {"nb": "no", "cmn": "zh"}.get(code, code)
