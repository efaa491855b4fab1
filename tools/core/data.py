"""What training and scoring ask of a kind of data. `tasks.py` has the built-in kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lockstep.executor.checkpoint.weights_files import grown, load_weights, read_info, read_weights
from lockstep.frontend import Vocabulary
from lockstep.frontend.cache import digest
from lockstep.models.lm.preference import TokenScoring
from lockstep.models.lm.speech_lm import TOKEN_SCORING

from .errors import UsageError
from .recipe import Recipe


class Task(ABC):
    """`learnt` holds what was learnt from the training data. With the recipe it rebuilds the model."""

    weight_unit = "examples"
    #: Whether `load_start` takes files that the executor would refuse.
    loads_leniently = False
    memory_advice = "Lower dataset.batch_size, and raise train_conf.batches_per_step to keep the step's size."

    def __init__(self, recipe: Recipe, device: torch.device, learnt: dict[str, Any] | None = None) -> None:
        self.recipe, self.device, self.learnt = recipe, device, dict(learnt or {})

    @abstractmethod
    def read(self, sources: Sequence[str], *, train: bool, resuming: Any = None) -> Any:
        """Open some data. `resuming` is the identity that it had when the run began."""

    @abstractmethod
    def identity(self, data: Any) -> dict[str, Any]:
        """Plain values that differ when the data does."""

    @abstractmethod
    def loader(self, data: Any, *, train: bool, rank: int = 0, world_size: int = 1) -> Any:
        """One rank's batches. Those for CV come in a fixed order, with fixed seeds."""

    def learn(self, data: Any) -> None:  # noqa: B027
        """Add to `learnt` what a new run needs. What a source model has brought along is kept."""

    def settings(self) -> dict[str, Any]:
        """The settings that give the model's inputs their meaning, and so cannot change under it."""
        return {}

    def sizes(self) -> dict[str, int]:
        """The constructor arguments that come from the data."""
        return {}

    def statistics(self) -> dict[str, Any]:
        """The arguments of a model's `set_statistics`."""
        return {}

    @property
    def is_pretrained(self) -> bool:
        """Whether `prepare_model` loads weights."""
        return False

    def prepare_model(self, model: Any) -> None:  # noqa: B027
        """Load published weights into the model of a run that starts from no checkpoint."""

    def construct(self) -> nn.Module | None:
        """The model, if it is not the recipe that names it."""
        return None

    def load_start(self, model: nn.Module, path: Path) -> list[str]:
        """Give a whole model the weights of a file. Returns the keys of the tables that have gained rows."""
        weights = read_weights(path)[0]
        larger = grown(model, weights) if read_info(path) else {}
        load_weights(model, weights | larger, path)
        return list(larger)

    def token_scoring(self) -> TokenScoring:
        """How DPO reads the model."""
        if self.recipe.model.name != "speech_lm":
            raise UsageError("DPO is for speech_lm and for the llm of CosyVoice 2. Leave train_conf.dpo out.")
        return TOKEN_SCORING

    def without(self, train: Any, cv: Any) -> Any:
        """The training data less what the CV data has too. It is `train` itself if they share nothing."""
        return train

    def hold_out(self, data: Any) -> tuple[Any, Any]:
        """Training and CV data, where no CV data was given."""
        return data, None

    def report(self, data: Any, name: str, folder: Path | None) -> None:  # noqa: B027
        """Log what the data holds, and write what was skipped into `folder`."""

    def _text_settings(self) -> dict[str, Any]:
        text = self.recipe.text
        settings: dict[str, Any] = {"kind": text.kind}
        if text.tokenizer is not None and Path(text.tokenizer).expanduser().exists():
            settings["tokenizer"] = digest(Vocabulary.empty(text).to_dict()["tokenizer"])
        return {"text": settings}

    def _loader_options(self) -> dict[str, Any]:
        loader = self.recipe.loader
        pin = loader.pin_memory and self.device.type == "cuda"
        workers, seed = self.recipe.num_workers(self.device), self.recipe.train_conf.seed
        return {"num_workers": workers, "prefetch": loader.prefetch, "pin_memory": pin, "seed": seed}
