"""Qwen3-TTS's 0.6B with random weights: a step against that of its own script, and the memory under LoRA.

    python -m benchmarks.qwen3_tts FINETUNING DIR

FINETUNING is the folder `finetuning` of QwenLM/Qwen3-TTS, and DIR takes about 10 GB. Both sides take the
same 8 clips in each step, in bf16 and on one CPU thread. The script trains all weights, and has no LoRA.
"""

import argparse
import json
import math
import multiprocessing
import os
import resource
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from lockstep.tools import train

from . import qwen3_folder

T = TypeVar("T")

#: The seconds of the clips. The script's step is 4 batches of 2.
SECONDS = (3, 4, 4.5, 5, 5, 5.5, 6, 7)
RATE, HOP, TOKENS_PER_SECOND = 24000, 1920, 3.5
#: These changes let the script run: its two crashes, attention that a CPU has, and no saving after an epoch.
_MENDS = {
    "model.talker.model.text_embedding(input_text_ids)": (
        "model.talker.text_projection(model.talker.model.text_embedding(input_text_ids))"
    ),
    ', log_with="tensorboard"': "",
    '"flash_attention_2"': '"sdpa"',
    "if accelerator.is_main_process:": "if False:",
}
_LORA = "train_conf.lora.rank=16"


class _Enough(BaseException):
    """This ends a run whose steps have been timed, before it saves."""


def write(folder: Path, tiny: bool) -> None:
    """Write the model, and the clips with a list for each side. Each letter of a text is one token."""
    sizes, draw, own, theirs = (
        qwen3_folder.TINY if tiny else qwen3_folder.FULL,
        np.random.default_rng(0),
        [],
        [],
    )
    qwen3_folder.write(folder / "pretrained", sizes)
    for number, seconds in enumerate(SECONDS):
        soundfile.write(path := folder / f"{number}.wav", draw.normal(0, 0.1, round(seconds * RATE)), RATE)
        text = "".join(draw.choice(list("bcdfjk"), round(seconds * TOKENS_PER_SECOND)))
        codes = draw.integers(sizes["codebook_size"], size=(math.ceil(seconds * RATE / HOP), 16)).tolist()
        own.append({"audio": str(path), "text": text, "speaker": "one"})
        theirs.append(own[-1] | {"audio_codes": codes, "ref_audio": str(folder / "0.wav")})
    for name, rows in (("own", own), ("theirs", theirs)):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def fit_ours(folder: Path, *settings: str) -> None:
    """Train on the script's sequences, which have no prompts and do not stream. An epoch is one step."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    words = [f"--pretrained={folder / 'pretrained'}", f"--train_data={folder / 'own.jsonl'}", "--device=cpu"]
    words += [f"--model_dir={folder / 'run'}", "model.prompt_share=0", "model.streaming_share=0"]
    words += ["train_conf.batches_per_step=8", "train_conf.save_per_epoch=0", "train_conf.max_epoch=100"]
    train.main([*words, *settings])


def fit_theirs(folder: Path, scripts: Path) -> None:
    source = (scripts / "sft_12hz.py").read_text()
    for fault, mended in _MENDS.items():
        if fault not in source:
            sys.exit(f"{scripts / 'sft_12hz.py'} has no {fault!r}. Check out its commit 022e286.")
        source = source.replace(fault, mended)
    sys.path.insert(0, str(scripts))
    sys.argv[1:] = [f"--init_model_path={folder / 'pretrained'}", f"--train_jsonl={folder / 'theirs.jsonl'}"]
    sys.argv.append("--num_epochs=100")
    exec(compile(source, "sft_12hz.py", "exec"), {"__name__": "__main__"})


def step_seconds(fit: Callable[[], None], steps: int) -> float:
    """Return the median CPU seconds of `steps` steps, after a first one that warms up."""
    ends: list[float] = []

    def note(*_: object) -> None:
        ends.append(time.process_time())
        if len(ends) > steps:
            raise _Enough

    with register_optimizer_step_post_hook(note), suppress(_Enough):
        fit()
    return statistics.median(np.diff(ends).tolist())


def peak_gib(folder: Path, limit: float) -> float:
    """Return the most memory of a whole run under LoRA, with its loading and its saving."""
    fit_ours(folder, _LORA, f"train_conf.memory_gib={limit}", "train_conf.max_steps=1")
    shutil.rmtree(folder / "run")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def alone(function: Callable[..., T], *args: object) -> T:
    """Call a function in a new process, whose memory and random state are its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scripts", type=Path, metavar="FINETUNING")
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("--steps", type=int, default=2, help="the steps that are timed")
    parser.add_argument("--share", type=float, default=0.125, help="the share of frames to compare")
    parser.add_argument("--memory_gib", type=float, default=6)
    parser.add_argument("--only", choices=["memory", "steps"])
    parser.add_argument("--tiny", action="store_true", help="try the benchmark out on a tiny model")
    args = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    folder, share = args.folder.absolute(), f"model.predictor_share={args.share}"
    if not (folder / "theirs.jsonl").is_file():
        alone(write, folder, args.tiny)
    results: dict[str, object] = {"torch": torch.__version__}
    if args.only != "steps":
        results["lora_peak_gib"] = round(alone(peak_gib, folder, args.memory_gib), 2)
    if args.only != "memory":
        theirs = alone(step_seconds, partial(fit_theirs, folder, args.scripts.absolute()), args.steps)
        results["script_seconds"] = round(theirs, 2)
        runs = {"lora": [_LORA], "lora_share": [_LORA, share], "full": [], "full_share": [share]}
        for name, settings in runs.items():
            ours = alone(step_seconds, partial(fit_ours, folder, *settings), args.steps)
            results[name] = {"seconds": round(ours, 2), "ratio": round(theirs / ours, 2)}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
