"""How the program ends: its exit codes, the signals that end it, and what it does about an error on the way out."""

import os
import signal
import sys
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NoReturn

from sandrun.masking import Masker
from sandrun.report.terminal import OutputLost, on_github_actions

SUCCEEDED, FAILED, REFUSED, WAITING = 0, 1, 2, 3

SECRETS = Masker()
"""All that this process knows to be secret, so that an error from anywhere can be masked."""


def ending_signals() -> list[signal.Signals]:
    """Returns the signals that end a run. The runner and the harness above it must agree on them."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal is meant to change nothing.
        signals.append(signal.SIGHUP)
    return signals


def annotate_on_github(kind: str, message: str) -> None:
    """Shows an error, which is masked already, on the page of a GitHub Actions job. Elsewhere it does nothing."""
    if on_github_actions():
        from sandrun.report.github import annotate

        annotate(kind, message)


def printing_result(code: int) -> AbstractContextManager[None]:
    """Returns a context in which to print the result, which ignores a lost stdout unless `code` is a success.

    So a result that cannot be printed spoils a success, but changes no other ending, such as a hangup's.
    """
    if code == SUCCEEDED:
        return nullcontext()
    return suppress(OutputLost)


def leave(code: int) -> NoReturn:
    """Exit with `code`; or if it is negative, die of that signal, since only then does bash leave a loop."""
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        # The first process of a container is not ended by its own signals.
        code = 128 - code
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with suppress(OSError):
            stream.flush()
    os._exit(code)  # Everything is closed by now, and taking the interpreter apart would add a tenth to a short run.
