"""`stop/requests`, in a run's folder: how `sandrun stop` reaches the processes that work on the run.

No pid is stored and none is signalled. A runner, `retry` or `wait` holds a shared lock on the file for as long as it
lives, and ends itself at a request that is added after it took the lock. So a request cannot reach a stranger, or a
later attempt, whatever has become of a pid and on whichever machine the record was made.
"""

import fcntl
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, try_lock
from sandrun.records.store import RunFolder

# The file is a row of these bytes.
STOP = b"s"
STOP_NOW = b"n"
ACKNOWLEDGED = b"o"


def _file(folder: RunFolder) -> Path:
    return folder.path / "stop" / "requests"


class StopRequests:
    """The requests that are added from this moment on. The file stays open until the process ends."""

    def __init__(self, folder: RunFolder) -> None:
        self._file = _file(folder)
        self._file.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self._descriptor = os.open(self._file, os.O_RDWR | os.O_APPEND | os.O_CREAT, PRIVATE_FILE)
        self._start = os.fstat(self._descriptor).st_size

    def hold(self) -> None:
        """Takes the lock by which `sandrun stop` knows to wait for this process."""
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def wake_at_each(self) -> None:
        """Has Linux send us SIGCONT when the file grows, which a suspended process could not notice."""
        if sys.platform == "linux":
            with suppress(OSError):
                folder = os.open(self._file.parent, os.O_RDONLY)
                fcntl.fcntl(folder, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_MODIFY | fcntl.DN_MULTISHOT)

    def add(self, entry: bytes) -> None:
        os.write(self._descriptor, entry)

    def read(self) -> bytes:
        return os.pread(self._descriptor, max(0, os.fstat(self._descriptor).st_size - self._start), self._start)


def is_attended(folder: RunFolder) -> bool:
    """Tells whether a runner works on the run, or `retry` or `wait` is about to have one do so."""
    with suppress(FileNotFoundError), _file(folder).open("r+b") as file:
        return not try_lock(file.fileno())
    return False
