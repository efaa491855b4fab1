"""A part of CosyVoice, built by the YAML that the command line names."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.executor.seeding import kept_random_state, seed_all
from lockstep.models.lm.preference import TokenScoring
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.recipe import Recipe
from lockstep.tools.core.speech import PROMPT_SECONDS, Request, Speech

from . import parts
from .config import CosyVoiceConfig
from .data import CosyVoiceData
from .engine import Engine
from .folder import Folder
from .speaking import Speaking


class CosyVoice(Speaking):
    """It speaks with the other two parts of the pretrained folder."""

    config: CosyVoiceConfig
    scoring = False

    @classmethod
    def of(cls, config: CosyVoiceConfig, scoring: bool = False) -> type["CosyVoice"]:
        """The family of one YAML's part."""
        return type(cls.__name__, (cls,), {"config": config, "scoring": scoring})

    def __init__(self, recipe: Recipe, device: torch.device, learnt: Mapping[str, Any]) -> None:
        super().__init__(recipe, device, {})
        self.data = CosyVoiceData(self.config, recipe, device, learnt)
        if folder := Folder.at(self.config.pretrained):
            self.engine = Engine(folder, self.config.yaml, lent=self.config.part)

    def build(self) -> nn.Module:
        model, part = self.config.new_model(), self.config.part
        parts.prepare(model, part)
        if self.scoring and part == "hifigan":
            model.register_forward_hook(_without_discriminator)
        return model

    def load(self, model: nn.Module, weights: Mapping[str, Any], path: Path, start: bool = False) -> None:
        weights = parts.fitted(weights, model.state_dict())
        (parts.load_leniently if start else super().load)(model, weights, path)

    @property
    def speaks(self) -> bool:
        return hasattr(self, "engine")

    @property
    def sample_rate(self) -> int:
        return self.data.pipeline.sample_rate

    def speak(self, model: Any, request: Request) -> Speech:
        device = next(model.parameters()).device
        return self._speech(
            request, *self.engine.speak(request.prepared, request.settings.speed, device, model)
        )

    def resynthesize(self, samples: Tensor) -> Tensor:
        part, rate = self.config.part, self.sample_rate
        if part == "hifigan":
            return samples
        with kept_random_state(self.device):
            seed_all(self.device, 0)
            if part == "llm" and len(samples) < PROMPT_SECONDS * rate:
                return self.engine.from_tokens((samples, rate), self.device)
            return self.engine.from_mel(samples, self.device)

    def token_scoring(self) -> TokenScoring:
        if self.settings.kind != "Qwen2LM":
            raise UsageError(
                f"DPO is for the llm of CosyVoice 2, and {self.config.path} builds a {self.settings.kind} as "
                f"its {self.config.part}. Leave --dpo out, or give --model llm and cosyvoice2.yaml."
            )
        return parts.TOKEN_SCORING


def _without_discriminator(model: nn.Module, inputs: Any, result: dict[str, Any]) -> dict[str, Any]:
    """Each checkpoint has another discriminator, or none, so vocoders are compared by their mel loss."""
    if "loss_mel" not in result:
        return result
    kept: dict[str, Any] = {key: result[key] for key in ("loss_mel", "loss_f0", "weight") if key in result}
    return {"loss": result["loss_mel"], **kept}
