"""Hands out what no two worktrees may have at once: a folder, a branch, and the port in `$SANDRUN_PORT`.

A later round or node goes on with a named branch, but another item never does.
"""

import asyncio
import fcntl
import itertools
import os
import random
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandrun.disk import PRIVATE_FILE
from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.execution_id import ExecutionId, InWorktree, Item, with_labels
from sandrun.git.branches import OWN_PREFIX, as_name_part, as_slug, checked_branch
from sandrun.git.worktrees import is_intact
from sandrun.records.state import owner_of
from sandrun.records.store import RunFolder
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode

# These lie below the ports that the system gives to outgoing connections, so that none takes one meanwhile.
_PORTS = range(20000, 32000)


class WorktreeState:
    """What the worktrees of one attempt share."""

    def __init__(self, ports_file: Path) -> None:
        self.ports = Ports(ports_file)
        self.branch_users: dict[tuple[str, str, GraphNode], str] = {}
        """This has the path of the item that took a branch, by repository, branch and node."""
        self.takeover_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """This has a lock for each run whose worktrees are being taken over."""
        self.ready_repositories: set[tuple[str, str]] = set()
        """This has pairs of a repository and what it is known to allow, such as "can commit", to ask git only once."""


def branch_and_folder(attempt: AttemptContext, node: GraphNode, scope: Scope, repository: str) -> tuple[str, str]:
    """Chooses a worktree's branch and folder. They are the same in every attempt, so that a resume finds the work."""
    execution_id = scope.id_of(node)
    named = _named_branch(attempt, node, scope)

    for folder, branch in _kept_worktrees(attempt, scope, execution_id.key or None):
        is_its_branch = branch == named if named else branch.startswith(OWN_PREFIX)
        is_recorded = folder in attempt.trees.worktrees.by_folder
        if is_its_branch and (is_recorded or is_intact(Worktree(repository, folder, branch, base=""))):
            return branch, folder

    if named and execution_id.path:
        earlier_folder = _folder_left_on_branch(attempt, node, execution_id.path, repository, named)
        if earlier_folder:
            return named, earlier_folder

    name = _folder_name(attempt, execution_id, named)
    run_folder = attempt.recorder.folder
    return named or f"{OWN_PREFIX}{run_folder.id}/{name}", str(run_folder.worktrees / name)


def _named_branch(attempt: AttemptContext, node: GraphNode, scope: Scope) -> str | None:
    """Renders `worktree.branch`, if the node has one."""
    assert node.spec.worktree
    template = node.spec.worktree.branch
    if not template:
        return template
    render = attempt.rendering.renderer(node, scope)
    branch = checked_branch(render.text(template, "worktree.branch", as_name_part).strip())
    if _holds_secret(attempt, branch):
        raise GitError("`worktree.branch` holds a secret", retryable=False)
    return branch


def _kept_worktrees(attempt: AttemptContext, scope: Scope, key: str | None) -> list[tuple[str, str]]:
    """Returns the folder and branch where any run left this item unfinished, and those that this run has taken over."""
    records = attempt.trees.worktrees
    kept = []
    turn = scope.loops.backlog_turn
    remembered = turn and turn.kept_worktree(key)
    if remembered:
        folder, _ = remembered
        if other_owner(attempt, folder) or folder in records.by_folder:
            kept.append(remembered)
    for folder in records.folders_by_key.get(key, ()):
        if folder in records.taken_over or Path(folder).parent != attempt.recorder.folder.worktrees:
            kept.append((folder, records.by_folder[folder].worktree.branch))
    return kept


def _folder_name(attempt: AttemptContext, execution_id: ExecutionId, named: str | None) -> str:
    """Returns the node's name. Where that is not unique, the item's label and a digest follow it."""
    key = execution_id.key or None
    name = execution_id.node.rpartition("/")[2] or "all.nodes"
    is_nested = "/" in execution_id.node
    is_in_a_loop = any(not isinstance(step, InWorktree) for step in execution_id.steps)
    if not (named or is_nested or is_in_a_loop):
        return name
    ending = f".{digest(key, named)[:8]}"
    # The ending alone tells worktrees apart, so one that is recorded keeps its name whatever its label is now.
    for folder in attempt.trees.worktrees.folders_by_key.get(key, ()):
        if folder.endswith(ending):
            return Path(folder).name
    slug = as_slug(" ".join(f"{item.key or ''} {item.label}" for item in execution_id.items))
    if slug and not _holds_secret(attempt, slug):
        return f"{name}.{slug}{ending}"
    return name + ending


def _holds_secret(attempt: AttemptContext, text: str) -> bool:
    return attempt.recorder.masker.mask_text(text) != text


def other_owner(attempt: AttemptContext, folder: str) -> RunFolder | None:
    """Returns the other run in this store whose kept worktree the folder is."""
    ours = attempt.recorder.folder
    owner = RunFolder(ours.path.with_name(owner_of(folder)))
    is_in_the_store = os.path.dirname(os.path.dirname(folder)) == str(ours.worktrees.parent)
    if is_in_the_store and owner != ours and os.path.isdir(folder) and owner.journal.exists():
        return owner
    return None


def are_fellow_items(path: str, other: str) -> bool:
    """Returns whether two executions of one node first differ in the item of a `for_each`, and not in a round."""
    ours = ExecutionId.parse(path)
    theirs = ExecutionId.parse(other)
    first_difference = ours.first_differing_steps(theirs)
    if ours.node != theirs.node or first_difference is None:
        return False
    return isinstance(first_difference[0], Item)


def claim_branch(
    attempt: AttemptContext, shared: WorktreeState, node: GraphNode, path: str, repo: str, branch: str, folder: str
) -> None:
    """Gives the branch to the execution at `path`. Raises GitError if another item of the node has or had it.

    git refuses a shared branch only while both are at work, so the outcome would otherwise depend on their timing.
    """
    node = attempt.loaded.graph.nodes[node.id]
    users = [shared.branch_users.get((repo, branch, node))]
    # An item that a resume reuses never comes here, so only the record knows of it.
    record = attempt.trees.worktrees.by_branch.get((repo, branch))
    if record and record.worktree.folder != folder:
        users.append(record.opened.path)
    for other in users:
        if other and are_fellow_items(path, other):
            if record and record.opened.path == other and record.opened.name:
                name = record.opened.name
            else:
                name = with_labels(other, attempt.recorder.labels.get(other, ()))
            fix = "put `{{ index }}` or something else of the item's own in `worktree.branch`"
            raise GitError(f"{name} has the branch {branch} too; {fix}", retryable=False)
    shared.branch_users[repo, branch, node] = path


def _folder_left_on_branch(attempt: AttemptContext, node: GraphNode, path: str, repo: str, branch: str) -> str | None:
    """Returns the worktree that an earlier round or node left on the branch, with its uncommitted work."""
    record = attempt.trees.worktrees.by_branch.get((repo, branch))
    if record is None or not record.opened.path:
        return None
    earlier_path = record.opened.path
    if earlier_path == path:
        return record.worktree.folder
    nodes = attempt.loaded.graph.nodes
    node = nodes[node.id]
    earlier_node = nodes.get(ExecutionId.parse(earlier_path).node)
    if earlier_node is node:
        has_ended = not are_fellow_items(path, earlier_path)
    else:
        has_ended = earlier_node is not None and node.follows(earlier_node)
    if has_ended and record.is_kept:
        return record.worktree.folder
    return None


class Ports:
    """Claims a port by a lock on that byte of a file which all runs share, so that a claim ends with its process."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._descriptor: int | None = None
        # A process is granted a lock that it holds already, so it must know its own.
        self._claimed: set[int] = set()

    @contextmanager
    def claim(self) -> Iterator[int]:
        if self._descriptor is None:
            self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        descriptor = self._descriptor
        port = self._take_any(descriptor)
        self._claimed.add(port)
        try:
            yield port
        finally:
            self._claimed.remove(port)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, port)

    def _take_any(self, descriptor: int) -> int:
        first = random.randrange(len(_PORTS))
        for port in itertools.chain(_PORTS[first:], _PORTS[:first]):
            if self._take(descriptor, port):
                return port
        raise GitError("there is no free port for the worktree's $SANDRUN_PORT")

    def _take(self, descriptor: int, port: int) -> bool:
        if port in self._claimed:
            return False
        try:
            with socket.socket() as probe:
                probe.bind(("", port))
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
        except OSError:
            return False
        return True

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
