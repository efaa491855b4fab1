"""`--debug`: a few steps in one process and a scratch folder, which can replay a run of many ranks."""

import logging
import tempfile
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from lockstep.executor.checkpoint.parts import stored_step_size
from lockstep.executor.checkpoint.start import StartPoint
from lockstep.executor.checkpoint.weights_files import read_weights

from .task import Task

log = logging.getLogger("lockstep.tools")

CV_BATCHES = 4


def debug_options(
    point: StartPoint, state: dict[str, Any] | None, info: dict[str, Any], steps: int
) -> tuple[StartPoint, dict[str, Any]]:
    """Where to start, and what to change in the executor's configuration. `model_dir` is only read."""
    scratch = Path(tempfile.mkdtemp(prefix="lockstep-debug-"))
    log.info("Debugging %d steps in %s.", steps, scratch)
    changes: dict[str, Any] = {
        "model_dir": scratch,
        "tensorboard_dir": None,
        "timeout": None,
        "loggers": ["jsonl", "tensorboard"],  # A tracker would get a run of three steps.
        "log_interval": 1,
    }
    changes |= {
        "max_cv_batches": CV_BATCHES,
        "max_epoch": None,
        "max_hours": None,
        "early_stop_patience": None,
    }
    start = 0
    if state is not None:
        point, start = StartPoint("state", point.path), state["progress"]["step"]
        changes |= {"accum_grad": None, "batches_per_step": stored_step_size(state)}
    elif point.kind == "checkpoint":
        start = info.get("step") or read_weights(point.path)[1].get("step", 0)
    return point, changes | {"max_steps": start + steps}


def debug_loader(task: Task, data: Any, loader: Any, state: dict[str, Any]) -> Any:
    """Other batches do not depend on the world size, but streamed shards have to be dealt as they were."""
    if state["world_size"] == 1 or not getattr(data, "streams", False):
        return loader
    world_size, position = state["world_size"], state["progress"]["position"]
    loaders = [task.loader(data, train=True, rank=rank, world_size=world_size) for rank in range(world_size)]
    return _AllRanks(loaders, (position["index"] - position["base"]) % world_size)


class _AllRanks:
    """The batches of several ranks in the order of their global indices, with None where one has run out."""

    def __init__(self, loaders: list[Any], next_rank: int) -> None:
        self._loaders, self._next_rank = loaders, next_rank

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loaders[0], name)

    def set_epoch(self, epoch: int) -> None:
        for loader in self._loaders:
            loader.set_epoch(epoch)

    def skip(self, consumed: list[list[int]]) -> None:
        for loader in self._loaders:
            loader.skip(consumed[:-1])  # The last list is this one process's.

    def __iter__(self) -> Iterator[Any]:
        first, self._next_rank = self._next_rank, 0
        end, holes = object(), 0
        for batches in islice(cycle([iter(loader) for loader in self._loaders]), first, None):
            batch = next(batches, end)
            if batch is not end:
                yield from [None] * holes + [batch]
            holes = holes + 1 if batch is end else 0
            if holes == len(self._loaders):
                return
