"""The cost of the loop itself: the same model, optimizer, clipping and ready batches in four loops."""

import logging
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from executor import Executor, ExecutorConfig, Hook
from models import GPT, GPTConfig
from tools.benchmarks.team import Team, compare, in_turns

ACCUMULATION, CLIP, WARM_UP, LOG_INTERVAL = 2, 1.0, 4, 20
STEP_SECONDS = 0.05
CPU = torch.device("cpu")


class Clock(Hook):
    """Seconds per step, after the warm-up."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, executor: Any = None) -> None:
        self.times.append(time.perf_counter())

    def per_step(self) -> float:
        return (self.times[-1] - self.times[WARM_UP - 1]) / (len(self.times) - WARM_UP)


def _parts(steps: int, rows: int) -> tuple[GPT, torch.optim.Optimizer, list[Any], Clock]:
    torch.manual_seed(0)
    model = GPT(GPTConfig(width=128, layers=2), vocab_size=64)
    torch.manual_seed(dist.get_rank())
    batches = [{"input_ids": torch.randint(64, (rows, 65))} for _ in range((WARM_UP + steps) * ACCUMULATION)]
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), batches, Clock()


def lockstep(steps: int, rows: int, scratch: Path) -> float:
    model, optimizer, batches, clock = _parts(steps, rows)
    folder = scratch / f"loop-{dist.get_world_size()}"
    settings: dict[str, Any] = {"accum_grad": ACCUMULATION, "grad_clip": CLIP, "log_interval": LOG_INTERVAL}
    config = ExecutorConfig(model_dir=folder, device="cpu", keep_states=0, save_per_epoch=0, **settings)
    Executor(model, optimizer, None, config, hooks=[clock]).train_one_epoch(batches)
    return clock.per_step()


def bare_ddp(steps: int, rows: int, scratch: Path) -> float:
    model, optimizer, batches, clock = _parts(steps, rows)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for number, batch in enumerate(batches, 1):
        with ddp.no_sync() if number % ACCUMULATION else nullcontext():
            (ddp(batch, CPU)["loss"] / ACCUMULATION).backward()
        if number % ACCUMULATION == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            clock.on_step_end()
    return clock.per_step()


def accelerate(steps: int, rows: int, scratch: Path) -> float:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    model, optimizer, batches, clock = _parts(steps, rows)
    views = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION, kwargs_handlers=[views])
    wrapped, optimizer = accelerator.prepare(model, optimizer)
    assert isinstance(wrapped, DistributedDataParallel), "Accelerate did not find the other rank"
    for batch in batches:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(batch, CPU)["loss"])
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(wrapped.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            clock.on_step_end()
    return clock.per_step()


def lightning(steps: int, rows: int, scratch: Path) -> float:
    from lightning import pytorch as pl

    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    model, optimizer, batches, clock = _parts(steps, rows)

    class Module(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any, index: int) -> torch.Tensor:
            loss = self.model(batch, CPU)["loss"]
            self.log("loss", loss)
            return loss

        def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
            if (index + 1) % ACCUMULATION == 0:
                clock.on_step_end()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    from lightning.pytorch.plugins.environments import TorchElasticEnvironment

    strategy = pl.strategies.DDPStrategy(
        cluster_environment=TorchElasticEnvironment(), gradient_as_bucket_view=True
    )
    off: dict[str, Any] = {
        f"enable_{part}": False for part in ("checkpointing", "progress_bar", "model_summary")
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pl.Trainer(
            accelerator="cpu",
            devices=dist.get_world_size(),
            strategy=strategy,
            max_epochs=1,
            accumulate_grad_batches=ACCUMULATION,
            gradient_clip_val=CLIP,
            log_every_n_steps=LOG_INTERVAL,
            default_root_dir=scratch,
            use_distributed_sampler=False,
            **off,
        ).fit(Module(), torch.utils.data.DataLoader(batches, batch_size=None))  # type: ignore[arg-type]
    return clock.per_step()


def _rows_for_a_step(team: Team, steps: int, scratch: Path) -> int:
    """The batch size at which the bare loop takes about STEP_SECONDS per step on this machine."""
    rows = 4
    for _ in range(3):
        rows = max(1, round(rows * STEP_SECONDS / team.run(bare_ddp, steps, rows, scratch)))
    return rows


def measure(team: Team, scratch: Path, rounds: int, steps: int = LOG_INTERVAL) -> dict[str, Any]:
    rows = _rows_for_a_step(team, steps, scratch)
    loops = (lockstep, bare_ddp, accelerate, lightning)
    times = in_turns({loop.__name__: partial(team.run, loop, steps, rows, scratch) for loop in loops}, rounds)
    ours = times.pop("lockstep")
    return {f"loop_vs_{name}": compare(ours, theirs) | {"batch_rows": rows} for name, theirs in times.items()}
