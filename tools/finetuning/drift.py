"""Whether the source's named voices have survived a fine-tune: each says the same texts before and after."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import soundfile
import torch

from lockstep.executor.checkpoint.selection import margin_of_error
from lockstep.executor.files import write_atomically
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.encoder import SpeakerEncoder

from ..core.options import ModelOptions
from ..core.speech import Recording
from ..inference.options import SynthesizeOptions
from ..inference.requests import synthesize
from ..scoring.metric_models import Clip, MetricModels
from ..scoring.scores import lower_is_better, samples_of, values_of

MOST_SPEAKERS, TEXTS = 20, 6
_HALF = TEXTS // 2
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
        self._speakers, self._texts = list(speakers[:MOST_SPEAKERS]), list(islice(cycle(texts), TEXTS))
        self._listing, self.before, self.after = (
            folder / "requests.jsonl",
            folder / "before",
            folder / "after",
        )
        label = {"language": language} if language else {}
        self.requests = [
            {"utt": self._utt(speaker, n), "text": text, "speaker": speaker, "seed": 1000 * n} | label
            for speaker in self._speakers
            for n, text in enumerate(self._texts)
        ]

    def speak(self, model: ModelOptions, folder: Path, device: str) -> list[Path]:
        """Speak the requests into `folder`, and return their files."""
        write_atomically({self._listing: (json.dumps(row) + "\n" for row in self.requests)})
        synthesize(SynthesizeOptions(model=model, requests=self._listing, out_dir=folder, device=device))
        return [folder / f"{row['utt']}.wav" for row in self.requests]

    def drifts(self, models: Mapping[str, MetricModels], encoder: SpeakerEncoder) -> dict[str, Drift]:
        """Compare each speaker's clips by one metric after another, until one shows a drift."""

        def values(metric: str, clips: Sequence[Clip]) -> list[float]:
            examples = models[metric].measure(clips, lambda: encoder)
            return samples_of(values_of({str(n): each for n, each in enumerate(examples)}, metric).values())

        drifts = {}
        with progress("Comparing the voices", len(self._speakers), "voice") as advance:
            for speaker in self._speakers:
                (before, after), changes = self._clips(speaker), list[Change]()
                for metric in models:
                    if not any(each.is_drift for each in changes) and (old := values(metric, before)):
                        changes.append(Change(metric, old, values(metric, after)))
                drifts[speaker] = Drift(any(each.is_drift for each in changes), ", ".join(map(str, changes)))
                advance(1)
        return drifts

    def _utt(self, speaker: str, number: int) -> str:
        plain = "".join(letter if letter.isalnum() else "_" for letter in speaker[:40])
        return f"{self._speakers.index(speaker)}_{plain}_{number}"

    def _clips(self, speaker: str) -> tuple[list[Clip], list[Clip]]:
        """Return the clips before and after. The source's speech of the other half is each one's prompt."""
        before, after = (
            [self._clip(folder / f"{self._utt(speaker, n)}.wav", text) for n, text in enumerate(self._texts)]
            for folder in (self.before, self.after)
        )
        prompts = [_joined(speaker, before[_HALF:]), _joined(speaker, before[:_HALF])]

        def prompted(clips: Sequence[Clip]) -> list[Clip]:
            return [replace(clip, prompt=prompts[n // _HALF]) for n, clip in enumerate(clips)]

        return prompted(before), prompted(after)

    def _clip(self, path: Path, text: str) -> Clip:
        """`synthesize` has written silence where the model ended at once."""
        samples, rate = soundfile.read(path, dtype="float32")
        return Clip(
            torch.from_numpy(samples) if samples.any() else torch.zeros(0), rate, text, self._language
        )


def _joined(name: str, clips: Sequence[Clip]) -> Recording:
    whole = replace(clips[0], samples=torch.cat([clip.samples for clip in clips]))
    return Recording(name, audio=(whole.padded, whole.sample_rate))
