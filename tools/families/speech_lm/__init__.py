"""`speech_lm`: text and a speaker embedding to the speech tokens that a corpus holds."""

from typing import Any

import torch
from torch import nn

from lockstep.models.config import SpeechLMConfig
from lockstep.models.lm.preference import TokenScoring
from lockstep.models.lm.speech_lm import TOKEN_SCORING, SpeechTokenLM
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.speech import Request


class SpeechLm(Family):
    Settings = SpeechLMConfig
    dataset = "speech_tokens"

    def build(self) -> nn.Module:
        return on_meta(SpeechTokenLM, self)

    def token_scoring(self) -> TokenScoring:
        return TOKEN_SCORING

    def generate(self: Family, model: Any, request: Request, max_tokens: int, **sampling: Any) -> str:
        if request.prompt is None:
            raise UsageError("A speech-token model needs a voice. Give a recording as --prompt.")
        vocabulary = self.data.vocabulary
        reading = vocabulary.checked_reading(request.text)
        text = torch.tensor(vocabulary.encode_reading(reading), dtype=torch.long)
        tokens = model.generate(text, self.data.embedding_of(request), max_tokens, **sampling)
        return " ".join(map(str, tokens.tolist()))
