"""`runs` and `stats`, and the table that they and `show` print with."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from itertools import starmap
from typing import Any

from sandrun.durations import format_duration
from sandrun.records.state import RunState
from sandrun.records.stats import NodeStats
from sandrun.report.inert import defusing, one_line
from sandrun.report.terminal import Colour, coloured, put_styled, uses_colour
from sandrun.report.words import describe_cost, usage_json

_LONGEST_CELL = 400
_COLOURS: dict[str, Colour] = {
    "succeeded": "green",
    "failed": "red",
    "crashed": "red",
    "interrupted": "yellow",
    "waiting": "yellow",
    "parked": "red",
}


def put_table(headings: Sequence[str], rows: Iterable[Sequence[str]], leads: Sequence[str] = ()) -> None:
    put_styled(defusing(["".join(f"{line}\n" for line in table_lines(headings, rows, leads, is_coloured=True))]))


def table_lines(
    headings: Sequence[str], rows: Iterable[Sequence[str]], leads: Sequence[str] = (), is_coloured: bool = False
) -> list[str]:
    """No cell is folded, so each can be copied. `leads` indent the rows of a tree. Colour is for stdout."""
    columns = [_plain(column) for column in zip(headings, *rows, strict=True)]
    for number, lead in enumerate(leads, 1):
        columns[0][number] = lead + columns[0][number]
    padded = [_padded(column, is_coloured and uses_colour(1)) for column in columns]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _plain(column: Sequence[str]) -> list[str]:
    """One look at a whole column is far quicker than one at each cell."""
    if "".join(column).isprintable() and max(map(len, column)) <= _LONGEST_CELL:
        return list(column)
    return [one_line(cell, _LONGEST_CELL) for cell in column]


def _padded(column: list[str], is_coloured: bool) -> list[str]:
    if "".join(column).isascii():
        widths = list(map(len, column))
    else:
        from rich.cells import cell_len

        widths = list(map(cell_len, column))
    if is_coloured:
        column = [coloured(cell, _COLOURS.get(cell), 1) for cell in column]
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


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
