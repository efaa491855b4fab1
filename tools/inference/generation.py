"""Sampling from a language model's checkpoint."""

from typing import Any

from lockstep.executor.distributed.ranks import choose_device

from ..core.source import source_of
from ..core.speech import Recording, Request


def generate(args: Any) -> None:
    trained = source_of(args, args.overrides).open([args.checkpoint], choose_device(args.device))
    prompt = args.prompt and Recording.of_file(args.prompt)
    request = Request(args.text, prompt=prompt, speaker=args.speaker, prompt_text=args.prompt_text)
    sampling = {"temperature": args.temperature, "top_k": args.top_k, "seed": args.seed}
    print(trained.family.generate(trained.model(), request, args.max_tokens, **sampling))
