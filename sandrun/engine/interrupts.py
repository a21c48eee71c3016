"""SIGINT, SIGTERM and SIGHUP during an attempt, and the death of the harness above it."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandrun.outlets import OUTLETS
from sandrun.signals import ending_signals


class Interrupts:
    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self.on_first: Callable[[signal.Signals], None] = lambda _: None
        self.on_second: Callable[[], None] = lambda: None

    @contextmanager
    def catching(self, lifeline: int | None) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        caught = ending_signals()
        for number in caught:
            loop.add_signal_handler(number, self._receive, number)
        if lifeline is not None:
            loop.add_reader(lifeline, self._lose_harness, lifeline)
        try:
            yield
        finally:
            for number in caught:
                loop.remove_signal_handler(number)
                signal.signal(number, signal.SIG_DFL)

    def _receive(self, number: signal.Signals) -> None:
        if self.received is None:
            self.received = number
            OUTLETS.note_interruption()
            self.on_first(number)
        elif number != signal.SIGHUP:  # A closing terminal and its shell each send one.
            self.on_second()

    def _lose_harness(self, lifeline: int) -> None:
        asyncio.get_running_loop().remove_reader(lifeline)
        if self.received is None:
            self._receive(signal.SIGTERM)
