"""This module uses a `DataLoader` as a pool of workers that outlive a stop signal and spare /dev/shm."""

import gc
import io
import mmap
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .errors import DataError

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
_END = object()

Task = TypeVar("Task")
Result = TypeVar("Result")


def can_start() -> bool:
    """A daemon may have no children, and the queues' locks take a few pages of /dev/shm."""
    try:
        multiprocessing.get_context("fork").Lock()
    except OSError:
        return False
    return not multiprocessing.current_process().daemon


class Processes(Generic[Task, Result]):
    """These processes start with the first `map`. Each `map` ends the one before it."""

    def __init__(self, job: Callable[[Task], Result], count: int, pin: bool) -> None:
        self._work, self._count, self._pin = _Work(job), count, pin
        self._results: Any = None
        self._workers: list[Any] = []
        self.pids: list[int] = []
        # At exit, multiprocessing sends its children a signal that these ignore, and waits for them.
        self._dismiss = multiprocessing.util.Finalize(self, self._work.over.write, [b"\1"], exitpriority=0)

    def map(self, tasks: Iterable[Task], ahead: int) -> Iterator[Result]:
        if self._results is None:
            self._watched(self._start, ahead)
        own = self._work.tasks = iter(tasks)
        self._watched(iter, self._loader)
        while (result := self._watched(next, self._results, _END)) is not _END:
            if isinstance(result, DataError):
                raise result
            yield result
            if self._work.tasks is not own:
                raise RuntimeError("the loader was closed or started again during this iteration")

    def close(self) -> None:
        self._dismiss()
        self._work.tasks = iter(())
        if self._results is not None:  # It waits without end if a worker has died halfway through a result.
            (ending := threading.Thread(target=self._results._shutdown_workers, daemon=True)).start()
            ending.join(5)

    def _start(self, ahead: int) -> None:
        others = multiprocessing.active_children()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # In the workers they stay blocked.
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about forking beside threads, and the number of cores
                self._loader = DataLoader(
                    self._work,
                    batch_size=None,
                    sampler=self._work,
                    num_workers=self._count,
                    collate_fn=lambda result: result,
                    pin_memory=self._pin,
                    worker_init_fn=self._work.prepare,
                    multiprocessing_context="fork",
                    generator=torch.Generator(),  # or it draws from the global one
                    prefetch_factor=max(ahead // self._count, 1),
                    persistent_workers=True,
                )
                self._results = iter(self._loader)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._workers += [each for each in multiprocessing.active_children() if each not in others]
        self.pids += [each.pid for each in self._workers]

    def _watched(self, wait: Callable[..., Any], *arguments: object) -> Any:
        """A worker's death interrupts `wait`. Torch's own handler would raise anywhere, in a save too."""
        in_main = threading.current_thread() is threading.main_thread()
        handler = signal.signal(signal.SIGCHLD, self._check) if in_main else None
        try:
            self._check()
            return wait(*arguments)
        except RuntimeError:  # as which torch reports it
            self._check()
            raise
        finally:
            if in_main:
                signal.signal(signal.SIGCHLD, handler or signal.SIG_DFL)

    def _check(self, *_: object) -> None:
        if not all(each.is_alive() for each in self._workers):
            raise DataError(
                "a data worker died. The system may have run out of memory: "
                "lower --num_workers or --prefetch. With --num_workers 0 a crash shows its cause."
            )


class _Work(Dataset[object]):
    """This is both the dataset, whose keys are tasks, and its sampler."""

    def __init__(self, job: Callable[..., object]) -> None:
        self._job, self._parent, self.over = job, os.getpid(), mmap.mmap(-1, 1)
        self.tasks: Iterator[object] = iter(())

    def __iter__(self) -> Iterator[object]:
        return self.tasks

    def __getitem__(self, task: object) -> object:
        try:
            return _Pickled(self._job(task))
        except DataError as error:
            return error

    def prepare(self, _: int) -> None:
        gc.freeze()  # a collection would copy the parent's heap, and could free its CUDA tensors
        gc.enable()
        torch.utils.data._utils.worker._worker_info = None  # or default_collate stacks into /dev/shm
        threading.Thread(target=self._exit_when_over, daemon=True).start()

    def _exit_when_over(self) -> None:
        """A task may be stuck on a dead mount."""
        while os.getppid() == self._parent and not self.over[0]:
            time.sleep(0.1)
        time.sleep(0.5 * self.over[0])  # A result that is on its way may still be read.
        os._exit(0)


class _Pickled:
    """This arrives as the result. The queue would put tensors in /dev/shm, and lose what it cannot pickle."""

    def __init__(self, result: object) -> None:
        _ByValue(file := io.BytesIO(), 5).dump(result)
        self._content = file.getvalue()

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        return pickle.loads, (self._content,)


class _ByValue(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or not value.numel():
            return NotImplemented
        content = value.detach().reshape(-1).contiguous().view(torch.uint8).numpy()
        return _tensor, (content, value.dtype, value.shape)


def _tensor(content: np.ndarray, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).view(shape)
