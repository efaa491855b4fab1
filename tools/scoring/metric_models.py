"""These are the models that some metrics need: for words, for voices, and for naturalness."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from lockstep.frontend.audio import resample
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder

from ..core.metrics import ERROR_RATES
from ..core.settings import ListeningSection
from ..core.speech import Recording
from .asr.base import Utterance
from .metric_cache import cached
from .naturalness import Naturalness
from .recognizer import Recognizer
from .scores import Example
from .seed_wer import seed_wer
from .speaker_model import SpeakerModel

#: Speech that is no longer than this has ended at once. It is measured as `SILENCE_SECONDS` of silence.
AT_ONCE_SECONDS, SILENCE_SECONDS = 0.1, 0.5
#: Speech has run away below this share of its recording's length, or above this multiple and a second.
SHORTEST, LONGEST = 1 / 3, 2


def is_runaway(seconds: float, expected: float, ended: bool) -> bool:
    return not (ended and max(AT_ONCE_SECONDS, SHORTEST * expected) < seconds <= LONGEST * expected + 1)


def with_recipe_keys(error: Exception) -> str:
    """Return the message of an error, with the recipe's keys in place of the flags for the metric models."""
    return re.sub("--(?=asr_|speaker_model)", "listening.", str(error))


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
    _resampled: dict[int, Tensor] = field(default_factory=dict, init=False, repr=False)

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

    def at(self, rate: int) -> Tensor:
        """Return the `padded` samples at another rate."""
        if rate not in self._resampled:
            self._resampled[rate] = resample(self.padded, self.sample_rate, rate)
        return self._resampled[rate]


class MetricModels:
    """MetricModels holds the models that `metrics` need. They start on the CPU."""

    def __init__(
        self,
        metrics: Collection[str],
        asr_model: str,
        asr_language: str | None,
        speaker_model: str | None = None,
    ) -> None:
        self.metrics, self._asr_language = {*metrics}, asr_language
        self.recognizer: Recognizer | None = None
        if ERROR_RATES & self.metrics:
            self.recognizer = Recognizer(asr_model, asr_language)
        self.speaker_model: SpeakerModel | None = None
        if "similarity" in metrics and speaker_model:
            self.speaker_model = SpeakerModel(speaker_model)
        self.naturalness = Naturalness() if "mos" in metrics else None

    @classmethod
    def of_recipe(cls, metrics: Collection[str], listening: ListeningSection) -> "MetricModels":
        return cls(metrics, listening.asr_model, listening.asr_language, listening.speaker_model)

    @property
    def needs_encoder(self) -> bool:
        """This says whether `measure` asks for the recipe's speaker encoder."""
        return "similarity" in self.metrics and self.speaker_model is None

    def to(self, device: torch.device) -> "MetricModels":
        for each in (self.recognizer, self.speaker_model, self.naturalness):
            if each is not None:
                each.model.to(device)
        return self

    def check_languages(self, texts: Mapping[str, str]) -> None:
        """Raise now, and on every rank, what `measure` would raise for a text in each of these languages."""
        for language, text in texts.items():
            if "seed_wer" in self.metrics:
                seed_wer(text, text, self._asr_language or language)
            if self.recognizer is not None:
                self.recognizer.check_language(text, language)

    def measure(self, clips: Sequence[Clip], encoder: Callable[[], SpeakerEncoder]) -> list[Example]:
        """Return each clip's metrics, each a value and a weight, and what was `heard`.

        The other clips change only the rounding, and a language that `Recognizer.transcribe` has to guess.
        `encoder` returns the recipe's speaker encoder.
        """
        examples = {clip: Example() for clip in clips}
        sounding = [clip for clip in examples if not clip.is_mute]
        for clip, values in examples.items():
            if "runaway" in self.metrics and clip.expected_seconds is not None:
                values["runaway"] = float(is_runaway(clip.seconds, clip.expected_seconds, clip.ended)), 1
        prompts = {clip: clip.prompt for clip in examples if clip.prompt is not None}
        if "similarity" in self.metrics and prompts:
            model = self.speaker_model or encoder()
            cosines = cached(lambda: _voice_inputs(prompts, model), lambda: _similarities(prompts, model))
            for clip, cosine in zip(prompts, cosines, strict=True):
                examples[clip]["similarity"] = cosine, 1
        if (naturalness := self.naturalness) is not None:
            wavs = [clip.at(RATE) for clip in sounding]
            opinions = cached(lambda: ("mos", wavs), lambda: naturalness(wavs))
            scores = dict(zip(sounding, opinions, strict=True))
            for clip, values in examples.items():
                values["mos"] = scores.get(clip, 1.0), 1
        if (recognizer := self.recognizer) is not None:
            said = [Utterance(clip.at(recognizer.sample_rate), clip.text, clip.language) for clip in sounding]
            texts = cached(lambda: ("heard", recognizer.identity, said), lambda: recognizer.transcribe(said))
            transcripts = dict(zip(sounding, texts, strict=True))
            for clip, values in examples.items():
                heard = transcripts.get(clip, "")
                rates = recognizer.error_rates(clip.text, heard, clip.language)
                if "seed_wer" in self.metrics:
                    rates |= seed_wer(clip.text, heard, self._asr_language or clip.language)
                values |= {key: rate for key, rate in rates.items() if key in self.metrics} | {"heard": heard}
        return [examples[clip].copy() for clip in clips]


def _voice_inputs(prompts: Mapping[Clip, Recording], model: SpeakerModel | SpeakerEncoder) -> object:
    rate = model.sample_rate
    pairs = [(clip.at(rate), prompt.name, prompt.samples(rate)) for clip, prompt in prompts.items()]
    return "similarity", model.identity, pairs


def _similarities(prompts: Mapping[Clip, Recording], model: SpeakerModel | SpeakerEncoder) -> list[float]:
    """Return the cosine between each clip and its prompt, whose embedding is kept in the Recording.

    A kept embedding serves only beside the same other prompts, and the clips have a batch of their own.
    Otherwise the rounding would depend on what this rank has measured before.
    """
    distinct = sorted(dict.fromkeys(prompts.values()), key=lambda prompt: prompt.name)
    key, batch, rate = ("voice", model.identity), [prompt.name for prompt in distinct], model.sample_rate
    if any(key not in prompt.cache or prompt.cache[key][0] != batch for prompt in distinct):
        vectors = model.embed_clips([prompt.samples(rate) for prompt in distinct]).cpu()
        for prompt, vector in zip(distinct, vectors, strict=True):
            prompt.cache[key] = batch, vector
    voices = torch.stack([prompt.cache[key][1] for prompt in prompts.values()])
    return (model.embed_clips([clip.at(rate) for clip in prompts]).cpu() * voices).sum(1).tolist()
