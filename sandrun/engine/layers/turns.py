"""Items whose agents may edit one tree take turns, or each would overwrite what the others have read."""

import asyncio
from collections import defaultdict
from contextlib import AbstractAsyncContextManager, nullcontext, suppress

from sandrun.engine.layers.execution import own_scope
from sandrun.engine.scope import Scope
from sandrun.engine.unit import Unit
from sandrun.errors import TemplateError
from sandrun.events import Notice
from sandrun.git.layout import repository_of
from sandrun.workflow.models import AgentNode
from sandrun.workflow.outline import Place


class Turns:
    """For one `for_each`."""

    def __init__(self, whole: Unit) -> None:
        self._whole, place = whole, whole.place
        self._editors = (
            [] if place.node.max_parallel else [each for each in place.walk() if _edits_in_place(each, place)]
        )
        self._locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._has_said_so = False

    def take(self, item: Unit) -> AbstractAsyncContextManager[object]:
        if not self._editors:
            return nullcontext()
        lock = self._locks[self._tree_of(self._editors[0], item.scope)]
        if lock.locked() and not self._has_said_so:
            self._has_said_so = True
            message = "its items take turns, as their agents may edit one tree; add `worktree` to run them side by side"
            self._whole.run.recorder.emit(Notice(message=message, level="info", path=self._whole.path))
        return lock

    def _tree_of(self, editor: Place, scope: Scope) -> str:
        """Each item may have a repository of its own through `cwd`. One that cannot be told yet counts as shared."""
        with suppress(TemplateError):
            for each in _between(self._whole.place, editor):
                scope = own_scope(self._whole.run, each, scope)
        return repository_of(scope.cwd) or str(scope.cwd)


def _between(fan_out: Place, inner: Place) -> list[Place]:
    """The nodes whose keys apply to `inner`, from the fan-out down."""
    return [each for each in inner.lineage[len(fan_out.lineage) - 1 :] if each.encloses(inner)]


def _edits_in_place(place: Place, fan_out: Place) -> bool:
    node = place.node
    is_editing_agent = isinstance(node, AgentNode) and node.agent != "echo" and node.may_edit
    return is_editing_agent and not any(each.node.worktree for each in _between(fan_out, place))
