"""Whisper as a listener, and error rates from what it hears."""

import logging
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from statistics import mode
from typing import Any

import torch
from torch import Tensor

from lockstep.frontend.speaker.encoder import RATE

from ..core.errors import UsageError
from .distances import edit_distance

log = logging.getLogger("lockstep.tools")

WINDOW = 30 * RATE  # What Whisper hears at a time.
MOST_TOKENS = 440  # What it can write at a time, besides its prompt.
# Limits that cut short the loops that Whisper falls into on noise. Both are well above any speech: English
# takes about 4 tokens a second, and scripts that its tokenizer spells byte by byte, such as Bengali, 25.
TOKENS_PER_SECOND, TOKENS_PER_SECOND_ANY_SCRIPT = 12, 50
_PLAIN_MARKS = str.maketrans(dict.fromkeys("’‘ʼ`´′", "'") | dict.fromkeys("‐‑−", "-"))
# Remarks in brackets, joiners, and the optional vowel points of Hebrew and Arabic, which Whisper leaves out.
_UNSPOKEN = re.compile(
    r"[<\[(][^>\])]*[>\])]|[\u200c\u200d\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u0652\u0670]"
)
# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han, which are written without spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff"
    "\U00020000-\U000323af]"
)


class Recognizer:
    def __init__(self, name: str, language: str | None) -> None:
        try:
            from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
        except ImportError:
            raise UsageError("wer and cer need Whisper: pip install transformers") from None
        try:
            with quiet():
                if (
                    kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
                ) != "whisper":
                    raise ValueError(f"it is a {kind} model")
                self.processor: Any = WhisperProcessor.from_pretrained(name, trust_remote_code=False)
                self.model: Any = WhisperForConditionalGeneration.from_pretrained(name)
        except Exception as error:  # The hub and the library fail in many ways.
            raise UsageError(
                f"Cannot load the Whisper model {name}: {str(error).strip().partition(chr(10))[0]}\n"
                "Give --asr_model a Hugging Face id, or a folder that holds such a model."
            ) from error
        self.model.to(torch.float32).eval()
        languages = getattr(self.model.generation_config, "lang_to_id", None) or ["<|en|>"]
        if language is not None and f"<|{language}|>" not in languages:
            known = " ".join(sorted(token[2:-2] for token in languages))
            raise UsageError(f"{name} has no language '{language}'. Give --asr_language one of: {known}")
        self.languages = {token[2:-2] for token in languages}
        self._language = language if len(languages) > 1 else "en"

    def _known(self, label: str) -> str | None:
        code = re.split("[-_]", label.lower())[0]
        return self._language or (code if code in self.languages else None)

    @torch.no_grad()
    def transcribe(self, wav_16k: Tensor, expected: str = "", language: str = "") -> str:
        """(N,) samples, greedily and alone, so that the text depends on no other clip.

        Of the `expected` text only the length is used: it leaves room for twice as many tokens.
        `language` is the row's label. Without one, Whisper has to guess it.
        """
        parts, limit = self._parts(wav_16k, expected, known := self._known(language))
        return " ".join(self._written(self._encoded([part]), known, limit)[0] for part in parts)

    @torch.no_grad()
    def transcribe_readings(self, wavs_16k: Sequence[Tensor], expected: str, language: str = "") -> list[str]:
        """Several readings of one text, in a batch. Without a label, they get the language that most have."""
        if not wavs_16k:
            return []
        known = self._known(language)
        parts, limits = zip(*(self._parts(wav, expected, known) for wav in wavs_16k), strict=True)
        encoded = self._encoded([part for own in parts for part in own])
        if known is None:
            names = {number: name for name, number in self.model.generation_config.lang_to_id.items()}
            known = names[mode(self.model.detect_language(encoder_outputs=encoded).tolist())][2:-2]
        texts = iter(self._written(encoded, known, max(limits)))
        return [" ".join(islice(texts, len(own))) for own in parts]

    def _parts(self, wav_16k: Tensor, expected: str, known: str | None) -> tuple[Sequence[Tensor], int]:
        """What Whisper hears at a time, and the most tokens that it may write for each."""
        seconds = len(wav_16k) / RATE
        needed = len(self.processor.tokenizer(expected, add_special_tokens=False).input_ids)
        rate = TOKENS_PER_SECOND if expected or known == "en" else TOKENS_PER_SECOND_ANY_SCRIPT
        # No part is shorter than a few seconds, however long a wrong transcript is.
        crowded = min(1.5 * needed / MOST_TOKENS, seconds / 5)
        parts = max(1, math.ceil(len(wav_16k) / WINDOW), math.ceil(crowded))
        limit = min(MOST_TOKENS, 6 + int(max(rate * seconds, 2 * needed) / parts))
        return wav_16k.tensor_split(parts), limit

    def _encoded(self, parts: Sequence[Tensor]) -> Any:
        """Given the features, `generate` would run the encoder twice where it has to guess the language."""
        features = self.processor([part.numpy() for part in parts], sampling_rate=RATE, return_tensors="pt")
        return self.model.get_encoder()(features.input_features.to(self.model.device))

    def _written(self, encoded: Any, known: str | None, limit: int) -> list[str]:
        task = {"language": known, "task": "transcribe"} if len(self.languages) > 1 else {}
        options = {"max_new_tokens": limit, "num_beams": 1, "force_unique_generate_call": True}
        with quiet():
            ids = self.model.generate(encoder_outputs=encoded, **task, **options)
            return [text.strip() for text in self.processor.batch_decode(ids, skip_special_tokens=True)]

    def error_rates(self, text: str, heard: str, language: str = "") -> dict[str, tuple[float, float]]:
        """`wer` and `cer`, each with the length of `text` as its weight. `language` is the row's label.

        Neither exceeds 1, or a single transcript that runs on would outweigh all the others.
        """
        known = self._known(language)
        english = known == "en" if known else _looks_english(text)
        normalize = self.processor.tokenizer.normalize if english else _normalize_any_script
        if _UNSPACED.search(text):  # The rule for English would strip the marks of Thai and of kana.
            normalize = _normalize_any_script
        words, heard_words = (
            _UNSPACED.sub(r" \g<0> ", normalize(each.translate(_PLAIN_MARKS))).split()
            for each in (text, heard)
        )
        pairs: dict[str, tuple[Sequence[str], Sequence[str]]] = {
            "wer": (words, heard_words),
            "cer": ("".join(words), "".join(heard_words)),
        }
        return {name: (min(1, edit_distance(a, b) / len(a)), len(a)) for name, (a, b) in pairs.items() if a}


def _looks_english(text: str) -> bool:
    """By its letters alone, of which a borrowed word such as café may put a few outside ASCII."""
    letters = [character for character in text if character.isalpha()]
    return sum(map(str.isascii, letters)) >= 0.9 * len(letters)


def _normalize_any_script(text: str) -> str:
    """Lower case without punctuation. Whisper's own rule also drops marks, such as Indic vowels."""
    text = _UNSPOKEN.sub("", unicodedata.normalize("NFKC", text).lower())
    return "".join(" " if unicodedata.category(character)[0] in "PS" else character for character in text)


@contextmanager
def quiet() -> Iterator[None]:
    """transformers warns of Whisper's own settings on every call."""
    from transformers.utils import logging as their_log

    before = their_log.get_verbosity()
    their_log.set_verbosity_error()
    try:
        yield
    finally:
        their_log.set_verbosity(before)
