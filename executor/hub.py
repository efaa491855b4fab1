"""Adding up a few numbers among the ranks of one machine, through Unix sockets to rank 0.

The join does this in every step. A gloo collective hands each message from thread to thread, which takes
milliseconds when all cores are busy. Here the calling thread does all of it.
"""

import os
import tempfile
from array import array
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Listener
from typing import Any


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

    def add_up(self, numbers: list[int]) -> list[int]:
        try:
            if self._rank > 0:
                self._send(numbers)
                return list(self._receive()[0])
            total = [sum(column) for column in zip(numbers, *self._receive(), strict=True)]
            self._send(total)
            return total
        except (EOFError, OSError) as error:
            raise RuntimeError("Connection closed by another rank") from error  # As a collective fails.

    def _send(self, numbers: list[int]) -> None:
        message = array("q", numbers).tobytes()
        for peer in self._peers:
            peer.send_bytes(message)

    def _receive(self) -> list["array[int]"]:
        return [array("q", peer.recv_bytes()) for peer in self._peers]
