"""Write a checkpoint as one self-contained folder: weights, settings, voices and vocoder."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.flags import add_pretrained, add_settings, model_options
from lockstep.tools.inference.options import ExportOptions


def parse(argv: Sequence[str]) -> ExportOptions:
    parser = Parser("export", __doc__)
    add = parser.add_argument
    add("--checkpoint", required=True, action="extend", nargs="+", type=Path, metavar="FILE|DIR")
    add("--out", required=True, metavar="DIR", help="a new folder, or an export to replace")
    add("--onnx", action="store_true", help="add graphs that ONNX Runtime runs without torch")
    add("--no_speaker_encoder", action="store_true", help="leave out CAM++, which only prompts need")
    purpose = "leave out these named voices"
    add("--drop_speakers", action="extend", nargs="+", default=[], metavar="NAME", help=purpose)
    add_pretrained(parser)
    parser.add_data("--train_data", "add this corpus's speakers, for checkpoints that store none")
    add_settings(parser)
    add("--config", help="the recipe, for a model of your own")
    add("--device", default="cpu", help="where the export is tried out: cpu (the default), cuda or cuda:N")
    args = parser.parse(argv)
    return ExportOptions(
        model=model_options(args, args.checkpoint),
        out=args.out,
        onnx=args.onnx,
        speaker_encoder=not args.no_speaker_encoder,
        drop_speakers=args.drop_speakers,
        train_data=args.train_data or (),
        device=args.device,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", options.model.checkpoints[0])
    import_torch()
    from lockstep.tools.inference.exporting import export

    export(options)


if __name__ == "__main__":
    run(main)
