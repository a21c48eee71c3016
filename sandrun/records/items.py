"""What a run's events say of the items of its `for_each` nodes: one row for each."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from sandrun.errors import ErrorInfo
from sandrun.events import (
    BacklogRead,
    Event,
    ItemNoted,
    NodeEvent,
    NodeFinished,
    NodeStarted,
    Usage,
    UsageReported,
    WorktreeFinished,
    WorktreeOpened,
)
from sandrun.execution_id import ExecutionId, fan_out_of

ITEMS_IN_A_SUMMARY = 20
_LONGEST_NOTE = 300
_LONGEST_READ = 4000
_MASK = r"\*\*\*\[secret:[^\]]*\]?"


def cause_of(error: ErrorInfo) -> str:
    """Returns one line with the error's headline and the end of its detail, where a test runner or an agent sums up."""
    headline = error.message.partition("\n")[0]
    lines = (error.detail or error.reported or "").strip().splitlines()
    last_line = lines[-1] if lines else ""
    return as_note(f"{error.type}: {headline} {last_line}")


def as_note(text: str) -> str:
    """Makes text one short, printable line. What looks like a credential is removed before the line is cut."""
    from sandrun.masking.free_text import without_credentials

    line = " ".join(re.sub(_MASK, "***", without_credentials(text[:_LONGEST_READ])).split())
    if not line.isprintable():
        line = "".join(each for each in line if each.isprintable())
    if len(line) > _LONGEST_NOTE:
        return f"{line[: _LONGEST_NOTE - 3]}..."
    return line


def last_words_of(ended: NodeFinished) -> str:
    return ended.output[:_LONGEST_READ] if isinstance(ended.output, str) else ""


@dataclass(eq=False)
class ItemRow:
    """One row in the table of items."""

    node: str
    path: str
    key: str
    """The key of the item's execution."""
    label: str
    state: str = "running"
    """For an item of a backlog this is what is remembered of it, and for any other how it ended."""
    is_of_backlog: bool = False
    branch: str | None = None
    commit: str | None = None
    """The item's last commit, once its commits have landed."""
    error: ErrorInfo | None = None
    words: str = ""

    @property
    def note(self) -> str:
        return cause_of(self.error) if self.error else as_note(self.words)


class ItemRows:
    """The rows of one attempt. An item inside another has a row only if it is a backlog's."""

    def __init__(self, parents: Mapping[str, str | None], usage: dict[str, Usage], is_for_summary: bool) -> None:
        """`usage` is what each item has used in the whole run, by key. This attempt's calls are added to it."""
        self.by_key: dict[str, ItemRow] = {}
        self.forgotten: Counter[str] = Counter()
        """By node, the items that ended well and for which a summary has no room."""
        self.passed_over: dict[str, Counter[str]] = defaultdict(Counter)
        """By node and state, the items that earlier runs have finished."""
        self._parents = parents
        self._usage = usage
        self._is_for_summary = is_for_summary
        self._running_calls: dict[str, Usage] = {}
        self._worktree_keys: dict[str, str] = {}
        self._ended: Counter[tuple[str, str]] = Counter()

    def apply(self, event: Event) -> None:
        match event:
            case BacklogRead():
                self.passed_over[event.node].update(event.passed_over)
            case ItemNoted():
                row = self._row(event)
                row.is_of_backlog = True
                row.state = event.state
                row.error = None
                row.words = event.note
                row.branch = event.branch
                row.commit = event.commit
            case NodeStarted() if _is_outermost_item(event):
                self._row(event)
            case NodeFinished():
                self._finish(event)
            case UsageReported() if "[" in event.key:
                self._running_calls[event.key] = event.usage
            case WorktreeOpened(key=str(key)):
                self._worktree_keys[event.worktree.folder] = key
                for row in self._rows_around(key):
                    row.branch = event.worktree.branch
            case WorktreeFinished(merged=True, commits=(*_, commit)):
                for row in self._rows_around(self._worktree_keys.pop(event.folder, "")):
                    row.branch = None
                    row.commit = commit

    def usage_of(self, row: ItemRow) -> Usage:
        running = (usage for key, usage in self._running_calls.items() if row in self._rows_around(key))
        return sum(running, self._usage.get(row.key, Usage()))

    def around_path(self, path: str) -> list[ItemRow]:
        """Returns the rows of the items that the execution at `path` is inside."""
        inner = ExecutionId.parse(path)
        nodes_around = set(self._lineage(inner.node))
        rows = []
        for row in self.by_key.values():
            if row.node in nodes_around and inner.is_within(ExecutionId.parse(row.path).steps):
                rows.append(row)
        return rows

    def _lineage(self, node: str | None) -> Iterator[str]:
        """Yields the node and then each node around it."""
        while node:
            yield node
            node = self._parents.get(node)

    def count_cut_off_calls(self) -> None:
        """Adds what the calls that never ended have used, for the sake of the next attempt's totals."""
        for key in list(self._running_calls):
            self._count_call(key)

    def _count_call(self, key: str) -> None:
        usage = self._running_calls.pop(key)
        for row in self._rows_around(key):
            self._usage[row.key] = self._usage.get(row.key, Usage()) + usage

    def _finish(self, ended: NodeFinished) -> None:
        if ended.key in self._running_calls:
            self._count_call(ended.key)
        if ended.role != "item" or not _is_outermost_item(ended):
            return
        row = self._row(ended)
        if row.is_of_backlog:
            return
        row.state = "failed but handled" if ended.handled else ended.status
        row.error = ended.error
        row.words = last_words_of(ended)
        row.branch = row.branch or ended.branch
        self._ended[row.node, row.state] += 1
        if self._is_for_summary and self._ended[row.node, row.state] > ITEMS_IN_A_SUMMARY:
            self.forgotten[row.node] += 1
            del self.by_key[row.key]
            self._usage.pop(row.key, None)

    def _row(self, event: NodeEvent) -> ItemRow:
        if event.key not in self.by_key:
            self.by_key[event.key] = ItemRow(event.node, event.path, event.key, "".join(event.labels[-1:]))
        return self.by_key[event.key]

    def _rows_around(self, key: str) -> Iterator[ItemRow]:
        inner = ExecutionId.parse(key)
        for node in self._lineage(inner.node):
            for depth in range(1, len(inner.steps) + 1):
                row = self.by_key.get(ExecutionId(node, inner.steps[:depth]).key)
                if row:
                    yield row


def _is_outermost_item(event: NodeStarted | NodeFinished) -> bool:
    fan_out = fan_out_of(event.key)
    return fan_out is not None and fan_out == event.parent and not ExecutionId.parse(fan_out).items
