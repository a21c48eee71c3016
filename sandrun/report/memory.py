"""`items`: what is remembered of a backlog."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator
from functools import cache
from typing import Any

from sandrun.events import RESULT_FORMAT
from sandrun.execution_id import ExecutionId, node_of
from sandrun.records.memory import Memory, Row
from sandrun.report.tables import HEADINGS, describe_work, put_table, shortened
from sandrun.report.terminal import put_text
from sandrun.report.words import describe_cost, usage_json
from sandrun.text import plural

_MOST_FINISHED = 1000


def path_of(row: Row) -> str:
    return f"{_shown_backlog(row.backlog)}[{row.key}]"


@cache
def _shown_backlog(backlog: str) -> str:
    """Returns a backlog's id as it is shown. An enclosing item appears as its key, or else as its value's digest."""
    parsed = ExecutionId.parse(backlog)
    return parsed.node + "".join(f"[{item.key or item.name}]" for item in parsed.items)


def _state_now(memory: Memory, row: Row) -> str:
    """Returns the stored state, but "held" for an open item that is left to a run which is still live."""
    if row.state == "open" and memory.holder_of(row.state, row.run):
        return "held"
    return row.state


def memory_json(memory: Memory) -> dict[str, Any]:
    def item_json(row: Row) -> dict[str, Any]:
        entry = memory.entry_of(row)
        return {
            "node": node_of(row.backlog),
            "key": row.key,
            "path": path_of(row),
            "name": row.name,
            "state": _state_now(memory, row),
            "listed": entry.is_listed,
            "run_id": row.run,
            "failures": entry.progress.failures,
            "branch": row.branch,
            "commit": row.commit,
            "worktrees": _kept_folders(memory, row),
            "usage": usage_json(entry.usage),
            "note": row.note,
        }

    return {"format": RESULT_FORMAT, "memory": str(memory.file), "items": list(map(item_json, memory.rows()))}


def _kept_folders(memory: Memory, row: Row) -> list[str]:
    return [folder for folder, _ in memory.entry_of(row).progress.worktrees.values() if os.path.isdir(folder)]


def put_memory(memory: Memory, file: str) -> None:
    """Finished items come first, so that those which need a person are on the screen at the end."""
    rows, left_out = memory.rows_to_show(_MOST_FINISHED)
    if not rows:
        put_text(f"No item of {file} is remembered for this repository yet.")
        return
    has_one_backlog = len({row.backlog for row in rows}) == 1
    table = [
        [
            row.key if has_one_backlog else path_of(row),
            row.name,
            _state_now(memory, row),
            describe_work(row.branch, row.commit),
            describe_cost(memory.usage_in(row.usage)),
            shortened(row.note if row.is_listed or row.state == "skipped" else f"(no longer listed) {row.note}"),
        ]
        for row in rows
    ]
    put_table(["KEY", *HEADINGS[1:]], table)
    put_text("\n" + ", ".join(f"{count:,} {state}" for state, count in Counter(row[2] for row in table).items()))
    if left_out:
        put_text(f"Not shown: {plural(left_out, 'older finished item')}. --json lists them all.")
    parked = [(cells[0], row) for cells, row in zip(table, rows, strict=True) if row.state == "parked"]
    if parked := [(name, row) for name, row in parked if row.is_listed]:
        put_text("\n" + "\n".join(_ways_on(memory, parked, f"sandrun items {shlex.quote(file)}")))


def _ways_on(memory: Memory, parked: list[tuple[str, Row]], command: str) -> Iterator[str]:
    """Yields the lines that tell the user how to finish, reopen or skip a parked item."""
    folders = [f"  {name}: {folder}" for name, row in parked for folder in _kept_folders(memory, row)]
    if folders:
        yield "To finish a parked item by hand, edit the files in its worktree. The next run goes on from there."
        yield from folders
    example = shlex.quote(parked[0][0])
    yield f"To have it tried again:          {command} --reopen {example}"
    yield f"If it is settled some other way: {command} --skip {example}"
