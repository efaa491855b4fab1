"""Turn recordings into a corpus: cut them into clips, pair those with text, and leave out the bad ones.

A recording's script or subtitles lie beside it, under the same name. Without either, it is transcribed.
Run again, it does only what is new, and keeps your edits. Under torchrun, the ranks share the files.
"""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.flags import add_corrections
from lockstep.tools.core.metrics import ASR_MODEL
from lockstep.tools.preparation.recordings.command import prepare
from lockstep.tools.preparation.recordings.options import ALIGNER, MAX_SECONDS, PrepareOptions

#: `prepare` takes these keys of a recipe.
KEYS = (
    *("model.new_tokens", "speaker_encoder.weights"),
    *("data.encoding", "data.format", "data.columns", "data.cache_dir"),
)


def parse(argv: Sequence[str]) -> PrepareOptions:
    parser = Parser("prepare", __doc__)
    add = parser.add_argument
    add("sources", nargs="+", metavar="SOURCE", help="an audio or video file, a folder of them, or a corpus")
    add("--out", required=True, type=Path, metavar="DIR", help="serves as --train_data and as --cv_data")
    add("--language", metavar="L", help="a code such as en, de or zh; by default it is detected")
    add("--speaker", metavar="NAME", help="the name of the main voice; by default that of its file or folder")
    add("--asr_model", default=ASR_MODEL, metavar="M", help=f"a Whisper model's id or folder ({ASR_MODEL})")
    add("--aligner", default=ALIGNER, metavar="M", help=f"the wav2vec2 model that aligns English ({ALIGNER})")
    add(
        "--max_seconds",
        type=float,
        default=MAX_SECONDS,
        metavar="S",
        help="the longest clip, from 2 to 28 (20)",
    )
    add("--trust_text", action="store_true", help="take subtitles and short clips' texts without checking")
    add(
        "--track",
        type=positive,
        metavar="N",
        help="the audio track, from 1; by default by language, or a player's",
    )
    add_corrections(parser)
    parser.add_device()
    parser.epilog = (
        f"It also takes {', '.join(KEYS)}, as key=value.\n\n" + str(parser.epilog).partition("\n\n")[2]
    )
    args = parser.parse(argv)
    for key in (override.partition("=")[0] for override in args.overrides):
        if key not in KEYS:
            parser.error(f"{key} means nothing to prepare, which takes {', '.join(KEYS)}")
    import_torch()
    from lockstep.tools.core.recipe import load_recipe

    recipe = load_recipe("flow_base", args.overrides)
    return PrepareOptions(
        sources=tuple(args.sources),
        out=args.out,
        language=args.language,
        speaker=args.speaker,
        asr_model=args.asr_model,
        aligner=args.aligner,
        max_seconds=args.max_seconds,
        trust_text=args.trust_text,
        track=args.track,
        corrections=tuple(args.corrections),
        device=args.device,
        speaker_weights=recipe.speaker_encoder.weights,
        tags=tuple(recipe.new_tokens),
        encoding=recipe.data.encoding,
        format=recipe.data.format,
        columns=tuple(recipe.data.columns) if recipe.data.columns else None,
        cache_dir=recipe.data.cache_dir,
    )


def main(argv: Sequence[str]) -> None:
    out = shlex.quote(str(prepare(parse(argv))))
    if int(os.environ.get("RANK", 0)) == 0:
        print(f"Train on it with --train_data {out} --cv_data {out}")


if __name__ == "__main__":
    run(main)
