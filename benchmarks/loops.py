"""The cost of the loop itself: the same model, optimizer, clipping and ready batches in four loops."""

import logging
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from lockstep.executor import Executor, ExecutorConfig, Hook
from lockstep.models import GPT
from lockstep.models.config import GPTConfig

from .team import Team, compare, in_turns

ACCUMULATION, CLIP, LOG_INTERVAL = 2, 1.0, 20
STEP_SECONDS, TURN_STEPS = 0.05, 4
CPU = torch.device("cpu")


class Seconds(NamedTuple):
    wall: float
    #: Of all threads of this rank. It leaves out waiting, and so most of what other programs do to a machine.
    cpu: float


class Clock(Hook):
    """Runs a loop in a thread, a few steps at a time.

    A machine's speed drifts by more within a second than the loops differ, so they must take short turns.
    """

    def __init__(self, loop: Callable[["Clock"], None]) -> None:
        self._go = threading.Semaphore(0)
        self._turns: SimpleQueue[Seconds | Exception] = SimpleQueue()
        self._steps = 0
        threading.Thread(target=self._run, args=(loop,), daemon=True).start()

    def turn(self) -> Seconds:
        """Let the loop take its next steps, or come to its end. Returns the seconds per step."""
        self._go.release()
        if isinstance(outcome := self._turns.get(), Exception):
            raise outcome
        return outcome

    def on_step_end(self, executor: Any = None) -> None:
        self._steps += 1
        if self._steps % TURN_STEPS == 0:
            wall, cpu = time.perf_counter() - self._started[0], time.process_time() - self._started[1]
            self._turns.put(Seconds(wall / TURN_STEPS, cpu / TURN_STEPS))
            self._await_turn()

    def _await_turn(self) -> None:
        self._go.acquire()
        self._started = time.perf_counter(), time.process_time()

    def _run(self, loop: Callable[["Clock"], None]) -> None:
        self._await_turn()
        try:
            loop(self)
            self._turns.put(Seconds(0.0, 0.0))
        except Exception as error:
            self._turns.put(error)


def _parts(steps: int, rows: int) -> tuple[GPT, torch.optim.Optimizer, list[Any]]:
    torch.manual_seed(0)
    model = GPT(GPTConfig(width=128, layers=2), vocab_size=64)
    torch.manual_seed(dist.get_rank())
    batches = [{"input_ids": torch.randint(64, (rows, 65))} for _ in range(steps * ACCUMULATION)]
    return model, torch.optim.AdamW(model.parameters(), 1e-4, fused=True), batches


def lockstep(steps: int, rows: int, scratch: Path, clock: Clock) -> None:
    model, optimizer, batches = _parts(steps, rows)
    folder = scratch / f"loop-{dist.get_world_size()}"
    settings: dict[str, Any] = {"accum_grad": ACCUMULATION, "grad_clip": CLIP, "log_interval": LOG_INTERVAL}
    config = ExecutorConfig(model_dir=folder, device="cpu", keep_states=0, save_per_epoch=0, **settings)
    Executor(model, optimizer, None, config, hooks=[clock]).train_one_epoch(batches)


def bare_ddp(steps: int, rows: int, scratch: Path, clock: Clock) -> None:
    model, optimizer, batches = _parts(steps, rows)
    ddp = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for number, batch in enumerate(batches, 1):
        with ddp.no_sync() if number % ACCUMULATION else nullcontext():
            (ddp(batch, CPU)["loss"] / ACCUMULATION).backward()
        if number % ACCUMULATION == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            clock.on_step_end()


def accelerate(steps: int, rows: int, scratch: Path, clock: Clock) -> None:
    from accelerate import Accelerator, DistributedDataParallelKwargs

    model, optimizer, batches = _parts(steps, rows)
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


def lightning(steps: int, rows: int, scratch: Path, clock: Clock) -> None:
    from lightning import pytorch as pl

    for name in ("lightning.pytorch", "lightning.fabric", "lightning.pytorch.utilities.rank_zero"):
        logging.getLogger(name).setLevel(logging.ERROR)
    model, optimizer, batches = _parts(steps, rows)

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


def _take_turns(loops: list[Any], turns: int, rows: int, scratch: Path) -> dict[str, list[Seconds]]:
    """Each loop's seconds per step, turn by turn. A first turn warms it up, and a last one ends it."""
    steps = (turns + 1) * TURN_STEPS
    clocks = {loop.__name__: Clock(partial(loop, steps, rows, scratch)).turn for loop in loops}
    return {name: times[1:-1] for name, times in in_turns(clocks, turns + 2).items()}


def _rows_for_a_step(team: Team, turns: int, scratch: Path) -> int:
    """The batch size at which the bare loop takes about STEP_SECONDS of CPU time per step on this machine."""
    rows = 4
    for _ in range(3):
        seconds = mean(
            each.cpu for each in team.run(_take_turns, [bare_ddp], turns, rows, scratch)["bare_ddp"]
        )
        rows = max(1, round(rows * STEP_SECONDS / seconds))
    return rows


def measure(team: Team, scratch: Path, rounds: int, peers: Sequence[str]) -> dict[str, Any]:
    """A round has LOG_INTERVAL steps of each loop, so that every round holds one log point."""
    turns = LOG_INTERVAL // TURN_STEPS
    rows = _rows_for_a_step(team, turns, scratch)
    loops = [lockstep, *(loop for loop in (bare_ddp, accelerate, lightning) if loop.__name__ in peers)]
    by_turn = team.run(_take_turns, loops, rounds * turns, rows, scratch)
    by_round = {
        name: np.reshape(each, (rounds, turns, 2)).mean(1).T.tolist() for name, each in by_turn.items()
    }
    wall, cpu = by_round.pop("lockstep")
    return {
        f"loop_vs_{name}": compare(wall, theirs[0])
        | {"by_cpu_time": compare(cpu, theirs[1]), "batch_rows": rows}
        for name, theirs in by_round.items()
    }
