"""These are a request for speech, the recordings that it may name, and the speech that answers it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.frontend.audio import AUDIO_SUFFIXES, decode_opening, encode_audio, resample, write_audio
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.text.sentences import split_sentences, spoken_length
from lockstep.models.errors import ModelError

from .settings import SynthesisSection

PROMPT_SECONDS = 30  # More tells nothing new about a voice, and costs memory.
#: This is the rate of a row whose corpus does not tell its own.
_USUAL_RATE = 24000
AnyPath = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Recording:
    """A Recording is an audio file's opening, or an utterance of a corpus."""

    name: str
    #: The (N,) samples and their rate, or the corpus and the row.
    audio: tuple[Tensor, int] | None = None
    place: tuple[Corpus, int] | None = None
    #: What is said in it, where a corpus tells.
    text: str | None = None
    #: For what a family has computed from it.
    cache: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def of_file(cls, path: AnyPath) -> "Recording":
        samples, rate = decode_opening(os.fspath(path), PROMPT_SECONDS)
        return cls(os.fspath(path), audio=(torch.from_numpy(samples), rate))

    @classmethod
    def of_row(cls, corpus: Corpus, row: int) -> "Recording":
        return cls(corpus.utterance(row).utt, place=(corpus, row), text=corpus.table["text"][row].as_py())

    @property
    def sample_rate(self) -> int:
        """The recording's own rate, at which `samples` resamples nothing."""
        if self.place is not None:
            return int(self.place[0].column("sample_rate")[self.place[1]]) or _USUAL_RATE
        assert self.audio is not None
        return self.audio[1]

    def samples(self, rate: int) -> Tensor:
        """Return the (N,) samples at `rate`, on the CPU."""
        if self.place is not None:
            return self.place[0].audio(self.place[1], rate)
        assert self.audio is not None
        return resample(*self.audio, rate)


@dataclass(frozen=True)
class Request:
    text: str
    #: `seed`, `speed` and the other keys of the recipe's `synthesis` section.
    settings: SynthesisSection = SynthesisSection()
    #: The voice, as a recording or by name. In CV and scoring a request has both.
    prompt: Recording | None = None
    speaker: str | None = None
    language: str = ""
    emotion: str | None = None
    #: In CV and scoring, the real utterance that the speech is compared with. A vocoder copies it.
    recording: Recording | None = None
    #: Whatever a family's `prepare` wants its `speak` to know.
    prepared: Any = None
    #: What is said in the prompt, and how the text is to be said.
    prompt_text: str | None = None
    instruct: str | None = None

    def sentences(self) -> list["Request"]:
        """Return a request for each sentence. The text of a real utterance stays whole."""
        longest = self.settings.max_characters
        texts = [self.text] if self.recording else split_sentences(self.text, longest, spoken_length)
        return [self.piece(number, text) for number, text in enumerate(texts)]

    def piece(self, number: int, text: str, prepared: Any = None) -> "Request":
        """Return a part of this request, with a seed of its own."""
        settings = self.settings.model_copy(update={"seed": self.settings.seed + number})
        return replace(self, text=text, settings=settings, prepared=prepared)


@dataclass(frozen=True, eq=False)
class Speech:
    samples: np.ndarray  # (N,) float32, mono, within [-1, 1]
    sample_rate: int
    mel: np.ndarray  # (T, n_mels), a log-mel; pauses have no frames
    text: str
    #: False if the model ran to its limit. One that ends at once gives no samples.
    ended: bool = True

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.sample_rate

    def save(self, path: AnyPath | IO[bytes], format: str | None = None) -> None:
        """Write the samples to a path, or to an open binary file, which stays open and need not seek.

        The `format`, such as wav or flac, is by default the name's suffix. An open file without one gets WAV.
        """
        samples = torch.from_numpy(self.samples)
        if isinstance(path, str | os.PathLike):
            return write_audio(path, samples, self.sample_rate, kind=format)
        name = str(getattr(path, "name", "the open file"))
        suffix = os.path.splitext(name)[1].lower()
        kind = format or (suffix[1:] if suffix in AUDIO_SUFFIXES else "wav")
        path.write(encode_audio(samples, self.sample_rate, kind, name))


@contextmanager
def seeded(request: Request, device: torch.device) -> Iterator[None]:
    """Within this, random numbers depend on the request's seed alone. Afterwards they are as they were."""
    with kept_random_state(device):
        seed_all(device, request.settings.seed)
        torch.manual_seed(request.settings.seed)  # As a model's own examples set it.
        yield


def levelled(samples: Tensor) -> Tensor:
    """Return the (N,) samples on the CPU, turned down if they would clip."""
    samples = samples.float().cpu()
    if samples.ndim != 1 or not len(samples) or not samples.isfinite().all():
        raise ModelError("the speech is empty, or holds samples that are not numbers; check the weights")
    return samples / (samples.abs().max() / 0.99).clamp(min=1)
