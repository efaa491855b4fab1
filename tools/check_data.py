"""Report what a corpus holds, and which rows a recipe would skip. It fails if training would."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.flags import add_model_flags, check_recipe_flags


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("check_data", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora, taken together")
    add("--config", metavar="FILE|NAME", help="a YAML recipe, or the name of a bundled one")
    parser.add_data("--cv_data", "a CV corpus to check, and to compare with DATA")
    add("--checkpoint", type=Path, help="take the vocabulary from this checkpoint instead of from DATA")
    add("--rows", type=Path, metavar="FILE", help="write the kept rows of DATA here, as JSON Lines")
    add("--report", type=Path, metavar="FILE", help="write the skipped rows of DATA here")
    add("--quick", action="store_true", help="trust the stated durations of a large list, as training does")
    add("--json", action="store_true", help="print one JSON object")
    add_model_flags(parser)
    args = parser.parse(argv)
    check_recipe_flags(parser, args)
    if args.model and args.checkpoint:
        parser.error("CosyVoice's tokenizer is that of --pretrained or --config; leave --checkpoint out")
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    from lockstep.tools.preparation.report import check_data

    check_data(args)


if __name__ == "__main__":
    run(main)
