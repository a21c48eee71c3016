"""What the runner and the guardian's processes agree on.

Runner to guardian: KEEPER with a keeper's socket, or HOLD with a descriptor to keep open.
Guardian to runner: KEEPER, as a receipt for each such socket.
Runner to keeper: START with stdin, stdout and stderr, then a length and a marshalled request; later END or KILL.
Keeper to runner: lines of `errno N`, `exit N` or `survivors PID...`; then `free`, once the tree is gone.
For a container there are also `unfinished STATUS` and `unremoved`.

The guardian loads this module, so it imports nothing else of sandrun.
"""

import os
from contextlib import suppress

KEEPER = b"n"
HOLD = b"h"
START = b"s"
END = b"e"
KILL = b"k"
LENGTH_BYTES = 8

GRACE_SECONDS = 3.0
"""How long a command has between SIGTERM and SIGKILL."""
KILL_SECONDS = 5.0
"""How long to keep at a process that SIGKILL does not end, such as one that became another user."""
ENGINE_SECONDS = 60.0
"""How long one step of a busy container engine may take."""
RLIMIT_LOCKS = 10
"""Linux's number for the limit that carries a command's mark; see marks.py."""

# These are the files in the folder of a command whose work is delegated to an engine.
SCRIPT = "script"
STATUS = "status"


def remove_files(folder: str) -> None:
    """Removes the folder of a delegated command."""
    for name in (SCRIPT, STATUS):
        with suppress(OSError):
            os.unlink(os.path.join(folder, name))
    with suppress(OSError):
        os.rmdir(folder)


class Companion:
    """Work that a keeper does from before its command starts until the tree is gone, even if the runner is killed."""

    def start(self) -> None:
        """Runs before the command. An OSError from here keeps the command from starting."""

    def step(self) -> float | None:
        """Does the work that is due. Returns the most seconds until the next step, or None to ask for none.

        Any signal brings the next step forward.
        """
        return None

    def is_at_risk(self) -> bool:
        """Whether ending the command just now would do harm. It then gets a few seconds more."""
        return False

    def stop(self) -> None:
        """Runs once the command's tree is gone."""
