"""What tells a run to end: a signal, or `sandrun stop`, which the run turns into a signal to itself."""

import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandrun.records.stop_requests import ACKNOWLEDGED, STOP_NOW, StopRequests
from sandrun.records.store import RunFolder


def ending_signals() -> list[signal.Signals]:
    """Returns the signals that end a run. The runner and the harness above it must agree on them."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal is meant to change nothing.
        signals.append(signal.SIGHUP)
    return signals


_POLL_SECONDS = 0.25


class Stoppable:
    """The other end of `sandrun stop`: a thread that sends this process SIGTERM when it is asked to.

    A run that cannot write to its folder goes on without this, and says what is wrong in its own way.
    """

    def __init__(self, is_ending: Callable[[], object], on_request: Callable[[], None] = lambda: None) -> None:
        self._is_ending = is_ending
        self._on_request = on_request
        self._requests: StopRequests | None = None

    @property
    def is_asked(self) -> bool:
        return bool(self._requests and self._requests.read())

    def listen(self, folder: RunFolder, lifeline: int | None = None) -> None:
        """Takes requests until the process ends. A runner under a harness passes its `lifeline`."""
        if self._requests:
            return
        with suppress(OSError):
            self._requests = requests = StopRequests(folder)
            requests.hold()
            if lifeline is None:
                requests.wake_at_each()
                threading.Thread(target=self._take_requests, args=[requests], daemon=True).start()
            else:
                threading.Thread(
                    target=self._take_requests_once_orphaned, args=[requests, lifeline], daemon=True
                ).start()

    def _take_requests_once_orphaned(self, requests: StopRequests, lifeline: int) -> None:
        """The harness takes the requests and passes its signals on, for as long as it lives.

        Its death already ends the runner as a first signal does, so only `--now` is left to act on.
        """
        select.select([lifeline], [], [])
        requests.wake_at_each()
        self._take_requests(requests, has_signalled=True)

    def _take_requests(self, requests: StopRequests, has_signalled: bool = False) -> None:
        has_hurried = False
        while True:
            with suppress(OSError, MemoryError):  # A runaway template may have used up the allowance for a moment.
                time.sleep(_POLL_SECONDS)
                entries = requests.read()
                if not entries or entries.endswith(ACKNOWLEDGED):
                    continue
                with suppress(OSError):
                    requests.add(ACKNOWLEDGED)
                if not (has_signalled or self._is_ending()):
                    has_signalled = True
                    _terminate_self()
                elif STOP_NOW in entries and self._is_ending() and not has_hurried:
                    has_hurried = True  # A second signal skips the grace and `finally`.
                    _terminate_self()
                self._on_request()


def _terminate_self() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
