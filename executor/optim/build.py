"""The optimizers and learning-rate schedules that a recipe can name."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal

import torch
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)
from torch.optim.lr_scheduler import LambdaLR

from ..errors import ExecutorError

Beta = Annotated[float, Field(ge=0, lt=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class OptimConf(_Strict):
    lr: PositiveFloat = 1e-3
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    #: None takes torch's default: 0 for Adam, 0.01 for AdamW.
    weight_decay: NonNegativeFloat | None = None
    #: Whether biases and the gains of norms decay too.
    decay_vectors: bool = True
    fused: bool = True


class SchedulerConf(_Strict):
    warmup_steps: NonNegativeInt = 0
    min_lr: NonNegativeFloat = 0.0
    #: Where the cosine reaches `min_lr`. None means the end of the run.
    total_steps: PositiveInt | None = None


class OptimSettings(_Strict):
    optim: Literal["adam", "adamw"] = "adam"
    optim_conf: OptimConf = OptimConf()
    scheduler: Literal["warmuplr", "constantlr", "cosine"] = "constantlr"
    scheduler_conf: SchedulerConf = SchedulerConf()


def build_optimizer(
    parameters: Iterable[torch.nn.Parameter], settings: OptimSettings
) -> torch.optim.Optimizer:
    conf = settings.optim_conf
    kind, default_decay = (torch.optim.Adam, 0.0) if settings.optim == "adam" else (torch.optim.AdamW, 0.01)
    decay = default_decay if conf.weight_decay is None else conf.weight_decay
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": decay * conf.decay_vectors},
    ]
    return kind(groups, lr=conf.lr, betas=conf.betas, eps=conf.eps, fused=conf.fused or None)


def build_scheduler(
    optimizer: torch.optim.Optimizer, settings: OptimSettings, run_steps: int | None
) -> LambdaLR:
    """A schedule that is a function of the step alone, so a resumed run may change it."""
    conf, name = settings.scheduler_conf, settings.scheduler
    warmup, total = conf.warmup_steps, conf.total_steps or run_steps or 0
    floor = conf.min_lr / settings.optim_conf.lr
    if name == "cosine" and not total:
        raise ExecutorError("The cosine schedule needs an end. Set max_steps or scheduler_conf.total_steps.")

    def factor(steps_done: int) -> float:
        if name == "constantlr":
            return 1.0
        if steps_done < warmup:
            return (steps_done + 1) / warmup
        if name == "warmuplr":
            return max(floor, math.sqrt(max(warmup, 1) / (steps_done + 1)))
        progress = min(1.0, (steps_done - warmup) / max(1, total - warmup))
        return floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2

    return LambdaLR(optimizer, factor)
