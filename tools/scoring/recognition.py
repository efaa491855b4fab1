"""Whisper as a listener, and error rates from what it hears."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lockstep.frontend.speaker.encoder import RATE

from ..errors import UsageError
from .distances import edit_distance

log = logging.getLogger("lockstep.tools")

WINDOW = 30 * RATE  # What Whisper hears at a time.
TOKENS_PER_SECOND = 12  # Well above any speech. It cuts short the loops that Whisper falls into on noise.


class Recognizer:
    def __init__(self, name: str, language: str | None, device: torch.device) -> None:
        try:
            from transformers import AutoConfig, WhisperForConditionalGeneration, WhisperProcessor
        except ImportError:
            raise UsageError("wer and cer need Whisper: pip install transformers") from None
        try:
            with _quiet():
                if (
                    kind := AutoConfig.from_pretrained(name, trust_remote_code=False).model_type
                ) != "whisper":
                    raise ValueError(f"it is a {kind} model")
                self._processor: Any = WhisperProcessor.from_pretrained(name, trust_remote_code=False)
                self._model: Any = WhisperForConditionalGeneration.from_pretrained(name)
        except Exception as error:  # The hub and the library fail in many ways.
            raise UsageError(
                f"Cannot load the Whisper model {name}: {str(error).strip().partition(chr(10))[0]}\n"
                "Give --asr_model a Hugging Face id, or a folder that holds such a model."
            ) from error
        self._model.to(device, torch.float32).eval()
        languages = getattr(self._model.generation_config, "lang_to_id", None) or ["<|en|>"]
        if language is not None and f"<|{language}|>" not in languages:
            known = " ".join(sorted(token[2:-2] for token in languages))
            raise UsageError(f"{name} has no language '{language}'. Give --asr_language one of: {known}")
        self._language = language if len(languages) > 1 else "en"
        self._task = {"language": language, "task": "transcribe"} if len(languages) > 1 else {}

    @torch.no_grad()
    def transcribe(self, wav_16k: Tensor) -> str:
        """(N,) samples, greedily and alone, so that the text depends on no other clip."""
        texts = []
        for part in wav_16k.tensor_split(max(1, math.ceil(len(wav_16k) / WINDOW))):
            features = self._processor(part.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
            limit = 6 + TOKENS_PER_SECOND * len(part) // RATE
            with _quiet():
                ids = self._model.generate(
                    features.to(self._model.device),
                    **self._task,
                    max_new_tokens=limit,
                    num_beams=1,
                    force_unique_generate_call=True,
                )
                texts.append(self._processor.batch_decode(ids, skip_special_tokens=True)[0].strip())
        return " ".join(texts)

    def error_rates(self, text: str, heard: str) -> dict[str, tuple[float, float]]:
        """`wer` and `cer`, each with the length of `text` as its weight, after Whisper's normalisation."""
        tokenizer = self._processor.tokenizer
        english = self._language == "en" or (self._language is None and text.isascii())
        normalize = tokenizer.normalize if english else tokenizer.basic_normalize
        words, heard_words = normalize(text).split(), normalize(heard).split()
        pairs: dict[str, tuple[Sequence[str], Sequence[str]]] = {
            "wer": (words, heard_words),
            "cer": ("".join(words), "".join(heard_words)),
        }
        return {name: (edit_distance(a, b) / len(a), len(a)) for name, (a, b) in pairs.items() if a}


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers warns of Whisper's own settings on every call."""
    from transformers.utils import logging as their_log

    before = their_log.get_verbosity()
    their_log.set_verbosity_error()
    try:
        yield
    finally:
        their_log.set_verbosity(before)
