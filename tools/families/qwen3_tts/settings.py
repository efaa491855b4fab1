"""These are the recipe's sections `model` and `codec`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt, model_validator

from lockstep.conf.validation import Section
from lockstep.tools.core.tags import NewTokens

from ..codec_lm.settings import Share, TrainingCodecSection

#: The name of the package's own codec, and of its folder within a model's.
SPEECH_TOKENIZER = "speech_tokenizer"


def _anchored(folder: str) -> str:
    return str(Path(folder).expanduser().resolve())


class Qwen3CodecSection(TrainingCodecSection):
    name: Literal["speech_tokenizer", "mimi"] = "speech_tokenizer"
    codebooks: Annotated[int, Field(ge=2)] = 16

    @model_validator(mode="after")
    def _check_together(self) -> "Qwen3CodecSection":
        if self.args:
            raise ValueError("`args` is for a codec of your own, which this family does not take")
        return self


class Qwen3Settings(NewTokens, Section):
    name: Literal["qwen3_tts"] = "qwen3_tts"
    #: A folder in the package's layout. Without one, `config` describes a new model.
    pretrained: Annotated[str, Field(min_length=1), AfterValidator(_anchored)] | None = None
    #: Keys of config.json's `talker_config`, laid over those of `pretrained`.
    config: dict[str, Any] = {}
    #: For a new model: the most tokens that are learnt from the texts. The first 256 are the bytes.
    text_tokens: Annotated[PositiveInt, Field(ge=256)] = 512
    #: How the package speaks with the export: by name, from a prompt, or from an instruction alone.
    tts_model_type: Literal["custom_voice", "base", "voice_design"] = "custom_voice"
    #: The share of the training clips that follow another clip of their speaker, as their prompt.
    prompt_share: Share = 0.25
    #: The share of the other clips whose text runs beside their frames, as it does after a prompt.
    streaming_share: Share = 0.25
    #: The share of the codes that the model reads in training which are replaced by random ones.
    code_noise: Share = 0.0
    #: The share of each clip's frames that the code predictor trains on, and the weight of its loss.
    predictor_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    predictor_weight: PositiveFloat = 0.3
    activation_checkpointing: bool = False
