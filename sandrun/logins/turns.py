"""Of the calls that start while a login is due, one goes first and renews it. The others then find it fresh.

Only claude waits for another process that is renewing. The other CLIs would all spend the one token, and fail.
"""

import asyncio
import fcntl
import math
import os
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from sandrun.disk import try_lock
from sandrun.logins.keeping import POLL_SECONDS_IF_DUE, RENEWAL_SECONDS, DueLogin, recover_copies
from sandrun.logins.tokens import due_tokens, read_login
from sandrun.process.loop import await_lock
from sandrun.process.spawn import Command

_no_turns_until: dict[str, float] = {}
"""The tokens that have had their turn. One that is still due is not in use, and must not delay call after call."""


def taking_turns(command: Command, file: Path, entries: list[str], copies: Path) -> Command:
    """Makes the command wait for its turn if a login is due, which means that its token has expired or soon will.

    `entries` names the subscriptions in the login `file`, and `copies` is the folder of the sandboxes' copies.
    The command's keeper is also told not to end the CLI in the middle of a renewal.
    """
    is_due = bool(_due(file, entries))
    if is_due:
        command = command.beside_also(partial(_turn, file, entries, copies))
    return command.accompanied_by(DueLogin, str(file), entries, is_due)


def _due(file: Path, entries: list[str]) -> dict[str, float]:
    """Returns the tokens that are due and have not had their turn, each with its expiry."""
    due = due_tokens(read_login(file), entries)
    return {token: expiry for token, expiry in due.items() if _no_turns_until.get(token, 0) <= time.time()}


def _stop_waiting_for(due: dict[str, float]) -> None:
    """Notes that these tokens have had their turn, so that no later call waits for them.

    A token that has not expired yet gets one more turn when it does, as some CLIs renew only then.
    """
    for token, expiry in due.items():
        has_expired = expiry <= time.time()
        _no_turns_until[token] = math.inf if has_expired else expiry


@asynccontextmanager
async def _turn(file: Path, entries: list[str], copies: Path) -> AsyncIterator[None]:
    """Takes the turn, or waits for the call that has it. A turn ends once the login is renewed, or its time is up.

    The turn is a lock on the login's folder, so it holds across runs and leaves no file there.
    """
    recover_copies(copies)
    due = _due(file, entries)
    with ExitStack() as turn:
        if due and await _take_or_await_turn(file.parent, turn):
            ending = asyncio.create_task(_end_once_renewed(file, entries, due, turn))
            turn.callback(ending.cancel)
        else:
            turn.close()
            _stop_waiting_for(due)
        yield


async def _take_or_await_turn(folder: Path, turn: ExitStack) -> bool:
    """Returns True if this call goes first. Otherwise it waits until the first has had its turn."""
    with suppress(OSError):  # NFS locks no folder.
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        turn.callback(os.close, lock)
        if try_lock(lock):
            return True
        await await_lock(lock, RENEWAL_SECONDS, fcntl.LOCK_SH)
    return False


async def _end_once_renewed(file: Path, entries: list[str], due: dict[str, float], turn: ExitStack) -> None:
    deadline = time.monotonic() + RENEWAL_SECONDS
    while _due(file, entries) == due and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS_IF_DUE)
    _stop_waiting_for(due)
    turn.close()
