"""These are the models that some metrics need: a speech recogniser, and a predictor of naturalness."""

import io
import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from lockstep.frontend.audio import resample
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder

from ..core.errors import UsageError
from ..core.speech import Recording
from .recognizer import Recognizer
from .scores import Example
from .seed_wer import seed_wer

log = logging.getLogger("lockstep.tools")

#: Speech that is no longer than this has ended at once. It is measured as `SILENCE_SECONDS` of silence.
AT_ONCE_SECONDS, SILENCE_SECONDS = 0.1, 0.5
#: Speech has run away below this share of its recording's length, or above this multiple and a second.
SHORTEST, LONGEST = 1 / 3, 2


def is_runaway(seconds: float, expected: float, ended: bool) -> bool:
    return not (ended and max(AT_ONCE_SECONDS, SHORTEST * expected) < seconds <= LONGEST * expected + 1)


@dataclass(frozen=True, eq=False)
class Clip:
    """A Clip is speech to be measured, with what it should say and whose voice it should have."""

    samples: Tensor  # (N,) on the CPU
    sample_rate: int
    text: str
    language: str = ""
    #: Without a prompt there is no `similarity`, and without the seconds that it should take no `runaway`.
    prompt: Recording | None = None
    expected_seconds: float | None = None
    ended: bool = True

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def is_mute(self) -> bool:
        return self.seconds <= AT_ONCE_SECONDS

    @property
    def padded(self) -> Tensor:
        """These are the samples, or some silence in place of too few."""
        return torch.zeros(round(SILENCE_SECONDS * self.sample_rate)) if self.is_mute else self.samples

    @cached_property
    def wav_16k(self) -> Tensor:
        return resample(self.padded, self.sample_rate, RATE)


class Naturalness:
    """This callable predicts the mean opinion score of speech, with DistillMOS."""

    def __init__(self) -> None:
        try:
            from distillmos import ConvTransformerSQAModel
        except ImportError as error:
            raise UsageError(f"mos needs DistillMOS: pip install distillmos ({error})") from None
        with redirect_stdout(io.StringIO()):  # It prints where its weights lie.
            self.model: nn.Module = ConvTransformerSQAModel().eval()

    @torch.no_grad()
    def __call__(self, wav_16k: Tensor) -> float:
        """Return the opinion score of (N,) samples, from 1 to 5."""
        return float(self.model(wav_16k[None].to(next(self.model.parameters()).device)))


class MetricModels:
    """MetricModels holds the models that `metrics` need. They start on the CPU."""

    def __init__(self, metrics: Collection[str], asr_model: str, asr_language: str | None) -> None:
        self.metrics, self._asr_language = {*metrics}, asr_language
        self.recognizer: Recognizer | None = None
        if {"wer", "cer", "seed_wer"} & {*metrics}:
            log.info("Loading %s.", asr_model)
            self.recognizer = Recognizer(asr_model, asr_language)
        self.naturalness = Naturalness() if "mos" in metrics else None

    def to(self, device: torch.device) -> "MetricModels":
        for each in (self.recognizer, self.naturalness):
            if each is not None:
                each.model.to(device)
        return self

    def measure(self, clips: Sequence[Clip], encoder: Callable[[], SpeakerEncoder]) -> list[Example]:
        """Return each clip's metrics, each a value and a weight, and what was `heard`.

        The other clips change only the rounding. `encoder` returns the recipe's speaker encoder.
        """
        examples = [Example() for _ in clips]
        for clip, values in zip(clips, examples, strict=True):
            if "runaway" in self.metrics and clip.expected_seconds is not None:
                values["runaway"] = float(is_runaway(clip.seconds, clip.expected_seconds, clip.ended)), 1
            if "similarity" in self.metrics and clip.prompt is not None:
                voice = encoder().embed(clip.prompt.samples(RATE))[0]
                values["similarity"] = float(encoder().embed(clip.wav_16k)[0] @ voice), 1
            if self.naturalness is not None:
                values["mos"] = 1.0 if clip.is_mute else self.naturalness(clip.wav_16k), 1
            if (recognizer := self.recognizer) is not None:
                heard = "" if clip.is_mute else recognizer.transcribe(clip.wav_16k, clip.text, clip.language)
                rates = recognizer.error_rates(clip.text, heard, clip.language)
                if "seed_wer" in self.metrics:
                    rates |= seed_wer(clip.text, heard, self._asr_language or clip.language)
                values |= {key: rate for key, rate in rates.items() if key in self.metrics} | {"heard": heard}
        return examples
