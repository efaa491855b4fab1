"""The model's copies on the ranks: how their gradients are added up and their buffers kept equal."""

import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from executor.errors import ExecutorError
from executor.ranks import Ranks


class Pass(NamedTuple):
    """One forward and backward. A stand-in (without an index) only keeps a rank in the collectives."""

    batch_index: int | None
    batch: Any


class _NoGradient(torch.autograd.Function):
    """A zero that depends on the parameters, yet gives none of them a gradient.

    Its backward sets off DDP's reduction on a rank without data. A gradient of zeros would not do: a
    parameter that no rank has used would then count as used, and Adam would move it.
    """

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        ctx.count = len(parameters)
        return parameters[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count


@contextmanager
def _stderr_muted() -> Iterator[None]:
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)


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


class Replicas:
    """A whole model on every rank, under DDP where there are several ranks."""

    #: Whether each rank holds only a part of the parameters.
    sharded = False

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self.ranks = ranks
        self._ddp = model if isinstance(model, DistributedDataParallel) else None
        self._called: nn.Module = model if self._ddp is None else self._ddp.module
        #: Without DDP's wrapper or torch.compile's, so that its state dict has plain keys.
        self.model: nn.Module = getattr(self._called, "_orig_mod", self._called)
        self._frozen: list[tuple[str, nn.Parameter]] = []
        #: Reduced gradients times this are the sum over the ranks.
        self.gradient_factor = 1 if self._ddp is None else ranks.world_size
        self._probes: list[torch.Tensor] = []
        self._last_bucket: _Instant | None = None
        self._last_buffers: list[torch.Tensor] = []
        # Buffers outside the state dict are caches, such as position tables, whose sizes may differ by rank.
        stored = self.model.state_dict().keys()
        places = [name.rpartition(".") for name, _ in self.model.named_buffers() if name in stored]
        self._buffer_slots = [(self.model.get_submodule(owner), name) for owner, _, name in places]

    def prepare(self) -> None:
        """Get ready to train, with rank 0's weights everywhere. All ranks take part."""
        if self._ddp is None and (self.ranks.world_size > 1 or self.sharded):
            self._wrap()
        self.align()
        self._frozen = [(name, p) for name, p in self.model.named_parameters() if not p.requires_grad]
        self._last_buffers = [buffer.clone() for buffer in self._buffers()]

    def align(self) -> None:
        """Give all ranks the buffers of rank 0, and its parameters too unless DDP has seen to that."""
        if self._ddp is None and not self.sharded:
            for parameter in self.model.parameters():
                self.ranks.broadcast([parameter])
        self.ranks.broadcast(self._buffers())

    def passes(self, batches: list[tuple[int, Any]], counts: list[int]) -> list[Pass]:
        """This rank's work in a step in which the ranks have `counts` batches."""
        return [Pass(*each) for each in batches] or [Pass(None, None)]

    def reducing(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last or self._ddp is None else self._ddp.no_sync()

    def forward(self, batch: Any, real: bool = True) -> Any:
        """The model's result, or for the batch None a loss without gradients."""
        if batch is not None:
            with self._called.register_forward_hook(self._ensure_gradient):
                return (self._ddp or self._called)(batch, self.ranks.device)
        if self._ddp is None:
            return self._no_gradient()
        # DDP prepares its reduction in its forward, so the stand-in has to pass through that.
        attributes = vars(self._called)
        own, attributes["forward"] = attributes.get("forward"), self._no_gradient
        try:
            return self._ddp(None, self.ranks.device)
        finally:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own

    def call(self, batch: Any) -> Any:
        """A forward outside DDP, whose own may wait for ranks that have fewer batches."""
        return self.model(batch, self.ranks.device)

    def check_unfrozen(self) -> None:
        for name, parameter in self._frozen:
            if parameter.requires_grad:
                raise ExecutorError(
                    f"{name} was frozen when training began, so its gradient would not be reduced. "
                    "Leave it trainable at first, and freeze it in a hook's on_fit_start."
                )

    def finish_gradients(self) -> None:
        """Called after the last backward of a step."""

    def reduction_wait(self) -> Callable[[], float]:
        """Call it right after the last backward. Its result gives, later, the seconds lost to other ranks."""
        sent, self._last_bucket = self._last_bucket, None
        return float if sent is None else partial(sent.seconds_until, _Instant(self.ranks.device))

    def take_gradient_probes(self) -> list[torch.Tensor]:
        """Scalars that are all finite if this rank's own gradient was, before it was reduced."""
        probes, self._probes = self._probes, []
        return probes

    @torch.no_grad()
    def settle_buffers(self, finite: torch.Tensor, counts: list[int]) -> None:
        """Take the buffers of the first rank that had data in a step, or the old ones if it was skipped."""
        buffers = self._buffers()
        self.ranks.broadcast(buffers, next((rank for rank, count in enumerate(counts) if count), 0))
        for number, (buffer, last) in enumerate(zip(buffers, self._last_buffers, strict=True)):
            if buffer.shape == last.shape:
                torch.where(finite, buffer, last, out=last)
                buffer.copy_(last)
            else:
                self._last_buffers[number] = buffer.clone()

    def after_evaluation(self) -> None:
        """Undo what forward passes without a backward have left behind."""

    def _buffers(self) -> list[torch.Tensor]:
        # Looked up each time, because a module may replace a buffer instead of writing into it.
        return [getattr(module, name) for module, name in self._buffer_slots]

    def _ensure_gradient(self, module: nn.Module, inputs: Any, result: Any) -> Any:
        """A constant loss, as for a batch with nothing to learn, must still set off the reduction."""
        loss = result.get("loss") if isinstance(result, dict) else None
        if not isinstance(loss, torch.Tensor) or loss.requires_grad:
            return None
        return {**result, "loss": loss + self._no_gradient()["loss"]}

    def _no_gradient(self, *_: Any) -> dict[str, Any]:
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        return {"loss": _NoGradient.apply(*trained), "weight": 0}

    def _wrap(self) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        own_buffers: dict[str, Any] = {
            "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers": False
        }
        # Looking for unused parameters also keeps DDP from reordering its buckets after the first step.
        # That would change the order of the sums, and a resumed run would differ in its last bits.
        self._ddp = DistributedDataParallel(
            self._called, find_unused_parameters=True, gradient_as_bucket_view=True, **own_buffers
        )
        self._ddp.register_comm_hook(None, self._reduce)
        with _stderr_muted():  # DDP advises once, from C++, to turn that search off.
            loss = self.forward(None)["loss"]
        loss.backward()
        self._probes.clear()

    def _reduce(self, state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        self.ranks.watchdog.meet()
        self._probes.append(bucket.buffer().sum())
        if bucket.is_last():
            self._last_bucket = _Instant(self.ranks.device)
        summing = dist.all_reduce(bucket.buffer(), async_op=True)
        return summing.get_future().then(lambda done: done.value()[0])
