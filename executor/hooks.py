"""The hook interface, and the hooks that validate, save and stop early."""

import logging
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .config import ExecutorConfig

if TYPE_CHECKING:
    from .core import Executor

log = logging.getLogger("lockstep.executor")


class Hook:
    """Override what you need. All but `on_batch_end` run on every rank, also on one that has no data left.

    At a boundary the scheduled CV comes first, then the hooks in their order, then the save.
    """

    def on_fit_start(self, executor: "Executor") -> None:
        """Before the first step of each launch, after any resume."""

    def on_batch_end(self, executor: "Executor", batch: Any, losses: dict[str, Any]) -> None:
        """After each backward, only on the rank that had the batch: no collectives here."""

    def on_step_end(self, executor: "Executor") -> None:
        """After each step. `executor.step` counts it already."""

    def on_cv_end(self, executor: "Executor", loss_dict: dict[str, float]) -> None:
        """After each scheduled CV, with the result over all ranks."""

    def on_epoch_end(self, executor: "Executor") -> None:
        """After the last step of epoch `executor.epoch`."""

    def on_fit_end(self, executor: "Executor") -> None:
        """When the run is finished or was stopped, after its last save is on the disk."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values to keep across a resume. Rank 0's are restored on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""


def _due(count: int, interval: int) -> bool:
    return interval > 0 and count % interval == 0


def _is_last_epoch(executor: "Executor") -> bool:
    config = executor.config
    return executor.epoch + 1 >= (config.max_epoch or math.inf) or executor.step >= (
        config.max_steps or math.inf
    )


class Validate(Hook):
    def __init__(self, config: ExecutorConfig, validate: Callable[[], None]) -> None:
        self._validate = validate
        self._steps = config.save_per_step if config.cv_per_step is None else config.cv_per_step
        self._epochs = config.save_per_epoch if config.cv_per_epoch is None else config.cv_per_epoch

    def on_step_end(self, executor: "Executor") -> None:
        if _due(executor.step, self._steps):
            self._validate()

    def on_epoch_end(self, executor: "Executor") -> None:
        if _due(executor.epoch + 1, self._epochs) or _is_last_epoch(executor):
            self._validate()


class Save(Hook):
    def __init__(self, save: Callable[[str | None], None]) -> None:
        """`save(None)` writes `best` alone, and only if the last CV has earned it."""
        self._save = save

    def on_step_end(self, executor: "Executor") -> None:
        due = _due(executor.step, executor.config.save_per_step)
        self._save(step_name(executor) if due else None)

    def on_epoch_end(self, executor: "Executor") -> None:
        due = _due(executor.epoch + 1, executor.config.save_per_epoch) or _is_last_epoch(executor)
        self._save(f"epoch_{executor.epoch}_whole" if due else None)


def step_name(executor: "Executor") -> str:
    return f"epoch_{executor.epoch}_step_{executor.step}"


class EarlyStopping(Hook):
    def __init__(self, patience: int, min_delta: float) -> None:
        self._patience, self._min_delta = patience, min_delta
        self._best, self._misses = math.inf, 0

    def on_fit_start(self, executor: "Executor") -> None:
        self._check(executor)

    def on_cv_end(self, executor: "Executor", loss_dict: dict[str, float]) -> None:
        if loss_dict["loss"] < self._best - self._min_delta:
            self._best, self._misses = loss_dict["loss"], 0
        else:
            self._misses += 1
        self._check(executor)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._misses = state["best"], state["misses"]

    def _check(self, executor: "Executor") -> None:
        if self._misses >= self._patience:
            executor.request_stop()
            if executor.rank == 0:
                log.info("Stopping early: %d validations have not beaten %.6f.", self._misses, self._best)
