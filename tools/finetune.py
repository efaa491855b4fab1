"""From recordings to a folder that speaks in their voice, alone or under torchrun. Run it again to go on."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.measures import ASR_MODEL, MEASURES

DEFAULT_MEASURES = ["wer", "similarity", "runaway"]


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("finetune", __doc__)
    add = parser.add_argument
    purpose = "a CosyVoice folder or its ModelScope id, or a run, a weights file or an export of Lockstep's"
    add("--pretrained", required=True, type=os.path.expanduser, metavar="DIR|RUN", help=purpose)
    parser.add_data("--data", "recordings of any length, or a corpus", required=True)
    add("--out", required=True, type=Path, metavar="DIR", help="the folder that will speak")
    add("--speaker", metavar="NAME", help="the voice's name; by default the corpus's, or that of --data")
    add("--language", metavar="CODE", help="of the recordings, such as de")
    parser.add_data("--cv_data", "clips to choose and measure by, in place of a tenth of --data")
    parser.add_data("--mix_data", "a corpus to train on as well, such as the source's own")
    purpose = "whether `lockstep prepare` runs; by default if some recordings are long or have no text"
    add("--prepare", choices=["auto", "always", "never"], default="auto", help=purpose)
    purpose = f"the first chooses the weights; by default {' '.join(DEFAULT_MEASURES)}"
    add("--measures", action="extend", nargs="+", default=[], metavar="NAME", help=purpose)
    add("--asr_model", help=f"a Whisper model: a Hugging Face id or a folder (default {ASR_MODEL})")
    add("--keep_speakers", action="store_true", help="keep the source's named voices without measuring them")
    add("--text", help="what the sample says; by default a sentence that was not trained on")
    add("--config", metavar="FILE|NAME", help="the recipe to train by; a model of your own needs it")
    add("--use_amp", action="store_true", help="train in mixed precision")
    parser.add_device()
    args = parser.parse(argv)

    asked = [name for word in args.measures for name in word.split(",") if name]
    if unknown := [name for name in asked if name not in MEASURES]:
        parser.error(f"there is no measure '{unknown[0]}'; choose from {', '.join(MEASURES)}")
    args.measures, args.out = list(dict.fromkeys(asked)) or DEFAULT_MEASURES, args.out.expanduser()
    for name in ("pretrained", "speaker", "language", "text"):
        if getattr(args, name) is not None and not getattr(args, name).strip():
            parser.error(f"--{name} is empty")
    for name in ("data", "cv_data", "mix_data"):
        setattr(args, name, [os.path.expanduser(each) for each in getattr(args, name) or ()])
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    for path in (*args.data, *args.cv_data, *args.mix_data):
        if not (os.path.exists(path) or os.path.exists(path.rpartition(":")[0])):  # As in DATA:SPLIT.
            raise UsageError(f"The data {path} does not exist. Check the path.")
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", args.pretrained)
    from lockstep.tools.core.addresses import publishing
    from lockstep.tools.tuning.command import finetune

    with publishing(args.out):
        finetune(args)


if __name__ == "__main__":
    run(main)
