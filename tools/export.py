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
from lockstep.tools.core.flags import add_settings, overrides_of


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, action="extend", nargs="+", type=Path, metavar="FILE|DIR")
    add("--out", required=True, type=Path, metavar="DIR", help="a new folder, or an export to replace")
    add("--onnx", action="store_true", help="add graphs that ONNX Runtime runs without torch")
    add("--no_speaker_encoder", action="store_true", help="leave out CAM++, which only prompts need")
    add(
        "--pretrained",
        type=Path,
        metavar="DIR",
        help="copy this CosyVoice model's folder, with the checkpoints as its llm, flow or vocoder",
    )
    add_settings(parser)
    args = parser.parse(argv)
    if args.pretrained and (args.onnx or args.no_speaker_encoder or overrides_of(args)):
        parser.error(
            "--pretrained takes only --checkpoint and --out; CosyVoice's own export_onnx.py makes graphs"
        )
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", args.checkpoint[0])
    from lockstep.tools.core.source import source_of

    source_of(args).export()


if __name__ == "__main__":
    run(main)
