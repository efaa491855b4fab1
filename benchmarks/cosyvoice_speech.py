"""CosyVoice's speech tokens from Lockstep's batches, against those of its own inference, one by one.

    python -m benchmarks.cosyvoice_speech tokens PRETRAINED REQUESTS
    python -m benchmarks.cosyvoice_speech speed [--requests 32] [--prompt_seconds 0]

`tokens` counts the requests that get the tokens of `AutoModel` with the same seed. `speed` times CosyVoice
2's llm at its published size, with random weights, in CPU seconds of one thread. Both need the checkout on
PYTHONPATH, and transformers 4.51.3, under which its own inference works.
"""

import argparse
import importlib
import json
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torchaudio

from lockstep import Voice
from lockstep.tools.families.cosyvoice.batched.synthesis import Synthesis
from lockstep.tools.families.cosyvoice.config import Yaml
from lockstep.tools.families.cosyvoice.engine import CPU
from lockstep.tools.families.cosyvoice.inference import Row, generator_of, speech_tokens
from lockstep.tools.families.cosyvoice.texts import STANDARD_INSTRUCTION

from . import full_size, small_cosyvoice
from .cosyvoice_on_cpu import read_with_soundfile
from .cosyvoice_shards import TOKEN_RATE, find_checkout

#: Real speech has about so many tokens for each of its text. Random weights run on to the limit of 20.
_SPEECH_PER_TEXT, _LIMIT = 6, 20


def tokens(pretrained: Path, listing: Path) -> dict[str, Any]:
    """The requests are single sentences without figures, each with a `prompt` and a `prompt_text`."""
    requests = [json.loads(line) | {"seed": n} for n, line in enumerate(listing.read_text().splitlines())]
    requests = [each | {"prompt": str(listing.parent / each["prompt"])} for each in requests]
    ours: dict[int, list[int]] = {}

    def noted(_: Synthesis, model: Any, rows: list[Row]) -> list[torch.Tensor]:
        ours.update({row.generator.initial_seed(): row.tokens for row in rows})
        return [torch.ones(24000) for _ in rows]

    with patch.object(Synthesis, "sounds", noted):
        Voice.load(pretrained=pretrained, device="cpu").speak_many(requests)

    theirs: list[list[int]] = []

    def token2wav(token: torch.Tensor, **_: object) -> torch.Tensor:
        theirs.append(token[0].tolist())
        return torch.ones(1, 24000)

    loaded = importlib.import_module("cosyvoice.cli.cosyvoice").AutoModel(model_dir=str(pretrained))
    lead = STANDARD_INSTRUCTION * (pretrained / "cosyvoice3.yaml").is_file()
    with (
        patch.object(torchaudio, "load", read_with_soundfile),
        patch.object(loaded.model, "token2wav", token2wav),
    ):
        for each in requests:
            torch.manual_seed(each["seed"])
            arguments = each["text"], lead + each["prompt_text"], each["prompt"]
            list(loaded.inference_zero_shot(*arguments, text_frontend=False))
    return {"requests": len(requests), "equal": sum(ours[n] == each for n, each in enumerate(theirs))}


def speed(count: int, prompt_seconds: float) -> dict[str, Any]:
    """A request lasts 0.8 to 3.2 s. The llm reads as many text tokens as real speech of that length has."""
    with TemporaryDirectory() as folder:
        small_cosyvoice.write_text_model(Path(folder), torch.bfloat16, **full_size.QWEN)
        path = small_cosyvoice.recipe_path(find_checkout(), 2)
        llm = Yaml(path, path.read_text(), Path(folder)).run("llm")["llm"].float().eval()
    kind = importlib.import_module("cosyvoice.cli.model").CosyVoice2Model
    model, heard = kind(llm, SimpleNamespace(), None), round(prompt_seconds * TOKEN_RATE)
    model.device, rows = CPU, []
    torch.manual_seed(0)
    for seed in range(count):
        own = 1 + seed % 4
        sizes = {"text": own, "prompt_text": (own * _LIMIT + heard) // _SPEECH_PER_TEXT - own}
        sizes["llm_prompt_speech_token"] = heard
        inputs = {key: torch.randint(full_size.SPEECH_TOKENS, (1, size)) for key, size in sizes.items()}
        rows.append(Row(inputs, generator_of(seed, CPU)))

    started = time.process_time()
    Synthesis().write(model, rows)
    between, equal = time.process_time(), 0
    for seed, row in enumerate(rows):
        torch.manual_seed(seed)
        equal += speech_tokens(model, row.inputs)[0] == row.tokens
    ours, peer = between - started, time.process_time() - between
    counts = {"requests": count, "equal": equal, "tokens": sum(len(row.tokens) for row in rows)}
    return {"ratio": peer / ours, "ours_seconds": ours, "peer_seconds": peer, **counts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    compared, timed = commands.add_parser("tokens"), commands.add_parser("speed")
    compared.add_argument("pretrained", type=Path)
    compared.add_argument("requests", type=Path)
    timed.add_argument("--requests", type=int, default=32)
    timed.add_argument("--prompt_seconds", type=float, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.command == "tokens":
        print(json.dumps(tokens(args.pretrained, args.requests)))
    else:
        print(json.dumps(speed(args.requests, args.prompt_seconds)))


if __name__ == "__main__":
    main()
