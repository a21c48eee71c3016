"""What the nodes of one attempt are doing in each git tree, and the checks that are owed there."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import field

from sandrun.engine.scope import Scope
from sandrun.events import FileChange, NodeFinished, Snapshot
from sandrun.light_dataclasses import mutable_dataclass
from sandrun.workflow.graph import GraphNode


@mutable_dataclass
class TreeUse:
    """git cannot say who changed a file, so this keeps track of who may have."""

    editors: int = 0
    """The commands and editing agents that are running there, but for checks."""
    checks: int = 0
    editors_begun: int = 0
    programs_before_snapshot: int | None = None
    """How many of the attempt's programs had ended when its latest snapshot for a verdict was begun."""
    by_products: dict[str, str | None] = field(default_factory=dict)
    """The untracked files that checks made, with the content that a check last left."""
    edits_by_a_person: dict[str, tuple[str | None, str | None]] = field(default_factory=dict)
    """The content before and after, of the files that were changed while a question waited."""
    left_by_nodes: dict[str, str | None] = field(default_factory=dict)
    """The content that the run's own nodes last gave each file."""
    first_snapshot: Snapshot | None = None
    """The files before any node of the run changed them."""
    users_files: dict[str, FileChange] = field(default_factory=dict)
    """The user's uncommitted changes, as they were before any node changed those files."""
    inherited_changes: tuple[FileChange, ...] = ()
    """What another run's agents left in a worktree that was taken over, until an agent here has made them its own."""
    inherited_call: NodeFinished | None = None
    """The last of those agents' calls, if it is to stand for the first one here."""
    has_had_an_agent: bool = False
    is_unreadable: bool = False

    @contextmanager
    def in_use(self, by_a_check: bool) -> Iterator[None]:
        if by_a_check:
            self.checks += 1
        else:
            self.editors += 1
            self.editors_begun += 1
        try:
            yield
        finally:
            if by_a_check:
                self.checks -= 1
            else:
                self.editors -= 1

    def is_the_runs(self, change: FileChange) -> bool:
        """Whether the file was as a node of the run had left it, before this change."""
        return self.left_by_nodes.get(change.path) == change.before

    def is_by_product(self, change: FileChange) -> bool:
        """Whether it is a check's doing, or only removes what a check made."""
        return change.path in self.by_products and change.after in (self.by_products[change.path], None)


@mutable_dataclass
class OwedCheck:
    """A check that must still be true when the work is delivered."""

    node: GraphNode
    scope: Scope
    tree: str | None
    signature: Hashable
    """It is the same for checks that run the same command in the same way."""
    has_passed: bool
    passed_on: Snapshot | None
    """None if it is not known which files it saw."""
    is_from_record: bool = False
    """Its pass is an earlier attempt's, and neither a command nor an editing agent has come after it yet."""


class OwedChecks:
    """By the folder of their worktree. Those in no worktree are under None."""

    def __init__(self) -> None:
        self._owed: dict[str | None, dict[OwedCheck, None]] = defaultdict(dict)
        self.locks: dict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.has_some_from_record: set[str | None] = set()

    def add(self, check: OwedCheck) -> None:
        self._owed[check.scope.worktree_folder][check] = None
        for of_round in check.scope.checks_of_rounds:
            of_round.append(check)
        if check.is_from_record:
            self.has_some_from_record.add(check.scope.worktree_folder)

    def release(self, checks: Iterable[OwedCheck]) -> None:
        for check in checks:
            self._owed[check.scope.worktree_folder].pop(check, None)

    def has_any(self, worktree_folder: str | None) -> bool:
        return bool(self._owed.get(worktree_folder))

    def of(self, worktree_folder: str | None) -> list[OwedCheck]:
        return list(self._owed.get(worktree_folder, ()))
