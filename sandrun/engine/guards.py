"""Finds what an agent has done to a repository by accident, by comparing it before and after the call.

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
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.engine.trees import uncommitted_in
from sandrun.errors import GitError
from sandrun.event_values import FileChange, Snapshot, Worktree
from sandrun.events import WorkRescued
from sandrun.git import rescue
from sandrun.git.branches import OWN_PREFIX
from sandrun.git.status import has_conflict_markers
from sandrun.providers.registry import ECHO
from sandrun.text import as_text, some

_LAST_WORDS_CHARACTERS = 300
_WORD = r"""[^\s'"`;|&<>()=]+"""
_QUOTED = r"""["']([^"'\n]+)(?=["'])"""
_HOME = r"(?<![\w/])(?:~|\$HOME|\$\{HOME\})/"
_CHANGE_OF_FOLDER = r"""\bcd\s+("[^"]+"|'[^']+'|[^\s;&|)]+)"""
_TAKES_FROM_STASH = r"\bstash\s+(pop|drop|clear|branch)"
_CLOCK_TICK_SECONDS = 0.02
"""A file's time may lag the clock by this much."""


class Guards:
    """Guards one call of an editing agent. Call `begin` before it, and `end` after it."""

    def __init__(self, execution: NodeExecution, scope: Scope, before: Snapshot) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._scope = scope
        self._before = before
        self._tree = before.repository
        self._worktree = scope.workplace.worktree if scope.workplace.worktree_folder == self._tree else None
        self._began_at = time.time()
        self._operation_before: str | None = None
        self._uncommitted_paths: Collection[str] | None = None
        """The files that were uncommitted before the call, if that is known without asking git."""
        self._stash_before: list[rescue.StashEntry] = []
        self._tool_calls: list[str] = []

    @property
    def tool_calls(self) -> list[str] | None:
        """The list that gets the main argument of each tool call. Only an agent in a worktree needs one."""
        return self._tool_calls if self._worktree else None

    async def begin(self) -> None:
        snapshots = self._attempt.trees.snapshots
        use = self._attempt.trees.use[self._tree]
        self._operation_before = snapshots.layout(self._tree).operation_in_progress()
        if snapshots.latest(self._tree) == self._before:
            self._uncommitted_paths = snapshots.uncommitted_paths(self._tree)
        if self._worktree:
            self._stash_before = await rescue.stash_entries(self._attempt.trees.git, self._worktree.repository)
        elif not use.has_had_an_agent:
            use.has_had_an_agent = True
            if snapshots.has_stored_changes(self._tree):
                await rescue.make_safe(snapshots, self._before)
            if use.first_snapshot and use.first_snapshot != self._before:
                await rescue.make_safe(snapshots, use.first_snapshot)

    async def end(self, changes: Sequence[FileChange]) -> GitError | None:
        """Saves what can be saved, however the call ended. Returns the error that is to fail the node, if any."""
        if self._worktree is None:
            await self._rescue_uncommitted_work(changes)
            return self._unfinished_operation()
        taken_stash = await self._taken_stash(self._worktree)
        return taken_stash or await self._stray_write_error(self._worktree) or self._unfinished_operation()

    async def _rescue_uncommitted_work(self, changes: Sequence[FileChange]) -> None:
        if not changes:
            return
        attempt = self._attempt
        moved = {each.after for each in changes if each.before is None}
        overwritten = [each for each in changes if each.before and each.before not in moved]
        git = attempt.trees.snapshots.reader(self._tree)
        at_stake = await self._users_work_in(overwritten)
        lost = [users for users, change in at_stake if await rescue.has_disappeared(git, users, change)]
        kept = [each for each in lost if rescue.can_keep(each)]
        if kept:
            ref = rescue.ref_of_run(attempt.recorder.folder.id)
            command = await rescue.keep(attempt.trees.git, attempt.trees.snapshots, self._tree, kept, ref)
            self._report_loss(kept, command)
        beyond_rescue = [each for each in lost if not rescue.can_keep(each)]
        if beyond_rescue:
            self._report_loss(beyond_rescue, None)

    async def _users_work_in(self, changes: list[FileChange]) -> list[tuple[FileChange, FileChange]]:
        """For each of these files in which the user had uncommitted work, returns the user's change and the agent's."""
        use = self._attempt.trees.use[self._tree]
        snapshots = self._attempt.trees.snapshots
        if self._uncommitted_paths is not None:
            changes = [each for each in changes if each.path in self._uncommitted_paths]
        if any(map(use.was_left_by_a_node, changes)):
            await use.learn_first_files(snapshots)
        changes = [each for each in changes if use.may_be_users(each.path) or not use.was_left_by_a_node(each)]
        if not changes:
            return []
        uncommitted = await uncommitted_in(snapshots, self._before)
        at_stake = []
        for change in changes:
            present = uncommitted.get(change.path)
            if present is None:
                continue
            is_wiped_out = change.after in (None, present.before)
            users = use.users_work_in(present)
            if is_wiped_out and change.path in use.changed_by_commands:
                at_stake.append((present, change))
            elif users:
                at_stake.append((users, change))
        return at_stake

    def _report_loss(self, lost: list[FileChange], command: str | None) -> None:
        paths = [each.path for each in lost]
        self._attempt.recorder.emit(WorkRescued(**self._execution.identity, files=tuple(paths), command=command))
        way_back = "it held a secret or was too large to be kept"
        if command:
            way_back = f"to bring it back: {command}"
        self._attempt.warn(f"uncommitted work in {some(paths)} has disappeared; {way_back}", self._execution.path)

    def _unfinished_operation(self) -> GitError | None:
        """Returns an error if the agent has left conflict markers, or a merge or rebase unfinished.

        A merge or rebase that was under way before the call may stay so, unless conflicts remain.
        """
        operation = self._attempt.trees.snapshots.layout(self._tree).operation_in_progress()
        if self._worktree and operation == self._operation_before == "merge" and self._scope.feedback:
            return None  # The landing judges the round that is to resolve its conflict.
        conflicts = self._attempt.trees.snapshots.conflicts(self._tree)
        marked = [path for path in conflicts if has_conflict_markers(Path(self._tree, path))]
        is_its_own = operation != self._operation_before or self._last_failed_with_git_error()
        if not (marked or (operation and is_its_own)):
            return None
        what = "a conflict"
        undo = ""
        if operation:
            what = f"`git {operation}`"
            undo = f", or undo it with `{shlex.join(['git', '-C', self._tree, operation, '--abort'])}`"
        where = f" with conflicts in {some(marked)}" if marked else ""
        hint = f"finish it in {self._tree}{undo}, then resume"
        return GitError(f"the agent left {what} unfinished{where}", hint=hint, retryable=False)

    def _last_failed_with_git_error(self) -> bool:
        """Tells whether an earlier attempt may have left the merge or rebase, which a resume must not let pass."""
        record = self._attempt.history.records.latest.get(self._execution.key)
        return bool(record and record.event.error and record.event.error.type == GitError.__name__)

    async def _taken_stash(self, worktree: Worktree) -> GitError | None:
        """Puts back the user's stash entries that the agent has taken, and returns an error if there were any.

        All trees of a repository share one stash. An entry that the user has popped meanwhile is left alone.
        """
        if not self._stash_before:
            return None
        git = self._attempt.trees.git
        repository = worktree.repository
        remaining = {each.commit for each in await rescue.stash_entries(git, repository)}
        has_used_stash = any(re.search(_TAKES_FROM_STASH, call) for call in self._tool_calls)
        taken = []
        for entry in reversed(self._stash_before):
            is_the_users = not entry.was_made_on(f"{worktree.branch}:") and not entry.was_made_on(OWN_PREFIX)
            if is_the_users and entry.commit not in remaining and (has_used_stash or await self._has_brought_in(entry)):
                await rescue.put_back_in_stash(git, repository, entry)
                taken.append(entry.subject)
        if not taken:
            return None
        hint = f"its changes may be in the worktree too; take them out of {self._tree}, then resume"
        message = f"the agent took your stash entry, which is put back: {some(taken)}"
        return GitError(message, hint=hint, retryable=False)

    async def _has_brought_in(self, entry: rescue.StashEntry) -> bool:
        """Tells whether the call has brought the entry's changes to any one file into the worktree."""
        git = self._attempt.trees.snapshots.reader(self._tree)
        changes = {each.path: each for each in self._execution.result.changes}
        for stashed in await rescue.stashed_changes(git, self._tree, entry):
            change = changes.get(stashed.path)
            if change is None:
                continue
            added = await rescue.added_lines(git, stashed)
            if change.after == stashed.after:
                return True
            if added and added.issubset(await rescue.added_lines(git, change) or ()):
                return True
        return False

    async def _stray_write_error(self, worktree: Worktree) -> GitError | None:
        """Returns an error if the agent has changed a file in the checkout that one of its tool calls names."""
        checkout = worktree.repository
        named = {path for call in self._tool_calls for path in self._paths_in(call, checkout)}
        touched = sorted(path for path in named if self._was_touched(Path(checkout, path)))
        if not touched:
            return None
        written = await self._not_just_landed(checkout, touched)
        if not written:
            return None
        hint = f"look at what it did in {checkout}; a `sandbox` keeps an agent in its worktree"
        message = f"the agent left its worktree and changed {some(written)} in your checkout"
        return GitError(message, hint=hint, retryable=False)

    async def _not_just_landed(self, checkout: str, paths: list[str]) -> list[str]:
        """Returns the paths that are uncommitted, or that a `git commit` has changed since the call began.

        This leaves out the files of a landing, which leaves nothing uncommitted and runs no `git commit` there.
        """

        async def read_git(*arguments: str) -> list[str]:
            for_paths = ("-z", "--no-renames", "--", *(f":(literal){path}" for path in paths))
            return (await self._attempt.trees.git.run(checkout, *arguments, *for_paths, access="read")).fields

        uncommitted = await read_git("status", "--porcelain", "--ignored", "--untracked-files=all")
        commits = ("--walk-reflogs", "--grep-reflog=^commit", f"--since=@{int(self._began_at)}")
        committed = await read_git("log", *commits, "--no-show-signature", "--format=", "--name-only", "HEAD")
        return sorted({*(entry[3:] for entry in uncommitted), *committed})

    def _paths_in(self, tool_call: str, checkout: str) -> list[str]:
        """Returns the checkout's paths that a tool call names. After a `cd` into the checkout, any word may be one."""
        if "/" not in tool_call:
            return []
        home = self._scope.env.get("HOME") or "/"
        text = re.sub(_HOME, lambda _: f"{home}/", tool_call.replace("\0", ""))
        # An argument that is one path may hold spaces.
        words = {text.partition("\n")[0], *re.findall(_WORD, text), *re.findall(_QUOTED, text)}
        files = self._in_checkout(self._scope.workplace.cwd, [word for word in words if "/" in word], checkout)
        for folder in re.findall(_CHANGE_OF_FOLDER, text):
            for start in self._in_checkout(self._scope.workplace.cwd, [folder.strip("'\"")], checkout):
                files += self._in_checkout(start, words, checkout)
        return [str(file.relative_to(checkout)) for file in files]

    def _in_checkout(self, start: Path, words: Iterable[str], checkout: str) -> list[Path]:
        files = (Path(os.path.realpath(start / word)) for word in words)
        records = self._attempt.recorder.folder.home
        return [file for file in files if file.is_relative_to(checkout) and not file.is_relative_to(records)]

    def _was_touched(self, file: Path) -> bool:
        with suppress(OSError):
            witness = file if os.path.lexists(file) else file.parent  # Deleting a file touches its folder.
            changed_at = witness.lstat().st_ctime
            return not file.is_dir() and changed_at >= self._began_at - _CLOCK_TICK_SECONDS
        return False

    def warn_if_idle(self, answer: object) -> None:
        execution = self._execution
        result = execution.result
        is_expected = any(each.spec.expect and each.spec.expect.changes is not None for each in execution.node.lineage)
        if execution.has_acted or result.changes or result.move or result.facts.completed or is_expected:
            return
        if result.facts.agent != ECHO and not execution.earlier_changes:
            words = self._attempt.recorder.masker.clip(" ".join(as_text(answer).split()), _LAST_WORDS_CHARACTERS)
            self._attempt.warn(f"it called no tool and changed nothing; it said: {words}", execution.path)
