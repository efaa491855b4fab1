"""This module leads from a request to its samples, for any family. It checks all before it speaks."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import nn

from lockstep.conf.loader import RecipeError, Settings
from lockstep.conf.validation import validate
from lockstep.device_errors import is_device_error, is_out_of_memory
from lockstep.executor.seeding import kept_random_state
from lockstep.frontend.audio import resample
from lockstep.frontend.corpus.signatures import file_signature
from lockstep.frontend.errors import DataError
from lockstep.frontend.text.speaking import PAUSE_SECONDS
from lockstep.length_groups import even_groups, map_groups
from lockstep.models import ModelError

from ..core.errors import SetupError, UsageError
from ..core.family import Family
from ..core.opening import refuse_ignored
from ..core.settings import SynthesisSection
from ..core.speech import AnyPath, Recording, Request, Speech, levelled, seeded

#: Models draw from the process's random generators, also as they are built. So threads take turns at them.
GENERATORS = threading.RLock()
#: So many batches of a list of requests are sorted by length together, and wait in memory for each other.
_SORTED_BATCHES = 8

#: This is a piece's speech, or else the error that the model raises on that piece alone.
Outcome = Speech | ModelError | UsageError


def require_speech(family: Family) -> None:
    if not family.speaks:
        hint = "Use `lockstep generate`, or see docs/own-model.md."
        raise UsageError(f"The model {family.settings.name} does not turn text into speech. {hint}")


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Begin the message of any fault of a request with `where`."""
    try:
        yield
    except (UsageError, DataError, ModelError, RecipeError) as error:
        raise UsageError(f"{where}{error!s:.2000}") from error


def mel_of(family: Family, samples: torch.Tensor) -> torch.Tensor:
    """Turn samples (N,) at the family's rate into the (T, n_mels) log-mel of its recipe."""
    mel = family.recipe.mel
    if not len(samples):
        return samples.new_zeros(0, mel.n_mels)
    return family.spectrogram(resample(samples, family.sample_rate, mel.sample_rate))


def as_speech(family: Family, piece: Request, result: torch.Tensor | Speech) -> Speech:
    if isinstance(result, Speech):
        return result
    samples = levelled(result)
    return Speech(samples.numpy(), family.sample_rate, mel_of(family, samples).numpy(), piece.text)


def speak_batch(family: Family, model: nn.Module, pieces: Sequence[Request]) -> list[Outcome]:
    """Speak prepared pieces together. A batch that fails or does not fit the memory is tried in halves."""
    try:
        with GENERATORS, torch.no_grad(), kept_random_state(family.device):
            results = family.speak_many(model, pieces)
            return [as_speech(family, *pair) for pair in zip(pieces, results, strict=True)]
    except Exception as error:
        is_machines = isinstance(error, SetupError) or is_device_error(error)
        is_pieces = isinstance(error, ModelError | UsageError) and not is_machines
        if not (is_pieces or is_out_of_memory(error)):
            raise
        _release_tensors(error)
        if is_pieces and len(pieces) == 1:
            return [error]  # type: ignore[list-item]
        if len(pieces) == 1:
            raise
    half = len(pieces) // 2
    return speak_batch(family, model, pieces[:half]) + speak_batch(family, model, pieces[half:])


def _release_tensors(error: BaseException | None) -> None:
    """Clear the variables of the failed calls. The error may be kept long, and they would fill the device."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__


@dataclass(frozen=True)
class Script:
    """A Script is a request that has been checked, with all that it takes to say it."""

    text: str
    pieces: Sequence[Request]
    family: Family
    model: nn.Module

    @classmethod
    def of(cls, family: Family, model: nn.Module, request: Request) -> "Script":
        if not request.text.strip():
            raise UsageError("The text is empty.")
        with GENERATORS:
            pieces = family.prepare(family.with_voice(request))
        if not pieces:
            raise UsageError(f"There is nothing to say in {request.text!r:.200}.")
        return cls(request.text, pieces, family, model)

    def outcomes(self) -> Iterator[Outcome]:
        """Speak the first piece alone, so that it comes soon, and the others in batches that double."""
        start = 0
        while batch := self.pieces[start : start + min(start + 1, self.family.speech_batch)]:
            yield from speak_batch(self.family, self.model, batch)
            start += len(batch)

    def sentences(self, outcomes: Iterable[Outcome] | None = None) -> Iterator[Speech]:
        """Yield the sentences, from the pieces' `outcomes` or from new ones, and raise at one that failed.

        Each but the last ends in the pause, which gives a player time for the next.
        """
        for number, speech in enumerate(self.outcomes() if outcomes is None else outcomes, 1):
            if isinstance(speech, Exception):
                raise speech
            pause = round(PAUSE_SECONDS * speech.sample_rate) * (number < len(self.pieces))
            yield replace(speech, samples=np.pad(speech.samples, (0, pause)))

    def speech(self, sentences: Iterable[Speech] | None = None) -> Speech:
        """Return the whole speech, joined from the given `sentences` or from new ones."""
        parts = list(self.sentences() if sentences is None else sentences)
        samples = np.concatenate([part.samples for part in parts])
        mel = np.concatenate([part.mel for part in parts])
        return Speech(samples, self.family.sample_rate, mel, self.text, all(part.ended for part in parts))

    def mel(self) -> np.ndarray:
        mels = []
        for piece in self.pieces:
            with self._seeded(piece):
                if (mel := self.family.mel(self.model, piece)) is None:
                    return self.speech().mel
            mels.append(mel.cpu().numpy())
        return np.concatenate(mels)

    def pictures(self) -> dict[str, np.ndarray]:
        """Return the pictures of the first piece."""
        with self._seeded(self.pieces[0]):
            return self.family.pictures(self.model, self.pieces[0])

    @contextmanager
    def _seeded(self, piece: Request) -> Iterator[None]:
        with GENERATORS, torch.no_grad(), seeded(piece, self.family.device):
            yield


def speak_scripts(
    scripts: Sequence[Script], advance: Callable[[int], object] = int
) -> Iterator[list[Outcome]]:
    """Yield the outcomes of each script's pieces, for scripts of one model.

    The list alone decides the batches. `advance` is told how many more pieces have been spoken.
    """
    if not scripts:
        return
    family, model = scripts[0].family, scripts[0].model

    def speak(batch: list[Request]) -> list[Outcome]:
        outcomes = speak_batch(family, model, batch)
        advance(len(batch))
        return outcomes

    def in_order() -> Iterator[Outcome]:
        if len(scripts) == 1:  # It then gets the very samples that streaming it gives.
            for outcome in scripts[0].outcomes():
                advance(1)
                yield outcome
            return
        pieces, size = [piece for script in scripts for piece in script.pieces], family.speech_batch
        for start in range(0, len(pieces), size * _SORTED_BATCHES):
            window = pieces[start : start + size * _SORTED_BATCHES]
            yield from map_groups(speak, window, even_groups([len(each.text) for each in window], size))

    outcomes = in_order()
    for script in scripts:
        yield [next(outcomes) for _ in script.pieces]


class ScriptWriter:
    """A ScriptWriter turns what users ask for into scripts for one model, and finds what is wrong with it."""

    def __init__(self, family: Family, model: nn.Module) -> None:
        require_speech(family)
        self.family, self._model = family, model
        # The file's signature is part of the key, so that a prompt that has changed is read again.
        self._recording = lru_cache(maxsize=64)(lambda path, _stamp: Recording.of_file(path))
        _ = family.vocoder  # One that does not fit should fail now.

    def write(
        self,
        text: str,
        *,
        prompt: AnyPath | None = None,
        speaker: str | None = None,
        language: str | None = None,
        emotion: str | None = None,
        prompt_text: str | None = None,
        instruct: str | None = None,
        **settings: object,
    ) -> Script:
        family, speaker = self.family, None if speaker is None else str(speaker)
        chosen, usual = self._settings(settings), family.data.state.get("languages", {})
        path = None if prompt is None else os.path.expanduser(prompt)
        recording = None if path is None else self._recording(path, file_signature(path))
        language = language or usual.get(speaker, usual.get("", ""))
        if instruct and "instruct" not in family.request_keys:
            raise UsageError("This model takes no instruct. Leave it out.")
        request = Request(text, chosen, recording, speaker, language, emotion)
        return Script.of(family, self._model, replace(request, prompt_text=prompt_text, instruct=instruct))

    def _settings(self, given: dict[str, object]) -> SynthesisSection:
        given = {name: value for name, value in given.items() if value is not None}
        if "vocoder" in given:
            raise UsageError("The vocoder is chosen once for all texts, with --vocoder or in Voice.load.")
        values = self.family.recipe.synthesis.model_dump() | given
        settings = validate(Settings(values, {(): "Cannot speak"}), SynthesisSection)
        refuse_ignored(given, self.family)
        return settings
