"""`protect`, and what holds without it: an agent may not pass a check by changing the tests instead of the code."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.agent_calls import AgentCalls
from sandrun.engine.scope import Scope
from sandrun.errors import CheckError, ExpectationError
from sandrun.events import FileChange, TestsWeakened, combined
from sandrun.git.calls import object_in
from sandrun.git.diffs import Hunk, hunks_between
from sandrun.git.layout import layout_of
from sandrun.text import some
from sandrun.workflow.graph import GraphNode

_TEST_FILE = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
    r"|(^|/)(test_[^/]*|tests?\.\w+|conftest\.py|[^/]*[._-](test|spec)s?\.\w+|[^/]*[a-z](Tests?|Spec)\.\w+)$"
    r"|(^|/)(\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py|\.rspec|\.mocharc[^/]*|phpunit\.xml(\.dist)?|karma\.conf\.\w+)$"
    r"|(^|/)(jest|vitest|playwright|cypress)\.config\.\w+$"
)
_PROSE = (".md", ".rst")
_IMPORT = re.compile(r"\s*(import|from|use|using|require|#include)\b|.*=\s*require\(")
_SWITCHES_OFF = re.compile(r"(?i)\b(skip\w*|xfail|disabled|ignore)\b|^\s*(exit( 0)?|return);?\s*$")
_MOST_COMPARED_FILES = 100


def is_test_file(path: str) -> bool:
    return _TEST_FILE.search(path) is not None and not path.endswith(_PROSE)


def weakens(hunks: Iterable[Hunk]) -> bool:
    """Whether an edit to a test takes something away. New tests, imports and layout do not."""
    for hunk in hunks:
        removed, added = (_substance(lines) for lines in (hunk.removed, hunk.added))
        if removed and not added.startswith(removed + "\n") and added != removed and not _is_layout(hunk):
            return True
        only_a_mark = len([line for line in hunk.added if line.strip()]) - len(hunk.removed) <= 1
        if only_a_mark and any(_SWITCHES_OFF.search(line) for line in hunk.added if line not in hunk.removed):
            return not _is_layout(hunk)
    return False


def _substance(lines: Iterable[str]) -> str:
    return "\n".join(line.strip() for line in lines if line.strip() and not _IMPORT.match(line))


def _is_layout(hunk: Hunk) -> bool:
    removed, added = (re.sub(r"""[\s,'"]+""", "", "".join(lines)) for lines in (hunk.removed, hunk.added))
    return removed == added


def matches(path: str, globs: Sequence[str]) -> bool:
    """A `*` crosses folders, and a folder's name stands for all that is in it."""
    spellings = {each for glob in globs for each in (glob.rstrip("/"), glob.rstrip("/").replace("**/", ""))}
    return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in spellings)


async def judge_test_changes(execution: NodeExecution, scope: Scope) -> None:
    """After an editing agent's work, made or reused."""
    holder = execution.node.protected_by
    if holder is None:
        await _name_weakened_tests(execution, scope)
    elif holder.spec.protect:
        await _refuse_breach(
            execution, next(each for each in reversed(scope.agents) if _is_the_same(each.node, holder))
        )


def _is_the_same(node: GraphNode, other: GraphNode) -> bool:
    """A used file is loaded anew for its inputs, and its root has the id of the node that uses it."""
    return (node.id, node.graph.prefix) == (other.id, other.graph.prefix)


async def _refuse_breach(execution: NodeExecution, agents: AgentCalls) -> None:
    """The agents' earlier rounds count too, until a file is as it was."""
    tree, globs = execution.result.tree, agents.node.spec.protect
    if tree is None:
        raise ExpectationError(f"`protect` needs a git repository; {agents.folder} is in none", retryable=False)

    def is_protected(path: str) -> bool:
        if isinstance(globs, list):
            from_its_folder = os.path.relpath(os.path.join(tree, path), agents.folder)
            return matches(from_its_folder, [os.path.normpath(each) for each in globs])
        return is_test_file(path)

    suspects = [each for each in agents.edits_in(tree) if each.before and is_protected(each.path)]
    if not suspects:
        return
    snapshots = execution.attempt.snapshots
    contents = await snapshots.contents(await snapshots.take(tree))
    if breached := [each.path for each in suspects if contents.get(each.path) != each.before]:
        hint = "put them back as they were, or change `protect`, then resume"
        raise CheckError(f"these files are protected, but were changed or deleted: {some(breached)}", hint=hint)


async def _name_weakened_tests(execution: NodeExecution, scope: Scope) -> None:
    attempt, tree = execution.attempt, execution.result.tree
    if tree is None:
        return
    changes = combined([*attempt.history.changes.get(execution.key, ()), *execution.result.changes])
    tests = [each for each in changes if each.before and is_test_file(each.path)]
    if tests and scope.agents:
        # A test that the agents wrote in an earlier round is theirs to mend, and one that is put back is whole.
        existing = {each.path for each in scope.agents[-1].edits_in(tree) if each.before}
        tests = [each for each in tests if each.path in existing]
    new_contents = {each.after for each in changes if each.before is None}
    weakened = [each.path for each in tests[:_MOST_COMPARED_FILES] if await _is_weakened(execution, each, new_contents)]
    if not weakened or layout_of(tree).is_merging():  # To resolve a conflict is to rewrite lines.
        return
    attempt.recorder.emit(TestsWeakened(**execution.identity, files=tuple(weakened)))
    if len(weakened) == len(changes) and execution.node.judges and not attempt.options.accepts_changes:
        accept = f"`sandrun resume {attempt.recorder.folder.id} --accept-changes`"
        raise ExpectationError(
            f"all that {execution.result.facts.agent} did was to cut, rewrite or delete tests: {some(weakened)}",
            hint=f"read its diff; if the tests were wrong, go on with {accept}, or set `protect: false`",
            retryable=False,
        )


async def _is_weakened(execution: NodeExecution, change: FileChange, new_contents: set[str | None]) -> bool:
    assert change.before
    if change.after is None:
        return change.before not in new_contents  # Otherwise it is only renamed.
    if object_in(change.before) == object_in(change.after):
        return False
    git = execution.attempt.snapshots.reader(change.repository)
    hunks = await hunks_between(git, change.repository, change.before, change.after)
    return hunks is None or weakens(hunks)
