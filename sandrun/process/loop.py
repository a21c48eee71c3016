"""The runner's event loop, and waiting on it for a file's lock, or for clean-up that a cancellation must not cut short.

The loop's time stands still while the process is suspended, and with it every timeout on that loop.
"""

import asyncio
import fcntl
import math
import selectors
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from sandrun.disk import try_lock

T = TypeVar("T")

_SHORTEST_NAP_SECONDS = 0.1
_LONGEST_NAP_SECONDS = 0.5
_LATENESS_SECONDS = 0.15
_LOCK_POLL_SECONDS = 0.01


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)


async def outlast_cancellation(work: "asyncio.Future[T]") -> T:
    """Waits until `work` is done. A cancellation that comes meanwhile is raised only then."""
    cancellation = None
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        cause = None if work.cancelled() else work.exception()
        raise cancellation from cause
    return work.result()


async def await_lock(descriptor: int, seconds: float = math.inf, mode: int = fcntl.LOCK_EX) -> bool:
    """Takes a file's lock once it is free. Returns False if `seconds` of the loop's time pass first."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    while not try_lock(descriptor, mode):
        if loop.time() > deadline:
            return False
        await asyncio.sleep(_LOCK_POLL_SECONDS)
    return True


class _NappingSelector(selectors.DefaultSelector):
    """Waits in naps. A suspension within one goes unseen, so they get shorter as a timer comes near."""

    nap = _SHORTEST_NAP_SECONDS
    work_before_nap = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            timeout = math.inf
        self.nap = max(_SHORTEST_NAP_SECONDS, min(timeout / 4, _LONGEST_NAP_SECONDS))
        self.work_before_nap = time.process_time()
        return super().select(min(timeout, self.nap))


class _Loop(asyncio.SelectorEventLoop):
    """An event loop whose time leaves out suspensions.

    Nothing announces SIGSTOP or a freeze, so any gap that neither a nap nor work explains counts as one.
    """

    def __init__(self) -> None:
        self._last_reading = time.monotonic()
        self._suspended = 0.0
        self._naps = _NappingSelector()
        super().__init__(self._naps)

    def time(self) -> float:
        now = time.monotonic()
        overslept = now - self._last_reading - self._naps.nap
        if overslept > _LATENESS_SECONDS:
            work = time.process_time() - self._naps.work_before_nap
            self._suspended += max(0.0, overslept - work)
        self._last_reading = now
        return now - self._suspended
