"""`mel_regression` turns text with speaker, language and emotion labels into a mel, in one pass."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from lockstep.models.config import MelRegressionConfig
from lockstep.models.tts.acoustic import Synthesis
from lockstep.models.tts.graphs import RegressionGraph
from lockstep.models.tts.regression import MelRegression, RegressionInputs
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.recipe import ModelSettings
from lockstep.tools.core.speech import Request
from lockstep.tools.core.tags import NewTokens

from ..mel.family import MelFamily


class RegressionSettings(MelRegressionConfig, NewTokens, ModelSettings):
    """These are the keys of the recipe's `model` section."""


class Regression(MelFamily[MelRegression]):
    Settings = RegressionSettings
    independent_rows = True
    network = MelRegression
    batch_keys = ()
    loss_settings = ("prior_weight", "duration_weight")
    # It draws nothing, so every seed is as good as applied.
    request_keys = ("speed", "max_characters", "seed")

    def build(self) -> MelRegression:
        return on_meta(MelRegression, self)

    def synthesize(self, model: MelRegression, requests: Sequence[Request]) -> list[Synthesis]:
        return model.synthesize_many(
            [RegressionInputs(torch.tensor(each.prepared[0]), **self.arguments(each)) for each in requests]
        )

    def decoder_graph(self, model: MelRegression) -> tuple[nn.Module, dict[str, Tensor], list[str]]:
        return RegressionGraph(model), {}, ["mel"]
