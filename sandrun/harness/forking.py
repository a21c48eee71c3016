"""A child that is a copy of this process, and so has its imports done."""

import os
from collections.abc import Callable
from typing import NoReturn


class ForkedChild:
    """Like a `Popen` in a session of its own, with stdout piped. Make it before any thread or signal handler."""

    def __init__(self, main: Callable[[], NoReturn]) -> None:
        ours, theirs = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setsid()
                os.dup2(theirs, 1)
                os.close(theirs)
                os.close(ours)
                main()
            finally:
                os._exit(1)
        os.close(theirs)
        self.stdout = open(ours, "rb")  # noqa: SIM115
        self._has_ended = False

    def send_signal(self, number: int) -> None:
        if not self._has_ended:
            os.kill(self.pid, number)

    def wait(self) -> int:
        """Call it once stdout has ended. From then on the pid may be another process's."""
        self._has_ended = True
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
