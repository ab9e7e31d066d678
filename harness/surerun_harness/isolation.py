"""A network of one's own, for programs that listen on every interface, as Ray's replicas do."""

import ctypes
import fcntl
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1


@contextmanager
def loopback_only() -> Iterator[bool]:
    """`unshare --net` for this thread, and for the threads and processes that it starts meanwhile.

    Gives False and changes nothing where that is not possible: without root, or not on Linux.
    """
    if sys.platform != "linux":
        yield False
        return
    libc = ctypes.CDLL(None, use_errno=True)  # `os.unshare` needs Python 3.12
    with Path("/proc/thread-self/ns/net").open("rb") as before:
        if libc.unshare(_CLONE_NEWNET):
            yield False
            return
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            yield True
        finally:
            if libc.setns(before.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "Cannot return to the machine's network")
