"""`runs` and `stats`: the commands that read the records of many runs. They load no engine."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Annotated

from typer import Option

from sandrun.cli.flags import FileArgument, JsonFlag
from sandrun.errors import RecordAccessError, UsageError
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store, file_mark
from sandrun.report.output import put_json
from sandrun.report.runs import node_stats, put_runs, put_stats, run_json, stats_json
from sandrun.report.terminal import say, warn
from sandrun.text import canonical_path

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


def stats(file: FileArgument, json: JsonFlag = False) -> None:
    """Print each node's failure rate, times and cost over past runs.

    \b
    Example:
      sandrun stats fix.yaml
    """
    path = str(canonical_path(file))
    nodes = node_stats(read_runs(Store().newest_first(file_mark(path), warn)))
    if not nodes and not file.exists():
        raise UsageError(f"there is no file {file}, and no run of it is recorded")
    if json:
        put_json({"file": path, "nodes": stats_json(nodes)})
    elif nodes:
        put_stats(nodes)
    else:
        say(f"No runs of {file} are recorded yet.")


def read_runs(folders: Iterable[RunFolder]) -> Iterator[RunState]:
    """One damaged record does not hide the others."""
    for folder in folders:
        try:
            yield folder.read()
        except RecordAccessError as error:
            warn(str(error))
