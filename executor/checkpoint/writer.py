"""Saving in the background: the loop stands still only while tensors are copied to host memory."""

import io
import logging
import math
import pickle
import shutil
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch

from ..config import ExecutorConfig
from ..distributed.fsdp import is_sharded, local_part
from ..distributed.ranks import Ranks
from ..errors import ExecutorError
from ..files import PARTIAL
from . import state_files as states
from .weights_files import EMA_SUFFIX, RunWeights

log = logging.getLogger("lockstep.executor")


@dataclass
class WeightsFiles:
    """One state dict, to be stored under each of `names`."""

    names: list[str]
    weights: Mapping[str, Any]
    info: dict[str, Any]


@dataclass
class Save:
    step: int
    files: list[WeightsFiles] = field(default_factory=list)
    #: The training state, if it is to be saved.
    tensors: Mapping[str, Any] | None = None
    meta: Mapping[str, Any] = field(default_factory=dict)


class _Snapshots:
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


class Saver:
    def __init__(self, config: ExecutorConfig, ranks: Ranks, run_id: str, trained: set[str]) -> None:
        """`trained` names the parameters. All ranks take part."""
        assert config.model_dir is not None
        self._config, self._ranks, self._folder, self._trained = config, ranks, config.model_dir, trained
        self._files = RunWeights(config.model_dir, run_id)
        self._snapshots = _Snapshots()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="saver")
        self._running: Future[None] | None = None
        self._serial, self._best = ranks.on_rank_zero(self._survey)

    def is_new_best(self, name: str, loss: float) -> bool:
        """Whether `loss` beats that of the file `name`, which the caller then has to save."""
        if not (math.isfinite(loss) and loss < self._best[name]):
            return False
        self._best[name] = loss
        return True

    def start(self, save: Save) -> None:
        """Copy what is to be saved, and write it in the background. All ranks take part."""
        ranks = self._ranks
        with ranks.watchdog.patient():
            self.wait()
            self._snapshots.begin()
            files = [WeightsFiles(each.names, self._whole(each.weights), each.info) for each in save.files]
            copy, parts = Save(save.step, files if ranks.rank == 0 else []), 1
            if save.tensors is not None:
                self._serial += 1
                sharded = {key: value for key, value in save.tensors.items() if is_sharded(value)}
                own = save.tensors if ranks.rank == 0 else sharded
                parts = ranks.world_size if sharded else 1
                if ranks.rank < parts:
                    copy.tensors = {
                        key: self._snapshots.take(local_part(value)) for key, value in own.items()
                    }
                    copy.meta = loadable_copy(save.meta) if ranks.rank == 0 else {}
            if ranks.device.type == "cuda":
                torch.cuda.current_stream(ranks.device).synchronize()
        if copy.files or copy.tensors is not None:
            self._running = self._thread.submit(self._write, copy, self._serial, parts)

    def check(self) -> None:
        """Raise the error of a write that has failed meanwhile."""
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

    def finish(self) -> None:
        """Return when every rank's writes are on the disk. All ranks take part."""
        self.wait()
        self._ranks.barrier()
        if self._ranks.rank == 0 and self._config.keep_states:
            with self._ranks.watchdog.patient():  # The other ranks' parts may have come after rank 0's.
                states.prune(self._folder, self._config.keep_states)

    def _survey(self) -> tuple[int, dict[str, float]]:
        for leftover in self._folder.glob(f".*{PARTIAL}"):
            leftover.unlink(missing_ok=True)
        serial = max(map(states.serial_of, states.list_states(self._folder)), default=0)
        return serial, {name: self._files.loss_of(name) for name in ("best", f"best{EMA_SUFFIX}")}

    def _whole(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """A plain state dict on rank 0. Sharded tensors are gathered one at a time."""
        whole = {}
        for key, value in weights.items():
            if is_sharded(value):
                value = value.detach().full_tensor()
                whole[key] = value.to("cpu", copy=True) if self._ranks.rank == 0 else None
            elif self._ranks.rank == 0:
                whole[key] = self._snapshots.take(value)
        return whole

    def _write(self, save: Save, serial: int, parts: int) -> None:
        # Weights go first and deletions last, so that a kill loses nothing that a state counts on.
        config, rank = self._config, self._ranks.rank
        for each in save.files:
            self._refuse_nonfinite(each.weights, "", save.step)
            for name in each.names:
                self._files.write(name, each.weights, each.info)
                log.info("Saved %s.pt", self._folder / name)
        if save.tensors is not None:
            if not save.files:
                self._refuse_nonfinite(save.tensors, "model/", save.step)
            path = states.state_path(self._folder, serial, save.step)
            try:
                states.write_part(path, rank, parts, save.tensors, save.meta)
            except ExecutorError:
                shutil.rmtree(path, ignore_errors=True)
                raise
            if rank == 0:
                states.prune(self._folder, config.keep_states)
        if rank == 0:
            self._files.prune(config.keep_last, config.keep_best)

    def _refuse_nonfinite(self, tensors: Mapping[str, Any], prefix: str, step: int) -> None:
        for name in self._trained:
            tensor = tensors.get(prefix + name)
            if tensor is not None and not tensor.sum().isfinite() and not tensor.isfinite().all():
                raise ExecutorError(
                    f"Parameter {name} is not finite at step {step}, so nothing was saved and the earlier "
                    "checkpoints are untouched. Lower the learning rate and run the same command again."
                )


def loadable_copy(meta: Mapping[str, Any]) -> dict[str, Any]:
    """A deep copy by way of the safe loader, so that a state which would not open fails at once."""
    copy = {}
    for key, value in meta.items():
        stream = io.BytesIO()
        try:
            torch.save(value, stream)
            stream.seek(0)
            copy[key] = torch.load(stream, map_location="cpu", weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError):
            raise ExecutorError(
                f"The state of the {key} holds an object that could not be loaded safely. "
                "Keep it to tensors, Python numbers, strings, lists and dicts."
            ) from None
    return copy
