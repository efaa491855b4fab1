"""This module transcribes speech with any recogniser of transformers, and computes error rates."""

import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import langcodes

from lockstep.frontend.text.chinese import in_one_script
from lockstep.frontend.text.identification import plain_language
from lockstep.frontend.text.languages import base_of
from lockstep.loaded_models import loaded_once

from ..core.errors import UsageError
from .asr.base import AsrModel, Utterance, standard_code
from .asr.ctc import Ctc
from .asr.seq2seq import Seq2Seq
from .asr.whisper import Whisper
from .error_rates import Normalizer, error_rates
from .metric_cache import model_identity
from .pretrained import loading

log = logging.getLogger("lockstep.tools")

#: Whisper's English normaliser needs this list of British spellings, which is the same in all its models.
_SPELLINGS_FROM, _SPELLINGS = "openai/whisper-tiny", "normalizer.json"


class Recognizer:
    """A Recognizer is an ASR model, which is told the language of each clip where that is known."""

    def __init__(self, name: str, language: str | None) -> None:
        way_out = (
            "Give --asr_model the Hugging Face id or the folder of Whisper, or of another CTC or "
            "sequence-to-sequence recogniser."
        )
        with loading(f"the speech recogniser {name}", way_out):
            self.asr = loaded_once(lambda: (Recognizer, name), lambda: _load(name))
        self._name, self._language, self._doubted = name, language, set[str]()
        self.identity = model_identity(name), language
        self.model, self.sample_rate = self.asr.model, self.asr.sample_rate
        if language and self.asr.codes and self.asr.code_of(language) is None:
            known = " ".join(sorted(self.asr.codes.values()))
            raise UsageError(f"{name} has no language '{language}'. Give --asr_language one of: {known}")
        if language and not self.asr.codes and not langcodes.tag_is_valid(base_of(language)):
            raise UsageError(f"There is no language '{language}'. Give --asr_language a code such as en.")

    def _language_of(self, text: str, label: str) -> str:
        """Return --asr_language, else the label, else the language that the text is plainly in, or ""."""
        if self._language:
            return self._language
        if langcodes.tag_is_valid(base_of(label)):
            return label
        return (
            next(iter(self.asr.codes)) if len(self.asr.codes) == 1 else plain_language(text) if text else ""
        )

    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        """Return each utterance's greedy transcript, which the others change only by rounding.

        The one exception is a text whose language is neither named nor plain: Whisper hears all utterances
        of it in the language that it guesses for most. Chinese comes in one script.
        """
        told = [each._replace(language=self._language_of(each.text, each.language)) for each in utterances]
        for language in dict.fromkeys(each.language for each in told):
            self._doubt(language)
        heard = zip(self.asr.transcribe(told), told, strict=True)
        return [in_one_script(text, each.language) for text, each in heard]

    def error_rates(self, text: str, heard: str, language: str = "") -> dict[str, tuple[float, float]]:
        """Return `wer` and `cer`, each with the length of `text` as its weight. `language` may be empty."""
        return error_rates(text, heard, self._language_of(text, language), lambda each: self._english(each))

    def check_language(self, text: str, language: str = "") -> None:
        """Raise now if the model cannot write texts like this one, or if they need a missing package."""
        self.error_rates(text, f"{text} 1", language)
        language = self._language_of(text, language)
        if not self.asr.can_write(text) or len(self.asr.codes) == 1 and self.asr.is_foreign(language):
            raise UsageError(
                f"{self._name} cannot write {text!r:.80}{f' ({language})' if language else ''}. "
                "Give --asr_model a recogniser for that language, such as openai/whisper-small."
            )

    def _doubt(self, language: str) -> None:
        if language and (code := standard_code(language)) not in self._doubted:
            self._doubted.add(code)
            if self.asr.is_foreign(language):
                log.warning(
                    "%s does not seem to know the language %s, so its error rates there may mean little.",
                    *(self._name, language),
                )

    @cached_property
    def _english(self) -> Normalizer:
        """This is Whisper's normaliser whichever model hears, so that rates are comparable."""
        from huggingface_hub import hf_hub_download
        from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

        if isinstance(self.asr, Whisper) and self.asr.tokenizer.english_spelling_normalizer:
            return EnglishTextNormalizer(self.asr.tokenizer.english_spelling_normalizer)
        way_out = f"Put {_SPELLINGS} of {_SPELLINGS_FROM} into the folder of --asr_model."
        with loading("Whisper's English spellings", way_out):
            if not (path := Path(self._name, _SPELLINGS)).is_file():
                path = Path(hf_hub_download(_SPELLINGS_FROM, _SPELLINGS))
            return EnglishTextNormalizer(json.loads(path.read_bytes()))


def _load(name: str) -> AsrModel:
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto

    kind = AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
    if kind == "whisper":
        return Whisper(name)
    if kind in modeling_auto.MODEL_FOR_CTC_MAPPING_NAMES:
        return Ctc(name)
    if kind in modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES:
        return Seq2Seq(name)
    raise ValueError(f"it is a {kind} model")
