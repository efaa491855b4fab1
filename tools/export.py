"""Write a checkpoint as one self-contained folder: weights, settings, voices and vocoder."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.flags import add_pretrained, add_settings, overrides_of


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, action="extend", nargs="+", type=Path, metavar="FILE|DIR")
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an export to replace")
    add("--onnx", action="store_true", help="add graphs that ONNX Runtime runs without torch")
    add("--no_speaker_encoder", action="store_true", help="leave out CAM++, which only prompts need")
    purpose = "leave out these named voices"
    add("--drop_speakers", action="extend", nargs="+", default=[], metavar="NAME", help=purpose)
    add_pretrained(parser)
    parser.add_data(
        "--train_data", "with --pretrained: add this corpus's speakers, if no checkpoint has them"
    )
    add_settings(parser)
    args = parser.parse(argv)
    if args.pretrained and (args.onnx or args.no_speaker_encoder or overrides_of(args)):
        parser.error("--pretrained takes no settings; CosyVoice's own export_onnx.py makes graphs")
    if args.train_data and not args.pretrained:
        parser.error("--train_data is for CosyVoice's speakers; add --pretrained, or leave it out")
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", args.checkpoint[0])
    from lockstep.tools.core.addresses import publishing
    from lockstep.tools.core.source import source_of

    with publishing(args.out):
        source_of(args).export()


if __name__ == "__main__":
    run(main)
