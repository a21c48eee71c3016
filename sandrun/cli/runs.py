from itertools import chain, islice
from typing import Annotated

from typer import Option

from sandrun.cli.flags import JsonFlag
from sandrun.cli.records import read_runs, warn
from sandrun.records.store import Store
from sandrun.report.result import put_json
from sandrun.report.tables import put_runs, run_json
from sandrun.report.terminal import say

_IN_A_TABLE = 20


def runs(
    json: JsonFlag = False,
    limit: Annotated[int | None, Option("--limit", "-n", min=1, metavar="N", help="Only the newest N.")] = None,
    every: Annotated[bool, Option("--all", help=f"All of them, and not the newest {_IN_A_TABLE}.")] = False,
) -> None:
    """List the recorded runs, newest first.

    \b
    Example:
      sandrun runs -n 5
    """
    folders = Store().newest_first(on_damage=warn)
    states = islice(read_runs(folders), limit or (None if json or every else _IN_A_TABLE))
    if json:
        put_json([run_json(state) for state in states])
    elif first := next(states, None):
        put_runs(chain([first], states))
        if not limit and next(folders, None):
            say("There are older runs; --all lists them.", "dim")
    else:
        say("No runs are recorded yet.")
