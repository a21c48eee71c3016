"""An event loop whose time stands still while the process is suspended, and with it every timeout on that loop."""

import asyncio
import math
import selectors
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.1, 0.5
_LATENESS_SECONDS = 0.15


class _NappingSelector(selectors.DefaultSelector):
    """Waits in naps. A suspension within one goes unseen, so they get shorter as a timer comes near."""

    nap, work_before_nap = _SHORTEST_NAP_SECONDS, 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        timeout = math.inf if timeout is None else timeout
        self.nap = max(_SHORTEST_NAP_SECONDS, min(timeout / 4, _LONGEST_NAP_SECONDS))
        self.work_before_nap = time.process_time()
        return super().select(min(timeout, self.nap))


class _Loop(asyncio.SelectorEventLoop):
    """Nothing announces SIGSTOP or a frozen container. A gap that neither a nap nor work explains is one."""

    def __init__(self) -> None:
        self._last_reading, self._suspended = time.monotonic(), 0.0
        self._naps = _NappingSelector()
        super().__init__(self._naps)

    def time(self) -> float:
        now = time.monotonic()
        if (overslept := now - self._last_reading - self._naps.nap) > _LATENESS_SECONDS:
            work = time.process_time() - self._naps.work_before_nap
            self._suspended += max(0.0, overslept - work)
        self._last_reading = now
        return now - self._suspended


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)
