"""Keeping a DataLoader's workers alive through the stop signal that a launcher sends to all processes."""

import os
import signal
import threading
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from executor.requests import STOP_SIGNALS


class _Shield:
    """A worker_init_fn. A worker that dies of the signal would crash its rank before that has saved."""

    def __init__(self, then: Callable[[int], None] | None) -> None:
        self._then, self._rank_pid = then, os.getpid()

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=self._obey_only_the_rank, daemon=True).start()
        else:
            os.setpgrp()
        if self._then is not None:
            self._then(worker_id)

    def _obey_only_the_rank(self) -> None:
        # Ignoring the signal altogether would hang the rank at its exit, when it ends its workers with it.
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != self._rank_pid:
            pass
        os._exit(0)


def shield_workers(loader: Any) -> None:
    if (
        isinstance(loader, DataLoader)
        and loader.num_workers
        and not isinstance(loader.worker_init_fn, _Shield)
    ):
        loader.worker_init_fn = _Shield(loader.worker_init_fn)
