"""CosyVoice as a family that speaks: from a request to the call that its own examples make for it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep.frontend.audio import resample
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.speech import PROMPT_SECONDS, Recording, Request, Speech, levelled
from lockstep.tools.core.voices import speaker_of

from .engine import Audio, Engine
from .recipe import END_OF_PROMPT, STANDARD_INSTRUCTION, PartSection
from .voices import Speaker

LEAST_RATE = 16000
_VOICE = "voice"


class Speaking(Family):
    """All of it, for `synthesize`. The engine has the weights, so there is no model to pass."""

    Settings = PartSection
    request_keys = ("seed", "speed", "instruct")
    engine: Engine
    trained_speakers: Mapping[str, Speaker] = {}

    @property
    def sample_rate(self) -> int:
        return self.engine.values["sample_rate"]

    @property
    def speakers(self) -> list[str]:
        return list({**self.trained_speakers, **self.engine.speakers})

    def prepare(self, request: Request) -> Sequence[Request]:
        if request.emotion and not (request.recording or request.prompt and request.prompt.place):
            raise UsageError("CosyVoice takes no emotion. Ask for it in words, as the instruct.")
        if request.prompt_text and request.prompt is None:
            raise UsageError("prompt_text is what is said in a prompt. Give that too, or leave it out.")
        with self.engine.preparing() as frontend:
            inputs_of = (self._prompted if request.prompt else self._named)(request, frontend)
            if not (texts := frontend.text_normalize(request.text, split=True)):
                raise UsageError("The text has nothing to say.")
            return [request.piece(number, text, inputs_of(text)) for number, text in enumerate(texts)]

    def speak(self, model: Any, request: Request) -> Speech:
        return self._speech(
            request, *self.engine.speak(request.prepared, request.settings.speed, self.device)
        )

    def _speech(self, request: Request, samples: Tensor, ended: bool) -> Speech:
        config, rate = self.recipe.mel, self.sample_rate
        if not len(samples):
            return Speech(
                samples.numpy(), rate, np.zeros((0, config.n_mels), np.float32), request.text, ended
            )
        samples = levelled(samples)
        mel = self.spectrogram(resample(samples, rate, config.sample_rate))
        return Speech(samples.numpy(), rate, mel.numpy(), request.text, ended)

    def _instruction(self, request: Request, usual: str | None = None) -> str:
        """What goes ahead of the texts. Version 3 insists on one."""
        insists, given = self.engine.folder.version == 3, request.instruct
        if given and END_OF_PROMPT not in given:
            return STANDARD_INSTRUCTION.replace(END_OF_PROMPT, " ") * insists + given + END_OF_PROMPT
        if given or not insists or END_OF_PROMPT in request.text + (request.prompt_text or ""):
            return given or ""
        return usual_instruction(usual, self.settings.instruct)

    def _prompted(self, request: Request, frontend: Any) -> Any:
        """A function from a piece of text to the model's inputs."""
        prompt, rate, lead = request.prompt, self.sample_rate, self._instruction(request)
        assert prompt is not None
        if request.instruct and self.engine.folder.version == 1:
            raise UsageError("CosyVoice 1 takes an instruct only with a named speaker. Leave the prompt out.")
        audio, said = audio_of(prompt), request.prompt_text or prompt.text
        if len(audio[0]) >= PROMPT_SECONDS * audio[1]:
            if request.prompt_text and prompt.place is None:
                raise UsageError(f"A prompt with a text must be under {PROMPT_SECONDS} s. Cut {prompt.name}.")
            said = None
        before = (
            lead if request.instruct else frontend.text_normalize(lead + said, split=False) if said else ""
        )
        if (key := (self.engine.folder, before)) not in prompt.cache:
            prompt.cache[key] = frontend.frontend_zero_shot("", before, audio, rate, "")
        frontend.spk2info = {_VOICE: prompt.cache[key]}
        if request.instruct:
            return lambda text: frontend.frontend_instruct2(text, "", None, rate, _VOICE)
        if said:
            return lambda text: frontend.frontend_zero_shot(text, "", None, rate, _VOICE)
        return lambda text: frontend.frontend_cross_lingual(lead + text, None, rate, _VOICE)

    def _named(self, request: Request, frontend: Any) -> Any:
        """As `_prompted`."""
        unnamed = request.speaker is None and len(self.trained_speakers) == 1
        name = speaker_of(request, list(self.trained_speakers) if unnamed else self.speakers)
        own = self.trained_speakers.get(name)
        entry = {"embedding": own.embedding} if own else self.engine.speakers[name]
        lead = self._instruction(request, own.instruct if own else None)
        frontend.spk2info = {_VOICE: {"embedding": entry.get("flow_embedding")} | entry}
        if "embedding" not in entry and not request.instruct:  # As `add_zero_shot_spk` stores one.
            return lambda text: frontend.frontend_zero_shot(text, "", None, self.sample_rate, _VOICE)
        if request.instruct and self.engine.folder.version == 1:
            return partial(frontend.frontend_instruct, spk_id=_VOICE, instruct_text=lead)
        return lambda text: frontend.frontend_sft(lead + text, _VOICE)


def usual_instruction(*trained_with: str | None) -> str:
    """For version 3: the first of these that it can speak with."""
    return next((each for each in trained_with if each and END_OF_PROMPT in each), STANDARD_INSTRUCTION)


def audio_of(prompt: Recording) -> Audio:
    """At its own rate, so that it is resampled as CosyVoice does it."""
    if prompt.place is not None:
        rate = int(prompt.place[0].column("sample_rate")[prompt.place[1]]) or 24000
    else:
        assert prompt.audio is not None
        rate = prompt.audio[1]
    if rate < LEAST_RATE:
        raise UsageError(f"{prompt.name} has {rate} Hz. CosyVoice needs a prompt of {LEAST_RATE} Hz or more.")
    samples: torch.Tensor = prompt.samples(rate)[: PROMPT_SECONDS * rate]
    return samples, rate
