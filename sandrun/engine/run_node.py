"""Runs one node, from its outermost key to its innermost.

The order is: `when`, `for_each`, `on_error`, `sandbox`, `worktree`, `repeat`, the node's own work, and `check`. Each
function here applies one of those and calls the next. The node, each item, the work in a worktree and each round are
each a NodeExecution, which a resume can reuse.

The code for a key that many workflows lack is imported where that key is applied.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

from sandrun.engine.agent_calls import AgentCalls
from sandrun.engine.checks import recheck_before, require_as_check, require_recorded_checks, run_check
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.group import run_group
from sandrun.engine.leaf import run_leaf
from sandrun.engine.on_error import apply_strategy, handle_failure
from sandrun.engine.results import Result
from sandrun.engine.sandboxing import with_sandbox
from sandrun.engine.scope import Scope
from sandrun.errors import Failure
from sandrun.nodes.leaf import LeafNode
from sandrun.workflow.graph import GraphNode

if TYPE_CHECKING:
    from sandrun.engine.worktrees.worktree import ManagedWorktree


async def run_node(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Result:
    """Runs or reuses the node. A failure is in the result, and is not raised."""
    if node.spec.always_run:
        scope = replace(scope, always_run=True)
    kind = _item_kind(node) if node.spec.for_each is None else "for_each"
    execution = NodeExecution(attempt, node, scope, "node", kind)
    with execution.recording():
        if not _is_wanted(execution):
            execution.result.status = "skipped"
        elif not _restore(execution):
            await _run_items(execution)
    return execution.result


def _item_kind(node: GraphNode) -> str:
    """An execution's kind names the outermost key that it applies. This is the kind inside any `for_each`."""
    if node.spec.worktree:
        return "worktree"
    if node.spec.repeat:
        return "repeat"
    return node.spec.kind


def _is_wanted(execution: NodeExecution) -> bool:
    when = execution.node.spec.when
    if when is None:
        return True
    try:
        return execution.attempt.renderer(execution.node, execution.scope).condition(when, "when")
    except Failure as failure:
        failure.catchable = False
        raise


def _restore(execution: NodeExecution) -> bool:
    """Takes the result from an earlier attempt or, inside a backlog's item, from an earlier run."""
    if execution.restore():
        require_recorded_checks(execution)
        return True
    turn = execution.scope.loops.turn
    return turn is not None and turn.restore_step(execution)


async def _run_items(execution: NodeExecution) -> None:
    node = execution.node
    if node.spec.once_per:
        from sandrun.engine.backlog.working import Backlog

        await Backlog(execution, _item_kind(node), _restore, _run_with_on_error).run()
    elif node.spec.for_each is not None:
        from sandrun.engine.fan_out import FanOut

        await FanOut(execution, _item_kind(node)).run(_run_item)
    else:
        await _run_with_on_error(execution)


async def _run_item(item: NodeExecution) -> None:
    with item.recording():
        if not _restore(item):
            await _run_with_on_error(item)


async def _run_with_on_error(execution: NodeExecution) -> None:
    spec = execution.node.spec
    if spec.rescue:
        earlier_failure = execution.restore_failure()
        if earlier_failure:
            await handle_failure(execution, spec.rescue, earlier_failure)
            return
    scope = execution.scope
    if spec.strategy:
        scope = replace(scope, failure_scope=scope.failure_scope.catching(lambda failure: failure.catchable))
    try:
        await _run_isolated(execution, scope)
    except Failure as failure:
        await apply_strategy(execution, execution.fail(failure))


async def _run_isolated(execution: NodeExecution, scope: Scope) -> None:
    """Applies `sandbox` and `worktree`."""
    attempt = execution.attempt
    scope = with_sandbox(attempt, execution.node, scope)
    if not execution.node.spec.worktree:
        await _run_rounds(execution, scope, worktree=None)
        return
    assert attempt.worktree_manager
    async with attempt.worktree_manager.around_node(execution, scope) as (work, worktree):
        with work.recording():
            if not _restore(work):
                await _run_rounds(work, work.scope, worktree)


async def _run_rounds(execution: NodeExecution, scope: Scope, worktree: "ManagedWorktree | None") -> None:
    """Applies `repeat`, and collects the agents' calls for a node that judges them. `worktree` is the node's own."""
    node = execution.node
    if not (node.spec.repeat or node.check or node.spec.protect):
        await _run_once(execution, scope)
        return
    agents = AgentCalls(execution.attempt, node, scope)
    with agents.collecting() as inside:
        if node.spec.repeat:
            from sandrun.engine.repeat import Loop

            await Loop(execution, inside, agents, worktree, _run_once).run()
        else:
            await _run_once(execution, inside)
    if node.check:
        agents.fail_if_nothing_changed()


async def _run_once(execution: NodeExecution, scope: Scope) -> None:
    spec = execution.node.spec
    try:
        if isinstance(spec, LeafNode):
            await _run_checked_leaf(execution, spec, scope)
        else:
            await run_group(execution, scope)
    finally:
        execution.adopt_check_result()


async def _run_checked_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope) -> None:
    attempt = execution.attempt
    node = execution.node
    if not (execution.restore_work() or execution.restore_inherited_call(scope)):
        await recheck_before(execution, scope)
        await run_leaf(execution, spec, scope)

    is_editing_agent = spec.calls_agent and spec.may_edit
    is_judged_agent = is_editing_agent and (node.protected_by or node.judges)
    lands_in_its_round = spec.repeat and spec.worktree
    if node.check or is_judged_agent or lands_in_its_round:
        execution.record_work()

    with execution.pending():
        if is_editing_agent and not attempt.is_rehearsal:
            await _protect_tests(execution, scope)
        if node.check:
            inside = execution.inner(attempt.own_scope(node, scope))
            await run_check(attempt, node.check, replace(inside, upstream_stamp=execution.result.stamp))
    if node.id in attempt.definitions.implied_checks:
        require_as_check(attempt, node, scope, execution.result)


async def _protect_tests(execution: NodeExecution, scope: Scope) -> None:
    has_edited = execution.result.changes or execution.attempt.history.effects.changes.get(execution.key)
    if has_edited or execution.node.protected_by:
        from sandrun.engine.protection import judge_test_changes

        await judge_test_changes(execution, scope)
