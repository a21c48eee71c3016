"""What a run's earlier attempts left that the next one can use."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sandrun.engine.admission.refusals import is_turned_away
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
    QuestionAsked,
    RunStatus,
    TreeLeft,
    TreeNoted,
    TreeState,
    WorkDiscarded,
    WorkOutdated,
    lasting,
)
from sandrun.execution_id import ExecutionId
from sandrun.git.contents import WITH_SECRET
from sandrun.light_dataclasses import light_dataclass
from sandrun.records.tree_notes import TreeNotes


@light_dataclass
class Record:
    """A finished execution and those inside it."""

    event: NodeFinished
    children: list["Record"]
    order: int
    """When it really ran, as opposed to when it was last reused."""

    @property
    def is_settled(self) -> bool:
        return self.event.status == "succeeded" or self.event.handled is not None

    @property
    def id(self) -> ExecutionId:
        return ExecutionId.parse(self.event.key)


def edits_of(kind: str, changes: Iterable[FileChange]) -> list[FileChange]:
    """A file that a command made and git does not track, such as a report, is no edit."""
    return [change for change in lasting(changes) if kind == "agent" or change.committed]


class History:
    def __init__(self, run_folder: Path) -> None:
        self.tree_notes = TreeNotes(run_folder)
        self.records: dict[str, Record] = {}
        self.last_settled: dict[str, Record] = {}
        """Unlike `records`, this outlasts a rerun that fails, so that one which then passes can keep its version."""
        self.rerun_reasons: dict[str, str | None] = {}
        self.left: dict[str, TreeLeft] = {}
        """How each tree was left, unless a program has run since."""
        self.own_files: dict[str, set[str]] = defaultdict(set)
        self.moves: dict[str, list[Record]] = defaultdict(list)
        """By tree, the executions that committed or changed branch, oldest first."""
        self.trees: set[str] = set()
        self.has_format_1 = False
        self.acts: dict[str, NodeActed] = {}
        self.failures: Counter[str] = Counter()
        self.spent_rounds: dict[str, int] = {}
        """For each loop that reached its limit, at which round."""
        self.changes: dict[str, list[FileChange]] = defaultdict(list)
        self.trees_before_cut: dict[str, TreeState] = {}
        """The tree before each execution that was cut off before it could look at its changes."""
        self.trees_after_cut: dict[str, TreeState] = {}
        """For those, how the run then left that tree. There is none after a kill, or a change that no node saw."""
        self.last_error: ErrorInfo | None = None
        self.last_status: RunStatus | None = None
        self.waited_attempts = 0
        self.questions: dict[str, QuestionAsked] = {}
        self.open_questions: dict[str, QuestionAsked] = {}
        """Those whose node has not ended, and whose answer, given or not, still counts."""
        self.last_asked: set[str] = set()
        """The keys of the latest attempt's questions, and of those just before it that ended by waiting."""
        self.shown_nodes: set[str] = set()
        """Those that are reused despite `always_run`, as a question about them waits."""
        self.waiting_cleanups: dict[str | None, int] = {}
        """For each group whose `finally` waits for an answer, the attempt in which its nodes ended."""
        self.recoveries: dict[str, BranchStarted] = {}
        """For each execution whose last run led to a `then: recover` branch, the failure that did."""
        self._waiting_cleanups_before: dict[str | None, int] = {}
        self._attempt = 0
        self._noted_since_left: dict[str, set[str]] = defaultdict(set)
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
                self._waiting_for_parent.clear()
                if self.last_status != "waiting":
                    self.last_asked.clear()
                self._waiting_cleanups_before, self.waiting_cleanups = self.waiting_cleanups, {}
                self._attempt = event.attempt
                self.last_error = self.last_status = None
            case NodeStarted():
                self.records.pop(event.key, None)
                self.recoveries.pop(event.key, None)
                self._note_parent(event.key, event.parent)
                if event.kind in ("agent", "run", "worktree"):
                    self.left.clear()
            case TreeLeft():
                tree = self.tree_notes.whole(event)
                self.left[tree.repository] = replace(event, tree=tree)
                cut = self._noted_since_left.pop(tree.repository, ())
                self.trees_after_cut |= dict.fromkeys(cut if event.is_confirmed else (), tree)
                self.trees.add(tree.repository)
                self.own_files[tree.repository].update(event.own_files)
            case NodeActed():
                self.acts[event.key] = event
            case QuestionAsked():
                self.questions[event.key] = self.open_questions[event.key] = event
                self.last_asked.add(event.key)
            case TreeNoted():
                self.trees_before_cut[event.key] = self.tree_notes.whole(event)
                self.trees_after_cut.pop(event.key, None)
                self._noted_since_left[event.tree.repository].add(event.key)
            case BranchStarted(then="recover"):
                self.recoveries[event.key] = event
            case BranchStarted(then="stop"):
                undone = self.inside(event.key)
                self._discard(undone, "an error branch undid it")
                for key in (event.key, *undone):
                    self.spent_rounds.pop(key, None)
            case NodeFinished():
                self._finish(event)
            case WorkDiscarded():
                self._discard(event.keys, event.reason, keeps_versions=isinstance(event, WorkOutdated))
            case AttemptFinished():
                self.last_error, self.last_status = event.error, event.status
                self.waited_attempts += event.status == "waiting"

    def _finish(self, event: NodeFinished) -> None:
        earlier = self.records.get(event.key)
        order = earlier.order if earlier and event.reused else next(self._order)
        record = Record(event, self._waiting_for_parent.pop(event.key, []), order)
        self.records[event.key] = record
        self._note_parent(event.key, event.parent)
        self._waiting_for_parent[event.parent].append(record)
        if event.role == "round":
            self._loops[event.key], self._latest_rounds[event.parent] = event.parent, event.key
        if (event.section, event.status) == ("finally", "waiting"):
            self.waiting_cleanups[event.parent] = self._waiting_cleanups_before.get(event.parent, self._attempt)
        self.has_format_1 |= event.saw is None
        if record.is_settled:
            self.last_settled[event.key] = record
            self.rerun_reasons.pop(event.key, None)
        if event.reused or event.status not in ("succeeded", "failed"):
            return
        self.open_questions.pop(event.key, None)
        if event.status == "succeeded":
            self.failures[event.key] = 0
        elif not is_turned_away(event.error):
            self.failures[event.key] += 1
        self.changes[event.key] += lasting(event.changes)
        self.trees_before_cut.pop(event.key, None)
        self.trees.update(filter(None, {event.tree, *(change.repository for change in event.changes)}))
        if event.move and event.tree:
            self.moves[event.tree].append(record)
        if event.error and (event.error.type, event.error.node) == (RepeatLimitError.__name__, event.path):
            rounds = [child for child in record.children if child.event.role == "round"]
            # An undo has discarded its rounds, and it starts from the first again.
            if rounds and rounds[0].event.key in self.records:
                self.spent_rounds[event.key] = len(rounds)

    def _note_parent(self, key: str, parent: str | None) -> None:
        self._children[self._parents.get(key)].discard(key)
        self._parents[key] = parent
        self._children[parent].add(key)

    def around(self, key: str) -> Iterator[str]:
        """The keys of the executions around this one, innermost first."""
        while parent := self._parents.get(key):
            yield (key := parent)

    def is_overtaken(self, key: str) -> bool:
        """Whether it is in a round that a loop has since gone on from."""
        loops = ((each, self._loops.get(each)) for each in (key, *self.around(key)))
        return any(loop and self._latest_rounds[loop] != each for each, loop in loops)

    def noted_contents(self) -> dict[str, str]:
        """By file, what the record last calls its content. A file that has held a secret stays known for that."""
        contents = [(f"{each.repository}/{each.path}", each.after) for each in itertools.chain(*self.changes.values())]
        for state in (*self.trees_before_cut.values(), *(left.tree for left in self.left.values())):
            contents += [(f"{state.repository}/{path}", on_disk) for path, (_, on_disk) in state.dirty.items()]
        noted: dict[str, str] = {}
        for file, content in contents:
            if content and not noted.get(file, "").startswith(WITH_SECRET):
                noted[file] = content
        return noted

    def knows(self, key: str) -> bool:
        return key in self._parents

    def children(self, key: str) -> set[str]:
        return self._children[key]

    def inside(self, key: str | None) -> list[str]:
        return [each for child in self._children[key] for each in (child, *self.inside(child))]

    def stands(self, record: Record) -> bool:
        """Whether the next attempt would reuse it if nothing had changed. Clean-up counts only with its group."""
        current = self.records.get(record.event.key)
        if current is None or current.order != record.order:
            return False
        around = [self.records.get(key) for key in self.around(record.event.key)]
        if any(outer and outer.is_settled for outer in around):
            return True
        return record.is_settled and all(each.event.section != "finally" for each in (record, *around) if each)

    def _discard(self, keys: Iterable[str], reason: str | None, keeps_versions: bool = False) -> None:
        for key in keys:
            self.open_questions.pop(key, None)
            if key in self.last_settled:
                self.rerun_reasons[key] = reason
            for each in (key, *self.around(key)):
                self.records.pop(each, None)
                if not keeps_versions:
                    self.last_settled.pop(each, None)
