"""Train a tiny model on the bundled corpus, score it, and make it speak. It needs no network."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("demo", __doc__)
    parser.add_argument("--model_dir", type=Path, default=Path("exp/demo"), help="by default exp/demo")
    parser.add_device()
    return parser.parse(argv)


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    from lockstep.tools.demo_run import demo

    demo(args)


if __name__ == "__main__":
    run(main)
