"""What the nodes of one attempt are doing in each git tree, and the checks that each tree must pass.

A tree is the user's checkout, a worktree or any other repository that a node works in. It is known by its folder.
"""

import asyncio
import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from sandrun.disk import has_git_data
from sandrun.engine.history import TreeEffects
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, GitError
from sandrun.event_values import FileChange, Snapshot
from sandrun.events import BranchesLeft, SnapshotTaken
from sandrun.git.calls import Git
from sandrun.git.snapshots import Snapshots
from sandrun.records.recorder import Recorder
from sandrun.records.state import WorktreeRecords
from sandrun.workflow.graph import GraphNode


@dataclass(eq=False, repr=False)
class TreeUse:
    """Keeps track of who may have changed a tree's files, which git cannot say. Contents are git's object ids."""

    editors: int = 0
    """The number of commands and editing agents that are running there. Checks do not count."""
    editors_begun: int = 0
    checks: int = 0
    programs_before_snapshot: int | None = None
    """If this equals `Trees.programs_begun`, no program has run during or since the tree's last snapshot."""
    has_had_an_agent: bool = False
    is_unwatched: bool = False
    """No snapshot is taken unless a node's success depends on it. That is so once git has failed to take one."""

    first_snapshot: Snapshot | None = None
    """The files as they were before any node of the run changed them."""
    users_files: dict[str, FileChange] = field(default_factory=dict)
    """The user's uncommitted changes, as they were before any node changed those files."""
    knows_first_files: bool = False
    """Whether `users_files` has what was uncommitted in the first snapshot."""
    left_by_nodes: dict[str, str | None] = field(default_factory=dict)
    """The content that the run's own nodes last gave each file."""
    changed_by_commands: set[str] = field(default_factory=set)
    """The files that have changed only while commands ran. The user may have saved them meanwhile."""
    unconfirmed_rewrites: dict[str, tuple[str, set[str]]] = field(default_factory=dict)
    """For each check that is to run once more, the id of the snapshot that it left, and the files that had changed."""
    by_products: dict[str, str | None] = field(default_factory=dict)
    """The untracked files that checks made, with the content that a check last left."""
    end_marks: set[Path] = field(default_factory=set)
    """After a kill, these files tell what the running checks have made. An editor that begins deletes them."""
    edits_by_a_person: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """The content before and after, for each file that was changed while a question waited."""

    inherited_changes: tuple[FileChange, ...] = ()
    """What another run's agents left in a worktree that was taken over, until an agent here makes it its own."""

    @property
    def editors_ended(self) -> int:
        return self.editors_begun - self.editors

    @contextmanager
    def checking(self) -> Iterator[None]:
        self.checks += 1
        try:
            yield
        finally:
            self.checks -= 1

    @contextmanager
    def editing(self) -> Iterator[None]:
        self.editors += 1
        self.editors_begun += 1
        for mark in self.end_marks:
            mark.unlink(missing_ok=True)
        try:
            yield
        finally:
            self.editors -= 1

    def add_changes(self, changes: Iterable[FileChange], node_kind: str) -> None:
        for change in changes:
            if node_kind == "agent":
                self.changed_by_commands.discard(change.path)
            elif change.path not in self.left_by_nodes:
                self.changed_by_commands.add(change.path)
            self.left_by_nodes[change.path] = change.after

    def may_be_users(self, path: str) -> bool:
        return path in self.users_files or path in self.changed_by_commands

    def was_left_by_a_node(self, change: FileChange) -> bool:
        """Tells whether, before this change, the file was as a node of the run had left it."""
        return self.left_by_nodes.get(change.path) == change.before

    def is_by_product(self, change: FileChange) -> bool:
        """Tells whether the change is a check's doing, or only removes what a check made."""
        return change.path in self.by_products and change.after in (self.by_products[change.path], None)


class Trees:
    """The trees that the run works in. It starts from what the earlier attempts did to them."""

    def __init__(self, git: Git, snapshots: Snapshots, worktrees: WorktreeRecords, past: TreeEffects) -> None:
        self.git = git
        self.snapshots = snapshots
        self.worktrees = worktrees
        self.required_checks = RequiredChecks()
        self.use: dict[str, TreeUse] = defaultdict(TreeUse)
        self.own = set(past.trees)
        """The trees that the run's commands and agents have run in, or are about to."""
        self.changed_outside: set[str] = set()
        """The trees that someone else has changed since the last attempt."""
        self.own_branches: set[str | None] = set()
        """The branches that the run's nodes have committed or switched to."""
        self.branches = BranchGuard()
        # A program may write to any tree, so these count over all of them.
        self.programs_begun = 0
        self.programs_ended = 0

        for tree, history in past.trees.items():
            self.use[tree] = TreeUse(
                first_snapshot=history.first_snapshot,
                left_by_nodes=dict(history.left_by_nodes),
                by_products=dict(history.by_products),
                inherited_changes=history.inherited_changes,
            )
            self.own_branches.update(record.event.move.branch for record in history.moves if record.event.move)

    def has_landed_in_worktree(self, node: GraphNode, scope: Scope) -> bool:
        """Tells whether the node's worktree was merged into the one around it, which must then pass its checks."""
        outer = scope.workplace.worktree
        if outer is None:
            return False
        folders = self.worktrees.folders_by_key.get(scope.id_of(node).key, ())
        records = [self.worktrees.by_folder[folder] for folder in folders]
        return any(record.is_merged and record.worktree.target == outer.branch for record in records)

    @contextmanager
    def running_program(self) -> Iterator[None]:
        self.programs_begun += 1
        try:
            yield
        finally:
            self.programs_ended += 1


class SnapshotLog:
    """Records each new snapshot that differs from its tree's last one."""

    def __init__(self, trees: Trees, recorder: Recorder) -> None:
        self._trees = trees
        self._recorder = recorder
        self._last: dict[str, tuple[Snapshot, set[str]]] = {}
        trees.snapshots.on_taken = self._record
        for snapshot in trees.snapshots.all_latest():  # The planner of a resume took these.
            self._record(snapshot)

    def _record(self, snapshot: Snapshot) -> None:
        own_files = set(self._trees.snapshots.sorter.own_files[snapshot.repository])
        last, recorded_files = self._last.get(snapshot.repository, (None, set()))
        if (last, recorded_files) != (snapshot, own_files):
            self._last[snapshot.repository] = snapshot, own_files
            new_files = tuple(sorted(own_files - recorded_files))
            self._recorder.emit(SnapshotTaken(snapshot=snapshot, own_files=new_files))

    async def record_ending(self) -> None:
        """Records how the attempt leaves its trees and branches.

        A tree keeps the snapshot from its last node, so that what a person did since counts as an outside change.
        """
        trees = self._trees
        worktrees = [each.worktree for each in trees.worktrees.by_folder.values()]
        branches = trees.own_branches | {name for each in worktrees for name in (each.branch, each.target)}
        for tree in sorted(trees.own | {each.repository for each in worktrees}):
            if trees.use[tree].is_unwatched or not has_git_data(tree):
                continue
            with suppress(Failure, OSError):
                if tree in trees.own and not trees.snapshots.latest(tree):
                    await trees.snapshots.take(tree)
                if branches and tree not in trees.worktrees.by_folder:
                    all_tips = await trees.git.branch_tips(tree)
                    tips = {name: tip for name, tip in all_tips.items() if name in branches}
                    self._recorder.emit(BranchesLeft(repository=tree, tips=tips))


class BranchGuard:
    """Keeps a run's commands and editing agents on their branch, once one of them has changed the checkout.

    Worktrees need no guard, as their work is brought back to their branch. A branch of None is a detached HEAD.
    """

    def __init__(self) -> None:
        self.chosen: dict[str, str | None] = {}
        """The branch that the run works on in each tree."""
        self.at_start: dict[str, str | None] = {}
        """The branch that each tree was on when a resume began."""
        self._running: Counter[str] = Counter()

    @contextmanager
    def working_in(self, snapshot: Snapshot, always_runs: bool) -> Iterator[None]:
        """Surrounds a node's work. Raises GitError if the branch was switched from outside."""
        tree = snapshot.repository
        wanted = self.chosen.get(tree, snapshot.branch)
        # Set-up that always runs may be what switches back after the last attempt's `finally`.
        is_set_up = always_runs and snapshot.branch == self.at_start.get(tree, wanted)
        may_have_just_switched = self._running[tree] > 0
        if snapshot.branch != wanted and not (is_set_up or may_have_just_switched):
            hint = f"{how_to_switch(tree, wanted)}, then resume"
            raise GitError(wrong_branch(tree, snapshot.branch, wanted), hint=hint, retryable=False)
        self._running[tree] += 1
        try:
            yield
        finally:
            self._running[tree] -= 1


def wrong_branch(tree: str, now: str | None, wanted: str | None) -> str:
    return f"{tree} is on {_describe_branch(now)}, but this run works on {_describe_branch(wanted)}"


def _describe_branch(name: str | None) -> str:
    if not name:
        return "a detached HEAD"
    return f"the branch {name}"


def how_to_switch(tree: str, branch: str | None) -> str:
    if not branch:
        return "switch back"
    return f"switch back with `{shlex.join(['git', '-C', tree, 'switch', branch])}`"


@dataclass(eq=False, repr=False)
class RequiredCheck:
    """A check that must still pass when the work is delivered."""

    node: GraphNode
    scope: Scope
    tree: str | None
    signature: Hashable
    """This is the same for checks that run the same command in the same way."""
    has_passed: bool = False
    passed_on: Snapshot | None = None
    """The files that it passed on, if they are known."""
    is_from_record: bool = False
    """The check passed in an earlier attempt, and no command or editing agent has come after it in this one."""


class RequiredChecks:
    """The attempt's required checks, by the folder of their worktree. Those in no worktree are under None."""

    def __init__(self) -> None:
        self._checks: dict[str | None, dict[RequiredCheck, None]] = defaultdict(dict)  # Each dict is an ordered set.
        self.locks: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.has_some_from_record: set[str | None] = set()

    def add(self, check: RequiredCheck) -> None:
        self._checks[check.scope.workplace.worktree_folder][check] = None
        for checks_of_round in check.scope.loops.checks_of_rounds:
            checks_of_round.append(check)
        if check.is_from_record:
            self.has_some_from_record.add(check.scope.workplace.worktree_folder)

    def release(self, checks: Iterable[RequiredCheck]) -> None:
        for check in checks:
            self._checks[check.scope.workplace.worktree_folder].pop(check, None)

    def has_any(self, worktree_folder: str | None) -> bool:
        return bool(self._checks.get(worktree_folder))

    def of(self, worktree_folder: str | None) -> list[RequiredCheck]:
        return list(self._checks.get(worktree_folder, ()))
