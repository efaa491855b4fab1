"""This module leads from a request to the call that CosyVoice's own examples make for it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.frontend.audio import resample
from lockstep.frontend.text.normalization import TextNormalizer
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.family import Family
from lockstep.tools.core.speech import PROMPT_SECONDS, Recording, Request, Speech, levelled
from lockstep.tools.core.voices import speaker_of

from .defaults import Defaults, defaults_of
from .engine import Engine
from .inference import NO_TOKENS, Inputs, Row, generator_of
from .recipe import PartSection
from .texts import END_OF_PROMPT, TextRules, beyond_table, split_instruction
from .voices import Speaker
from .workarounds import Audio

LEAST_RATE = 16000
_VOICE = "voice"


class Speaking(Family[nn.Module]):
    """A part in training and a whole model have these members in common."""

    Settings = PartSection
    settings: PartSection
    neutral_settings = ("fast_forward", "run_all_stages")
    stores_recipe = False
    request_keys = ("seed", "speed", "max_characters", "instruct")
    engine: Engine
    trained_speakers: Mapping[str, Speaker] = {}

    @property
    def sample_rate(self) -> int:
        return self.engine.values["sample_rate"]

    @property
    def speakers(self) -> list[str]:
        return list({**self.trained_speakers, **self.engine.speakers})

    @property
    def text_table_size(self) -> int | None:
        return self.engine.text_table_size

    @property
    def normalizer(self) -> TextNormalizer:
        return self.recipe.text.normalizer

    @property
    def _rules(self) -> TextRules:
        return TextRules(self.normalizer, self.engine.folder.version)

    def prepare(self, request: Request) -> Sequence[Request]:
        if request.emotion and not (request.recording or request.prompt and request.prompt.place):
            raise UsageError("CosyVoice takes no emotion. Ask for it in words, as the instruct.")
        if request.prompt_text and request.prompt is None:
            raise UsageError("prompt_text is what is said in a prompt. Give that too, or leave it out.")
        name = None if request.prompt else self._name(request)
        usual = self._defaults(request, name)
        request = replace(request, language=request.language or usual.language)
        inline, text = split_instruction(request.text)
        if request.recording:  # The text of a real utterance stays whole, as in training.
            texts = [self._rules.spelt(text, request.language)]
        else:
            texts = self._rules.pieces(text, request.language, request.settings.max_characters)
        if not any(texts):
            raise UsageError("The text has nothing to say.")
        lead = ""
        if request.instruct or END_OF_PROMPT not in request.text + (request.prompt_text or ""):
            lead = self._rules.instruction(request.instruct or usual.instruct)
        with self.engine.preparing(self.device) as frontend:
            if name is None:
                inputs_of = self._prompted(request, lead, frontend)
            else:
                inputs_of = self._named(request, name, lead, frontend)
            pieces = [request.piece(n, text, inputs_of(inline + text)) for n, text in enumerate(texts)]
        for piece in pieces:
            self._check_tokens(piece, lead + inline)
        return pieces

    @property
    def speech_batch(self) -> int:
        return 1 if self.engine.folder.version == 1 else super().speech_batch

    def speak_many(self, model: nn.Module, requests: Sequence[Request]) -> list[Speech]:
        """A part in training speaks on its own device. A whole model's `model` is empty."""
        device = next((each.device for each in model.parameters()), self.device)
        rows = [self._row(request, device) for request in requests]
        return self._speeches(requests, rows, self.engine.speak(rows, device, model))

    def _row(self, request: Request, device: torch.device) -> Row:
        return Row(request.prepared, generator_of(request.settings.seed, device), request.settings.speed)

    def _speeches(
        self, requests: Sequence[Request], rows: Sequence[Row], sounds: Sequence[Tensor]
    ) -> list[Speech]:
        config, rate, speeches = self.recipe.mel, self.sample_rate, []
        for request, row, samples in zip(requests, rows, sounds, strict=True):
            mel = torch.zeros(0, config.n_mels)
            if len(samples):
                samples = levelled(samples)
                mel = self.spectrogram(resample(samples, rate, config.sample_rate))
            speeches.append(Speech(samples.numpy(), rate, mel.numpy(), request.text, row.ended))
        return speeches

    def _name(self, request: Request) -> str:
        unnamed = request.speaker is None and len(self.trained_speakers) == 1
        return speaker_of(request, list(self.trained_speakers) if unnamed else self.speakers)

    def _defaults(self, request: Request, name: str | None) -> Defaults:
        """A request that comes from a corpus goes by its row, and any other by its speaker."""
        if (source := request.recording or request.prompt) and source.place:
            return Defaults(_label(source, "language"), _label(source, "instruct") or self.settings.instruct)
        table = defaults_of(self.engine.folder, self.trained_speakers, self.settings.instruct)
        return table.get(name or "", Defaults(instruct=table[""].instruct))

    def _check_tokens(self, piece: Request, lead: str) -> None:
        """On a GPU, a token beyond the table would end the whole process."""
        for key, text in (("text", piece.text), ("prompt_text", piece.prompt_text or "")):
            token = max(piece.prepared.get(key, NO_TOKENS)[0].tolist(), default=0)
            if (size := self.text_table_size) is not None and token >= size:
                raise UsageError(beyond_table(lead + text, token, size))

    def _prompted(self, request: Request, lead: str, frontend: Any) -> Callable[[str], Inputs]:
        """Return a function from a piece of text to the model's inputs. `lead` is the instruction."""
        prompt, rate = request.prompt, self.sample_rate
        assert prompt is not None
        if request.instruct and self.engine.folder.version == 1:
            raise UsageError("CosyVoice 1 takes an instruct only with a named speaker. Leave the prompt out.")
        audio, said = audio_of(prompt), request.prompt_text or prompt.text
        if len(audio[0]) >= PROMPT_SECONDS * audio[1]:
            if request.prompt_text and prompt.place is None:
                raise UsageError(f"A prompt with a text must be under {PROMPT_SECONDS} s. Cut {prompt.name}.")
            said = None
        before = lead if request.instruct else ""
        if said and not request.instruct:
            language = _label(prompt, "language") if prompt.place else request.language
            before = prompt_text(self._rules, said, language, lead)
        frontend.spk2info = {_VOICE: self.engine.prompt(frontend, audio, before)}
        if request.instruct:
            return lambda text: frontend.frontend_instruct2(text, "", None, rate, _VOICE)
        if said:
            return lambda text: frontend.frontend_zero_shot(text, "", None, rate, _VOICE)
        return lambda text: frontend.frontend_cross_lingual(lead + text, None, rate, _VOICE)

    def _named(self, request: Request, name: str, lead: str, frontend: Any) -> Callable[[str], Inputs]:
        """Return the same as `_prompted`, for the speaker `name`."""
        own = self.trained_speakers.get(name)
        entry = {"embedding": own.embedding} if own else self.engine.speakers[name]
        frontend.spk2info = {_VOICE: {"embedding": entry.get("flow_embedding")} | entry}
        if "embedding" not in entry and not request.instruct:  # As `add_zero_shot_spk` stores one.
            return lambda text: frontend.frontend_zero_shot(text, "", None, self.sample_rate, _VOICE)
        if request.instruct and self.engine.folder.version == 1:
            return partial(frontend.frontend_instruct, spk_id=_VOICE, instruct_text=lead)
        return lambda text: frontend.frontend_sft(lead + text, _VOICE)


def prompt_text(rules: TextRules, said: str, language: str, lead: str) -> str:
    """Return what the llm reads of a prompt. An instruction within `said` takes the place of `lead`."""
    inline, said = split_instruction(said)
    return (inline or lead) + rules.spelt(said, language)


def _label(recording: Recording, column: str) -> str:
    assert recording.place is not None
    corpus, row = recording.place
    return corpus.table[column][row].as_py() or ""


def audio_of(prompt: Recording) -> Audio:
    """Return a prompt at its own rate, so that it is resampled as CosyVoice does it."""
    if (rate := prompt.sample_rate) < LEAST_RATE:
        raise UsageError(f"{prompt.name} has {rate} Hz. CosyVoice needs a prompt of {LEAST_RATE} Hz or more.")
    return prompt.samples(rate)[: PROMPT_SECONDS * rate], rate
