"""A family: one kind of model, with all that the commands need to know about it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from lockstep.executor.checkpoint.weights_files import load_weights
from lockstep.frontend.mel import MelSpectrogram
from lockstep.models.lm.preference import TokenScoring

from . import exported
from .data import data_for
from .errors import UsageError
from .recipe import Plugin, Recipe
from .speech import Request, Speech
from .vocoders import load_vocoder


class Family:
    """Override `build` to train and score, and `speak` to be heard and measured. The rest is optional."""

    #: The keys of the recipe's `model` section, which `self.settings` then holds.
    Settings: type[BaseModel] = Plugin
    #: Further sections of the recipe, by name: each one's class, and its default or `...` for none.
    sections: Mapping[str, tuple[Any, Any]] = {}
    #: The default of `dataset.name`: how a corpus becomes batches.
    dataset = "speech"
    #: Which of the costly keys `embedding` and `wav_16k` a batch of speech needs.
    batch_keys: Collection[str] = ("embedding",)
    #: Settings that change the loss of given weights. `score` gives all its checkpoints the same ones.
    loss_settings: Collection[str] = ()
    #: What a request may set besides its text and its voice. Anything else is refused, not ignored.
    request_keys: Collection[str] = ("seed", "max_characters")
    #: The recipe by which `lockstep finetune` trains, and values by dotted key that it lays over that.
    finetune_recipe = "finetune"
    finetune_settings: Mapping[str, Any] = {
        "train_conf.max_epoch": 60,
        "train_conf.cv_per_step": 25,
        "train_conf.max_cv_batches": 25,
    }

    def __init__(self, recipe: Recipe, device: torch.device, learnt: Mapping[str, Any]) -> None:
        """`learnt` is what a checkpoint has stored of its data, such as the vocabulary."""
        self.recipe, self.settings, self.device = recipe, recipe.model, device
        self.data: Any = data_for(recipe, device, learnt)

    # The model

    def build(self) -> nn.Module:
        """A new model, whose `forward(batch, device)` returns a dict with its `loss`."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `build` that returns its model.")

    def load(self, model: nn.Module, weights: Mapping[str, Any], path: Path, start: bool = False) -> None:
        """Put the weights of a file into the model. With `start`, a new run begins from them."""
        load_weights(model, weights, path)

    def load_pretrained(self, model: nn.Module) -> bool:
        """For a run that starts from no checkpoint: load any published weights, and say whether it did."""
        return False

    def speed_up(self, model: nn.Module, loader: Any) -> None:
        """For a family with its own `load`: a last look at the whole model and its data before training."""

    def load_export(self, model: nn.Module, folder: Path) -> None:
        """Put the weights that `export` has written into the model."""
        self.load(model, exported.read_tensors(folder / exported.MODEL), folder)

    def identity(self) -> dict[str, Any]:
        """Plain values that give the model's inputs their meaning. Weights are refused if one has changed."""
        return self.data.settings()

    # Speaking

    def prepare(self, request: Request) -> Sequence[Request]:
        """Refuse a request that cannot be spoken, and cut it into the pieces that `speak` gets."""
        return request.sentences()

    def speak(self, model: Any, request: Request) -> Tensor | Speech:
        """(N,) samples at `sample_rate`. The model is in eval mode, and torch has the request's seed."""
        raise NotImplementedError

    @property
    def speaks(self) -> bool:
        return type(self).speak is not Family.speak

    @property
    def sample_rate(self) -> int:
        return self.recipe.mel.sample_rate

    @property
    def speakers(self) -> list[str]:
        """The names that a request may give as its `speaker`."""
        return list(self.data.learnt.get("voices", ()))

    def drop_speakers(self, names: Collection[str]) -> None:
        """Take names out of `speakers`, for an export."""
        if voices := self.data.learnt.get("voices"):
            self.data.learnt["voices"] = {name: voices[name] for name in voices if name not in names}

    def leave_device(self) -> None:
        """After speaking in mid-run: give the device's memory back to training."""

    def mel(self, model: Any, request: Request) -> Tensor | None:
        """The (T, n_mels) log-mel of `speak`, if it can be had without the samples."""
        return None

    def pictures(self, model: Any, request: Request) -> dict[str, np.ndarray]:
        """More for training's loggers to show beside the speech, as (H, W, 3) bytes."""
        return {}

    def resynthesize(self, samples: Tensor) -> Tensor:
        """A recording through the parts that are not trained, such as a vocoder: the measures' ceiling."""
        return samples

    # Tokens and exports

    def token_scoring(self) -> TokenScoring:
        """How to score given token sequences, for DPO."""
        raise UsageError(f"DPO is for models of speech tokens, not {self.settings.name}. Leave it out.")

    def sample(self, model: Any, requests: Sequence[Request], temperature: float) -> Sequence[Any]:
        """For GRPO: the tokens for each prepared request, in any form. Each goes by its own seed alone."""
        raise NotImplementedError

    def log_probabilities(
        self, model: Any, requests: Sequence[Request], samples: Sequence[Any], temperature: float
    ) -> Sequence[Tensor]:
        """For each sample, (T,) that of each choice, under the distribution that `sample` draws from."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `log_probabilities` for GRPO.")

    def decode(self, request: Request, sample: Any) -> Tensor | Speech:
        """The sound of a sample, as `speak` gives it."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `decode` for GRPO.")

    @property
    def can_sample(self) -> bool:
        return type(self).sample is not Family.sample

    def generate(self, model: Any, request: Request, max_tokens: int, **sampling: Any) -> str:
        """What `lockstep generate` prints. `sampling` has `temperature`, `top_k` and `seed`."""
        raise UsageError(f"{self.settings.name} is no language model. To hear it, use `lockstep synthesize`.")

    def export(self, model: Any, step: int | None, flags: Any) -> None:
        """Write the folder `flags.out`."""
        raise UsageError(f"The model {self.settings.name} does not turn text into speech, and has no export.")

    @property
    def exports(self) -> bool:
        return type(self).export is not Family.export

    # For a family's own use

    @cached_property
    def spectrogram(self) -> MelSpectrogram:
        """From samples (N,) to the log-mel (T, n_mels) of the recipe's `mel` section."""
        return MelSpectrogram(self.recipe.mel)

    @cached_property
    def vocoder(self) -> Any:
        """The reverse, on `self.device`, by the recipe's `synthesis.vocoder`."""
        return load_vocoder(self.recipe.synthesis.vocoder, self.recipe.mel, self.device)
