"""The other end of `sandrun stop`: a process that works on a run sends itself SIGTERM when it is asked to."""

import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from sandrun.records.stop_requests import OBEYED, STOP_NOW, StopRequests
from sandrun.records.store import RunFolder

_POLL_SECONDS = 0.25


class Stoppable:
    """A run that cannot write to its folder goes on without it, and says what is wrong in its own way."""

    def __init__(self, is_ending: Callable[[], object], on_request: Callable[[], None] = lambda: None) -> None:
        self._is_ending, self._on_request = is_ending, on_request
        self._requests: StopRequests | None = None

    @property
    def is_asked(self) -> bool:
        return bool(self._requests and self._requests.read())

    def attend(self, folder: RunFolder, lifeline: int | None = None) -> None:
        """Takes requests until the process ends. A runner under a harness passes its `lifeline`."""
        if self._requests:
            return
        with suppress(OSError):
            self._requests = requests = StopRequests(folder)
            requests.hold()
            if lifeline is None:
                requests.wake_at_each()
                threading.Thread(target=self._obey, args=[requests], daemon=True).start()
            else:
                threading.Thread(target=self._obey_once_orphaned, args=[requests, lifeline], daemon=True).start()

    def _obey_once_orphaned(self, requests: StopRequests, lifeline: int) -> None:
        """The harness takes the requests and passes its signals on, for as long as it lives.

        Its death already ends the runner as a first signal does, so only `--now` is left to act on.
        """
        select.select([lifeline], [], [])
        requests.wake_at_each()
        self._obey(requests, has_signalled=True)

    def _obey(self, requests: StopRequests, has_signalled: bool = False) -> None:
        has_hurried = False
        while True:
            with suppress(OSError, MemoryError):  # A runaway template may have used up the allowance for a moment.
                time.sleep(_POLL_SECONDS)
                if not (entries := requests.read()) or entries.endswith(OBEYED):
                    continue
                with suppress(OSError):
                    requests.add(OBEYED)
                if not (has_signalled or self._is_ending()):
                    has_signalled = True
                    _terminate_self()
                elif STOP_NOW in entries and self._is_ending() and not has_hurried:
                    has_hurried = True  # A second signal skips the grace and `finally`.
                    _terminate_self()
                self._on_request()


def _terminate_self() -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
