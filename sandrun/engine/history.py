"""The history of a run is what its earlier attempts left for the next one to use.

An execution is one run of a node, for one item and round, and its key is the same in every attempt. `History` reads the
run's events and keeps a `Record` of how each execution ended. A record is only a candidate for reuse: the planner may
discard it, and `reuse.py` compares its digests with the present ones.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from sandrun.errors import ErrorInfo, RepeatLimitError
from sandrun.event_values import FileChange, Snapshot
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    BranchesLeft,
    BranchStarted,
    Event,
    LoopSized,
    NodeActed,
    NodeFinished,
    NodeStarted,
    QuestionAsked,
    RunStatus,
    SnapshotTaken,
    TreeEntered,
    WorkDiscarded,
    WorkOutdated,
    WorktreeTakenOver,
)
from sandrun.execution_id import ExecutionId, ends_in_worktree


class Record:
    """A record holds the ending of one execution, and the records of those inside it."""

    def __init__(self, event: NodeFinished, children: list["Record"], order: int) -> None:
        self.event = event
        self.children = children
        self.order = order
        """This number orders the records by when they really ran. Reuse does not change it."""

    @property
    def is_resolved(self) -> bool:
        """Tells whether the execution succeeded or had its failure handled, so that the run went on."""
        return self.event.status == "succeeded" or self.event.handled is not None

    @property
    def id(self) -> ExecutionId:
        return ExecutionId.parse(self.event.key)

    @property
    def rounds(self) -> list["Record"]:
        return [child for child in self.children if child.event.role == "round"]

    def walk(self) -> Iterator["Record"]:
        yield self
        for child in self.children:
            yield from child.walk()


def edits_of(kind: str, changes: Iterable[FileChange]) -> list[FileChange]:
    """Returns the changes that are edits. A command's untracked file, such as a report, is not one."""
    return [change for change in changes if kind == "agent" or change.committed]


def add_by_products(by_products: dict[str, str | None], changes_of_a_check: Iterable[FileChange]) -> None:
    """Adds the untracked files that a check created.

    A file that a check only rewrites, as a formatter does, stays the work of whoever made it.
    """
    for change in changes_of_a_check:
        if not change.committed and (change.before is None or change.path in by_products):
            by_products[change.path] = change.after


class TreeHistory:
    """This holds what the run's events say about one git tree."""

    def __init__(self) -> None:
        self.snapshot: Snapshot | None = None
        """This is the latest snapshot of the tree."""
        self.is_from_format_1 = False
        """This is true if `snapshot` was rebuilt from the fewer facts that format 1 recorded."""
        self.first_snapshot: Snapshot | None = None
        self.own_files: set[str] = set()
        self.by_products: dict[str, str | None] = {}
        self.left_by_nodes: dict[str, str | None] = {}
        self.inherited_changes: tuple[FileChange, ...] = ()
        self.tips: dict[str, str] | None = None
        """These are the tips of the run's branches as the last attempt left them, or None after a kill."""
        self.moves: list[Record] = []
        """These executions committed or changed branch. The oldest comes first."""
        self.agents_at_work: set[str] = set()
        """These are the keys of the editing agents that a kill cut off in this tree."""


class TreeEffects:
    """Collects what the run's executions did to its git trees."""

    def __init__(self) -> None:
        self.trees: dict[str, TreeHistory] = defaultdict(TreeHistory)
        self.changes: dict[str, list[FileChange]] = defaultdict(list)
        """This maps each execution's key to the files that it changed, over all attempts."""
        self.cut_off: dict[str, Snapshot] = {}
        """If a kill kept an execution from recording its changes, this has the snapshot from before it."""

    def apply(self, event: Event) -> None:
        match event:
            case AttemptStarted():
                for tree in self.trees.values():
                    tree.agents_at_work.clear()
                    tree.tips = None
            case SnapshotTaken():
                tree = self.trees[event.snapshot.repository]
                tree.snapshot = event.snapshot
                tree.first_snapshot = tree.first_snapshot or event.snapshot
                tree.own_files.update(event.own_files)
            case BranchesLeft():
                self.trees[event.repository].tips = event.tips
            case WorktreeTakenOver():
                tree = self.trees[event.folder]
                tree.inherited_changes = event.changes
                tree.by_products |= event.by_products
            case TreeEntered():
                self.cut_off[event.key] = event.snapshot
                if event.is_agent:
                    self.trees[event.snapshot.repository].agents_at_work.add(event.key)

    def add(self, record: Record) -> None:
        """Adds the effects of an execution that really ran."""
        event = record.event
        self.changes[event.key] += event.changes
        if event.snapshot:
            self.cut_off.pop(event.key, None)
        if not event.tree:
            return
        tree = self.trees[event.tree]
        tree.agents_at_work.discard(event.key)
        tree.left_by_nodes |= {change.path: change.after for change in event.changes}
        if event.kind == "agent" and event.changes:
            tree.inherited_changes = ()
        if event.move:
            tree.moves.append(record)
        if event.section == "check" and event.snapshot:
            add_by_products(tree.by_products, event.changes)


class Nesting:
    """Knows which execution ran inside which. Each is named by its key, and None is the run itself."""

    def __init__(self) -> None:
        self.keys_by_path: dict[str, str] = {}
        """This gives the key that each path had in the latest attempt that used it."""
        self._parents: dict[str, str | None] = {}
        self._children: dict[str | None, set[str]] = defaultdict(set)
        self._loop_of_round: dict[str, str | None] = {}
        self._latest_round_of_loop: dict[str | None, str] = {}

    def add(self, event: NodeStarted | NodeFinished) -> None:
        self._children[self._parents.get(event.key)].discard(event.key)
        self._parents[event.key] = event.parent
        self._children[event.parent].add(event.key)
        if not ends_in_worktree(event.key):
            self.keys_by_path[event.path] = event.key
        if isinstance(event, NodeFinished) and event.role == "round":
            self._loop_of_round[event.key] = event.parent
            self._latest_round_of_loop[event.parent] = event.key

    def knows(self, key: str) -> bool:
        return key in self._parents

    def around(self, key: str) -> Iterator[str]:
        """Yields the keys of the executions around this one, innermost first."""
        parent = self._parents.get(key)
        while parent:
            yield parent
            parent = self._parents.get(parent)

    def inside(self, key: str | None) -> list[str]:
        """Returns the keys of all the executions inside this one, at any depth."""
        keys = []
        for child in self._children[key]:
            keys += [child, *self.inside(child)]
        return keys

    def is_overtaken(self, key: str) -> bool:
        """Tells whether the execution is in a round that its loop has since gone on from."""
        for each in (key, *self.around(key)):
            loop = self._loop_of_round.get(each)
            if loop and self._latest_round_of_loop[loop] != each:
                return True
        return False


class Questions:
    """Tracks what the run has asked a person, and what waits for an answer."""

    def __init__(self) -> None:
        self.asked: dict[str, QuestionAsked] = {}
        self.open: dict[str, QuestionAsked] = {}
        """The nodes of these questions have not ended, so an answer to one still counts."""
        self.last_asked: set[str] = set()
        """These keys were asked in the latest attempt, or in the waiting attempts just before it."""
        self.nodes_asked_about: set[str] = set()
        """These nodes are reused despite `always_run`, as a question about them waits. The planner finds them."""
        self.waiting_cleanups: dict[str | None, int] = {}
        """For each group whose `finally` waits for an answer, this has the attempt in which its nodes ended."""
        self._waiting_cleanups_before: dict[str | None, int] = {}

    def begin_attempt(self, follows_a_wait: bool) -> None:
        if not follows_a_wait:
            self.last_asked.clear()
        self._waiting_cleanups_before = self.waiting_cleanups
        self.waiting_cleanups = {}

    def add(self, question: QuestionAsked) -> None:
        self.asked[question.key] = question
        self.open[question.key] = question
        self.last_asked.add(question.key)

    def add_waiting_cleanup(self, group: str | None, attempt: int) -> None:
        self.waiting_cleanups[group] = self._waiting_cleanups_before.get(group, attempt)

    def close(self, key: str) -> None:
        self.open.pop(key, None)


class Records:
    """Holds the records that a later attempt may reuse, by execution key."""

    def __init__(self, executions: Nesting) -> None:
        self.latest: dict[str, Record] = {}
        """This has each execution's last ending, unless it has started again or was discarded since."""
        self.last_resolved: dict[str, Record] = {}
        """Unlike `latest`, this outlasts a rerun that fails, so that one which then passes can keep its stamp."""
        self.provisional: dict[str, Record] = {}
        """This holds the work of the leaves whose check or landing has not passed yet."""
        self.rerun_reasons: dict[str, str | None] = {}
        """This says why each discarded execution is to run again."""
        self.outdated: set[str] = set()
        """These executions are to run again without making the nodes after them do so."""
        self._executions = executions
        self._waiting_for_parent: dict[str | None, list[Record]] = defaultdict(list)
        self._order = itertools.count()

    def known(self) -> dict[str, Record]:
        """Returns the newest record of each execution that has any."""
        return self.last_resolved | self.latest | self.provisional

    def is_reusable(self, record: Record) -> bool:
        """Tells whether the next attempt would reuse the record if nothing had changed.

        A node in `finally` is reused only together with its group.
        """
        key = record.event.key
        current = self.provisional.get(key) or self.latest.get(key)
        if current is None or current.order != record.order:
            return False
        around = [self.latest[each] for each in self._executions.around(key) if each in self.latest]
        if any(outer.is_resolved for outer in around):
            return True
        return current.is_resolved and all(each.event.section != "finally" for each in (current, *around))

    def begin_attempt(self) -> None:
        self._waiting_for_parent.clear()

    def start(self, event: NodeStarted) -> None:
        self.latest.pop(event.key, None)
        self._waiting_for_parent.pop(event.key, None)  # It may be starting over.
        if event.folder:  # Its own work runs again, and not only its check.
            self.provisional.pop(event.key, None)

    def add_provisional(self, event: NodeFinished) -> Record:
        record = Record(event, [], next(self._order))
        self.provisional[event.key] = record
        return record

    def add(self, event: NodeFinished) -> Record:
        key = event.key
        if key in self.provisional:
            order = self.provisional[key].order
        elif event.reused and key in self.latest:
            order = self.latest[key].order
        else:
            order = next(self._order)
        record = Record(event, self._waiting_for_parent.pop(key, []), order)
        self.latest[key] = record
        self._waiting_for_parent[event.parent].append(record)
        if record.is_resolved:
            self.last_resolved[key] = record
            self.rerun_reasons.pop(key, None)
            self.outdated.discard(key)
        if event.status == "succeeded":
            self.provisional.pop(key, None)
        return record

    def discard(self, key: str, reason: str | None, keeps_stamps: bool) -> None:
        """Forgets this record and those around it. If the stamps are kept, later nodes can still be reused."""
        if self.provisional.pop(key, None) or key in self.last_resolved:
            self.rerun_reasons[key] = reason
        if keeps_stamps:
            self.outdated.add(key)
        for each in (key, *self._executions.around(key)):
            self.latest.pop(each, None)
            if not keeps_stamps:
                self.last_resolved.pop(each, None)


class Retries:
    """Counts the tries that `on_error` and `repeat` have used up, by execution key."""

    def __init__(self) -> None:
        self.failures: Counter[str] = Counter()
        """This counts each execution's failures since its last success."""
        self.spent_rounds: dict[str, int] = {}
        """For each loop that reached its limit, this has the round at which it did."""
        self.recoveries: dict[str, BranchStarted] = {}
        """For each execution whose last run took a `then: recover` branch, this has the failure that led there."""
        self.recovered_in_format_1: dict[str, AttemptStarted] = {}
        """This has the last format 1 attempt in which each execution took its `then: recover` branch."""

    def add_recovery(self, event: BranchStarted, attempt: AttemptStarted) -> None:
        self.recoveries[event.key] = event
        if attempt.format == 1:
            self.recovered_in_format_1[event.key] = attempt

    def count_ending(self, record: Record, records: Records) -> None:
        event = record.event
        error = event.error
        if event.status == "succeeded":
            self.failures[event.key] = 0
        elif not (error and error.is_turned_away):
            self.failures[event.key] += 1
        if error and error.type == RepeatLimitError.__name__ and error.node == event.path:
            rounds = record.rounds
            # If an undo has discarded its rounds, the loop starts from the first again.
            if rounds and rounds[0].event.key in records.latest:
                self.spent_rounds[event.key] = len(rounds)


class History:
    """This holds what the earlier attempts left. `apply` hands each of the run's events to the parts it concerns."""

    def __init__(self) -> None:
        self.attempts: list[AttemptStarted] = []
        self.last_ending: AttemptFinished | None = None
        """This says how the last attempt ended. It is None after a kill."""
        self.executions = Nesting()
        self.records = Records(self.executions)
        self.retries = Retries()
        self.effects = TreeEffects()
        self.questions = Questions()
        self.acts: dict[str, NodeActed] = {}
        """This has, by key, each execution that may have had an effect, whether or not it is idempotent."""

    @property
    def has_format_1(self) -> bool:
        return any(attempt.format == 1 for attempt in self.attempts)

    @property
    def last_status(self) -> RunStatus | None:
        return self.last_ending.status if self.last_ending else None

    @property
    def last_error(self) -> ErrorInfo | None:
        return self.last_ending.error if self.last_ending else None

    def apply(self, event: Event) -> None:
        self.effects.apply(event)
        match event:
            case AttemptStarted():
                self._begin_attempt(event)
            case NodeStarted():
                self.executions.add(event)
                self.records.start(event)
                self.retries.recoveries.pop(event.key, None)
            case LoopSized() if event.uncounted:
                self.retries.spent_rounds.setdefault(event.key, event.uncounted)
            case NodeActed():
                self.acts[event.key] = event
            case QuestionAsked():
                self.questions.add(event)
            case BranchStarted(then="recover"):
                self.retries.add_recovery(event, self.attempts[-1])
            case BranchStarted(then="stop"):
                self._discard(self.executions.inside(event.key), "an error branch undid it")
                self.records.provisional.pop(event.key, None)
            case NodeFinished(is_provisional=True):
                if not event.reused:
                    self.effects.add(self.records.add_provisional(event))
            case NodeFinished():
                self._finish(event)
            case WorkDiscarded():
                self._discard(event.keys, event.reason, keeps_stamps=isinstance(event, WorkOutdated))
            case AttemptFinished():
                self.last_ending = event

    def _begin_attempt(self, event: AttemptStarted) -> None:
        self.attempts.append(event)
        self.records.begin_attempt()
        self.questions.begin_attempt(follows_a_wait=self.last_status == "waiting")
        self.last_ending = None

    def _finish(self, event: NodeFinished) -> None:
        has_added_effects = event.reused or event.key in self.records.provisional
        record = self.records.add(event)
        self.executions.add(event)
        if event.section == "finally" and event.status == "waiting":
            self.questions.add_waiting_cleanup(event.parent, self.attempts[-1].attempt)
        if not has_added_effects:
            self.effects.add(record)
        if not event.reused and event.status in ("succeeded", "failed"):
            self.questions.close(event.key)
            self.retries.count_ending(record, self.records)

    def _discard(self, keys: Iterable[str], reason: str | None, keeps_stamps: bool = False) -> None:
        for key in keys:
            self.questions.close(key)
            self.records.discard(key, reason, keeps_stamps)
            if not keeps_stamps:
                for each in (key, *self.executions.around(key)):
                    self.retries.spent_rounds.pop(each, None)
