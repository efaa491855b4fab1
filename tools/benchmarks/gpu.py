"""Model FLOP utilisation of a flow recipe on one device, on made-up batches. It needs no data or download."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lockstep.executor import Executor, ExecutorConfig
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.optim.build import build_optimizer
from lockstep.frontend import Vocabulary

from ..training.networks import build_for_training
from ..training.recipe import load_recipe
from ..training.tasks import SpeechTask
from .team import spread

EMBEDDING, FRAMES_PER_TOKEN, WINDOWS = 192, 6, 6
CLIP_FRAMES = (320, 480, 640, 960)


def _batch(frames: int, max_frames: int, n_mels: int, pin: bool) -> dict[str, Any]:
    count = max(2, max_frames // frames)
    lengths = torch.linspace(0.95 * frames, frames, count).long()
    batch = {
        "text": torch.randint(2, 28, (count, frames // FRAMES_PER_TOKEN)),
        "text_lengths": lengths // FRAMES_PER_TOKEN,
        "mel": torch.randn(count, frames, n_mels),
        "mel_lengths": lengths,
        "embedding": torch.randn(count, EMBEDDING),
    }
    return {name: tensor.pin_memory() if pin else tensor for name, tensor in batch.items()}


def measure(device: str, scratch: Path, overrides: Sequence[str], steps: int = 8) -> dict[str, Any]:
    """`steps` between log points. The first window, which holds the compiling, is left out."""
    recipe, ranks = load_recipe("flow_large", overrides), Ranks(device)
    conf, on_gpu = recipe.train_conf, ranks.device.type == "cuda"
    learnt = {"vocabulary": Vocabulary("characters", "abcdefghijklmnopqrstuvwxyz").to_dict(), "labels": {}}
    learnt["speaker_encoder"] = {"dim": EMBEDDING, "mean": [0.0] * EMBEDDING, "std": [1.0] * EMBEDDING}
    model = build_for_training(SpeechTask(recipe, ranks.device, learnt), ranks)
    batches = [_batch(frames, recipe.data.max_frames, recipe.mel.n_mels, on_gpu) for frames in CLIP_FRAMES]
    settings = conf.model_dump(include={"precision", "grad_clip", "ema_decay", "batches_per_step"})
    folder = scratch / f"gpu-{conf.compile}"
    config = ExecutorConfig(
        model_dir=folder, device=device, log_interval=steps, keep_states=0, save_per_epoch=0, **settings
    )
    count = (WINDOWS + 1) * steps * config.step_size(1)
    executor = Executor(model, build_optimizer(model.parameters(), conf), None, config)
    executor.train_one_epoch(batches[number % len(batches)] for number in range(count))
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()[1:]]
    tags = [tag for tag in ("mfu", "steps_per_second", "peak_memory_gib") if f"TRAIN/{tag}" in rows[0]]
    name = torch.cuda.get_device_name(ranks.device) if on_gpu else "cpu"
    return {"device": name} | {tag: spread([row[f"TRAIN/{tag}"] for row in rows]) for tag in tags}
