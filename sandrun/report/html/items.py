"""The table of items, which leads the page: what needs a person and why, and then what has landed."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from sandrun.events import Usage
from sandrun.execution_id import without_worktrees
from sandrun.records.state import RunState
from sandrun.report.html.markup import Texts, folding, sign, tag
from sandrun.report.html.work import Work
from sandrun.report.items import describe_passed_over, describe_work, items_json
from sandrun.report.words import describe_cost
from sandrun.text import plural, some

_MOST_OPEN_ROWS, _MOST_ROWS = 12, 200
_SIGNS = {
    "parked": "failed",
    "failed": "failed",
    "waiting": "waiting",
    "failed but handled": "handled",
    "cancelled": "cancelled",
    "running": "running",
    "open": "interrupted",
    "held": "pending",
    "done": "succeeded",
    "succeeded": "succeeded",
    "skipped": "skipped",
}
"""By state, in the order of the table."""
_FOR_A_PERSON = ("parked", "failed", "waiting")


class ItemsHtml:
    def __init__(self, texts: Texts, state: RunState, works: Sequence[Work]) -> None:
        self._texts, self._state, self._attempt = texts, state, state.attempts[-1]
        anchors = {work.record.key: work.anchor for work in works}
        self._anchors = {
            row.path: anchors.get(without_worktrees(key)) for key, row in self._attempt.items.by_key.items()
        }
        self._changed_tests: dict[str, list[str]] = defaultdict(list)
        for weakened in state.weakened_tests.values():
            for row in self._attempt.items.around_path(weakened.path):
                self._changed_tests[row.path] += weakened.files

    def section(self) -> str:
        items = sorted(items_json(self._state, self._attempt), key=self._rank)
        notes = list(describe_passed_over(self._attempt.items.passed_over))
        if not items and not notes:
            return ""
        rows = [self._row(item) for item in items[:_MOST_ROWS]]
        notes = [self._texts.line(note) for note in notes]
        if len(items) > len(rows):
            notes.append(
                f"{self._command('show', self._state.created.run_id, '--all')} lists all {len(items):,} items."
            )
        if any(item["state"] == "parked" for item in items):
            notes.append(f"To finish, reopen or skip a parked item: {self._command('items', self._state.created.file)}")
        is_trouble_elsewhere = self._state.status != "succeeded" and all(map(_has_succeeded, items))
        open_rows = [] if is_trouble_elsewhere else rows[:_MOST_OPEN_ROWS]
        parts = [self._landed(items), tag("div", "items", *open_rows)]
        if folded := rows[len(open_rows) :]:
            title = plural(len(folded), "more item" if open_rows else "item")
            parts.append(folding("more", title, tag("div", "items", *folded)))
        parts += [tag("p", "dim", note) for note in notes]
        heading = f"Items: {self._tally(items)}" if items else "Items"
        return f"<section><h2>{heading}</h2>{tag('div', 'card stack', *parts)}</section>"

    def _command(self, *words: str) -> str:
        return tag("code", "", self._texts.line(shlex.join(["sandrun", *words]), 1000))

    def _landed(self, items: list[dict[str, Any]]) -> str:
        """Their rows come last, and on a phone those are below the first screen."""
        landed = [item["path"] for item in items if _state_of(item) == "landed"]
        if len(landed) in (0, len(items)):
            return ""
        names = ", ".join(landed[:_MOST_OPEN_ROWS])
        if more := len(landed[_MOST_OPEN_ROWS:]):
            names += f" and {more:,} more"
        return tag("p", "succeeded", sign("succeeded"), "<b>Landed:</b> ", self._texts.line(names, 1000))

    def _rank(self, item: dict[str, Any]) -> tuple[int, bool, bool]:
        path = item["path"]
        return list(_SIGNS).index(item["state"]), self._anchors[path] is None, path not in self._changed_tests

    def _tally(self, items: list[dict[str, Any]]) -> str:
        counts = Counter("for a person" if each["state"] in _FOR_A_PERSON else _state_of(each) for each in items)
        tally = ", ".join(f"{count:,} {state}" for state, count in counts.items())
        if self._changed_tests:
            tally += " " + tag("span", "alert", f"({len(self._changed_tests):,} with changed tests)")
        return tally

    def _row(self, item: dict[str, Any]) -> str:
        texts, status = self._texts, _SIGNS[item["state"]]
        name = f"<b>{texts.line(item['path'])}</b> {texts.line(item['name'])}"
        if anchor := self._anchors[item["path"]]:
            name = f'<a href="#{anchor}">{name}</a>'
        elif item["state"] in _FOR_A_PERSON:
            name += ' <span class="dim">(earlier run)</span>'
        note = texts.line(item["note"], 300)
        if tests := self._changed_tests.get(item["path"]):
            note = tag("span", "alert", texts.line(f"Changed tests: {some(sorted(set(tests)))}."), " ") + note
        cells = {
            "name": name,
            "state": sign(status) + _state_of(item),
            "note": note,
            "work": texts.line(describe_work(item["branch"], item["commit"])),
            "number": describe_cost(Usage(**item["usage"])),
        }
        return tag("div", f"row {status}", *(tag("div", classes, cell) for classes, cell in cells.items()))


def _has_succeeded(item: dict[str, Any]) -> bool:
    return _SIGNS[item["state"]] == "succeeded"


def _state_of(item: dict[str, Any]) -> str:
    if item["commit"] and _has_succeeded(item):
        return "landed"
    return str(item["state"])
