"""Finds and ends a command's processes once the keeper that held them together is gone.

Each command is marked with a number in RLIMIT_LOCKS, a limit that Linux keeps but no longer applies. Every descendant
inherits it, whatever it does to its session and environment, and a process that only got a used pid does not have it.
A mark is, from its high bits to its low: a one, the run, the command, and whether that must not be cut short.
"""

import asyncio
import hashlib
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sandrun.process.protocol import GRACE_SECONDS, KILL_SECONDS, RLIMIT_LOCKS

_RUN_BITS = 40
_COMMAND_BITS = 21
_POLL_SECONDS = 0.02
_FINISHING_SECONDS = 15


def marks_of_run(name: bytes) -> range:
    """All the marks that the commands of one run may get."""
    digest = int.from_bytes(hashlib.sha256(name).digest()[: _RUN_BITS // 8])
    run = (1 << _RUN_BITS) | digest
    marks_per_run = 1 << (_COMMAND_BITS + 1)
    return range(run * marks_per_run, (run + 1) * marks_per_run)


def mark_of_command(run: range, number: int, must_finish: bool) -> int:
    return run[(2 * number + must_finish) % len(run)]


def _mark_on(pid: int) -> int:
    try:
        return resource.prlimit(pid, RLIMIT_LOCKS)[0]
    except PermissionError:  # It is another user's process, as after sudo.
        limit = Path(f"/proc/{pid}/limits").read_text().partition("Max file locks")[2].split()[:1]
        return int(limit[0]) if limit and limit[0].isdecimal() else -1


def _has_ended(pid: int) -> bool:
    state = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in b"ZX" and len(os.listdir(f"/proc/{pid}/task")) == 1


def marked(marks: range) -> list[int]:
    """The living processes that have one of these marks."""
    if sys.platform != "linux":
        return []
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if _mark_on(pid) in marks and not _has_ended(pid):
                found.append(pid)
    return found


def _send(pids: Iterable[int], marks: range, *signals: int) -> None:
    import psutil

    for pid in pids:
        with suppress(OSError, psutil.Error):
            process = psutil.Process(pid)  # It refuses to signal a pid that has changed hands since.
            if _mark_on(pid) in marks:
                for number in signals:
                    process.send_signal(number)


async def _await_end(marks: range, seconds: float, meanwhile: Callable[[list[int]], None] | None = None) -> list[int]:
    """Waits up to `seconds` for the marked processes to end, and returns those that are left."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while (left := marked(marks)) and loop.time() < deadline:
        if meanwhile:
            meanwhile(left)
        await asyncio.sleep(_POLL_SECONDS)
    return left


async def end_marked(marks: range) -> list[int]:
    """Sends SIGTERM to the marked processes, and SIGKILL after a grace. Returns those that are left.

    A command that must not be cut short has an odd mark, and is only waited for.
    """
    found = marked(marks)
    if not found:
        return []
    stoppable = marks[marks.start % 2 :: 2]
    _send(found, stoppable, signal.SIGTERM, signal.SIGCONT)
    await _await_end(stoppable, GRACE_SECONDS)
    unkillable = await _await_end(stoppable, KILL_SECONDS, lambda left: _send(left, stoppable, signal.SIGKILL))
    return await _await_end(marks, 0 if unkillable else _FINISHING_SECONDS)
