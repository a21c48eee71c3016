"""`for_each`: a node once an item."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import Any

from sandrun import limits
from sandrun.engine.execution import NodeExecution
from sandrun.engine.failure_scopes import FailureScope, side_by_side
from sandrun.engine.layers.turns import Turns
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.resuming import format_1
from sandrun.errors import Failure, TemplateError
from sandrun.events import LoopSized, WorkDiscarded
from sandrun.execution_id import ExecutionId, Item
from sandrun.workflow.template_fields import items_template
from sandrun.workflow.values import describe


async def run_items(whole: NodeExecution, kind: str, work: Callable[[NodeExecution], Awaitable[None]]) -> None:
    attempt, node = whole.attempt, whole.node
    whole.start()
    items = _items(whole)
    whole.learn_secrets("items", items)
    attempt.recorder.emit(LoopSized(**whole.identity, size=len(items)))
    results = whole.result.items = [Result(index=index, item=item) for index, item in enumerate(items)]
    queue = zip(results, _steps(whole, items), strict=True)
    turns = Turns(whole)
    keys: list[str] = []

    async def take_items(failure_scope: FailureScope) -> None:
        for result, step in queue:
            scope = whole.inner(whole.scope).one_pass(step, item=result.item, index=result.index)
            execution = NodeExecution(attempt, node, replace(scope, failure_scope=failure_scope), "item", kind)
            execution.result = result
            keys.append(execution.key)
            async with turns.take(execution):
                if not siblings.stopped:
                    await execution.live(work)
            if siblings.stopped:
                return
            await asyncio.sleep(0)

    async with side_by_side(whole.scope.failure_scope, attempt.options.keep_going) as siblings:
        for _ in range(min(len(items), node.spec.max_parallel or attempt.loaded.workflow.max_parallel)):
            siblings.start(take_items)

    failed = [result for result in results if result.failure]
    outputs = [result.output for result in results if result.output is not NO_OUTPUT]
    if failed and len(failed) == len(results) and not outputs:
        attempt.recorder.emit(WorkDiscarded(keys=keys, message=f"every item of {whole.path} failed, so none is reused"))
        raise _every_item_failed(failed)
    whole.result.output = attempt.recorder.keep_list(outputs, whole.path)
    whole.result.status = "failed" if failed else "succeeded"
    whole.result.facts.completed = bool(results) and all(result.facts.completed for result in results)
    if failed:
        whole.result.failure, whole.result.handled = failed[0].failure, failed[0].handled


def _items(whole: NodeExecution) -> list[Any]:
    items = whole.attempt.renderer(whole.node, whole.scope).value(items_template(whole.node.spec), "for_each")
    if not isinstance(items, list):
        fix = "; make a list of it with `.splitlines()`, `| fromjson` or `output_schema`" * isinstance(items, str)
        shown = "a text" if isinstance(items, str) else describe(items)
        raise TemplateError(f"`for_each` must give a list, but gave {shown}{fix}")
    if len(items) > limits.ITEMS:
        raise TemplateError(f"`for_each` gave {len(items):,} items, past the limit of {limits.ITEMS:,}")
    return items


def _steps(whole: NodeExecution, items: list[Any]) -> Iterator[Item]:
    """An item is known by its value, so that one added to the list does not shift the others' records."""
    attempt, seen = whole.attempt, Counter[str]()
    for index, item in enumerate(items):
        name = attempt.premises.of_value(item)
        if attempt.history.has_format_1:
            old_name = format_1.item_name(attempt, item)
            old_id = ExecutionId(whole.node.id, (*whole.scope.steps, Item(f"{old_name}.1")))
            name = old_name if attempt.history.knows(old_id.key) else name
        seen[name] += 1
        yield Item(f"{name}.{seen[name]}", index)


def _every_item_failed(failed: list[Result]) -> Failure:
    assert failed[0].failure
    hint = "every item failed, so `on_error: continue` does not carry the run on"
    return Failure.recorded(replace(failed[0].failure.info, hint=hint))
