"""This module decides which checkpoint is the best, for training and for every command after it.

The best one has the best monitored metric. If that metric is a noisy mean over a few samples, all results
that are not significantly worse than the best count as tied, and the lowest loss among them wins.
"""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..differences import differences
from .origin import Origin
from .weights_files import EMA_SUFFIX, Info

log = logging.getLogger("lockstep.executor")

K = TypeVar("K")

#: The names of the files that hold the best raw weights and the best EMA weights, by their suffix.
BEST_NAMES = {"": "best", EMA_SUFFIX: f"best{EMA_SUFFIX}"}
#: The key of a weights file's YAML that holds an Evaluator's `samples`, and its config as `terms`.
EVALUATION_KEY = "judged"


def signed(value: float, mode: str) -> float:
    """Return `value` with the sign that makes lower better, or infinity if it is not finite."""
    if not math.isfinite(value):
        return math.inf
    return value if mode == "min" else -value


def margin_of_error(own: Sequence[float], other: Sequence[float]) -> float:
    """Return half the 95% interval of the difference between the means of paired samples, by Student's t."""
    if (free := len(own) - 1) < 1:
        return math.inf
    quantile = {1: 12.71, 2: 4.303}.get(free, 1.96 + 2.37 / free + 2.8 / free**2 + 3.2 / free**3)
    return float(quantile * np.subtract(own, other).std(ddof=1) / math.sqrt(len(own)))


class Result(NamedTuple):
    """A Result is what one checkpoint is compared by."""

    #: The monitored metric, signed so that lower is better. It is infinite if there is none.
    metric: float = math.inf
    #: The loss decides between tied metrics.
    loss: float = 0.0
    #: The values whose mean is the metric, in the same order for all results. An exact metric has none.
    samples: Sequence[float] = ()

    def is_worse(self, other: "Result", min_delta: float = 0.0) -> bool:
        """Return whether this metric is significantly worse than the other, and by more than `min_delta`."""
        paired = len(self.samples) == len(other.samples) > 0
        margin = margin_of_error(self.samples, other.samples) if paired else 0
        return self.metric - other.metric > max(min_delta, margin)

    def beats(self, best: "Result", history: Iterable["Result"] = (), min_delta: float = 0.0) -> bool:
        """Return whether this result replaces `best`.

        Ties are with the best metric of the whole `history`, or a chain of ties could lead far away from it.
        """
        threshold = tie_threshold([*history, best, self], min_delta)
        return self.metric <= threshold < math.inf and (best.metric > threshold or self.loss < best.loss)


def tie_threshold(results: Iterable[Result], min_delta: float = 0.0, strict: bool = False) -> float:
    """Return the worst metric that is not significantly worse than the best.

    Every better metric counts as tied too. Otherwise a result could win over one with a better metric and a
    lower loss, just by being more erratic. With `strict`, the ties end at the first significantly worse one.
    """
    order = sorted(results, key=lambda result: result.metric) or [Result()]
    tied = (takewhile if strict else filter)(lambda result: not result.is_worse(order[0], min_delta), order)
    return max(result.metric for result in tied)


def ranked(results: Mapping[K, Result], threshold: float = -math.inf, strict: bool = False) -> list[K]:
    """Return the keys, the best first. Each place goes to the lowest loss among the tied results left.

    `threshold` is the tie threshold of the whole run, some of whose results may be missing here.
    """
    left, order = sorted(results, key=lambda key: (results[key].metric, results[key].loss)), []
    while any(results[key].samples for key in left):
        limit = threshold
        if results[left[0]].metric > threshold:
            limit = tie_threshold((results[key] for key in left), strict=strict)
        tied = [key for key in left if results[key].metric <= limit]
        order.append(min(tied, key=lambda key: results[key].loss))
        left.remove(order[-1])
    return order + left


@dataclass(frozen=True)
class Criterion:
    """A Criterion says what a run's checkpoints are compared by, and so which of them can be compared."""

    monitor: str = "loss"
    mode: str = "min"
    #: The `config` of the Evaluator that computes the metric, or None if the model itself returns it.
    evaluation_config: str | None = None
    #: The identity of the CV data, if it is known.
    cv_data: object = None

    def result(self, losses: Mapping[str, float], samples: Sequence[float] = ()) -> Result:
        """Return the result of a CV that gave the metrics `losses`."""
        metric = signed(losses.get(self.monitor, math.nan), self.mode)
        if not samples or metric == math.inf:
            return Result(metric)
        return Result(metric, signed(losses.get("loss", math.nan), "min"), list(samples))

    def result_in(self, info: Info) -> Result:
        """Return the result in a weights file's YAML, or an empty one if that cannot be compared."""
        cv_data = info.get("identity", {}).get("cv_data", self.cv_data)
        has_other_data = self.cv_data is not None and differences(cv_data, self.cv_data)
        evaluation = info.get(EVALUATION_KEY, {}) if self.evaluation_config else {}
        if has_other_data or evaluation.get("terms") != self.evaluation_config:
            return Result()
        return self.result(info.get("loss_dict", {}), evaluation.get("samples", ()))

    def ranked(self, infos: Mapping[K, Info], threshold: float = -math.inf) -> list[K]:
        """Return the keys of the YAMLs that hold a comparable result, the best first."""
        results = {key: self.result_in(info) for key, info in infos.items()}
        return ranked({key: each for key, each in results.items() if each.metric < math.inf}, threshold)

    def has_passed_over(self, info: Info) -> bool:
        """Return whether the YAML is of a CV that the Evaluator has left out, which can never be the best."""
        if not (self.evaluation_config and info.get("loss_dict")):
            return False
        return EVALUATION_KEY not in info or self.monitor not in info["loss_dict"]


class BestSelection:
    """A BestSelection chooses a run's best weights as its CVs come in. It is equal on all ranks.

    The raw weights and their EMA are chosen apart, and go by the `suffix` of their files.
    """

    def __init__(self, criterion: Criterion, rank: int) -> None:
        self.criterion, self._rank = criterion, rank
        #: The result in each of the best files, by suffix. It is empty until `start_from` is called.
        self.best: dict[str, Result] = {}
        #: The Evaluator's results, by suffix and then by step.
        self._history: dict[str, dict[int, Result]] = {}

    @property
    def has_evaluator(self) -> bool:
        return self.criterion.evaluation_config is not None

    @property
    def evaluated_steps(self) -> list[int]:
        return list(self._history.get("", ()))

    def drop_evaluator(self) -> None:
        """Go by the metric that the model itself returns."""
        self.criterion = replace(self.criterion, evaluation_config=None)

    def start_from(self, infos: Mapping[str, Info]) -> None:
        """Take the results to beat from the YAMLs of the run's best files, which are given by suffix."""
        self.best = {suffix: self.criterion.result_in(info) for suffix, info in infos.items()}

    def record(self, step: int, suffix: str, losses: Mapping[str, float], samples: Sequence[float]) -> None:
        """Add a result of the Evaluator. One without the metric counts as a round that was lost."""
        before = self.best_step()
        self._history.setdefault(suffix, {})[step] = self.criterion.result(losses, samples)
        if not suffix and {before, step} <= {*self._tied_steps("")} and self._rank == 0:
            log.info(
                "The %s of steps %d and %d shows no significant difference, so the loss decides: step %d.",
                *(self.criterion.monitor, before, step, self.best_step()),
            )

    def offer(self, step: int, suffix: str, losses: Mapping[str, float]) -> bool:
        """Return whether the weights with this CV result are the new best, and remember it if they are."""
        history = self._history.get(suffix, {})
        result = history.get(step, Result()) if self.has_evaluator else self.criterion.result(losses)
        is_best = bool(losses) and result.beats(self.best[suffix], history.values())
        if is_best:
            self.best[suffix] = result
        return is_best

    def could_win(self, suffix: str, losses: Mapping[str, float], value: float) -> bool:
        """Return whether weights with this CV loss would be the new best, if every sample had `value`."""
        history = self._history.get(suffix, {})
        best = Result() if (step := self.best_step(suffix=suffix)) is None else history[step]
        result = self.criterion.result({**losses, self.criterion.monitor: value}, [value] * len(best.samples))
        return result.beats(best, history.values())

    def evaluation_of(self, step: int, suffix: str) -> Info:
        """Return what the YAML of this step's weights must hold for `Criterion.result_in`."""
        if (result := self._history.get(suffix, {}).get(step)) is None:
            return {}
        return {EVALUATION_KEY: {"terms": self.criterion.evaluation_config, "samples": list(result.samples)}}

    def best_step(self, min_delta: float = 0.0, suffix: str = "") -> int | None:
        """Return the best evaluated step. Metrics within `min_delta` count as tied."""
        best_step, best, earlier = None, Result(), list[Result]()
        for step, result in self._history.get(suffix, {}).items():
            if result.beats(best, earlier, min_delta):
                best_step, best = step, result
            earlier.append(result)
        return best_step

    def tie_threshold(self, suffix: str = "") -> float:
        return tie_threshold(self._history.get(suffix, {}).values())

    def _tied_steps(self, suffix: str) -> list[int]:
        threshold = self.tie_threshold(suffix)
        return [step for step, result in self._history.get(suffix, {}).items() if result.metric <= threshold]

    def summary(
        self, folder: Path, infos: Mapping[str, Info], start: Origin, last: Mapping[str, float]
    ) -> str | None:
        """Return a sentence on the better of the best files, with its lead over the `start` and `last` CV."""
        criterion = self.criterion
        if not (order := criterion.ranked(infos)):
            return None
        path, info, tied = folder / f"{BEST_NAMES[order[0]]}.pt", infos[order[0]], self._tied_steps(order[0])
        metric = f"{criterion.monitor} {info['loss_dict'][criterion.monitor]:.6g}"
        if len(tied) > 1 and info["step"] in tied:
            source = "the starting weights" if info["step"] == start.step else f"step {info['step']}"
            return (
                f"The best file is {path}, from {source}: {metric}. The {criterion.monitor} of steps "
                f"{', '.join(map(str, tied))} shows no significant difference, so the loss has decided."
            )
        best = criterion.result_in(info).metric
        gain, lead = (criterion.result(losses).metric - best for losses in (start.losses, last))
        if gain == 0:
            behind = f" The last step is worse by {lead:.3g}." if 0 < lead < math.inf else ""
            return f"No step has beaten the starting weights, so {path} holds those ({metric}).{behind}"
        margins = {"the starting weights": gain, "the last step": lead}
        better = [
            f", {margin:.3g} better than {what}" for what, margin in margins.items() if 0 < margin < math.inf
        ]
        return f"The best file is {path}, from step {info['step']}: {metric}{''.join(better)}."

    def state_dict(self) -> dict[str, Any]:
        rounds = {
            suffix: [[step, *result] for step, result in history.items()]
            for suffix, history in self._history.items()
        }
        return {"basis": [self.criterion.evaluation_config, self.criterion.cv_data], "rounds": rounds}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["basis"] == self.state_dict()["basis"]:
            self._history = {
                suffix: {step: Result(*fields) for step, *fields in rounds}
                for suffix, rounds in state["rounds"].items()
            }
        elif state["rounds"] and self._rank == 0:
            log.warning(
                "The %s is measured otherwise than before, so the choice of the best weights starts anew.",
                self.criterion.monitor,
            )


def ranked_files(infos: Mapping[Path, Info]) -> list[Path]:
    """Rank the weights files of a run from their YAMLs alone, by what the run monitored last.

    Only the files that had the run's last CV data are in the result, which has the best first.
    """
    if not (scored := {path: info for path, info in infos.items() if info.get("loss_dict")}):
        return []
    last = _latest(scored.values())
    scored = {path: info for path, info in scored.items() if _cv_setup(info) == _cv_setup(last)}
    monitor, mode = last.get("monitor", "loss"), last.get("monitor_mode", "min")
    if not (monitored := [info for info in scored.values() if monitor in info["loss_dict"]]):
        return Criterion().ranked(scored)  # The run has stopped before its Evaluator's first turn.
    config = _latest(monitored).get(EVALUATION_KEY, {}).get("terms")
    order = Criterion(monitor, mode, config).ranked(scored)
    # Training has broken its ties by all its results, also those of deleted files. So its choice stands.
    chosen = [_place(scored[path]) for path in order if config and path.stem in BEST_NAMES.values()]
    return sorted(order, key=lambda path: _place(scored[path]) not in chosen[:1])


def best_file(infos: Mapping[Path, Info]) -> Path:
    """Return the best of a run's weights files, raw or EMA. In a run without CV, that is the latest."""
    if order := ranked_files({path: info for path, info in infos.items() if "step" in info}):
        return next((path for path in order if path.stem in BEST_NAMES.values()), order[0])
    return max(infos, key=lambda path: (infos[path].get("step", 0), not infos[path].get("ema")))


def _latest(infos: Iterable[Info]) -> Info:
    return max(infos, key=lambda info: info["step"])


def _cv_setup(info: Info) -> tuple[object, object]:
    cap = info.get("recipe", {}).get("train_conf", {}).get("max_cv_batches")
    return info.get("identity", {}).get("cv_data"), cap


def _place(info: Info) -> tuple[int, bool]:
    return info["step"], bool(info.get("ema"))
