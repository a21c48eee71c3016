"""What the nodes of one attempt are doing in each git tree, and the checks that each tree must pass.

A tree is the user's checkout, a worktree or any other repository that a node works in. It is known by its folder.
"""

import asyncio
import shlex
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from sandrun.disk import has_git_data
from sandrun.engine.history import TreeEffects, TreeHistory
from sandrun.engine.scope import Rendering, Scope
from sandrun.errors import Failure, GitError
from sandrun.event_values import FileChange, Snapshot
from sandrun.events import BranchesLeft, SnapshotTaken
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.snapshots import Snapshots
from sandrun.records.recorder import Recorder
from sandrun.records.state import WorktreeRecords
from sandrun.workflow.graph import GraphNode

if TYPE_CHECKING:
    from sandrun.nodes.command import RunNode


class TreeUse:
    """Keeps track of who may have changed a tree's files, which git cannot say. Contents are git's object ids."""

    def __init__(self, past: TreeHistory) -> None:
        self.editors = 0
        """This many commands and editing agents are running there. Checks do not count."""
        self.editors_begun = 0
        self.checks = 0
        """This many checks are running there."""
        self.programs_before_snapshot: int | None = None
        """If this equals `Trees.programs_begun`, no program has run during or since the tree's last snapshot."""
        self.has_had_an_agent = False
        self.is_unwatched = False
        """No snapshot is taken unless a node's success depends on it. That is so once git has failed to take one."""

        self.first_snapshot = past.first_snapshot
        """This shows the files as they were before any node of the run changed them."""
        self.users_files: dict[str, FileChange] = {}
        """These are the user's uncommitted changes, as they were before any node changed those files."""
        self._knows_first_files = False
        self.left_by_nodes = dict(past.left_by_nodes)
        """This has the content that the run's own nodes last gave each file."""
        self.changed_by_commands: set[str] = set()
        """These files have changed only while commands ran. The user may have saved them meanwhile."""
        self.unconfirmed_rewrites: dict[str, tuple[str, set[str]]] = {}
        """For each check that is to run once more, this has the id of the snapshot it left, and the changed files."""
        self.by_products = dict(past.by_products)
        """Checks made these untracked files. Each has the content that a check last left."""
        self.end_marks: set[Path] = set()
        """After a kill, these files tell what the running checks have made. An editor that begins deletes them."""
        self.edits_by_a_person: dict[str, tuple[str | None, str | None]] = {}
        """This has the content before and after, for each file that was changed while a question waited."""
        self.inherited_changes = past.inherited_changes
        """Another run's agents left these in a worktree that was taken over. The first agent here adopts them."""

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

    async def learn_first_files(self, snapshots: Snapshots) -> None:
        """Adds what was uncommitted when the run began to `users_files`. That takes a call to git, once."""
        if self.first_snapshot and not self._knows_first_files:
            self.users_files = await uncommitted_in(snapshots, self.first_snapshot) | self.users_files
            self._knows_first_files = True

    def users_work_in(self, uncommitted: FileChange) -> FileChange | None:
        """Returns the user's own change to an uncommitted file, if there is one, and remembers it.

        In a file that is as a node left it, only what was uncommitted before any node changed it is the user's.
        """
        if self.left_by_nodes.get(uncommitted.path) != uncommitted.after:
            self.users_files[uncommitted.path] = uncommitted
        return self.users_files.get(uncommitted.path)

    def may_be_users(self, path: str) -> bool:
        return path in self.users_files or path in self.changed_by_commands

    def was_left_by_a_node(self, change: FileChange) -> bool:
        """Tells whether, before this change, the file was as a node of the run had left it."""
        return self.left_by_nodes.get(change.path) == change.before

    def is_by_product(self, change: FileChange) -> bool:
        """Tells whether the change is a check's doing, or only removes what a check made."""
        return change.path in self.by_products and change.after in (self.by_products[change.path], None)


async def uncommitted_in(snapshots: Snapshots, snapshot: Snapshot) -> dict[str, FileChange]:
    try:
        return {each.path: each for each in await snapshots.uncommitted(snapshot)}
    except GitError:  # The repository has dropped the commit that it rests on.
        return {}


class Trees:
    """The trees that the run works in. It starts from what the earlier attempts did to them."""

    def __init__(self, git: Git, snapshots: Snapshots, worktrees: WorktreeRecords, past: TreeEffects) -> None:
        self.git = git
        self.snapshots = snapshots
        self.worktrees = worktrees
        self.required_checks = RequiredChecks()
        self.use: dict[str, TreeUse] = defaultdict(lambda: TreeUse(TreeHistory()))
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
            self.use[tree] = TreeUse(history)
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


class RequiredCheck:
    """A check that must still pass when the work is delivered."""

    def __init__(self, node: GraphNode, scope: Scope, tree: str | None, signature: Hashable) -> None:
        self.node = node
        self.scope = scope
        self.tree = tree
        self.signature = signature
        """This is the same for checks that run the same command in the same way."""
        self.has_passed = False
        self.passed_on: Snapshot | None = None
        """The files that it passed on, if they are known."""
        self.is_from_record = False
        """The check passed in an earlier attempt, and no command or editing agent has come after it in this one."""

    @property
    def key(self) -> str:
        """Returns the key under which the check's runs are recorded."""
        return self.scope.id_of(self.node).key


def as_required(check: GraphNode, scope: Scope, rendering: Rendering) -> RequiredCheck:
    """Returns the check as one that is required in that scope, and has not passed yet."""
    scope = replace(scope, section="check", mode=scope.mode.but(always_run=False))
    own = rendering.own_scope(check, scope)
    command = cast("RunNode", check.spec).as_typed(rendering.renderer(check, own))
    cwd = own.workplace.cwd
    signature = (command, cwd, frozenset(own.env.declared.items()), own.workplace.sandbox is None)
    return RequiredCheck(check, scope, repository_of(cwd), signature)


class RequiredChecks:
    """The attempt's required checks, by the folder of their worktree. Those in no worktree are under None."""

    def __init__(self) -> None:
        self._checks: dict[str | None, dict[RequiredCheck, None]] = defaultdict(dict)  # Each dict is an ordered set.
        self.locks: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.has_some_from_record: set[str | None] = set()
        """The folders that have a check whose `is_from_record` is true."""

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
