"""This module defines the hook interface, and early stopping."""

import difflib
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .checkpoint.selection import BestSelection
from .config import ExecutorConfig
from .errors import ExecutorError

if TYPE_CHECKING:
    from .core import Executor

log = logging.getLogger("lockstep.executor")


class Hook:
    """A Hook is called at the events of a run. Override the methods that you need.

    All but `on_batch_end` run on every rank, also on one that has no data left. After a step or an epoch, the
    scheduled CV comes first, then the hooks in their order, then the save. A hook that needs much memory can
    define `rehearse(executor)` as a trial run of its largest work, which the memory plan then allows for.
    """

    #: The name under which `state_dict` is stored. By default that of the class, so set it before a renaming.
    state_key: str | None = None

    def on_fit_start(self, executor: "Executor") -> None:
        """This is called before the first step of each launch, after any resume."""

    def on_batch_end(self, executor: "Executor", batch: Any, losses: dict[str, Any]) -> None:
        """This is called after each backward, but only on the rank that had the batch, so use no collectives.

        With phases it is called for each, and `batch["turn"]` tells which.
        """

    def on_log(self, executor: "Executor", metrics: dict[str, float]) -> None:
        """This is called at each log point, with all ranks' training metrics since the last one."""

    def on_step_end(self, executor: "Executor") -> None:
        """This is called after each step, which `executor.step` counts already."""

    def on_cv_end(self, executor: "Executor", loss_dict: dict[str, float]) -> None:
        """This is called after each scheduled CV, with the result over all ranks."""

    def on_epoch_end(self, executor: "Executor") -> None:
        """This is called after the last step of epoch `executor.epoch`."""

    def on_fit_end(self, executor: "Executor") -> None:
        """This is called when the run has finished or was stopped, after its last save is on the disk."""

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors and plain values to keep across a resume. Rank 0's are restored on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Evaluator(Hook):
    """An Evaluator computes the monitored metric where that is too costly for every CV.

    It runs in the CV at the start, in the last CV, and in the first CV of every `interval` steps. Only those
    CVs can give the best checkpoint.
    """

    interval: int
    #: A digest of the evaluation config. Two metrics can be compared only if it is equal.
    config: str
    #: Further metrics to log from the last call of `samples`, equal on all ranks.
    metrics: Mapping[str, float] = {}
    #: The best value that a sample can have. If it is given, a CV leaves the Evaluator out where not even
    #: such samples would make that step the best.
    flawless: float | None = None

    def samples(self, executor: "Executor", interrupted: Callable[[], bool]) -> list[float]:
        """Return the per-example values whose mean is the metric of the present model, equal on all ranks.

        All ranks must call this. Every call must measure the same examples in the same order. The result is
        not used once `interrupted()` is true.
        """
        raise NotImplementedError


def named_hooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """Return the hooks by their names in the training state. Hooks that share a name are numbered."""
    named: dict[str, Hook] = {}
    seen: Counter[str] = Counter()
    for hook in hooks:
        key = getattr(hook, "state_key", None) or type(hook).__name__
        seen[key] += 1
        if (
            seen[key] > 1
            and getattr(hook, "state_key", None)
            and type(named[f"hook {key}"]) is not type(hook)
        ):
            raise ExecutorError(f"Two kinds of hook have the state_key '{key}'. Give each its own.")
        named[f"hook {key}" + f" {seen[key]}" * (seen[key] > 1)] = hook
    return named


def warn_of_unknown_events(hook: Hook) -> None:
    events = [name for name in vars(Hook) if name.startswith("on_")]
    for name in dir(hook):
        if name.startswith("on_") and name not in events and callable(getattr(hook, name)):
            guess = difflib.get_close_matches(name, events, 1)
            hint = f"Did you mean {guess[0]}?" if guess else f"The events are {', '.join(events)}."
            log.warning(
                "%s.%s is no event of Lockstep's, and is never called. %s", type(hook).__name__, name, hint
            )


class EarlyStopping(Hook):
    """This hook stops the run once `patience` validations in a row have not beaten the best."""

    state_key = "EarlyStopping"

    def __init__(self, config: ExecutorConfig, patience: int, selection: BestSelection) -> None:
        self._config, self._patience, self._selection = config, patience, selection
        #: What the scores measure. Scores of another metric, or on other data, cannot be compared.
        self._basis = [config.monitor, config.monitor_mode, config.identity.get("cv_data")]
        self._best, self._misses = math.inf, 0

    def on_fit_start(self, executor: "Executor") -> None:
        self._check(executor)

    def on_cv_end(self, executor: "Executor", loss_dict: dict[str, float]) -> None:
        if self._selection.has_evaluator:
            return self._check(executor)
        score = self._selection.criterion.result(loss_dict).metric
        if score < self._best - self._config.early_stop_min_delta:
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        self._check(executor)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses, "basis": self._basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["basis"] == self._basis:
            self._best, self._misses = state["best"], state["misses"]

    def _check(self, executor: "Executor") -> None:
        config, misses = self._config, self._misses
        best = f"{self._best if config.monitor_mode == 'min' else -self._best:.6f}"
        if self._selection.has_evaluator:
            best_step = self._selection.best_step(config.early_stop_min_delta)
            misses = sum(best_step is None or step > best_step for step in self._selection.evaluated_steps)
            best = f"step {best_step}"
        if misses >= self._patience:
            executor.request_stop()
            if executor.rank == 0:
                log.info("Stopping early: %d validations have not beaten %s.", misses, best)
