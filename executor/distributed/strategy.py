"""The model's copies on the ranks: how their gradients are added up and their buffers kept equal."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..errors import ExecutorError
from .ddp import Reduction, no_gradient
from .ranks import Ranks


class Pass(NamedTuple):
    """One forward and backward. A stand-in (without an index) only keeps a rank in the collectives."""

    batch_index: int | None
    batch: Any


class Reduced(NamedTuple):
    """What the last backward of a step has brought, besides the gradients."""

    weight: torch.Tensor
    #: Scalars that are all finite if this rank's own gradient was, where that can be known.
    probes: list[torch.Tensor]
    #: Gives the seconds lost to other ranks. On a GPU it waits for the step.
    waited: Callable[[], float] = float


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
        self._reduction: Reduction | None = None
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
        if batch is not None and self._reduction is not None:
            return self._reduction.ddp(batch, self.ranks.device)
        if batch is not None:
            with self._called.register_forward_hook(self._ensure_gradient):
                return (self._ddp or self._called)(batch, self.ranks.device)
        if self._ddp is None:
            return self._no_gradient()
        with self._standing_in():  # DDP prepares its reduction in its forward.
            return self._ddp(None, self.ranks.device)

    def backward(self, loss: torch.Tensor) -> None:
        if loss.requires_grad:
            loss.backward()

    def last_backward(self, loss: torch.Tensor, weight: torch.Tensor) -> Reduced:
        """The backward that reduces. `weight` is this rank's in the whole step."""
        if self._reduction is None:
            wait_for_weight = self.ranks.start_sum(weight)
            loss.backward()
            wait_for_weight()
            return Reduced(weight, [])
        self._reduction.begin(weight)
        (loss + no_gradient(self._reduction.parameters)).backward()
        total, waited = self._reduction.end()
        return Reduced(total, self._reduction.probes, waited)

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
        return {"loss": no_gradient([p for p in self.model.parameters() if p.requires_grad]), "weight": 0}

    @contextmanager
    def _standing_in(self) -> Iterator[None]:
        attributes = vars(self._called)
        own, attributes["forward"] = attributes.get("forward"), self._no_gradient
        try:
            yield
        finally:
            del attributes["forward"]
            if own is not None:
                attributes["forward"] = own

    def _wrap(self) -> None:
        reduction = self._reduction = Reduction(self._called, self.ranks)
        self._ddp = reduction.ddp
        # DDP lays its buckets out by the order of its first backward. Were that a real one, the order of the
        # sums would depend on where a launch began, and a resumed run would differ in its last bits.
        for _ in range(2):
            self.forward(None)
            torch.stack([no_gradient([parameter]) for parameter in reduction.parameters]).sum().backward()
            reduction.end()
