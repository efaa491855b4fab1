"""DDP's reduction, with the step's weight and the use of each parameter summed while the gradients travel."""

import inspect
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .ranks import Ranks


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


def no_gradient(parameters: Sequence[torch.Tensor]) -> torch.Tensor:
    """A zero that depends on the parameters, yet gives none of them a gradient.

    Its backward tells DDP that they are ready. A gradient of zeros would not do: a parameter that no rank
    has used would then count as used, and Adam would move it.
    """
    frozen = [parameter.requires_grad_(True) for parameter in parameters if not parameter.requires_grad]
    zero = _NoGradient.apply(*parameters)
    for parameter in frozen:
        parameter.requires_grad_(False)
    return zero


class _Instant:
    """A moment in the device's own time, taken without waiting for it."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event: Any = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def seconds_until(self, later: "_Instant") -> float:
        if self._event is None:
            return later._time - self._time
        later._event.synchronize()
        return self._event.elapsed_time(later._event) / 1000


class Reduction:
    """Sums the gradients, the step's weight, and for each parameter the ranks that have used it.

    The last loss of a step must include `no_gradient(self.parameters)`. That replaces DDP's own search for
    unused parameters, which walks the whole graph.
    """

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._ranks = ranks
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        known = inspect.signature(DistributedDataParallel).parameters
        options: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        if ranks.device.type == "cpu":
            # Naming DDP's usual size does away with its small first bucket, which only a GPU gains from.
            options["bucket_cap_mb"] = 25
        self.ddp = DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
        self.ddp.register_comm_hook(None, self._reduce)
        self._all_used = torch.ones(len(self.parameters), dtype=torch.float64, device=ranks.device)
        self.begin(torch.zeros((), dtype=torch.float64, device=ranks.device))

    def begin(self, weight: torch.Tensor) -> None:
        """Call it before the last backward of a step, with this rank's weight."""
        self._weight = self._counts = weight
        self._unused: list[int] = []
        self._sent: _Instant | None = None
        self._wait_for_counts: Callable[[], object] = tuple
        #: Scalars that are all finite if this rank's own gradient was.
        self.probes: list[torch.Tensor] = []

    def end(self) -> tuple[torch.Tensor, Callable[[], float]]:
        """After that backward: the total weight, and what tells later how long the other ranks took."""
        assert self._sent is not None
        waited = partial(self._sent.seconds_until, _Instant(self._ranks.device))
        self._wait_for_counts()
        if self._unused:  # Only then does the host wait for a GPU.
            users = self._counts[1:].tolist()
            for number in self._unused:
                if not users[number]:
                    self.parameters[number].grad = None
        return self._counts[0], waited

    def _reduce(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self._ranks.watchdog.meet()
        gradients = bucket.buffer()
        self.probes.append(gradients.sum())
        if bucket.is_last():
            self._sent = _Instant(self._ranks.device)
        summed = dist.all_reduce(gradients, async_op=True).get_future()
        if bucket.is_last():
            self._unused = [number for number, p in enumerate(self.parameters) if p.grad is None]
            self._counts = torch.cat([self._weight[None], self._all_used])
            if self._unused:
                self._counts[1:][self._unused] = 0
            self._wait_for_counts = self._ranks.start_sum(self._counts)
        return summed.then(lambda done: done.value()[0])
