"""The hook interface, and early stopping."""

import difflib
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .config import ExecutorConfig
from .contest import Contest
from .errors import ExecutorError

if TYPE_CHECKING:
    from .core import Executor

log = logging.getLogger("lockstep.executor")


class Hook:
    """Override what you need. All but `on_batch_end` run on every rank, also on one that has no data left.

    At a boundary the scheduled CV comes first, then the hooks in their order, then the save.
    A hook that needs much memory can do its largest work in a method `rehearse(executor)`, which then counts.
    """

    #: The name under which `state_dict` is stored. By default that of the class, so set it before a renaming.
    state_key: str | None = None

    def on_fit_start(self, executor: "Executor") -> None:
        """Before the first step of each launch, after any resume."""

    def on_batch_end(self, executor: "Executor", batch: Any, losses: dict[str, Any]) -> None:
        """After each backward, only on the rank that had the batch: no collectives here.

        With phases it is called for each, and `batch["turn"]` tells which.
        """

    def on_log(self, executor: "Executor", metrics: dict[str, float]) -> None:
        """At each log point, with the training figures since the last, over all ranks."""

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


class Judge(Hook):
    """Gives some CVs the monitored figure, where that is too costly for all of them. Only those compete.

    They are the CV at the start, the last one, and the first one in every `interval` steps.
    """

    interval: int
    #: Figures can be compared only where this is equal.
    terms: str
    #: More to log from the last call of `samples`, equal on all ranks.
    figures: Mapping[str, float] = {}

    def samples(self, executor: "Executor", interrupted: Callable[[], bool]) -> list[float]:
        """What the figure is the mean of, for the model as it is now, equal on all ranks. All take part.

        Each sample must be of the same thing in every call. Once `interrupted()`, the result is not used.
        """
        raise NotImplementedError


def named_hooks(hooks: Sequence[Hook]) -> dict[str, Hook]:
    """By the name of their part in the training state. Hooks of one class without a key are numbered."""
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
    state_key = "EarlyStopping"

    def __init__(self, config: ExecutorConfig, patience: int, contest: Contest) -> None:
        self._config, self._patience, self._contest = config, patience, contest
        #: What the scores are of. Those of another figure, or on other data, cannot be compared.
        self._basis = [config.monitor, config.monitor_mode, config.identity.get("cv_data")]
        self._best, self._misses = math.inf, 0

    def on_fit_start(self, executor: "Executor") -> None:
        self._check(executor)

    def on_cv_end(self, executor: "Executor", loss_dict: dict[str, float]) -> None:
        if self._contest.terms is not None:
            return self._check(executor)
        if (score := self._config.score(loss_dict)) < self._best - self._config.early_stop_min_delta:
            self._best, self._misses = score, 0
        else:
            self._misses += 1
        self._check(executor)

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "misses": self._misses, "basis": self._basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("basis", ["loss", "min", self._basis[2]]) == self._basis:
            self._best, self._misses = state["best"], state["misses"]

    def _check(self, executor: "Executor") -> None:
        config, misses = self._config, self._misses
        best = f"{self._best if config.monitor_mode == 'min' else -self._best:.6f}"
        if self._contest.terms is not None:
            winner = self._contest.winner(config.early_stop_min_delta)
            misses = sum(winner is None or step > winner for step in self._contest.rounds.get("", ()))
            best = f"step {winner}"
        if misses >= self._patience:
            executor.request_stop()
            if executor.rank == 0:
                log.info("Stopping early: %d validations have not beaten %s.", misses, best)
