"""An agent that was to fill a worktree's branch and left it as it was has failed, unless it says that all is done."""

from collections.abc import Iterator
from contextlib import contextmanager

from sandrun.engine.context import AttemptContext
from sandrun.errors import ExpectationError
from sandrun.events import Event, NodeFinished, WorkDiscarded
from sandrun.execution_id import ExecutionId, Step
from sandrun.text import as_text, some
from sandrun.workflow.graph import GraphNode

_LAST_WORDS_CHARACTERS = 2000


class AgentCalls:
    """The calls, made or reused, of the agents in one worktree."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, steps: tuple[Step, ...]) -> None:
        self._attempt, self._steps = attempt, steps
        self._editors: set[str] = set()
        self._agents: set[str] = set()
        self._calls: list[NodeFinished] = []
        for each in node.walk():
            if not each.spec.calls_agent:
                continue
            self._agents.add(each.id)
            within = each.lineage[each.lineage.index(node) :]
            has_own_worktree = any(around.spec.worktree for around in within if around is not node)
            is_excused = any(around.spec.expect and around.spec.expect.changes in (False, "any") for around in within)
            if each.spec.may_edit and each.spec.provider != "echo" and not (has_own_worktree or is_excused):
                self._editors.add(each.id)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self._attempt.recorder.listeners.append(self._apply)
        try:
            yield
        finally:
            self._attempt.recorder.listeners.remove(self._apply)

    def _apply(self, event: Event) -> None:
        if not isinstance(event, NodeFinished) or (event.kind, event.status) != ("agent", "succeeded"):
            return
        if event.node in self._agents and ExecutionId.parse(event.key).is_within(self._steps):
            self._calls.append(event)

    def fail_if_idle(self, branch: str) -> None:
        """For a branch with no new commit."""
        idle = [call for call in self._calls if call.node in self._editors]
        if not idle or any(call.completed for call in self._calls):
            return
        recorder, last = self._attempt.recorder, idle[-1]
        again = f"nothing was committed, so a resume asks again: {some([call.path for call in idle])}"
        recorder.emit(WorkDiscarded(keys=[call.key for call in idle], message=again))
        words = as_text(recorder.load(last.output_file) if last.output_file else last.output or "").strip()
        raise ExpectationError(
            f"{branch} has no new commit{f'; {last.path} ended with' if words else ''}",
            detail=recorder.masker.clip(words, _LAST_WORDS_CHARACTERS) or None,
            hint="if there may be nothing to do, set `expect: {changes: any}` on the node",
        )
