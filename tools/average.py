"""Average the last or the best checkpoints of a run into one that the other tools accept."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.scoring.options import AverageOptions


def parse(argv: Sequence[str]) -> AverageOptions:
    parser = Parser("average", __doc__, overrides=False)
    add = parser.add_argument
    add("--src_path", required=True, type=Path, metavar="DIR", help="the run's folder")
    add("--dst_model", required=True, type=Path, metavar="FILE.pt", help="a YAML is written beside it")
    add("--num", required=True, type=positive, metavar="N", help="how many checkpoints")
    add("--val_best", action="store_true", help="the best in CV by the run's monitor, instead of the last")
    add("--scores", type=Path, metavar="FILE.json", help="the best by a ranking from `lockstep score --out`")
    add("--ema", action="store_true", help="average the EMA weights instead of the raw ones")
    args = parser.parse(argv)
    return AverageOptions(args.src_path, args.dst_model, args.num, args.val_best, args.scores, args.ema)


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    import_torch()
    from lockstep.tools.scoring.averaging import write_average

    write_average(options)


if __name__ == "__main__":
    run(main)
