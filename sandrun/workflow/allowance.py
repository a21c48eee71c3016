"""The time and memory that one template may use. While it renders, no clock can ring and no signal is acted on."""

import gc
import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TypeVar

from sandrun import limits

T = TypeVar("T")


class _OutOfTime(BaseException):
    """No `except Exception` in a filter may swallow it."""


def _stop(*_: object) -> None:
    raise _OutOfTime


@cache
def _memory_figures() -> int | None:
    with suppress(OSError):
        return os.open("/proc/self/statm", os.O_RDONLY)
    return None


def _lowered(soft: int) -> int:
    if (figures := _memory_figures()) is None:
        return soft
    allowed = int(os.pread(figures, 256, 0).split()[5]) * resource.getpagesize() + limits.TEMPLATE_MEMORY_BYTES
    return allowed if soft == resource.RLIM_INFINITY else min(soft, allowed)


def within_allowance(render: Callable[[], T]) -> T:
    """Raises ValueError past a limit. The system refuses the memory, so no filter or method has to be foreseen."""
    soft, hard = usual = resource.getrlimit(resource.RLIMIT_DATA)
    signal.signal(signal.SIGVTALRM, _stop)
    try:
        try:
            if (lowered := _lowered(soft)) != soft:
                resource.setrlimit(resource.RLIMIT_DATA, (lowered, hard))
            signal.setitimer(signal.ITIMER_VIRTUAL, limits.TEMPLATE_SECONDS, 0.1)
            return render()
        finally:
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            finally:
                resource.setrlimit(resource.RLIMIT_DATA, usual)
    except _OutOfTime:
        limit = f"{limits.TEMPLATE_SECONDS}s of work"
    except MemoryError:
        limit = f"{limits.in_mib(limits.TEMPLATE_MEMORY_BYTES)} of memory"
    # Out here the error holds on to none of the template's values, and the next template does not add to them.
    gc.collect()
    raise ValueError(f"it passes the limit of {limit}")
