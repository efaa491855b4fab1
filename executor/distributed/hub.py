"""Small messages among the ranks of one machine, through Unix sockets to rank 0.

Every step has some: the join, and on a CPU the step's weight. A gloo collective hands each from thread to
thread, which takes milliseconds when all cores are busy. Here the calling thread does all of it.
"""

import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

T = TypeVar("T")


class Hub:
    def __init__(self, rank: int, peers: list[Connection]) -> None:
        self._rank, self._peers = rank, peers

    @classmethod
    def connect(cls, rank: int, world_size: int, gather: Callable[[Any], list[Any]]) -> "Hub | None":
        """All ranks take part. All get None if any of them is out of reach."""
        with ExitStack() as stack:
            listener, peers = None, []
            if rank == 0 and int(os.environ.get("LOCAL_WORLD_SIZE", world_size)) == world_size:
                with suppress(OSError):
                    folder = stack.enter_context(tempfile.TemporaryDirectory())  # Closed to other users.
                    listener = stack.enter_context(Listener(f"{folder}/hub", "AF_UNIX", backlog=world_size))
            address = gather(listener and listener.address)[0]
            if rank > 0 and address:
                with suppress(OSError):
                    peers.append(Client(address, "AF_UNIX"))
            if not all(gather(bool(listener or peers))):
                return None
            return cls(rank, [listener.accept() for _ in range(1, world_size)] if listener else peers)

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, on every rank."""
        try:
            if self._rank > 0:
                self._send((self._rank, value))
                return self._receive()[0]
            values = [value, *(each for _, each in sorted(self._receive()))]
            self._send(values)
            return values
        except (EOFError, OSError) as error:
            for peer in self._peers:  # The others wait for rank 0, and must fail now too.
                peer.close()
            raise RuntimeError("Connection closed by another rank") from error  # As a collective fails.

    def _send(self, value: Any) -> None:
        message = pickle.dumps(value)  # Connection.send would move tensors to shared memory.
        for peer in self._peers:
            peer.send_bytes(message)

    def _receive(self) -> list[Any]:
        return [pickle.loads(peer.recv_bytes()) for peer in self._peers]
