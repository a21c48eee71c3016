"""An event loop whose time stands still while the process is suspended, and with it every timeout on that loop."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_TICK_SECONDS = 0.1
_LONGEST_GAP_SECONDS = 0.25


class _Loop(asyncio.SelectorEventLoop):
    """Nothing announces SIGSTOP or a frozen container. The loop ticks, so a long gap in which it did no work is one."""

    def __init__(self) -> None:
        self._last_reading, self._work_at_tick = time.monotonic(), time.process_time()
        self._suspended = 0.0
        super().__init__()
        self._tick()

    def _tick(self) -> None:
        self.call_later(_TICK_SECONDS, self._tick)
        self._work_at_tick = time.process_time()

    def time(self) -> float:
        now = time.monotonic()
        if (gap := now - self._last_reading) > _LONGEST_GAP_SECONDS:
            work = time.process_time() - self._work_at_tick
            self._suspended += max(0.0, gap - work - _TICK_SECONDS)
        self._last_reading = now
        return now - self._suspended


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=_Loop) as runner:
        return runner.run(main)
