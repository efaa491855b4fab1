"""These members of a family say how a speech corpus becomes its batches, and what it learns from that."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.features import Feature
from lockstep.frontend.loading.batching import Batch, Batching
from lockstep.frontend.row import Row
from lockstep.frontend.text.normalization import END, START
from lockstep.frontend.text.vocabulary import UNKNOWN

from ..data import OWN_STATE
from ..family_batches import batching_of
from ..rows import Rows
from .model import M, Model


class Preprocessing(Model[M]):
    """A family that defines `collate` makes its own batches. Any other gets the built-in speech batch.

    The members from `own_frontend` on are for a family that brings a whole data pipeline along.
    """

    #: Whether one typical clip of each trained speaker is kept, for the requests that name that speaker.
    stores_prompts = False
    #: What the `weight` in the model's result counts, and how to make a batch smaller, in words for the log.
    weight_unit: str | None = None
    memory_advice: str | None = None
    #: Whether texts and audio go to a pipeline of the family's own. Lockstep then indexes a corpus as it is
    #: written, and learns nothing from it.
    own_frontend = False

    def features(self, train: bool) -> Mapping[str, Feature]:
        """Return, by name, what is computed once for each utterance. `train` is false for CV data."""
        return {}

    def collate(self, rows: Sequence[Row]) -> Batch:
        """Return the batch of any rows, in their order. It may run in a loader's worker, so on the CPU."""
        raise NotImplementedError

    def learn(self, rows: Rows) -> None:
        """Add to `self.state` what a new run learns from its training data. It runs on every rank."""

    @property
    def state(self) -> dict[str, Any]:
        """The family's own part of the data state. Every checkpoint and export holds these plain values."""
        return self.data.state.setdefault(OWN_STATE, {})

    def tokenize(self, text: str, language: str) -> Sequence[int | None] | None:
        """Return a text's tokens for `check_data`, with None for an unknown symbol, or None if unable to."""
        if self.makes_batches or "vocabulary" not in self.data.state:
            return None
        vocabulary = self.data.vocabulary
        ids = vocabulary.encode_normalized(vocabulary.normalized(text, language).strip(START + END))
        return [None if each == UNKNOWN else each for each in ids]

    def published_tokens(self) -> Collection[str]:
        """Return the added tokens of a published folder's tokenizer, among which are its tags."""
        return ()

    def indexed(self, corpus: Corpus) -> None:
        """Take note of a corpus as soon as it is indexed. The first one is that of training."""

    def select(self, corpus: Corpus, *, train: bool, dry: bool = False) -> Corpus | Rows:
        """Return what the model can use of a corpus. A `dry` call, by `check_data`, does no slow work."""
        return corpus

    def check_data(self, rows: Rows, train: bool) -> None:
        """Raise, for `check_data`, what training would raise for the result of a dry `select`."""

    def hold_out(self, rows: Rows) -> tuple[Rows, Rows] | None:
        """Return the training and the CV rows of a run that has no CV data, if the family splits them."""
        return None

    def batching(self, rows: Rows, train: bool) -> Batching:
        """Return all that the loader needs, for a family that also says what each row costs."""
        return batching_of(self, rows, train)

    @property
    def collates(self) -> bool:
        return type(self).collate is not Preprocessing.collate

    @property
    def makes_batches(self) -> bool:
        return self.collates or type(self).batching is not Preprocessing.batching

    @property
    def has_features(self) -> bool:
        return type(self).features is not Preprocessing.features
