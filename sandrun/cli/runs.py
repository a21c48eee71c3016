from itertools import chain, islice
from typing import Annotated

import typer

from sandrun.cli.flags import JsonFlag
from sandrun.report.terminal import say


def runs(
    json: JsonFlag = False,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, metavar="N", help="Only the newest N.")] = None,
) -> None:
    """List the recorded runs, newest first.

    \b
    Example:
      sandrun runs -n 5
    """
    from sandrun.cli.records import read_runs
    from sandrun.report.result import put_json
    from sandrun.report.tables import put_runs, run_json

    states = islice(read_runs(), limit)
    if json:
        put_json([run_json(state) for state in states])
    elif first := next(states, None):
        put_runs(chain([first], states))
    else:
        say("No runs are recorded yet.")
