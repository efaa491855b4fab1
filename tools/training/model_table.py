"""The models that a recipe can name. An entry in `MODELS` is all that a new one needs outside models/."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from lockstep import models
from lockstep.models.config import FlowConfig, GPTConfig, MelRegressionConfig, SpeechLMConfig, VocoderConfig
from lockstep.models.vocoders.gan import VocosGAN


@dataclass(frozen=True)
class ModelSpec:
    #: The schema of the recipe's `model` section. Its field `name` is the key in `MODELS`.
    config: type[BaseModel]
    #: Called with the config, and by keyword with the sizes from `Task.sizes` that it has parameters for.
    model: Any
    #: The kind of data that it trains on: a key of `tasks.TASKS`.
    dataset: str
    #: Whether its batches need speaker embeddings.
    embeddings: bool = False


MODELS = {
    "flow_tts": ModelSpec(FlowConfig, models.FlowMatchingTTS, "speech", embeddings=True),
    "mel_regression": ModelSpec(MelRegressionConfig, models.MelRegression, "speech"),
    "vocoder": ModelSpec(VocoderConfig, VocosGAN, "crops"),
    "gpt": ModelSpec(GPTConfig, models.GPT, "text"),
    "speech_lm": ModelSpec(SpeechLMConfig, models.SpeechTokenLM, "speech_tokens", embeddings=True),
}
