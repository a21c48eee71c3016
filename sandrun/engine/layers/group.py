"""A group, such as the root of a file: its nodes and its check under its timeout, its output, then its `finally`."""

import asyncio
from collections import ChainMap
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from sandrun.durations import format_duration
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution, as_failure
from sandrun.engine.failure_scopes import FailureScope, Stopwatch
from sandrun.engine.layers.agent_calls import AgentCalls
from sandrun.engine.layers.checks import run_check, settle
from sandrun.engine.layers.expectations import Expectations
from sandrun.engine.layers.protection import require_protected_files
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.results import NO_OUTPUT, Result, error_view
from sandrun.engine.scheduler import last_output, run_block
from sandrun.engine.scope import Group, Parent, Scope
from sandrun.engine.tree_use import OwedCheck
from sandrun.engine.used_files import enter_file, failing_at
from sandrun.errors import ErrorInfo, Failure, NodeTimeoutError, RunTimeoutError
from sandrun.nodes.contexts import limit
from sandrun.nodes.leaf import Waiting
from sandrun.process.shield import outlast_cancellation
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode


async def run_workflow(attempt: AttemptContext) -> Result:
    """Walks the workflow that the run was started with. A failure is noted in `attempt`."""
    names = {**attempt.root_scope.run_names, "error": None}
    scope = replace(attempt.root_scope, results=ChainMap(), parent=Parent(None), run_names=names)
    scope = replace(scope, failure_scope=FailureScope(attempt.note_failure))
    try:
        output = await run_file(attempt, scope)
        await _settle_after_finally(attempt, scope)
        return Result("succeeded", output=output if output is NO_OUTPUT else attempt.recorder.keep(output, "output"))
    except Waiting:
        return Result("waiting")
    except Exception as error:
        attempt.note_failure(as_failure(error))
        return Result("failed")


async def _settle_after_finally(attempt: AttemptContext, scope: Scope) -> None:
    """`finally` may have changed files too. If it has switched branch, the work stays behind as it was checked."""

    def is_on_its_branch(check: OwedCheck) -> bool:
        now = attempt.snapshots.latest(check.tree or "")
        return not (now and check.passed_on) or now.branch == check.passed_on.branch

    if scope.file.loaded.graph.root.block("finally"):
        await settle(attempt, list(filter(is_on_its_branch, attempt.owed_checks.of(None))), scope)


async def run_group(execution: NodeExecution, scope: Scope) -> None:
    execution.start()
    expected = Expectations(execution, scope)
    async with expected.watching():
        attempt, node, inside = execution.attempt, execution.node, execution.inner(expected.scope)
        if isinstance(node.spec, UsesNode):
            inputs = inputs_from(node.spec.with_, node.body.graph.workflow.inputs, expected.render)
            expected.output = await run_file(attempt, enter_file(node, inside, inputs, attempt.recorder.masker))
            await _run_own_check(attempt, node, inside)
        else:
            expected.output = await _run_blocks(attempt, node, inside)
        inner = [each.facts for each in execution.as_parent.results("nodes")]
        execution.result.facts.completed = any(each.completed for each in inner)
        execution.result.facts.missed_signal = next(filter(None, (each.missed_signal for each in inner)), None)


async def run_file(attempt: AttemptContext, scope: Scope) -> Any:
    """Runs the root group of the scope's file, and returns its output. `scope` has the file's `env` already."""
    root = scope.file.loaded.graph.root
    with failing_at(root, "sandbox"):
        scope = with_sandbox(attempt, root, scope)
    if not root.spec.worktree:
        return await _run_root(attempt, root, scope)
    from sandrun.engine.layers.worktree import ManagedWorktree  # Most of git/ loads with it.

    with failing_at(root, "worktree"):
        async with ManagedWorktree(attempt, root, scope).inside() as inner:
            return await _run_root(attempt, root, inner)


async def _run_root(attempt: AttemptContext, root: GraphNode, scope: Scope) -> Any:
    if not (root.check or root.spec.protect):
        return await _run_blocks(attempt, root, scope)
    agents = AgentCalls(attempt, root, scope)
    with agents.collecting() as inside:
        output = await _run_blocks(attempt, root, inside)
    if root.check:
        agents.fail_if_nothing_changed()
    return output


async def _run_blocks(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Any:
    group = Group(node, scope)
    try:
        return await _run_and_clean_up(attempt, node, replace(scope, groups=(*scope.groups, group)))
    finally:
        group.has_ended = True


async def _run_and_clean_up(attempt: AttemptContext, group: GraphNode, scope: Scope) -> Any:
    waiting_outside, scope = scope.waiting_groups, replace(scope, waiting_groups=[])
    try:
        with failing_at(group, "timeout"):
            await _run_in_time(attempt, group, scope)
        if written := group.spec.output_templates():
            with failing_at(group, "output"):
                output = attempt.renderer(group, scope).value(written[0], "output")
        else:
            output = last_output(group.block("nodes") or group.block("check"), scope)
    except Waiting:
        waiting_outside += [*scope.waiting_groups, (group, scope)]
        raise  # The group has not ended, so its `finally` is not due.
    except Exception as error:
        scope.failure_scope.abort(failure := as_failure(error))
        await _clean_up_all(attempt, group, scope, failure.info)
        raise failure from None
    except asyncio.CancelledError:
        cause = attempt.first_failure.info if attempt.first_failure else attempt.interruption
        await _clean_up_all(attempt, group, scope, cause or ErrorInfo("Cancelled", "the group was cancelled"))
        raise
    await _clean_up(attempt, group, scope, None)
    return output


async def _run_in_time(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    nodes, seconds = group.block("nodes"), limit(group.spec.timeout)
    stopwatch = Stopwatch(seconds)
    try:
        async with stopwatch.timeout:
            scope = replace(scope, stopwatches=(*scope.stopwatches, stopwatch))
            await run_block(attempt, nodes, scope)
            if scope.agents and scope.agents[-1].node is group:
                await require_protected_files(attempt, scope.agents[-1])
            await _run_own_check(attempt, group, scope)
            if group.parent is None:
                await settle(attempt, attempt.owed_checks.of(scope.worktree_folder), scope)
    except TimeoutError:
        cut_off = [each.id for each in nodes if (result := scope.results.get(each.id)) and result.status == "cancelled"]
        what = f"did not finish within its timeout of {format_duration(seconds)}"
        what += f"; still running: {', '.join(cut_off[:10])}" if cut_off else ""
        raise (NodeTimeoutError(f"the group {what}") if group.parent else RunTimeoutError(f"the run {what}")) from None


async def _run_own_check(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    if group.check:
        versions = sorted(result.version for result in scope.parent.results("nodes"))
        await run_check(attempt, group.check, replace(scope, upstream_version=digest(scope.upstream_version, versions)))


async def _clean_up_all(attempt: AttemptContext, group: GraphNode, scope: Scope, error: ErrorInfo) -> None:
    """A group that ends badly also ends the groups that wait inside it. Their `finally` comes before its own."""
    async with AsyncExitStack() as cleanups:  # Each runs, even if a cancellation comes during another.
        for each, own in reversed([*scope.waiting_groups, (group, scope)]):
            # The timeouts between the two groups are over.
            cleanups.push_async_callback(_clean_up, attempt, each, replace(own, stopwatches=scope.stopwatches), error)


async def _clean_up(attempt: AttemptContext, group: GraphNode, scope: Scope, error: ErrorInfo | None) -> None:
    """Run `finally`, whatever cancellation comes. Its failure is raised only if there is no earlier one."""
    if not group.block("finally") or attempt.skips_cleanup:
        return
    is_new_ending = error is not None or any(map(scope.file.definitions.has_always_run, group.block("nodes")))
    # A question in `finally` must find the ending that it was asked about, or no answer would ever count.
    goes_on = error is None and attempt.history.shown_nodes
    ended_in = (goes_on and attempt.history.waiting_cleanups.get(scope.parent.key)) or attempt.number
    versions = sorted(result.version for result in scope.parent.results("nodes"))
    cleanup_scope = replace(
        scope,
        section="finally",
        failure_scope=FailureScope(),
        upstream_version=digest(scope.upstream_version, versions, is_new_ending and ended_in),
        run_names={**scope.run_names, "error": error_view(error)},
        is_cleanup=True,
        is_reaction=True,
    )
    endings: list[Failure | Waiting] = []

    async def run_finally() -> None:
        try:
            await run_block(attempt, group.block("finally"), cleanup_scope)
        except Waiting as waiting:
            endings.append(waiting)
        except Failure as failure:
            endings.append(failure)
            if error:
                message = f"clean-up failed too: {failure.info.message}"
                attempt.warn(message, failure.info.node, level="error")

    await outlast_cancellation(attempt.start_cleanup(run_finally()))
    if endings and error is None:
        raise endings[0]
