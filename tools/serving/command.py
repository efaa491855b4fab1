"""This module loads a voice, warms it up, and runs the HTTP server beside it."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from lockstep.executor.checkpoint.weights_files import some_of
from lockstep.executor.distributed.ranks import choose_device

from ..core.opening import open_model
from ..inference.speaker import ScriptWriter
from .api import create_app
from .encoding import Encoder
from .options import ServeOptions
from .port import listen
from .voices import Voices
from .worker import Worker

log = logging.getLogger("lockstep.tools")

_CLOSING_SECONDS = 2


@contextmanager
def serving(options: ServeOptions, port: socket.socket) -> Iterator[Worker]:
    """Answer calls on `port`, and yield the worker, which the caller must run.

    The model keeps the main thread, where it was loaded and warmed up, so a signal interrupts even a batch.
    """
    trained = open_model(options.model, choose_device(options.device))
    voices = Voices(ScriptWriter(trained.family, trained.model()), options.prompt, options.request)
    speech = voices.trial().speech()
    Encoder("mp3", speech.sample_rate, whole=True).encode(speech.samples, last=True)
    worker = Worker(trained.family.speech_batch)
    app = create_app(voices, worker, options.key)
    config = uvicorn.Config(app, log_config=None, access_log=False, lifespan="off", ws="none")
    config.load()
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([port],), name="http", daemon=True)
    url = listen(port, options)
    thread.start()
    try:
        log.info("Listening on %s with the voices %s.", url, some_of(voices.names))
        yield worker
    finally:
        worker.close()
        server.should_exit = True
        thread.join(_CLOSING_SECONDS)
