"""Sampling from a language model's checkpoint."""

import logging
from typing import Any

import torch

from lockstep.executor.distributed.ranks import choose_device

from ..core.errors import UsageError
from ..core.speech_data import SpeechTask, TextTask
from ..core.voices import prompt_encoder, read_prompt
from ..core.trained import Trained

log = logging.getLogger("lockstep.tools")


def generate(args: Any) -> None:
    device = choose_device(args.device)
    trained = Trained.open(args.checkpoint, device, args.config, args.overrides, shard=args.stored_embeddings)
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
            log.warning("The model does not know %s.", ", ".join(map(repr, unknown[:20])))
        tokens = model.generate(
            torch.tensor(codec.encode(args.text), dtype=torch.long), args.max_tokens, **sampling
        )
        print(args.text + codec.decode(tokens.tolist()))
        return
    if args.prompt is None:
        raise UsageError("A speech-token model needs a voice. Give a recording as --prompt.")
    embedding = prompt_encoder(task).embed(read_prompt(args.prompt))[0]
    text = torch.tensor(task.vocabulary.encode(args.text), dtype=torch.long)
    print(*model.generate(text, embedding, args.max_tokens, **sampling).tolist())
