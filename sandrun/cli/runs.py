"""`runs` and `stats`: a row for each run, and each node's failure rate, times and cost over a workflow's runs.

They read the records of many runs, and load no engine.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice, starmap
from typing import Annotated, Any

from typer import Option

from sandrun.cli.flags import FileArgument, JsonFlag
from sandrun.durations import format_duration
from sandrun.errors import RecordAccessError, UsageError
from sandrun.event_values import Usage
from sandrun.events import NodeFinished
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder, Store, file_tag
from sandrun.report.result import run_json
from sandrun.report.summary import put_json
from sandrun.report.tables import put_table
from sandrun.report.terminal import say, warn
from sandrun.report.words import describe_cost, local_time, usage_json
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
    most = limit
    if not (limit or json or every):
        most = _IN_A_TABLE
    states = islice(read_runs(folders), most)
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
    nodes = node_stats(read_runs(Store().newest_first(file_tag(path), warn)))
    if not nodes and not file.exists():
        raise UsageError(f"there is no file {file}, and no run of it is recorded")
    if json:
        put_json({"file": path, "nodes": stats_json(nodes)})
    elif nodes:
        put_stats(nodes)
    else:
        say(f"No runs of {file} are recorded yet.")


def read_runs(folders: Iterable[RunFolder]) -> Iterator[RunState]:
    """Yields each run's state. A damaged record gets a warning and is skipped."""
    for folder in folders:
        try:
            yield folder.read()
        except RecordAccessError as error:
            warn(str(error))


@dataclass(eq=False, repr=False)
class NodeStats:
    """The figures of one node's executions, over many runs."""

    count: int
    failures: int
    failure_rate: float
    p50: float
    p95: float
    p99: float
    usage: Usage
    """What all its calls used, and those of the nodes inside it, also the ones that were cancelled."""


def node_stats(runs: Iterable[RunState]) -> dict[str, NodeStats]:
    """Returns each node's figures, by id.

    The counts and times are of what a `timeout` is set around: each execution that really ran and came to its own end.
    """
    samples: dict[str, list[NodeFinished]] = {}
    usage: dict[str, Usage] = defaultdict(Usage)
    for run in runs:
        for attempt in run.attempts:
            for call in attempt.usage.values():
                payer: str | None = call.node
                while payer:
                    usage[payer] += call.usage
                    payer = attempt.started.nodes.get(payer)
            for node, executions in attempt.by_node().items():
                ended = (execution.finished for execution in executions if execution.finished)
                samples.setdefault(node, []).extend(filter(_is_sample, ended))
    return {node: _summarise(ended, usage[node]) for node, ended in samples.items() if ended}


def _is_sample(ended: NodeFinished) -> bool:
    return ended.status in ("succeeded", "failed") and not ended.reused and ended.kind not in ("for_each", "repeat")


def _summarise(ended: list[NodeFinished], usage: Usage) -> NodeStats:
    seconds = sorted(each.seconds for each in ended)
    failures = sum(each.status == "failed" for each in ended)
    p50, p95, p99 = (seconds[math.ceil(len(seconds) * percent / 100) - 1] for percent in (50, 95, 99))
    return NodeStats(len(ended), failures, failures / len(ended), p50, p95, p99, usage)


def put_runs(states: Iterable[RunState]) -> None:
    put_table(["RUN", "WORKFLOW", "STATUS", "STARTED", "TOOK", "TRIES", "COST", "FAILED AT"], map(_run_row, states))


def _run_row(state: RunState) -> list[str]:
    took = ""
    failed_at = ""
    last = state.last_attempt
    if last and state.status != "running":
        took = format_duration(state.seconds)
    if last and last.error:
        failed_at = last.name_of(last.error.node or "")
    created = state.created
    started = local_time(created.time)
    tries = str(len(state.attempts))
    return [created.run_id, created.workflow, state.status, started, took, tries, describe_cost(state.usage), failed_at]


def put_stats(stats: Mapping[str, NodeStats]) -> None:
    def row(node: str, each: NodeStats) -> list[str]:
        times = map(format_duration, (each.p50, each.p95, each.p99))
        costs = describe_cost(each.usage, each.count), describe_cost(each.usage)
        return [node, str(each.count), f"{each.failure_rate:.0%}", *times, *costs]

    put_table(["NODE", "COUNT", "FAILED", "P50", "P95", "P99", "MEAN COST", "TOTAL COST"], starmap(row, stats.items()))


def stats_json(stats: Mapping[str, NodeStats]) -> dict[str, Any]:
    return {node: vars(each) | {"usage": usage_json(each.usage)} for node, each in stats.items()}
