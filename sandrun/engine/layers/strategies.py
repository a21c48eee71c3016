"""`on_error`: what happens after a node has failed."""

from dataclasses import replace

from sandrun.engine.lanes import Lane
from sandrun.engine.scheduler import last_output, run_block
from sandrun.engine.unit import Unit
from sandrun.errors import Failure
from sandrun.events import BranchStarted, Notice
from sandrun.text import digest
from sandrun.workflow.models import Rescue


async def apply_strategy(unit: Unit, failure: Failure) -> None:
    """Marks the result as handled, or raises the same failure: what goes wrong here never hides it."""
    node = unit.place.node
    rescue = node.rescue
    if not failure.catchable or node.on_error == "stop" or (rescue and not rescue.applies_to(failure.info)):
        raise failure
    if node.strategy == "continue" and unit.id.items and _is_no_items_fault(failure, rescue):
        raise failure
    if rescue is None:
        unit.result.handled = "continue"
        return
    count = unit.run.history.failures[unit.key] + 1
    if count < rescue.after and _will_be_tried_again(unit, failure):
        # No outer strategy may take it either: it is meant to reach the harness.
        failure.catchable = False
        hints = f"this is failure {count}; its `on_error` applies at failure {rescue.after}", failure.info.hint
        failure.info = replace(failure.info, hint="\n".join(filter(None, hints)))
        raise failure
    try:
        await _rescue(unit, rescue, failure)
    except Failure as second:
        what = f"its error branch failed too, at {second.info.node}" if rescue.branch else "its fallback failed too"
        unit.run.recorder.emit(Notice(message=f"{what}: {second.info.message}", level="error", path=unit.path))
        failure.catchable = second.catchable
    if unit.result.handled is None:
        raise failure


def _is_no_items_fault(failure: Failure, rescue: Rescue | None) -> bool:
    """Every further item would fail the same way, and the run would pass with their work undone."""
    error = failure.info
    is_the_providers = failure.is_breaker or (
        error.kind in ("auth", "quota", "rate_limit") and error.type != "HttpError"
    )
    return is_the_providers and not (rescue and error.kind in (rescue.only or ()))


def _will_be_tried_again(unit: Unit, failure: Failure) -> bool:
    is_last = unit.run.conduct.last_attempt
    return not (is_last or unit.blocks_resume or failure.info.retryable is False)


async def _rescue(unit: Unit, rescue: Rescue, failure: Failure) -> None:
    run, result = unit.run, unit.result
    if rescue.continue_:
        result.handled = "continue"
        return
    if rescue.then is None:
        fallback = run.renderer(unit.place, unit.scope).value(rescue.fallback, "on_error.fallback")
        result.output, result.handled = run.recorder.keep(fallback, unit.path), "fallback"
        return
    run.recorder.emit(BranchStarted(**unit.identity, then=rescue.then, error=failure.info))
    stops = rescue.then == "stop"
    if stops:
        unit.scope.lane.abort(failure)
    # An alert or an undo answers every failure anew; a backup's finished steps hold while the failure is the same.
    cause = run.attempt if stops else run.premises.of_value(failure.info.message)
    scope = replace(
        unit.inner(unit.scope),
        section="branch",
        lane=Lane(lambda _: None, unit.scope.lane),
        basis=digest(unit.reuse.fingerprint(), cause),
        is_reaction=unit.scope.is_reaction or stops,
    )
    branch = unit.place.block("branch")
    await run_block(run, branch, scope)
    if not stops:
        result.output, result.handled = last_output(branch, scope), "branch"
        result.facts.completed = any(each.facts.completed for each in unit.as_parent.results("branch"))
