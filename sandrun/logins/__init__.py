"""Keeps the user logged in while agent CLIs renew a subscription's tokens.

A refresh token works once. Whoever spends it gets the next one, and a second spender is refused. So the calls that find
a login due take turns (`turns.py`), and a renewal in a sandbox is carried to the user's own file (`keeping.py`). Only
the CLIs talk to a token service.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.logins.tokens import read_login, tokens_in

if TYPE_CHECKING:  # A keeper loads this package too, and needs neither.
    from sandrun.process.spawn import Command
    from sandrun.providers.cli_home import CliHome

COPIES_FOLDER = "logins"
"""The folder for sandboxes' copies of logins. It lies beside the runs, as no copy may be part of a record."""


def in_turn(command: "Command", cli_home: "CliHome", model: str | None, copies: Path) -> "Command":
    """Returns a CLI's command, made to wait its turn if the subscription that it uses is due for renewal.

    `copies` is the store's COPIES_FOLDER.
    """
    entries = cli_home.subscriptions_for(model)
    if not entries or not tokens_in(read_login(cli_home.logins[0])):
        return command
    from sandrun.logins.turns import taking_turns  # A call without a subscription needs no more of this package.

    return taking_turns(command, cli_home.logins[0], entries, copies)
