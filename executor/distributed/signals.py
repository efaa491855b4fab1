"""Reasons to save or stop that arise on one rank: signals, control files, the clock and hooks."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from types import FrameType

from ..config import ExecutorConfig

log = logging.getLogger("lockstep.executor")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
FILE_POLL_SECONDS = 0.05


class Request(Enum):
    STATE_DUE = "the clock"
    SAVE = "a request to save"
    FINISH = "a hook"
    SIGNAL = "a signal"
    STOP_FILE = "the file STOP"
    TIME_LIMIT = "max_hours"
    ORPHANED = "the death of the launcher"


#: These end the launch at once, without CV. The run itself is not finished.
PAUSES = (Request.SIGNAL, Request.STOP_FILE, Request.TIME_LIMIT, Request.ORPHANED)


def _age_of_process() -> float:
    """A scheduler's time limit also covers the work before training begins."""
    try:
        with open("/proc/self/stat") as stat, open("/proc/uptime") as uptime:
            born = int(stat.read().rpartition(") ")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
            return max(0.0, float(uptime.read().split()[0]) - born)
    except OSError:
        return 0.0


class Requests:
    """What this rank asks for. It takes effect when the ranks next exchange their requests."""

    def __init__(self, config: ExecutorConfig, rank: int) -> None:
        self._config, self._rank = config, rank
        self._open: set[Request] = set()
        self._started = time.monotonic() - _age_of_process()
        self._state_saved = time.monotonic()
        self._polled = self._signalled = float("-inf")
        self._launcher = os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else None

    def add(self, request: Request) -> None:
        self._open.add(request)

    @property
    def signalled(self) -> bool:
        return Request.SIGNAL in self._open

    def take(self) -> set[Request]:
        now = time.monotonic()
        if now - self._polled >= FILE_POLL_SECONDS:
            self._polled = now
            self._poll(now)
        taken = set(self._open)
        self._open -= taken  # Not clear(): a signal may have arrived since the line above.
        return taken

    def note_state_saved(self) -> None:
        self._state_saved = time.monotonic()

    def _poll(self, now: float) -> None:
        config = self._config
        if self._launcher is not None and os.getppid() != self._launcher:
            self.add(Request.ORPHANED)
        if self._rank > 0:
            return
        if config.max_hours is not None and now - self._started >= config.max_hours * 3600:
            self.add(Request.TIME_LIMIT)
        if config.state_minutes is not None and now - self._state_saved >= config.state_minutes * 60:
            self.add(Request.STATE_DUE)
        for name, request in (("SAVE", Request.SAVE), ("STOP", Request.STOP_FILE)):
            if config.model_dir is not None and (config.model_dir / name).exists():
                (config.model_dir / name).unlink(missing_ok=True)
                self.add(request)

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        # One key press can arrive twice, from the terminal and from a launcher.
        if number == signal.SIGINT and 1 < now - self._signalled < 60:
            raise KeyboardInterrupt
        self._signalled = now
        self.add(Request.SIGNAL)
