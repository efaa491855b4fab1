"""These are the recipe's sections `model` and `codec`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt, model_validator

from lockstep.conf.validation import Section
from lockstep.frontend.codecs import CODECS
from lockstep.tools.core.plugins import names_code
from lockstep.tools.core.tags import NewTokens


def _anchored(source: str) -> str:
    """A checkpoint must find a folder from anywhere. What is no folder is a Hugging Face id."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.is_dir() else source


FolderOrId = Annotated[str, Field(min_length=1), AfterValidator(_anchored)]
Share = Annotated[float, Field(ge=0, le=1)]


class CodecSection(Section):
    #: `mimi`, `snac`, or a class of the user's, which gets `args`.
    name: str
    codebooks: PositiveInt
    #: By default the published ones.
    weights: FolderOrId | None = None
    args: dict[str, object] = {}

    @model_validator(mode="before")
    @classmethod
    def _usual_codebooks(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        usual = {"mimi": 8, "snac": 3}.get(str(values.get("name")))
        return {"codebooks": usual, **values} if usual else values

    @model_validator(mode="after")
    def _check_together(self) -> "CodecSection":
        if self.name not in CODECS and not names_code(self.name):
            raise ValueError(f"the name {self.name!r} is none of {', '.join(CODECS)} or file.py:Class")
        if self.args if self.name in CODECS else self.weights:
            raise ValueError("`weights` is for mimi and snac, and `args` for a class of your own")
        return self


class TrainingCodecSection(CodecSection):
    #: The encodings of each training clip. All but the first are shifted in time, and stretched.
    variants: Annotated[int, Field(ge=1, le=64)] = 1
    #: A variant is faster or slower by up to this share.
    stretch: Annotated[float, Field(ge=0, le=0.3)] = 0.05


class CodecLmSettings(NewTokens, Section):
    name: Literal["codec_lm"] = "codec_lm"
    #: A causal language model of transformers. Without one, `config` describes a new model.
    pretrained: FolderOrId | None = None
    #: Keys of transformers' configuration, laid over those of `pretrained`.
    config: dict[str, Any] = {}
    #: For a new model: the most tokens that are learnt from the texts. The first 256 are the bytes.
    text_tokens: Annotated[int, Field(ge=256)] = 512
    layout: Literal["lockstep", "orpheus"] = "lockstep"
    #: The share of the training clips that follow another clip of their speaker, as their prompt.
    prompt_share: Share = 0.5
    #: The share of the codes that the model reads in training which are replaced by random ones.
    code_noise: Share = 0.0
    #: What the loss lets a token compete with: all tokens, or those that are valid at its place.
    loss_over: Literal["vocabulary", "valid"] = "vocabulary"
    activation_checkpointing: bool = False

    @model_validator(mode="after")
    def _check_together(self) -> "CodecLmSettings":
        if (self.pretrained is None) != ("model_type" in self.config):
            raise ValueError("give either `pretrained`, or for a new model a `config` with its model_type")
        if self.layout == "orpheus" and (self.pretrained is None or self.loss_over == "valid"):
            raise ValueError("Orpheus's own inference needs a `pretrained` model, and loss_over: vocabulary")
        return self
