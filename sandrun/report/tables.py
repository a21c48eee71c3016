"""Tables of text, and the table of a run's items, which leads its summary, `show` and the reports."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

from sandrun.event_values import Usage
from sandrun.records.attempts import Attempt, ItemRow
from sandrun.records.state import RunState
from sandrun.report.terminal import Colour, coloured, defusing, one_line, put_styled, uses_colour
from sandrun.report.words import describe_cost, usage_json
from sandrun.text import plural

_LONGEST_CELL = 400
_CELL_COLOURS: dict[str, Colour] = {
    "succeeded": "green",
    "failed": "red",
    "crashed": "red",
    "interrupted": "yellow",
    "waiting": "yellow",
    "parked": "red",
}


def put_table(headings: Sequence[str], rows: Iterable[Sequence[str]], leads: Sequence[str] = ()) -> None:
    lines = table_lines(headings, rows, leads, is_coloured=True)
    put_styled(defusing(["\n".join(lines) + "\n"]))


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
    """Makes each cell one printable line. Most columns need nothing, which one test of the whole column tells."""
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
        column = [coloured(cell, _CELL_COLOURS.get(cell), 1) for cell in column]
    widest = max(widths)
    return [cell + " " * (widest - width) for cell, width in zip(column, widths, strict=True)]


HEADINGS = ("ITEM", "NAME", "STATE", "WORK", "COST", "CAUSE OR LAST WORDS")
_WORST_FIRST = ("parked", "failed", "waiting", "failed but handled", "cancelled", "running", "open", "held")
_LONGEST_NOTE = 120
_SHORT_COMMIT = 10


def items_json(state: RunState, attempt: Attempt) -> list[dict[str, Any]]:
    """Lists the items in the order of their lists."""
    return [_item_json(state, attempt, row) for row in attempt.items.by_key.values()]


def _item_json(state: RunState, attempt: Attempt, row: ItemRow) -> dict[str, Any]:
    item_state = row.state
    execution = attempt.executions.get(row.path)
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
    """Returns the `most` items that need a person most, still in their order."""

    def rank(index: int) -> int:
        state = items[index]["state"]
        if state in _WORST_FIRST:
            return _WORST_FIRST.index(state)
        return len(_WORST_FIRST)

    worst = sorted(range(len(items)), key=rank)[:most]
    return [items[index] for index in sorted(worst)]


def item_table(items: list[dict[str, Any]]) -> tuple[list[str], list[list[str]]]:
    """Returns the headings and the rows, without the columns that are empty."""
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
    is_filled = [any(column) for column in zip(*rows, strict=True)]
    return list(compress(HEADINGS, is_filled)), [list(compress(row, is_filled)) for row in rows]


def format_items(state: RunState, attempt: Attempt, most: int | None) -> str:
    """Returns the table of items and what it leaves out, between blank lines. It is empty if there are no items."""
    shown = worst_of(items_json(state, attempt), most)
    lines = []
    if shown:
        lines += table_lines(*item_table(shown))
    more = len(attempt.items.by_key) - len(shown) + attempt.items.forgotten.total()
    if more:
        lines.append(f"... and {plural(more, 'more item')}; see `sandrun show {state.created.run_id} --all`")
    lines += describe_passed_over(attempt.items.passed_over)
    if not lines:
        return ""
    return "".join(f"\n  {line}" for line in lines) + "\n"


def describe_passed_over(passed_over: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    """Yields a line for each backlog that counts the items which earlier runs had already done or skipped."""
    for node, counts in passed_over.items():
        if counts:
            tally = ", ".join(f"{count:,} {state}" for state, count in counts.items())
            yield f"{node}: {tally} before this run"


def describe_work(branch: str | None, commit: str | None) -> str:
    if commit:
        return commit[:_SHORT_COMMIT]
    return branch or ""


def shortened(note: str) -> str:
    """Cuts the middle out of a long note. The end stays, as it is often a test runner's or an agent's summary."""
    if len(note) <= _LONGEST_NOTE:
        return note
    half = _LONGEST_NOTE // 2
    start = note[: half - 2]
    end = note[-(half - 3) :]
    return f"{start} ... {end}"
