"""One node from the outside in: `when`, `for_each`, `on_error`, `sandbox`, `worktree`, `repeat`, its own work, `check`.

The node, each item, the work in a worktree and each round are each a NodeExecution, which a resume can reuse.
"""

import asyncio
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.failure_scopes import FailureScope, side_by_side
from sandrun.engine.layers.agent_calls import AgentCalls
from sandrun.engine.layers.checks import owe_as_check, run_check, settle_before
from sandrun.engine.layers.expectations import own_scope
from sandrun.engine.layers.fanout import FanOut
from sandrun.engine.layers.group import run_group
from sandrun.engine.layers.leaf import run_leaf
from sandrun.engine.layers.protection import judge_test_changes
from sandrun.engine.layers.recorded_checks import owe_recorded_checks
from sandrun.engine.layers.repeat import Loop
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
        elif not _restore(execution):
            await _run_wanted(execution, item_kind)
    return execution.result


async def _run_wanted(execution: NodeExecution, item_kind: str) -> None:
    spec = execution.node.spec
    if spec.once_per:
        from sandrun.engine.backlog.working import Backlog

        await Backlog(execution, item_kind, _restore, _run_guarded).run()
    elif spec.for_each is not None:
        await _run_items(FanOut(execution, item_kind))
    else:
        await _run_guarded(execution)


def _restore(execution: NodeExecution) -> bool:
    if execution.restore():
        owe_recorded_checks(execution)
        return True
    return execution.scope.turn is not None and execution.scope.turn.restore_step(execution)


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
            async with fan_out.tree_locks.take(item):
                if not siblings.stopped:
                    with item.recording():
                        if not _restore(item):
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
    if spec.strategy:
        scope = replace(scope, failure_scope=scope.failure_scope.catching(lambda failure: failure.catchable))
    try:
        scope = with_sandbox(execution.attempt, execution.node, scope)
        if spec.worktree:
            from sandrun.engine.layers.worktree import in_worktree  # Most of git/ loads with it.

            async with in_worktree(execution, scope) as work:
                with work.recording():
                    if not _restore(work):
                        await _run_work(work, work.scope)
        else:
            await _run_work(execution, scope)
    except Failure as failure:
        await apply_strategy(execution, execution.fail(failure))


async def _run_work(execution: NodeExecution, scope: Scope) -> None:
    node = execution.node
    if not (node.spec.repeat or node.check or node.spec.protect):
        await _run_once(execution, scope)
        return
    agents = AgentCalls(execution.attempt, node, scope)
    with agents.collecting() as scope:
        if node.spec.repeat:
            await Loop(execution, scope, _run_once, agents).run()
        else:
            await _run_once(execution, scope)
    if node.check:
        agents.fail_if_nothing_changed()


async def _run_once(execution: NodeExecution, scope: Scope) -> None:
    try:
        if isinstance(spec := execution.node.spec, LeafNode):
            await _run_checked_leaf(execution, spec, scope)
        else:
            await run_group(execution, scope)
    finally:
        execution.note_check()


async def _run_checked_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope) -> None:
    attempt, node = execution.attempt, execution.node
    if not (execution.restore_work() or _restore_inherited_call(execution, scope)):
        await settle_before(execution, scope)
        await run_leaf(execution, spec, scope)
    is_editing_agent = spec.calls_agent and spec.may_edit
    if node.check or (spec.repeat and spec.worktree) or (is_editing_agent and (node.protected_by or node.judges)):
        execution.note_work_done()
    with execution.pending():
        if is_editing_agent and not attempt.is_rehearsal:
            await judge_test_changes(execution, scope)
        if node.check:
            inside = execution.inner(own_scope(attempt, node, scope))
            await run_check(attempt, node.check, replace(inside, upstream_version=execution.result.version))
    if node.id in attempt.definitions.implied_checks:
        owe_as_check(attempt, node, scope, execution.result)


def _restore_inherited_call(execution: NodeExecution, scope: Scope) -> bool:
    if not (scope.turn and execution.node.spec.worktree):
        return False
    from sandrun.engine.layers.taking_over import reuse_inherited_call

    return reuse_inherited_call(execution, scope)
