"""Turn text into speech with a checkpoint: one text, or a JSONL file of requests."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.conf.loader import parse_overrides
from lockstep.decoding import open_text
from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.flags import add_voice, voice_options
from lockstep.tools.inference.options import SynthesizeOptions


def parse(argv: Sequence[str]) -> SynthesizeOptions:
    parser = Parser("synthesize", __doc__)
    add = parser.add_argument
    add("--text")
    add("--text_file", type=Path, metavar="FILE", help="a file with the text, in place of --text")
    add("--out", type=Path, metavar="WAV")
    add("--requests", type=Path, metavar="FILE", help="JSONL with utt, text and a voice, or a meta.lst")
    add("--out_dir", type=Path, help="takes UTT.wav for each request")
    add_voice(parser)
    args = parser.parse(argv)
    model, request = voice_options(parser, args)
    names = ("text", "text_file", "out", "requests", "out_dir")
    given = {name for name in names if vars(args)[name] is not None}
    if given not in ({"text", "out"}, {"text_file", "out"}, {"requests", "out_dir"}):
        parser.error("give either --text and --out, or --text_file and --out, or --requests and --out_dir")
    return SynthesizeOptions(
        model=model,
        text=args.text if args.text_file is None else _read_text(args.text_file, args.overrides),
        out=args.out,
        requests=args.requests,
        out_dir=args.out_dir,
        prompt=args.prompt,
        request=request,
        device=args.device,
    )


def _read_text(path: Path, overrides: Sequence[str]) -> str:
    """Read a text file. Only this command's own `data.encoding` counts, not that of the model's corpus."""
    section = parse_overrides(overrides).values.get("data")
    encoding = section.get("encoding") if isinstance(section, dict) else None
    try:
        with open_text(path, UsageError, encoding and str(encoding)) as file:
            text = file.read()
    except LookupError:
        raise UsageError(f"data.encoding={encoding} is no text encoding. Examples: gbk, cp1251.") from None
    if not text.strip():
        raise UsageError(f"{path} holds no text. Give another --text_file.")
    return text


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    model = options.model.pretrained or options.model.checkpoints[0]
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", model)
    import_torch()
    from lockstep.tools.inference.requests import synthesize

    synthesize(options)


if __name__ == "__main__":
    run(main)
