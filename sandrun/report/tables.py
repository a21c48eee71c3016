"""`runs` and `stats`, and the table that they and `show` print with."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import starmap
from typing import Any

from sandrun.durations import format_duration
from sandrun.records.state import RunState
from sandrun.records.stats import NodeStats
from sandrun.report.inert import defusing, one_line
from sandrun.report.result import usage_json
from sandrun.report.terminal import Colour, coloured, put_styled
from sandrun.report.words import describe_cost

_LONGEST_CELL = 400
_COLOURS: dict[str, Colour] = {
    "succeeded": "green",
    "failed": "red",
    "crashed": "red",
    "interrupted": "yellow",
    "waiting": "yellow",
}


def put_table(headings: Sequence[str], rows: Iterable[Sequence[str]], leads: Sequence[str] = ()) -> None:
    """No cell is folded, so each can be copied. `leads` indent the rows of a tree."""
    from rich.cells import cell_len

    table = [list(headings), *([one_line(cell, _LONGEST_CELL) for cell in row] for row in rows)]
    for row, lead in zip(table[1:], leads, strict=False):
        row[0] = lead + row[0]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]

    def padded(cell: str, width: int) -> str:
        return coloured(cell, _COLOURS.get(cell), 1) + " " * (width - cell_len(cell))

    put_styled(defusing(["".join("  ".join(map(padded, row, widths)).rstrip() + "\n" for row in table)]))


def local_time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).strftime("%Y-%m-%d %H:%M:%S")


def run_json(state: RunState) -> dict[str, Any]:
    created = state.created
    finished = state.attempts[-1].finished if state.attempts else None
    return {
        "run_id": created.run_id,
        "workflow": created.workflow,
        "file": created.file,
        "directory": created.directory,
        "started": datetime.fromtimestamp(created.time, UTC).isoformat(timespec="seconds"),
        "status": state.status,
        "attempts": len(state.attempts),
        "seconds": finished and finished.seconds,
        "total_seconds": state.seconds,
        "failed_node": finished and finished.error and finished.error.node,
        "usage": usage_json(state.usage),
    }


def put_runs(states: Iterable[RunState]) -> None:
    def row(state: RunState) -> list[str]:
        run, started = run_json(state), local_time(state.created.time)
        took = format_duration(state.seconds) if state.attempts and state.status != "running" else ""
        tries, cost = str(run["attempts"]), describe_cost(state.usage)
        failed_at = state.attempts[-1].name_of(run["failed_node"]) if run["failed_node"] else ""
        return [run["run_id"], run["workflow"], run["status"], started, took, tries, cost, failed_at]

    put_table(["RUN", "WORKFLOW", "STATUS", "STARTED", "TOOK", "TRIES", "COST", "FAILED AT"], map(row, states))


def put_stats(stats: Mapping[str, NodeStats]) -> None:
    def row(node: str, each: NodeStats) -> list[str]:
        times = map(format_duration, (each.p50, each.p95, each.p99))
        costs = describe_cost(each.usage, each.count), describe_cost(each.usage)
        return [node, str(each.count), f"{each.failure_rate:.0%}", *times, *costs]

    put_table(["NODE", "COUNT", "FAILED", "P50", "P95", "P99", "MEAN COST", "TOTAL COST"], starmap(row, stats.items()))


def stats_json(stats: Mapping[str, NodeStats]) -> dict[str, Any]:
    return {node: vars(each) | {"usage": usage_json(each.usage)} for node, each in stats.items()}
