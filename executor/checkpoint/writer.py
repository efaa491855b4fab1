"""Writing in the background: the loop stands still only while tensors are copied to host memory."""

import logging
import math
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from lockstep.storage import address_of

from ..distributed.dtensor import is_sharded, local_part
from ..distributed.ranks import Ranks
from ..errors import Diverged, ExecutorError
from ..memory.host import trim_heap
from . import state_files
from .mirror import mirror_of
from .parts import ModelState
from .retention import RunWeights

log = logging.getLogger("lockstep.executor")


@dataclass
class WeightsFiles:
    """One state dict, to be stored under each of `names`."""

    names: list[str]
    weights: Mapping[str, Any]
    info: dict[str, Any]
    #: Makes the file's content of the host's copy of `weights`.
    convert: Callable[[Mapping[str, Any]], Mapping[str, Any]] = dict


@dataclass
class Checkpoint:
    """What one save writes."""

    step: int
    last_good_step: int
    files: list[WeightsFiles] = field(default_factory=list)
    #: The training state, if it is to be saved: its tensors by key, and the rest of each part.
    tensors: Mapping[str, Any] | None = None
    outlines: Mapping[str, Any] = field(default_factory=dict)
    #: The worst figure of a judge's that is within the noise of its best.
    bar: float = math.inf


class _HostCopies:
    """Host copies of tensors. Their memory is used again, since fresh pages cost more than the copy."""

    def __init__(self) -> None:
        self._memory: dict[tuple[Any, ...], list[torch.Tensor]] = {}
        self.begin()

    def begin(self) -> None:
        self._free = {kind: list(tensors) for kind, tensors in self._memory.items()}
        self._taken: dict[tuple[Any, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def take(self, value: Any) -> Any:
        """Asked twice for one tensor, it gives one copy: tied weights stay tied, and the files share it."""
        if not isinstance(value, torch.Tensor) or value.is_sparse:
            return deepcopy(value)
        kind = value.shape, value.dtype, value.is_cuda
        place = value.data_ptr(), value.stride(), *kind
        if place not in self._taken:
            if self._free.get(kind):
                copy = self._free[kind].pop()
            else:
                copy = torch.empty(value.shape, dtype=value.dtype, pin_memory=value.is_cuda)
                self._memory.setdefault(kind, []).append(copy)
            self._taken[place] = value, copy.copy_(value.detach(), non_blocking=value.is_cuda)
        return self._taken[place][1]


class BackgroundWriter:
    def __init__(
        self, folder: Path, files: RunWeights, keep_states: int, ranks: Ranks, model: ModelState
    ) -> None:
        """All ranks take part."""
        self._folder, self._files, self._keep_states = folder, files, keep_states
        self._ranks, self._trained = ranks, model.parameter_keys
        self._constant = model.unstored & model.parameter_keys
        #: Without copies, which only a CPU can do without, a save is written before training goes on.
        self.copies = True
        self._copies = _HostCopies()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._running: Future[None] | None = None
        self._serial = ranks.on_rank_zero(
            lambda: max(map(state_files.serial_of, state_files.list_states(folder)), default=0)
        )

    def start(self, checkpoint: Checkpoint) -> None:
        """Copy what is to be saved, and write it in the background. All ranks take part."""
        ranks, parts = self._ranks, 1
        with ranks.watchdog.patient():
            self.wait()
            self._copies.begin()
            files = [replace(each, weights=self._whole(each.weights)) for each in checkpoint.files]
            copy = replace(checkpoint, files=files if ranks.rank == 0 else [], tensors=None)
            self._serial += checkpoint.tensors is not None
            if checkpoint.tensors is not None and address_of(self._folder):  # Rank 0 alone uploads.
                tensors = self._whole(checkpoint.tensors)
                copy.tensors = tensors if ranks.rank == 0 else None
            elif checkpoint.tensors is not None:
                sharded = {key: value for key, value in checkpoint.tensors.items() if is_sharded(value)}
                own = checkpoint.tensors if ranks.rank == 0 else sharded
                parts = ranks.world_size if sharded else 1
                if ranks.rank < parts:
                    copy.tensors = {key: self._held(local_part(value)) for key, value in own.items()}
                    copy.outlines = checkpoint.outlines if ranks.rank == 0 else {}
            if ranks.device.type == "cuda":
                torch.cuda.current_stream(ranks.device).synchronize()
        if copy.files or copy.tensors is not None:
            self._running = self._thread.submit(self._mirrored, self._write, copy, self._serial, parts)
        # On a CPU, converted weights would lie beside the next step's activations.
        if not self.copies or (
            ranks.device.type == "cpu" and any(each.convert is not dict for each in files)
        ):
            self.wait()

    def check(self) -> None:
        """Raise the error of a write that has failed meanwhile."""
        if (mirror := mirror_of(self._folder)) is not None:
            mirror.check()
        if self._running is not None and self._running.done():
            self.wait()

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            with self._ranks.watchdog.patient():
                running.result()

    def drain(self, seconds: float | None = None) -> None:
        """On the way out after another error: let a write finish, and keep that error on top."""
        if (running := self._running) is not None:
            wait_for([running], seconds)

    def finish(self, last_good_step: float) -> None:
        """Return when every rank's writes are on the disk. All ranks take part."""
        self.wait()
        self._ranks.barrier()
        with self._ranks.watchdog.patient():  # The other ranks' files may have come after rank 0's.
            self.prune_states(last_good_step).result()

    def prune_states(self, last_good_step: float) -> "Future[None]":
        """After the write that is under way."""
        return self._thread.submit(self._mirrored, self._prune_states, last_good_step)

    def _mirrored(self, change: Callable[..., None], *arguments: Any) -> None:
        """A mirror sees the folder before a change or after it, and never in between."""
        if (mirror := mirror_of(self._folder)) is None:
            return change(*arguments)
        with mirror.lock:
            change(*arguments)
        mirror.nudge()

    def _prune_states(self, last_good_step: float) -> None:
        if self._ranks.rank == 0 and self._keep_states:
            state_files.prune(self._folder, self._keep_states, last_good_step)

    def _whole(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A plain state dict on rank 0. Sharded tensors are gathered one at a time."""
        whole = {}
        for key, value in weights.items():
            if is_sharded(value):
                value = value.detach().full_tensor()
                whole[key] = value.to("cpu", copy=True) if self._ranks.rank == 0 else None
            elif self._ranks.rank == 0:
                whole[key] = value if key in self._constant and value.is_cpu else self._held(value)
        return whole

    def _held(self, value: Any) -> Any:
        if self.copies or not isinstance(value, torch.Tensor):
            return self._copies.take(value)
        is_whole = not value.is_sparse and value.untyped_storage().nbytes() == value.nbytes
        return value.detach() if is_whole else value.detach().clone()  # A view would store all that it is of.

    def _write(self, checkpoint: Checkpoint, serial: int, parts: int) -> None:
        # Weights go first and deletions last, so that a kill loses nothing that a state counts on.
        rank, step = self._ranks.rank, checkpoint.step
        for each in checkpoint.files:
            self._refuse_nonfinite(each.weights, "", step)
        self._refuse_nonfinite(checkpoint.tensors or {}, "model/", step)
        for each in checkpoint.files:
            if each.convert is not dict:
                trim_heap()
            weights = each.convert(each.weights)
            for name in each.names:
                self._files.write(name, weights, each.info)
                log.info("Saved %s.pt", self._folder / name)
        if checkpoint.tensors is not None:
            path = state_files.state_path(self._folder, serial, step)
            try:
                state_files.write_part(path, rank, parts, checkpoint.tensors, checkpoint.outlines)
            except ExecutorError:
                shutil.rmtree(path, ignore_errors=True)
                raise
            self._prune_states(checkpoint.last_good_step)
        if rank == 0:
            self._files.prune(step, checkpoint.last_good_step, checkpoint.bar)

    def _refuse_nonfinite(self, tensors: Mapping[str, Any], prefix: str, step: int) -> None:
        for name in self._trained:
            tensor = tensors.get(prefix + name)
            if tensor is not None and not tensor.sum().isfinite() and not tensor.isfinite().all():
                raise Diverged(
                    f"Parameter {name} is not finite at step {step}, so nothing was saved and the earlier "
                    "checkpoints are untouched. Lower the learning rate."
                )
