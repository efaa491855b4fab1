"""This family takes a `torch.nn.Module` that a recipe names. It speaks if that has a `synthesize`."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import nn

from lockstep.conf.loader import RecipeError
from lockstep.executor.distributed.fsdp import blocks_of
from lockstep.executor.memory.blocks import recompute
from lockstep.protocols import supports
from lockstep.tools.core import plugins
from lockstep.tools.core.family import Family
from lockstep.tools.core.protocols import Generates, Synthesizes
from lockstep.tools.core.recipe import Plugin
from lockstep.tools.core.speech import Request, seeded
from lockstep.tools.core.tags import NewTokens

from ..gpt import continued
from ..mel.family import MelFamily
from ..speech_lm import inputs_of


class OwnSettings(NewTokens, Plugin):
    #: Build it on the meta device; each module's `reset_parameters` must then set all its own tensors.
    meta_init: bool = False
    activation_checkpointing: bool = False


class OwnModel(MelFamily[nn.Module]):
    Settings = OwnSettings
    settings: OwnSettings
    batch_keys = ("embedding", "wav_16k")

    @cached_property
    def network(self) -> type[nn.Module]:  # type: ignore[override]
        """A function that makes the model does not tell its class."""
        named = plugins.find(self.settings.name)
        return named if isinstance(named, type) else type(self.build())

    def build(self) -> nn.Module:
        settings = self.settings
        with torch.device("meta") if settings.meta_init else nullcontext():
            model = plugins.create(settings.name, args=settings.args, offered=self.data.sizes())
        if not isinstance(model, nn.Module):
            return model  # It is refused, as any family's would be.
        has_tied_weights = len([*model.named_parameters(remove_duplicate=False)]) > len([*model.parameters()])
        if settings.meta_init and has_tied_weights:
            raise RecipeError(
                f"{settings.name} has tied weights, which model.meta_init would untie. Turn it off."
            )
        for block in blocks_of(model) if settings.activation_checkpointing else ():
            recompute(block)
        return model

    @property
    def speaks(self) -> bool:
        return self.recipe.dataset_name == "speech" and supports(self.network, Synthesizes)

    @property
    def speech_batch(self) -> int:
        return 1

    def synthesize(self, model: nn.Module, requests: Sequence[Request]) -> list[object]:
        device, results = next(model.parameters()).device, []
        assert supports(model, Synthesizes)
        for request in requests:
            arguments = {
                name: value.to(device) if isinstance(value, torch.Tensor) else value
                for name, value in self.arguments(request).items()
            }
            with seeded(request, self.device):
                results.append(
                    model.synthesize(torch.tensor(request.prepared[0], device=device), **arguments)
                )
        return results

    def export_onnx(self, model: nn.Module, folder: Path) -> None:
        Family.export_onnx(self, model, folder)

    def generate(
        self,
        model: nn.Module,
        request: Request,
        max_tokens: int,
        *,
        temperature: float,
        top_k: int,
        seed: int,
    ) -> str:
        dataset = self.recipe.dataset_name
        if dataset not in ("text", "speech", "speech_tokens") or not supports(model, Generates):
            return super().generate(
                model, request, max_tokens, temperature=temperature, top_k=top_k, seed=seed
            )
        draw = partial(model.generate, temperature=temperature, top_k=top_k, seed=seed)
        if dataset == "text":
            return continued(self, request.text, lambda ids: draw(ids, max_tokens))
        return " ".join(map(str, draw(*inputs_of(self, request), max_tokens).tolist()))
