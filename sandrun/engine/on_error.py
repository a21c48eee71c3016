"""`on_error`: what happens after a node has failed."""

from dataclasses import replace

from sandrun.breaker.refusals import BREAKER_REFUSAL, is_turned_away
from sandrun.engine.concurrency import FailureScope
from sandrun.engine.execution import NodeExecution
from sandrun.engine.group import last_output, run_block
from sandrun.errors import (
    AgentError,
    BudgetError,
    ErrorInfo,
    ExpectationError,
    Failure,
    HttpError,
    InternalError,
    MergeError,
    RecordError,
    RunTimeoutError,
)
from sandrun.events import BranchStarted
from sandrun.nodes.leaf import Waiting
from sandrun.text import digest
from sandrun.workflow.models import Rescue


async def apply_strategy(execution: NodeExecution, failure: Failure) -> None:
    """Marks the result as handled, or raises the same failure: what goes wrong here never hides it."""
    spec = execution.node.spec
    rescue = spec.rescue
    if not failure.catchable or spec.on_error == "stop" or (rescue and not rescue.applies_to(failure.info)):
        raise failure
    if execution.id.items and _is_no_items_fault(execution, failure) and not _names_its_kind(rescue, failure):
        raise failure
    if rescue is None:
        execution.result.handled = "continue"
        return
    count, turn = execution.attempt.history.failures[execution.key], execution.scope.loops.turn
    if turn and turn.id == execution.id:
        count = turn.entry.progress.failures  # Over all runs.
    if is_turned_away(failure.info):
        which = "a call that was not made counts as no failure"
    else:
        count += 1
        which = f"this is failure {count}"
    if rescue.after > 1 and count < rescue.after and _will_be_tried_again(execution, failure):
        # No outer strategy may take it either: it is meant to reach the harness.
        failure.catchable = False
        hints = f"{which}; its `on_error` applies at failure {rescue.after}", failure.info.hint
        failure.info = replace(failure.info, hint="\n".join(filter(None, hints)))
        raise failure
    await handle_failure(execution, rescue, failure)


async def handle_failure(execution: NodeExecution, rescue: Rescue, failure: Failure) -> None:
    """As `apply_strategy`, once it is decided that `rescue` applies."""
    try:
        await _rescue(execution, rescue, failure)
    except Waiting:
        if rescue.then != "stop":  # That has failed the run already.
            raise
    except Failure as second:
        what = f"its error branch failed too, at {second.info.node}" if rescue.branch else "its fallback failed too"
        execution.attempt.warn(f"{what}: {second.info.message}", execution.path, level="error")
        failure.catchable = second.catchable
    if execution.result.handled is None:
        raise failure


def _is_no_items_fault(execution: NodeExecution, failure: Failure) -> bool:
    """Every further item would fail the same way, and the run would pass with their work undone."""
    error = failure.info
    if execution.scope.loops.turn:  # The item stays open, so not even an alert may say that it was given up.
        return not is_items_fault(error)
    is_refused = error.kind in ("auth", "quota", "rate_limit") and error.type != "HttpError"
    return execution.node.spec.strategy is not None and (failure.is_breaker or is_refused)


def _names_its_kind(rescue: Rescue | None, failure: Failure) -> bool:
    return rescue is not None and failure.info.kind in (rescue.only or ())


def _will_be_tried_again(execution: NodeExecution, failure: Failure) -> bool:
    turn = execution.scope.loops.turn
    is_last = turn.is_last_try if turn else execution.attempt.options.last_attempt
    return not (is_last or execution.blocks_resume or failure.info.retryable is False)


async def _rescue(execution: NodeExecution, rescue: Rescue, failure: Failure) -> None:
    attempt, result = execution.attempt, execution.result
    if rescue.continue_:
        result.handled = "continue"
        return
    if rescue.then is None:
        fallback = attempt.renderer(execution.node, execution.scope).value(rescue.fallback, "on_error.fallback")
        result.output, result.handled = attempt.recorder.keep(fallback, execution.path), "fallback"
        return
    attempt.recorder.emit(BranchStarted(**execution.identity, then=rescue.then, error=failure.info))
    stops = rescue.then == "stop"
    if stops:
        execution.scope.failure_scope.abort(failure)
    # An alert or an undo answers every failure anew; a backup's finished steps hold while the failure is the same.
    if stops:
        version = digest(execution.reuse.fingerprint(), attempt.number)
    else:
        version = execution.reuse.recovery_stamp(failure.info.message)
    scope = replace(
        execution.inner(execution.scope),
        section="branch",
        failure_scope=FailureScope(outer=execution.scope.failure_scope),
        upstream_stamp=version,
        is_reaction=execution.scope.is_reaction or stops,
    )
    branch = execution.node.block("branch")
    await run_block(attempt, branch, scope)
    if not stops:
        result.output, result.handled = last_output(branch, scope), "branch"
        result.facts.completed = any(each.facts.completed for each in execution.as_parent.results("branch"))


_OBSTRUCTION = " cannot be merged"
"""The first line of a MergeError says so if the checkout or the target is in the way, and the work is not at fault."""
_PROVIDERS_KINDS = ("auth", "quota", "rate_limit", "server", "network")
_THE_RUNS_FAILURES = {each.__name__ for each in (BudgetError, RunTimeoutError, RecordError, InternalError)}


def is_items_fault(error: ErrorInfo) -> bool:
    """Otherwise any item would have failed so, and the failure does not show whether this one can succeed."""
    if error.type == MergeError.__name__:
        return _OBSTRUCTION not in error.message.partition("\n")[0]
    if error.kind in _PROVIDERS_KINDS and error.type != HttpError.__name__:
        return False
    if error.type == AgentError.__name__:
        return not error.message.startswith(BREAKER_REFUSAL)
    return error.type not in _THE_RUNS_FAILURES


def is_for_a_person_to_accept(error: ErrorInfo) -> bool:
    """Whether the work was held back only until someone says that its changes to tests are right."""
    return error.type == ExpectationError.__name__ and "--accept-changes" in (error.hint or "")
