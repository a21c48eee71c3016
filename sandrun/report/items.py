"""The table of a run's items, which leads its summary, `show` and the reports."""

from collections.abc import Iterator, Mapping
from typing import Any

from sandrun.events import Usage
from sandrun.records.items import ItemRow
from sandrun.records.state import Attempt, RunState
from sandrun.report.tables import table_lines
from sandrun.report.words import describe_cost, usage_json
from sandrun.text import plural

HEADINGS = ("ITEM", "NAME", "STATE", "WORK", "COST", "CAUSE OR LAST WORDS")
_WORST_FIRST = ("parked", "failed", "waiting", "failed but handled", "cancelled", "running", "open", "held")
_LONGEST_NOTE = 120
_SHORT_COMMIT = 10


def items_json(state: RunState, attempt: Attempt | None) -> list[dict[str, Any]]:
    """In the order of their lists."""
    return [_item_json(state, attempt, row) for row in attempt.items.by_key.values()] if attempt else []


def _item_json(state: RunState, attempt: Attempt, row: ItemRow) -> dict[str, Any]:
    item_state, execution = row.state, attempt.executions.get(row.path)
    if item_state in ("running", "open") and execution and execution.started and not execution.finished:
        if state.status_of(attempt) == "running":
            item_state = "running"
        elif not row.is_of_backlog:
            item_state = "cancelled"
    return {
        "node": row.node,
        "path": row.path,
        "name": row.label,
        "state": item_state,
        "branch": row.branch,
        "commit": row.commit,
        "usage": usage_json(attempt.items.usage_of(row)),
        "note": row.note,
    }


def worst_of(items: list[dict[str, Any]], most: int | None) -> list[dict[str, Any]]:
    """Those that need a person most, still in their order."""

    def rank(index: int) -> int:
        state = items[index]["state"]
        return _WORST_FIRST.index(state) if state in _WORST_FIRST else len(_WORST_FIRST)

    return [items[index] for index in sorted(sorted(range(len(items)), key=rank)[:most])]


def item_table(items: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """The headings and the rows, without the columns that are empty."""
    rows = [
        [
            each["path"],
            each["name"],
            each["state"],
            describe_work(each["branch"], each["commit"]),
            describe_cost(Usage(**each["usage"])),
            shortened(each["note"]),
        ]
        for each in items
    ]
    filled = [index for index in range(len(HEADINGS)) if any(row[index] for row in rows)]
    return [HEADINGS[index] for index in filled], [[row[index] for index in filled] for row in rows]


def item_lines(state: RunState, attempt: Attempt, most: int | None) -> list[str]:
    """The table, and what it leaves out."""
    shown = worst_of(items_json(state, attempt), most)
    lines = table_lines(*item_table(shown)) if shown else []
    if more := len(attempt.items.by_key) - len(shown) + attempt.items.forgotten.total():
        lines.append(f"... and {plural(more, 'more item')}; see `sandrun show {state.created.run_id} --all`")
    return lines + list(describe_passed_over(attempt.items.passed_over))


def describe_passed_over(passed_over: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    for node, counts in passed_over.items():
        if counts:
            yield f"{node}: {', '.join(f'{count:,} {state}' for state, count in counts.items())} before this run"


def describe_work(branch: str | None, commit: str | None) -> str:
    return commit[:_SHORT_COMMIT] if commit else branch or ""


def shortened(note: str) -> str:
    """The end of a cause is a test runner's or an agent's own summary, so that stays."""
    if len(note) <= _LONGEST_NOTE:
        return note
    return f"{note[: _LONGEST_NOTE // 2 - 2]} ... {note[3 - _LONGEST_NOTE // 2 :]}"
