"""This module does the slow work on a recording a section at a time, and caches each result."""

import functools
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.files import write_atomically, writing
from lockstep.frontend.audio import resample
from lockstep.frontend.cache import digest
from lockstep.frontend.errors import BadClip
from lockstep.frontend.progress import progress
from lockstep.frontend.recordings.pauses import BLOCK, Phrase, SpeechDetector
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder

from ...scoring.naturalness import Naturalness
from .asr import CtcAligner, Transcriber
from .sources import Recording

T = TypeVar("T")
Span = tuple[float, float]

REVISION = 2  # Raise it when a model gives other results for the same audio, so that they are computed again.
_SECTION = 120.0  # seconds of audio that are held, worked on and saved together


@dataclass(frozen=True)
class Settings:
    """The settings are all that decides a recording's clips, besides its audio and its text."""

    asr_model: str
    aligner: str
    speaker_weights: str
    trust_text: bool
    max_seconds: float


def _model_key(name: str) -> str:
    """Return a model's id. Add the sizes and times of its files if it is a path, since those may change."""
    path = Path(name).expanduser()
    if not name or not path.exists():
        return name
    files = sorted(each for each in (path.iterdir() if path.is_dir() else [path]) if each.is_file())
    return digest([(each.name, each.stat().st_size, each.stat().st_mtime_ns) for each in files])


class Models:
    """Each model is loaded when it is first needed."""

    def __init__(self, settings: Settings, device: torch.device, cache_dir: str | None) -> None:
        self.settings, self._device, self._cache_dir = settings, device, cache_dir
        #: The cache knows each model by these.
        self.asr_key, self.aligner_key, self.encoder_key = map(
            _model_key, (settings.asr_model, settings.aligner, settings.speaker_weights)
        )
        self.key = self.asr_key, self.aligner_key, self.encoder_key, settings.trust_text, settings.max_seconds

    @functools.cached_property
    def detector(self) -> SpeechDetector:
        return SpeechDetector()

    @functools.cached_property
    def aligner(self) -> CtcAligner:
        return CtcAligner(self.settings.aligner, self._device)

    @functools.cached_property
    def transcriber(self) -> Transcriber:
        return Transcriber(self.settings.asr_model, self._device)

    @functools.cached_property
    def encoder(self) -> SpeakerEncoder:
        return SpeakerEncoder.load(self.settings.speaker_weights, cache_dir=self._cache_dir).to(self._device)

    @functools.cached_property
    def naturalness(self) -> Naturalness:
        predictor = Naturalness()
        predictor.model.to(self._device)
        return predictor


class Work:
    """The work on a recording reads it a section at a time, and caches the results in `folder`.

    With `ranks`, all of them do this work at once and share its sections. They must end it with `join`.
    """

    def __init__(
        self, recording: Recording, folder: Path, models: Models, ranks: Ranks | None = None
    ) -> None:
        self.recording, self.models, self.settings, self._folder = recording, models, models.settings, folder
        self._ranks = ranks

    def cached(self, about: Any, compute: Callable[[], T], holds: Callable[[T], bool] = bool) -> T:
        """Return what `compute` gave for this recording and `about`, in this run or an earlier one."""
        name = digest(REVISION, self.recording.key, about)
        path = self._folder / name[:2] / f"{name}.pt"
        with suppress(FileNotFoundError):
            if holds(found := torch.load(path, weights_only=True)[0]):
                return found
        own = path.with_suffix(f".{os.environ.get('RANK', 0)}")  # Two ranks may compute one result.
        write_atomically({own: [found := compute()]})  # A bare string would be written as text.
        with writing(path):
            own.replace(path)
        return found

    @functools.cached_property
    def _outline(self) -> tuple[list[Phrase], float]:
        def find() -> tuple[list[tuple[float, ...]], float]:
            spans = ((start, start + BLOCK) for start in itertools.count(0, BLOCK))
            phrases, seconds = self.models.detector.phrases(map(at_16k, self.recording.read(spans)))
            return list(map(tuple, phrases)), seconds

        phrases, seconds = self.cached("phrases", find)
        return [Phrase(*each) for each in phrases], seconds

    @property
    def phrases(self) -> list[Phrase]:
        return self._outline[0]

    @property
    def seconds(self) -> float:
        return self._outline[1]

    @property
    def has_sections(self) -> bool:
        return sum(phrase.end - phrase.start for phrase in self.phrases) > _SECTION

    def span(self, phrases: range) -> Span:
        return self.phrases[phrases[0]].start, self.phrases[phrases[-1]].end

    def each(
        self,
        task: str,
        spans: Sequence[Span],
        about: Callable[[range], Any],
        compute: Callable[[range, list[tuple[np.ndarray, int]]], list[T]],
        holds: Callable[[list[T]], bool] = bool,
    ) -> Iterator[T]:
        """Yield a result for each of the sorted `spans`. `about` has what else a section's depend on.

        The sections go by the spans alone and never by the ranks, since a batch changes the rounding.
        """
        ends = np.cumsum([end - start for start, end in spans])
        firsts = [0, *(np.flatnonzero(np.diff(ends // _SECTION)) + 1).tolist(), len(spans)]
        sections = list(filter(None, itertools.starmap(range, itertools.pairwise(firsts))))

        def results(some: list[range]) -> Iterator[T]:
            audio = enumerate(self.recording.read(spans))

            def computed(section: range) -> list[T]:
                clips = list(itertools.islice((clip for at, clip in audio if at in section), len(section)))
                if len(clips) < len(section):
                    name = self.recording.clip.name
                    raise BadClip("truncated_audio", f"{name} has changed while it was read")
                return compute(section, clips)

            with progress(f"{self.recording.name}: {task}", sum(map(len, some)), "span") as advance:
                for section in some:
                    described = task, spans[section.start : section.stop], about(section)
                    yield from self.cached(described, functools.partial(computed, section), holds)
                    advance(len(section))

        if (ranks := self._ranks) is not None:
            with suppress(BadClip):  # Every rank meets it below, since its section is not in the cache.
                deque(results(sections[ranks.rank :: ranks.world_size]), maxlen=0)
            ranks.all_gather(True)
        yield from results(sections)


def join(ranks: Ranks) -> None:
    """Answer the ranks that still share sections, so that none hangs if a fault has ended this one's work."""
    while any(ranks.all_gather(False)):
        pass


def at_16k(clip: tuple[np.ndarray, int]) -> Tensor:
    return resample(torch.from_numpy(clip[0]), clip[1], RATE)
