"""This module speaks the calls of all callers, in shared batches and by turns."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from lockstep.device_errors import is_device_error, is_out_of_memory

from ..core.speech import Request, Speech
from ..inference.speaker import Outcome, Script, speak_batch
from ..inference.voice import checked_sentences

#: A batch waits until no call has arrived for the first of these times, and at most for the second.
_QUIET_SECONDS, _GATHER_SECONDS = 0.02, 0.2
#: A batch takes no more of one call's pieces, since a new call must wait for the batch that is running.
_MOST_PIECES = 4

#: This is a sentence and whether it is the last one, or else the error that ends the call.
Delivery = tuple[Speech, bool] | Exception


class Closed(Exception):
    """The server is shutting down."""


class Refused(Exception):
    """A call's script could not be written. The cause says why."""


class Call:
    """A Call is one caller's text on its way through the worker. `deliver` must not block."""

    script: Script

    def __init__(self, write: Callable[[], Script], deliver: Callable[[Delivery], object]) -> None:
        self._write, self._deliver = write, deliver
        self._outcomes = deque[Outcome]()
        self._sentences: Iterator[Speech] = iter(())
        self.spoken = 0
        self.is_over = False

    def prepare(self) -> None:
        try:
            self.script = self._write()
        except Exception as error:
            raise Refused from error
        self._sentences = checked_sentences(self.script, iter(self._outcomes.popleft, None))

    def take(self, outcomes: Sequence[Outcome]) -> None:
        """Deliver the next pieces, up to one that has failed."""
        for outcome in outcomes:
            if self.is_over:
                return
            if isinstance(outcome, Exception):
                return self.fail(outcome)
            self._outcomes.append(outcome)
            self.spoken += 1
            is_last = self.spoken == len(self.script.pieces)
            self._deliver((next(self._sentences), is_last))
            if is_last:
                self.is_over = True

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.is_over = True
            self._deliver(error)


class Worker:
    """One thread calls `run`, and is the only one that uses the model. Any thread may call the rest."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._changed = threading.Condition()
        self._is_closed = False
        self._new = deque[Call]()
        #: These calls have their scripts. The one whose last turn is longest ago comes first.
        self._queue: list[Call] = []

    def submit(self, call: Call) -> None:
        """Add a call. To withdraw it, set its `is_over`."""
        with self._changed:
            if self._is_closed:
                return call.fail(Closed())
            self._new.append(call)
            self._changed.notify()

    def close(self) -> None:
        """Fail all calls, and let `run` return."""
        with self._changed:
            self._is_closed = True
            for call in (*self._new, *self._queue):
                call.fail(Closed())
            self._changed.notify()

    def run(self) -> None:
        served: dict[Call, Sequence[Request]] = {}
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._new or self._queue or self._is_closed)
                if self._is_closed:
                    return
            self._gather()
            # The calls that have just had a turn go behind all others, also those that arrived meanwhile.
            self._queue = sorted((call for call in self._queue if not call.is_over), key=served.__contains__)
            if served := self._next_batch():
                self._speak(served)

    def _gather(self) -> None:
        """Prepare the new calls, and those that follow them closely."""
        deadline = time.monotonic() + _GATHER_SECONDS
        while self._new:
            for call in self._new.copy():
                try:
                    if not call.is_over:
                        call.prepare()
                except Refused as error:
                    call.fail(error)
                with self._changed:
                    self._queue.append(self._new.popleft())
            if time.monotonic() > deadline or len(self._queue) >= self._batch_size:
                return
            with self._changed:
                self._changed.wait_for(lambda: self._new, _QUIET_SECONDS)

    def _next_batch(self) -> dict[Call, Sequence[Request]]:
        """Return each call's next pieces. Their number doubles, and is 1 while a call awaits its first."""
        if not (calls := self._queue[: self._batch_size]):
            return {}
        count = min(min(call.spoken for call in calls) + 1, self._batch_size // len(calls), _MOST_PIECES)
        return {call: call.script.pieces[call.spoken : call.spoken + count] for call in calls}

    def _speak(self, batch: dict[Call, Sequence[Request]]) -> None:
        script = next(iter(batch)).script
        pieces = [piece for share in batch.values() for piece in share]
        try:
            outcomes = iter(speak_batch(script.family, script.model, pieces))
        except Exception as error:
            if is_device_error(error) and not is_out_of_memory(error):
                raise  # CUDA does not recover, so only a new process can go on.
            for call, share in batch.items():  # One call's fault must not fail the others.
                if len(batch) > 1:
                    self._speak({call: share})
                else:
                    call.fail(error)
        else:
            for call, share in batch.items():
                call.take([next(outcomes) for _ in share])
