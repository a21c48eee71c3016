"""`for_each`: a node once an item."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from sandrun import limits
from sandrun.engine.execution import NodeExecution
from sandrun.engine.failure_scopes import FailureScope
from sandrun.engine.layers.expectations import own_scope
from sandrun.engine.layers.item_labels import item_labels
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.resuming.format_1.digests import recorded_item_name
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, TemplateError
from sandrun.events import LoopSized, WorkDiscarded
from sandrun.execution_id import Item
from sandrun.git.layout import repository_of
from sandrun.nodes.leaf import Waiting
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.values import describe


class FanOut:
    """Hands out an execution for each item, and makes one result of theirs. `whole` is that of the node."""

    def __init__(self, whole: NodeExecution, item_kind: str) -> None:
        whole.start()
        items = items_of(whole)
        labels = item_labels(whole, items)
        whole.attempt.recorder.emit(LoopSized(**whole.identity, size=len(items)))
        self.whole, self.tree_locks, self._kind = whole, TreeLocks(whole), item_kind
        self.width = width_of(whole, len(items))
        self._results = whole.result.items = [Result(index=index, item=item) for index, item in enumerate(items)]
        self._queue = zip(self._results, _steps(whole, items, labels), strict=True)
        self._keys: list[str] = []

    def remaining(self, failure_scope: FailureScope) -> Iterator[NodeExecution]:
        """Several tasks may take from this at once, and each item goes to one."""
        for result, step in self._queue:
            item = item_execution(self.whole, self._kind, step, result.item, failure_scope)
            item.result = result
            self._keys.append(item.key)
            yield item

    def collect(self) -> None:
        whole, results = self.whole, self._results
        if any(result.status == "waiting" for result in results):
            raise Waiting
        if results and all(result.failure and result.output is NO_OUTPUT for result in results):
            message = f"every item of {whole.id.name} failed, so none is reused"
            whole.attempt.recorder.emit(WorkDiscarded(keys=self._keys, message=message))
            raise _every_item_failed(results)
        set_result(whole, results)


def width_of(whole: NodeExecution, items: int) -> int:
    return min(items, whole.node.spec.max_parallel or whole.attempt.loaded.workflow.max_parallel)


def item_execution(
    whole: NodeExecution, kind: str, step: Item, item: Any, failure_scope: FailureScope
) -> NodeExecution:
    scope = whole.inner(whole.scope).one_pass(step, item=item, index=step.index)
    execution = NodeExecution(whole.attempt, whole.node, replace(scope, failure_scope=failure_scope), "item", kind)
    execution.result.index, execution.result.item = step.index, item
    return execution


def set_result(whole: NodeExecution, results: list[Result]) -> None:
    """From those of its items, of which any failure has been handled."""
    failed = [result for result in results if result.failure]
    outputs = [result.output for result in results if result.output is not NO_OUTPUT]
    whole.result.output = whole.attempt.recorder.keep_list(outputs, whole.path)
    whole.result.status = "failed" if failed else "succeeded"
    whole.result.facts.completed = bool(results) and all(result.facts.completed for result in results)
    if failed:
        whole.result.failure, whole.result.handled = failed[0].failure, failed[0].handled


def items_of(whole: NodeExecution) -> list[Any]:
    items = whole.attempt.renderer(whole.node, whole.scope).value(items_template(whole.node.spec), "for_each")
    if not isinstance(items, list):
        fix = "; make a list of it with `.splitlines()`, `| fromjson` or `output_schema`" * isinstance(items, str)
        gave = "a text" if isinstance(items, str) else describe(items)
        raise TemplateError(f"`for_each` must give a list, but gave {gave}{fix}")
    if len(items) > limits.ITEMS:
        raise TemplateError(f"`for_each` gave {len(items):,} items, past the limit of {limits.ITEMS:,}")
    whole.learn_secrets("items", items)
    return items


def _steps(whole: NodeExecution, items: list[Any], labels: Iterable[str]) -> Iterator[Item]:
    """An item is known by its value, so that one added to the list does not shift the others' records."""
    attempt, seen = whole.attempt, Counter[str]()
    for index, (item, label) in enumerate(zip(items, labels, strict=True)):
        name = recorded_item_name(attempt, whole.node, whole.scope, item) or attempt.premises.of_value(item)
        seen[name] += 1
        yield Item(f"{name}.{seen[name]}", index, label)


def _every_item_failed(failed: list[Result]) -> Failure:
    assert failed[0].failure
    hint = "every item failed, so `on_error: continue` does not carry the run on"
    return Failure.recorded(replace(failed[0].failure.info, hint=hint))


class TreeLocks:
    """Items whose agents may edit one tree take turns, or each would overwrite what the others have read."""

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
            self._whole.attempt.warn(message, self._whole.path, level="info")
        return lock

    def _tree_of(self, editor: GraphNode, scope: Scope) -> str:
        """Each item may have a repository of its own through `cwd`. One that cannot be told yet counts as shared."""
        with suppress(TemplateError):
            for each in _between(self._whole.node, editor):
                scope = own_scope(self._whole.attempt, each, scope)
                if each.spec.kind == "uses":  # What is inside reads inputs that are not known yet.
                    break
        return repository_of(scope.cwd) or str(scope.cwd)


def _between(fan_out: GraphNode, inner: GraphNode) -> list[GraphNode]:
    """The nodes whose keys apply to `inner`, from the fan-out down."""
    return [each for each in inner.lineage[len(fan_out.lineage) - 1 :] if each.encloses(inner)]


def _edits_in_place(node: GraphNode, fan_out: GraphNode) -> bool:
    spec = node.spec
    is_editing_agent = spec.calls_agent and spec.provider != "echo" and spec.may_edit
    return is_editing_agent and not any(each.spec.worktree for each in _between(fan_out, node))
