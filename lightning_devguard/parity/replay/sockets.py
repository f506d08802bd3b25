"""Keep replayed steps from sending anything. What they would send has been sent once already, in training."""

import contextlib
import os
import socket
import stat
from collections.abc import Callable
from typing import Any

from lightning_devguard.parity.replay.blame import USE_THE_NETWORK


def _is_private(sock: socket.socket) -> bool:
    """Whether this is one end of a `socketpair`, with which an event loop wakes itself."""
    try:
        return sock.family == getattr(socket, "AF_UNIX", None) and not sock.getsockname() and not sock.getpeername()
    except OSError:
        return False


def disconnect_all() -> None:
    """Put the null device in place of each open socket. Native code could use one that a constructor has opened."""
    names = os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []
    with open(os.devnull, "r+b") as null:
        for descriptor in map(int, names):
            with contextlib.suppress(OSError):  # the listing's own descriptor is closed by now
                if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                    _disconnect(descriptor, null.fileno())


def _disconnect(descriptor: int, null: int) -> None:
    with socket.socket(fileno=os.dup(descriptor)) as sock:
        if not _is_private(sock):
            os.dup2(null, descriptor, inheritable=False)


def drop_sends(is_muted: Callable[[], bool], refuse: Callable[[str], Exception]) -> None:
    """Patch Python's sockets for good. While `is_muted()`, a datagram seems to be sent, since nobody awaits an answer.

    Any other use raises `refuse(what)`.
    """

    def patch(name: str, pretend: Callable[..., Any]) -> None:
        real = getattr(socket.socket, name)

        def method(sock: socket.socket, *args: Any) -> Any:
            if not is_muted() or _is_private(sock):
                return real(sock, *args)
            if sock.type != socket.SOCK_DGRAM:
                raise refuse(USE_THE_NETWORK)
            return pretend(*args)

        setattr(socket.socket, name, method)

    def no_answer(*args: Any) -> None:
        raise refuse(USE_THE_NETWORK)

    patch("connect", lambda address: None)
    patch("connect_ex", lambda address: 0)
    patch("sendall", lambda data, *rest: None)
    for name in ("send", "sendto"):
        patch(name, lambda data, *rest: memoryview(data).nbytes)
    for name in ("recv", "recvfrom"):
        patch(name, no_answer)
    if hasattr(socket.socket, "sendmsg"):
        patch("sendmsg", lambda buffers, *rest: sum(memoryview(one).nbytes for one in buffers))
