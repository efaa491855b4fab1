"""A thread on each rank that ends the job when a rank fails, dies or is stuck, and names the first cause.

The threads talk through the job's key-value store, since a collective is what cannot be trusted then.
"""

import faulthandler
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from ..errors import ExecutorError

log = logging.getLogger("lockstep.executor")

PERIOD = 0.5
GRACE = 2.0  # Seconds for the main thread to notice a fault, and for the failed rank to print its traceback.
PATIENT_SILENCE = 600.0  # Slow work may hold the GIL, and so silence the thread, for this long.


def _machine() -> str:
    """Equal for processes that see the same process ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return ""


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except OSError:
        return False


class Watchdog:
    def __init__(self, rank: int, world_size: int, store: dist.Store | None) -> None:
        self.rank, self.world_size = rank, world_size
        #: Called with the cause just before the thread ends the process.
        self.last_words: Callable[[str], None] | None = None
        self._job_store = store or dist.HashStore()
        self._job_store.set_timeout(timedelta(seconds=30))
        self._sessions = self._depth = self._patience = self._ticks = self._meetings = 0
        self._timeout: float | None = None
        self._machine = _machine()

    def tick(self) -> None:
        """Note that this rank made progress."""
        self._ticks += 1

    def meet(self) -> None:
        """Note that this rank enters a collective. The rank that has entered the fewest holds up the rest."""
        self._ticks += 1
        self._meetings += 1

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Suspend the timeout on all ranks while this one does slow work."""
        self._change_patience(+1)
        try:
            yield
        finally:
            self._change_patience(-1)

    def _change_patience(self, change: int) -> None:
        self._patience += change
        self.tick()
        if self._depth:
            with suppress(RuntimeError):  # Posted from here, since the work may keep the thread from running.
                self._store.set(f"patient/{self.rank}", str(self._patience))

    @contextmanager
    def watching(self, timeout: float | None) -> Iterator[None]:
        """Guard a block that all ranks enter. Blocks may nest, and the innermost timeout counts."""
        outer_timeout, self._timeout = self._timeout, timeout
        self._depth += 1
        self.tick()
        try:
            if self._depth > 1:
                yield
            else:
                with self._session():
                    yield
        finally:
            self._depth -= 1
            self._timeout = outer_timeout

    def blame(self, error: BaseException) -> str:
        """Tell the other ranks of `error`, unless an earlier cause is known. Return the first cause."""
        text = str(error) if isinstance(error, ExecutorError) else f"{type(error).__name__}: {error}"
        if self.world_size == 1:
            return text
        if isinstance(error, RuntimeError) and "onnection" in text:
            time.sleep(0.2)  # A dying process closes its sockets before it is seen as dead.
        return self._post(self._dead_rank() or f"rank {self.rank} failed: {text}")

    @contextmanager
    def _session(self) -> Iterator[None]:
        self._sessions += 1
        self._store = dist.PrefixStore(f"watchdog/{self._sessions}", self._job_store)
        self._neighbours: dict[int, int] = {}
        self._unplaced = set(range(self.world_size)) - {self.rank}
        self._heard: dict[int, tuple[int, float]] = {}
        self._main = threading.get_ident()
        self._cause: str | None = None
        self._change_patience(0)
        self._store.set(f"process/{self.rank}", json.dumps([self._machine, os.getpid()]))
        done = threading.Event()
        thread = threading.Thread(target=self._watch, args=(done,), name="watchdog", daemon=True)
        thread.start()
        try:
            yield
        except Exception as error:
            cause = self.blame(error)
            if self.rank == 0 and self.world_size > 1 and "TORCHELASTIC_RUN_ID" not in os.environ:
                time.sleep(2 * PERIOD)  # The store ends with this process; let the others read the cause.
            if str(error) in cause or not isinstance(error, RuntimeError):
                raise
            # Most likely a broken collective: the effect of the other rank's fault, and noise beside it.
            raise ExecutorError(cause) from None
        finally:
            done.set()
            thread.join()
            self.last_words = None
            with suppress(RuntimeError):
                self._store.set(f"left/{self.rank}", "")

    def _watch(self, done: threading.Event) -> None:
        # Time is counted in periods, so a job that was suspended as a whole is not taken for stuck.
        beats, idle, ticks = 0, 0.0, -1
        while not done.wait(PERIOD):
            beats += 1
            idle = idle + PERIOD if ticks == self._ticks and not self._patience else 0.0
            ticks, timeout = self._ticks, self._timeout
            self._arm_stack_dump(None if self._patience else timeout)
            try:
                cause = self._look_around(beats, idle, timeout)
            except RuntimeError as error:
                stuck = timeout is not None and idle >= timeout
                cause = f"no progress, and the job's store cannot be reached: {error}" if stuck else None
            if cause is not None and not done.wait(GRACE if self.world_size > 1 else 0):
                self._abort(cause)
        self._arm_stack_dump(None)

    @staticmethod
    def _arm_stack_dump(timeout: float | None) -> None:
        """Have the stacks printed if this thread falls silent, as it does when stuck code holds the GIL."""
        if timeout is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(max(timeout, 4 * PERIOD + GRACE), file=2)

    def _look_around(self, beats: int, idle: float, timeout: float | None) -> str | None:
        overdue = timeout is not None and idle >= timeout
        beat: dict[str, Any] = {"beats": beats, "meetings": self._meetings, "stack": None}
        if overdue:
            beat["stack"] = "".join(traceback.format_stack(sys._current_frames()[self._main], limit=25))
        self._store.set(f"beat/{self.rank}", json.dumps(beat))
        if self._store.check(["cause"]):
            return self._post("")
        cause = self._dead_rank()
        if cause is None and timeout is not None and idle >= timeout / 2:
            cause = self._stuck_ranks(beats * PERIOD, timeout)
        return cause and self._post(cause)

    def _post(self, cause: str) -> str:
        with suppress(RuntimeError):
            self._cause = self._cause or self._store.compare_set("cause", "", cause).decode()
        return self._cause or cause

    def _dead_rank(self) -> str | None:
        """Ranks on this machine are watched by process id. Their neighbours report those elsewhere."""
        with suppress(RuntimeError):
            for rank in list(self._unplaced):
                if self._store.check([f"process/{rank}"]):
                    machine, pid = json.loads(self._store.get(f"process/{rank}"))
                    self._unplaced.discard(rank)
                    if machine and machine == self._machine:
                        self._neighbours[rank] = pid
            for rank, pid in list(self._neighbours.items()):
                if not _is_alive(pid) and not self._store.check([f"left/{rank}"]):
                    return (
                        f"rank {rank} (process {pid}) died without a Python error. It was killed or crashed; "
                        "`dmesg` shows whether the machine ran out of memory."
                    )
        return None

    def _stuck_ranks(self, now: float, timeout: float) -> str | None:
        """Name the ranks that hold up the job, once no rank has made progress for `timeout` seconds."""
        beats: dict[int, dict[str, Any]] = {}
        silent = []
        for rank in range(self.world_size):
            known = self._store.check([f"beat/{rank}"])
            beat = json.loads(self._store.get(f"beat/{rank}")) if known else {"beats": 0}
            if self._heard.get(rank, (None,))[0] != beat["beats"]:
                self._heard[rank] = beat["beats"], now
            patient = not self._store.check([f"patient/{rank}"]) or int(self._store.get(f"patient/{rank}"))
            limit = max(timeout, PATIENT_SILENCE) if patient else max(timeout / 2, 3.0)
            if now - self._heard[rank][1] >= limit:
                silent.append(rank)
            else:
                beats[rank] = beat
        if not all(beat.get("stack") for beat in beats.values()):
            return None
        advice = "If it was only slow, raise --timeout."
        if silent:
            return f"rank {silent[0]} is stuck: it does not answer. It is frozen or cut off. {advice}"
        if self.world_size == 1 and sys.modules.get("pdb") and "bdb.py" in beats[0]["stack"]:
            return None  # Someone sits at a breakpoint.
        fewest = min(beat["meetings"] for beat in beats.values())
        return "\n".join(
            f"rank {rank} is stuck: no progress for {timeout:g} s. {advice} Its stack:\n{beat['stack']}"
            for rank, beat in beats.items()
            if beat["meetings"] == fewest
        )

    def _abort(self, cause: str) -> NoReturn:
        try:
            log.error("%s", cause if self.rank == 0 else f"rank {self.rank} ends: {cause.splitlines()[0]}")
            if self.last_words is not None:
                self.last_words(cause)
            if self.rank > 0:
                time.sleep(2 * PERIOD)  # The launcher ends rank 0 as soon as any rank exits.
        finally:
            os._exit(1)
