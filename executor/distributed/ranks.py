"""This process's place in the job: its device, its process groups and the collectives on them."""

import os
import re
import time
import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import ExecutorError
from .hub import Hub
from .watchdog import Watchdog

T = TypeVar("T")

# The watchdog judges what is stuck. A group's own timeout would also end a rank that waits for slow work.
GROUP_TIMEOUT = timedelta(days=7)
START_TIMEOUT = timedelta(minutes=30)


def choose_device(name: str) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into this rank's device."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", name):
        raise ExecutorError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.")
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if gpus == 0 and name in ("auto", "cpu"):
        return torch.device("cpu")
    if gpus == 0:
        raise ExecutorError(f"Device '{name}' was asked for, but torch sees no GPU. Use --device cpu.")
    if ":" in name:
        if int(name[5:]) >= gpus:
            raise ExecutorError(f"There is no device {name}. Use one of cuda:0 to cuda:{gpus - 1}.")
        return torch.device(name)
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if local_ranks > gpus:
        raise ExecutorError(
            f"This machine runs {local_ranks} ranks but has {gpus} GPU(s). Use --nproc_per_node={gpus}, "
            "or --device cpu, or share one GPU with --device cuda:0 --ddp.dist_backend gloo."
        )
    return torch.device("cuda", local_rank)


def _init_default_group(device: torch.device, backend: str | None) -> None:
    backend = backend or ("nccl" if device.type == "cuda" else "gloo")
    if backend == "nccl" and device.type != "cuda":
        raise ExecutorError("The nccl backend needs GPUs. Use --ddp.dist_backend gloo, or leave it out.")
    store, rank, world_size = next(dist.rendezvous("env://", timeout=START_TIMEOUT))
    dist.init_process_group(
        backend,
        store=_store_of_this_attempt(store, rank, world_size),
        rank=rank,
        world_size=world_size,
        timeout=GROUP_TIMEOUT,
        device_id=device if backend == "nccl" else None,
    )


def _store_of_this_attempt(store: dist.Store, rank: int, world_size: int) -> dist.Store:
    """A part of the store that holds no keys from before a restart.

    torchrun keeps its store across restarts, and its restart count differs between nodes. So each rank
    posts a new random ticket, and rank 0 answers each ticket with the prefix. It answers until every
    rank has arrived under that prefix, because the first ticket that it reads may be a stale one.
    """
    ticket = uuid.uuid4().hex
    if rank > 0:
        store.set(f"lockstep/ticket/{rank}", ticket)
        fresh = dist.PrefixStore(store.get(f"lockstep/answer/{ticket}").decode(), store)
        fresh.set(f"arrived/{rank}", "")
        return fresh
    fresh = dist.PrefixStore(ticket, store)
    missing = list(range(1, world_size))
    deadline = time.monotonic() + START_TIMEOUT.total_seconds()
    while missing := [other for other in missing if not fresh.check([f"arrived/{other}"])]:
        if time.monotonic() > deadline:
            raise ExecutorError(f"Ranks {missing} never started. Look at the logs of their machines.")
        for key in (f"lockstep/ticket/{other}" for other in missing):
            if store.check([key]):
                store.set(f"lockstep/answer/{store.get(key).decode()}", ticket)
        time.sleep(0.02)
    return fresh


def _gather(group: Any, value: T) -> list[T]:
    values = [value] * group.size()
    dist.all_gather_object(values, value, group=group)
    return values


def _column_sums(rows: list[list[Any]]) -> list[Any]:
    return [sum(column) for column in zip(*rows, strict=True)]


class Ranks:
    """All ranks of the job. In a single process every collective returns its input."""

    _joined: "tuple[Any, Any, Hub | None, Watchdog] | None" = None

    def __init__(
        self, device: str = "auto", backend: str | None = None, timeout: float | None = 1800.0
    ) -> None:
        """Join the job, unless the caller has done so already. Every rank takes part."""
        self.device = choose_device(device)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            _init_default_group(self.device, backend)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1

        world = dist.group.WORLD
        if Ranks._joined is None or Ranks._joined[0] is not world:
            control = hub = store = None
            if world is not None and self.world_size > 1:
                # Decisions travel on the CPU, so that taking one never waits for a GPU.
                control = dist.new_group(backend="gloo", timeout=GROUP_TIMEOUT)
                hub = Hub.connect(self.rank, self.world_size, partial(_gather, control))
                store = world.get_group_store().clone()
            Ranks._joined = world, control, hub, Watchdog(self.rank, self.world_size, store)
        self._control: Any = Ranks._joined[1]
        self._hub, self.watchdog = Ranks._joined[2:]

    def all_sum(self, numbers: list[int]) -> list[int]:
        """The element-wise sum over all ranks."""
        self.watchdog.meet()
        if self.world_size == 1:
            return numbers
        if self._hub is not None:
            return _column_sums(self._hub.gather(numbers))
        total = torch.tensor(numbers)
        dist.all_reduce(total, group=self._control)
        return total.tolist()

    def barrier(self) -> None:
        self.all_sum([0])

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        self.watchdog.meet()
        if self._hub is not None:
            return self._hub.gather(value)
        return _gather(self._control, value) if self.world_size > 1 else [value]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """Rank `source`'s value, on every rank."""
        self.watchdog.meet()
        box = [value if self.rank == source else None]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source, group=self._control)
        return box[0]  # type: ignore[return-value]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, however long it takes. All ranks get its result or its ExecutorError."""
        outcome: Any = None
        if self.rank == 0:
            with self.watchdog.patient():
                try:
                    outcome = work()
                except ExecutorError as error:
                    outcome = error
        outcome = self.broadcast_object(outcome)
        if isinstance(outcome, ExecutorError):
            raise outcome
        return outcome

    def start_sum(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Begin to sum a few float64 numbers in place on the device. Call the result before using them."""
        self.watchdog.meet()
        if self._hub is not None and tensor.is_cpu:
            tensor.view(-1).numpy()[:] = _column_sums(self._hub.gather(tensor.view(-1).tolist()))
        elif self.world_size > 1:
            return dist.all_reduce(tensor, async_op=True).wait
        return lambda: None

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        """Overwrite `tensors` with those of rank `source`, in one message per dtype."""
        if self.world_size == 1:
            return
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            alike = [tensor for tensor in tensors if tensor.dtype == dtype]
            flat = torch.cat([tensor.reshape(-1) for tensor in alike])
            self.watchdog.meet()
            dist.broadcast(flat.view(torch.uint8), source)
            for tensor, part in zip(alike, flat.split([each.numel() for each in alike]), strict=True):
                tensor.copy_(part.view_as(tensor))


def leave_job() -> None:
    """Close the process groups after a run that ended well."""
    Ranks._joined = None
    if dist.is_initialized():
        dist.destroy_process_group()
