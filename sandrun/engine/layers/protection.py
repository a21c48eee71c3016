"""`protect`, and what holds without it: an agent may not pass a check by changing the tests instead of the code."""

import os
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.agent_calls import AgentCalls
from sandrun.engine.layers.weakened_tests import is_test_file, weakens
from sandrun.engine.scope import Scope
from sandrun.errors import CheckError, ExpectationError
from sandrun.events import FileChange, TestsWeakened, combined
from sandrun.git.calls import object_in
from sandrun.git.diffs import hunks_between
from sandrun.git.layout import repository_of
from sandrun.text import some

_MOST_COMPARED_FILES = 100


def matches(path: str, glob: str) -> bool:
    """A `*` crosses folders, and a folder's name stands for all that is in it."""
    glob = os.path.normpath(glob)
    if glob in (".", path) or path.startswith(f"{glob}/"):  # Such as `pages/[id]`, which is no pattern.
        return True
    return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in (glob, glob.replace("**/", "")))


async def judge_test_changes(execution: NodeExecution, scope: Scope) -> None:
    """After an editing agent's work, made or reused."""
    tree = execution.result.tree
    if tree is None:
        return
    if execution.node.protected_by is None:
        await _name_weakened_tests(execution, scope, tree)
    for agents in scope.agents:
        if agents.protects_from(execution.node):
            await _refuse_breach(execution.attempt, agents, tree)


async def require_protected_files(attempt: AttemptContext, agents: AgentCalls) -> None:
    """At a group's end, for what an agent did whose own failure was let pass."""
    if agents.node.spec.protect and not attempt.is_rehearsal and (tree := repository_of(agents.folder)):
        await _refuse_breach(attempt, agents, tree)


async def _refuse_breach(attempt: AttemptContext, agents: AgentCalls, tree: str) -> None:
    """The agents' earlier rounds count too, until a file is as it was."""
    globs, folder = agents.node.spec.protect, agents.folder_in(tree)

    def is_protected(path: str) -> bool:
        if isinstance(globs, list):
            return any(matches(os.path.relpath(f"{tree}/{path}", folder), each) for each in globs)
        return is_test_file(path)

    suspects = [each for each in agents.edits_in(tree) if each.before and is_protected(each.path)]
    if breached := [each.path for each in await _as_they_are_now(attempt, tree, suspects)]:
        hint = f"put them back as they were in {tree}, or change `protect`, then resume"
        raise CheckError(f"these files are protected, but were changed or deleted: {some(breached)}", hint=hint)
    if isinstance(globs, list):
        await _warn_of_idle_globs(attempt, agents, tree, globs)


async def _warn_of_idle_globs(attempt: AttemptContext, agents: AgentCalls, tree: str, globs: list[str]) -> None:
    """Once for each node. A misspelt one would protect nothing, in silence."""
    snapshot, look = attempt.snapshots.latest(tree), (agents.node.id, "protect")
    if snapshot is None or look in attempt.repository_checks:
        return
    attempt.repository_checks.add(look)
    folder, files = agents.folder_in(tree), await attempt.snapshots.contents(snapshot)
    for glob in globs:
        if not any(matches(os.path.relpath(f"{tree}/{path}", folder), glob) for path in files):
            attempt.warn(f"`protect`: `{glob}` matches no file that git would commit", agents.node.id or None)


async def _as_they_are_now(attempt: AttemptContext, tree: str, changes: Sequence[FileChange]) -> list[FileChange]:
    """Without the files that have been put back since, by a later call or by a person."""
    if not changes:
        return []
    contents = await attempt.snapshots.contents(await attempt.snapshots.take(tree))
    return combined(replace(each, after=contents.get(each.path)) for each in changes)


async def _name_weakened_tests(execution: NodeExecution, scope: Scope, tree: str) -> None:
    attempt, result = execution.attempt, execution.result
    earlier = attempt.history.changes.get(execution.key, ())
    changes = combined([*earlier, *result.changes])
    tests = [each for each in changes if each.before and is_test_file(each.path)]
    if tests and scope.agents:
        # A test that the agents wrote in an earlier round is theirs to mend, and one that is put back is whole.
        agents = next((each for each in scope.agents if each.node.spec.repeat), scope.agents[-1])
        existing = {each.path for each in agents.edits_in(tree) if each.before}
        tests = [each for each in tests if each.path in existing]
    if earlier:
        tests = await _as_they_are_now(attempt, tree, tests)
    tests = [each for each in tests if each.path not in attempt.snapshots.conflicts(tree)][:_MOST_COMPARED_FILES]
    new_files = [each for each in changes if each.before is None and is_test_file(each.path)]
    weakened = [each.path for each in tests if await _is_weakened(attempt, each, new_files)]
    if weakened or earlier:
        attempt.recorder.emit(TestsWeakened(**execution.identity, files=tuple(weakened)))
    # The flag accepts the work that a person could read, and not that of a new call.
    is_accepted = result.reused and attempt.options.accepts_changes
    if weakened and len(weakened) == len(changes) and execution.node.judges and not is_accepted:
        accept = f"`sandrun resume {attempt.recorder.folder.id} --accept-changes`"
        raise ExpectationError(
            f"all that {result.facts.agent} did was to cut, rewrite or delete tests: {some(weakened)}",
            hint=f"read its diff; if the tests were wrong, go on with {accept}, or set `protect: false`",
            retryable=False,
        )


async def _is_weakened(attempt: AttemptContext, change: FileChange, new_files: list[FileChange]) -> bool:
    """A test that is gone may only have moved, and its imports with it."""
    if change.after:
        return await _takes_away(attempt, change)
    name = os.path.basename(change.path)
    moved = [each for each in new_files if each.after == change.before or os.path.basename(each.path) == name]
    return not moved or await _takes_away(attempt, replace(change, after=moved[0].after))


async def _takes_away(attempt: AttemptContext, change: FileChange) -> bool:
    assert change.before and change.after
    if object_in(change.before) == object_in(change.after):
        return False
    git = attempt.snapshots.reader(change.repository)
    hunks = await hunks_between(git, change.repository, change.before, change.after)
    return hunks is None or weakens(hunks)
