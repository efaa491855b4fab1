"""The Executor: epochs, step boundaries, and how a launch begins and ends."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .checkpoint.manager import Keeper
from .checkpoint.parts import Progress, RunState
from .checkpoint.resume import Origin
from .config import ExecutorConfig
from .distributed.fsdp import replicas_of
from .distributed.ranks import Ranks
from .distributed.signals import PAUSES, Request, Requests
from .errors import CvInterrupted, ExecutorError
from .evaluation import validate, with_derived
from .hooks import EarlyStopping, Hook, Save, Validate, step_name
from .join import Feed, Group, Position
from .loader_workers import shield_workers
from .metrics.accumulator import Tally
from .metrics.profiler import Tracer
from .metrics.progress import Reports
from .optim.state import OptimState
from .optim.update import Updater
from .seeding import seed_all
from .step import Frontend, Runner, probe_memory, train_step

log = logging.getLogger("lockstep.executor")

Loader = Iterable[Any]


class Executor:
    """Trains `model` on this rank. Every rank builds one and calls the same methods.

    `model(batch, device)` returns a dict with a scalar `loss`, other scalars to log and optionally `weight`.
    `frontend(batch)` or `frontend(batch, device)` completes each batch first, without gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: Any = None,
        config: ExecutorConfig | None = None,
        *,
        frontend: Frontend | None = None,
        hooks: Sequence[Hook] = (),
    ) -> None:
        self.config = config = config or ExecutorConfig()
        on_gpu = [str(p.device) for p in model.parameters() if p.is_cuda and config.device == "auto"]
        self._ranks = ranks = Ranks(on_gpu[0] if on_gpu else config.device, config.dist_backend)
        self.rank, self.world_size, self.device = ranks.rank, ranks.world_size, ranks.device
        self._replicas = replicas_of(model, ranks)
        self.model, self.optimizer, self.scheduler = self._replicas.model, optimizer, scheduler
        #: The epoch that is running or comes next, from 0.
        self.epoch = 0
        #: Why the launch ended ahead of `max_epoch` and `max_steps`, if it did.
        self.stop_reason: str | None = None

        self._hooks: list[Hook] = [Validate(config, self._validate), *hooks, Save(self._save_scheduled)]
        if config.early_stop_patience is not None:
            self._hooks.insert(1, EarlyStopping(config.early_stop_patience, config.early_stop_min_delta))
        self._runner = Runner(self._replicas, frontend, config)
        self._updater = Updater(self._replicas, optimizer, scheduler, config)
        self._tally = Tally(ranks, config.max_nonfinite)
        self._requests = Requests(config, ranks.rank)
        self._reports = Reports(config, ranks)
        self._tracer = Tracer(config.profile_steps, config.model_dir or Path(), ranks)
        optim = OptimState(self.model, optimizer, scheduler)
        self._state = RunState(
            config, ranks, self.model, optim, self._updater.scale, self._tally, self._hooks
        )
        self._keeper = Keeper(self._state, self._reports)
        self._progress = Progress()
        self._resumed = self._prepared = self._ended = False
        self._cv_loader: Loader | None = None
        self._estimate_loader: Loader | None = None

    @property
    def step(self) -> int:
        """The number of steps taken, skipped ones included."""
        return self._progress.step

    @step.setter
    def step(self, step: int) -> None:
        self._progress.step = step

    @property
    def finished(self) -> bool:
        """Whether `max_epoch`, `max_steps` or a hook has ended the run."""
        return self._over() and not self._paused

    @property
    def writer(self) -> Any:
        """The TensorBoard SummaryWriter on rank 0. None on other ranks, and without a `model_dir`."""
        return self._reports.curves and self._reports.curves.writer

    def fit(
        self, train_loader: Loader, cv_loader: Loader | None = None, estimate_loader: Loader | None = None
    ) -> None:
        """Train until `max_epoch`, `max_steps` or a request to stop, resuming if there is a state.

        `estimate_loader` holds training data that is scored beside each CV.
        """
        config = self.config
        if config.max_epoch is None and config.max_steps is None:
            raise ExecutorError("The run has no end. Set max_epoch or max_steps.")
        if config.early_stop_patience is not None and cv_loader is None:
            raise ExecutorError("Early stopping needs CV. Give CV data, or leave early_stop_patience unset.")
        with self._launch(train_loader, cv_loader, estimate_loader):
            if self._progress.position.steps and self._over() and self.epoch < (config.max_epoch or math.inf):
                self._run_epoch(train_loader)  # No step is left, but hooks may still be due.
            while not self._over():
                before = self._progress.position.steps, self.step
                self._run_epoch(train_loader)
                if before == (0, self.step) and config.max_epoch is None and not self._over():
                    raise ExecutorError("The training data fills no step, so max_steps can never be reached.")

    def train_one_epoch(self, train_loader: Loader, cv_loader: Loader | None = None) -> None:
        """Train on what is left of epoch `self.epoch`, run its hooks, and move `self.epoch` on.

        A signal, STOP or `max_hours` saves and raises SystemExit(0), to end the caller's loop too.
        """
        if self._ended:
            raise ExecutorError(
                "The run was ended by max_steps or a hook. Loop only `while not executor.finished`."
            )
        with self._launch(train_loader, cv_loader, None):
            self._run_epoch(train_loader)
        self._ended = not self._paused and self._over(by_epoch=False)
        if self._paused:
            raise SystemExit(0)

    def cv(self, cv_loader: Loader) -> dict[str, float]:
        """The weighted mean of each scalar over all ranks' batches. It changes and writes nothing."""
        with self._ranks.watchdog.watching(self.config.timeout):
            self._replicas.align()
            return validate(self._runner, cv_loader, lambda: False)

    def resume(self, *, origin: Origin | None = None) -> None:
        """Load the state in `model_dir`, or else `checkpoint` or `init_from`. Training does this by itself.

        `origin` is for Lockstep's own tools, which have looked for it already.
        """
        if self._resumed:
            return
        with self._ranks.watchdog.watching(None):
            self._keeper.claim()
            self._progress = self._keeper.open(replace(self._progress, position=Position(self.epoch)), origin)
        self.epoch, self._resumed = self._progress.position.epoch, True

    def request_save(self) -> None:
        """From any rank: save weights and state before the next step."""
        self._requests.add(Request.SAVE)

    def request_stop(self) -> None:
        """From any rank: finish the run before the next step, with a last CV and save."""
        self._requests.add(Request.FINISH)

    def patient(self) -> AbstractContextManager[None]:
        """A context for slow work on this rank, during which no rank times out."""
        return self._ranks.watchdog.patient()

    # An epoch

    def _run_epoch(self, loader: Loader) -> None:
        progress = self._progress
        if progress.position.epoch != self.epoch:
            progress.position = Position(self.epoch)
        self.model.train()
        feed = Feed(loader, progress.position, self.config, self._ranks, self._requests)
        progress.position = feed.position
        self._reports.expect(self._last_step(feed), self.epoch)
        try:
            if progress.position.hooks_due:
                self._end_step()
            while True:
                self._tracer.before(self.step + 1)
                group = feed.next_group()
                self._obey(group)
                if group.after is None and not self._paused:
                    return self._end_epoch()
                if group.after is None or self._over(by_epoch=False):
                    return
                record = train_step(
                    self._runner, self._updater, group, self.epoch, self.step + 1, self._end_batch
                )
                progress.step, progress.position = self.step + 1, replace(group.after, hooks_due=True)
                if self._state.ema is not None:
                    self._state.ema.update(self.step)
                self._tally.add(record)
                self._reports.stepped(self.step, self.epoch)
                if self.step % self.config.log_interval == 0:
                    self._log()
                self._end_step()
        except CvInterrupted:
            self.stop_reason = Request.SIGNAL.value

    def _obey(self, group: Group) -> None:
        """Act on what any rank has asked for."""
        if self._keeper.saver is not None:
            self._keeper.saver.check()
        for request in (Request.FINISH, *PAUSES):
            if request in group.requests:
                self.stop_reason = request.value
        if Request.SAVE in group.requests:
            self._save(step_name(self), with_state=True)
        elif Request.STATE_DUE in group.requests:
            self._save(None, with_state=True)

    def _end_batch(self, batch: Any, losses: dict[str, Any]) -> None:
        for hook in self._hooks:
            hook.on_batch_end(self, batch, losses)

    def _end_step(self) -> None:
        self._call_hooks("on_step_end", replace(self._progress.position, hooks_due=False))

    def _end_epoch(self) -> None:
        if self._progress.position.steps == 0 and self.rank == 0:
            log.warning("Epoch %d had no step: the loaders gave too few batches.", self.epoch)
        self._log()
        self._call_hooks("on_epoch_end", Position(self.epoch + 1))
        self.epoch += 1

    def _call_hooks(self, event: str, done: Position) -> None:
        """The CV goes first: if a signal cuts it short, a resumed run does the whole boundary."""
        validate_hook, *others = self._hooks
        getattr(validate_hook, event)(self)
        self._progress.position = done
        seed_all(self.device, self.config.seed, self.epoch, self.step, event)
        for hook in others:
            getattr(hook, event)(self)

    @property
    def _paused(self) -> bool:
        return self.stop_reason not in (None, Request.FINISH.value)

    def _over(self, by_epoch: bool = True) -> bool:
        config = self.config
        if by_epoch and config.max_epoch is not None and self.epoch >= config.max_epoch:
            return True
        return self.stop_reason is not None or self.step >= (config.max_steps or math.inf)

    def _last_step(self, feed: Feed) -> int | None:
        ends = [self.config.max_steps]
        if feed.steps is not None and self.config.max_epoch is not None:
            ends.append(self.step - feed.position.steps + feed.steps * (self.config.max_epoch - self.epoch))
        return min((end for end in ends if end is not None), default=None)

    # Logging, CV and saving

    def _log(self) -> None:
        if (taken := self._tally.take()) is not None:
            self._reports.train(self.step, self.epoch, with_derived(self.model, taken[0]), taken[1])

    def _validate(self) -> None:
        progress, ema = self._progress, self._state.ema
        if self._cv_loader is None or progress.cv_step == self.step:
            return
        self._tally.settle()
        self._reports.status("validating")
        runs = [("CV", self._cv_loader, nullcontext)]
        runs += [("CV_EMA", self._cv_loader, ema.swapped_in)] if ema else []  # type: ignore[list-item]
        runs += [] if self._estimate_loader is None else [("TRAIN_EVAL", self._estimate_loader, nullcontext)]
        results = {}
        with self._reports.off_the_clock():
            for tag, loader, weights in runs:
                with weights():
                    results[tag] = validate(self._runner, loader, lambda: self._requests.signalled)
        self._reports.status("training")
        if not results["CV"]:
            if self.rank == 0:
                log.warning("The CV loader gave no batch on any rank, so step %d has no score.", self.step)
            return
        for tag, losses in results.items():
            self._reports.evaluation(tag, self.step, self.epoch, losses)
        progress.cv_step, progress.cv_losses = self.step, results["CV"]
        progress.ema_losses = results.get("CV_EMA", {})
        seed_all(self.device, self.config.seed, self.epoch, self.step, "on_cv_end")
        for hook in self._hooks:
            hook.on_cv_end(self, dict(results["CV"]))

    def _save_scheduled(self, name: str | None) -> None:
        self._save(name, with_state=name is not None)

    def _save(self, name: str | None, with_state: bool) -> None:
        progress = self._progress
        if name is not None:
            progress.saved_step, progress.saved_scored = self.step, progress.cv_step == self.step
        self._keeper.save(progress, self.epoch, name, with_state)
        if with_state:
            self._requests.note_state_saved()

    # A launch

    @contextmanager
    def _launch(
        self, train_loader: Loader, cv_loader: Loader | None, estimate: Loader | None
    ) -> Iterator[None]:
        self._cv_loader, self._estimate_loader, self.stop_reason = cv_loader, estimate, None
        watchdog = self._ranks.watchdog
        for loader in (train_loader, cv_loader, estimate):
            shield_workers(loader, self.rank)
        with self._requests.catching_signals(), watchdog.watching(None):
            self._keeper.claim()
            try:
                self.resume()
                watchdog.last_words = self._fail
                self._prepare(train_loader)
                with watchdog.watching(self.config.timeout), self._runner.tf32(True):
                    with self._reports.showing_progress():
                        yield
                    self._conclude()
            except BaseException as error:
                if self._resumed:
                    self._fail(watchdog.blame(error))
                raise
            finally:
                self._tracer.close()
                self._keeper.release()

    def _prepare(self, train_loader: Loader) -> None:
        self._reports.begin(self.step, self.epoch)
        self._reports.status("starting")
        if not self._prepared:
            probe = (
                self.device.type == "cuda" if self.config.probe_memory is None else self.config.probe_memory
            )
            if probe and hasattr(train_loader, "largest_batch"):
                probe_memory(
                    self._runner, self.optimizer, self._ranks.on_rank_zero(train_loader.largest_batch)
                )
            self._replicas.prepare()
            self._state.start_average()
            self._prepared = True
            for hook in self._hooks:
                hook.on_fit_start(self)
        self._ranks.barrier()
        self._reports.begin(self.step, self.epoch)
        self._reports.status("training")

    def _conclude(self) -> None:
        progress = self._progress
        if self._over():
            try:
                if not self._paused:
                    self._log()
                    self._validate()
            except CvInterrupted:
                self.stop_reason = Request.SIGNAL.value
            saved = (progress.saved_step, progress.saved_scored) == (self.step, progress.cv_step == self.step)
            self._save(None if saved else step_name(self), with_state=True)
        self._keeper.finish()
        if not self._over():
            return self._reports.status("training")
        for hook in self._hooks:
            hook.on_fit_end(self)
        self._keeper.finish()
        state = "stopped" if self._paused else "finished"
        self._reports.status(state, self.stop_reason)
        if self.rank == 0 and state == "stopped":
            log.warning(
                "Stopped by %s at step %d. Run the same command to go on.", self.stop_reason, self.step
            )
        elif self.rank == 0:
            log.info("Finished at step %d.", self.step)

    def _fail(self, cause: str) -> None:
        self._reports.failed(cause)
        if self._keeper.saver is not None:
            self._keeper.saver.drain(20)
