"""This module computes the metrics on synthesised speech, and on recordings through the same vocoder."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor, nn

from lockstep.device_errors import is_device_error
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.corpus.unnamed_languages import unlabelled_texts
from lockstep.frontend.progress import progress
from lockstep.frontend.speaker.voices import UNNAMED
from lockstep.frontend.text.identification import main_language, plain_language
from lockstep.length_groups import even_groups
from lockstep.models import ModelError

from ..core.errors import SetupError, UsageError
from ..core.family import Family
from ..core.speech import Request, Speech, levelled
from ..inference.samples import prompts_for, request_for, sample_of
from ..inference.speaker import Script, mel_of, speak_scripts
from .distances import mel_cepstral_distortion
from .kept_clips import KeptClips
from .media import Media, media_of
from .metric_models import Clip, MetricModels
from .scores import Example, Examples, means_of

log = logging.getLogger("lockstep.tools")


class _HasUtt(Protocol):
    utt: str


T = TypeVar("T")
Item = TypeVar("Item", bound=_HasUtt)

#: The requests that one rank speaks and measures together. There are fewer if the model speaks one by one,
#: so that more ranks take part.
TOGETHER, _TOGETHER_UNBATCHED = 16, 4
#: Each request has seeds of its own, or all would be lucky or unlucky together. Its pieces count upwards.
_SEEDS_APART = 1000


@contextmanager
def one_thread(device: torch.device) -> Iterator[None]:
    """Use one CPU thread. The threads go by the ranks, and their rounding can change the words spoken."""
    before = torch.get_num_threads()
    torch.set_num_threads(1 if device.type == "cpu" else before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _as_silence(name: str, utt: str) -> Iterator[None]:
    try:
        yield
    except (ModelError, UsageError) as error:
        if isinstance(error, SetupError) or is_device_error(error):
            raise
        log.warning("%s cannot speak %s, which counts as silence: %s", name, utt, error)


def speeches_of(scripts: Mapping[str, Script], name: str) -> dict[str, Speech]:
    """Speak the scripts together. What the model `name` cannot say is left out, with a warning."""
    speeches = {}
    for (utt, script), outcomes in zip(scripts.items(), speak_scripts([*scripts.values()]), strict=True):
        with _as_silence(name, utt):
            speeches[utt] = script.speech(script.sentences(outcomes))
    return speeches


def shared(
    ranks: Ranks, title: str, work: Callable[[list[Item]], list[T]], groups: list[list[Item]]
) -> dict[str, T]:
    """Run `work` on this rank's share of the groups, and return all ranks' results by utterance."""
    own, results = groups[ranks.rank :: ranks.world_size], dict[str, T]()
    with progress(title, sum(map(len, own))) as advance, one_thread(ranks.device):
        for items in own:
            results.update(zip((item.utt for item in items), work(items), strict=True))
            advance(len(items))
    return {utt: result for theirs in ranks.all_gather(results) for utt, result in theirs.items()}


def unnamed_language(text: str, usual: str) -> str:
    """Return the language of a text among others, most of which are in `usual`. A short one shows little."""
    own = plain_language(text)
    # English is told from other languages far more surely than those are from their relatives.
    is_exception = own and (own == "en") != (usual == "en")
    return own if is_exception or not usual else usual


@dataclass
class _Item:
    """An _Item is one utterance of the sample."""

    utt: str
    #: The request has a prompt and a recording.
    request: Any
    family: Family

    @property
    def real(self) -> Tensor:
        return self.request.recording.samples(self.family.sample_rate)

    @cached_property
    def seconds(self) -> float:
        return len(self.real) / self.family.sample_rate

    @cached_property
    def mel(self) -> Tensor:
        return mel_of(self.family, self.real)


class SpeechBench:
    """A SpeechBench speaks and measures a fixed sample of the CV data. All ranks must call its methods."""

    def __init__(
        self,
        family: Family,
        corpus: Corpus,
        count: int,
        metrics: Collection[str],
        models: MetricModels,
        ranks: Ranks,
        by_name: bool = False,
    ) -> None:
        """With `by_name`, a prompt gives the voice only where the model does not know the speaker."""
        self._by_name = by_name
        self._family, self._corpus, self._rate = family, corpus, family.sample_rate
        self._metrics, self._models, self._ranks = metrics, models, ranks
        pairs = sample_of(corpus, count)
        if "similarity" in metrics and all(row == prompt for row, prompt in pairs):
            raise UsageError(
                "similarity needs two utterances of one speaker in the CV data. Name the speakers there."
            )
        self._items = {row: self._item(row, prompt, number) for number, (row, prompt) in enumerate(pairs)}
        #: They go by the sample alone and never by the ranks, since a batch changes the rounding.
        self._groups = self._grouped(list(self._items.values()))
        #: The speech of the last `measure`.
        self.clips = KeptClips(ranks)
        self._ceiling_clips = KeptClips(ranks)
        #: The languages that the recogniser is told, each with one of its texts.
        self.languages: dict[str, str] = {}
        if models.recognizer is not None:
            requests = [item.request for item in self._items.values()]
            self.languages = {self._language_of(request): request.text for request in requests}
            models.check_languages(self.languages)

    def __len__(self) -> int:
        return len(self._items)

    def measure(self, model: nn.Module | None, name: str, interrupted: Callable[[], bool] = bool) -> Examples:
        """Return the examples in the sample's order. `name` is for messages. An idle rank needs no model."""

        self.clips = KeptClips(self._ranks)

        def measured(items: list[_Item]) -> list[Example]:
            if interrupted():
                return [{} for _ in items]
            clips = self._speak(model, items, name)
            self.clips.keep((item.utt for item in items), clips)
            examples = self._values(items, clips)
            return [
                {"speaker": request.speaker, "text": request.text, "prompt": request.prompt.name} | example
                for request, example in zip((item.request for item in items), examples, strict=True)
            ]

        return self._in_order(shared(self._ranks, "Synthesising", measured, self._groups))

    def trial_run(self, model: nn.Module) -> None:
        """Speak and measure the longest requests on this rank alone, to show the memory that takes."""
        self._values(self._groups[0], self._speak(model, self._groups[0], "The trial"))

    @cached_property
    def ceiling(self) -> dict[str, float]:
        def measured(items: list[_Item]) -> list[Example]:
            pairs = zip(items, self._vocoded(items), strict=True)
            clips = [self._clip(item, wav, True, item.seconds) for item, wav in pairs]
            self._ceiling_clips.keep((item.utt for item in items), clips)
            return self._values(items, clips)

        examples = shared(self._ranks, "Measuring the recordings", measured, self._groups)
        return means_of(self._in_order(examples), self._metrics)

    def audio(
        self, load: Callable[[], nn.Module], name: str, utts: Sequence[str], kept: KeptClips, originals: bool
    ) -> dict[str, Media]:
        """Return the very speech that was measured, for the page. `utts` need not be in the sample.

        What has not been `kept` is spoken by the model that `load` returns.
        """
        ids = self._corpus.table["utt"]
        rows = pc.index_in(pa.array(utts, ids.type), ids).drop_null().to_pylist()
        prompts = prompts_for(self._corpus, rows)
        wanted = [self._items.get(row) or self._item(row, prompts[row], 0) for row in rows]
        clips, vocoded = kept.gathered(utts), self._ceiling_clips.gathered(utts if originals else ())
        if missing := {item.utt for item in wanted} - clips.keys():
            # A measured clip is the same again only in its own group.
            groups = [own for own in self._groups if self._metrics and missing & {item.utt for item in own}]
            missing -= {item.utt for own in groups for item in own}
            groups += self._grouped([item for item in wanted if item.utt in missing])
            model = load()

            def spoken(items: list[_Item]) -> list[Clip]:
                """A prompt must not go to other ranks: it holds the corpus, and tensors on this GPU."""
                return [replace(clip, prompt=None) for clip in self._speak(model, items, name)]

            clips |= shared(self._ranks, "Speaking for the page", spoken, groups)

        def media(item: _Item) -> Media:
            wavs = {"synthesised": clips[item.utt].samples}
            if originals:
                copy = vocoded[item.utt].samples if item.utt in vocoded else self._vocoded([item])[0]
                wavs |= {
                    "prompt": item.request.prompt.samples(self._rate),
                    "real": item.real,
                    "vocoded": copy,
                }
            return media_of({key: (wav, self._rate) for key, wav in wavs.items()}, self._family.spectrogram)

        found = shared(
            self._ranks, "Drawing the page", lambda items: [*map(media, items)], [[each] for each in wanted]
        )
        return {item.utt: found[item.utt] for item in wanted}

    def _grouped(self, items: list[_Item]) -> list[list[_Item]]:
        most = TOGETHER if self._family.speech_batch > 1 else _TOGETHER_UNBATCHED
        groups = even_groups([len(item.request.text) for item in items], most)
        return [[items[number] for number in group] for group in groups]

    def _item(self, row: int, prompt: int, number: int) -> _Item:
        settings = self._family.recipe.synthesis
        settings = settings.model_copy(update={"seed": settings.seed + number * _SEEDS_APART})
        request: Request = request_for(self._corpus, row, prompt, settings)
        return _Item(self._corpus.utterance(row).utt, request, self._family)

    def _language_of(self, request: Request) -> str:
        named = self._family.recipe.text.normalizer.named_language(request.language)
        return named or unnamed_language(request.text, self._usual_language)

    @cached_property
    def _usual_language(self) -> str:
        return main_language(unlabelled_texts(self._corpus.table))

    def _in_order(self, examples: Examples) -> Examples:
        return {item.utt: examples[item.utt] for item in self._items.values()}

    @torch.no_grad()
    def _vocoded(self, items: list[_Item]) -> list[Tensor]:
        return list(map(levelled, self._family.resynthesize_many([item.real for item in items])))

    def _speak(self, model: Any, items: list[_Item], name: str) -> list[Clip]:
        """A diverged checkpoint should rank last, not end the job. So what it cannot say is silence."""
        scripts: dict[str, Script] = {}
        for item in items:
            request, name_of_voice = item.request, item.request.speaker or UNNAMED
            if self._by_name and name_of_voice in self._family.speakers:
                request = replace(request, prompt=None, speaker=name_of_voice)
            with _as_silence(name, item.utt):
                scripts[item.utt] = Script.of(self._family, model, request)
        speeches, clips = speeches_of(scripts, name), []
        for item in items:
            speech, expected = speeches.get(item.utt), item.seconds / item.request.settings.speed
            wav = torch.zeros(0) if speech is None else torch.from_numpy(speech.samples)
            clips.append(self._clip(item, wav, speech is None or speech.ended, expected))
        return clips

    def _clip(self, item: _Item, wav: Tensor, ended: bool, expected: float) -> Clip:
        request = item.request
        prompt = None if request.prompt.name == item.utt else request.prompt
        language = "" if self._models.recognizer is None else self._language_of(request)
        return Clip(wav, self._rate, request.text, language, prompt, expected, ended)

    def _values(self, items: list[_Item], clips: list[Clip]) -> list[Example]:
        examples = self._models.measure(clips, lambda: self._family.data.encoder)
        if "mcd" in self._metrics:
            for item, clip, values in zip(items, clips, examples, strict=True):
                values["mcd"] = mel_cepstral_distortion(mel_of(self._family, clip.padded), item.mel), 1
        return examples
