"""What the loaders with batches of their own making share: a rank's place in an epoch, and its workers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..workers import Workers

_MOST_AHEAD = 32  # batches, whatever `prefetch` and `num_workers` multiply to; more only costs memory


class DealtLoader(ABC):
    """Iterates over one rank's share of an epoch. In CV every epoch is the same."""

    _name: str  # the `plan` of a whole epoch

    def __init__(
        self,
        *,
        train: bool,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        num_workers: int = 0,
        prefetch: int = 2,
        pin_memory: bool = False,
    ) -> None:
        if not 0 <= rank < world_size or num_workers < 0:
            raise ValueError(f"got rank {rank} of {world_size}, with {num_workers} workers")
        self.train, self.rank, self.world_size, self.seed = train, rank, world_size, seed
        self._num_workers, self._pin = num_workers, pin_memory
        self._ahead = min(num_workers * max(prefetch, 1), max(_MOST_AHEAD, 2 * num_workers))
        self._workers: Workers | None = None
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._consumed = epoch if self.train else 0, [[0] * self.world_size]
        self._left_out = np.zeros(0, np.int64)
        self._step_size: int | None = None

    def skip(self, consumed: Sequence[Sequence[int]]) -> None:
        """Leave out, in the next iteration, what earlier launches of this epoch took. Nothing is decoded.

        Each inner list has the batches that each rank of one launch consumed. The last belongs to the present
        world size and continues its dealing; after each earlier one, what was left is dealt anew.
        """
        if not consumed or len(consumed[-1]) != self.world_size or any(not c or min(c) < 0 for c in consumed):
            raise ValueError(
                f"expected batch counts that end with a list of {self.world_size}, got {consumed}"
            )
        self._consumed = [list(counts) for counts in consumed]

    @property
    def plan(self) -> str:
        """The settings that decide what each batch holds. A position in an epoch is valid under one plan."""
        lanes = f" step_size={self._step_size}" if self._step_size else ""
        return self._name + lanes + (f" without={len(self._left_out)}" if len(self._left_out) else "")

    def close(self) -> None:
        """End the workers. Iterating again starts new ones."""
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    @abstractmethod
    def _work(self) -> Callable[[Any], Any]:
        """What makes a result of a task."""

    def _pool(self) -> Workers:
        self._workers = self._workers or Workers(self._work(), self._num_workers, pin=self._pin)
        return self._workers
