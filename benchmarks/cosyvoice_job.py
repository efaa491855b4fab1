"""A whole job of CosyVoice's shrunken flow or llm on two ranks: our train.py against its own."""

import os
import resource
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from lockstep.tools import train
from lockstep.tools.core.errors import UsageError

from .cosyvoice_on_cpu import run_script
from .cosyvoice_shards import Workload
from .team import Team, compare, race

EPOCHS = 5
_CLASSES = {
    "flow": {2: "CausalMaskedDiffWithXvec", 3: "CausalMaskedDiffWithDiT"},
    "llm": {2: "Qwen2LM", 3: "CosyVoice3LM"},
}


@dataclass
class _Work:
    """What one rank has done in a job. Times are CPU seconds, since a job stands still between its turns."""

    trained: list[str] = field(default_factory=list)
    batches: int = 0
    padded_tokens: int = 0
    model_seconds: float = 0.0
    seconds: float = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.thread_time()
            result = function(*args, **kwargs)
            self.model_seconds += time.thread_time() - started
            return result

        return call

    def watched(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def call(model: Any, batch: Any, device: Any) -> Any:
            if model.training:
                self.trained += batch["utts"]
                self.batches += 1
                self.padded_tokens += batch["speech_token"].numel()
            return forward(model, batch, device)

        return self.timed(call)


def _cpu_seconds() -> float:
    """Of this process, and of the workers that have ended."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _ours(work: Workload, flags: list[str], folder: Path) -> None:
    train.main([*flags, "--device=cpu", f"data.cache_dir={folder / 'cache'}", "train_conf.threads=1"])


def _theirs(work: Workload, flags: list[str], folder: Path) -> None:
    """With the flags of its run.sh. Without a GPU, torch ignores the last two."""
    folder.mkdir(exist_ok=True)
    with patch("torch.distributed.init_process_group"):  # The team has done that.
        run_script(
            "theirs",
            work.checkout,
            [*flags, "--num_workers=2", "--prefetch=100", "--pin_memory", "--use_amp"],
        )


def _job(side: Callable[..., None], work: Workload, part: str, version: int, folder: Path) -> _Work:
    log = os.open(folder.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    os.environ.pop("onnx_path", None)  # Its train.py sets this, and its imports act on it.
    done, kind = _Work(), getattr(import_module(f"cosyvoice.{part}.{part}"), _CLASSES[part][version])
    with (
        patch.object(kind, "__call__", done.watched(kind.__call__)),
        patch.object(torch.Tensor, "backward", done.timed(torch.Tensor.backward)),
    ):
        started = _cpu_seconds()
        side(work, work.flags(folder, part), folder)
        done.seconds = _cpu_seconds() - started
    return done


def _summary(rounds: list[list[_Work]]) -> dict[str, float]:
    def total(name: str) -> float:
        return median(sum(getattr(rank, name) for rank in ranks) for ranks in rounds)

    return {
        "cpu_seconds": total("seconds"),
        "model_share_of_cpu_time": total("model_seconds") / total("seconds"),
        "batches": total("batches"),
        "padded_tokens": total("padded_tokens"),
    }


def measure(
    data: Path, minutes: float, scratch: Path, rounds: int, part: str, version: int
) -> dict[str, Any]:
    """From the flags to the last save, with empty caches. A short job beforehand does the imports."""
    work = Workload.write(data, minutes, scratch, version, max_epoch=EPOCHS)
    short = Workload(work.checkout, work.config.with_name("short.yaml"), work.cv, work.cv)
    short.config.write_text(work.config.read_text().replace(f"max_epoch: {EPOCHS}", "max_epoch: 1"))
    with Team(2) as ours, Team(2) as theirs:
        sides = {ours: _ours, theirs: _theirs}

        def job(side: Any, load: Workload, name: object) -> Callable[[], _Work]:
            return partial(_job, side, load, part, version, scratch / f"{name}{side.__name__}")

        for team, side in sides.items():
            team.run(job(side, short, "short"))
        races = [race({team: job(side, work, n) for team, side in sides.items()}) for n in range(rounds)]
    seconds = [[each[side][0] for each in races] for side in (0, 1)]
    done = [[each[side][1] for each in races] for side in (0, 1)]
    trained = {
        tuple(sorted(utt for rank in ranks for utt in rank.trained)) for side in done for ranks in side
    }
    if len(trained) != 1 or any(first.batches != second.batches for first, second in done[1]):
        raise UsageError("CosyVoice's ranks fell out of step, so the jobs do not compare. Lower --minutes.")
    summaries = {"ours": _summary(done[0]), "peer": _summary(done[1])}
    return compare(*seconds) | summaries | {"version": version, "clips_trained": len(trained.pop())}
