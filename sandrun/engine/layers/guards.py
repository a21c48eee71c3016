"""What an agent does to a repository by accident. It is found by comparing the repository before and after the call.

- Uncommitted work of the user's that disappears is kept under a ref.
- A merge or a rebase that is left unfinished fails the node.
- So does a stash entry of the user's that vanishes into a worktree. It is put back.
- So does a write from a worktree into the checkout.
- An agent that called no tool and changed nothing gets a warning.
"""

import os
import re
import shlex
import time
from contextlib import suppress
from pathlib import Path

from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import GitError
from sandrun.events import Snapshot, WorkRescued, Worktree
from sandrun.git import rescue, stash
from sandrun.git.committing import has_conflict_markers
from sandrun.git.layout import layout_of
from sandrun.text import as_text, some

_LAST_WORDS_CHARACTERS = 300
_PATH = re.compile(r"""(?<![\w./-])(?:/|\.\./)[^\s'"`;|&<>()]+""")
_CLOCK_TICK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""


class Guards:
    """Around the call of one editing agent in a git tree."""

    def __init__(self, execution: NodeExecution, scope: Scope, before: Snapshot) -> None:
        self._execution, self._attempt, self._scope, self._before = execution, execution.attempt, scope, before
        self._tree = before.repository
        self._worktree = scope.worktree if scope.worktree_folder == self._tree else None
        self._began_at = time.time()
        self._operation_before: str | None = None
        self._stash_before: list[stash.Entry] = []
        self._tool_calls: list[str] = []

    @property
    def tool_calls(self) -> list[str] | None:
        """Where the main argument of each is to go. Only those of an agent in a worktree are needed."""
        return self._tool_calls if self._worktree else None

    async def look_before(self) -> None:
        snapshots = self._attempt.snapshots
        self._operation_before = layout_of(self._tree).operation_in_progress()
        if self._worktree:
            self._stash_before = await stash.entries(self._attempt.git, self._worktree.repository)
        elif not self._attempt.tree_use[self._tree].has_had_an_agent:
            self._attempt.tree_use[self._tree].has_had_an_agent = True
            await rescue.make_safe(snapshots, self._before)

    async def mend(self) -> GitError | None:
        """Saves what can be saved, however the call ended. Returns what is to fail the node."""
        if self._worktree is None:
            await self._rescue_uncommitted_work()
            return await self._unfinished_operation()
        taken_stash = await self._taken_stash(self._worktree)
        return taken_stash or await self._write_to_checkout(self._worktree) or await self._unfinished_operation()

    async def _rescue_uncommitted_work(self) -> None:
        attempt, use = self._attempt, self._attempt.tree_use[self._tree]
        changes = [each for each in self._execution.result.changes if each.before]
        # A file that holds only what the run's own nodes made is nobody's uncommitted work.
        unknown = [each for each in changes if each.path not in use.users_files and not use.is_the_runs(each)]
        if unknown:
            uncommitted = {each.path: each for each in await attempt.snapshots.uncommitted(self._before)}
            use.users_files |= {each.path: uncommitted[each.path] for each in unknown if each.path in uncommitted}
        lost = []
        for change in changes:
            users = use.users_files.get(change.path)
            if users and await rescue.has_disappeared(attempt.snapshots, users, change.after):
                lost.append(use.users_files.pop(change.path))
        if not lost:
            return
        ref = f"refs/sandrun/uncommitted/{attempt.recorder.folder.id}"
        kept = await rescue.keep(attempt.git, attempt.snapshots, self._tree, lost, ref)
        restore = ["git", "-C", self._tree, "--literal-pathspecs", "restore", f"--source={ref}", "--"]
        command = shlex.join(restore + (kept if len(kept) <= rescue.MOST_NAMED else ["."])) if kept else None
        paths = [each.path for each in lost]
        attempt.recorder.emit(WorkRescued(**self._execution.identity, files=tuple(paths), command=command))
        way_back = f"to bring it back: {command}" if command else "it held a secret or was too large to be kept"
        attempt.warn(f"your uncommitted work in {some(paths)} has disappeared; {way_back}", self._execution.path)

    async def _unfinished_operation(self) -> GitError | None:
        """One that was under way before may stay so, as only its commit is missing, unless conflicts remain."""
        operation = layout_of(self._tree).operation_in_progress()
        conflicts = self._attempt.snapshots.conflicts(self._tree)
        if self._worktree and operation == self._operation_before == "merge" and self._scope.feedback:
            return None  # The landing judges the round that is to resolve its conflict.
        marked = [path for path in conflicts if has_conflict_markers(Path(self._tree, path))]
        is_its_own = operation != self._operation_before or self._attempt.history.failures[self._execution.key]
        if not (marked or (operation and is_its_own)):
            return None
        what = f"a {operation}" if operation else "a conflict"
        where = f" with conflicts in {some(marked)}" if marked else ""
        undo = f", or undo it with `git {operation} --abort`" if operation else ""
        hint = f"finish it in {self._tree}{undo}, then resume"
        return GitError(f"the agent left {what} unfinished{where}", hint=hint, retryable=False)

    async def _taken_stash(self, worktree: Worktree) -> GitError | None:
        """All trees of a repository share one stash. The user may have popped an entry too, which is their business."""
        if not self._stash_before:
            return None
        git, repository = self._attempt.git, worktree.repository
        remaining = {each.commit for each in await stash.entries(git, repository)}
        changed = {each.path for each in self._execution.result.changes}
        has_used_stash = any(re.search(r"\bstash\s+(pop|drop|clear|branch)", call) for call in self._tool_calls)
        taken = []
        for entry in reversed(self._stash_before):
            is_the_users = not entry.was_made_on(worktree.branch) and not entry.was_made_on("sandrun/")
            if entry.commit in remaining or not is_the_users:
                continue
            files = await stash.files_of(git, repository, entry)
            if has_used_stash or (files and files <= changed):
                await stash.put_back(git, repository, entry)
                taken.append(entry.subject)
        if not taken:
            return None
        hint = "its changes may be in the worktree too; take them out there, then resume"
        return GitError(
            f"the agent took your stash entry, which is put back: {some(taken)}", hint=hint, retryable=False
        )

    async def _write_to_checkout(self, worktree: Worktree) -> GitError | None:
        checkout = worktree.repository
        named = {path for call in self._tool_calls for path in self._paths_in(call, checkout)}
        touched = sorted(path for path in named if self._was_touched(Path(checkout, path)))
        if not touched:
            return None
        # A file that is clean was changed by another worktree's landing.
        options = ("--porcelain", "-z", "--no-renames", "--ignored", "--untracked-files=all")
        pathspecs = (f":(literal){path}" for path in touched)
        status = await self._attempt.git.run(checkout, "status", *options, "--", *pathspecs, access="read")
        if written := [path for path in touched if any(entry[3:] == path for entry in status.fields)]:
            hint = f"look at what it did in {checkout}; a `sandbox` keeps an agent in its worktree"
            message = f"the agent left its worktree and changed {some(written)} in your checkout"
            return GitError(message, hint=hint, retryable=False)
        return None

    def _paths_in(self, tool_call: str, checkout: str) -> list[str]:
        """Those that lie in the checkout, from its top. An argument that is one path may hold spaces."""
        if "/" not in tool_call:
            return []
        words = [tool_call, *_PATH.findall(tool_call), *re.findall(r"""["']([^"']+)["']""", tool_call)]
        files = (Path(os.path.realpath(self._scope.cwd / word)) for word in words if "\0" not in word)
        outside = (file for file in files if not file.is_relative_to(self._attempt.recorder.folder.home))
        return [str(file.relative_to(checkout)) for file in outside if file.is_relative_to(checkout)]

    def _was_touched(self, file: Path) -> bool:
        """A file that was deleted has touched its folder."""
        with suppress(OSError):
            changed_at = (file if os.path.lexists(file) else file.parent).lstat().st_ctime
            return not file.is_dir() and changed_at >= self._began_at - _CLOCK_TICK_SECONDS
        return False

    def warn_if_idle(self, answer: object) -> None:
        execution, result = self._execution, self._execution.result
        is_expected = any(each.spec.expect and each.spec.expect.changes is not None for each in execution.node.lineage)
        if execution.has_acted or result.changes or result.move or result.facts.completed or is_expected:
            return
        if result.facts.agent != "echo" and not self._attempt.history.changes.get(execution.key):
            words = self._attempt.recorder.masker.clip(" ".join(as_text(answer).split()), _LAST_WORDS_CHARACTERS)
            self._attempt.warn(f"it called no tool and changed nothing; it said: {words}", execution.path)
