"""These classes are the recipe's sections on speaking."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from lockstep.conf.validation import Section
from lockstep.frontend.text.sentences import LONGEST

from .metrics import ASR_MODEL


class SynthesisSection(Section):
    steps: PositiveInt = 16
    guidance: Annotated[float, Field(ge=0)] = 1.0
    temperature: Annotated[float, Field(ge=0)] = 0.7
    speed: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    seed: NonNegativeInt = 0
    #: A longer sentence is cut at a comma or a space.
    max_characters: PositiveInt = LONGEST
    #: `griffin_lim`, a trained vocoder's weights or folder, `vocos`, or another Vocos's folder or hub id.
    vocoder: Annotated[str, Field(min_length=1)] = "griffin_lim"


class ListeningSection(Section):
    """This section says what each CV speaks for the loggers: CV utterances, and sentences in their voice."""

    utterances: NonNegativeInt = 2
    sentences: list[str] = []

    # The rest is for a `train_conf.monitor` that is a metric on speech.
    asr_model: str = ASR_MODEL
    asr_language: str | None = None
    #: A recogniser with a higher character error rate on real recordings may not judge a model's speech.
    max_asr_cer: Annotated[float, Field(gt=0, le=1)] = 0.3
    #: A speaker verification model of transformers, which measures `similarity` in place of CAM++.
    speaker_model: str | None = None
    #: Speak by the speaker's name, as an export does, and not from a prompt.
    by_name: bool = False
    #: For a model of several networks: trained others to speak with, and not the pretrained ones.
    checkpoints: list[str] = []
    #: The CV utterances that a round speaks.
    requests: Annotated[int, Field(ge=2)] = 32
    #: The budget: each request is paid for by training on so many utterances.
    utterances_per_request: PositiveInt = 2000
    #: A run that cannot pay for so many rounds after its start gets them even so.
    rounds: PositiveInt = 4
    #: Leave out a round that could not give the best checkpoint, even with speech that has no error.
    skip_losing_rounds: bool = False
