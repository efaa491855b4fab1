"""Workers that run one function on many tasks, each with a single compute thread.

One thread makes the rounding, and so every result, independent of where a task runs.
`torch.utils.data.DataLoader` does not fit: its workers die of the stop signal that torchrun sends to a
rank's whole process group, and if they ignore it, the parent hangs at exit while it joins them.
"""

import contextlib
import gc
import os
import queue
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from ..errors import DataError
from .channel import Channel

Job = Callable[[Any], Any]


class Workers:
    """`count` processes, or threads, that call `job`. With a count of 0, tasks run when they are submitted.

    `finish` is applied to each result in the parent, off its main thread. Processes are forked, which is
    safe on Linux only; other systems get threads.
    """

    def __init__(self, job: Job, count: int, *, processes: bool = True, finish: Job | None = None) -> None:
        self._job, self._finish = job, finish or _same
        self._wait = count == 0
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self.pids: list[int] = []
        self._stop = weakref.finalize(self, _stop, os.getpid(), self.pids, self._tasks, self._threads)
        compute_threads = torch.get_num_threads()
        if count == 0 and compute_threads == 1:
            return
        jobs: list[Job] = [job] * max(count, 1)
        if count and processes and sys.platform == "linux":
            jobs = [partial(_ask, self._fork(job)) for _ in range(count)]
        ready = threading.Barrier(len(jobs) + 1)
        for each in jobs:
            arguments = (each, self._finish, self._tasks, ready)
            self._threads.append(threading.Thread(target=_serve, args=arguments, daemon=True))
            self._threads[-1].start()
        ready.wait()
        torch.set_num_threads(compute_threads)  # the threads keep their 1; later ones get the usual count

    def submit(self, task: Any) -> "Future[Any]":
        if not self._stop.alive:
            raise RuntimeError("the workers were closed")
        future: Future[Any] = Future()
        if not self._threads:
            future.set_result(self._finish(self._job(task)))
            return future
        self._tasks.put((future, task))
        if self._wait:
            future.exception()
        return future

    def map(self, tasks: Iterable[Any], ahead: int) -> Iterator[Any]:
        """Results in the order of `tasks`, with at most `ahead` further tasks under way."""
        pending: deque[Future[Any]] = deque()
        try:
            for task in tasks:
                pending.append(self.submit(task))
                if len(pending) > ahead:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        self._stop()

    def _fork(self, job: Job) -> Channel:
        channel = Channel()
        parent, stop_signals = os.getpid(), {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
                pid = os.fork()
            if pid == 0:
                _work(job, channel, parent)  # the signals stay blocked for its whole life
            self.pids.append(pid)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        channel.forked()
        return channel


def cores_per_rank() -> int:
    """This rank's share of the cores that its affinity and its container's quota leave."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        machine = min(machine, quota // period)
    # torchrun's ranks share one set of cores, where a scheduler's tasks may each have their own.
    shared = min(allowed, machine) if "TORCHELASTIC_RUN_ID" in os.environ else machine
    return max(1, min(allowed, shared // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def default_workers(device: torch.device) -> int:
    """A GPU's rank keeps a core for launching kernels. One that computes on the CPU keeps most of them."""
    cores = cores_per_rank()
    return min(cores // 4, 4) if device.type == "cpu" else min(max(cores - 1, 1), 16)


def _same(result: Any) -> Any:
    return result


def _serve(job: Job, finish: Job, tasks: "queue.SimpleQueue[Any]", ready: threading.Barrier) -> None:
    torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
    torch.set_num_threads(1)
    ready.wait()
    while (item := tasks.get()) is not None:
        future, task = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(finish(job(task)))
            except BaseException as error:
                future.set_exception(error)
        del item, future, task


def _ask(channel: Channel, task: Any) -> Any:
    try:
        result, error = channel.ask(task)
    except (EOFError, OSError):
        raise DataError(
            f"a data worker died while it read {task}. The system may have run out of memory: "
            "lower --num_workers or --prefetch. With --num_workers 0 a crash shows its cause."
        ) from None
    if error is not None:
        raise error
    return result


def _work(job: Job, channel: Channel, parent: int) -> NoReturn:
    try:
        gc.freeze()  # a collection would copy the parent's heap, and could free its CUDA tensors
        gc.enable()
        torch.set_num_threads(1)
        threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
        while True:
            task = channel.receive()
            try:
                channel.answer((job(task), None))
            except DataError as error:
                channel.answer((None, error))
            except Exception:
                channel.answer((None, RuntimeError(f"in a data worker:\n{traceback.format_exc()}")))
    finally:
        os._exit(0)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _stop(
    owner: int, pids: list[int], tasks: "queue.SimpleQueue[Any]", threads: list[threading.Thread]
) -> None:
    if os.getpid() != owner:
        return
    with contextlib.suppress(queue.Empty):
        while item := tasks.get_nowait():
            item[0].cancel()
    for _ in threads:
        tasks.put(None)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    deadline = time.monotonic() + 2  # a process or thread that is stuck on a dead mount is left behind
    for pid in pids:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                time.sleep(0.002)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(deadline - time.monotonic(), 0))
