"""Turn text into speech with a checkpoint: one text, or a JSONL file of requests."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.flags import LABELS, WORDS, add_pretrained, add_settings, model_options
from lockstep.tools.inference.options import SynthesizeOptions


def parse(argv: Sequence[str]) -> SynthesizeOptions:
    parser = Parser("synthesize", __doc__)
    add = parser.add_argument
    purpose = (
        "a weights file, a run's folder or an exported one; with --pretrained, one for each trained part"
    )
    add("--checkpoint", action="extend", nargs="+", default=[], type=Path, metavar="FILE|DIR", help=purpose)
    add_pretrained(parser)
    add("--text")
    add("--prompt", type=Path, metavar="WAV", help="a recording of the voice to speak in")
    add("--prompt_text", metavar="TEXT", help="what is said in the prompt, for a model that continues it")
    add("--instruct", metavar="TEXT", help="how to say the text, for a model that takes instructions")
    add("--out", type=Path, metavar="WAV")
    add("--requests", type=Path, metavar="JSONL", help="rows with utt, text, and prompt or speaker")
    add("--out_dir", type=Path, help="takes UTT.wav for each request")
    add("--speaker", metavar="NAME", help="a speaker of the training data, in place of a prompt")
    add("--language", metavar="NAME", help="of the text; by default the speaker's")
    add("--emotion", metavar="NAME", help="for a model that was trained on labels")
    add_settings(parser)
    add("--config", help="a recipe to lay over the stored one; a model of your own needs it")
    parser.add_device()
    args = parser.parse(argv)
    if not args.checkpoint and args.pretrained is None:
        parser.error("the following arguments are required: --checkpoint or --pretrained")
    given = {name for name in ("text", "out", "requests", "out_dir") if getattr(args, name) is not None}
    if given not in ({"text", "out"}, {"requests", "out_dir"}):
        parser.error("give either --text and --out, or --requests and --out_dir")
    return SynthesizeOptions(
        model=model_options(args, args.checkpoint),
        text=args.text,
        out=args.out,
        requests=args.requests,
        out_dir=args.out_dir,
        prompt=args.prompt,
        request={name: vars(args)[name] for name in (*WORDS, *LABELS)},
        device=args.device,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    model = options.model.pretrained or options.model.checkpoints[0]
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", model)
    import_torch()
    from lockstep.tools.inference.requests import synthesize

    synthesize(options)


if __name__ == "__main__":
    run(main)
