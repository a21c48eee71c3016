"""Items whose agents may edit one tree take turns, or each would overwrite what the others have read."""

import asyncio
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.expectations import own_scope
from sandrun.engine.scope import Scope
from sandrun.errors import TemplateError
from sandrun.events import Notice
from sandrun.git.layout import repository_of
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import AgentNode


class Turns:
    """For one `for_each`."""

    def __init__(self, whole: NodeExecution) -> None:
        self._whole, node = whole, whole.node
        self._editors = [] if node.spec.max_parallel else [each for each in node.walk() if _edits_in_place(each, node)]
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_said_so = False

    def take(self, item: NodeExecution) -> AbstractAsyncContextManager[object]:
        if not self._editors:
            return nullcontext()
        lock = self._locks[self._tree_of(self._editors[0], item.scope)]
        if lock.locked() and not self._has_said_so:
            self._has_said_so = True
            message = "its items take turns, as their agents may edit one tree; add `worktree` to run them side by side"
            self._whole.attempt.recorder.emit(Notice(message=message, level="info", path=self._whole.path))
        return lock

    def _tree_of(self, editor: GraphNode, scope: Scope) -> str:
        """Each item may have a repository of its own through `cwd`. One that cannot be told yet counts as shared."""
        with suppress(TemplateError):
            for each in _between(self._whole.node, editor):
                scope = own_scope(self._whole.attempt, each, scope)
        return repository_of(scope.cwd) or str(scope.cwd)


def _between(fan_out: GraphNode, inner: GraphNode) -> list[GraphNode]:
    """The nodes whose keys apply to `inner`, from the fan-out down."""
    return [each for each in inner.lineage[len(fan_out.lineage) - 1 :] if each.encloses(inner)]


def _edits_in_place(node: GraphNode, fan_out: GraphNode) -> bool:
    spec = node.spec
    is_editing_agent = isinstance(spec, AgentNode) and spec.agent != "echo" and spec.may_edit
    return is_editing_agent and not any(each.spec.worktree for each in _between(fan_out, node))
