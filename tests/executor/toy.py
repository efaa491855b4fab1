"""A small model, data and run for the executor's tests. Also a script: toy.py MODEL_DIR [JSON]."""

import json
import logging
import os
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn

from lockstep.executor import Executor, ExecutorConfig, Hook
from lockstep.executor.distributed.fsdp import is_sharded, shard
from lockstep.executor.distributed.ranks import Ranks
from lockstep.executor.optim.build import OptimSettings, build_optimizers, build_scheduler


def rank():
    return int(os.environ.get("RANK", 0))


def world_size():
    return int(os.environ.get("WORLD_SIZE", 1))


class Net(nn.Module):
    """`rare` is used only by batches that ask for it, and `never` by none."""

    def __init__(self, noisy=False, norm=False, width=8):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(4, width), nn.Linear(width, 7)])
        self.norm = nn.BatchNorm1d(4) if norm else nn.Identity()
        self.out, self.rare, self.never = nn.Linear(7, 1), nn.Linear(7, 1), nn.Linear(2, 2)
        self.register_buffer("offset", torch.randn(4))
        self.noisy = noisy

    def forward(self, batch, device):
        x = self.norm(batch["x"].to(device) + self.offset)
        for block in self.blocks:
            x = nn.functional.dropout(block(x).tanh(), 0.2, self.noisy and self.training)
        out = self.out(x) + (self.rare(x) if batch.get("rare") else 0)
        error = (out.squeeze(1).float() - batch["y"].to(device)).square()
        if "frames" not in batch:
            return {"loss": error.mean(), "size": out.abs().mean()}
        frames = batch["frames"].to(device)
        return {"loss": (error * frames).sum() / frames.sum(), "weight": frames.sum()}


def make_batch(key, size=None, **extra):
    generator = torch.Generator().manual_seed(key)
    size = size or int(torch.randint(2, 6, (), generator=generator))
    x = torch.randn(size, 4, generator=generator)
    return {"utts": [f"utt{key}_{n}" for n in range(size)], "x": x, "y": x[:, 0] * x[:, 1], **extra}


class Dealt:
    """A loader that can seek. It deals `count` batches per epoch round robin, and notes which it made."""

    def __init__(self, count, plan="a"):
        self.total_batches, self.plan, self.made = count, plan, []
        self.epoch = self._first = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def skip(self, consumed):
        self._first = sum(map(sum, consumed[:-1])) + consumed[-1][rank()] * world_size()

    def largest_batch(self):
        return make_batch(0, 64)

    def __iter__(self):
        first, self._first = self._first, 0
        for index in range(first + rank(), self.total_batches, world_size()):
            self.made.append((self.epoch, index))
            yield make_batch(1000 * self.epoch + index)


class Examples(torch.utils.data.Dataset):
    """Draws random numbers, as augmentation does."""

    def __len__(self):
        return 44

    def __getitem__(self, index):
        batch = make_batch(index, 1)
        return {"x": batch["x"][0] + 0.1 * torch.randn(4), "y": batch["y"][0]}


def data_loader(workers):
    sampler = torch.utils.data.DistributedSampler(Examples(), world_size(), rank())
    return torch.utils.data.DataLoader(Examples(), 2, sampler=sampler, num_workers=workers)


def cv_batches(count=5):
    return [make_batch(90000 + index) for index in range(rank(), count, world_size())]


class At(Hook):
    """Calls `action(executor)` after one step, on one rank or all."""

    def __init__(self, step, action, on_rank=None):
        self.step, self.action, self.on_rank = step, action, on_rank

    def on_step_end(self, executor):
        if executor.step == self.step and self.on_rank in (None, executor.rank):
            self.action(executor)


def terminate(executor=None):
    os.kill(os.getpid(), signal.SIGTERM)


def build(model_dir=None, model=None, hooks=(), lr=0.01, optim="adamw", fsdp=False, fused=True, **config):
    torch.manual_seed(0)
    model = Net(**{"noisy": True, **(model or {})}) if not isinstance(model, nn.Module) else model
    config = {"max_epoch": 3, "log_interval": 2, "grad_clip": 1.0, "device": "cpu", **config}
    if fsdp:
        shard(model, Ranks(config["device"]))
    settings = OptimSettings(
        optim=optim,
        optim_conf={"lr": lr, "fused": fused},
        scheduler="warmuplr",
        scheduler_conf={"warmup_steps": 3},
    )
    (optimizer,) = build_optimizers(dict(model.named_parameters()), settings, create=None)
    scheduler = build_scheduler(optimizer, settings, None)
    return Executor(model, optimizer, scheduler, ExecutorConfig(model_dir=model_dir, **config), hooks=hooks)


def whole(tensor):
    return (tensor.full_tensor() if is_sharded(tensor) else tensor).detach().cpu().clone()


def wholes(tensors):
    """As `whole` for each value of a dict, but with one collective for all."""
    shards = {key: whole(value.to_local()) for key, value in tensors.items() if is_sharded(value)}
    parts = [None] * world_size()
    if shards:
        torch.distributed.all_gather_object(parts, shards)
    return {
        key: torch.cat([part[key] for part in parts]) if key in shards else whole(value)
        for key, value in tensors.items()
    }


def snapshot(executor):
    """Everything that has to agree between ranks and between runs, as one flat dict of tensors."""
    state = executor.model.state_dict()
    for name, parameter in executor.model.named_parameters():
        moments = executor.optimizer.state.get(parameter, {})
        state |= {f"{name}:{key}": value for key, value in moments.items()}
    counters = executor.step, executor.scheduler.last_epoch, executor.optimizer.param_groups[0]["lr"]
    return {**wholes(state), "counters": torch.tensor(counters, dtype=torch.float64)}


def train(model_dir=None, batches=11, cv=True, **options):
    executor = build(model_dir, **options)
    executor.fit(Dealt(batches), cv_batches() if cv else None)
    return snapshot(executor)


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def metrics(model_dir, tag):
    rows = map(json.loads, (Path(model_dir) / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], row[tag]) for row in rows if tag in row]


def status(model_dir):
    path = Path(model_dir) / "status.json"
    return json.loads(path.read_text()) if path.exists() else {}


def main():
    """With {"kill_at": S}, rank 1 dies at step S of the first attempt and comes late to the second."""
    logging.basicConfig(level=logging.INFO)
    model_dir, options = Path(sys.argv[1]), json.loads(sys.argv[2])
    marker, kill_at = model_dir.with_suffix(".killed"), options.pop("kill_at", None)
    if marker.exists() and rank() == 1:
        time.sleep(3)

    def die(executor):
        if not marker.exists():
            marker.touch()
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)

    build(model_dir, hooks=[At(kill_at, die, on_rank=1)], **options).fit(Dealt(11), cv_batches())


if __name__ == "__main__":
    main()
