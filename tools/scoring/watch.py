"""This module follows a run, and scores each new checkpoint once, also across restarts of the watcher."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from lockstep.executor import ExecutorError
from lockstep.executor.checkpoint.lease import SILENCE_SECONDS
from lockstep.executor.checkpoint.weights_files import write_weights
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.files import writing
from lockstep.frontend.cache import digest

from ..core.addresses import others_scores, refresh, upload_scores
from ..core.errors import UsageError
from ..core.run_state import run_state
from ..core.runs import Info, newest_run, read_any_info, run_of
from .checkpoints import Checkpoint, signature_of
from .evaluation_config import EvaluationConfig
from .ranking import ranked
from .score_cache import FORMAT_VERSION, Entry, ScoreCache
from .scorer import Scorer
from .scores import Score

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

log = logging.getLogger("lockstep.tools")


class Watcher:
    """A Watcher follows the run in a folder. Rank 0 looks, decides and writes, and all ranks score."""

    def __init__(self, run: Path, scorer: Scorer, ranks: Ranks, rank_by: str, events: Path | None) -> None:
        self._run, self._scorer, self._ranks, self._rank_by = run, scorer, ranks, rank_by
        self._events = events or run / "tensorboard" / "score"
        options = scorer.options
        model = replace(options.model, checkpoints=(), stored_embeddings=None)
        sources = sorted(map(os.path.realpath, options.cv_data))
        settings = replace(options, model=model, cv_data=sources, out=None, html=None, watch=None, device="")
        # Earlier releases named the folder without a speaker model.
        described = {key: value for key, value in asdict(settings).items() if value or key != "speaker_model"}
        self._cache = ScoreCache(run / "scores" / digest(described, FORMAT_VERSION)[:8], run)
        self._unreadable: dict[Path, str | None] = {}
        self._infos: dict[Path, tuple[str | None, Info]] = {}
        self._writer: SummaryWriter
        self._uploaded: dict[str, int] = {}
        #: The score of the run's source, if it has one, by the run's id.
        self._baselines: dict[str | None, list[Score]] = {}

    def follow(self, poll: float, grace: float, report: Callable[[list[Score]], object]) -> list[Score]:
        """Return the scores, on rank 0, when the run has ended. All ranks `report` after each new one."""
        ranks = self._ranks
        with ExitStack() as stack:
            if ranks.rank == 0:
                stack.enter_context(self._opened(poll))
            while (path := ranks.on_rank_zero(lambda: self._wait(poll, grace))) is not None:
                if ranks.rank > 0:
                    refresh(self._run)  # Its node may have a disk of its own.
                if self._take(path):
                    ranks.on_rank_zero(lambda: upload_scores(self._run, self._uploaded))
                    report(self._scores())
        if not ranks.broadcast_object(bool(self._cache.entries)):
            raise UsageError(f"The run in {self._run} ended without a checkpoint that could be scored.")
        return self._scores()

    def _scores(self) -> list[Score]:
        """Return on rank 0 the cached scores, and then the baseline's. All ranks must call this."""
        scores = self._cache.scores()
        present = [Path(score.checkpoint) for score in scores if not score.deleted][-1:]
        for path, info in self._ranks.broadcast_object({path: self._info(path) for path in present}).items():
            if "step" in info and run_of(info) not in self._baselines:
                self._keep_config()
                found = map(self._scorer.read, self._scorer.baseline({path: info}))
                self._baselines = {
                    run_of(info): [replace(self._scorer.score(each), baseline=True) for each in found]
                }
        return scores + [score for own in self._baselines.values() for score in own]

    def _keep_config(self) -> None:
        """Keep the synthesis settings that the ranking began with, though a resumed run may bring others."""
        spoken = (entry.score.synthesis for entry in self._cache.entries.values())
        self._scorer.config = EvaluationConfig.of_synthesis(
            self._ranks.broadcast_object(next(filter(None, spoken), {}))
        )

    @contextmanager
    def _opened(self, poll: float) -> Iterator[None]:
        from torch.utils.tensorboard import SummaryWriter  # It is slow to import.

        if run_state(self._run).name == "awaited":
            log.info("Waiting for a run to start in %s.", self._run)
        while not self._run.is_dir():
            time.sleep(poll)
            refresh(self._run)
        folder = self._cache.folder
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held = FileLock(folder / ".lock").acquire(timeout=0)
            except Timeout:
                raise UsageError(f"Another watcher with these settings follows {self._run}.") from None
        with held:
            self._cache.load()
            self._uploaded = others_scores(self._run, folder)
            log.info("Watching %s; %d scores are known from %s.", self._run, len(self._cache.entries), folder)
            with writing(self._events):
                self._writer = SummaryWriter(str(self._events))
            with self._writer:
                self._draw()
                yield

    def _wait(self, poll: float, grace: float) -> Path | None:
        """Return the oldest file that is new, or None once the run is over and none is left."""
        alive = time.monotonic()
        while True:
            # After an outage, the run needs some time to be heard from again.
            alive = time.monotonic() + SILENCE_SECONDS if refresh(self._run) else alive
            state = run_state(self._run).name  # Before the files, or the last one could slip in between.
            if (path := self._oldest_new()) is not None:
                return path
            if state in ("awaited", "running"):
                alive = max(alive, time.monotonic())
            elif state == "finished" or time.monotonic() - alive >= grace:
                log.info("The run is over (%s).", state)
                if (self._cache.folder / "best.pt").exists():
                    log.info("A copy of its best checkpoint is %s.", self._cache.folder / "best.pt")
                return None
            time.sleep(poll)

    def _oldest_new(self) -> Path | None:
        files = newest_run(self._run, self._info)
        if own := [path for path, info in files.items() if "step" in info and "averaged" not in info]:
            if self._cache.data is None:
                with suppress(ExecutorError, UsageError):  # Scoring the file will tell why.
                    self._cache.data = self._scorer.data_identity(own[0], self._scorer.describe(own[0]))
            self._cache.keep_only(run_of(files[own[0]]))
        steps = {}
        for path, info in files.items():
            signature = signature_of(path)
            if signature not in (None, self._unreadable.get(path)) and not self._cache.has_seen(
                path, signature
            ):
                steps[path] = info.get("step") or 0
        return min(steps, key=steps.__getitem__, default=None)

    def _info(self, path: Path) -> Info:
        """Return a file's YAML, which is empty if it is damaged. It is read again only after a change."""
        if (signature := signature_of(path)) is None or self._infos.get(path, (None,))[0] != signature:
            self._infos[path] = signature, {}
            with suppress(ExecutorError):
                self._infos[path] = signature, read_any_info(path)
        return self._infos[path][1]

    def _take(self, path: Path) -> bool:
        """Score a file unless its weights are known. Return whether there is news."""
        ranks, cache, signature = self._ranks, self._cache, signature_of(path)
        try:
            checkpoint = self._scorer.read(path)
        except ExecutorError as error:
            self._unreadable[path] = signature
            if ranks.rank == 0 and path.exists():
                log.warning("Passing over %s until it changes. %s", path.name, error)
            elif ranks.rank == 0:
                log.warning("%s was deleted before its turn. A larger keep_last gives more time.", path.name)
            return False
        fingerprint = ranks.on_rank_zero(checkpoint.fingerprint)
        if ranks.broadcast_object(fingerprint in cache.entries):
            ranks.on_rank_zero(lambda: cache.add_name(fingerprint, checkpoint))
            return False
        self._keep_config()
        score = self._scorer.score(checkpoint)
        ranks.on_rank_zero(lambda: self._keep(fingerprint, checkpoint, score))
        return True

    def _keep(self, fingerprint: str, checkpoint: Checkpoint, score: Score) -> None:
        score.value(self._rank_by)
        before = self._best()
        self._cache.add(fingerprint, checkpoint, score)
        self._draw()
        if (best := self._best()) is before or best is None:
            return
        if best.score is not score:  # A new best metric can move an earlier checkpoint into first place.
            try:
                checkpoint = Checkpoint.read(self._cache.present(best)[0], self._scorer.describe)
            except (IndexError, ExecutorError, UsageError):
                return log.warning(
                    "The best checkpoint is now that of step %s, which is gone.", best.score.step
                )
        metrics = {"tag": "CV", "loss_dict": best.score.loss_dict, "measures": best.score.measures}
        # Retention knows nothing of these scores.
        write_weights(self._cache.folder / "best.pt", checkpoint.weights, checkpoint.info | metrics)

    def _best(self) -> Entry | None:
        entries = self._cache.entries.values()
        first = ranked([entry.score for entry in entries], self._rank_by)[:1]
        return next((entry for entry in entries if entry.score is first[0]), None)

    def _draw(self) -> None:
        """Write to TensorBoard what is not there yet, which after a kill may be an earlier score."""
        for fingerprint, entry in self._cache.entries.items():
            if not entry.drawn:
                score = entry.score
                group = "SCORE" + "_AVERAGE" * entry.averaged + "_EMA" * score.ema
                values = {f"{group}/{k}": v for k, v in {**score.loss_dict, **score.measures}.items()}
                values |= {} if score.ema else {f"CEILING/{k}": v for k, v in score.ceiling.items()}
                with writing(self._events):
                    for tag, value in values.items():
                        self._writer.add_scalar(tag, value, score.step)
                    self._writer.flush()
                entry.drawn = True
                self._cache.store(fingerprint)
