"""`on_error`: what happens after a node has failed.

A strategy carries on, gives a fallback value, or runs an error branch. It does not hide a failure that every further
item would meet too, so this is also where an item's own fault is told from the run's.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from sandrun.engine.concurrency import FailureScope
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import (
    PROVIDERS_FAULTS,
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
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import Rescue

_OBSTRUCTION = " cannot be merged"
"""The first line of a MergeError says so if the checkout or the target is in the way, and the work is not at fault."""
_THE_RUNS_FAILURES = {each.__name__ for each in (BudgetError, RunTimeoutError, RecordError, InternalError)}


Work = Callable[[NodeExecution, Scope], Awaitable[None]]
RunBlock = Callable[[AttemptContext, list[GraphNode], Scope], Awaitable[None]]
"""The function that runs the nodes of an error branch."""


async def run_with_strategy(execution: NodeExecution, work: Work, run_block: RunBlock) -> None:
    """Does the work of a node that has `on_error`, and applies that to a failure."""
    spec = execution.node.spec
    if spec.rescue:
        earlier_failure = execution.attempt.reuse.restore_failure(execution)
        if earlier_failure:
            await _handle_failure(execution, spec.rescue, earlier_failure, run_block)
            return
    scope = execution.scope
    if spec.strategy:
        scope = replace(scope, failure_scope=scope.failure_scope.catching(lambda failure: failure.catchable))
    try:
        await work(execution, scope)
    except Failure as failure:
        await _apply_strategy(execution, execution.fail(failure), run_block)


async def _apply_strategy(execution: NodeExecution, failure: Failure, run_block: RunBlock) -> None:
    """Marks the result as handled, or raises the same failure. What goes wrong here never hides that."""
    rescue = execution.node.spec.rescue
    if not failure.catchable:
        raise failure
    if rescue and not rescue.applies_to(failure.info):
        raise failure
    names_its_kind = rescue is not None and failure.info.kind in (rescue.only or ())
    if execution.id.items and _would_fail_every_item(execution, failure) and not names_its_kind:
        raise failure
    if rescue is None:
        execution.result.handled = "continue"
        return
    _raise_if_too_early(execution, rescue, failure)
    await _handle_failure(execution, rescue, failure, run_block)


def _would_fail_every_item(execution: NodeExecution, failure: Failure) -> bool:
    """If such a failure were handled, the run would pass with all the further items' work undone."""
    error = failure.info
    if (
        execution.scope.loops.backlog_turn
    ):  # A backlog's item stays open, so not even an alert may say that it was given up.
        return not is_items_fault(error)
    is_refused = error.kind in ("auth", "quota", "rate_limit") and error.type != HttpError.__name__
    return execution.node.spec.strategy is not None and (failure.is_breaker or is_refused)


def _raise_if_too_early(execution: NodeExecution, rescue: Rescue, failure: Failure) -> None:
    """With `after: N`, the failures before the Nth fail the run, so that another attempt tries the node again."""
    count = execution.attempt.history.retries.failures[execution.key]
    turn = execution.scope.loops.backlog_turn
    if turn and turn.id == execution.id:
        count = turn.entry.progress.failures  # A backlog counts over all runs.
    if failure.info.is_turned_away:
        which = "a call that was not made counts as no failure"
    else:
        count += 1
        which = f"this is failure {count}"
    if rescue.after > 1 and count < rescue.after and _will_be_tried_again(execution, failure):
        failure.catchable = False  # No outer strategy may take it either, as it is meant to reach the harness.
        failure.add_hint(f"{which}; its `on_error` applies at failure {rescue.after}")
        raise failure


def _will_be_tried_again(execution: NodeExecution, failure: Failure) -> bool:
    turn = execution.scope.loops.backlog_turn
    is_last = turn.is_last_try if turn else execution.attempt.options.last_attempt
    return not (is_last or execution.blocks_resume or failure.info.retryable is False)


async def _handle_failure(execution: NodeExecution, rescue: Rescue, failure: Failure, run_block: RunBlock) -> None:
    """Does the rest of `_apply_strategy`, once it is decided that `rescue` applies."""
    try:
        if rescue.continue_:
            execution.result.handled = "continue"
        elif rescue.then is None:
            _use_fallback(execution, rescue)
        else:
            await _run_branch(execution, rescue, failure, run_block)
    except Waiting:
        if rescue.then != "stop":  # With `stop`, the run has failed already.
            raise
    except Failure as second:
        what = f"its error branch failed too, at {second.info.node}" if rescue.branch else "its fallback failed too"
        execution.attempt.warn(f"{what}: {second.info.message}", execution.path, level="error")
        failure.catchable = second.catchable
    if execution.result.handled is None:
        raise failure


def _use_fallback(execution: NodeExecution, rescue: Rescue) -> None:
    attempt = execution.attempt
    fallback = attempt.rendering.renderer(execution.node, execution.scope).value(rescue.fallback, "on_error.fallback")
    execution.result.output = attempt.recorder.keep(fallback, execution.path)
    execution.result.handled = "fallback"


async def _run_branch(execution: NodeExecution, rescue: Rescue, failure: Failure, run_block: RunBlock) -> None:
    assert rescue.then
    attempt = execution.attempt
    attempt.recorder.emit(BranchStarted(**execution.identity, then=rescue.then, error=failure.info))
    stops = rescue.then == "stop"
    mode = execution.scope.mode
    if stops:
        mode = mode.but(is_reaction=True)
        execution.scope.failure_scope.abort(failure)
        # An alert or an undo answers every failure anew.
        stamp = digest(execution.fingerprint(), attempt.number)
    else:
        # The finished steps of a backup plan hold while the failure is the same.
        message = failure.info.message
        old_stamp = attempt.reuse.old_recovery_stamp(execution, message)
        stamp = old_stamp or digest(execution.fingerprint(), attempt.digests.of_value(message))
    scope = replace(
        execution.inner(execution.scope),
        section="branch",
        failure_scope=FailureScope(outer=execution.scope.failure_scope),
        upstream_stamp=stamp,
        mode=mode,
    )
    branch = execution.node.block("branch")
    await run_block(attempt, branch, scope)
    if not stops:
        result = execution.result
        result.output = scope.last_output(branch)
        result.handled = "branch"
        result.facts.completed = any(each.facts.completed for each in execution.as_parent.results("branch"))


def is_items_fault(error: ErrorInfo) -> bool:
    """If it is not, any item would have failed so, and the failure does not show whether this one can succeed."""
    if error.type == MergeError.__name__:
        first_line = error.message.partition("\n")[0]
        return _OBSTRUCTION not in first_line
    if error.kind in PROVIDERS_FAULTS and error.type != HttpError.__name__:
        return False
    return not (error.is_breaker_refusal or error.type in _THE_RUNS_FAILURES)


def is_for_a_person_to_accept(error: ErrorInfo) -> bool:
    """Tells whether the work was held back only until someone says that its changes to tests are right."""
    return error.type == ExpectationError.__name__ and "--accept-changes" in (error.hint or "")
