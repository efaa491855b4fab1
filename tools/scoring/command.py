"""What `lockstep score` does with its flags."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from lockstep.executor import ExecutorError
from lockstep.executor.distributed.ranks import Ranks
from lockstep.frontend.progress import progress

from ..core.errors import UsageError
from ..core.flags import overrides_of
from ..core.outputs import begins, check_target
from ..core.source import source_of
from .checkpoints import expand
from .comparison import conclusions
from .options import Options
from .page import write_page
from .ranking import Score, format_table, names_of, rows_of, table_of, write_json
from .scorer import Scorer
from .watch import Watcher

log = logging.getLogger("lockstep.tools")


def score_all(paths: Sequence[Path], scorer: Scorer, ranks: Ranks, rank_by: str) -> list[Score]:
    scores, files = [], ranks.broadcast_object(expand(paths, scorer.describe) if ranks.rank == 0 else {})
    files |= (baseline := scorer.baseline(files))
    scorer.agree_on_terms(files)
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


def report(args: Any, scorer: Scorer, ranks: Ranks, scores: list[Score], last: bool = True) -> None:
    """All ranks take part, and rank 0's `scores` count."""

    def write() -> None:
        rows = rows_of(scores, args.rank_by)
        if last:
            print(format_table(table_of(rows)), *conclusions(rows, names_of(rows)), sep="\n", flush=True)
        if args.out is not None:
            write_json(args.out, rows)

    if last or args.out:
        ranks.on_rank_zero(write)
    if args.html is not None:
        audio = scorer.audio(scores)
        ranks.on_rank_zero(lambda: write_page(args.html, scores, rows_of(scores, args.rank_by), audio))


def score(args: Any) -> None:
    check_target(args.out, "--out", begins(r'\[\s*\{\s*"format_version": \d+,\s*"checkpoint": '))
    check_target(args.html, "--html", begins(r"(?s)<!doctype html>.{,500}<title>Checkpoint scores</title>"))
    options = Options(
        *(args.cv_data, args.held_out, args.config, overrides_of(args)),
        *(args.measures, args.max_utts, args.asr_model, args.asr_language),
        samples=args.samples if args.html else 0,
        by_name=args.by_name,
    )
    ranks = Ranks(args.device, "gloo")  # Only results travel, so ranks may also share a GPU.
    scorer = Scorer(source_of(args), options, ranks, args.rank_by)
    tell = partial(report, args, scorer, ranks)
    with ranks.watchdog.watching(None):
        if args.watch:
            watcher = Watcher(args.checkpoint[0], scorer, ranks, args.rank_by, args.tensorboard_dir)
            scores = watcher.follow(args.poll_seconds, args.grace_seconds, partial(tell, last=False))
        else:
            scores = score_all(args.checkpoint, scorer, ranks, args.rank_by)
        tell(scores)
