"""`$SANDRUN_PORT`: a free port for each worktree, so that their servers and tests do not meet."""

import fcntl
import os
import random
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandrun.disk import PRIVATE_FILE
from sandrun.errors import GitError

# Below the ports that the system gives to outgoing connections, so that none takes one meanwhile.
_PORTS = range(20000, 32000)


class Ports:
    """A port is claimed by a lock on that byte of a file which all runs share, so a claim ends with its process."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._descriptor: int | None = None
        self._claimed: set[int] = set()
        """A process is granted a lock that it holds already, so it must know its own."""

    @contextmanager
    def claim(self) -> Iterator[int]:
        if self._descriptor is None:
            self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        descriptor, first = self._descriptor, random.randrange(len(_PORTS))
        port = next((each for each in (*_PORTS[first:], *_PORTS[:first]) if self._take(descriptor, each)), None)
        if port is None:
            raise GitError("there is no free port for the worktree's $SANDRUN_PORT")
        self._claimed.add(port)
        try:
            yield port
        finally:
            self._claimed.remove(port)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, port)

    def _take(self, descriptor: int, port: int) -> bool:
        if port in self._claimed:
            return False
        try:
            with socket.socket() as probe:
                probe.bind(("", port))
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
