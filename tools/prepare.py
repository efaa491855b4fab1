"""Turn recordings into a corpus: cut them into clips, pair those with text, and leave out the bad ones.

A recording's script or subtitles lie beside it, under the same name. Without either, it is transcribed.
Run again, it goes on where it was. Under torchrun, the ranks share the files.
"""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import run
from lockstep.tools.core.arguments import Parser
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.measures import ASR_MODEL

ALIGNER = "facebook/wav2vec2-base-960h"
_PACKAGES = ("anyascii", "distillmos", "praatio", "pysubs2", "rapidfuzz", "silero_vad", "transformers")
#: What `prepare` takes from a recipe.
KEYS = ("speaker_encoder.weights", "data.encoding", "data.format", "data.columns", "data.cache_dir")


def parse(argv: Sequence[str]) -> Any:
    parser = Parser("prepare", __doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an audio or video file, a folder of them, or a corpus")
    add("--out", required=True, type=Path, metavar="DIR", help="serves as --train_data and as --cv_data")
    add("--language", metavar="L", help="a code such as en, de or zh; by default it is heard")
    add("--speaker", metavar="NAME", help="the name of the main voice; by default that of its file or folder")
    add("--asr_model", default=ASR_MODEL, metavar="M", help=f"a Whisper model's id or folder ({ASR_MODEL})")
    add("--aligner", default=ALIGNER, metavar="M", help=f"the wav2vec2 model that aligns English ({ALIGNER})")
    add("--max_seconds", type=float, default=20.0, metavar="S", help="the longest clip, from 2 to 28 (20)")
    add("--trust_text", action="store_true", help="take subtitles and short clips' texts without listening")
    parser.add_device()
    parser.epilog = (
        f"It also takes {', '.join(KEYS)}, as key=value.\n\n" + str(parser.epilog).partition("\n\n")[2]
    )
    args = parser.parse(argv)
    if not 2 <= args.max_seconds <= 28:
        parser.error("--max_seconds must be from 2 to 28, since the recogniser hears 30 s at a time")
    for key in (override.partition("=")[0] for override in args.overrides):
        if key not in KEYS:
            parser.error(f"{key} means nothing to prepare, which takes {', '.join(KEYS)}")
    if missing := [name.replace("_", "-") for name in _PACKAGES if find_spec(name) is None]:
        raise UsageError(f"prepare needs the extra `prepare`: pip install {' '.join(missing)}")
    return args


def main(argv: Sequence[str]) -> None:
    args = parse(argv)
    from lockstep.tools.preparation.recordings.command import prepare

    prepare(args)


if __name__ == "__main__":
    run(main)
