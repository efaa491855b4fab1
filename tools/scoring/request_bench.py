"""This module measures the speech for a list of requests, whether a model says it or a folder holds it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.audio import decode, read_audio, resample
from lockstep.frontend.mel import MelConfig, MelSpectrogram
from lockstep.frontend.speaker.encoder import RATE, SpeakerEncoder
from lockstep.frontend.text.identification import main_language
from lockstep.length_groups import even_groups

from ..core.errors import UsageError
from ..core.speech import Recording
from ..inference.request_lists import SpeechRequest, find_file
from ..inference.speaker import Script, ScriptWriter, naming
from .distances import mel_cepstral_distortion
from .kept_clips import KeptClips
from .media import Media, media_of
from .metric_models import Clip, MetricModels
from .scores import Example, Examples
from .speech import TOGETHER, shared, speeches_of, unnamed_language

#: The metrics that compare the speech with a real recording of its text.
_NEED_GROUND_TRUTH = ("mcd", "runaway")


@dataclass
class _Item:
    utt: str
    request: SpeechRequest
    ground_truth: Path | None


@dataclass(frozen=True)
class _Said:
    """This is what a system has made of one request."""

    samples: Tensor  # (N,)
    sample_rate: int
    speed: float = 1.0
    ended: bool = True


#: A system is a model or a folder. It gives its speech for a group of requests.
System = Callable[[list[_Item]], list[_Said]]


def model_system(writer: ScriptWriter, name: str) -> System:
    """Return the system that says each request as `synthesize` does, or gives silence where it cannot."""

    def speak(items: list[_Item]) -> list[_Said]:
        scripts = {item.utt: _script(writer, item) for item in items}
        speeches, rate = speeches_of(scripts, name), writer.family.sample_rate
        return [
            _Said(torch.from_numpy(speech.samples), rate, script.pieces[0].settings.speed, speech.ended)
            if (speech := speeches.get(utt))
            else _Said(torch.zeros(0), rate)
            for utt, script in scripts.items()
        ]

    return speak


def folder_system(folder: Path) -> System:
    def read(item: _Item) -> _Said:
        samples, rate = _read(folder / item.request.out)
        speed = item.request.options.get("speed")
        speed = speed if isinstance(speed, int | float) and speed > 0 else 1.0
        # `synthesize` writes some zeros where a model has ended at once.
        return _Said(samples if samples.any() else samples[:0], rate, speed)

    return lambda items: [*map(read, items)]


def _script(writer: ScriptWriter, item: _Item) -> Script:
    return writer.write(item.request.text, prompt=item.request.prompt, **item.request.options)


def _read(path: Path) -> tuple[Tensor, int]:
    samples, rate = decode(str(path), str(path))
    return torch.from_numpy(samples), rate


class RequestBench:
    """A RequestBench measures any system on the same requests. All ranks must call its methods.

    It holds the audio of one group at a time, and reads it anew for each system.
    """

    def __init__(
        self, listing: Path, requests: Sequence[SpeechRequest], metrics: Collection[str], ranks: Ranks
    ) -> None:
        """Refuse the `metrics` that these requests of the file `listing` cannot give."""
        self._listing, self._metrics, self._ranks = listing, metrics, ranks
        self._spectrogram = MelSpectrogram(MelConfig(preset="16k"))
        if "similarity" in metrics and not any(request.prompt for request in requests):
            raise UsageError(f"similarity needs prompts, and {listing} has none. Leave that metric out.")
        self._items = [self._item(request) for request in requests]
        #: They go by the list alone and never by the ranks, since a batch changes the rounding.
        self._groups = [
            [self._items[number] for number in group]
            for group in even_groups([len(request.text) for request in requests], TOGETHER)
        ]
        self._refuse("Checking the requests", self._check_request)

    def check_folder(self, folder: Path) -> None:
        """Refuse a folder with gaps. No stand-in would do, since silence can score better than bad speech."""
        if not folder.is_dir():
            raise UsageError(f"--wavs {folder} is no folder. Give one that holds UTT.wav for each request.")
        if faults := self._faults("Checking the WAVs", lambda item: _read(folder / item.request.out)):
            raise UsageError(
                f"{folder} has no readable WAV for {len(faults)} of {len(self._items)} requests "
                f"({some_of([*faults])}). The first is {next(iter(faults.values()))}. Without them a system "
                f"could look better than it is. Make these files, or take their lines out of {self._listing}."
            )

    def check_model(self, writer: ScriptWriter, name: str) -> None:
        """Refuse a request that the model does not take, before any is spoken."""
        self._refuse("Checking the requests", lambda item: _script(writer, item), f"{name} cannot speak ")

    def measure(
        self,
        system: System,
        models: MetricModels,
        encoder: Callable[[], SpeakerEncoder],
        kept: KeptClips | None,
    ) -> Examples:
        """Return the examples in the list's order, and put the speech into `kept` if that is given."""
        languages = {} if models.recognizer is None else self._languages
        models.check_languages({languages.get(item.utt, ""): item.request.text for item in self._items})

        def measured(items: list[_Item]) -> list[Example]:
            # A prompt is not kept for the next group, or its embedding would round by the ranks.
            prompts = {path: Recording.of_file(path) for item in items if (path := item.request.prompt)}
            reals, clips = [*map(self._real, items)], list[Clip]()
            for item, said, real in zip(items, system(items), reals, strict=True):
                text, language = item.request.text, languages.get(item.utt, "")
                prompt = prompts[item.request.prompt] if item.request.prompt else None
                expected = None if real is None else len(real) / RATE / said.speed
                clips.append(
                    Clip(said.samples, said.sample_rate, text, language, prompt, expected, said.ended)
                )
            if kept is not None:
                kept.keep((item.utt for item in items), clips)
            return [*map(self._example, items, clips, reals, models.measure(clips, encoder))]

        examples = shared(self._ranks, "Measuring", measured, self._groups)
        return {item.utt: examples[item.utt] for item in self._items}

    def audio(
        self, load: Callable[[], System], utts: Sequence[str], kept: KeptClips, originals: bool
    ) -> dict[str, Media]:
        """Return the measured speech for the page. What has not been `kept` comes from `load`'s system."""
        said = {utt: _Said(clip.samples, clip.sample_rate) for utt, clip in kept.gathered(utts).items()}
        if missing := {*utts} - said.keys():
            groups = [own for own in self._groups if missing & {item.utt for item in own}]
            said |= shared(self._ranks, "Speaking for the page", load(), groups)

        def media(item: _Item) -> Media:
            wavs = {"synthesised": (said[item.utt].samples, said[item.utt].sample_rate)}
            if originals and item.request.prompt:
                prompt = Recording.of_file(item.request.prompt)
                wavs["prompt"] = prompt.samples(prompt.sample_rate), prompt.sample_rate
            if originals and item.ground_truth:
                wavs["real"] = _read(item.ground_truth)
            return media_of(wavs, self._spectrogram)

        wanted = [[item] for item in self._items if item.utt in utts]
        found = shared(self._ranks, "Drawing the page", lambda items: [*map(media, items)], wanted)
        return {utt: found[utt] for utt in utts}

    def _example(self, item: _Item, clip: Clip, real: Tensor | None, values: Example) -> Example:
        example: Example = {"speaker": item.request.options.get("speaker", ""), "text": clip.text}
        if clip.prompt is not None:
            example["prompt"] = clip.prompt.name
        if real is not None and "mcd" in self._metrics:
            mel = self._spectrogram(resample(clip.padded, clip.sample_rate, RATE))
            example["mcd"] = mel_cepstral_distortion(mel, self._spectrogram(real)), 1
        return example | values

    def _item(self, request: SpeechRequest) -> _Item:
        name = request.ground_truth
        truth = find_file(name, self._listing) if name else None
        if truth is None and (needing := [each for each in _NEED_GROUND_TRUTH if each in self._metrics]):
            lack = f"there is no {name:.200}" if name else "the row names none"
            raise UsageError(
                f"{request.where}{needing[0]} needs a real recording of the text, and {lack}. Give it as "
                "ground_truth, which is the fifth field of a meta.lst, or leave that metric out."
            )
        return _Item(request.out.stem, request, truth)

    def _real(self, item: _Item) -> Tensor | None:
        """Return the ground truth at 16 kHz, if a metric needs it."""
        if item.ground_truth is None or not any(each in self._metrics for each in _NEED_GROUND_TRUTH):
            return None
        return read_audio(item.ground_truth, RATE)

    def _check_request(self, item: _Item) -> None:
        if not item.request.text.strip():
            raise UsageError("The text is empty.")
        if item.request.prompt:
            Recording.of_file(item.request.prompt)
        if item.ground_truth:
            _read(item.ground_truth)

    @cached_property
    def _languages(self) -> dict[str, str]:
        """These go by the list alone, so that every system is heard alike."""
        labels = {item.utt: item.request.options.get("language") for item in self._items}
        usual = main_language([item.request.text for item in self._items if not labels[item.utt]])
        return {
            each.utt: labels[each.utt] or unnamed_language(each.request.text, usual) for each in self._items
        }

    def _faults(self, title: str, check: Callable[[_Item], object]) -> dict[str, str]:
        """Return on every rank what `check` raises, by utterance and in the list's order."""

        def fault_of(item: _Item) -> str:
            try:
                with naming(item.request.where):
                    check(item)
            except UsageError as error:
                return str(error)
            return ""

        found = shared(self._ranks, title, lambda items: [*map(fault_of, items)], self._groups)
        return {item.utt: found[item.utt] for item in self._items if found[item.utt]}

    def _refuse(self, title: str, check: Callable[[_Item], object], start: str = "") -> None:
        if faults := self._faults(title, check):
            raise UsageError(start + next(iter(faults.values())))
