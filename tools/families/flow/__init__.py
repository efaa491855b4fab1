"""`flow_tts` turns text and a speaker embedding into a mel, by flow matching."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.models.config import FlowConfig
from lockstep.models.tts.acoustic import Synthesis
from lockstep.models.tts.flow import FlowInputs, FlowMatchingTTS
from lockstep.models.tts.graphs import FlowStepGraph
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.recipe import ModelSettings
from lockstep.tools.core.speech import Request
from lockstep.tools.core.tags import NewTokens

from ..mel.family import MelFamily


class FlowSettings(FlowConfig, NewTokens, ModelSettings):
    """These are the keys of the recipe's `model` section."""


class Flow(MelFamily[FlowMatchingTTS]):
    Settings = FlowSettings
    settings: FlowSettings
    network = FlowMatchingTTS
    independent_rows = True
    loss_settings = ("prior_weight", "duration_weight", "time_power", "cv_draws")

    def build(self) -> FlowMatchingTTS:
        return on_meta(FlowMatchingTTS, self)

    def arguments(self, request: Request) -> dict[str, Any]:
        arguments = super().arguments(request)
        if self.settings.condition_dropout == 0 and arguments["guidance"] == 1:
            arguments["guidance"] = 0.0  # The default must not fail on a model that cannot be guided.
        return arguments

    def synthesize(self, model: FlowMatchingTTS, requests: Sequence[Request]) -> list[Synthesis]:
        inputs = [FlowInputs(torch.tensor(each.prepared[0]), **self.arguments(each)) for each in requests]
        return model.synthesize_many(inputs)

    def decoder_graph(self, model: FlowMatchingTTS) -> tuple[nn.Module, dict[str, Tensor], list[str]]:
        inputs = {"step": torch.tensor(0.0), "steps": torch.tensor(8.0), "guidance": torch.tensor(1.0)}
        return FlowStepGraph(model), inputs, ["next_x", "mel"]
