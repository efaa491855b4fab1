"""Ranks that stay alive between measurements, and the summary of measurements that were taken in turns."""

import multiprocessing
import os
import signal
import socket
import statistics
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, cast
from unittest.mock import patch

import torch

from lockstep.executor.distributed.ranks import Ranks
from lockstep.tools.core.errors import UsageError

DEADLINE_SECONDS = 1800


def _serve(connection: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    os.setpgrp()  # With its workers, so that they can be paused together.
    multiprocessing.set_start_method("fork", force=True)  # As under torchrun.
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
        self.start(function, *args)
        if (results := self.results(DEADLINE_SECONDS)) is None:
            raise _too_slow()
        return results[0]

    def start(self, function: Callable[..., Any], *args: Any) -> None:
        self._results: dict[Any, Any] = {}
        for connection in self._connections:
            connection.send((function, args))

    def results(self, seconds: float) -> list[Any] | None:
        """Each rank's result of what was started, or None if that takes longer than `seconds`."""
        end, results = time.monotonic() + seconds, self._results
        while waiting := [connection for connection in self._connections if connection not in results]:
            ready: list[Any] = wait(waiting, max(end - time.monotonic(), 0))
            if not ready:
                return None
            results[ready[0]], error = ready[0].recv()
            if error:
                raise RuntimeError(f"in a rank:\n{error}")
        return [results[connection] for connection in self._connections]

    def send_signal(self, number: int) -> None:
        """To the ranks and their workers."""
        for process in self._processes:
            with suppress(ProcessLookupError):  # A rank that is just starting has no group yet.
                os.killpg(cast(int, process.pid), number)

    def __enter__(self) -> "Team":
        return self

    def __exit__(self, *_: object) -> None:
        self.send_signal(signal.SIGKILL)
        for process in self._processes:
            process.kill()
            process.join()


def _too_slow() -> UsageError:
    return UsageError(f"A measurement took over {DEADLINE_SECONDS} s. Lower --minutes.")


def race(calls: Mapping[Team, Callable[[], Any]], turn: float = 1.0) -> list[tuple[float, list[Any]]]:
    """Each team's seconds for its call, and its ranks' results. One runs for a turn while the others stand.

    So long jobs meet the same drift of the machine and the same load.
    """
    seconds, results = dict.fromkeys(calls, 0.0), dict[Team, list[Any]]()
    for team, call in calls.items():
        team.send_signal(signal.SIGSTOP)
        team.start(call)
    while running := [team for team in calls if team not in results]:
        for team in running:
            started = time.perf_counter()
            team.send_signal(signal.SIGCONT)
            if (found := team.results(turn)) is None:
                team.send_signal(signal.SIGSTOP)
            else:
                results[team] = found
            seconds[team] += time.perf_counter() - started
            if seconds[team] > DEADLINE_SECONDS:
                raise _too_slow()
    return [(seconds[team], results[team]) for team in calls]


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
