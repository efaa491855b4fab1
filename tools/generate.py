"""Continue a text with a GPT checkpoint, or turn a text into speech tokens with a speech-token model."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from executor.ranks import choose_device
from frontend import read_audio
from frontend.speaker_encoder import RATE
from tools.arguments import Parser, positive
from tools.cli import UsageError, run
from tools.tasks import SpeechTask, TextTask
from tools.trained import Trained

log = logging.getLogger("lockstep.tools")


def main(argv: Sequence[str]) -> None:
    parser = Parser("generate", __doc__)
    parser.add_argument("--checkpoint", required=True, type=Path)
    parser.add_argument("--text", default="\n", help="the text to continue or to speak")
    parser.add_argument("--prompt", type=Path, metavar="WAV", help="the voice, for a speech-token model")
    parser.add_argument("--max_tokens", type=positive, default=500)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top_k", type=int, default=0, help="draw from this many tokens; 0 means all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", help="the recipe, for a model of your own")
    parser.add_device()
    args = parser.parse(argv)

    trained = Trained.open(args.checkpoint, choose_device(args.device), args.config, args.overrides)
    model: Any = trained.model()
    task = trained.task
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "seed": args.seed}
    if not hasattr(model, "generate") or not isinstance(task, TextTask | SpeechTask):
        raise UsageError(
            f"{args.checkpoint} is no language model. To hear a TTS model, use `lockstep synthesize`."
        )
    if isinstance(task, TextTask):
        codec = task.codec
        if unknown := sorted({*args.text} - {*codec.characters}) if codec.characters else []:
            log.warning("The model does not know %s.", ", ".join(map(repr, unknown)))
        tokens = model.generate(
            torch.tensor(codec.encode(args.text), dtype=torch.long), args.max_tokens, **sampling
        )
        print(args.text + codec.decode(tokens.tolist()))
        return
    if args.prompt is None:
        raise UsageError("A speech-token model needs a voice. Give a recording as --prompt.")
    embedding = task.encoder.embed(read_audio(args.prompt, RATE))[0]
    text = torch.tensor(task.vocabulary.encode(args.text), dtype=torch.long)
    print(*model.generate(text, embedding, args.max_tokens, **sampling).tolist())


if __name__ == "__main__":
    run(main)
