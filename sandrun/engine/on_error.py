"""`on_error`: what happens after a node has failed.

A strategy carries on, gives a fallback value, or runs an error branch. It does not hide a failure that every further
item would meet too.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from sandrun.engine.concurrency import FailureScope
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, HttpError
from sandrun.events import BranchStarted
from sandrun.nodes.leaf import Waiting
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.models import Rescue

RunBlock = Callable[[AttemptContext, list[GraphNode], Scope], Awaitable[None]]


class OnError:
    """The `on_error` of one execution. `run_block` runs the nodes of its error branch."""

    def __init__(self, execution: NodeExecution, run_block: RunBlock) -> None:
        self._execution = execution
        self._attempt = execution.attempt
        self._spec = execution.node.spec
        self._turn = execution.scope.loops.backlog_turn
        self._run_block = run_block

    async def run(self, work: Callable[[NodeExecution, Scope], Awaitable[None]]) -> None:
        """Does the node's work, and applies the strategy to a failure."""
        execution = self._execution
        if self._spec.rescue:
            earlier_failure = self._attempt.reuse.restore_failure(execution)
            if earlier_failure:
                await self._rescue(self._spec.rescue, earlier_failure)
                return
        scope = execution.scope
        if self._spec.strategy:
            scope = replace(scope, failure_scope=scope.failure_scope.catching(lambda failure: failure.catchable))
        try:
            await work(execution, scope)
        except Failure as failure:
            await self._apply_strategy(execution.fail(failure))

    async def _apply_strategy(self, failure: Failure) -> None:
        """Marks the result as handled, or raises `failure`. A second failure, in the handling, never replaces it."""
        rescue = self._spec.rescue
        if not failure.catchable:
            raise failure
        if rescue and not rescue.applies_to(failure.info):
            raise failure
        names_its_kind = rescue is not None and failure.info.kind in (rescue.only or ())
        if self._execution.id.items and self._would_fail_every_item(failure) and not names_its_kind:
            raise failure
        if rescue is None:
            self._execution.result.handled = "continue"
            return
        self._raise_if_too_early(rescue, failure)
        await self._rescue(rescue, failure)

    def _would_fail_every_item(self, failure: Failure) -> bool:
        """Tells whether the cause lies outside the item, as a spent quota does, so that further items would fail too.

        If such a failure were handled, the run would pass with all their work undone.
        """
        error = failure.info
        if self._turn:
            # A backlog's item then stays open, so even a branch with `then: stop` must not report it as given up.
            return not error.is_items_fault
        is_refused = error.kind in ("auth", "quota", "rate_limit") and error.type != HttpError.__name__
        return self._spec.strategy is not None and (failure.is_breaker or is_refused)

    def _raise_if_too_early(self, rescue: Rescue, failure: Failure) -> None:
        """With `after: N`, the failures before the Nth fail the run, so that another attempt tries the node again."""
        count = self._attempt.history.retries.failures[self._execution.key]
        if self._turn and self._turn.id == self._execution.id:
            count = self._turn.failures
        if failure.info.is_turned_away:
            which = "a call that was not made counts as no failure"
        else:
            count += 1
            which = f"this is failure {count}"
        if rescue.after > 1 and count < rescue.after and self._will_be_tried_again(failure):
            failure.catchable = False  # No outer strategy may take it either, as it is meant to reach the harness.
            failure.add_hint(f"{which}; its `on_error` applies at failure {rescue.after}")
            raise failure

    def _will_be_tried_again(self, failure: Failure) -> bool:
        """Tells whether a later attempt, or a later run of the backlog, can try the failed node again."""
        is_last = self._turn.is_last_try if self._turn else self._attempt.options.last_attempt
        return not (is_last or self._execution.blocks_resume or failure.info.retryable is False)

    async def _rescue(self, rescue: Rescue, failure: Failure) -> None:
        """Carries on, gives the fallback or runs the branch. Raises the failure unless that has handled it."""
        execution = self._execution
        try:
            if rescue.continue_:
                execution.result.handled = "continue"
            elif rescue.then is None:
                self._use_fallback(rescue)
            else:
                await self._run_branch(rescue, failure)
        except Waiting:
            if rescue.then != "stop":  # With `stop`, the run has failed already.
                raise
        except Failure as second:
            what = "its fallback failed too"
            if rescue.branch:
                what = f"its error branch failed too, at {second.info.node}"
            self._attempt.warn(f"{what}: {second.info.message}", execution.path, level="error")
            failure.catchable = second.catchable
        if execution.result.handled is None:
            raise failure

    def _use_fallback(self, rescue: Rescue) -> None:
        execution = self._execution
        render = self._attempt.rendering.renderer(execution.node, execution.scope)
        fallback = render.value(rescue.fallback, "on_error.fallback")
        execution.result.output = self._attempt.recorder.keep(fallback, execution.path)
        execution.result.handled = "fallback"

    async def _run_branch(self, rescue: Rescue, failure: Failure) -> None:
        assert rescue.then
        execution = self._execution
        attempt = self._attempt
        attempt.recorder.emit(BranchStarted(**execution.identity, then=rescue.then, error=failure.info))
        stops = rescue.then == "stop"
        mode = execution.scope.mode
        if stops:
            execution.scope.failure_scope.abort(failure)
            # Such a branch reports or undoes the failure, so each attempt runs it anew.
            mode = mode.but(is_reaction=True)
            stamp = digest(execution.fingerprint(), attempt.number)
        else:
            stamp = attempt.reuse.recovery_stamp(execution, failure.info.message)
        scope = replace(
            execution.inner(execution.scope),
            section="branch",
            failure_scope=FailureScope(outer=execution.scope.failure_scope),
            upstream_stamp=stamp,
            mode=mode,
        )
        branch = execution.node.block("branch")
        await self._run_block(attempt, branch, scope)
        if not stops:
            result = execution.result
            result.output = scope.last_output(branch)
            result.handled = "branch"
            result.facts.completed = any(each.facts.completed for each in execution.as_parent.results("branch"))
