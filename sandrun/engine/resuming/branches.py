"""Keeps a run's commands and editing agents on their branch, once one of them has changed the checkout."""

import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from sandrun.errors import GitError
from sandrun.events import Snapshot


def wrong_branch(tree: str, now: str | None, wanted: str | None) -> str:
    now, wanted = (f"the branch {name}" if name else "a detached HEAD" for name in (now, wanted))
    return f"{tree} is on {now}, but this run works on {wanted}"


def how_to_switch(tree: str, branch: str | None) -> str:
    return f"switch back with `{shlex.join(['git', '-C', tree, 'switch', branch])}`" if branch else "switch back"


class BranchGuard:
    """For one attempt. Worktrees need none, as their work is brought back to their branch."""

    def __init__(self) -> None:
        self.chosen: dict[str, str | None] = {}
        self.at_start: dict[str, str | None] = {}
        self._running: Counter[str] = Counter()

    @contextmanager
    def working_in(self, tree: Snapshot, always_runs: bool) -> Iterator[None]:
        """Set-up that always runs may be what switches back after the last attempt's `finally`."""
        folder = tree.repository
        wanted = self.chosen.get(folder, tree.branch)
        is_set_up = always_runs and tree.branch == self.at_start.get(folder, wanted)
        # A node that is running may have switched just now.
        if tree.branch != wanted and not (is_set_up or self._running[folder]):
            hint = f"{how_to_switch(folder, wanted)}, then resume"
            raise GitError(wrong_branch(folder, tree.branch, wanted), hint=hint, retryable=False)
        self._running[folder] += 1
        try:
            yield
        finally:
            self._running[folder] -= 1
