"""GRPO's batches are texts, each with the prompt that all its samples share."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from lockstep.executor.seeding import seed_of
from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.errors import BadClip, DataError
from lockstep.frontend.loading.indexed import IndexedLoader
from lockstep.frontend.loading.sharded import LoaderOptions
from lockstep.frontend.speaker.voices import UNNAMED
from lockstep.frontend.text.sentences import split_sentences

from ...core.data import Data, State
from ...core.errors import SetupError, UsageError
from ...core.family import Family
from ...core.speech import PROMPT_SECONDS, Recording, Request
from .texts import Text, has_no_audio, read_texts

log = logging.getLogger("lockstep.tools")

_TRIED = 16  # Texts that are prepared before the first step.


@dataclass
class Texts:
    rows: list[Text]
    #: (N,) the number of each row's source.
    origins: np.ndarray

    def only(self, kept: Sequence[int]) -> "Texts":
        return Texts([self.rows[row] for row in kept], self.origins[list(kept)])


class Group(NamedTuple):
    """A Group is one sentence to sample. It holds plain values, since FSDP may send it to another rank."""

    utt: str
    #: It is prepared, and no longer has its prompt.
    request: Request
    #: A row of the prompts' corpus.
    prompt: int


class GrpoData(Data[Texts]):
    """GrpoData takes the place of the family's own data, which reads the prompts and holds the state."""

    family: Family
    weight_unit = "samples"
    memory_advice = (
        "Lower train_conf.grpo.samples or texts_per_batch, synthesis.max_characters, or data.max_seconds for "
        "shorter prompts; or set train_conf.lora.rank=16."
    )

    def __init__(self, family: Family, prompts: Sequence[str] | None, texts: Sequence[str]) -> None:
        super().__init__(family, {})
        encoding = self.recipe.data.encoding
        if not (sources := prompts or [each for each in texts if not has_no_audio(each, encoding)]):
            raise UsageError("GRPO needs voices to say the texts in. Give a speech corpus as --prompts.")
        #: This lends the prompts.
        self.corpus = self._index(sources, train=True)
        self.recording = lru_cache(maxsize=256)(partial(Recording.of_row, self.corpus))
        self._usable = np.flatnonzero(self.corpus.column("seconds") < PROMPT_SECONDS)
        if not len(self._usable):
            raise UsageError(f"--prompts needs clips of under {PROMPT_SECONDS} s. Run `lockstep prepare`.")

    def read(self, sources: Sequence[str], *, train: bool, resuming: State | None = None) -> Texts:
        """Return a row for each sentence.

        CV takes a fixed sample of `listening.requests` from each source.
        """
        recipe, rows, origins = self.recipe, [], []
        for number, source in enumerate(map(str, sources)):
            whole = read_texts(source, recipe.data.encoding, lambda each: self._index([each], train))
            longest = recipe.synthesis.max_characters
            own = [row._replace(text=each) for row in whole for each in split_sentences(row.text, longest)]
            if not own:
                raise DataError(f"{source} holds no text. Write one sentence in each line.")
            if not train:
                chosen = np.random.default_rng(0).permutation(len(own))[: recipe.listening.requests]
                own = [own[row] for row in sorted(chosen)]
            rows += own
            origins += [number] * len(own)
        return Texts(rows, np.array(origins))

    def identity(self, data: Texts) -> State:
        texts = digest([row[1:] for row in data.rows])
        return {"sentences": len(data.rows), "texts": texts, "prompts": self.corpus.identity}

    def origins(self, data: Texts) -> np.ndarray:
        return data.origins

    def without(self, train: Texts, cv: Texts) -> Texts:
        held = {row.text for row in cv.rows}
        kept = [number for number, row in enumerate(train.rows) if row.text not in held]
        return train if len(kept) in (0, len(train.rows)) else train.only(kept)

    def hold_out(self, data: Texts) -> tuple[Texts, Texts | None]:
        """Take a share of each source's sentences, up to `listening.requests`, if that makes two or more."""
        grpo, held = self.recipe.train_conf.grpo, list[int]()
        assert grpo is not None
        for source in np.unique(data.origins):
            distinct = {data.rows[row].text: row for row in np.flatnonzero(data.origins == source).tolist()}
            count = min(self.recipe.listening.requests, int(grpo.holdout * len(distinct)))
            held += np.random.default_rng(0).permutation(list(distinct.values()))[:count].tolist()
        if len(held) < 2:
            return data, None
        cv = data.only(sorted(held))
        return self.without(data, cv), cv

    def subset(self, data: Texts, count: int) -> Texts:
        return data.only(sorted(np.random.default_rng(0).permutation(len(data.rows))[:count].tolist()))

    def report(self, data: Texts, name: str, folder: Path | None) -> None:
        log.info("%s: %s sentences, with %s prompts", name, f"{len(data.rows):,}", f"{len(self._usable):,}")

    def _loader(self, data: Texts, options: LoaderOptions) -> IndexedLoader:
        grpo = self.recipe.train_conf.grpo
        assert grpo is not None
        weights = (self.recipe.data.weights or [1.0] * (data.origins.max() + 1)) if options.train else ()
        longest = np.argsort([-len(row.text.encode()) for row in data.rows], kind="stable").tolist()
        options = replace(options, num_workers=0, pin_memory=False)  # Preparing a request needs the device.
        return IndexedLoader(
            _Groups(self, data, options.train), grpo.texts_per_batch, options, weights, longest
        )

    def check_speakable(self, data: Texts) -> None:
        """A text that cannot be said is left out when its turn comes, so find out now if that is most."""
        faults, rows = [], np.random.default_rng(0).permutation(len(data.rows))[:_TRIED].tolist()
        for row in rows:
            try:
                self.groups(data.rows[row], seed_of(self.recipe.train_conf.seed, row))
            except _Unspeakable as fault:
                faults.append(fault)
        if 2 * len(faults) > len(rows):
            raise UsageError(f"The model cannot say {len(faults)} of {len(rows)} texts tried. {faults[0]}")

    def groups(self, text: Text, seed: int) -> list[Group]:
        """Return a group for each piece that the family cuts the text into. The seed decides the prompt."""
        family, table, row = self.family, self.corpus.table, self._prompt_for(text, seed)
        speaker, settings = table["speaker"][row].as_py(), self.recipe.synthesis
        request = Request(text.text, settings.model_copy(update={"seed": seed}), self.recording(row), speaker)
        usual = family.data.state.get("languages", {})  # As in synthesis, for a text that names none.
        request = replace(request, language=text.language or usual.get(speaker, usual.get("", "")))
        if "instruct" in family.request_keys:
            request = replace(request, instruct=text.instruct or None)
        if self.recipe.listening.by_name and (speaker or UNNAMED) in family.speakers:
            request = replace(request, prompt=None, speaker=speaker or UNNAMED)
        try:
            pieces = family.prepare(family.with_voice(request))
            return [Group(text.utt, replace(piece, prompt=None), row) for piece in pieces]
        except SetupError:
            raise
        except (UsageError, DataError, BadClip) as error:
            raise _Unspeakable(f"{text.utt}, with the prompt {self.recording(row).name}: {error}") from None

    def expected_seconds(self, text: str) -> float:
        """Return a text's length at the prompts' pace.

        A byte lasts about as long in Chinese as in English.
        """
        return self._seconds_per_byte * len(text.encode()) / self.recipe.synthesis.speed

    @cached_property
    def _seconds_per_byte(self) -> float:
        size = pc.sum(pc.binary_length(self.corpus.table["text"])).as_py()
        return float(self.corpus.column("seconds").sum()) / size

    @cached_property
    def _by_speaker(self) -> dict[str, list[int]]:
        rows: dict[str, list[int]] = {}
        names = self.corpus.table["speaker"].take(self._usable).to_pylist()
        for row, name in zip(self._usable.tolist(), names, strict=True):
            rows.setdefault(name or UNNAMED, []).append(row)
        return rows

    def _prompt_for(self, text: Text, seed: int) -> int:
        """Return a prompt of the text's own speaker, if there is any, but none that gives the text away."""
        rows = self._by_speaker.get(text.speaker, self._usable) if text.speaker else self._usable
        drawn = [int(rows[at]) for at in np.random.default_rng(seed).integers(len(rows), size=8)]
        texts = self.corpus.table["text"]
        return next((row for row in drawn if text.text not in texts[row].as_py()), drawn[0])

    def _index(self, sources: Sequence[str], train: bool) -> Corpus:
        corpus = self.family.data.index(sources, train, None)
        corpus.check()
        return corpus


class _Unspeakable(Exception):
    pass


class _Groups:
    """This is a dataset for `IndexedLoader`. What is drawn goes by the seed, the epoch and the row."""

    tiling = 0, 1

    def __init__(self, data: GrpoData, texts: Texts, train: bool) -> None:
        self._data, self._train, self._epoch = data, train, 0
        self.rows, self.origins = texts.rows, texts.origins

    def __len__(self) -> int:
        return len(self.rows)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __getitem__(self, row: int) -> list[Group]:
        text = self.rows[row]
        key = (self._epoch, row) if self._train else ("cv", text.text)
        try:
            return self._data.groups(text, seed_of(self._data.recipe.train_conf.seed, *key))
        except _Unspeakable as fault:
            log.warning("Leaving out %s", fault)
            return []

    def collate(self, items: list[list[Group]]) -> dict[str, object] | None:
        groups = [group for item in items for group in item]
        return {"utts": [group.utt for group in groups], "groups": groups} if groups else None
