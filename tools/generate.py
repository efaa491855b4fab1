"""Continue a text with a GPT checkpoint, or turn a text into speech tokens with a speech-token model."""

import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script, perhaps from a checkout that is not installed.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from lockstep.tools.cli import import_torch, run
from lockstep.tools.core.arguments import Parser, positive
from lockstep.tools.core.flags import add_stored_embeddings
from lockstep.tools.core.options import ModelOptions
from lockstep.tools.inference.options import GenerateOptions


def parse(argv: Sequence[str]) -> GenerateOptions:
    parser = Parser("generate", __doc__)
    parser.add_argument("--checkpoint", required=True, type=Path)
    parser.add_argument("--text", default="\n", help="the text to continue or to speak")
    parser.add_argument("--prompt", type=Path, metavar="WAV", help="the voice, for a speech-token model")
    parser.add_argument("--prompt_text", metavar="TEXT", help="what the prompt says")
    parser.add_argument("--speaker", help="the voice by its name")
    parser.add_argument("--max_tokens", type=positive, default=500)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest token")
    parser.add_argument("--top_k", type=int, default=0, help="draw from this many tokens; 0 means all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", help="the recipe, for a model of your own")
    add_stored_embeddings(parser)
    parser.add_device()
    args = parser.parse(argv)
    model = ModelOptions(
        config=args.config,
        overrides=args.overrides,
        checkpoints=[args.checkpoint],
        stored_embeddings=args.stored_embeddings,
    )
    return GenerateOptions(
        model=model,
        text=args.text,
        prompt=args.prompt,
        prompt_text=args.prompt_text,
        speaker=args.speaker,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        seed=args.seed,
        device=args.device,
    )


def main(argv: Sequence[str]) -> None:
    options = parse(argv)
    import_torch()
    from lockstep.tools.inference.generation import generate

    generate(options)


if __name__ == "__main__":
    run(main)
