"""How long the loop stands still for a save of weights and optimizer state."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from lockstep.executor import Executor, ExecutorConfig, Hook

from .team import Team, compare, spread

SIDE = 2000

#: Saves a state at a path. It may return a future, which ends with the writing.
Save = Callable[[dict[str, Any], Path], Any]


class _Wide(torch.nn.Sequential):
    def forward(self, batch: Any, device: Any = None) -> Any:
        return {"loss": super().forward(batch).square().mean()}


def _blocking(state: dict[str, Any], path: Path) -> None:
    if dist.get_rank() == 0:
        with open(path / "state.pt", "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())


def _async_dcp(keeps_memory: bool) -> Save:
    """With a group of its own, or its collectives would meet those of training."""
    from torch.distributed.checkpoint import async_save
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

    options: dict[str, Any] = {"process_group": dist.new_group(backend="gloo")}
    if keeps_memory:  # Its other options are for a GPU, or for writing in another process.
        off = ("use_pinned_memory", "use_shared_memory", "use_async_staging", "use_non_blocking_copy")
        options["async_stager"] = DefaultStager(StagingOptions(**dict.fromkeys(off, False)))
    return lambda state, path: async_save(state, checkpoint_id=path, **options)


class _Stalls(Hook):
    """Steps end with each peer's save in turn, then with ours. A stall lasts until the next forward."""

    def __init__(self, folder: Path, peers: dict[str, Save]) -> None:
        self._folder, self._peers = folder, peers
        self._running: tuple[str, float] | None = None
        self._writing: Any = None
        self.seconds: dict[str, list[float]] = defaultdict(list)

    def on_step_end(self, executor: Executor) -> None:
        if self._writing is not None:  # In a real run, saves are minutes apart.
            self._writing.result()
        executor._checkpoints.finish()
        if executor.rank == 0:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()
        dist.barrier()
        name = ["ours", *self._peers][executor.step % (len(self._peers) + 1)]
        self._running, self._writing = (name, time.perf_counter()), None
        if name != "ours" and executor.step < (executor.config.max_steps or 0):
            state = {"model": executor.model.state_dict(), "optim": executor.optimizer.state_dict()}
            self._writing = self._peers[name](state, self._folder)

    def next_batch(self, batch: Any) -> None:
        if self._running is not None:
            self.seconds[self._running[0]].append(time.perf_counter() - self._running[1])


def _stalls(scratch: Path, rounds: int, layers: int, ratios: Collection[str]) -> dict[str, list[float]]:
    peers: dict[str, Save] = {"blocking": _blocking} if "save_vs_blocking" in ratios else {}
    if "save_vs_async_dcp" in ratios:
        peers |= {"dcp": _async_dcp(False), "dcp_with_stager": _async_dcp(True)}
    model = _Wide(*(torch.nn.Linear(SIDE, SIDE, bias=False) for _ in range(layers)))
    stalls, cycle = _Stalls(scratch / "peer", peers), len(peers) + 1
    settings: dict[str, Any] = {"save_per_step": cycle, "save_per_epoch": 0, "keep_states": 1, "keep_last": 1}
    config = ExecutorConfig(
        model_dir=scratch / "saves", device="cpu", max_steps=cycle * rounds + 1, **settings
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    executor = Executor(model, optimizer, None, config, frontend=stalls.next_batch, hooks=[stalls])
    executor.fit([torch.randn(1, SIDE) for _ in range(cycle * rounds + 1)])
    return dict(stalls.seconds)


def measure(
    team: Team, scratch: Path, rounds: int, ratios: Collection[str], layers: int = 25
) -> dict[str, Any]:
    """A first save allocates memory, on both sides, and is reported apart. DCP runs in its quicker form."""
    stalls = team.run(_stalls, scratch, rounds + 1, layers, ratios)
    later = {name: seconds[1:] for name, seconds in stalls.items()}
    facts = {
        "parameters": layers * SIDE**2,
        "first_seconds": {name: seconds[0] for name, seconds in stalls.items()},
        "later_seconds": {name: spread(seconds) for name, seconds in later.items()},
    }
    dcp = min(("dcp", "dcp_with_stager"), key=lambda name: median(later.get(name, [0])))
    peers = {"save_vs_async_dcp": dcp, "save_vs_blocking": "blocking"}
    return {
        ratio: compare(later["ours"], later[peers[ratio]]) | {"peer": peers[ratio], **facts}
        for ratio in ratios
    }
