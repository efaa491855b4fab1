"""Measure Lockstep against its peers. Each ratio is taken within this run; above 1, Lockstep is faster."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser, positive

from . import NAMES


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("benchmark", __doc__, overrides=False)
    parser.prog = "python -m benchmarks"
    parser.epilog = "Example: python -m benchmarks --only loop save --out speed.json"
    parser.add_argument("--data", type=Path, help="a folder with the corpora train/ and cv/")
    parser.add_argument("--campplus", type=Path, help="a file of CAM++ weights")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=NAMES,
        metavar="NAME",
        help=f"parts or single ratios, by default all that this machine can run: {', '.join(NAMES)}",
    )
    parser.add_argument(
        "--minutes", type=positive, default=8, help="of audio in the timed epochs (default 8)"
    )
    parser.add_argument("--rounds", type=positive, help="by default 3 to 20, by part")
    parser.add_argument(
        "--flow_version",
        type=int,
        choices=(2, 3),
        default=2,
        help="of CosyVoice, for the parts flow_job and llm_job (default 2)",
    )
    return parser.parse(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    from .suite import run_benchmarks

    run_benchmarks(args)


if __name__ == "__main__":
    run(main)
