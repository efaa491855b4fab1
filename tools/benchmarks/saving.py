"""How long the loop stands still for a save of weights and optimizer state."""

import os
import time
from pathlib import Path
from typing import Any

import torch

from lockstep.executor import Executor, ExecutorConfig, Hook

from .team import Team, compare

SIDE = 2000


class _Wide(torch.nn.Sequential):
    def forward(self, batch: Any, device: Any = None) -> Any:
        return {"loss": super().forward(batch).square().mean()}


class _Stalls(Hook):
    """Odd steps end with a blocking save and even ones with ours. A stall lasts until the next forward."""

    def __init__(self, path: Path) -> None:
        self._path, self._since = path, 0.0
        self.seconds: list[float] = []

    def on_step_end(self, executor: Executor) -> None:
        executor._checkpoints.finish()  # In a real run, saves are minutes apart.
        self._since = time.perf_counter()
        if executor.step % 2 and executor.rank == 0:
            with open(self._path.with_suffix(f".{executor.step}"), "wb") as file:
                torch.save(
                    {"model": executor.model.state_dict(), "optim": executor.optimizer.state_dict()}, file
                )
                file.flush()
                os.fsync(file.fileno())

    def next_batch(self, batch: Any) -> None:
        if self._since:
            self.seconds.append(time.perf_counter() - self._since)
        for path in self._path.parent.glob(f"{self._path.name}.*"):
            path.unlink(missing_ok=True)


def _stalls(scratch: Path, rounds: int, layers: int) -> list[float]:
    model = _Wide(*(torch.nn.Linear(SIDE, SIDE, bias=False) for _ in range(layers)))
    stalls = _Stalls(scratch / "blocking")
    settings: dict[str, Any] = {"save_per_step": 2, "save_per_epoch": 0, "keep_states": 1, "keep_last": 1}
    config = ExecutorConfig(model_dir=scratch / "saves", device="cpu", **settings)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    executor = Executor(model, optimizer, None, config, frontend=stalls.next_batch, hooks=[stalls])
    executor.train_one_epoch([torch.randn(1, SIDE) for _ in range(2 * rounds + 1)])
    return stalls.seconds


def measure(team: Team, scratch: Path, rounds: int, layers: int = 25) -> dict[str, Any]:
    seconds = team.run(_stalls, scratch, rounds, layers)
    return {"save_vs_blocking": compare(seconds[1::2], seconds[::2]) | {"parameters": layers * SIDE**2}}
