"""Loaders for data other than speech corpora. Their batches do not depend on the world size either."""

import hashlib
import random
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .workers import Workers

MAX_BATCHES_AHEAD = 32


def _seed_globally(*key: Any) -> None:
    seed = int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest(), "little")
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _map_leaves(value: Any, function: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_leaves(item, function) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(item, function) for item in value)
    return function(value)


class _Array:
    """A tensor on its way from a worker, as plain bytes instead of shared memory."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.dtype, self.shape = tensor.dtype, tensor.shape
        self.data = tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy()

    def tensor(self) -> torch.Tensor:
        if not self.data.size:
            return torch.empty(self.shape, dtype=self.dtype)
        return torch.from_numpy(self.data).view(self.dtype).view(self.shape)


class IndexedLoader:
    """Batches of a dataset with a length and items, shuffled by epoch and dealt round robin.

    The dataset may have `collate(items)` and `set_epoch(epoch)`. Random numbers that it draws are seeded
    from the batch, so they are the same with any number of ranks and workers.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        train: bool,
        rank: int = 0,
        world_size: int = 1,
        seed: int = 0,
        num_workers: int = 0,
        prefetch: int = 2,
        pin_memory: bool = False,
    ) -> None:
        self._dataset, self._size, self._train, self._seed = dataset, batch_size, train, seed
        self._rank, self._world_size = rank, world_size
        self._num_workers = num_workers
        self._ahead = min(num_workers * prefetch, max(MAX_BATCHES_AHEAD, num_workers))
        self._pin_device = torch.cuda.current_device() if pin_memory and torch.cuda.is_available() else None
        self._workers: Workers | None = None
        self._epoch = self._first = 0
        self.total_batches = -(-len(dataset) // batch_size)
        self.plan = f"v1 batch_size={batch_size} examples={len(dataset)} seed={seed}"

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._first = epoch if self._train else 0, 0

    def skip(self, consumed: Sequence[Sequence[int]]) -> None:
        """As `SpeechLoader.skip`."""
        self._first = sum(map(sum, consumed[:-1])) + consumed[-1][self._rank] * self._world_size

    def __len__(self) -> int:
        return len(range(self._rank, self.total_batches, self._world_size))

    def __iter__(self) -> Iterator[Any]:
        first, self._first = self._first, 0
        count = len(self._dataset)
        order = (
            np.random.default_rng([self._seed, self._epoch]).permutation(count)
            if self._train
            else range(count)
        )
        numbers = range(first + self._rank, self.total_batches, self._world_size)
        tasks = ((self._epoch, n, list(map(int, order[n * self._size :][: self._size]))) for n in numbers)
        if not self._num_workers:
            return (self._arrived(self._make(task)) for task in tasks)
        if self._workers is None:
            self._workers = Workers(self._make_portable, self._num_workers, finish=self._arrived)
        return self._workers.map(tasks, self._ahead)

    def largest_batch(self) -> Any:
        """A full batch; nothing is known here about the size of each example."""
        return self._make((0, 0, list(range(min(self._size, len(self._dataset))))))

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()
            self._workers = None

    def _make(self, task: tuple[int, int, list[int]]) -> Any:
        epoch, number, indices = task
        if hasattr(self._dataset, "set_epoch"):
            self._dataset.set_epoch(epoch)
        _seed_globally(self._seed, epoch, number)
        collate = getattr(self._dataset, "collate", default_collate)
        return collate([self._dataset[index] for index in indices])

    def _make_portable(self, task: tuple[int, int, list[int]]) -> Any:
        return _map_leaves(self._make(task), lambda v: _Array(v) if isinstance(v, torch.Tensor) else v)

    def _arrived(self, batch: Any) -> Any:
        def finish(value: Any) -> Any:
            value = value.tensor() if isinstance(value, _Array) else value
            if self._pin_device is None or not isinstance(value, torch.Tensor):
                return value
            with torch.cuda.device(self._pin_device):
                return value.pin_memory()

        return _map_leaves(batch, finish)


class DealtStream:
    """An iterable of finished batches. Every rank reads all of it and keeps its share, round robin."""

    def __init__(self, batches: Iterable[Any], rank: int, world_size: int, seed: int) -> None:
        self._batches, self._rank, self._world_size, self._seed = batches, rank, world_size, seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        if hasattr(self._batches, "set_epoch"):
            self._batches.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return islice(self._seeded(), self._rank, None, self._world_size)

    def close(self) -> None:
        pass

    def _seeded(self) -> Iterator[Any]:
        # A stream that shuffles must do so alike on all ranks, or they would not share out the same batches.
        _seed_globally(self._seed, self._epoch)
        for number, batch in enumerate(self._batches):
            yield batch
            _seed_globally(self._seed, self._epoch, number)
