"""A group, or the workflow itself: its nodes under its timeout, its output, then its `finally`."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sandrun.durations import format_duration
from sandrun.engine.lanes import Lane, Stopwatch
from sandrun.engine.layers.execution import Execution
from sandrun.engine.run import Run
from sandrun.engine.scheduler import last_output, run_block
from sandrun.engine.scope import Scope
from sandrun.engine.unit import Unit, as_failure
from sandrun.errors import ErrorInfo, Failure, NodeTimeoutError, RunTimeoutError
from sandrun.events import Notice, Section
from sandrun.nodes.step import limit
from sandrun.process.shield import outlast_cancellation
from sandrun.text import digest
from sandrun.workflow.models import GroupNode, Workflow
from sandrun.workflow.outline import Place


async def run_group(unit: Unit, node: GroupNode, scope: Scope) -> None:
    unit.start()
    execution = Execution(unit, scope)
    async with execution.watching():
        execution.output = await run_blocks(unit.run, unit.place, node, unit.inner(execution.scope))
        inner = [each.facts for each in unit.as_parent.results("nodes")]
        unit.result.facts.completed = any(each.completed for each in inner)
        unit.result.facts.missed_signal = next(filter(None, (each.missed_signal for each in inner)), None)


async def run_blocks(run: Run, place: Place | None, holder: GroupNode | Workflow, scope: Scope) -> Any:
    """Returns the output. `place` is None for the workflow itself."""
    blocks = place.blocks if place else run.loaded.outline.blocks
    try:
        await _run_in_time(run, place, blocks["nodes"], limit(holder.timeout), scope)
        if holder.has_output:
            output = run.renderer(place, scope).value(holder.output, "output")
        else:
            output = last_output(blocks["nodes"], scope)
    except Exception as error:
        scope.lane.abort(failure := as_failure(error))
        await _clean_up(run, blocks, scope, failure.info)
        raise failure from None
    except asyncio.CancelledError:
        cause = run.first_failure.info if run.first_failure else run.interruption
        await _clean_up(run, blocks, scope, cause or ErrorInfo("Cancelled", "the group was cancelled"))
        raise
    await _clean_up(run, blocks, scope, None)
    return output


async def _run_in_time(run: Run, place: Place | None, places: list[Place], seconds: float, scope: Scope) -> None:
    stopwatch = Stopwatch(seconds)
    try:
        async with stopwatch.timeout:
            await run_block(run, places, replace(scope, stopwatches=(*scope.stopwatches, stopwatch)))
    except TimeoutError:
        cut_off = [
            each.id for each in places if (result := scope.results.get(each.id)) and result.status == "cancelled"
        ]
        what = f"did not finish within its timeout of {format_duration(seconds)}"
        what += f"; still running: {', '.join(cut_off[:10])}" if cut_off else ""
        raise (NodeTimeoutError(f"the group {what}") if place else RunTimeoutError(f"the run {what}")) from None


async def _clean_up(run: Run, blocks: Mapping[Section, list[Place]], scope: Scope, error: ErrorInfo | None) -> None:
    """Run `finally`, whatever cancellation comes. Its failure is raised only if there is no earlier one."""
    if not blocks["finally"] or run.skips_cleanup:
        return
    is_new_ending = error is not None or any(map(run.definitions.has_always_run, blocks["nodes"]))
    stamps = sorted(result.stamp for result in scope.parent.results("nodes"))
    cleanup_scope = replace(
        scope,
        section="finally",
        lane=Lane(lambda _: None),
        basis=digest(scope.basis, stamps, is_new_ending and run.attempt),
        run_error=error,
        is_cleanup=True,
        is_reaction=True,
    )
    failures: list[Failure] = []

    async def run_finally() -> None:
        try:
            await run_block(run, blocks["finally"], cleanup_scope)
        except Failure as failure:
            failures.append(failure)
            if error:
                message = f"clean-up failed too: {failure.info.message}"
                run.recorder.emit(Notice(message=message, level="error", path=failure.info.node))

    task = asyncio.create_task(run_finally())
    run.cleanups.add(task)
    task.add_done_callback(run.cleanups.discard)
    await outlast_cancellation(task)
    if failures and error is None:
        raise failures[0]
