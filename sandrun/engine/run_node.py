"""One node's life, from the outside in: condition, items, strategy, worktree, sandbox, rounds, and one execution."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from sandrun.engine.layers.fanout import run_items
from sandrun.engine.layers.group import run_group
from sandrun.engine.layers.leaf import run_leaf
from sandrun.engine.layers.repeat import run_rounds
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.layers.strategies import apply_strategy
from sandrun.engine.results import Result
from sandrun.engine.run import Run
from sandrun.engine.scope import Scope
from sandrun.engine.unit import Unit
from sandrun.errors import Failure
from sandrun.workflow.models import GroupNode
from sandrun.workflow.outline import Place


async def run_node(run: Run, place: Place, scope: Scope) -> Result:
    node = place.node
    scope = replace(scope, always_run=scope.always_run or node.always_run)
    one_item_kind = "worktree" if node.worktree else "repeat" if node.repeat else node.kind
    unit = Unit(run, place, scope, "node", one_item_kind if node.for_each is None else "for_each")
    try:
        wanted = node.when is None or run.renderer(place, scope).condition(node.when, "when")
    except Failure as failure:
        failure.catchable = False
        return await unit.live(_raising(failure), reusable=False)
    if not wanted:
        return await unit.live(_skip, reusable=False)
    if node.for_each is None:
        return await unit.live(_run_guarded)
    return await unit.live(lambda unit: run_items(unit, one_item_kind, _run_guarded))


async def _run_guarded(unit: Unit) -> None:
    node = unit.place.node
    scope = replace(unit.scope, lane=unit.scope.lane.catching()) if node.strategy else unit.scope
    try:
        scope = with_sandbox(unit.run, unit.place, scope)
        await (_run_in_worktree(unit, scope) if node.worktree else _run_work(unit, scope))
    except Failure as failure:
        await apply_strategy(unit, unit.fail(failure))


async def _run_in_worktree(unit: Unit, scope: Scope) -> None:
    from sandrun.engine.layers.worktree import run_in_worktree

    await run_in_worktree(unit, scope, _run_work)


async def _run_work(unit: Unit, scope: Scope) -> None:
    await (run_rounds(unit, scope, _run_once) if unit.place.node.repeat else _run_once(unit, scope))


async def _run_once(unit: Unit, scope: Scope) -> None:
    node = unit.place.node
    await (run_group(unit, node, scope) if isinstance(node, GroupNode) else run_leaf(unit, scope))


async def _skip(unit: Unit) -> None:
    unit.result.status = "skipped"


def _raising(failure: Failure) -> Callable[[Unit], Awaitable[None]]:
    async def work(_: Unit) -> None:
        raise failure

    return work
