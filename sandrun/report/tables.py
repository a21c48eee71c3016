"""`runs` and `stats`, and the table that they and `show` print with."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from sandrun.durations import format_duration
from sandrun.records.state import RunState
from sandrun.records.stats import NodeStats
from sandrun.report.result import usage_json
from sandrun.report.terminal import inert, one_line, put_styled, uses_colour

_STYLES = {"succeeded": "green", "failed": "red", "crashed": "red", "running": "cyan", "interrupted": "yellow"}


def put_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*headings, box=None, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(inert(one_line(cell)), _STYLES.get(cell, "")) for cell in row))
    # Only a terminal has a width to wrap at.
    console = Console(width=None if os.isatty(1) else 1000, color_system="standard" if uses_colour(1) else None)
    with console.capture() as captured:
        console.print(table)
    put_styled(f"{line.rstrip()}\n" for line in captured.get().splitlines())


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
        "failed_node": finished and finished.error and finished.error.node,
        "usage": usage_json(state.usage),
    }


def put_runs(states: Iterable[RunState]) -> None:
    def row(state: RunState) -> list[str]:
        run = run_json(state)
        took = "" if run["seconds"] is None else format_duration(run["seconds"])
        started = local_time(state.created.time)
        return [
            run["run_id"],
            run["workflow"],
            run["status"],
            started,
            took,
            str(run["attempts"]),
            run["failed_node"] or "",
        ]

    put_table(["RUN", "WORKFLOW", "STATUS", "STARTED", "TOOK", "TRIES", "FAILED AT"], map(row, states))


def put_stats(stats: Mapping[str, NodeStats]) -> None:
    rows = (
        [node, str(each.count), f"{each.failure_rate:.0%}", *map(format_duration, (each.p50, each.p95, each.p99))]
        for node, each in stats.items()
    )
    put_table(["NODE", "COUNT", "FAILED", "P50", "P95", "P99"], rows)
