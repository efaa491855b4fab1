"""Progress of slow first-time work: a bar on a terminal, a log line now and then elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

logger = logging.getLogger("lockstep.frontend")

_LOG_SECONDS = 15


@contextmanager
def progress(work: str, total: int) -> Iterator[Callable[[int], object]]:
    """Yields a function to call with the number of clips just finished."""
    if sys.stderr is not None and sys.stderr.isatty():
        with tqdm(desc=work, total=total, unit="clip", delay=1, leave=False) as bar:
            yield bar.update
        return
    done, last = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last
        done += count
        if time.monotonic() - last > _LOG_SECONDS:
            last = time.monotonic()
            logger.info("%s: %d of %d clips", work, done, total)

    yield advance
