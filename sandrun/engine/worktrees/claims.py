"""What no two worktrees may have at once: a named branch, and the port in `$SANDRUN_PORT`.

A later round or node goes on with a named branch, but another item never does.
"""

import asyncio
import fcntl
import os
import random
import socket
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandrun.disk import PRIVATE_FILE
from sandrun.engine.context import AttemptContext
from sandrun.errors import GitError
from sandrun.execution_id import ExecutionId, Item, with_labels
from sandrun.workflow.graph import GraphNode


def are_fellow_items(path: str, other: str) -> bool:
    """Whether two executions of one node first differ in the item of a `for_each`, and not in a round."""
    ours, theirs = ExecutionId.parse(path), ExecutionId.parse(other)
    return ours.node == theirs.node and isinstance((ours.parting(theirs) or (None,))[0], Item)


def claim_branch(
    attempt: AttemptContext, shared: "WorktreeState", node: GraphNode, path: str, repo: str, branch: str, folder: str
) -> None:
    """git refuses a shared branch only while both are at work, so that the outcome would depend on their timing."""
    node = attempt.loaded.graph.nodes[node.id]
    users = [shared.branch_users.get((repo, branch, node))]
    # An item that a resume reuses never comes here.
    if (record := attempt.worktrees.by_branch.get((repo, branch))) and record.worktree.folder != folder:
        users.append(record.opened.path)
    if other := next((each for each in users if each and are_fellow_items(path, each)), None):
        fix = "put `{{ index }}` or something else of the item's own in `worktree.branch`"
        name = record.opened.name if record and record.opened.path == other else None
        name = name or with_labels(other, attempt.recorder.labels.get(other, ()))
        raise GitError(f"{name} has the branch {branch} too; {fix}", retryable=False)
    shared.branch_users[repo, branch, node] = path


def folder_to_take_over(attempt: AttemptContext, node: GraphNode, path: str, repo: str, branch: str) -> str | None:
    """The worktree that an earlier round or node left on the branch, with its uncommitted work."""
    record = attempt.worktrees.by_branch.get((repo, branch))
    if record is None or not (other := record.opened.path):
        return None
    if other == path:
        return record.worktree.folder
    node, earlier = attempt.loaded.graph.nodes[node.id], attempt.loaded.graph.nodes.get(ExecutionId.parse(other).node)
    is_over = not are_fellow_items(path, other) if earlier is node else earlier and node.follows(earlier)
    return record.worktree.folder if record.is_kept and is_over else None


# Below the ports that the system gives to outgoing connections, so that none takes one meanwhile.
_PORTS = range(20000, 32000)


class Ports:
    """A port is claimed by a lock on that byte of a file which all runs share, so a claim ends with its process."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._descriptor: int | None = None
        self._claimed: set[int] = set()
        """A process is granted a lock that it holds already, so it must know its own."""

    @contextmanager
    def claim(self) -> Iterator[int]:
        if self._descriptor is None:
            self._descriptor = os.open(self._file, os.O_RDWR | os.O_CREAT, PRIVATE_FILE)
        descriptor, first = self._descriptor, random.randrange(len(_PORTS))
        port = next((each for each in (*_PORTS[first:], *_PORTS[:first]) if self._take(descriptor, each)), None)
        if port is None:
            raise GitError("there is no free port for the worktree's $SANDRUN_PORT")
        self._claimed.add(port)
        try:
            yield port
        finally:
            self._claimed.remove(port)
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, port)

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


class WorktreeState:
    """What the worktrees of one attempt share."""

    def __init__(self, ports_file: Path) -> None:
        self.ports = Ports(ports_file)
        self.branch_users: dict[tuple[str, str, GraphNode], str] = {}
        """For each repository, branch and node, the path of the item that took the branch."""
        self.takeover_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        """A lock for each run whose worktrees are being taken over."""
        self.ready_repositories: set[tuple[str, str]] = set()
        """Each repository with what it has been found ready for, so that git is asked once."""
