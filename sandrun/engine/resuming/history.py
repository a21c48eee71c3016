"""What a run's earlier attempts left that the next one can use."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sandrun.errors import ErrorInfo, RepeatLimitError
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    BranchStarted,
    Event,
    FileChange,
    NodeActed,
    NodeFinished,
    NodeStarted,
    TreeNoted,
    TreeState,
    WorkDiscarded,
    lasting,
)
from sandrun.frozen import frozen


@frozen
class Record:
    """A finished execution and those inside it."""

    event: NodeFinished
    children: list["Record"]
    order: int
    """When it really ran, as opposed to when it was last reused."""

    @property
    def is_settled(self) -> bool:
        return self.event.status == "succeeded" or self.event.handled is not None


class History:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.acts: dict[str, NodeActed] = {}
        self.failures: Counter[str] = Counter()
        self.spent_rounds: dict[str, int] = {}
        """For each loop that reached its limit, at which round."""
        self.changes: dict[str, list[FileChange]] = defaultdict(list)
        self.trees_before_cut: dict[str, TreeState] = {}
        """The tree before each execution that was cut off before it could look at its changes."""
        self.last_error: ErrorInfo | None = None
        self._parents: dict[str, str | None] = {}
        self._children: dict[str | None, set[str]] = defaultdict(set)
        self._waiting_for_parent: dict[str | None, list[Record]] = defaultdict(list)
        self._order = itertools.count()

    def apply(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                self._waiting_for_parent.clear()
                self.last_error = None
            case NodeStarted():
                self.records.pop(event.key, None)
                self._place(event.key, event.parent)
            case NodeActed():
                self.acts[event.key] = event
            case TreeNoted():
                self.trees_before_cut[event.key] = event.tree
            case BranchStarted(then="stop"):
                undone = self.inside(event.key)
                self._discard(undone)
                for key in (event.key, *undone):
                    self.spent_rounds.pop(key, None)
            case NodeFinished():
                self._finish(event)
            case WorkDiscarded():
                self._discard(event.keys)
            case AttemptFinished():
                self.last_error = event.error

    def _finish(self, event: NodeFinished) -> None:
        earlier = self.records.get(event.key)
        order = earlier.order if earlier and event.reused else next(self._order)
        record = Record(event, self._waiting_for_parent.pop(event.key, []), order)
        self.records[event.key] = record
        self._place(event.key, event.parent)
        self._waiting_for_parent[event.parent].append(record)
        if event.reused or event.status not in ("succeeded", "failed"):
            return
        self.failures[event.key] = self.failures[event.key] + 1 if event.status == "failed" else 0
        self.changes[event.key] += lasting(event.changes)
        self.trees_before_cut.pop(event.key, None)
        if event.error and (event.error.type, event.error.node) == (RepeatLimitError.__name__, event.path):
            rounds = [child for child in record.children if child.event.role == "round"]
            # An undo has discarded its rounds, and it starts from the first again.
            if rounds and rounds[0].event.key in self.records:
                self.spent_rounds[event.key] = len(rounds)

    def _place(self, key: str, parent: str | None) -> None:
        self._children[self._parents.get(key)].discard(key)
        self._parents[key] = parent
        self._children[parent].add(key)

    def around(self, key: str) -> Iterator[str]:
        """The keys of the executions around this one, innermost first."""
        while parent := self._parents.get(key):
            yield (key := parent)

    def inside(self, key: str | None) -> list[str]:
        return [each for child in self._children[key] for each in (child, *self.inside(child))]

    def _discard(self, keys: Iterable[str]) -> None:
        for key in keys:
            for each in (key, *self.around(key)):
                self.records.pop(each, None)
