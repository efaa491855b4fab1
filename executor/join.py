"""Cutting an epoch into steps, and the join: the one exchange per step that keeps the ranks together."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .config import ExecutorConfig
from .distributed.ranks import Ranks
from .distributed.signals import Request, Requests
from .errors import ExecutorError
from .seeding import seed_all

log = logging.getLogger("lockstep.executor")

_END = object()


@dataclass(frozen=True)
class Position:
    """How far an epoch has come. It counts the batches that were trained on, never those read ahead.

    Batches have global indices that are dealt round robin: rank r's batch i has `base + i * W + r`.
    A step takes the next `step_size` indices, whatever the world size W.
    """

    epoch: int = 0
    steps: int = 0
    #: The next global index, and the first one that was dealt at the present world size.
    index: int = 0
    base: int = 0
    #: Batches taken per rank; one list for each world size that this epoch has run at.
    consumed: list[list[int]] = field(default_factory=list)
    #: The loader's `plan` and `total_batches`, where it has them.
    plan: str | None = None
    total: int | None = None
    #: A stop signal came before the hooks of the last step had run.
    hooks_due: bool = False


@dataclass(frozen=True)
class Group:
    """The batches of one step on this rank, and what all ranks have agreed on."""

    batches: list[tuple[int, Any]]  # with their global indices
    counts: list[int]  # batches per rank
    requests: set[Request]
    after: Position | None  # None where the epoch is over
    data_wait: float
    rank_wait: float


def set_epoch(loader: Any, epoch: int) -> None:
    """Tell the loader of the epoch, or else the parts of a DataLoader that shuffle by it."""
    sampler = getattr(loader, "batch_sampler", None)
    parts = [getattr(loader, "sampler", None), sampler, getattr(sampler, "sampler", None)]
    parts = [loader] if hasattr(loader, "set_epoch") else [*parts, getattr(loader, "dataset", None)]
    for part in {id(part): part for part in parts}.values():
        if part is not None and hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


class Feed:
    """One rank's view of an epoch, from `position` on. All ranks call it in step."""

    def __init__(
        self, loader: Iterable[Any], position: Position, config: ExecutorConfig, ranks: Ranks, asks: Requests
    ) -> None:
        self._config, self._ranks, self._asks = config, ranks, asks
        self._size = config.step_size(ranks.world_size)
        set_epoch(loader, position.epoch)
        total = getattr(loader, "total_batches", None)
        if total is None:
            lengths = ranks.all_gather(_length(loader))
            total = None if None in lengths else sum(length or 0 for length in lengths)
        #: The steps that the epoch is expected to have; uneven ranks can make it longer.
        self.steps = config.epoch_steps(total, ranks.world_size)
        self._cap = config.steps_per_epoch
        if isinstance(self._cap, float):
            if self.steps is None:
                raise ExecutorError(
                    "steps_per_epoch is a fraction, but the loader has no length. Give a count."
                )
            self._cap = self.steps if self._cap < 1 else None
        self.position = self._adapt(position, getattr(loader, "plan", None), total)
        self._seeks = hasattr(loader, "skip")
        if not self._seeks:
            self.position = replace(self.position, base=0)  # Such a loader always deals from the start.
        self._batches = self._open(loader)

    def next_group(self) -> Group:
        """Read this rank's share of the next step, and learn what the others have and want."""
        ranks, at = self._ranks, self.position
        rank, world = ranks.rank, ranks.world_size
        capped = self._cap is not None and at.steps >= self._cap
        first = at.index + (rank - (at.index - at.base)) % world
        indices = range(0) if capped else range(first, at.index + self._size, world)

        started = time.perf_counter()
        taken = [(index, batch) for index in indices if (batch := self._read(index)) is not _END]
        # None stands for a batch that was lost to broken files. It keeps its place, at weight zero.
        batches = [(index, batch) for index, batch in taken if batch is not None]
        read = time.perf_counter()

        asked = self._asks.take()
        message = [0] * (2 * world) + [int(request in asked) for request in Request]
        message[rank], message[world + rank] = len(taken), len(batches)
        answer = ranks.all_sum(message)
        takes, counts, votes = answer[:world], answer[world : 2 * world], answer[2 * world :]

        after = None
        if sum(takes) >= (self._size if self._config.uneven == "stop" else 1):
            consumed = [*at.consumed[:-1], [a + b for a, b in zip(at.consumed[-1], takes, strict=True)]]
            after = replace(at, steps=at.steps + 1, index=at.index + self._size, consumed=consumed)
            self.position = after
        requests = {request for request, vote in zip(Request, votes, strict=True) if vote}
        return Group(batches, counts, requests, after, read - started, time.perf_counter() - read)

    def _read(self, index: int) -> Any:
        # A dataset that draws random numbers in this process must not see how the last step left them.
        # A generator shuffles at its first read, and must do so alike on all ranks before it takes its share.
        key = 0 if index < self._ranks.world_size and not self._seeks else index
        seed_all(self._ranks.device, self._config.seed, self.position.epoch, key, "read")
        batch = next(self._batches, _END)
        self._ranks.watchdog.tick()
        return batch

    def _adapt(self, at: Position, plan: str | None, total: int | None) -> Position:
        """Carry a stored position over to this launch's loader and world size."""
        if at.index and plan != at.plan and total and at.total:
            done = min(total, round(total * sum(map(sum, at.consumed)) / at.total))
            at = replace(at, index=done, base=0, consumed=[[done]])
            if self._ranks.rank == 0:
                log.warning(
                    "Batches are cut differently than before. Epoch %d goes on from the same share of the "
                    "new batches, so in this epoch some examples come twice and some not at all.",
                    at.epoch,
                )
        if not at.consumed or len(at.consumed[-1]) != self._ranks.world_size:
            at = replace(at, base=at.index, consumed=[*at.consumed, [0] * self._ranks.world_size])
        return replace(at, plan=plan, total=total)

    def _open(self, loader: Any) -> Iterator[Any]:
        ranks, at = self._ranks, self.position
        if at.index and self._seeks:
            loader.skip(at.consumed)
        seed_all(ranks.device, self._config.seed, at.epoch, "loader")
        self._batches = iter(loader)
        if not self._seeks:
            for number in range(self._batches_to_drop()):
                if self._read(number * ranks.world_size + ranks.rank) is _END:
                    break
        return self._batches

    def _batches_to_drop(self) -> int:
        """For a loader that cannot seek. Its batches are taken to be dealt round robin."""
        *earlier, present = self.position.consumed
        rank = self._ranks.rank
        return len(range(rank, sum(map(sum, earlier)), self._ranks.world_size)) + present[rank]
