"""The scheduled CV of a run: of the weights, of their average, and of a sample of the training data."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice

from torch.optim.lr_scheduler import ReduceLROnPlateau

from .errors import ExecutorError
from .evaluation import evaluate
from .forward import ForwardRunner
from .metrics.progress import ProgressReporter
from .optim.ema import Ema
from .phase import Phase
from .progress import Progress
from .protocols import Loader

log = logging.getLogger("lockstep.executor")


class Validator:
    """All ranks take part in every method."""

    def __init__(
        self,
        runner: ForwardRunner,
        ema: Ema | None,
        phases: Sequence[Phase],
        progress: Progress,
        reporter: ProgressReporter,
    ) -> None:
        self._runner, self._config, self._ema = runner, runner.config, ema
        self._progress, self._reporter = progress, reporter
        self.plateaus = [
            each for phase in phases for each in phase.schedulers if isinstance(each, ReduceLROnPlateau)
        ]
        self.loader: Loader | None = None
        self.estimate_loader: Loader | None = None
        for scheduler in self.plateaus:
            if scheduler.mode != self._config.monitor_mode:
                raise ExecutorError(
                    f"ReduceLROnPlateau has the mode '{scheduler.mode}', but is given the CV's "
                    f"{self._config.monitor}, whose monitor_mode is '{self._config.monitor_mode}'. Make the "
                    "two agree."
                )

    def check_monitor(self) -> None:
        """Find a wrong `monitor` now, and not at the first CV."""
        monitor, loader = self._config.monitor, self.loader
        if monitor == "loss" or loader is None or monitor in evaluate(self._runner, islice(loader, 1)).means:
            return
        if (means := evaluate(self._runner, loader).means) and monitor not in means:
            raise ExecutorError(
                f"monitor is '{monitor}', but CV gives no such figure. Use one of: {', '.join(means)}."
            )

    def run(self, interrupted: Callable[[], bool], steers: bool = True) -> dict[str, float] | None:
        """The result, or None if there is no new one. Raises CvInterrupted, and then leaves no trace.

        If it `steers`, ReduceLROnPlateau gets the result.
        """
        progress, reporter = self._progress, self._reporter
        if self.loader is None or progress.scored:
            return None
        reporter.status.write("validating")
        with reporter.off_the_clock():
            results = {"CV": evaluate(self._runner, self.loader, interrupted).means}
            if self._ema is not None:
                with self._ema.swapped_in():
                    results["CV_EMA"] = evaluate(self._runner, self.loader, interrupted).means
            if self.estimate_loader is not None:
                results["TRAIN_EVAL"] = evaluate(self._runner, self.estimate_loader, interrupted).means
        reporter.status.write("training")
        if not results["CV"]:
            if self._runner.strategy.ranks.rank == 0:
                log.warning(
                    "The CV loader gave no batch on any rank, so step %d has no score.", progress.step
                )
            return None
        for tag, losses in results.items():
            reporter.evaluation(tag, losses)
        progress.cv_step, progress.cv_losses = progress.step, results["CV"]
        progress.ema_losses = results.get("CV_EMA", {})
        for scheduler in self.plateaus if steers and self._config.monitor in results["CV"] else ():
            scheduler.step(results["CV"][self._config.monitor])
        return results["CV"]
