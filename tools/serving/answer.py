"""This module sends a call's speech while it is made, or an error in the form of OpenAI's API."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from fastapi import HTTPException, Response
from starlette.types import Receive, Scope, Send

from lockstep.conf.loader import RecipeError
from lockstep.frontend.text.normalization import Unreadable
from lockstep.models import ModelError

from ..core.errors import SetupError, UsageError
from ..core.speech import Speech
from ..inference.speaker import Script
from .encoding import FORMATS, Encoder
from .worker import Call, Closed, Delivery, Refused, Worker

log = logging.getLogger("lockstep.tools")

#: So many calls may be waiting, spoken or sent at once.
MAX_CALLS = 64
#: A caller that reads nothing for so long loses its place.
STALL_SECONDS = 120


class Refusal(HTTPException):
    """A Refusal is an error for the caller. `param` is the field of the request that it is about."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
        super().__init__(status, message, headers)
        self.param, self.code = param, code


class Answer(Response):
    """An Answer starts with the first sound, so that a failure before that is a proper error.

    After a later failure, the body lacks its last chunk, which HTTP clients report as an error.
    """

    def __init__(self, worker: Worker, calls: set[Call], write: Callable[[], Script], format: str) -> None:
        super().__init__()
        self._worker, self._calls, self._format = worker, calls, format
        loop, self._deliveries = asyncio.get_running_loop(), asyncio.Queue[Delivery]()
        self._call = Call(write, lambda each: loop.call_soon_threadsafe(self._deliveries.put_nowait, each))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if len(self._calls) >= MAX_CALLS:
            message = f"The server is busy with {MAX_CALLS} calls. Try again soon."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self._calls.add(self._call)
        self._worker.submit(self._call)
        # HTTP/1.0 has no chunks, so there only a stated length can show that an answer is complete.
        sending = asyncio.ensure_future(self._send(send, streams=scope["http_version"] != "1.0"))
        hang_up = asyncio.ensure_future(receive())  # The body has been read, so nothing else can come.
        try:
            await asyncio.wait([sending, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            self._call.is_over = True
            self._calls.remove(self._call)
            sending.cancel()
            hang_up.cancel()

    async def _send(self, send: Send, streams: bool) -> None:
        opening, last = list[np.ndarray](), False
        while not (last or (streams and opening and opening[-1].any())):
            speech, last = await self._next()
            opening.append(speech.samples)
        if not (samples := np.concatenate(opening)).any():
            raise Refusal(500, "The model ended at once, and said nothing. Try another seed.")
        encoder = Encoder(self._format, speech.sample_rate, whole=last)
        body = await asyncio.to_thread(encoder.encode, samples, last)
        headers = [(b"content-type", FORMATS[self._format].content_type.encode())]
        if last:
            headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with suppress(Refusal, asyncio.TimeoutError):  # The server then closes the connection.
            while True:
                chunk = {"type": "http.response.body", "body": body, "more_body": not last}
                await asyncio.wait_for(send(chunk), STALL_SECONDS)
                if last:
                    return
                speech, last = await self._next()
                body = await asyncio.to_thread(encoder.encode, speech.samples, last)

    async def _next(self) -> tuple[Speech, bool]:
        if isinstance(delivery := await self._deliveries.get(), Exception):
            raise _refusal_for(delivery)
        return delivery


def _refusal_for(error: BaseException) -> Refusal:
    """Tell the caller what is wrong with its own request. Any other error may name the server's files."""
    if isinstance(error, Closed):
        return Refusal(503, "The server is shutting down.")
    cause = error.__cause__ if isinstance(error, Refused) else error
    is_known = isinstance(cause, UsageError | Unreadable | ModelError | RecipeError)
    is_callers = is_known and isinstance(error, Refused) and not isinstance(cause, SetupError)
    if is_callers and os.sep not in str(cause):
        return Refusal(400, f"{cause!s:.2000}")
    log.error("A call has failed: %.2000s", cause, exc_info=None if is_known else cause)
    return Refusal(400 if is_callers else 500, "The model could not speak this. The server's log says why.")
