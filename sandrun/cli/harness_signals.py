"""The signal handlers of `sandrun retry` and `sandrun wait`."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandrun.cli.signals import ending_signals
from sandrun.harness.pausing import Sleeper
from sandrun.outlets import OUTLETS
from sandrun.report.terminal import never_waiting


@contextmanager
def catching_signals(sleeper: Sleeper, pass_on: Callable[[int], None] = lambda _: None) -> Iterator[None]:
    """Inside it, a signal that tells us to end is noted in `sleeper`, and wakes it."""

    def note(number: int, _: object) -> None:
        sleeper.received = sleeper.received or number
        OUTLETS.note_interruption()
        pass_on(number)

    signal.set_wakeup_fd(sleeper.wakeup)
    caught = ending_signals()
    for number in caught:
        signal.signal(number, note)
    with never_waiting():
        yield
    for number in caught:
        signal.signal(number, signal.SIG_DFL)


def suspend_child_too(pass_on: Callable[[int], None]) -> None:
    """Ctrl-Z does not reach the child's session, where SIGTSTP would be ignored as well."""

    def suspend(*_: object) -> None:
        pass_on(signal.SIGSTOP)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, suspend)
        pass_on(signal.SIGCONT)

    if signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, suspend)
