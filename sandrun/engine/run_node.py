"""One node from the outside in: `when`, `for_each`, `on_error`, `sandbox`, `worktree`, `repeat`, then its own work.

The node, each item, the work in a worktree and each round are each a NodeExecution, which a resume can reuse.
"""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.failure_scopes import FailureScope, side_by_side
from sandrun.engine.layers.fanout import FanOut
from sandrun.engine.layers.group import run_group
from sandrun.engine.layers.leaf import run_leaf
from sandrun.engine.layers.repeat import rounds_of
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.layers.strategies import apply_strategy, handle_failure
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.errors import Failure
from sandrun.nodes.leaf import LeafNode
from sandrun.workflow.graph import GraphNode


async def run_node(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Result:
    spec = node.spec
    scope = replace(scope, always_run=scope.always_run or spec.always_run)
    item_kind = "worktree" if spec.worktree else "repeat" if spec.repeat else spec.kind
    execution = NodeExecution(attempt, node, scope, "node", item_kind if spec.for_each is None else "for_each")
    with execution.recording():
        if not _is_wanted(execution):
            execution.result.status = "skipped"
        elif not execution.restore():
            await (_run_guarded(execution) if spec.for_each is None else _run_items(FanOut(execution, item_kind)))
    return execution.result


def _is_wanted(execution: NodeExecution) -> bool:
    when = execution.node.spec.when
    try:
        return when is None or execution.attempt.renderer(execution.node, execution.scope).condition(when, "when")
    except Failure as failure:
        failure.catchable = False
        raise


async def _run_items(fan_out: FanOut) -> None:
    async def take_items(failure_scope: FailureScope) -> None:
        for item in fan_out.remaining(failure_scope):
            async with fan_out.turns.take(item):
                if not siblings.stopped:
                    with item.recording():
                        if not item.restore():
                            await _run_guarded(item)
            if siblings.stopped:
                return
            await asyncio.sleep(0)

    async with side_by_side(fan_out.whole.scope.failure_scope, fan_out.whole.attempt.options.keep_going) as siblings:
        for _ in range(fan_out.width):
            siblings.start(take_items)
    fan_out.collect()


async def _run_guarded(execution: NodeExecution) -> None:
    spec, scope = execution.node.spec, execution.scope
    if spec.rescue and (earlier := execution.restore_failure()):
        await handle_failure(execution, spec.rescue, earlier)
        return
    scope = replace(scope, failure_scope=scope.failure_scope.catching()) if spec.strategy else scope
    try:
        scope = with_sandbox(execution.attempt, execution.node, scope)
        if spec.worktree:
            from sandrun.engine.layers.worktree import in_worktree  # Most of git/ loads with it.

            async with in_worktree(execution, scope) as work:
                with work.recording():
                    if not work.restore():
                        await _run_work(work, work.scope)
        else:
            await _run_work(execution, scope)
    except Failure as failure:
        await apply_strategy(execution, execution.fail(failure))


async def _run_work(execution: NodeExecution, scope: Scope) -> None:
    if not execution.node.spec.repeat:
        await _run_once(execution, scope)
        return
    async with aclosing(rounds_of(execution, scope)) as rounds:
        async for each in rounds:
            with each.recording():
                if not each.restore():
                    await _run_once(each, each.scope)


async def _run_once(execution: NodeExecution, scope: Scope) -> None:
    spec = execution.node.spec
    await (run_leaf(execution, spec, scope) if isinstance(spec, LeafNode) else run_group(execution, scope))
