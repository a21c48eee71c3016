"""One node's life, from the outside in: condition, items, strategy, worktree, sandbox, rounds, and one execution."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.fanout import run_items
from sandrun.engine.layers.group import run_group
from sandrun.engine.layers.leaf import run_leaf
from sandrun.engine.layers.repeat import run_rounds
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.layers.strategies import apply_strategy
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.errors import Failure
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import GroupNode


async def run_node(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Result:
    spec = node.spec
    scope = replace(scope, always_run=scope.always_run or spec.always_run)
    one_item_kind = "worktree" if spec.worktree else "repeat" if spec.repeat else spec.kind
    execution = NodeExecution(attempt, node, scope, "node", one_item_kind if spec.for_each is None else "for_each")
    try:
        wanted = spec.when is None or attempt.renderer(node, scope).condition(spec.when, "when")
    except Failure as failure:
        failure.catchable = False
        return await execution.live(_raising(failure), reusable=False)
    if not wanted:
        return await execution.live(_skip, reusable=False)
    if spec.for_each is None:
        return await execution.live(_run_guarded)
    return await execution.live(lambda execution: run_items(execution, one_item_kind, _run_guarded))


async def _run_guarded(execution: NodeExecution) -> None:
    spec = execution.node.spec
    scope = (
        replace(execution.scope, failure_scope=execution.scope.failure_scope.catching())
        if spec.strategy
        else execution.scope
    )
    try:
        scope = with_sandbox(execution.attempt, execution.node, scope)
        await (_run_in_worktree(execution, scope) if spec.worktree else _run_work(execution, scope))
    except Failure as failure:
        await apply_strategy(execution, execution.fail(failure))


async def _run_in_worktree(execution: NodeExecution, scope: Scope) -> None:
    from sandrun.engine.layers.worktree import run_in_worktree

    await run_in_worktree(execution, scope, _run_work)


async def _run_work(execution: NodeExecution, scope: Scope) -> None:
    await (run_rounds(execution, scope, _run_once) if execution.node.spec.repeat else _run_once(execution, scope))


async def _run_once(execution: NodeExecution, scope: Scope) -> None:
    spec = execution.node.spec
    await (run_group(execution, spec, scope) if isinstance(spec, GroupNode) else run_leaf(execution, scope))


async def _skip(execution: NodeExecution) -> None:
    execution.result.status = "skipped"


def _raising(failure: Failure) -> Callable[[NodeExecution], Awaitable[None]]:
    async def work(_: NodeExecution) -> None:
        raise failure

    return work
