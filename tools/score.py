"""Score checkpoints on CV data and rank them, in one process or under torchrun."""

import logging
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from executor import ExecutorError
from executor.ranks import Ranks
from tools.arguments import Parser, positive
from tools.cli import UsageError, run
from tools.scoring.checkpoints import expand
from tools.scoring.page import write_page
from tools.scoring.ranking import MEASURES, Score, format_table, rows_of, table_of, write_json
from tools.scoring.scorer import Options, Scorer
from tools.scoring.watch import Watcher
from tools.synthesize import add_settings, overrides_of

log = logging.getLogger("lockstep.tools")


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("score", __doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, action="extend", nargs="+", type=Path, metavar="FILE|DIR")
    parser.add_data("--cv_data", "the data to score on", required=True)
    add(
        "--held_out", action="store_true", help="score only the tail that dataset.holdout keeps from training"
    )
    add("--out", type=Path, metavar="FILE.json", help="write all results, per utterance and speaker too")
    add("--html", type=Path, metavar="FILE.html", help="write one page with curves, the table and audio")
    add("--samples", type=positive, default=6, metavar="N", help="utterances to hear on the page (default 6)")
    add("--measures", action="extend", nargs="+", default=[], metavar="NAME", help=", ".join(MEASURES))
    add("--rank_by", default="loss", metavar="NAME", help="a measure, or a key of loss_dict (default loss)")
    add("--max_utts", type=positive, default=100, metavar="N", help="utterances to synthesise (default 100)")
    add("--asr_model", default="openai/whisper-small", help="a Whisper model: a Hugging Face id or a folder")
    add("--asr_language", metavar="CODE", help="such as en; by default Whisper detects it for each clip")
    add_settings(parser)
    add("--watch", action="store_true", help="score each new checkpoint of a run, until the run ends")
    add("--poll_seconds", type=float, default=2.0, metavar="S", help="how often --watch looks (default 2)")
    add("--grace_seconds", type=float, default=20.0, metavar="S", help="how long it waits for a restart")
    add("--tensorboard_dir", type=Path, help="for --watch; by default tensorboard/score in the run's folder")
    add("--config", help="a recipe to lay over the stored one; a model of your own needs it")
    parser.add_device()
    args = parser.parse(argv)

    asked = {name for word in args.measures for name in word.split(",") if name}
    if unknown := sorted(asked - set(MEASURES)):
        parser.error(f"there is no measure '{unknown[0]}'; choose from {', '.join(MEASURES)}")
    args.measures = [name for name in MEASURES if name in asked or name == args.rank_by]
    if args.watch and (len(args.checkpoint) > 1 or args.checkpoint[0].is_file()):
        parser.error("--watch follows one run; give its folder as --checkpoint")
    if not (0 < args.poll_seconds < 1e6 and args.grace_seconds >= 0):
        parser.error("--poll_seconds must be above 0, and --grace_seconds 0 or more")
    for flag, path in (("--out", args.out), ("--html", args.html)):
        if path is not None and (path.is_dir() or path.suffix in (".pt", ".yaml")):
            parser.error(f"{flag} {path} is a folder or a checkpoint's name; give a file of its own")
    return args


def score_all(paths: Sequence[Path], scorer: Scorer, ranks: Ranks, rank_by: str) -> list[Score]:
    scores = []
    for path, named in ranks.share(expand(paths) if ranks.rank == 0 else {}).items():
        try:
            checkpoint = scorer.read(path)
        except ExecutorError as error:
            if named:
                raise
            if ranks.rank == 0:
                log.warning("Leaving out %s. %s", path.name, error)
            continue
        scores.append(scorer.score(checkpoint))
        scores[-1].value(rank_by)  # A wrong name should fail now, not after the last checkpoint.
    if not scores:
        raise UsageError("None of the checkpoints could be read; the causes are above.")
    return scores


def report(args: Any, scores: list[Score], last: bool = True) -> None:
    """On rank 0."""
    if not (last or args.out or args.html):
        return
    rows = rows_of(scores, args.rank_by)
    if last:
        print(format_table(table_of(rows)), flush=True)
    if args.out is not None:
        write_json(args.out, rows)
    if args.html is not None:
        write_page(args.html, scores, rows)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    options = Options(
        *(args.cv_data, args.held_out, args.config, overrides_of(args)),
        *(args.measures, args.max_utts, args.asr_model, args.asr_language),
        samples=args.samples if args.html else 0,
    )
    ranks = Ranks(args.device, "gloo")  # Only results travel, so ranks may also share a GPU.
    scorer = Scorer(options, ranks)
    with ranks.watchdog.watching(None):
        if args.watch:
            watcher = Watcher(args.checkpoint[0], scorer, ranks, args.rank_by, args.tensorboard_dir)
            scores = watcher.follow(args.poll_seconds, args.grace_seconds, partial(report, args, last=False))
        else:
            scores = score_all(args.checkpoint, scorer, ranks, args.rank_by)
        ranks.on_first(lambda: report(args, scores))


if __name__ == "__main__":
    run(main)
