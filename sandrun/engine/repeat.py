"""`repeat`: a node round after round, until it is done. A failed check ends only its round."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from sandrun.engine.agent_calls import AgentCalls
from sandrun.engine.checks import require_recorded_checks
from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import Result
from sandrun.engine.scope import Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.errors import CheckError, ErrorInfo, Failure, MergeError, RepeatLimitError
from sandrun.events import LoopSized
from sandrun.execution_id import ExecutionId, Round
from sandrun.text import as_code_block, plural

if TYPE_CHECKING:
    from sandrun.engine.worktrees.worktree import ManagedWorktree

_NOT_LANDED = (
    "Your work is still in the files, but it could not land, as other work has landed first. That is now merged in. "
    "Make the two work together: keep what both meant to do, and leave no conflict marker. A conflict without markers "
    "counts as resolved once you have written, `touch`ed or deleted its file. You need not commit."
)
_COMMAND_NOT_FOUND = 127

RunOnce = Callable[[NodeExecution, Scope], Awaitable[None]]


class Loop:
    def __init__(
        self,
        whole: NodeExecution,
        scope: Scope,
        agents: AgentCalls,
        worktree: "ManagedWorktree | None",
        run_once: RunOnce,
    ) -> None:
        self._worktree = worktree
        assert whole.node.spec.repeat
        self._whole, self._scope, self._run_once, self._agents = whole, scope, run_once, agents
        self._attempt, self._node, self._repeat = whole.attempt, whole.node, whole.node.spec.repeat
        self._members = frozenset(each.id for each in self._node.walk() if self._node.encloses(each))
        self._last_round: Mapping[str, Result] | None = None
        self._owed: list[RequiredCheck] = []
        """The checks that have passed in the latest round."""

    async def run(self) -> None:
        whole, node = self._whole, self._node
        whole.start()
        try:
            last = await self._run_rounds()
        finally:
            # What comes after the loop reads its last round.
            if self._last_round:
                whole.result.facts = replace(self._last_round[node.id].facts)
                whole.result.check = self._last_round[node.id].check
                self._scope.results.update({name: each for name, each in self._last_round.items() if name != node.id})
        whole.result.status, whole.result.output = "succeeded", last.output

    async def _run_rounds(self) -> Result:
        history = self._attempt.history
        # Rounds that an earlier attempt ran out of do not count against this one.
        spent_before = history.spent_rounds.get(self._whole.key, 0)
        self._attempt.recorder.emit(LoopSized(**self._whole.identity, size=spent_before + self._repeat.max))
        last: Result | None = None
        unchanged = without_program = 0
        for number in itertools.count(1):
            one_round = self._next_round(number, last)
            await self._run_round(one_round, number)
            last = one_round.result
            if last.handled != "repeat":
                last.raise_unless_ended_well()
                if self._is_done(one_round):
                    return last
            if number > spent_before:
                # A round that failed halfway may have made its changes then.
                has_changed = last.changes or history.effects.changes.get(one_round.key)
                unchanged = 0 if has_changed else unchanged + 1
                without_program = without_program + 1 if _lacks_a_program(last.error) else 0
                if self._ends_at_limit(last, number - spent_before, unchanged, without_program):
                    return last
            await asyncio.sleep(0)
        raise AssertionError

    def _next_round(self, number: int, last: Result | None) -> NodeExecution:
        attempt, outer = self._attempt, self._scope
        attempt.required_checks.release(self._owed)
        self._owed = []
        previous = self._last_round and attempt.views(self._members, self._last_round, outer.file)
        scope = self._whole.inner(outer).one_pass(Round(number), iteration={"number": number, "previous": previous})
        scope = replace(
            scope,
            upstream_stamp=last.stamp if last else outer.upstream_stamp,
            feedback=_feedback(last.error) if last and last.error else outer.feedback,
            failure_scope=outer.failure_scope.catching(self._ends_only_the_round),
            loops=replace(
                scope.loops, last_round=self._last_round, checks_of_rounds=(*outer.loops.checks_of_rounds, self._owed)
            ),
        )
        self._last_round = scope.results.maps[0]
        return NodeExecution(attempt, self._node, scope, "round", self._node.spec.kind)

    async def _run_round(self, one_round: NodeExecution, number: int) -> None:
        with one_round.recording():
            if self._may_reuse_whole(one_round, number) and one_round.restore():
                require_recorded_checks(one_round)
                return
            try:
                await self._run_once(one_round, one_round.scope)
                if self._worktree and not self._attempt.is_rehearsal and self._is_done(one_round):
                    with one_round.pending():
                        if self._node.check:  # It would be too late once the work has landed.
                            self._agents.fail_if_nothing_changed()
                        await self._worktree.deliver(one_round.scope)
            except Failure as failure:
                if not self._ends_only_the_round(failure):
                    raise
                one_round.fail(failure)
                one_round.result.handled = "repeat"

    def _may_reuse_whole(self, one_round: NodeExecution, number: int) -> bool:
        """If the last round failed its check, that runs again before another is paid for. It may pass by now."""
        history = self._attempt.history
        record = history.records.get(one_round.key)
        next_round = ExecutionId(self._node.id, (*self._scope.steps, Round(number + 1)))
        return not (record and record.event.handled == "repeat") or history.executions.knows(next_round.key)

    def _is_done(self, one_round: NodeExecution) -> bool:
        if self._repeat.until:
            return self._attempt.renderer(self._node, one_round.scope).condition(self._repeat.until, "repeat.until")
        return one_round.result.facts.completed or not self._node.awaits_signal

    def _ends_at_limit(self, last: Result, rounds: int, unchanged: int, without_program: int) -> bool:
        """Whether the loop is at its limit and may succeed there. At a limit where it may not, this raises."""
        repeat = self._repeat
        if rounds >= repeat.max:
            reason = f"the loop reached its max of {plural(repeat.max, 'round')} without {self._goal(last)}"
            if repeat.on_max == "succeed" and not last.failure:
                self._attempt.warn(reason, self._whole.path)
                return True
        elif repeat.patience and unchanged >= repeat.patience:
            reason = f"{plural(unchanged, 'round')} in a row left the git tree unchanged (`patience`)"
        elif without_program > 1:  # The first time, it may be a script that the agent has yet to write.
            reason = "in two rounds in a row, the check did not find a program that it runs"
        else:
            return False
        missed = None if repeat.until else last.facts.missed_signal
        hint = missed and f"the last round's completion signal did not count, as {missed}"
        error = last.error
        raise RepeatLimitError(
            reason,
            detail=error and error.message,
            reported=self._agents.last_words(),
            hint=hint or (error and error.hint),
            log=error and error.log,
        )

    def _goal(self, last: Result) -> str:
        if last.error:
            return "its check passing" if last.error.type == CheckError.__name__ else "its work landing"
        return f"`{self._repeat.until.strip()}` coming true" if self._repeat.until else "an agent's completion signal"

    def _ends_only_the_round(self, failure: Failure) -> bool:
        """What keeps a worktree from landing is for the loop beside it to mend, and for no loop further out."""
        is_in_its_worktree = self._node.spec.worktree and failure.info.worktree in (None, self._scope.worktree_folder)
        is_its_landing = failure.is_for_the_agent and is_in_its_worktree
        return failure.catchable and bool(is_its_landing or failure.info.type == CheckError.__name__)


def _lacks_a_program(error: ErrorInfo | None) -> bool:
    return error is not None and (error.type, error.exit_code) == (CheckError.__name__, _COMMAND_NOT_FOUND)


def _feedback(error: ErrorInfo) -> str:
    if error.type == MergeError.__name__:
        return f"{_NOT_LANDED}\n{as_code_block(error.message)}"
    return f"The last round's work is still in the files, but it failed:\n{as_code_block(error.message)}"
