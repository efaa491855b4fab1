"""Whether the source's named voices have survived a fine-tune: each says the same texts before and after."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import soundfile
import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep.executor.checkpoint.selection import margin_of_error
from lockstep.executor.files import write_atomically
from lockstep.frontend.audio import resample
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder

from ..core.options import ModelOptions
from ..inference.options import SynthesizeOptions
from ..inference.requests import synthesize
from ..scoring.asr.base import Utterance
from ..scoring.recognizer import Recognizer
from ..scoring.scores import lower_is_better, samples_of

MOST_SPEAKERS, TEXTS = 20, 6
#: A voice has drifted if a measure is worse by more than this, and by more than its noise.
TOLERANCE = 0.1


@dataclass
class Change:
    """One metric before and after, with a value for each text."""

    measure: str
    before: list[float]
    after: list[float]

    @property
    def is_drift(self) -> bool:
        loss = lower_is_better(self.measure, fmean(self.after) - fmean(self.before))
        return loss > max(TOLERANCE, margin_of_error(self.after, self.before))

    def __str__(self) -> str:
        name = "likeness to itself" if self.measure == "similarity" else self.measure
        return f"{name} {fmean(self.before):.2f} -> {fmean(self.after):.2f}"


class Drift(NamedTuple):
    has_drifted: bool
    #: Each metric before and after, in words.
    metrics: str


class Comparison:
    """The same requests in each voice, spoken by the source and by the new weights."""

    def __init__(self, speakers: Sequence[str], texts: Sequence[str], language: str, folder: Path) -> None:
        self._language = language
        self.speakers, self._texts = list(speakers[:MOST_SPEAKERS]), list(islice(cycle(texts), TEXTS))
        self.requests, self.before, self.after = (
            folder / "requests.jsonl",
            folder / "before",
            folder / "after",
        )

    def speak(self, before: ModelOptions, after: ModelOptions, device: str) -> None:
        language = {"language": self._language} if self._language else {}
        rows = (
            {"utt": self._utt(speaker, n), "text": text, "speaker": speaker, "seed": 1000 * n} | language
            for speaker in self.speakers
            for n, text in enumerate(self._texts)
        )
        write_atomically({self.requests: (json.dumps(row) + "\n" for row in rows)})
        for model, folder in ((before, self.before), (after, self.after)):
            synthesize(SynthesizeOptions(model=model, requests=self.requests, out_dir=folder, device=device))

    def drifts(self, encoder: SpeakerEncoder, recognizer: Recognizer | None) -> dict[str, Drift]:
        """Compare the clips that `speak` has written, for each speaker."""
        drifts = {}
        with progress("Comparing the voices", len(self.speakers), "voice") as advance:
            for speaker in self.speakers:
                before, after = (self._clips(folder, speaker) for folder in (self.before, self.after))
                changes = [_likeness(encoder, before, after)]
                if recognizer is not None and not changes[0].is_drift:
                    errors = self._errors(recognizer, before), self._errors(recognizer, after)
                    changes += [Change("wer", *errors)] if errors[0] else []
                drifts[speaker] = Drift(any(each.is_drift for each in changes), ", ".join(map(str, changes)))
                advance(1)
        return drifts

    def _utt(self, speaker: str, number: int) -> str:
        plain = "".join(letter if letter.isalnum() else "_" for letter in speaker[:40])
        return f"{self.speakers.index(speaker)}_{plain}_{number}"

    def _clips(self, folder: Path, speaker: str) -> list[Tensor]:
        """They may be silent."""
        read = (
            soundfile.read(folder / f"{self._utt(speaker, n)}.wav", dtype="float32") for n in range(TEXTS)
        )
        return [resample(torch.from_numpy(samples), rate, RATE) for samples, rate in read]

    def _errors(self, recognizer: Recognizer, clips: Sequence[Tensor]) -> list[float]:
        rates = []
        for text, clip in zip(self._texts, clips, strict=True):
            said = Utterance(resample(clip, RATE, recognizer.sample_rate), text, self._language)
            heard = recognizer.transcribe([said])[0] if clip.any() else ""
            rates.append(recognizer.error_rates(text, heard, self._language))
        return samples_of([rate["wer"] for rate in rates if rate])


def _likeness(encoder: SpeakerEncoder, before: Sequence[Tensor], after: Sequence[Tensor]) -> Change:
    """Each clip is held against the mean of the source's clips of the other texts."""
    old, new = (torch.cat([encoder.embed(clip) for clip in clips]) for clips in (before, after))
    others = old.sum(0) - old
    return Change("similarity", *(F.cosine_similarity(each, others).tolist() for each in (old, new)))
