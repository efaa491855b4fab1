"""This module transcribes with any sequence-to-sequence model of transformers, such as Moonshine."""

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...core.errors import UsageError
from ..pretrained import Batcher, inferring, load_whole, pieces_of
from .base import AsrModel, Utterance, standard_code

_TOKENS_PER_SECOND = 30  # Some models write letter by letter.
_POSITIONS = ("max_target_positions", "max_text_positions", "max_position_embeddings")


class Seq2Seq(AsrModel):
    """It hears one clip at a time, since the encoders of these models let padding into their results."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

        processor: Any = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        self._name, self.model = name, load_whole(AutoModelForSpeechSeq2Seq, name)
        is_prompted = "language" in inspect.signature(processor.__call__).parameters
        is_prompted |= "apply_transcription_request" in dir(processor)
        if is_prompted or not self.model.config.is_encoder_decoder:
            raise ValueError(f"a {self.model.config.model_type} model needs a text prompt besides the audio")
        self.tokenizer, self._batcher = processor.tokenizer, Batcher(name, self.model)
        self.sample_rate = self._batcher.sample_rate
        # SeamlessM4T writes in the language that it is told, and translates if another is spoken.
        codes = self.model.generation_config.to_dict().get("text_decoder_lang_to_code_id") or ()
        self.codes = {standard_code(code[:3]): code for code in sorted(codes, reverse=True)}
        settings = self.model.config.to_dict()
        settings = settings.get("decoder") or settings
        self._most_tokens = next((settings[key] - 4 for key in _POSITIONS if settings.get(key)), 1000)

    def transcribe(self, utterances: Sequence[Utterance]) -> list[str]:
        with inferring(self.model):
            return [
                " ".join(self._text(piece, language) for piece in pieces_of(wav, self.sample_rate))
                for wav, _, language in utterances
            ]

    def _text(self, wav: Tensor, language: str) -> str:
        options = {"tgt_lang": self.code_of(language)} if self.codes else {}
        if None in options.values():
            known = " ".join(sorted(self.codes))
            raise UsageError(f"{self._name} has to be told the language. Give --asr_language one of: {known}")
        limit = min(self._most_tokens, 6 + int(_TOKENS_PER_SECOND * len(wav) / self.sample_rate))
        inputs = self._batcher.inputs(wav)
        ids = self.model.generate(**inputs, **options, max_new_tokens=limit, num_beams=1, do_sample=False)
        return self.tokenizer.decode(ids[0], skip_special_tokens=True).strip()
