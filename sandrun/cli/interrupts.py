"""SIGINT, SIGTERM and SIGHUP during an attempt, and the death of the harness above it."""

import asyncio
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from sandrun.cli.signals import ending_signals
from sandrun.engine.attempt import AttemptRunner
from sandrun.outlets import OUTLETS


@contextmanager
def interrupting(runner: AttemptRunner, lifeline: int | None) -> Iterator[None]:
    """`lifeline` is a socket from the harness, which closes if the harness dies."""

    def receive(number: signal.Signals) -> None:
        if runner.signal is None:
            OUTLETS.note_interruption()
            runner.interrupt(number)
        elif number != signal.SIGHUP:  # A closing terminal and its shell each send one.
            runner.hurry()

    def lose_harness(lifeline: int) -> None:
        loop.remove_reader(lifeline)
        if runner.signal is None:
            receive(signal.SIGTERM)

    if lifeline is not None and select.select([lifeline], [], [], 0)[0]:
        signal.raise_signal(signal.SIGTERM)  # It died while we got ready. Nothing is recorded, so nothing needs ending.
    loop, caught = asyncio.get_running_loop(), ending_signals()
    for number in caught:
        loop.add_signal_handler(number, receive, number)
    if lifeline is not None:
        loop.add_reader(lifeline, lose_harness, lifeline)
    try:
        yield
    finally:
        if lifeline is not None:
            loop.remove_reader(lifeline)
        for number in caught:
            loop.remove_signal_handler(number)
            signal.signal(number, signal.SIG_DFL)
