"""From recordings to a folder that speaks in their voice, alone or under torchrun. Run it again to go on."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.errors import UsageError
from lockstep.tools.core.flags import add_corrections, add_pretrained, language, model_options
from lockstep.tools.core.metrics import ASR_MODEL, SPEECH_METRICS
from lockstep.tools.finetuning.options import DEFAULT_MEASURES, FinetuneOptions


def parse(argv: Sequence[str]) -> FinetuneOptions:
    parser = Parser("finetune", __doc__)
    add = parser.add_argument
    add_pretrained(parser, required=True)
    parser.add_data("--data", "recordings of any length, or a corpus", required=True)
    add("--out", required=True, metavar="DIR", help="the folder that will speak")
    add(
        "--work_dir",
        type=Path,
        metavar="DIR",
        help="for the clips, the runs and the scores; by default OUT.work",
    )
    add("--speaker", metavar="NAME", help="the voice's name; by default the corpus's, or that of --data")
    add("--language", type=language, metavar="CODE", help="of the recordings, such as de")
    parser.add_data("--cv_data", "clips to choose and measure by, in place of a tenth of --data")
    parser.add_data("--mix_data", "a corpus to train on as well, such as the source's own")
    purpose = "whether `lockstep prepare` runs; by default if some recordings are long or have no text"
    add("--prepare", choices=["auto", "always", "never"], default="auto", help=purpose)
    add("--track", type=positive, metavar="N", help="the audio track that `lockstep prepare` reads")
    add_corrections(parser)
    purpose = f"the first chooses the weights; by default {' '.join(DEFAULT_MEASURES)}"
    add("--measures", action="extend", nargs="+", default=[], metavar="NAME", help=purpose)
    add("--asr_model", help=f"a speech recogniser: a Hugging Face id or a folder (default {ASR_MODEL})")
    add("--speaker_model", metavar="M", help="measure similarity with this model of transformers, not CAM++")
    add("--keep_speakers", action="store_true", help="keep the source's named voices without measuring them")
    add("--text", help="what the sample says; by default a sentence that was not trained on")
    add("--config", metavar="FILE|NAME", help="the recipe to train by; a model of your own needs it")
    add("--use_amp", action="store_true", help="train in mixed precision")
    parser.add_device()
    add(
        "--ddp.dist_backend",
        dest="dist_backend",
        choices=["nccl", "gloo"],
        help="by default the device's own",
    )
    args = parser.parse(argv)

    asked = [name for word in args.measures for name in word.split(",") if name]
    if unknown := [name for name in asked if name not in SPEECH_METRICS]:
        parser.error(f"there is no measure '{unknown[0]}'; choose from {', '.join(SPEECH_METRICS)}")
    for name in ("pretrained", "out", "speaker", "text"):
        if vars(args)[name] is not None and not vars(args)[name].strip():
            parser.error(f"--{name} is empty")
    return FinetuneOptions(
        model=model_options(args),
        data=_expanded(args.data),
        out=os.path.expanduser(args.out),
        work_dir=args.work_dir and args.work_dir.expanduser(),
        cv_data=_expanded(args.cv_data),
        mix_data=_expanded(args.mix_data),
        speaker=args.speaker,
        language=args.language,
        prepare=args.prepare,
        track=args.track,
        corrections=args.corrections,
        measures=list(dict.fromkeys(asked)) or DEFAULT_MEASURES,
        asr_model=args.asr_model,
        speaker_model=args.speaker_model,
        keep_speakers=args.keep_speakers,
        text=args.text,
        device=args.device,
        dist_backend=args.dist_backend,
    )


def _expanded(paths: Sequence[str] | None) -> list[str]:
    return [os.path.expanduser(path) for path in paths or ()]


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    for path in (*options.data, *options.cv_data, *options.mix_data):
        if not (os.path.exists(path) or os.path.exists(path.rpartition(":")[0])):  # As in DATA:SPLIT.
            raise UsageError(f"The data {path} does not exist. Check the path.")
    logging.getLogger("lockstep.tools").info("Loading PyTorch and %s.", options.model.pretrained)
    import_torch()
    from lockstep.tools.finetuning.command import finetune

    finetune(options)


if __name__ == "__main__":
    run(main)
