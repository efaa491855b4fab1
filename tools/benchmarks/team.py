"""Ranks that stay alive between measurements, and the summary of measurements that were taken in turns."""

import multiprocessing
import os
import socket
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

import torch

from lockstep.executor.distributed.ranks import Ranks

from ..errors import UsageError

DEADLINE_SECONDS = 1800


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        ranks = Ranks("cpu")
        while True:
            function, args = connection.recv()
            ranks.barrier()
            connection.send((function(*args), None))
    except EOFError:
        pass
    except Exception:
        connection.send((None, traceback.format_exc()))


class Team:
    """`size` CPU ranks with one thread each."""

    def __init__(self, size: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
        shared |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        context = multiprocessing.get_context("spawn")
        self._connections, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            environment = {
                key: str(value) for key, value in {**shared, "RANK": rank, "LOCAL_RANK": rank}.items()
            }
            self._processes.append(context.Process(target=_serve, args=(theirs, environment)))
            # With a heap for each thread, two threads that run the same loop differ by up to 3%.
            with patch.dict(os.environ, MALLOC_ARENA_MAX="1"):
                self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call `function` on every rank, and return rank 0's result."""
        for connection in self._connections:
            connection.send((function, args))
        results: dict[Any, Any] = {}
        while waiting := [connection for connection in self._connections if connection not in results]:
            ready: list[Any] = wait(waiting, DEADLINE_SECONDS)
            if not ready:
                raise UsageError(f"A measurement took over {DEADLINE_SECONDS} s. Lower --minutes.")
            results[ready[0]], error = ready[0].recv()
            if error:
                raise RuntimeError(f"in a rank:\n{error}")
        return results[self._connections[0]]

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def in_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    """Each round starts with the next contender, so that a drift of the machine favours none."""
    names = list(contenders)
    results: dict[str, list[Any]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            results[name].append(contenders[name]())
    return results


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def compare(ours: Sequence[float], theirs: Sequence[float]) -> dict[str, Any]:
    """The ratio is taken within each round. Above 1 we are faster."""
    ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
    return {
        "ratio": spread(ratios),
        "ours_seconds": spread(ours),
        "peer_seconds": spread(theirs),
        "rounds": len(ours),
    }
