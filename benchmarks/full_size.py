"""CosyVoice at its published size, with random weights: a step alone, and the memory of a whole run.

    python -m benchmarks.full_size DIR

That writes a folder of CosyVoice 2 and shards into DIR, and prints their flags for `lockstep train`.
"""

import importlib
import io
import random
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile
import torch

from lockstep.executor.memory.blocks import counting_activations
from lockstep.tools import train
from lockstep.tools.core.opening import resolve_recipe
from lockstep.tools.families.cosyvoice.config import TEXT_MODEL_FOLDER, Yaml
from lockstep.tools.families.cosyvoice.folder import YAMLS

from . import small_cosyvoice
from .cosyvoice_shards import EMBEDDING, RATE, TOKEN_RATE, find_checkout
from .counting import Counting
from .team import compare, in_turns

#: A batch has 7 such clips under the YAML's own limit of 2,000 frames.
TOKENS, CLIPS = 140, 7
SPEECH_TOKENS = 6561
QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "vocab_size": 151_936}
QWEN |= {"num_attention_heads": 14, "num_key_value_heads": 2}


def built_parts(pretrained: Path, version: int = 2) -> dict[str, Any]:
    """The parts as CosyVoice builds them, which Lockstep has not touched."""
    path = pretrained / YAMLS[version]
    return Yaml(path, path.read_text(), pretrained / TEXT_MODEL_FOLDER).run("llm", "flow", "hift")


def write_pretrained(folder: Path, version: int, small: bool = False) -> None:
    """Write a folder that trains and speaks. With `small`, its models are shrunken for a CPU."""
    folder.mkdir(parents=True)
    checkout, text_model = find_checkout(), folder / TEXT_MODEL_FOLDER
    small_cosyvoice.write_onnx_files(folder, version)
    text, sizes = small_cosyvoice.recipe_path(checkout, version).read_text(), QWEN
    if small:
        text = small_cosyvoice.shrunken_yaml(checkout, version)
        sizes = {"hidden_size": 896} if version == 2 else {"hidden_size": 32, "vocab_size": 151_936}
    small_cosyvoice.write_text_model(text_model, torch.bfloat16, **sizes)
    if version == 3:
        small_cosyvoice.pad_vocabulary(text_model)
    size = small_cosyvoice.SPEECH_TOKENS if small else SPEECH_TOKENS
    sampling = f"{__spec__.name}.sample_fixed_length"
    sampling += f"\n        length: {20 if small else TOKENS}\n        stop: {size}"
    (folder / YAMLS[version]).write_text(text.replace("cosyvoice.utils.common.ras_sampling", sampling))
    built = built_parts(folder, version)
    for name in ("llm", "flow", "hift"):
        torch.save(built[name].float().state_dict(), folder / f"{name}.pt")


def sample_fixed_length(
    scores: torch.Tensor, written: list[int], sampling: int, *, length: int, stop: int, **settings: float
) -> int:
    """Sample as CosyVoice does, but end after `length` tokens. Random weights would end at once or never."""
    if len(written) >= length:
        return stop
    common = importlib.import_module("cosyvoice.utils.common")
    return common.ras_sampling(scores[:stop], written, sampling, **settings)


def write(folder: Path, batches: int = 4) -> None:
    write_pretrained(folder / "pretrained", 2)
    draw = np.random.default_rng(0)
    for name, count in (("train", batches * CLIPS), ("cv", 2)):
        rows = [_row(f"{name}{number}", draw) for number in range(count)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet")


def _row(utt: str, draw: np.random.Generator) -> dict[str, Any]:
    """The stand-in tokenizer makes a token of each letter, and a clip of 5.6 s has about 18."""
    audio, tokens = io.BytesIO(), TOKENS - int(draw.integers(3))
    soundfile.write(audio, draw.normal(0, 0.1, tokens * RATE // TOKEN_RATE), RATE, format="WAV")
    return {
        "utt": utt,
        "audio_data": audio.getvalue(),
        "text": "".join(draw.choice(list("abcdefgh"), draw.integers(15, 22))),
        "spk": "one",
        **dict.fromkeys(("utt_embedding", "spk_embedding"), draw.normal(size=EMBEDDING).tolist()),
        "speech_token": draw.integers(SPEECH_TOKENS, size=tokens).tolist(),
    }


def flags(folder: Path, part: str) -> list[str]:
    data = [f"--{name}_data={folder / name}.parquet" for name in ("train", "cv")]
    return [f"--model={part}", f"--pretrained={folder / 'pretrained'}", *data]


def step(folder: Path, part: str, rounds: int) -> dict[str, Any]:
    """A forward and a backward on a CPU: ours against CosyVoice's own. The pass that counts warms up."""
    cpu, recipe = (
        torch.device("cpu"),
        resolve_recipe(train.parse([*flags(folder, part), "--model_dir=unused"]).model).recipe,
    )
    family = recipe.family(recipe, cpu, {})
    loader: Any = family.data.loader(
        family.data.read([str(folder / "train.parquet")], train=True), train=True
    )
    family.speed_up(model := family.build(), loader.largest_batch)
    batch = loader.largest_batch()
    loader.close()
    forwards = {"ours": model, "peer": built_parts(folder / "pretrained")[part].float().train()}
    forwards["peer"].load_state_dict(model.state_dict())

    def once(forward: Any, seed: int) -> float:
        forward.zero_grad()
        random.seed(seed)
        started = time.perf_counter()
        forward(batch, cpu)["loss"].backward()
        return time.perf_counter() - started

    figures: dict[str, Any] = {}
    for name, forward in forwards.items():
        with Counting() as counting:
            once(forward, seed=1)  # A streaming batch, or one with bistream rows.
        with counting_activations(()) as kept:
            forward(batch, cpu)
        figures[name] = {**counting.counts, "kept_gib": kept[None] / 2**30}
    seeds = {name: iter(range(rounds)) for name in forwards}
    turns = {name: lambda name=name: once(forwards[name], next(seeds[name])) for name in forwards}
    return compare(*in_turns(turns, rounds).values()) | figures


if __name__ == "__main__":
    write(Path(sys.argv[1]))
    print(*flags(Path(sys.argv[1]), "llm"))
