"""What the agents in one node have done: their edits, their last words, and whether they did nothing at all.

One that was to fill a branch or pass a check and changed nothing has failed, unless it says that all is done.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import ExpectationError
from sandrun.events import Event, FileChange, NodeFinished, WorkDiscarded, combined
from sandrun.execution_id import ExecutionId
from sandrun.git.layout import repository_of
from sandrun.text import as_text, some
from sandrun.workflow.graph import GraphNode

_LAST_WORDS_CHARACTERS = 2000


class AgentCalls:
    """The calls, made or reused, of the agents in one execution."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope) -> None:
        self._attempt, self.node, self._scope, self._steps = attempt, node, scope, scope.steps
        self._edits: dict[str, list[FileChange]] = defaultdict(list)
        self._editors: set[str] = set()
        self._agents: dict[str, GraphNode] = {}
        self._calls: dict[str, NodeFinished] = {}
        for each in node.walk():
            if not each.spec.calls_agent:
                continue
            self._agents[each.id] = each
            within = each.lineage[each.lineage.index(node) :]
            has_own_worktree = any(around.spec.worktree for around in within if around is not node)
            is_excused = any(around.spec.expect and around.spec.expect.changes in (False, "any") for around in within)
            if each.spec.may_edit and each.spec.provider != "echo" and not (has_own_worktree or is_excused):
                self._editors.add(each.id)

    @contextmanager
    def collecting(self) -> Iterator[Scope]:
        """Gives the scope for the node's work."""
        self._attempt.recorder.listeners.append(self._apply)
        try:
            yield replace(self._scope, agents=(*self._scope.agents, self))
        finally:
            self._attempt.recorder.listeners.remove(self._apply)

    def _apply(self, event: Event) -> None:
        if not isinstance(event, NodeFinished) or event.kind != "agent" or event.node not in self._agents:
            return
        if event.key in self._calls or not ExecutionId.parse(event.key).is_within(self._steps):
            return
        agent = self._agents[event.node]
        if event.tree and (agent.protected_by is None or self.protects_from(agent)):
            self._edits[event.tree] += [*self._attempt.history.effects.changes.get(event.key, ()), *event.changes]
        # One whose check or landing failed has answered all the same.
        if event.status == "succeeded" or event.handled == "repeat" or (event.error and event.error.node != event.path):
            self._calls[event.key] = event

    @property
    def folder(self) -> Path:
        """The one that the node works in."""
        return self._attempt.own_scope(self.node, self._scope).cwd if self.node.spec.cwd else self._scope.cwd

    def folder_in(self, tree: str) -> Path:
        """`folder`, or its counterpart if `tree` is a worktree further in."""
        own_tree = repository_of(self.folder)
        if own_tree and tree in self._attempt.worktrees.by_folder:
            return tree / self.folder.relative_to(own_tree)
        return self.folder

    def protects_from(self, agent: GraphNode) -> bool:
        """Whether the node's `protect` holds for that agent. A used file's root has the id of the node that uses it."""
        return any((each.id, each.graph.prefix) == (self.node.id, self.node.graph.prefix) for each in agent.protectors)

    def edits_in(self, tree: str) -> list[FileChange]:
        """What the calls have changed there so far, in all attempts and however they ended."""
        self._edits[tree] = combined(self._edits[tree])
        return self._edits[tree]

    def last_words(self) -> str | None:
        return next(filter(None, map(self._words_of, reversed(self._calls.values()))), None)

    def _words_of(self, call: NodeFinished) -> str:
        recorder = self._attempt.recorder
        words = as_text(recorder.load(call.output_file) if call.output_file else call.output or "").strip()
        return recorder.masker.clip(words, _LAST_WORDS_CHARACTERS)

    def fail_if_nothing_changed(self) -> None:
        """For a node whose check has passed. Outside git, no change can be seen."""
        earlier = self._attempt.history.effects.changes
        calls = [call for call in self._calls.values() if self._attempt.loaded.graph.nodes[call.node].spec.may_edit]
        if any(call.changes or call.move or earlier.get(call.key) for call in calls):
            return
        for call in calls:
            # Someone may have mended the files by hand since an earlier attempt's call.
            if call.snapshot is None or (
                call.reused and call.snapshot.repository in self._attempt.trees.changed_outside
            ):
                return
        self.fail_if_idle("the check passes, but no file was changed")

    def fail_if_idle(self, finding: str) -> None:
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
