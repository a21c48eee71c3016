"""Works through a backlog: reads what is remembered of its list, takes the open items, and ends the node.

An item's own failure touches no other. Any other failure, such as a usage limit, would meet every further item too, so
it stops the node and leaves the items open.
"""

import asyncio
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace

from sandrun.engine.backlog.by_hand import digest_of_files, has_landed, lost_steps
from sandrun.engine.backlog.keys import keys_of
from sandrun.engine.backlog.turn import Members, Turn, park_after_an_act
from sandrun.engine.execution import NodeExecution
from sandrun.engine.failure_scopes import FailureScope, side_by_side
from sandrun.engine.item_faults import is_for_a_person_to_accept, is_items_fault
from sandrun.engine.layers.fanout import TreeLocks, item_execution, items_of, set_result, width_of
from sandrun.engine.layers.item_labels import item_labels
from sandrun.engine.results import Result
from sandrun.errors import FailError, Failure, NotIdempotentError, RecordAccessError, RecordError
from sandrun.events import BacklogRead, LoopSized
from sandrun.execution_id import ExecutionId, Item, spell_key
from sandrun.light_dataclasses import light_dataclass
from sandrun.nodes.leaf import Waiting
from sandrun.records.memory import Entry
from sandrun.text import plural

FAILURES_IN_A_ROW = 5
_POLL_SECONDS = 0.02


@light_dataclass
class _Findings:
    """What git says of an entry. They hold only while no other run has taken the item."""

    run: str | None
    landed_steps: list[str]
    lost_steps: list[str]
    has_new_files: bool


class Backlog:
    def __init__(
        self,
        whole: NodeExecution,
        item_kind: str,
        restore: Callable[[NodeExecution], bool],
        run_item: Callable[[NodeExecution], Awaitable[None]],
    ) -> None:
        assert whole.attempt.memory
        self._whole, self._attempt, self._memory = whole, whole.attempt, whole.attempt.memory
        self._kind, self._restore, self._run_item = item_kind, restore, run_item
        self._name, self._run_id = whole.id.in_any_round.key, whole.attempt.recorder.folder.id
        self._members, self._locks = Members(whole.node), TreeLocks(whole)
        self._results: dict[Turn, Result] = {}
        """Of the items that this run has taken, in this attempt or an earlier one."""
        self._running: set[Turn] = set()
        self._failures_in_a_row = 0
        self._is_stopping = False

    async def run(self) -> None:
        whole = self._whole
        whole.start()
        try:
            turns = await self._read_list()
        except RecordAccessError as error:
            raise RecordError(str(error)) from None
        queue = iter(turns)
        try:
            async with side_by_side(whole.scope.failure_scope, keep_going=False) as siblings:
                for _ in range(width_of(whole, len(turns))):
                    siblings.start(lambda failure_scope: self._take_items(queue, failure_scope))
        finally:
            whole.result.items = [self._results[turn] for turn in turns if turn in self._results]
        self._fail_or_wait()
        set_result(whole, whole.result.items)

    async def _read_list(self) -> list[Turn]:
        """Returns the items that are open, and those that this run has ended in an earlier attempt."""
        whole, memory, recorder = self._whole, self._memory, self._attempt.recorder
        items = items_of(whole)
        turns = {}
        for index, (key, label) in enumerate(zip(keys_of(whole, items), item_labels(whole, items), strict=True)):
            step = Item.with_key(key, index, "" if spell_key(label) == key else label)
            turns[key] = Turn(whole, self._members, memory, step, items[index])
        unfinished = memory.read_unfinished(self._name)
        findings = {key: await self._ask_git(entry) for key, entry in unfinished.items() if key in turns}
        with nullcontext() if self._attempt.is_rehearsal else memory.transaction():
            passed_over = self._load(turns, findings)
        recorder.emit(BacklogRead(**whole.identity, passed_over=dict(passed_over)))
        for turn in turns.values():
            turn.announce()
        taken = [turn for turn in turns.values() if _is_open(turn) or turn.entry.run == self._run_id]
        recorder.emit(LoopSized(**whole.identity, size=len(taken)))
        return taken

    async def _ask_git(self, entry: Entry) -> _Findings:
        git, progress = self._attempt.git, entry.progress
        # A resume finishes its own landing.
        steps = {} if entry.run == self._run_id and entry.state != "parked" else progress.steps
        landed = [key for key, step in steps.items() if await has_landed(git, step)]
        files = progress.files and await digest_of_files(git, _folders(entry))
        return _Findings(entry.run, landed, await lost_steps(git, steps), files not in (None, progress.files))

    def _load(self, turns: dict[str, Turn], findings: dict[str, _Findings]) -> Counter[str]:
        """Gives each turn its entry, brought up to date. Those that earlier runs have finished are taken out."""
        memory, passed_over = self._memory, Counter[str]()
        unfinished = memory.read_unfinished(self._name)
        unlisted = {key: entry for key, entry in unfinished.items() if key not in turns and entry.is_listed}
        for key, (state, run) in memory.states_of(self._name, turns).items():
            if key in unfinished or run == self._run_id or self._is_asked_for(turns[key]):
                turns[key].entry = unfinished.get(key) or memory.read(self._name, key) or Entry()
            else:
                passed_over[state] += 1
                del turns[key]
        for key, turn in turns.items():
            if not turn.holder:
                self._update(turn, findings.get(key))
        if not self._attempt.is_rehearsal:
            for entry in unlisted.values():
                entry.is_listed = False
            memory.write(self._name, unlisted | {key: turn.entry for key, turn in turns.items()})
            memory.forget(self._name, [key for key, entry in unlisted.items() if entry.run is None])
        return passed_over

    def _update(self, turn: Turn, found: _Findings | None) -> None:
        entry, progress = turn.entry, turn.entry.progress
        entry.name, entry.is_listed = turn.step.label, True
        if self._is_asked_for(turn):
            entry.reopen()
            progress.steps = {}
        elif entry.run == self._run_id and entry.state in ("open", "parked") and self._is_reopened_by_a_flag(turn):
            entry.reopen()
        if entry.state == "open" and progress.acts_under_way:
            park_after_an_act(entry)
        has_news = progress.value not in (None, turn.value_digest)
        if found and found.run == entry.run:
            turn.was_edited_by_hand = found.has_new_files
            has_news |= found.has_new_files or bool(found.landed_steps)
            progress.steps = {key: step for key, step in progress.steps.items() if key not in found.lost_steps}
            for key in progress.steps.keys() & found.landed_steps:
                step = progress.steps[key]
                step.landing, entry.branch, entry.commit = None, None, step.commits[-1]
                progress.worktrees.pop(key, None)
        own_step = progress.steps.get(turn.id.key)
        if own_step and not own_step.landing and (entry.run != self._run_id or entry.state == "parked"):
            entry.state, entry.note = "done", "its work has been delivered"
        elif entry.state == "parked" and has_news and not progress.acts_under_way:
            entry.reopen()

    def _is_reopened_by_a_flag(self, turn: Turn) -> bool:
        """A flag of `resume` that is meant for just the failure which parked the item."""
        options, history = self._attempt.options, self._attempt.history
        if turn.entry.progress.acts_under_way:
            return options.force
        record = history.records.get(turn.id.key) or history.last_settled.get(turn.id.key)
        if record is None or record.event.error is None:
            return False
        if options.accepts_changes and is_for_a_person_to_accept(record.event.error):
            return True
        return options.retries_failed and record.event.handled is not None

    def _is_asked_for(self, turn: Turn) -> bool:
        """By `--from`. Only one that names the item takes it again, and not one that names a node for all items."""
        asked = self._attempt.from_execution
        if asked is None or asked.node not in self._members.nodes:
            return False
        return asked.is_within(ExecutionId.parse(turn.id.path).steps)

    async def _take_items(self, queue: Iterator[Turn], failure_scope: FailureScope) -> None:
        for turn in queue:
            # An item's failure goes no further by itself.
            item = item_execution(self._whole, self._kind, turn.step, turn.value, FailureScope(outer=failure_scope))
            async with self._locks.take(item):
                if self._is_stopping:
                    return
                failure = await self._take(turn, item)
            if failure and not self._is_stopping:
                self._is_stopping = True
                # To cut off a push or a post would leave a doubt that only a person can settle.
                while any(each.running_acts for each in self._running):
                    await asyncio.sleep(_POLL_SECONDS)
                failure_scope.abort(failure)
            await asyncio.sleep(0)

    async def _take(self, turn: Turn, item: NodeExecution) -> Failure | None:
        """Returns the failure that is to stop the node, if any."""
        if not _is_open(turn):
            self._repeat_ending(turn, item)
            return None
        try:
            if not turn.take():
                turn.announce()
                return None
        except RecordAccessError as error:
            return RecordError(str(error))
        item.scope = replace(item.scope, turn=turn)
        self._results[turn] = item.result
        self._running.add(turn)
        try:
            with turn.following(), item.recording():
                if turn.was_reopened or turn.has_new_value or not self._restore(item):
                    await self._run_item(item)
        finally:
            self._running.remove(turn)
        if self._attempt.is_rehearsal or item.result.reused:
            return None
        return await self._after_ending(turn, item.result)

    def _repeat_ending(self, turn: Turn, item: NodeExecution) -> None:
        """For an item that an earlier attempt of this run has finished or parked."""
        record = self._attempt.history.records.get(item.key)
        if record and record.is_settled:
            with item.recording():
                if self._restore(item):
                    self._results[turn] = item.result
        elif turn.entry.state == "parked" and not self._attempt.is_rehearsal:
            # Without a record, as after a kill or `--from`, only the memory knows the cause.
            failure = item.reuse.repeat_failure()
            if failure is None and turn.entry.progress.acts_under_way:
                failure = NotIdempotentError(turn.entry.note)
            elif failure is None and item.node.spec.strategy is None:
                failure = FailError(f"it is parked: {turn.entry.note}")
            if failure:
                item.fail(failure)
                self._results[turn] = item.result

    async def _after_ending(self, turn: Turn, result: Result) -> Failure | None:
        failure = result.failure
        if result.status == "succeeded":
            self._failures_in_a_row = 0
        if failure is None:
            return None
        if not is_items_fault(failure.info):
            return result.unhandled
        self._failures_in_a_row += 1
        is_too_many = self._failures_in_a_row >= FAILURES_IN_A_ROW
        turn.entry.progress.files = await digest_of_files(self._attempt.git, _folders(turn.entry))
        turn.save()
        if not is_too_many:
            return None
        cause = f"{FAILURES_IN_A_ROW} items in a row have failed, so the cause is likely common to all"
        return _with_hint(failure, f"{cause}; mend it, then reopen them with `{self._items()} --reopen all`", False)

    def _fail_or_wait(self) -> None:
        failed = {turn: result.unhandled for turn, result in self._results.items() if result.unhandled}
        still_open = [turn for turn in failed if turn.entry.state == "open"]
        if failed:
            counts = f"{plural(len(failed), 'item')} failed, {len(failed) - len(still_open)} of them parked"
            first = next(iter(still_open or failed))
            raise _with_hint(failed[first], f"{counts}; `{self._items()}` says how to go on", bool(still_open))
        if any(result.status == "waiting" for result in self._results.values()):
            raise Waiting

    def _items(self) -> str:
        return f"sandrun items {shlex.quote(self._attempt.loaded.document.file)}"


def _is_open(turn: Turn) -> bool:
    return turn.entry.state in ("open", "waiting") and not turn.holder


def _folders(entry: Entry) -> list[str]:
    return [folder for folder, _ in entry.progress.worktrees.values()]


def _with_hint(failure: Failure, hint: str, retryable: bool) -> Failure:
    hints = "\n".join(filter(None, [failure.info.hint, hint]))
    whole = Failure.recorded(replace(failure.info, hint=hints, retryable=retryable))
    whole.catchable = failure.catchable
    return whole
