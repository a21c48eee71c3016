"""What a run's earlier attempts left that the next one can use."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sandrun.engine.admission.refusals import is_turned_away
from sandrun.errors import ErrorInfo, RepeatLimitError
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    BranchesLeft,
    BranchStarted,
    Event,
    FileChange,
    NodeActed,
    NodeFinished,
    NodeStarted,
    QuestionAsked,
    RunStatus,
    Snapshot,
    SnapshotTaken,
    TreeEntered,
    WorkDiscarded,
    WorkOutdated,
    WorktreeTakenOver,
)
from sandrun.execution_id import ExecutionId
from sandrun.light_dataclasses import light_dataclass


@light_dataclass
class Record:
    """A finished execution and those inside it."""

    event: NodeFinished
    children: list["Record"]
    order: int
    """When it really ran, as opposed to when it was last reused."""

    @property
    def is_settled(self) -> bool:
        """Whether the run went on from it."""
        return self.event.status == "succeeded" or self.event.handled is not None

    @property
    def id(self) -> ExecutionId:
        return ExecutionId.parse(self.event.key)

    def walk(self) -> Iterator["Record"]:
        yield self
        for child in self.children:
            yield from child.walk()


def edits_of(kind: str, changes: Iterable[FileChange]) -> list[FileChange]:
    """A file that a command made and git does not track, such as a report, is no edit."""
    return [change for change in changes if kind == "agent" or change.committed]


def note_by_products(by_products: dict[str, str | None], changes_of_a_check: Iterable[FileChange]) -> None:
    """A file that a check only rewrites, as a formatter does, stays the work of whoever made it."""
    for change in changes_of_a_check:
        if not change.committed and (change.before is None or change.path in by_products):
            by_products[change.path] = change.after


class TreeHistory:
    """What the record says of one git tree."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        """The latest."""
        self.is_from_format_1 = False
        """Whether that one is only made from what an earlier release noted."""
        self.first_snapshot: Snapshot | None = None
        self.own_files: set[str] = set()
        self.by_products: dict[str, str | None] = {}
        self.left_by_nodes: dict[str, str | None] = {}
        self.inherited_changes: tuple[FileChange, ...] = ()
        self.tips: dict[str, str] | None = None
        """Those of the run's branches as the last attempt left them. None after a kill."""
        self.moves: list[Record] = []
        """The executions that committed or changed branch, oldest first."""
        self.agents_at_work: set[str] = set()
        """The keys of the editing agents that a kill cut off there."""


class History:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.last_settled: dict[str, Record] = {}
        """Unlike `records`, this outlasts a rerun that fails, so that one which then passes can keep its version."""
        self.provisional: dict[str, Record] = {}
        """The work of the leaves whose check or landing has not passed yet."""
        self.rerun_reasons: dict[str, str | None] = {}
        self.outdated: set[str] = set()
        """The keys that are to run again without making their followers do so."""
        self.trees: dict[str, TreeHistory] = defaultdict(TreeHistory)
        self.changes: dict[str, list[FileChange]] = defaultdict(list)
        """By key, over all attempts."""
        self.cut_off: dict[str, Snapshot] = {}
        """The tree before each execution that a kill kept from counting its changes."""
        self.acts: dict[str, NodeActed] = {}
        self.failures: Counter[str] = Counter()
        self.spent_rounds: dict[str, int] = {}
        """For each loop that reached its limit, at which round."""
        self.recoveries: dict[str, BranchStarted] = {}
        """For each execution whose last run led to a `then: recover` branch, the failure that did."""
        self.attempts: list[AttemptStarted] = []
        self.has_format_1 = False
        self.recovered_in_format_1: dict[str, AttemptStarted] = {}
        """By key, the last attempt of that format in which the execution took its `then: recover` branch."""
        self.last_error: ErrorInfo | None = None
        self.last_status: RunStatus | None = None
        """None after a kill."""
        self.questions: dict[str, QuestionAsked] = {}
        self.open_questions: dict[str, QuestionAsked] = {}
        """Those whose node has not ended, and whose answer, given or not, still counts."""
        self.last_asked: set[str] = set()
        """The keys of the latest attempt's questions, and of those just before it that ended by waiting."""
        self.shown_nodes: set[str] = set()
        """Those that are reused despite `always_run`, as a question about them waits."""
        self.waiting_cleanups: dict[str | None, int] = {}
        """For each group whose `finally` waits for an answer, the attempt in which its nodes ended."""
        self.keys_by_path: dict[str, str] = {}
        """As in the latest attempt that had the path."""
        self._waiting_cleanups_before: dict[str | None, int] = {}
        self._loops: dict[str, str | None] = {}
        """By round."""
        self._latest_rounds: dict[str | None, str] = {}
        self._parents: dict[str, str | None] = {}
        self._children: dict[str | None, set[str]] = defaultdict(set)
        self._waiting_for_parent: dict[str | None, list[Record]] = defaultdict(list)
        self._order = itertools.count()

    def apply(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                self._begin_attempt(event)
            case NodeStarted():
                self._start(event)
            case SnapshotTaken():
                tree = self.trees[event.snapshot.repository]
                tree.snapshot, tree.first_snapshot = event.snapshot, tree.first_snapshot or event.snapshot
                tree.own_files.update(event.own_files)
            case BranchesLeft():
                self.trees[event.repository].tips = event.tips
            case WorktreeTakenOver():
                tree = self.trees[event.folder]
                tree.inherited_changes = event.changes
                tree.by_products |= event.by_products
                if event.reused_work:
                    self.spent_rounds.setdefault(event.reused_work, 1)
            case TreeEntered():
                self.cut_off[event.key] = event.snapshot
                if event.is_agent:
                    self.trees[event.snapshot.repository].agents_at_work.add(event.key)
            case NodeActed():
                self.acts[event.key] = event
            case QuestionAsked():
                self.questions[event.key] = self.open_questions[event.key] = event
                self.last_asked.add(event.key)
            case BranchStarted(then="recover"):
                self.recoveries[event.key] = event
                if self.attempts[-1].format == 1:
                    self.recovered_in_format_1[event.key] = self.attempts[-1]
            case BranchStarted(then="stop"):
                self._discard(self.inside(event.key), "an error branch undid it")
                self.provisional.pop(event.key, None)
            case NodeFinished():
                self._finish(event)
            case WorkDiscarded():
                self._discard(event.keys, event.reason, keeps_versions=isinstance(event, WorkOutdated))
            case AttemptFinished():
                self.last_error, self.last_status = event.error, event.status

    def _begin_attempt(self, event: AttemptStarted) -> None:
        self.attempts.append(event)
        self.has_format_1 |= event.format == 1
        self._waiting_for_parent.clear()
        if self.last_status != "waiting":
            self.last_asked.clear()
        self._waiting_cleanups_before, self.waiting_cleanups = self.waiting_cleanups, {}
        self.last_error = self.last_status = None
        for tree in self.trees.values():
            tree.agents_at_work.clear()
            tree.tips = None

    def _start(self, event: NodeStarted) -> None:
        self.records.pop(event.key, None)
        self.recoveries.pop(event.key, None)
        if event.folder:  # Its own work runs again, and not only its check.
            self.provisional.pop(event.key, None)
        self._place(event)

    def _finish(self, event: NodeFinished) -> None:
        key = event.key
        if event.is_provisional:
            if not event.reused:
                self.provisional[key] = Record(event, [], next(self._order))
                self._note_effects(self.provisional[key])
            return
        work = self.provisional.get(key)
        earlier = work or (self.records.get(key) if event.reused else None)
        order = earlier.order if earlier else next(self._order)
        record = self.records[key] = Record(event, self._waiting_for_parent.pop(key, []), order)
        self._place(event)
        self._waiting_for_parent[event.parent].append(record)
        if event.role == "round":
            self._loops[key], self._latest_rounds[event.parent] = event.parent, key
        if (event.section, event.status) == ("finally", "waiting"):
            attempt = self.attempts[-1].attempt
            self.waiting_cleanups[event.parent] = self._waiting_cleanups_before.get(event.parent, attempt)
        if record.is_settled:
            self.last_settled[key] = record
            self.rerun_reasons.pop(key, None)
            self.outdated.discard(key)
        if event.status == "succeeded":
            self.provisional.pop(key, None)
        if not (event.reused or work):
            self._note_effects(record)
        if not event.reused and event.status in ("succeeded", "failed"):
            self._count_ending(record)

    def _note_effects(self, record: Record) -> None:
        event = record.event
        self.changes[event.key] += event.changes
        if event.snapshot:
            self.cut_off.pop(event.key, None)
        if event.tree:
            tree = self.trees[event.tree]
            tree.agents_at_work.discard(event.key)
            tree.left_by_nodes |= {change.path: change.after for change in event.changes}
            if event.kind == "agent" and event.changes:
                tree.inherited_changes = ()
            if event.move:
                tree.moves.append(record)
            if event.section == "check" and event.snapshot:
                note_by_products(tree.by_products, event.changes)

    def _count_ending(self, record: Record) -> None:
        event = record.event
        self.open_questions.pop(event.key, None)
        if event.status == "succeeded":
            self.failures[event.key] = 0
        elif not is_turned_away(event.error):
            self.failures[event.key] += 1
        if event.error and (event.error.type, event.error.node) == (RepeatLimitError.__name__, event.path):
            rounds = [child for child in record.children if child.event.role == "round"]
            # An undo has discarded its rounds, and it starts from the first again.
            if rounds and rounds[0].event.key in self.records:
                self.spent_rounds[event.key] = len(rounds)

    def _place(self, event: NodeStarted | NodeFinished) -> None:
        self._children[self._parents.get(event.key)].discard(event.key)
        self._parents[event.key] = event.parent
        self._children[event.parent].add(event.key)
        if not event.key.endswith("@"):
            self.keys_by_path[event.path] = event.key

    def around(self, key: str) -> Iterator[str]:
        """The keys of the executions around this one, innermost first."""
        while parent := self._parents.get(key):
            yield (key := parent)

    def is_overtaken(self, key: str) -> bool:
        """Whether it is in a round that a loop has since gone on from."""
        loops = ((each, self._loops.get(each)) for each in (key, *self.around(key)))
        return any(loop and self._latest_rounds[loop] != each for each, loop in loops)

    def knows(self, key: str) -> bool:
        return key in self._parents

    def children(self, key: str) -> set[str]:
        return self._children[key]

    def inside(self, key: str | None) -> list[str]:
        return [each for child in self._children[key] for each in (child, *self.inside(child))]

    def stands(self, record: Record) -> bool:
        """Whether the next attempt would reuse it if nothing had changed. Clean-up counts only with its group."""
        key = record.event.key
        current = self.provisional.get(key) or self.records.get(key)
        if current is None or current.order != record.order:
            return False
        around = [self.records.get(each) for each in self.around(key)]
        if any(outer and outer.is_settled for outer in around):
            return True
        return current.is_settled and all(each.event.section != "finally" for each in (current, *around) if each)

    def _discard(self, keys: Iterable[str], reason: str | None, keeps_versions: bool = False) -> None:
        for key in keys:
            self.open_questions.pop(key, None)
            if self.provisional.pop(key, None) or key in self.last_settled:
                self.rerun_reasons[key] = reason
            if keeps_versions:
                self.outdated.add(key)
            for each in (key, *self.around(key)):
                self.records.pop(each, None)
                if not keeps_versions:
                    self.last_settled.pop(each, None)
                    self.spent_rounds.pop(each, None)
