"""Score and rank checkpoints, or folders of speech, in one process or under torchrun."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.flags import add_pretrained, add_settings, model_options
from lockstep.tools.core.metrics import ASR_MODEL, SPEECH_METRICS, base_metric
from lockstep.tools.scoring.options import RequestScoreOptions, ScoreOptions, WatchOptions


def parse(argv: Sequence[str]) -> ScoreOptions:
    parser = Parser("score", __doc__)
    add = parser.add_argument
    add("--checkpoint", action="extend", nargs="+", default=[], type=Path, metavar="FILE|DIR")
    parser.add_data("--cv_data", "the data to score on")
    add("--requests", type=Path, metavar="FILE", help="in place of --cv_data: JSONL, or a meta.lst")
    purpose = "folders with UTT.wav for each request, which any system may have made"
    add("--wavs", action="extend", nargs="+", default=[], type=Path, metavar="DIR", help=purpose)
    add(
        "--held_out", action="store_true", help="score only the tail that dataset.holdout keeps from training"
    )
    add("--out", type=Path, metavar="FILE.json", help="write all results, per utterance and speaker too")
    add("--html", type=Path, metavar="FILE.html", help="write one page with curves, the table and audio")
    add("--samples", type=positive, default=10, metavar="N", help="the worst utterances to play (default 10)")
    add("--measures", action="extend", nargs="+", default=[], metavar="NAME", help=", ".join(SPEECH_METRICS))
    add(
        "--rank_by",
        metavar="NAME",
        help="a metric on speech or a key of loss_dict; the former with --pretrained or --requests",
    )
    add("--max_utts", type=positive, metavar="N", help="utterances to speak (default 100, or all requests)")
    add("--by_name", action="store_true", help="speak by the speaker's name, where a checkpoint knows it")
    add("--asr_model", default=ASR_MODEL, help="a speech recogniser: a Hugging Face id or a folder")
    add("--asr_language", metavar="CODE", help="such as en; by default each row's label, or Whisper's guess")
    add("--speaker_model", metavar="M", help="measure similarity with this model of transformers, not CAM++")
    add_settings(parser)
    add("--watch", action="store_true", help="score each new checkpoint of a run, until the run ends")
    add("--poll_seconds", type=float, default=2.0, metavar="S", help="how often --watch looks (default 2)")
    add("--grace_seconds", type=float, default=20.0, metavar="S", help="how long it waits for a restart")
    add("--tensorboard_dir", type=Path, help="for --watch; by default tensorboard/score in the run's folder")
    add("--config", help="a recipe to lay over the stored one; a model of your own needs it")
    parser.add_device()
    add_pretrained(parser)
    parser.add_family_flags()
    args = parser.parse(argv)
    _check_sources(parser, args)

    wanted = {name for given in args.measures for name in given.split(",") if name}
    if unknown := sorted(wanted - set(SPEECH_METRICS)):
        parser.error(f"there is no metric '{unknown[0]}'; choose from {', '.join(SPEECH_METRICS)}")
    args.measures = [
        name for name in SPEECH_METRICS if name in wanted or name == base_metric(args.rank_by or "")
    ]
    if args.requests is None:
        args.rank_by = args.rank_by or (args.measures[0] if args.pretrained and args.measures else "loss")
    if args.watch and (len(args.checkpoint) > 1 or args.checkpoint[0].is_file()):
        parser.error("--watch follows one run; give its folder as --checkpoint")
    if not (0 < args.poll_seconds < 1e6 and args.grace_seconds >= 0):
        parser.error("--poll_seconds must be above 0, and --grace_seconds 0 or more")
    for flag, path in (("--out", args.out), ("--html", args.html)):
        if path is not None and (path.is_dir() or path.suffix in (".pt", ".yaml", ".yml")):
            parser.error(f"{flag} {path} is a folder or a checkpoint's name; give a file of its own")
    if args.out is not None and args.out == args.html:
        parser.error("--out and --html need a file each")
    options = ScoreOptions(
        model=model_options(args, args.checkpoint),
        cv_data=args.cv_data or (),
        held_out=args.held_out,
        measures=args.measures,
        rank_by=args.rank_by or "",
        max_utts=args.max_utts or (100 if args.requests is None else sys.maxsize),
        by_name=args.by_name,
        asr_model=args.asr_model,
        asr_language=args.asr_language,
        speaker_model=args.speaker_model,
        out=args.out,
        html=args.html,
        samples=args.samples if args.html else 0,
        watch=WatchOptions(args.poll_seconds, args.grace_seconds, args.tensorboard_dir)
        if args.watch
        else None,
        device=args.device,
    )
    if args.requests is None:
        return options
    # A name such as `.` would tell nothing in the table.
    folders = [each if each.name not in ("", "..") else Path(os.path.abspath(each)) for each in args.wavs]
    return RequestScoreOptions(**vars(options), requests=args.requests, wavs=[*dict.fromkeys(folders)])


def _check_sources(parser: Parser, args: argparse.Namespace) -> None:
    """Refuse flags that do not go with what is scored."""
    if args.wavs and args.requests is None:
        parser.error("--wavs needs the --requests that its files say")
    if (args.cv_data is None) == (args.requests is None):
        parser.error("give either --cv_data or --requests")
    if not (args.checkpoint or args.pretrained or args.wavs):
        parser.error("give --checkpoint or --pretrained, or --wavs with --requests")
    if args.requests is not None:
        for flag in ("watch", "held_out", "by_name"):
            if vars(args)[flag]:
                parser.error(f"--{flag} is for --cv_data; leave it out with --requests")
        if args.rank_by and args.rank_by not in SPEECH_METRICS:
            parser.error(f"--requests gives no {args.rank_by}; rank by one of {', '.join(SPEECH_METRICS)}")
    if args.watch and not args.checkpoint:
        parser.error("--watch follows one run; give its folder as --checkpoint")


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    logging.getLogger("lockstep.tools").info("Loading PyTorch and the models.")
    import_torch()
    from lockstep.tools.scoring.command import score
    from lockstep.tools.scoring.table import summary_of

    if rows := score(options):
        print(summary_of(rows), flush=True)


if __name__ == "__main__":
    run(main)
