"""A group, or the workflow itself: its nodes under its timeout, its output, then its `finally`."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sandrun.durations import format_duration
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution, as_failure
from sandrun.engine.failure_scopes import FailureScope, Stopwatch
from sandrun.engine.layers.expectations import ExecutionChecks
from sandrun.engine.scheduler import last_output, run_block
from sandrun.engine.scope import Scope
from sandrun.errors import ErrorInfo, Failure, NodeTimeoutError, RunTimeoutError
from sandrun.events import Notice, Section
from sandrun.nodes.contexts import limit
from sandrun.process.shield import outlast_cancellation
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import GroupNode, Workflow


async def run_group(execution: NodeExecution, spec: GroupNode, scope: Scope) -> None:
    execution.start()
    checks = ExecutionChecks(execution, scope)
    async with checks.watching():
        checks.output = await run_blocks(execution.attempt, execution.node, spec, execution.inner(checks.scope))
        inner = [each.facts for each in execution.as_parent.results("nodes")]
        execution.result.facts.completed = any(each.completed for each in inner)
        execution.result.facts.missed_signal = next(filter(None, (each.missed_signal for each in inner)), None)


async def run_blocks(
    attempt: AttemptContext, node: GraphNode | None, holder: GroupNode | Workflow, scope: Scope
) -> Any:
    """Returns the output. `node` is None for the workflow itself."""
    blocks = node.blocks if node else attempt.loaded.graph.blocks
    try:
        await _run_in_time(attempt, node, blocks["nodes"], limit(holder.timeout), scope)
        if holder.has_output:
            output = attempt.renderer(node, scope).value(holder.output, "output")
        else:
            output = last_output(blocks["nodes"], scope)
    except Exception as error:
        scope.failure_scope.abort(failure := as_failure(error))
        await _clean_up(attempt, blocks, scope, failure.info)
        raise failure from None
    except asyncio.CancelledError:
        cause = attempt.first_failure.info if attempt.first_failure else attempt.interruption
        await _clean_up(attempt, blocks, scope, cause or ErrorInfo("Cancelled", "the group was cancelled"))
        raise
    await _clean_up(attempt, blocks, scope, None)
    return output


async def _run_in_time(
    attempt: AttemptContext, node: GraphNode | None, nodes: list[GraphNode], seconds: float, scope: Scope
) -> None:
    stopwatch = Stopwatch(seconds)
    try:
        async with stopwatch.timeout:
            await run_block(attempt, nodes, replace(scope, stopwatches=(*scope.stopwatches, stopwatch)))
    except TimeoutError:
        cut_off = [each.id for each in nodes if (result := scope.results.get(each.id)) and result.status == "cancelled"]
        what = f"did not finish within its timeout of {format_duration(seconds)}"
        what += f"; still running: {', '.join(cut_off[:10])}" if cut_off else ""
        raise (NodeTimeoutError(f"the group {what}") if node else RunTimeoutError(f"the run {what}")) from None


async def _clean_up(
    attempt: AttemptContext, blocks: Mapping[Section, list[GraphNode]], scope: Scope, error: ErrorInfo | None
) -> None:
    """Run `finally`, whatever cancellation comes. Its failure is raised only if there is no earlier one."""
    if not blocks["finally"] or attempt.skips_cleanup:
        return
    is_new_ending = error is not None or any(map(attempt.definitions.has_always_run, blocks["nodes"]))
    versions = sorted(result.version for result in scope.parent.results("nodes"))
    cleanup_scope = replace(
        scope,
        section="finally",
        failure_scope=FailureScope(lambda _: None),
        upstream_version=digest(scope.upstream_version, versions, is_new_ending and attempt.number),
        run_error=error,
        is_cleanup=True,
        is_reaction=True,
    )
    failures: list[Failure] = []

    async def run_finally() -> None:
        try:
            await run_block(attempt, blocks["finally"], cleanup_scope)
        except Failure as failure:
            failures.append(failure)
            if error:
                message = f"clean-up failed too: {failure.info.message}"
                attempt.recorder.emit(Notice(message=message, level="error", path=failure.info.node))

    task = asyncio.create_task(run_finally())
    attempt.cleanups.add(task)
    task.add_done_callback(attempt.cleanups.discard)
    await outlast_cancellation(task)
    if failures and error is None:
        raise failures[0]
