"""Report what a corpus holds, and which rows a recipe would skip. It fails if training would."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.flags import add_pretrained, language, model_options
from lockstep.tools.core.metrics import ASR_MODEL
from lockstep.tools.preparation.options import CheckOptions


def parse(argv: Sequence[str]) -> CheckOptions:
    parser = Parser("check_data", __doc__)
    add = parser.add_argument
    add("data", nargs="+", metavar="DATA", help="one or more corpora, taken together")
    add("--config", metavar="FILE|NAME", help="a YAML recipe, or the name of a bundled one")
    parser.add_data("--cv_data", "a CV corpus to check, and to compare with DATA")
    add("--checkpoint", type=Path, help="take the vocabulary from this checkpoint instead of from DATA")
    add("--rows", type=Path, metavar="FILE", help="write the kept rows of DATA here, as JSON Lines")
    add("--report", type=Path, metavar="FILE", help="write the skipped rows of DATA here")
    add("--language", type=language, metavar="CODE", help="of the rows that name none, such as es")
    add("--asr_model", metavar="M", help=f"the recogniser to try on the recordings (default {ASR_MODEL})")
    add("--quick", action="store_true", help="trust a large list's stated durations, and try no recogniser")
    add("--json", action="store_true", help="print one JSON object")
    add_pretrained(parser)
    parser.add_family_flags()
    args = parser.parse(argv)
    if args.pretrained is None and args.config is None:
        parser.error("the following arguments are required: --config or --pretrained")
    if args.checkpoint and (args.pretrained or args.family_flags):
        parser.error("the tokenizer is that of --pretrained or --config; leave --checkpoint out")
    return CheckOptions(
        model=model_options(args),
        data=args.data,
        cv_data=args.cv_data or (),
        checkpoint=args.checkpoint,
        rows=args.rows,
        report=args.report,
        language=args.language,
        asr_model=args.asr_model,
        quick=args.quick,
        json=args.json,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    import_torch()
    from lockstep.tools.preparation.report import check_data

    check_data(options)


if __name__ == "__main__":
    run(main)
