"""Chooses loopback ports, and keeps other stacks off them."""

import random
import socket
from collections.abc import Iterable
from itertools import chain

from surerun_kernel.errors import Unavailable

LOOPBACK = "127.0.0.1"
# Below the range from which Linux and macOS number outgoing connections, one of which could take a dead child's port.
_SPARE = range(10_000, 32_000)


class Claims:
    """A claim is the UDP port of the same number, bound and never read.

    It holds while the TCP port is free for its server to bind, before the start and between restarts, and the system
    releases it when the last process that has inherited it ends.
    """

    def __init__(self) -> None:
        self._sockets: list[socket.socket] = []

    def __enter__(self) -> "Claims":
        return self

    def __exit__(self, *_: object) -> None:
        for held in self._sockets:
            held.close()

    @property
    def descriptors(self) -> list[int]:
        return [held.fileno() for held in self._sockets]

    def take(self, port: int) -> bool:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            socket.create_server((LOOPBACK, port)).close()
        except (OSError, OverflowError):
            claim.close()
            return False
        if is_listening(port):  # macOS lets a loopback listener hide one on all interfaces
            claim.close()
            return False
        self._sockets.append(claim)
        return True

    def take_any(self, preferred: Iterable[int | None] = ()) -> int:
        for port in chain(filter(None, preferred), random.SystemRandom().sample(_SPARE, 500)):
            if self.take(port):
                return port
        raise Unavailable(f"No port is free on {LOOPBACK}. Check that the loopback interface is up.")


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0
