"""The recipe's sections on speaking."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from lockstep.conf.validation import Section


class SynthesisSection(Section):
    steps: PositiveInt = 16
    guidance: Annotated[float, Field(ge=0)] = 1.0
    temperature: Annotated[float, Field(ge=0)] = 0.7
    speed: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    seed: NonNegativeInt = 0
    #: `griffin_lim`, `vocos`, or the folder or Hugging Face id of another Vocos model.
    vocoder: Annotated[str, Field(min_length=1)] = "griffin_lim"


class ListeningSection(Section):
    """What is spoken into TensorBoard at each CV: some CV utterances, and sentences in their voices."""

    utterances: NonNegativeInt = 2
    sentences: list[str] = []
