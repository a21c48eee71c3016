"""Both ends of `sandrun stop`.

The command adds a request to the run's folder, and waits. In each process of the run, a `Stoppable` turns the request
into a signal to that process itself.
"""

import os
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

from sandrun.cli.exits import FAILED, SUCCEEDED
from sandrun.cli.flags import RunArgument
from sandrun.records.side_files import ACKNOWLEDGED, STOP, STOP_NOW, StopRequests, is_attended, waits_file
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store, directory_tag
from sandrun.report.terminal import say
from sandrun.text import some

_HANDOVER_SECONDS = 3
"""How long a shell loop may take from the end of `run` to the start of `wait`, or back."""
_QUIET_SECONDS = 1
_ASKING_SECONDS = 0.05
_ENDINGS = {"interrupted": "was interrupted", "waiting": "waits for an answer"}


def stop(
    run: RunArgument,
    now: Annotated[bool, Option("--now", help="Skip the grace and `finally`, as a second signal does.")] = False,
) -> int:
    """End a live run, and its `retry` or `wait`, as SIGTERM does. Wait until it has ended.

    \b
    Examples:
      sandrun stop last
      sandrun stop 0f3a9c --now
    """
    store = Store()
    folder = store.find(run, only_nearby=True)
    was_acknowledged = _ask_until_ended(folder, STOP_NOW if now else STOP)
    state = folder.read()
    if state.status == "running" and not was_acknowledged:
        fix = "an earlier sandrun may have started it; send that SIGTERM"
        say(f"error: run {folder.id} is running, but takes no request to stop; {fix}", "red")
        return FAILED
    say(_ending(state, was_acknowledged))
    if run == "last" and not was_acknowledged:
        here = store.newest_first(directory_tag(os.getcwd()))
        others = [each.id for each in here if is_attended(each.path)]
        if others:
            say(f"Still running in this directory: {some(others)}", "yellow")
    return SUCCEEDED


def _ask_until_ended(folder: RunFolder, request: bytes) -> bool:
    """Asks the run to stop until it has ended, and returns whether a process took the request.

    The request is repeated for a process that joins late or is suspended again.
    """
    requests = None
    has_said_so = False
    began = last_seen = time.monotonic()
    while True:
        if is_attended(folder.path):
            last_seen = time.monotonic()
            requests = requests or StopRequests(folder.path)
            requests.add(request)
            if last_seen - began > _QUIET_SECONDS and not has_said_so:
                has_said_so = True
                line = f"waiting for run {folder.id} to end"
                if request == STOP:
                    line += "; --now skips the grace and `finally`"
                say(line)
        elif requests and ACKNOWLEDGED in requests.read():
            return True
        elif time.monotonic() - last_seen > _HANDOVER_SECONDS or not (folder.is_live() or _may_go_on(folder)):
            return False
        time.sleep(_ASKING_SECONDS)


def _may_go_on(folder: RunFolder) -> bool:
    """Tells whether a shell loop may be between two commands: a failed run and `wait`, or `wait` and the next run."""
    if _was_just_written(folder.journal):
        return folder.read().status in ("failed", "running")
    return _was_just_written(waits_file(folder.path))


def _was_just_written(file: Path) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - file.stat().st_mtime < _HANDOVER_SECONDS
    return False


def _ending(state: RunState, was_acknowledged: bool) -> str:
    run_id = state.created.run_id
    status = state.status
    how = f"attempt {len(state.attempts) or 1} {_ENDINGS.get(status, status)}"
    if not was_acknowledged:
        return f"Run {run_id} is not running: {how}."
    if status == "succeeded":
        return f"Run {run_id} succeeded before it could be stopped."
    stopped = "stopped"
    if status == "failed":
        stopped += " between attempts"
    return f"Run {run_id} is {stopped}: {how}. To go on: sandrun resume {run_id}"


_LISTENING_SECONDS = 0.25


class Stoppable:
    """The other end of `sandrun stop`: a thread that sends this process SIGTERM when it is asked to.

    A run that cannot write to its folder goes on without this, and says what is wrong in its own way.
    """

    def __init__(self, is_ending: Callable[[], object], on_request: Callable[[], None] = lambda: None) -> None:
        """`is_ending` tells whether the process has had a signal. `on_request` is called after each request."""
        self._is_ending = is_ending
        self._on_request = on_request
        self._requests: StopRequests | None = None

    @property
    def is_asked(self) -> bool:
        return bool(self._requests and self._requests.read())

    def listen(self, folder: RunFolder, lifeline: int | None = None) -> None:
        """Takes requests until the process ends. `lifeline` is a runner's connection to its harness, if it has one."""
        if self._requests:
            return
        with suppress(OSError):
            self._requests = requests = StopRequests(folder.path)
            requests.hold()
            if lifeline is None:
                requests.wake_at_each()
                threading.Thread(target=self._take_requests, args=[requests], daemon=True).start()
            else:
                threading.Thread(
                    target=self._take_requests_once_orphaned, args=[requests, lifeline], daemon=True
                ).start()

    def _take_requests_once_orphaned(self, requests: StopRequests, lifeline: int) -> None:
        """Waits for the harness to die, and then takes the requests. Until then, the harness passes them on as signals.

        Its death already ends the runner as a first signal does, so only `--now` is left to act on.
        """
        select.select([lifeline], [], [])
        requests.wake_at_each()
        self._take_requests(requests, has_signalled=True)

    def _take_requests(self, requests: StopRequests, has_signalled: bool = False) -> None:
        has_hurried = False
        while True:
            with suppress(OSError, MemoryError):  # A runaway template may have used up the allowance for a moment.
                time.sleep(_LISTENING_SECONDS)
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
