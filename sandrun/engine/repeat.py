"""`repeat`: runs a node round after round, until it is done. A failed check ends only its round."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sandrun.engine.briefing import feedback_on
from sandrun.engine.execution import NodeExecution
from sandrun.engine.judging import AgentCalls
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.errors import CheckError, ErrorInfo, Failure, RepeatLimitError
from sandrun.events import LoopSized
from sandrun.execution_id import ExecutionId, Round
from sandrun.text import plural

if TYPE_CHECKING:
    from sandrun.engine.worktrees.worktree import ManagedWorktree

_COMMAND_NOT_FOUND = 127

RunWork = Callable[[NodeExecution, Scope], Awaitable[None]]


class Repeat:
    """The rounds of one execution, `whole`. `run_round_work` does the node's own work in a round."""

    def __init__(
        self,
        whole: NodeExecution,
        scope: Scope,
        agents: AgentCalls,
        worktree: "ManagedWorktree | None",
        run_round_work: RunWork,
    ) -> None:
        """`worktree` is the node's own, if it has one. It lands in a round, so the next can mend a conflict."""
        assert whole.node.spec.repeat
        self._whole = whole
        self._attempt = whole.attempt
        self._node = whole.node
        self._repeat = whole.node.spec.repeat
        self._scope = scope
        self._agents = agents
        self._worktree = worktree
        self._run_round_work = run_round_work
        self._members = frozenset(each.id for each in self._node.walk() if self._node.encloses(each))
        self._last_round: Mapping[str, Result] | None = None
        self._checks_of_round: list[RequiredCheck] = []
        self._rounds_without_changes = 0
        self._rounds_without_program = 0

    async def run(self) -> None:
        self._whole.start()
        try:
            last = await self._run_rounds()
        finally:
            self._expose_last_round()
        self._whole.result.status = "succeeded"
        self._whole.result.output = last.output

    def _expose_last_round(self) -> None:
        """Makes the last round's results those that the nodes after the loop read."""
        if not self._last_round:
            return
        inner = dict(self._last_round)
        own = inner.pop(self._node.id)
        self._whole.result.facts = replace(own.facts)
        self._whole.result.check = own.check
        self._scope.results.update(inner)

    async def _run_rounds(self) -> Result:
        # Rounds that an earlier attempt ran out of do not count against this one.
        spent_before = self._attempt.history.retries.spent_rounds.get(self._whole.key, 0)
        self._announce_size(spent_before)
        last: Result | None = None
        number = 1
        while True:
            one_round = self._next_round(number, last)
            await self._run_round(one_round, number)
            last = one_round.result
            if last.handled != "repeat":
                last.raise_unless_ended_well()
                if self._is_done(one_round):
                    return last
            if number == 1 and self._has_only_tried_kept_work():
                spent_before = 1
                self._announce_size(spent_before)
            if number > spent_before:
                self._count(one_round)
                if self._ends_at_limit(last, number - spent_before):
                    return last
            number += 1
            await asyncio.sleep(0)  # Rounds that never wait must not starve other nodes and signals.

    def _announce_size(self, uncounted: int) -> None:
        size = uncounted + self._repeat.max
        self._attempt.recorder.emit(LoopSized(**self._whole.identity, size=size, uncounted=uncounted))

    def _has_only_tried_kept_work(self) -> bool:
        turn = self._scope.loops.backlog_turn
        return turn is not None and turn.kept_work.is_on_trial(self._whole)

    def _next_round(self, number: int, last: Result | None) -> NodeExecution:
        attempt = self._attempt
        outer = self._scope
        attempt.trees.required_checks.release(self._checks_of_round)
        self._checks_of_round = []
        previous = None
        if self._last_round:
            previous = attempt.rendering.views(self._members, self._last_round, outer.file)
        scope = self._whole.inner(outer).one_pass(Round(number), iteration={"number": number, "previous": previous})
        checks_of_rounds = (*outer.loops.checks_of_rounds, self._checks_of_round)
        scope = replace(
            scope,
            failure_scope=outer.failure_scope.catching(self._ends_only_the_round),
            loops=replace(scope.loops, last_round=self._last_round, checks_of_rounds=checks_of_rounds),
        )
        if last:
            scope = replace(scope, upstream_stamp=last.stamp)
        if last and last.error:
            scope = replace(scope, feedback=feedback_on(last.error))
        self._last_round = scope.results.maps[0]
        return NodeExecution(attempt, self._node, scope, "round", self._node.spec.kind)

    async def _run_round(self, one_round: NodeExecution, number: int) -> None:
        with one_round.recording():
            if self._may_reuse_whole(one_round, number) and self._attempt.reuse.restore(one_round):
                return
            try:
                await self._run_round_work(one_round, one_round.scope)
                await self._deliver_if_done(one_round)
            except Failure as failure:
                if not self._ends_only_the_round(failure):
                    raise
                one_round.fail(failure)
                one_round.result.handled = "repeat"

    def _may_reuse_whole(self, one_round: NodeExecution, number: int) -> bool:
        """Tells whether the round may be restored together with its check.

        If the last recorded round failed its check, the check runs again before another round is paid for. It may pass
        by now.
        """
        history = self._attempt.history
        record = history.records.latest.get(one_round.key)
        if not (record and record.event.handled == "repeat"):
            return True
        next_round = ExecutionId(self._node.id, (*self._scope.steps, Round(number + 1)))
        return history.executions.knows(next_round.key)

    async def _deliver_if_done(self, one_round: NodeExecution) -> None:
        if self._worktree is None or self._attempt.is_rehearsal or not self._is_done(one_round):
            return
        with one_round.undone_if_cancelled():
            if self._node.check:  # It would be too late once the work has landed.
                self._agents.fail_if_nothing_changed()
            await self._worktree.deliver(one_round.scope)

    def _is_done(self, one_round: NodeExecution) -> bool:
        if self._repeat.until:
            render = self._attempt.rendering.renderer(self._node, one_round.scope)
            return render.condition(self._repeat.until, "repeat.until")
        return one_round.result.facts.completed or not self._node.awaits_signal

    def _ends_only_the_round(self, failure: Failure) -> bool:
        if not failure.catchable:
            return False
        if failure.info.type == CheckError.__name__:
            return True
        # What keeps a worktree from landing is for the loop beside it to mend, and for no loop further out.
        own_folder = self._scope.workplace.worktree_folder
        is_in_its_worktree = self._worktree is not None and failure.info.worktree in (None, own_folder)
        return failure.is_for_the_agent and is_in_its_worktree

    def _count(self, one_round: NodeExecution) -> None:
        """Keeps count of the rounds in a row that got nowhere."""
        # A round that failed halfway in an earlier attempt may have made its changes then.
        if one_round.result.changes or one_round.earlier_changes:
            self._rounds_without_changes = 0
        else:
            self._rounds_without_changes += 1
        if _lacks_a_program(one_round.result.error):
            self._rounds_without_program += 1
        else:
            self._rounds_without_program = 0

    def _ends_at_limit(self, last: Result, rounds: int) -> bool:
        """Tells whether the loop is at a limit where it succeeds. At a limit where it fails, this raises."""
        repeat = self._repeat
        if rounds >= repeat.max:
            reason = f"the loop reached its max of {plural(repeat.max, 'round')} without {self._goal(last)}"
            if repeat.on_max == "succeed" and not last.failure:
                self._attempt.warn(reason, self._whole.path)
                return True
        elif repeat.patience and self._rounds_without_changes >= repeat.patience:
            in_a_row = plural(self._rounds_without_changes, "round")
            reason = f"{in_a_row} in a row left the git tree unchanged (`patience`)"
        elif self._rounds_without_program > 1:  # The first time, it may be a script that the agent has yet to write.
            reason = "in two rounds in a row, the check did not find a program that it runs"
        else:
            return False
        raise self._limit_error(reason, last)

    def _goal(self, last: Result) -> str:
        if last.error and last.error.type == CheckError.__name__:
            return "its check passing"
        if last.error:
            return "its work landing"
        if self._repeat.until:
            return f"`{self._repeat.until.strip()}` coming true"
        return "an agent's completion signal"

    def _limit_error(self, reason: str, last: Result) -> RepeatLimitError:
        detail = last.error.message if last.error else None
        error = RepeatLimitError(reason, detail=detail, reported=self._agents.last_words())
        if last.facts.missed_signal and not self._repeat.until:
            error.fill_in(hint=f"the last round's completion signal did not count, as {last.facts.missed_signal}")
        if last.error:
            error.fill_in(hint=last.error.hint, log=last.error.log)
        return error


def _lacks_a_program(error: ErrorInfo | None) -> bool:
    return error is not None and error.type == CheckError.__name__ and error.exit_code == _COMMAND_NOT_FOUND
