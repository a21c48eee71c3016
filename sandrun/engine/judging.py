"""Judges what the agents in a node have done, where a check that passes would prove too little.

- An agent that was to fill a branch or pass a check, and changed nothing, has failed unless it says that all is done.
- With `protect`, any change to an existing protected file fails the node.
- Without it, the tests that an agent has weakened are named, and the node fails only if that is all that its agents
  did. An honest fix must not look like weakening.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import ACCEPT_CHANGES, CheckError, ExpectationError
from sandrun.event_values import FileChange, combined
from sandrun.events import Event, NodeFinished, NodeStarted, TestsWeakened, WorkDiscarded
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import Hunk, hunks_between, object_in
from sandrun.git.layout import repository_of
from sandrun.providers.registry import ECHO
from sandrun.text import as_text, some
from sandrun.workflow.graph import GraphNode

_LAST_WORDS_CHARACTERS = 2000


class AgentCalls:
    """Collects the calls, made or reused, of the agents in one execution. It learns of them from their events."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope) -> None:
        self.node = node
        self._attempt = attempt
        self._scope = scope
        self._agents = {each.id: each for each in node.walk() if each.spec.calls_agent}
        self._editors = {each.id for each in self._agents.values() if _must_edit(each, node)}
        self._edits: dict[str, list[FileChange]] = defaultdict(list)
        self._calls: dict[str, NodeFinished] = {}

    @contextmanager
    def collecting(self) -> Iterator[Scope]:
        """Surrounds the node's work, and yields the scope for it."""
        self._attempt.recorder.listeners.append(self._apply)
        try:
            yield replace(self._scope, judged_calls=(*self._scope.judged_calls, self))
        finally:
            self._attempt.recorder.listeners.remove(self._apply)

    def _apply(self, event: Event) -> None:
        if isinstance(event, NodeStarted):
            self._calls.pop(event.key, None)  # It may be starting over.
        if not isinstance(event, NodeFinished) or event.kind != "agent" or event.node not in self._agents:
            return
        if event.key in self._calls or not ExecutionId.parse(event.key).is_within(self._scope.steps):
            return
        agent = self._agents[event.node]
        if event.tree and (agent.protected_by is None or self.protects_from(agent)):
            self._edits[event.tree] += [*self._attempt.history.effects.changes.get(event.key, ()), *event.changes]
        # An agent whose check or landing failed has answered all the same.
        failed_later = event.handled == "repeat" or (event.error and event.error.node != event.path)
        if event.status == "succeeded" or failed_later:
            self._calls[event.key] = event

    @property
    def folder(self) -> Path:
        """The folder that the node works in."""
        if not self.node.spec.cwd:
            return self._scope.workplace.cwd
        return self._attempt.rendering.own_scope(self.node, self._scope).workplace.cwd

    def folder_in(self, tree: str) -> Path:
        """Returns `folder`, or its counterpart if `tree` is a worktree further in."""
        own_tree = repository_of(self.folder)
        if own_tree and tree in self._attempt.trees.worktrees.by_folder:
            return tree / self.folder.relative_to(own_tree)
        return self.folder

    def protects_from(self, agent: GraphNode) -> bool:
        """Tells whether the node's `protect` holds for that agent."""
        # A used file's root has the id of the node that uses it, so the file must match too.
        node = self.node
        return any(each.id == node.id and each.graph.prefix == node.graph.prefix for each in agent.protectors)

    def edits_in(self, tree: str) -> list[FileChange]:
        """Returns what the calls have changed there so far, in all attempts and however they ended."""
        self._edits[tree] = combined(self._edits[tree])
        return self._edits[tree]

    def last_words(self) -> str | None:
        for call in reversed(self._calls.values()):
            words = self._words_of(call)
            if words:
                return words
        return None

    def _words_of(self, call: NodeFinished) -> str:
        recorder = self._attempt.recorder
        output = recorder.load(call.output_file) if call.output_file else call.output or ""
        return recorder.masker.clip(as_text(output).strip(), _LAST_WORDS_CHARACTERS)

    async def require_protected_files(self) -> None:
        """Fails a group at its end if its agents changed a protected file, even if `on_error` let the agent pass."""
        if self._attempt.is_rehearsal:
            return
        tree = repository_of(self.folder)
        if tree:
            await _refuse_breach(self._attempt, self, tree)

    def fail_if_nothing_changed(self) -> None:
        """Fails a node whose check has passed although its agents have changed no file."""
        earlier = self._attempt.history.effects.changes
        calls = [call for call in self._calls.values() if self._attempt.loaded.graph.nodes[call.node].spec.may_edit]
        if any(call.changes or call.move or earlier.get(call.key) for call in calls):
            return
        for call in calls:
            if call.snapshot is None:
                return  # Outside git, no change can be seen.
            if call.reused and call.snapshot.repository in self._attempt.trees.changed_outside:
                return  # Someone may have mended the files by hand since an earlier attempt's call.
        self.fail_if_idle("the check passes, but no file was changed")

    def fail_if_idle(self, finding: str) -> None:
        """Fails the node with that finding, unless it has no editing agent or one has said that all is done."""
        idle = [call for call in self._calls.values() if call.node in self._editors]
        if not idle or any(call.completed for call in self._calls.values()):
            return
        again = f"nothing was changed, so a resume asks again: {some([call.path for call in idle])}"
        self._attempt.recorder.emit(WorkDiscarded(keys=[call.key for call in idle], message=again))
        words = self._words_of(idle[-1])
        raise ExpectationError(
            f"{finding}; {idle[-1].path} ended with" if words else finding,
            detail=words or None,
            hint="if there may be nothing to do, set `expect: {changes: any}` on the node",
        )


def _must_edit(agent: GraphNode, holder: GraphNode) -> bool:
    """Tells whether the agent is expected to change the tree that `holder` works in."""
    if not agent.spec.may_edit or agent.spec.provider == ECHO:
        return False
    within = agent.lineage[agent.lineage.index(holder) :]
    has_own_worktree = any(node.spec.worktree for node in within[1:])
    is_excused = any(node.spec.expect and node.spec.expect.changes in (False, "any") for node in within)
    return not (has_own_worktree or is_excused)


# Protecting the tests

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
    """Tells whether a `protect` glob covers the path. A `*` crosses folders, and a folder stands for all in it."""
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
    for agents in scope.judged_calls:
        if agents.protects_from(execution.node):
            await _refuse_breach(execution.attempt, agents, tree)


async def _refuse_breach(attempt: AttemptContext, agents: AgentCalls, tree: str) -> None:
    """Raises CheckError if the agents have changed a protected file, in any round, and it has not been put back."""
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
    """Warns, once for each node, of globs that match no file. A misspelt one would protect nothing, in silence."""
    snapshot = attempt.trees.snapshots.latest(tree)
    if snapshot is None or not attempt.recorder.is_first_time("protect", agents.node.id):
        return
    folder = agents.folder_in(tree)
    files = await attempt.trees.snapshots.contents(snapshot)
    for glob in globs:
        if not any(matches(os.path.relpath(f"{tree}/{path}", folder), glob) for path in files):
            attempt.warn(f"`protect`: `{glob}` matches no file that git would commit", agents.node.id or None)


async def _as_they_are_now(attempt: AttemptContext, tree: str, changes: Sequence[FileChange]) -> list[FileChange]:
    """Returns the changes with each file's present content, without the files that have been put back since."""
    if not changes:
        return []
    contents = await attempt.trees.snapshots.contents(await attempt.trees.snapshots.take(tree))
    return combined(replace(each, after=contents.get(each.path)) for each in changes)


async def _name_weakened_tests(execution: NodeExecution, scope: Scope, tree: str) -> None:
    """Records the tests that the agent has weakened, and fails it if that is all that was done for a check."""
    attempt = execution.attempt
    result = execution.result
    earlier = execution.earlier_changes
    own = combined([*earlier, *result.changes])
    changes = own
    if scope.judged_calls:
        # Their calls count as one: a test that they wrote is theirs to mend, and an edit that they undid is none.
        agents = next((each for each in scope.judged_calls if each.node.spec.repeat), scope.judged_calls[-1])
        changes = agents.edits_in(tree)
    if earlier:
        changes = await _as_they_are_now(attempt, tree, changes)
    tests = [each for each in changes if each.before and is_test_file(each.path)]
    tests = [each for each in tests if each.path not in attempt.trees.snapshots.conflicts(tree)][:_MOST_COMPARED_FILES]
    new_files = [each for each in changes if each.before is None and is_test_file(each.path)]
    weakened = [each.path for each in tests if await _is_weakened(attempt, each, new_files)]
    own_paths = {each.path for each in own}
    weakened_here = tuple(path for path in weakened if path in own_paths)
    if weakened_here or earlier:
        attempt.recorder.emit(TestsWeakened(**execution.identity, files=weakened_here))
    # The flag accepts the work that a person could read, and not that of a new call.
    is_accepted = result.reused and attempt.options.accepts_changes
    did_nothing_else = weakened and len(weakened) == len(changes)
    if did_nothing_else and execution.node.judges and not is_accepted:
        accept = f"`sandrun resume {attempt.recorder.folder.id} {ACCEPT_CHANGES}`"
        raise ExpectationError(
            f"all that {result.facts.agent} did was to cut, rewrite or delete tests: {some(weakened)}",
            hint=f"read its diff; if the tests were wrong, go on with {accept}, or set `protect: false`",
            retryable=False,
        )


async def _is_weakened(attempt: AttemptContext, change: FileChange, new_files: list[FileChange]) -> bool:
    """Tells whether the change weakens a test file. One that is gone is compared with the new file it moved to."""
    if change.after:
        return await _takes_away(attempt, change)
    name = os.path.basename(change.path)
    moved = [each for each in new_files if each.after == change.before or os.path.basename(each.path) == name]
    return not moved or await _takes_away(attempt, replace(change, after=moved[0].after))


async def _takes_away(attempt: AttemptContext, change: FileChange) -> bool:
    assert change.before and change.after
    if object_in(change.before) == object_in(change.after):
        return False
    git = attempt.trees.snapshots.reader(change.repository)
    hunks = await hunks_between(git, change.repository, change.before, change.after)
    return hunks is None or weakens(hunks)


# Telling a test from other files, and a weakened test from a mended one


def is_test_file(path: str) -> bool:
    if path.endswith(_PROSE):
        return False
    is_test_code = _TEST_CODE.search(path) and not path.endswith(_DATA)
    return bool(is_test_code or _TEST_FOLDER.search(path) or _RUNNER_SETTINGS.search(path))


def weakens(hunks: Sequence[Hunk]) -> bool:
    """Tells whether these edits to a test file cut, rewrite or switch off any of its tests.

    New tests and cases, imports, comments, layout and order take nothing away. Nor does resolving a conflict.
    """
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
    """Tells whether the lines put a skip or an early return into an existing test. A new test may have either."""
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
