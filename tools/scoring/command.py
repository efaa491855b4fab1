"""This module runs `lockstep score`: it scores each checkpoint, and writes the ranking."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lockstep.executor import ExecutorError
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.progress import progress

from ..core.errors import UsageError
from ..core.opening import with_folder_as_pretrained
from ..core.outputs import begins, check_target
from .checkpoints import expand
from .kept_clips import KeptClips
from .options import RequestScoreOptions, ScoreOptions
from .page import write_page
from .ranking import Row, rows_of, write_json
from .request_scorer import RequestScorer
from .scorer import Scorer
from .scores import Score
from .watch import Watcher

log = logging.getLogger("lockstep.tools")


def score_all(paths: Sequence[Path], scorer: Scorer, ranks: Ranks, rank_by: str) -> list[Score]:
    """Score the checkpoints that `paths` stand for, and their baseline. All ranks must call this."""
    scores, files = [], ranks.broadcast_object(expand(paths, scorer.describe) if ranks.rank == 0 else {})
    files |= (baseline := scorer.baseline(files))
    scorer.choose_config(files)
    with progress("Scoring", len(files), "checkpoint") as advance:
        for path in files:
            try:
                checkpoint = scorer.read(path)
            except ExecutorError as error:
                if path in paths or path in baseline:  # Only what was found in a folder may be passed over.
                    raise
                if ranks.rank == 0:
                    log.warning("Leaving out %s. %s", path.name, error)
                continue
            scores.append(scorer.score(checkpoint))
            scores[-1].baseline = path in baseline
            scores[-1].value(rank_by)  # A wrong name should fail now, not after the last checkpoint.
            advance(1)
    if not scores:
        raise UsageError("None of the checkpoints could be read; the causes are above.")
    return scores


def report(scorer: Scorer, ranks: Ranks, scores: list[Score]) -> list[Row]:
    """Write the files that were asked for, and return the rows on rank 0. All ranks must call this."""
    options = scorer.options
    infos = None if options.watch else scorer.infos  # A watcher follows one run.
    rows = rows_of(scores, options.rank_by, infos) if ranks.rank == 0 else []
    if (out := options.out) is not None:
        ranks.on_rank_zero(lambda: write_json(out, rows))
    if (html := options.html) is not None:
        audio = scorer.audio(scores)
        ranks.on_rank_zero(lambda: write_page(html, scores, rows, audio))
    return rows


def _score_requests(options: RequestScoreOptions, ranks: Ranks) -> list[Row]:
    scorer, model, scores = RequestScorer(options, ranks), options.model, []
    if model.checkpoints or model.pretrained is not None:
        scores = score_all(model.checkpoints, scorer, ranks, scorer.options.rank_by)
    return report(scorer, ranks, [*map(scorer.score_folder, options.wavs), *scores])


def score(options: ScoreOptions, show: Callable[[Score, KeptClips], None] | None = None) -> list[Row]:
    """Score the checkpoints on all ranks. Rank 0 gets the rows of the ranking, and the others none.

    All ranks call `show` with each checkpoint's score on the CV data, and the speech kept for the page.
    """
    check_target(options.out, "--out", begins(r'\[\s*\{\s*"format_version": \d+,\s*"checkpoint": '))
    check_target(
        options.html, "--html", begins(r"(?s)<!doctype html>.{,500}<title>Checkpoint scores</title>")
    )
    options = replace(options, model=with_folder_as_pretrained(options.model))
    ranks = Ranks(options.device, "gloo")  # Only results travel, so ranks may also share a GPU.
    if isinstance(options, RequestScoreOptions):
        with ranks.watchdog.watching(None):
            return _score_requests(options, ranks)
    scorer = Scorer(options, ranks)
    with ranks.watchdog.watching(None):
        if (watch := options.watch) is not None:
            watcher = Watcher(
                options.model.checkpoints[0], scorer, ranks, options.rank_by, watch.tensorboard_dir
            )
            scores = watcher.follow(watch.poll_seconds, watch.grace_seconds, partial(report, scorer, ranks))
        else:
            scores = score_all(options.model.checkpoints, scorer, ranks, options.rank_by)
        if show is not None:
            for each in scores:
                show(each, scorer.clips_of(each))
        return report(scorer, ranks, scores)
