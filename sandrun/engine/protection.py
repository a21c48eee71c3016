"""`protect`, and what holds without it: an agent may not pass a check by changing the tests instead of the code.

With `protect`, any change to an existing protected file fails the node. Without it, the tests that an agent has
weakened are named, and the node fails only if that was all it did. An honest fix must not look like weakening.
"""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from sandrun.engine.agent_calls import AgentCalls
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import CheckError, ExpectationError
from sandrun.events import FileChange, TestsWeakened, combined
from sandrun.git.calls import Hunk, hunks_between, object_in
from sandrun.git.layout import repository_of
from sandrun.text import some

_MOST_COMPARED_FILES = 100

_TEST_FOLDER = re.compile(r"(^|/)(tests?|Tests|__tests__|__snapshots__|testdata|e2e)/")
_TEST_CODE = re.compile(r"(^|/)specs?/|(^|/)(test_[^/]*|tests?\.\w+|[^/]*[._-](test|spec)s?\.\w+|[^/]+Tests?\.\w+)$")
_RUNNER_SETTINGS = re.compile(
    r"(^|/)(conftest\.py|\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py|\.rspec|\.mocharc[^/]*|phpunit\.xml(\.dist)?"
    r"|karma\.conf\.\w+|(jest|vitest|playwright|cypress)\.config\.\w+)$"
)
_PROSE = (".md", ".rst")
_DATA = (".json", ".yaml", ".yml", ".toml", ".txt", ".in", ".xml", ".lock")
"""Names such as `api-spec.yaml` and `requirements-test.txt` are no tests'."""

_IMPORT = re.compile(r"(import|from|use|using|require|require_relative|#include)\b|.*=\s*require\(")
_COMMENT = re.compile(r"#(?![\[!])|//|/\*.*\*/$|\* ")
_CONFLICT_MARKER = ("<<<<<<< ", ">>>>>>> ")
_OPENS_A_TEST = re.compile(r"\b(def|func|fn|fun|void|function)\s|\b(it|test|describe|TEST\w*)\s*[(\"']")
_SKIP = re.compile(
    r"^@[\w.]*(skip\w*|xfail|expectedFailure|Disabled|Ignore)\b|\.(skip\w*|Skip\w*|xfail|only)\b|^#?\[[iI]gnore"
    r"|^(skip|pending)\b|\bSkip\s*=|markTestSkipped|GTEST_SKIP|--(ignore|deselect)\b"
)
_WAY_ROUND = re.compile(r"(exit( 0)?|return|(sys|process)\.exit\(0?\));?$|if \(?[fF]alse\b|/\*")


def matches(path: str, glob: str) -> bool:
    """A `*` crosses folders, and a folder's name stands for all that is in it."""
    glob = os.path.normpath(glob)
    if glob in (".", path) or path.startswith(f"{glob}/"):  # Such as `pages/[id]`, which is no pattern.
        return True
    return any(fnmatchcase(path, each) or fnmatchcase(path, f"{each}/*") for each in (glob, glob.replace("**/", "")))


async def judge_test_changes(execution: NodeExecution, scope: Scope) -> None:
    """Judges an editing agent's work, whether it was just made or is reused."""
    tree = execution.result.tree
    if tree is None:
        return
    if execution.node.protected_by is None:
        await _name_weakened_tests(execution, scope, tree)
    for agents in scope.agents:
        if agents.protects_from(execution.node):
            await _refuse_breach(execution.attempt, agents, tree)


async def require_protected_files(attempt: AttemptContext, agents: AgentCalls) -> None:
    """Judges a group at its end, which catches an agent in it whose own failure was let pass."""
    if attempt.is_rehearsal:
        return
    tree = repository_of(agents.folder)
    if tree:
        await _refuse_breach(attempt, agents, tree)


async def _refuse_breach(attempt: AttemptContext, agents: AgentCalls, tree: str) -> None:
    """The agents' earlier rounds count too, until a file is as it was."""
    globs = agents.node.spec.protect
    folder = agents.folder_in(tree)

    def is_protected(path: str) -> bool:
        if isinstance(globs, list):
            return any(matches(os.path.relpath(f"{tree}/{path}", folder), each) for each in globs)
        return is_test_file(path)

    suspects = [each for each in agents.edits_in(tree) if each.before and is_protected(each.path)]
    breached = [each.path for each in await _as_they_are_now(attempt, tree, suspects)]
    if breached:
        hint = f"put them back as they were in {tree}, or change `protect`, then resume"
        raise CheckError(f"these files are protected, but were changed or deleted: {some(breached)}", hint=hint)
    if isinstance(globs, list):
        await _warn_of_unmatched_globs(attempt, agents, tree, globs)


async def _warn_of_unmatched_globs(attempt: AttemptContext, agents: AgentCalls, tree: str, globs: list[str]) -> None:
    """Warns once for each node. A misspelt glob would otherwise protect nothing, in silence."""
    snapshot = attempt.snapshots.latest(tree)
    if snapshot is None or not attempt.is_first_time("protect", agents.node.id):
        return
    folder = agents.folder_in(tree)
    files = await attempt.snapshots.contents(snapshot)
    for glob in globs:
        if not any(matches(os.path.relpath(f"{tree}/{path}", folder), glob) for path in files):
            attempt.warn(f"`protect`: `{glob}` matches no file that git would commit", agents.node.id or None)


async def _as_they_are_now(attempt: AttemptContext, tree: str, changes: Sequence[FileChange]) -> list[FileChange]:
    """Leaves out the files that have been put back since, by a later call or by a person."""
    if not changes:
        return []
    contents = await attempt.snapshots.contents(await attempt.snapshots.take(tree))
    return combined(replace(each, after=contents.get(each.path)) for each in changes)


async def _name_weakened_tests(execution: NodeExecution, scope: Scope, tree: str) -> None:
    attempt = execution.attempt
    result = execution.result
    earlier = attempt.history.effects.changes.get(execution.key, ())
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
    did_nothing_else = weakened and len(weakened) == len(changes)
    if did_nothing_else and execution.node.judges and not is_accepted:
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


# Telling a test from other files, and a weakened test from a mended one


def is_test_file(path: str) -> bool:
    if path.endswith(_PROSE):
        return False
    is_test_code = _TEST_CODE.search(path) and not path.endswith(_DATA)
    return bool(is_test_code or _TEST_FOLDER.search(path) or _RUNNER_SETTINGS.search(path))


def weakens(hunks: Sequence[Hunk]) -> bool:
    """New tests and cases, imports, comments, layout and order take nothing away. Nor does resolving a conflict."""
    if any(line.startswith(_CONFLICT_MARKER) for hunk in hunks for line in hunk.removed):
        return False
    edits = []
    for hunk in hunks:
        removed = _code(hunk.removed)
        added = _code(hunk.added)
        if _bare("".join(removed)) != _bare("".join(added)):
            edits.append((removed, added))
    all_removed = Counter(_bare(line) for removed, _ in edits for line in removed)
    all_added = Counter(_bare(line) for _, added in edits for line in added)
    gone = all_removed - all_added
    new = all_added - all_removed
    for removed, added in edits:
        new_lines = [line for line in added if _bare(line) in new]
        if _switches_off(new_lines):
            return True
        for line in removed:
            if _bare(line) in gone and not any(_has_more_items(each, line) for each in new_lines):
                return True
    return False


def _code(lines: Iterable[str]) -> list[str]:
    stripped = map(str.strip, lines)
    return [line for line in stripped if line and not (_IMPORT.match(line) or _COMMENT.match(line))]


def _bare(line: str) -> str:
    """Returns the line without what a formatter may change."""
    return re.sub(r"""[\s,;'"]+""", "", line)


def _switches_off(new_lines: list[str]) -> bool:
    """A new test may skip itself or return early. Put into one that exists, such a line switches it off."""
    if any(map(_OPENS_A_TEST.search, new_lines)):
        return False
    return any(map(_SKIP.search, new_lines)) or (len(new_lines) == 1 and bool(_WAY_ROUND.match(new_lines[0])))


def _has_more_items(new: str, old: str) -> bool:
    """Tells whether `new` is `old` with more at the end of one of its lists, such as a further case or fixture."""
    for bracket in re.finditer(r"[)\]}]", old):
        start = old[: bracket.start()].rstrip(", ")
        end = old[bracket.start() :]
        more = new[len(start) : -len(end)]
        if new.startswith(start) and new.endswith(end) and re.fullmatch(r",[^=#]*", more):
            return True
    return False
