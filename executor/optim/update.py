"""From summed gradients to new weights: normalising, clipping, and skipping what is not finite."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch.optim import Adam, AdamW, Optimizer

from ..config import ExecutorConfig
from ..distributed.fsdp import local_part
from ..distributed.strategy import Replicas


class LossScale:
    """Dynamic loss scaling for fp16, kept on the device.

    It follows GradScaler's rule, but the loss here is a sum over frames or tokens and not a mean, so the
    first scale has to come from the size of the batches.
    """

    GROWTH_INTERVAL = 2000

    def __init__(self, device: torch.device) -> None:
        self.started = False
        self.value = torch.ones((), device=device)
        self._streak = torch.zeros((), device=device)

    def start(self, step_weight: float) -> None:
        usable = math.isfinite(step_weight) and step_weight > 0
        self.value.fill_(2.0 ** (15 - math.ceil(math.log2(step_weight if usable else 1))))
        self.started = True

    def update(self, finite: torch.Tensor) -> None:
        self._streak = (self._streak + 1) * finite
        grows = self._streak >= self.GROWTH_INTERVAL
        self.value = self.value * torch.where(finite, grows + 1.0, 0.5)
        self._streak = self._streak * ~grows

    def state_dict(self) -> dict[str, Any]:
        return {"started": self.started, "value": self.value.item(), "streak": self._streak.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.started = state["started"]
        self.value.fill_(state["value"])
        self._streak.fill_(state["streak"])


class Outcome(NamedTuple):
    """Equal on all ranks. The tensors are scalars on the device."""

    grad_norm: torch.Tensor
    finite: torch.Tensor
    lr: float | torch.Tensor
    #: The factor that the mean loss was scaled by, under fp16.
    loss_scale: torch.Tensor | None


class Updater:
    def __init__(
        self, replicas: Replicas, optimizer: Optimizer, scheduler: Any, config: ExecutorConfig
    ) -> None:
        self._replicas, self._optimizer, self._scheduler = replicas, optimizer, scheduler
        self._clip = config.grad_clip or None
        self.scale = LossScale(replicas.ranks.device) if config.precision == "fp16" else None
        self._parameters = list(replicas.model.parameters())
        # A step that was skipped on purpose is no reason for torch to doubt the order of the calls.
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")

    @torch.no_grad()
    def apply(self, weight: torch.Tensor) -> Outcome:
        """Step on the mean gradient, given the total `weight` of the batches whose gradients were summed."""
        gradients = [local_part(p.grad) for p in self._parameters if p.grad is not None]
        loss_scale = None if self.scale is None else self.scale.value * weight.float()
        divisor = (weight if loss_scale is None else loss_scale) / self._replicas.gradient_factor
        empty = weight == 0
        divisor = torch.where(empty, 1.0, divisor)
        norm = self._norm(gradients) / divisor
        finite = norm.isfinite() & divisor.isfinite()
        if self._clip is not None:
            divisor = divisor * ((norm + 1e-6) / self._clip).clamp(min=1.0)

        lr = self._optimizer.param_groups[0]["lr"]
        lr = lr.clone() if isinstance(lr, torch.Tensor) else lr
        self._step(gradients, divisor, skip=empty | ~finite)
        self.clear_gradients()
        if self._scheduler is not None:
            self._scheduler.step()
        if self.scale is not None:
            self.scale.update(finite)
        return Outcome(norm, finite, lr, loss_scale)

    def clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        ranks = self._replicas.ranks
        dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
        norm = torch.nn.utils.get_total_norm(dense).to(ranks.device, torch.float64)
        if not self._replicas.sharded:
            return norm
        squares = norm.square()
        ranks.start_sum(squares)()
        return squares.sqrt()

    def _step(self, gradients: list[torch.Tensor], divisor: torch.Tensor, skip: torch.Tensor) -> None:
        optimizer: Any = self._optimizer
        fused = type(optimizer) in (Adam, AdamW) and all(g.get("fused") for g in optimizer.param_groups)
        if fused and all(gradient.dtype == torch.float32 for gradient in gradients):
            # The kernel divides and skips by itself, as it does for GradScaler, so the host need not wait.
            optimizer.grad_scale, optimizer.found_inf = divisor.float(), skip.float()
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
        elif not skip:
            factor = 1 / float(divisor)
            for gradient in gradients:
                gradient.mul_(factor)
            optimizer.step()
