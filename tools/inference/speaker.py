"""From a request for speech to its samples: first everything is checked, and then it is spoken."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from lockstep.conf.loader import Settings
from lockstep.conf.validation import validate
from lockstep.frontend import write_audio
from lockstep.frontend.corpus.stamps import stamp
from lockstep.frontend.text.speaking import Piece
from lockstep.models import MelRegression

from ..core.errors import UsageError
from ..core.flags import LABELS
from ..core.voices import read_prompt
from ..core.settings import SynthesisSection
from .synthesizer import Conditioning, Synthesizer
from ..core.trained import Trained

log = logging.getLogger("lockstep.tools")

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Speech:
    samples: np.ndarray  # (N,) float32, mono, within [-1, 1]
    sample_rate: int
    mel: np.ndarray  # (T, n_mels) the log-mel that the vocoder was given; pauses have no frames
    text: str

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: AnyPath) -> None:
        """In the format that the suffix names, such as .wav or .flac."""
        write_audio(path, torch.from_numpy(self.samples), self.sample_rate)


@dataclass(frozen=True)
class Script:
    """A text that has been checked, with all that it takes to say it."""

    text: str
    pieces: list[Piece]
    voice: Conditioning
    settings: SynthesisSection
    synthesizer: Synthesizer
    model: Any

    def sentences(self) -> Iterator[Speech]:
        """Each but the last ends in the pause, which gives a player time while the next is made."""
        synthesizer, count = self.synthesizer, sum(bool(piece.ids) for piece in self.pieces)
        for number, (piece, mel, _) in enumerate(self._mels(), 1):
            wav = torch.cat([synthesizer.vocode(mel), *[synthesizer.pause] * (number < count)])
            yield Speech(wav.numpy(), synthesizer.rate, mel.cpu().numpy(), piece.text)

    def joined(self, sentences: Iterable[Speech]) -> Speech:
        samples, mels = zip(*((each.samples, each.mel) for each in sentences), strict=True)
        return Speech(np.concatenate(samples), self.synthesizer.rate, np.concatenate(mels), self.text)

    def mel(self) -> np.ndarray:
        return torch.cat([mel for _, mel, _ in self._mels()]).cpu().numpy()

    def _mels(self) -> Iterator[tuple[Piece, torch.Tensor, torch.Tensor]]:
        return self.synthesizer.mels(self.model, self.pieces, self.voice, self.settings)


class ScriptWriter:
    """Turns requests into scripts for one model. What can be wrong with a request is found here."""

    def __init__(self, trained: Trained) -> None:
        self._model = trained.model()
        self.synthesizer = Synthesizer(trained.task, self._model)
        self._cached_voice = lru_cache(maxsize=256)(self._voice)
        _ = self.synthesizer.vocoder  # One that does not fit should fail now.

    def write(
        self,
        text: str,
        where: str = "",
        /,
        *,
        prompt: AnyPath | None = None,
        speaker: str | None = None,
        language: str | None = None,
        emotion: str | None = None,
        **settings: Any,
    ) -> Script:
        """`where` starts a warning about this request."""
        synthesizer, chosen = self.synthesizer, self._settings(settings)
        pieces = synthesizer.pieces(
            text, language or synthesizer.usual_language(speaker), chosen.max_characters
        )
        path = None if prompt is None else os.path.expanduser(prompt)
        voice = self._cached_voice(path, path and stamp(path), speaker, language, emotion)
        if unknown := list(dict.fromkeys(symbol for piece in pieces for symbol in piece.unknown)):
            listed = ", ".join(map(repr, unknown[:20])) + ", ..." * (len(unknown) > 20)
            log.warning("%sLeaving out what is unknown to the model: %s", where, listed)
        return Script(text, pieces, voice, chosen, synthesizer, self._model)

    def _settings(self, given: dict[str, Any]) -> SynthesisSection:
        given = {name: value for name, value in given.items() if value is not None}
        if "vocoder" in given:
            raise UsageError("The vocoder is chosen once for all texts, with --vocoder or in Voice.load.")
        values = self.synthesizer.task.recipe.synthesis.model_dump() | given
        settings = validate(Settings(values, {(): "Cannot speak"}), SynthesisSection)
        # A regression draws no random numbers, so every seed is as good as applied.
        applied = {
            *self.synthesizer.accepted,
            "max_characters",
            *["seed"] * isinstance(self._model, MelRegression),
        }
        if ignored := sorted(given.keys() - applied):
            raise UsageError(f"This model has no setting {ignored[0]}. Leave it out.")
        return settings

    def _voice(self, prompt: str | None, _stamp: int | None, *labels: str | None) -> Conditioning:
        """The file's stamp is part of the cache's key, so that a prompt that has changed is read again."""
        names = dict(zip(LABELS, labels, strict=True))
        if not self.synthesizer.takes_embedding:
            return self._by_labels(prompt, names)
        if prompt is None:
            return self._by_name(names["speaker"])
        return self.synthesizer.voice_of(read_prompt(prompt))

    def _by_name(self, speaker: str | None) -> Conditioning:
        known = self.synthesizer.speakers
        if not known:
            raise UsageError(
                "This checkpoint stores no voices, so it needs a recording of one. Give a prompt."
            )
        if speaker is None and len(known) > 1:
            listed = ", ".join(known[:20]) + ", ..." * (len(known) > 20)
            raise UsageError(f"This model has several voices. Give a prompt, or name a speaker: {listed}.")
        return self.synthesizer.stored_voice(known[0] if speaker is None else str(speaker))

    def _by_labels(self, prompt: str | None, names: dict[str, str | None]) -> Conditioning:
        synthesizer = self.synthesizer
        if not synthesizer.task.learnt["labels"].get("language"):
            names["language"] = None  # It only says how the text is read.
        voice = synthesizer.voice_named(names)
        listed = ", ".join(synthesizer.speakers[:20])
        if prompt is not None and not names["speaker"]:
            way_out = f", and name a speaker: {listed}" if listed else ""
            raise UsageError(f"This model cannot copy a voice. Leave the prompt out{way_out}.")
        if listed and not voice["speaker"]:
            raise UsageError(f"Name a speaker: {listed}.")
        return voice
