"""Starts a child process, and exchanges messages and file descriptors with it."""

import socket
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any

# Not `python -m`, which would import from whatever folder the server was started in.
_RUN_MODULE = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from sgl_prebuilt.serving import child; child.run(sys.argv[2], int(sys.argv[3]))"
)


class Channel:
    """Pickle is safe here: both ends are this package, on a socket pair that nobody can dial."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._received: deque[tuple[Any, bool]] = deque()

    def send(self, message: Any, descriptor: int | None = None) -> None:
        self.send_all([(message, descriptor)])

    def send_all(self, items: Sequence[tuple[Any, int | None]]) -> None:
        """Sends the messages in one write, then their descriptors. They are received singly."""
        self._connection.send([(message, descriptor is not None) for message, descriptor in items])
        for _, descriptor in items:
            if descriptor is not None:
                reduction.send_handle(self._connection, descriptor, None)

    def receive(self) -> tuple[Any, int | None]:
        """Raises EOFError or OSError once the other end is gone."""
        if not self._received:
            self._received.extend(self._connection.recv())
        message, has_descriptor = self._received.popleft()
        return message, reduction.recv_handle(self._connection) if has_descriptor else None

    def poll(self, seconds: float = 0) -> bool:
        return bool(self._received) or self._connection.poll(seconds)

    def close(self) -> None:
        self._connection.close()


def spawn(module: str, heartbeat: int = -1) -> tuple["subprocess.Popen[bytes]", Channel]:
    """Runs `module` in a child process, with this process's sys.path.

    The child gets its end of the channel from `parent_channel`, and writes to the `heartbeat` pipe
    while it runs. The kernel kills it when the calling thread ends.
    """
    ours, theirs = socket.socketpair()
    with ours, theirs:
        arguments = [str(theirs.fileno()), module, str(heartbeat), *sys.path]
        # In a session of its own, so that Ctrl-C reaches the parent alone, which then drains.
        process = subprocess.Popen(
            [sys.executable, "-c", _RUN_MODULE, *arguments],
            stdin=subprocess.DEVNULL,
            pass_fds=[fd for fd in (theirs.fileno(), heartbeat) if fd >= 0],
            start_new_session=True,
        )
        return process, Channel(ours.detach())


def parent_channel() -> Channel:
    return Channel(int(sys.argv[1]))
