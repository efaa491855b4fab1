"""A family's `data` reads a kind of dataset, holds what was learnt from it, and makes its loaders."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
from torch import Tensor

from lockstep import migrations
from lockstep.conf.loader import RecipeError
from lockstep.frontend.cache import digest
from lockstep.frontend.corpus.corpus import Corpus
from lockstep.frontend.loading.indexed import ShardedStream
from lockstep.frontend.loading.sharded import LoaderOptions, ShardedLoader
from lockstep.frontend.speaker.encoder import SpeakerEncoder
from lockstep.frontend.text.vocabulary import Vocabulary

from . import voices
from .errors import UsageError
from .prompts import StoredPrompts
from .rows import Rows
from .speech import Request

if TYPE_CHECKING:
    from .family.data import Preprocessing

#: This is the type of an opened dataset, such as a corpus.
D = TypeVar("D")
#: A data state, like the identity of some data, is plain values as a checkpoint's YAML holds them.
State = Mapping[str, Any]
DataLoader = ShardedLoader | ShardedStream

#: This key of a checkpoint's YAML lists which of its other keys hold the data state.
STATE_KEYS = "state_keys"
#: This key of the data state holds `Family.state`, so that no key of a family's can clash with Lockstep's.
OWN_STATE = "family_state"
#: These keys of the data state bear on no batch, and on no model whose weights are then loaded.
_FOR_SPEAKING = ("voices", "prompts", "languages", "mel_statistics")


class Data(ABC, Generic[D]):
    """`state` holds what was learnt from the training data. With the recipe, it rebuilds the model."""

    weight_unit = "examples"
    memory_advice = "Lower dataset.batch_size, and raise train_conf.batches_per_step to keep the step's size."

    def __init__(self, family: "Preprocessing", state: State) -> None:
        self.family, self.recipe, self.device = family, family.recipe, family.device
        self.state = dict(state)
        if OWN_STATE in state:
            self.state[OWN_STATE] = deepcopy(state[OWN_STATE])
        self.prompts = StoredPrompts(self.state)
        self._vocabulary: tuple[object, Vocabulary] | None = None

    # These members are public, as the manual shows them.

    @property
    def vocabulary(self) -> Vocabulary:
        """The learnt symbols. The recipe says how text is read, so that a command can set the language."""
        stored, text = self.state.get("vocabulary"), self.recipe.text
        if self._vocabulary is None or self._vocabulary[0] is not stored:
            if stored is None:  # A published model has learnt nothing here.
                vocabulary = Vocabulary.empty(text)
            else:
                vocabulary = Vocabulary.from_dict(stored).with_normalizer(text.normalizer)
            self._vocabulary = stored, vocabulary.with_tags(self.recipe.new_tokens)
        return self._vocabulary[1]

    def sizes(self) -> dict[str, int]:
        """Return the sizes that a model's constructor takes from the data."""
        return {}

    def embedding_of(self, request: Request) -> Tensor:
        """Return the (D,) speaker embedding of a request's prompt, or else of the speaker that it names."""
        return voices.embedding_of(self, request)

    # The commands use the rest.

    @cached_property
    def encoder(self) -> SpeakerEncoder:
        """The recipe's CAM++, which must be the one that the model was trained with."""
        weights = self.recipe.speaker_encoder.weights
        encoder = SpeakerEncoder.load(weights, cache_dir=self.recipe.data.cache_dir)
        known = self.state.get("speaker_encoder", {}).get("identity")
        if known not in (None, "stored", encoder.identity):
            raise UsageError(
                f"The model's speaker encoder is {known}, but {weights} is {encoder.identity}. "
                "Set speaker_encoder.weights to those weights."
            )
        return encoder.to(self.device)

    @abstractmethod
    def read(self, sources: Sequence[str], *, train: bool, resuming: State | None = None) -> D:
        """Open some data. `resuming` is the identity that it had when the run began."""

    @abstractmethod
    def identity(self, data: D) -> State:
        """Return plain values that differ when the data does."""

    def loader(
        self, data: D, *, train: bool, rank: int = 0, world_size: int = 1, workers: bool = True
    ) -> DataLoader:
        """Return one rank's batches. Those for CV come in a fixed order, with fixed seeds."""
        section = self.recipe.loader
        options = LoaderOptions(
            train=train,
            rank=rank,
            world_size=world_size,
            seed=self.recipe.train_conf.seed,
            num_workers=self.recipe.num_workers(self.device) if workers else 0,
            prefetch=section.prefetch,
            pin_memory=section.pin_memory and self.device.type == "cuda",
        )
        return self._loader(data, options)

    @abstractmethod
    def _loader(self, data: D, options: LoaderOptions) -> DataLoader: ...

    def learn(self, data: D) -> None:
        """Add to `state` what a new run needs. What a source model has brought along is kept."""

    def settings(self) -> dict[str, Any]:
        """Return the settings that give the model's inputs their meaning, and so cannot change under it."""
        return {}

    def input_state(self) -> State:
        """Return the part of `state` that the batches and the model's shape may depend on."""
        state = {key: value for key, value in self.state.items() if key not in _FOR_SPEAKING and value}
        return state | {"speaker_encoder": state.get("speaker_encoder", {}).get("identity")}

    def input_settings(self) -> object:
        """Return the settings outside the recipe's sections on data that the batches depend on."""
        return None

    def symbols(self) -> dict[str | int, Sequence[str]]:
        """Return, for each key of a batch that holds learnt ids, what those ids stand for."""
        return {}

    def loss_scale(self) -> dict[str, object]:
        """Return what the data adds to `Family.loss_scale`."""
        return {}

    def statistics(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the arguments of a model's `set_statistics`."""
        return {}

    def corpus_of(self, data: D) -> Corpus | None:
        """Return the recordings and their texts, if the data has any."""
        return None

    def origins(self, data: D) -> np.ndarray | None:
        """Return the source of each piece of the data, or None if the sources make sense only together."""
        return None

    def without(self, train: D, cv: D) -> D:
        """Return the training data less what the CV data has too, or `train` itself if they share nothing."""
        return train

    def hold_out(self, data: D) -> tuple[D, D | None]:
        """Return the training and the CV data of a run that was given no CV data."""
        return data, None

    def subset(self, data: D, count: int) -> D:
        """Return `count` examples, chosen by the data alone, or all if there are fewer, for `--overfit`."""
        raise UsageError(
            f"--overfit cannot choose among the examples of the stream {self.recipe.dataset_name}. Leave it "
            "out, and give a few examples as both --train_data and --cv_data."
        )

    def report(self, data: D, name: str, folder: Path | None) -> None:
        """Log what the data holds, and write what was skipped into `folder`."""

    def index(self, sources: Sequence[str], train: bool, vocabulary: Vocabulary | None) -> Corpus:
        """Return the corpus however bad it is, for `check_data`."""
        raise UsageError(
            f"This recipe trains on {self.recipe.dataset_name}. This tool checks speech corpora."
        )

    def check(self, rows: Rows, vocabulary: Vocabulary, train: bool) -> None:
        """Fail, for `check_data`, if training would."""

    def _text_settings(self) -> dict[str, object]:
        text = self.recipe.text
        settings: dict[str, str] = {"kind": text.kind}
        if text.tokenizer is not None and Path(text.tokenizer).expanduser().exists():
            settings["tokenizer"] = digest(Vocabulary.empty(text).to_dict()["tokenizer"])
        return {"text": settings}


def data_for(family: "Preprocessing", state: State) -> Data:
    """Return the data of the recipe's `dataset.name`, unless the family's members would be ignored by it."""
    from .other_data import OwnData, TextData  # These derive from Data.
    from .speech_data import CropData, SpeechData

    name, dataset = type(family).__name__, family.recipe.dataset_name
    if (family.makes_batches or family.stores_prompts) and dataset != "speech":
        raise RecipeError(f"{name} makes its batches or prompts of a speech corpus. Leave dataset.name out.")
    if family.has_features and not family.makes_batches:
        raise RecipeError(f"{name} has `features`, but no method `collate` that puts them into a batch.")
    kinds: dict[str, type[Data]] = {
        "speech": SpeechData,
        "speech_tokens": SpeechData,
        "crops": CropData,
        "text": TextData,
    }
    data = kinds.get(dataset, OwnData)(family, state)
    data.weight_unit = family.weight_unit or data.weight_unit
    data.memory_advice = family.memory_advice or data.memory_advice
    return data


def state_in(metadata: State) -> State:
    """Return the data state that a checkpoint's YAML or an export's settings hold."""
    return {key: metadata[key] for key in migrations.state_keys(metadata)}


def stored_state(state: State) -> State:
    """Return a data state in the form that `state_in` reads."""
    kept = {key: value for key, value in state.items() if value or key != OWN_STATE}
    return {STATE_KEYS: list(kept), **kept}
