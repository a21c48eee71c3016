"""What the agents in one node have done: their edits, their last words, and whether they did nothing at all.

An agent that was to fill a branch or pass a check, and changed nothing, has failed unless it says that all is done.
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
            yield replace(self._scope, agents=(*self._scope.agents, self))
        finally:
            self._attempt.recorder.listeners.remove(self._apply)

    def _apply(self, event: Event) -> None:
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
            return self._scope.cwd
        return self._attempt.own_scope(self.node, self._scope).cwd

    def folder_in(self, tree: str) -> Path:
        """Returns `folder`, or its counterpart if `tree` is a worktree further in."""
        own_tree = repository_of(self.folder)
        if own_tree and tree in self._attempt.worktrees.by_folder:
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
    if not agent.spec.may_edit or agent.spec.provider == "echo":
        return False
    within = agent.lineage[agent.lineage.index(holder) :]
    has_own_worktree = any(node.spec.worktree for node in within[1:])
    is_excused = any(node.spec.expect and node.spec.expect.changes in (False, "any") for node in within)
    return not (has_own_worktree or is_excused)
