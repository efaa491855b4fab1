"""This module runs the scheduled CV: of the weights, of their EMA, and on a sample of the training data."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from statistics import fmean

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .checkpoint.selection import BestSelection
from .checkpoint.weights_files import EMA_SUFFIX
from .errors import CvInterrupted, ExecutorError
from .evaluation import evaluate
from .forward import ForwardRunner
from .hooks import Evaluator
from .metrics.progress import ProgressReporter
from .optim.ema import Ema
from .phase import Phase
from .progress import Progress
from .protocols import Loader

log = logging.getLogger("lockstep.executor")

Interrupted = Callable[[], bool]
_SUFFIXES = {"CV": "", "CV_EMA": EMA_SUFFIX}


class Validator:
    """A Validator runs each CV, logs it and records its result. All ranks must call every method."""

    def __init__(
        self,
        runner: ForwardRunner,
        ema: Ema | None,
        phases: Sequence[Phase],
        progress: Progress,
        reporter: ProgressReporter,
        selection: BestSelection,
    ) -> None:
        self._runner, self._config, self._ema = runner, runner.config, ema
        self._progress, self._reporter, self._selection = progress, reporter, selection
        #: The bound `samples` method of the run's Evaluator, and that Evaluator, if the run has one.
        self.evaluator: tuple[Callable[[Interrupted], list[float]], Evaluator] | None = None
        self.plateaus = [
            each for phase in phases for each in phase.schedulers if isinstance(each, ReduceLROnPlateau)
        ]
        self.loader: Loader | None = None
        self.estimate_loader: Loader | None = None
        #: Further CV loaders by name, whose metrics are `NAME/loss` and so on.
        self.named_loaders: Mapping[str, Loader] = {}
        for scheduler in self.plateaus:
            if scheduler.mode != self._config.monitor_mode:
                raise ExecutorError(
                    f"ReduceLROnPlateau has the mode '{scheduler.mode}', but is given the CV's "
                    f"{self._config.monitor}, whose monitor_mode is '{self._config.monitor_mode}'. Make the "
                    "two agree."
                )

    def check_monitor(self) -> None:
        """Raise now, and not at the first CV, if `monitor` names no metric that CV gives."""
        monitor, loader = self._config.monitor, self.loader
        if monitor == "loss" or loader is None:
            return
        named = {
            name: islice(each, 1)
            for name, each in self.named_loaders.items()
            if monitor.startswith(f"{name}/")
        }
        if monitor in self._means(islice(loader, 1), named):
            self.evaluator = None  # The model's own metric of that name goes first.
            self._selection.drop_evaluator()
            return
        if self.evaluator is not None:
            return
        if (means := self._means(loader, self.named_loaders)) and monitor not in means:
            raise ExecutorError(
                f"monitor is '{monitor}', but CV gives no such metric. Use one of: {', '.join(means)}."
            )

    def run(
        self, interrupted: Interrupted, step_plateaus: bool = True, with_evaluator: bool = False
    ) -> dict[str, float] | None:
        """Validate this step, and return the result, or None if there is no new one.

        With `step_plateaus`, ReduceLROnPlateau gets the result. With `with_evaluator`, the Evaluator runs
        even if it is not due. An interrupted CV raises CvInterrupted and leaves no trace.
        """
        progress, reporter, new = self._progress, self._reporter, not self._progress.scored
        with_evaluator = self._evaluator_is_due(with_evaluator)
        if self.loader is None or not (new or with_evaluator):
            return None
        reporter.status.write("validating")
        with reporter.excluded_from_throughput():
            results = self._losses(self.loader, interrupted) if new else {}
            samples = (
                self._samples(interrupted, results) if with_evaluator and (not new or results["CV"]) else {}
            )
        reporter.status.write("training")
        if new and not results["CV"]:
            if self._runner.strategy.ranks.rank == 0:
                log.warning(
                    "The CV loader gave no batch on any rank, so step %d has no score.", progress.step
                )
            return None
        for tag, losses in results.items():
            reporter.evaluation(tag, losses)
        raw, ema = ({}, {}) if new else (progress.cv_losses, progress.ema_losses)
        progress.cv_step, progress.cv_losses = progress.step, raw | results.get("CV", {})
        progress.ema_losses = ema | results.get("CV_EMA", {})
        if any(samples.values()):
            progress.saved_scored = False  # A file of this step lacks the metric.
        for tag, values in samples.items():
            suffix = _SUFFIXES[tag]
            self._selection.record(progress.step, suffix, progress.losses_of(ema=bool(suffix)), values)
        if step_plateaus and (samples or self._config.monitor in results["CV"]):
            self._step_plateau_schedulers(progress.cv_losses.get(self._config.monitor, math.nan))
        return results["CV"] if new else None

    def _evaluator_is_due(self, at_once: bool) -> bool:
        step, last = self._progress.step, max(self._selection.evaluated_steps, default=None)
        if self.evaluator is None or step == last:
            return False
        return at_once or step // self.evaluator[1].interval > (last or 0) // self.evaluator[1].interval

    def _losses(self, loader: Loader, interrupted: Interrupted) -> dict[str, dict[str, float]]:
        results = {"CV": self._means(loader, self.named_loaders, interrupted)}
        if self._ema is not None:
            with self._ema.swapped_in():
                results["CV_EMA"] = self._means(loader, self.named_loaders, interrupted)
        if self.estimate_loader is not None:
            results["TRAIN_EVAL"] = evaluate(self._runner, self.estimate_loader, interrupted).means
        return results

    def _means(
        self, loader: Loader, named: Mapping[str, Loader], interrupted: Interrupted = bool
    ) -> dict[str, float]:
        means = dict(evaluate(self._runner, loader, interrupted).means)
        for name, each in named.items() if means else ():
            for metric, value in evaluate(self._runner, each, interrupted).means.items():
                means.setdefault(f"{name}/{metric}", value)
        return means

    def _samples(
        self, interrupted: Interrupted, results: dict[str, dict[str, float]]
    ) -> dict[str, list[float]]:
        """Return the Evaluator's samples for the weights and the EMA, and add its metrics to `results`.

        Both have no samples if neither can become the best.
        """
        assert self.evaluator is not None
        (sample, evaluator), samples = self.evaluator, {}
        tags = ["CV"] if self._ema is None else ["CV", "CV_EMA"]
        if evaluator.flawless is not None and not self._could_win(tags, results, evaluator.flawless):
            return {tag: [] for tag in tags}

        def take(tag: str) -> None:
            samples[tag] = sample(interrupted)
            results.setdefault(tag, {}).update(
                {self._config.monitor: fmean(samples[tag]), **evaluator.metrics}
            )

        take("CV")
        if self._ema is not None:
            with self._ema.swapped_in():
                take("CV_EMA")
        if any(self._runner.strategy.ranks.all_gather(interrupted())):
            raise CvInterrupted
        return samples

    def _could_win(self, tags: list[str], results: dict[str, dict[str, float]], flawless: float) -> bool:
        for tag in tags:
            losses = results.get(tag) or self._progress.losses_of(ema=tag == "CV_EMA")
            if self._selection.could_win(_SUFFIXES[tag], losses, flawless):
                return True
        if self._runner.strategy.ranks.rank == 0:
            log.info(
                "Step %d is not evaluated: with its loss, not even a flawless %s would make it the best.",
                *(self._progress.step, self._config.monitor),
            )
        return False

    def _step_plateau_schedulers(self, metric: float) -> None:
        """Step each ReduceLROnPlateau. An Evaluator's metric is better only if its step is the best."""
        for scheduler in self.plateaus:
            if self.evaluator is None:
                scheduler.step(metric)
            elif self._selection.best_step() == self._progress.step:
                scheduler.best = scheduler.mode_worse
                scheduler.step(metric)
            else:
                scheduler.step(scheduler.mode_worse)
