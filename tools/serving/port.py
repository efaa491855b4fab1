"""This module takes the server's port before the long loading, and opens it afterwards."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from ipaddress import ip_address

from ..core.errors import UsageError
from .options import KEY_VARIABLE, ServeOptions


def is_loopback(host: str | None) -> bool:
    """Return whether a name or an address means this machine, without asking DNS."""
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def require_key(address: str, key: str) -> None:
    if not key and not is_loopback(address):
        raise UsageError(
            f"Other machines can reach {address}, so callers must send a key. "
            f"Set {KEY_VARIABLE} to a long random one, or leave --host out."
        )


@contextmanager
def reserve(options: ServeOptions) -> Iterator[socket.socket]:
    """Yield a socket that is bound, and refuses connections until `listen`."""
    with _explained(options):
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        # Where a name has both kinds of address, more callers reach IPv4.
        family, kind, protocol, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        require_key(str(address[0]), options.key)
        port = socket.socket(family, kind, protocol)
    with port:
        with _explained(options):
            try:  # With SO_REUSEADDR, a second server could bind the port too while this one loads.
                port.bind(address)
            except OSError:  # The connections of a server that has just ended may still linger.
                port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                port.bind(address)
        yield port


def listen(port: socket.socket, options: ServeOptions) -> str:
    """Accept connections from now on, and return the API's base URL."""
    with _explained(options):
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # The next server can then follow at once.
        port.listen()
    host, number = port.getsockname()[:2]
    return f"http://[{host}]:{number}/v1" if ":" in host else f"http://{host}:{number}/v1"


@contextmanager
def _explained(options: ServeOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot listen on port {options.port} of {options.host!r} ({error}). Change --port or --host."
        ) from None
