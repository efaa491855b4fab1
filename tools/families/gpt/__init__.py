"""`gpt`: a language model of running text."""

import logging
from typing import Any

import torch
from torch import nn

from lockstep.models.config import GPTConfig
from lockstep.models.lm.gpt import GPT
from lockstep.tools.core.family import Family
from lockstep.tools.core.networks import on_meta
from lockstep.tools.core.speech import Request

log = logging.getLogger("lockstep.tools")


class Gpt(Family):
    Settings = GPTConfig
    dataset = "text"

    def build(self) -> nn.Module:
        return on_meta(GPT, self)

    def generate(self: Family, model: Any, request: Request, max_tokens: int, **sampling: Any) -> str:
        codec, text = self.data.codec, request.text
        if unknown := sorted({*text} - {*codec.characters}) if codec.characters else []:
            log.warning("The model does not know %s.", ", ".join(map(repr, unknown[:20])))
        tokens = model.generate(torch.tensor(codec.encode(text), dtype=torch.long), max_tokens, **sampling)
        return text + codec.decode(tokens.tolist())
