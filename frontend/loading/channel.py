"""The way between a forked worker and its parent: a pipe, and shared memory for a result's large arrays.

The parent uses such arrays where they lie, so a batch costs it no copy. Their memory is given to a later
result when the last view of them is gone. It has no name and is no part of /dev/shm, so a kill leaves nothing
behind, and a container's limit on that folder does not apply.
"""

import mmap
import multiprocessing
import os
import pickle
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

_SLOTS = 16  # While a program holds on to more results of one worker, further ones come through the pipe.
_SLOT_SPACING = 1 << 32  # Only what is written takes memory.
_SMALL = 1 << 16  # bytes
_ALIGNMENT = 64


class Channel:
    """Make it before the fork. Then the parent calls `ask`, and the worker `receive` and `answer` in turn."""

    def __init__(self) -> None:
        self._parent, self._worker = multiprocessing.Pipe()
        self._free: list[int] = []
        self._maps: dict[int, mmap.mmap] = {}
        with suppress(AttributeError, OSError):  # Some builds of Python and some sandboxes lack it.
            self._memory = os.memfd_create("lockstep-batches")
            weakref.finalize(self, os.close, self._memory)
            self._free = list(reversed(range(_SLOTS)))

    def forked(self) -> None:
        """In the parent, so that it notices the worker's death."""
        self._worker.close()

    def ask(self, task: Any) -> Any:
        slot = self._free.pop() if self._free else None
        self._parent.send_bytes(pickle.dumps((task, slot), 5))  # Quicker than the pipe's own pickler.
        pickled, spans = self._parent.recv()
        if slot is None:
            return pickle.loads(pickled)
        if not spans:
            self._free.append(slot)
            return pickle.loads(pickled)
        size = spans[-1][1]
        if slot not in self._maps or len(self._maps[slot]) < size:
            self._maps[slot] = mmap.mmap(self._memory, size, offset=slot * _SLOT_SPACING)
        memory = np.frombuffer(self._maps[slot], np.uint8)
        weakref.finalize(memory, self._free.append, slot)
        return pickle.loads(pickled, buffers=[memory[start:stop] for start, stop in spans])

    def receive(self) -> Any:
        task, self._slot = self._worker.recv()
        return task

    def answer(self, result: Any) -> None:
        spans: list[tuple[int, int]] = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            content, start = buffer.raw(), -(-spans[-1][1] // _ALIGNMENT) * _ALIGNMENT if spans else 0
            if self._slot is None or len(content) < _SMALL or start + len(content) > _SLOT_SPACING:
                return True
            if not self._put(self._slot, start, content):
                return True
            spans.append((start, start + len(content)))
            return False

        self._worker.send((pickle.dumps(result, 5, buffer_callback=stays_in_pickle), spans))

    def _put(self, slot: int, start: int, content: memoryview) -> bool:
        """Copying into a map is quickest. New memory is taken by a write, which can fail without a crash."""
        stop = start + len(content)
        if slot in self._maps and stop <= len(self._maps[slot]):
            self._maps[slot][start:stop] = content
            return True
        with suppress(OSError):  # Such as a limit on the size of files.
            if os.pwrite(self._memory, content, slot * _SLOT_SPACING + start) == len(content):
                self._maps[slot] = mmap.mmap(self._memory, stop, offset=slot * _SLOT_SPACING)
                return True
        return False
