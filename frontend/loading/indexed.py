"""Loaders for data other than speech corpora. Their batches do not depend on the world size either."""

import hashlib
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from .workers import Workers

MAX_BATCHES_AHEAD = 32
_WIDTH_BITS = 22  # An example's id is its start, and then its width in so many bits.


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
    from the batch, so they are the same with any number of ranks and workers. If its examples lie side by
    side in a stream, its `tiling` is the start of the first and the width of each.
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
        self._left_out = np.zeros(0, np.int64)
        self.total_batches = -(-len(dataset) // batch_size)

    @property
    def plan(self) -> str:
        without = f" without={len(self._left_out)}" if len(self._left_out) else ""
        return f"v1 batch_size={self._size} examples={len(self._dataset)} seed={self._seed}{without}"

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._first, self._left_out = epoch if self._train else 0, 0, self._left_out[:0]

    def cut(self, step_size: int, left_out: torch.Tensor) -> None:
        """Until `set_epoch`: batches without some examples. They are always dealt round robin."""
        self._left_out = np.sort(left_out.numpy())

    def examples(self) -> tuple[torch.Tensor, torch.Tensor]:
        """As `SpeechLoader.examples`."""
        ids = torch.from_numpy(self._ids(self._order()))
        return ids, torch.arange(0, len(ids) + self._size, self._size).clamp(max=len(ids))

    def taken_under(self, plan: str, consumed: Sequence[Sequence[int]]) -> torch.Tensor | None:
        """As `SpeechLoader.taken_under`."""
        if not (
            stated := re.fullmatch(rf"v1 batch_size=(\d+) examples={len(self._dataset)} seed=(\d+)", plan)
        ):
            return None
        size, seed = map(int, stated.groups())
        return torch.from_numpy(self._ids(self._shuffled(seed)[: size * sum(map(sum, consumed))]))

    def skip(self, consumed: Sequence[Sequence[int]]) -> None:
        """As `SpeechLoader.skip`."""
        self._first = sum(map(sum, consumed[:-1])) + consumed[-1][self._rank] * self._world_size

    def __len__(self) -> int:
        return len(range(self._rank, self.total_batches, self._world_size))

    def __iter__(self) -> Iterator[Any]:
        first, self._first = self._first, 0
        order, size = self._order(), self._size
        numbers = range(first + self._rank, -(-len(order) // size), self._world_size)
        # The number seeds the batch, so those of a new cut go on beyond those before it.
        tasks = ((self._epoch, n + len(self._left_out), order[n * size :][:size].tolist()) for n in numbers)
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

    def _shuffled(self, seed: int) -> np.ndarray:
        count = len(self._dataset)
        return (
            np.random.default_rng([seed, self._epoch]).permutation(count) if self._train else np.arange(count)
        )

    def _order(self) -> np.ndarray:
        """The examples of this epoch. One is left out if its middle lies in any that was taken."""
        order = self._shuffled(self._seed)
        if not len(self._left_out):
            return order
        (starts, widths), (taken, spans) = (
            np.divmod(ids, 2**_WIDTH_BITS) for ids in (self._ids(order), self._left_out)
        )
        middles, reach = starts + widths // 2, np.maximum.accumulate(np.concatenate([[0], taken + spans]))
        return order[reach[np.searchsorted(taken, middles, side="right")] <= middles]

    def _ids(self, indices: np.ndarray) -> np.ndarray:
        start, width = 0, 1
        if hasattr(self._dataset, "tiling"):
            self._dataset.set_epoch(self._epoch)
            start, width = self._dataset.tiling
        return (start + indices * width) << _WIDTH_BITS | width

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
