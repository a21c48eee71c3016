"""Works through a backlog: reads what is remembered of its list, takes the open items, and ends the node.

An item's own failure touches no other. Any other failure, such as a usage limit, would meet every further item too, so
it stops the node and leaves the items open.
"""

import asyncio
import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sandrun.disk import has_git_data
from sandrun.engine.backlog.turn import ItemNodes, Turn, park_after_an_act
from sandrun.engine.concurrency import FailureScope, side_by_side
from sandrun.engine.execution import NodeExecution
from sandrun.engine.fan_out import TreeLocks, item_execution, item_labels, items_of, set_result, width_of
from sandrun.engine.results import Result
from sandrun.errors import FailError, Failure, NotIdempotentError, RecordAccessError, RecordError, TemplateError
from sandrun.events import BacklogRead, Event, LoopSized, NodeFinished
from sandrun.execution_id import ExecutionId, Item, Step, spell_key
from sandrun.git.calls import Git
from sandrun.git.status import is_cache, uncommitted
from sandrun.masking.credentials import credentials_in
from sandrun.nodes.leaf import Waiting
from sandrun.process.loop import outlast_cancellation
from sandrun.records.memory import Entry, FinishedStep
from sandrun.text import as_text, digest, plural
from sandrun.workflow.templates import as_template
from sandrun.workflow.values import describe

FAILURES_IN_A_ROW = 5
LONGEST_KEY = 300
_POLL_SECONDS = 0.02


@dataclass(eq=False, repr=False)
class OutsideChanges:
    """What git says of one item's work."""

    run: str | None
    """The run that had last taken the item when git was asked. Once another takes it, the findings no longer hold."""
    landed_steps: list[str]
    lost_steps: list[str]
    has_new_files: bool
    """The files in the item's kept worktrees have changed since it failed or was cut off."""


class Backlog:
    """One execution of a `for_each` with `once_per`."""

    def __init__(
        self, whole: NodeExecution, item_kind: str, run_item: Callable[[NodeExecution], Awaitable[None]]
    ) -> None:
        assert whole.attempt.memory
        self._whole = whole
        self._attempt = whole.attempt
        self._memory = whole.attempt.memory
        self._item_kind = item_kind
        self._run_item = run_item
        self._name = whole.id.without_rounds.key
        self._run_id = whole.attempt.recorder.folder.id
        self._nodes = ItemNodes(whole.node)
        self._locks = TreeLocks(whole)
        self._results: dict[Turn, Result] = {}
        """This has the items that this run has taken, in this attempt or an earlier one."""
        self._running: set[Turn] = set()
        self._turns_by_step: dict[Step, Turn] = {}
        self._failures_in_a_row = 0
        self._is_stopping = False

    async def run(self) -> None:
        whole = self._whole
        whole.start()
        try:
            turns = await self._read_list()
        except RecordAccessError as error:
            raise RecordError(str(error)) from None
        # The items' checks may run again until the attempt ends, so this listener stays.
        self._turns_by_step = {turn.step: turn for turn in turns}
        self._attempt.recorder.listeners.append(self._reopen_at_failed_check)
        queue = iter(turns)
        try:
            async with side_by_side(whole.scope.failure_scope, keep_going=False) as siblings:
                for _ in range(width_of(whole, len(turns))):
                    siblings.start(lambda failure_scope: self._take_items(queue, failure_scope))
        finally:
            whole.result.items = [self._results[turn] for turn in turns if turn in self._results]
        self._raise_if_failed_or_waiting()
        set_result(whole, whole.result.items)

    def _reopen_at_failed_check(self, event: Event) -> None:
        """Undoes a finished item's success if one of its checks runs again and fails.

        Outside a worktree, later work may undo what the item did.
        """
        if not (isinstance(event, NodeFinished) and event.section == "check" and event.error and not event.reused):
            return
        check = ExecutionId.parse(event.key)
        outer_steps = self._whole.scope.steps
        if check.node not in self._nodes.by_id or not check.is_within(outer_steps):
            return
        turn = self._turns_by_step.get(check.steps[len(outer_steps)])
        if turn and turn.entry.state == "done":
            turn.undo_success(event.error)

    async def _read_list(self) -> list[Turn]:
        """Returns the items that are open, and those that this run has ended in an earlier attempt."""
        whole = self._whole
        recorder = self._attempt.recorder
        turns = self._turns_by_key()
        outside_changes = {}
        for key, entry in self._memory.read_unfinished(self._name).items():
            if key in turns:
                outside_changes[key] = await find_outside_changes(self._attempt.trees.git, entry, self._run_id)
        with nullcontext() if self._attempt.is_rehearsal else self._memory.transaction():
            passed_over = self._load_entries(turns, outside_changes)
        recorder.emit(BacklogRead(**whole.identity, passed_over=dict(passed_over)))
        for turn in turns.values():
            turn.announce()
        taken = [turn for turn in turns.values() if turn.is_open or turn.entry.run == self._run_id]
        recorder.emit(LoopSized(**whole.identity, size=len(taken)))
        return taken

    def _turns_by_key(self) -> dict[str, Turn]:
        items = items_of(self._whole)
        keys = _keys_of(self._whole, items)
        labels = item_labels(self._whole, items)
        turns = {}
        for index, (key, label) in enumerate(zip(keys, labels, strict=True)):
            only_repeats_the_key = spell_key(label) == key
            step = Item.with_key(key, index, "" if only_repeats_the_key else label)
            turns[key] = Turn(self._whole, self._nodes, self._memory, step, items[index])
        return turns

    def _load_entries(self, turns: dict[str, Turn], outside_changes: dict[str, OutsideChanges]) -> Counter[str]:
        """Gives each turn its entry from the memory, and brings both up to date.

        The items that earlier runs have finished are taken out of `turns`. Returns how many they are, by state.
        """
        memory = self._memory
        unfinished = memory.read_unfinished(self._name)
        no_longer_listed = {key: entry for key, entry in unfinished.items() if key not in turns and entry.is_listed}
        passed_over: Counter[str] = Counter()
        for key, (state, run) in memory.states_of(self._name, turns).items():
            if key in unfinished or run == self._run_id or self._is_named_by_from(turns[key]):
                turns[key].entry = unfinished.get(key) or memory.read(self._name, key) or Entry()
            else:
                passed_over[state] += 1
                del turns[key]
        for key, turn in turns.items():
            if not turn.holder:
                self._update_entry(turn, outside_changes.get(key))
        if not self._attempt.is_rehearsal:
            for entry in no_longer_listed.values():
                entry.is_listed = False
            memory.write(self._name, no_longer_listed | {key: turn.entry for key, turn in turns.items()})
            never_taken = [key for key, entry in no_longer_listed.items() if entry.run is None]
            memory.forget(self._name, never_taken)
        return passed_over

    def _update_entry(self, turn: Turn, changes: OutsideChanges | None) -> None:
        """Reopens, parks or finishes an item, by this run's flags and by what has changed since it was last taken."""
        entry = turn.entry
        progress = entry.progress
        entry.name = turn.step.label
        entry.is_listed = True
        is_ours = entry.run == self._run_id
        if self._is_named_by_from(turn):
            entry.reopen()
            progress.steps = {}
            progress.leaves = {}
        elif is_ours and entry.state in ("open", "parked") and self._is_reopened_by_a_flag(turn):
            entry.reopen()
        if entry.state == "open" and progress.acts_under_way:
            park_after_an_act(entry)

        has_changed = progress.value not in (None, turn.value_digest)
        if changes and changes.run == entry.run:
            turn.was_edited_by_hand = changes.has_new_files
            if changes.has_new_files:
                _note_hand_edit(entry)
            if changes.has_new_files or changes.landed_steps:
                has_changed = True
            _update_steps(entry, changes)

        own_step = progress.steps.get(turn.id.key)
        is_delivered = own_step is not None and not own_step.landing
        if is_delivered and (not is_ours or entry.state == "parked"):
            entry.state = "done"
            entry.note = "its work has been delivered"
        elif entry.state == "parked" and has_changed and not progress.acts_under_way:
            entry.reopen()

    def _is_reopened_by_a_flag(self, turn: Turn) -> bool:
        """Returns whether `resume` has a flag that is meant for just the failure which parked the item."""
        options = self._attempt.options
        history = self._attempt.history
        if turn.entry.progress.acts_under_way:
            return options.force
        record = history.records.latest.get(turn.id.key) or history.records.last_resolved.get(turn.id.key)
        if record is None or record.event.error is None:
            return False
        if options.accepts_changes and record.event.error.awaits_acceptance:
            return True
        return options.retries_failed and record.event.handled is not None

    def _is_named_by_from(self, turn: Turn) -> bool:
        """Tells whether `--from` names this very item. Naming a node without an item reopens no item."""
        named = self._attempt.options.from_execution
        if named is None or named.node not in self._nodes.by_id:
            return False
        return named.is_within(ExecutionId.parse(turn.id.path).steps)

    async def _take_items(self, queue: Iterator[Turn], failure_scope: FailureScope) -> None:
        """Takes one item after another from the queue, which it shares with the other workers."""
        for turn in queue:
            # In a scope of its own, an item's failure goes no further by itself.
            item_scope = FailureScope(outer=failure_scope)
            item = item_execution(self._whole, self._item_kind, turn.step, turn.value, item_scope)
            async with self._locks.take(item):
                if self._is_stopping:
                    return
                failure = await self._take(turn, item)
            if failure and not self._is_stopping:
                self._is_stopping = True
                # To cut off a push or a post would leave a doubt that only a person can clear up.
                while any(each.running_acts for each in self._running):
                    await asyncio.sleep(_POLL_SECONDS)
                failure_scope.abort(failure)
            await asyncio.sleep(0)

    async def _take(self, turn: Turn, item: NodeExecution) -> Failure | None:
        """Runs one item. Returns the failure that is to stop the node, if any."""
        if not turn.is_open:
            self._repeat_ending(turn, item)
            return None
        try:
            if not turn.take():
                turn.announce()
                return None
        except RecordAccessError as error:
            return RecordError(str(error))
        item.scope = replace(item.scope, loops=replace(item.scope.loops, backlog_turn=turn))
        self._results[turn] = item.result
        self._running.add(turn)
        try:
            with turn.following(), item.recording():
                must_run_again = turn.was_reopened or turn.has_new_value
                if must_run_again or not item.restore():
                    await self._run_item(item)
        finally:
            self._running.remove(turn)
            if item.result.status in ("failed", "cancelled") and not self._attempt.is_rehearsal:
                await outlast_cancellation(self._attempt.ending.start_cleanup(self._remember_files(turn)))
        if self._attempt.is_rehearsal or item.result.reused:
            return None
        return self._judge_ending(turn, item.result)

    async def _remember_files(self, turn: Turn) -> None:
        """Saves a digest of the item's kept work, by which a later run sees whether a person has edited it."""
        turn.entry.progress.files = await digest_of_work(self._attempt.trees.git, turn.entry)
        turn.save()

    def _repeat_ending(self, turn: Turn, item: NodeExecution) -> None:
        """Gives the item the ending that it had when an earlier attempt of this run finished or parked it."""
        record = self._attempt.history.records.latest.get(item.key)
        if record and record.is_resolved:
            with item.recording():
                if item.restore():
                    self._results[turn] = item.result
        elif turn.entry.state == "parked" and not self._attempt.is_rehearsal:
            failure = self._attempt.reuse.repeat_failure(item) or _remembered_failure(turn, item)
            if failure:
                item.fail(failure)
                self._results[turn] = item.result

    def _judge_ending(self, turn: Turn, result: Result) -> Failure | None:
        """Returns the failure that is to stop the node, if any."""
        failure = result.failure
        if result.status == "succeeded":
            self._failures_in_a_row = 0
        if failure is None:
            return None
        if not failure.info.is_items_fault:
            return result.unhandled
        self._failures_in_a_row += 1
        if self._failures_in_a_row < FAILURES_IN_A_ROW:
            return None
        cause = f"{FAILURES_IN_A_ROW} items in a row have failed, so the cause is likely common to all"
        hint = f"{cause}; mend it, then reopen them with `{self._items_command()} --reopen all`"
        return _with_hint(failure, hint, retryable=False)

    def _raise_if_failed_or_waiting(self) -> None:
        failed = {turn: result.unhandled for turn, result in self._results.items() if result.unhandled}
        if failed:
            still_open = [turn for turn in failed if turn.entry.state == "open"]
            first = (still_open or list(failed))[0]
            counts = f"{plural(len(failed), 'item')} failed, {len(failed) - len(still_open)} of them parked"
            hint = f"{counts}; `{self._items_command()}` says how to go on"
            if not still_open:
                hint += ", as a resume passes over a parked item"
            raise _with_hint(failed[first], hint, retryable=bool(still_open))
        if any(result.status == "waiting" for result in self._results.values()):
            raise Waiting

    def _items_command(self) -> str:
        return f"sandrun items {shlex.quote(self._attempt.loaded.document.file)}"


def _keys_of(whole: NodeExecution, items: list[Any]) -> list[str]:
    """Returns the items' keys as they are spelled in paths. Raises TemplateError if one is missing or doubled."""
    template = as_template(str(whole.node.spec.once_per))
    indexes: dict[str, int] = {}
    for index, item in enumerate(items):
        scope = whole.scope.before_item(item, index)
        render = whole.attempt.rendering.renderer(whole.node, scope)
        value = render.value(template, f"once_per, for the item at {index}")
        fault = _why_no_key(whole, value)
        if fault:
            raise TemplateError(f"`once_per` gives the item at {index} no key: {fault}")
        key = spell_key(as_text(value))
        if key in indexes:
            raise TemplateError(f"`once_per` gives the items at {indexes[key]} and {index} the same key, `{key}`")
        indexes[key] = index
    return list(indexes)


def _why_no_key(whole: NodeExecution, value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return f"it must be a text or a whole number, and is {describe(value)}"
    if isinstance(value, float):  # 1.1 and 1.10 would be one item.
        return f"it must be a text or a whole number, and is {value}; have the list give it in quotes"
    text = as_text(value)
    if not text.strip():
        return "it is empty"
    if len(text) > LONGEST_KEY:
        return f"it is longer than {LONGEST_KEY} characters"
    if whole.attempt.recorder.masker.mask_text(text) != text or any(credentials_in("", "", text)):
        return "it holds a secret, and keys are shown and stored"
    return None


def _note_hand_edit(entry: Entry) -> None:
    """Notes that a person has edited the item's kept work: only its editing agents' results are kept.

    Unfinished work must not pass for a fix. So the edit counts as a fix only in an item that has failed, not in one
    that a limit or a signal has cut off, and only if it is known which worktree was edited.
    """
    progress = entry.progress
    progress.keep_only_edits()
    has_failed = entry.state == "parked" or progress.failures or progress.is_reopened
    if has_failed and len(progress.worktrees) == 1:
        ((folder, _),) = progress.worktrees.values()
        progress.edited_by_hand = folder


def _update_steps(entry: Entry, changes: OutsideChanges) -> None:
    """Forgets the steps whose work is lost, and finishes those whose work has landed."""
    progress = entry.progress
    progress.steps = {key: step for key, step in progress.steps.items() if key not in changes.lost_steps}
    for key in progress.steps.keys() & changes.landed_steps:
        step = progress.steps[key]
        step.landing = None
        entry.branch = None
        entry.commit = step.commits[-1]
        progress.worktrees.pop(key, None)


def _remembered_failure(turn: Turn, item: NodeExecution) -> Failure | None:
    """Makes a parked item's failure from the memory, where the run has no record of it, as after a kill or `--from`."""
    if turn.entry.progress.acts_under_way:
        return NotIdempotentError(turn.entry.note)
    if item.node.spec.strategy is None:
        return FailError(f"it is parked: {turn.entry.note}")
    return None


def _with_hint(failure: Failure, hint: str, retryable: bool) -> Failure:
    """Returns a copy of an item's failure, with the hint added, to be raised for the whole node."""
    hints = "\n".join(filter(None, [failure.info.hint, hint]))
    of_node = Failure.recorded(replace(failure.info, hint=hints, retryable=retryable))
    of_node.catchable = failure.catchable
    return of_node


# What has become of an item's work since a run left it. A person may have edited, merged or deleted it.


async def find_outside_changes(git: Git, entry: Entry, this_run: str) -> OutsideChanges:
    progress = entry.progress
    steps = progress.steps
    if entry.run == this_run and entry.state != "parked":
        steps = {}  # A resume finishes its own landing.
    landed = [key for key, step in steps.items() if await _has_landed(git, step)]
    has_new_files = False
    if progress.files:
        has_new_files = await digest_of_work(git, entry) not in (None, progress.files)
    return OutsideChanges(entry.run, landed, await _lost_steps(git, steps), has_new_files)


async def _has_landed(git: Git, step: FinishedStep) -> bool:
    """Tells whether the commits that the step had yet to land are now in its target.

    A person may have merged the step's branch, or its run was killed just after the merge.
    """
    if step.landing is None:
        return False
    repository, target = step.landing
    with suppress(Failure):  # The repository may have dropped a commit, for one.
        tip = await git.tip_of(repository, target)
        return tip is not None and all([await git.contains(repository, tip, commit) for commit in step.commits])
    return False


async def _lost_steps(git: Git, steps: Mapping[str, FinishedStep]) -> list[str]:
    """Returns the keys of the worktrees whose branch is gone, as on a new CI runner."""
    lost = []
    for key, step in reversed(list(steps.items())):
        if not step.is_worktree:
            break  # This act may have pushed the branches before it in time.
        with suppress(Failure):
            if step.branch and not await git.tip_of(*step.branch):
                lost.append(key)
    return lost


async def digest_of_work(git: Git, entry: Entry) -> str | None:
    """Returns a digest of the work in the item's kept worktrees, or None if it has none or one is gone.

    Unlike a snapshot's id, it is the same in every run.
    """
    folders = sorted(folder for folder, _ in entry.progress.worktrees.values())
    if not folders:
        return None
    parts: list[object] = []
    try:
        for folder in folders:
            if not has_git_data(folder):
                return None
            changes = await uncommitted(git, folder)
            paths = sorted(path for state, path in changes if state != "??" or not is_cache(path))
            parts.append(await git.commit_named(folder, "HEAD"))
            parts.append(await asyncio.to_thread(_checksums, folder, paths))
    except (Failure, OSError):
        return None
    return digest(parts)


def _checksums(folder: str, paths: list[str]) -> dict[str, str]:
    """Maps each path to its file's checksum. A link gets its target instead, and a deleted file an empty text."""
    checksums = dict.fromkeys(paths, "")
    for path in paths:
        file = Path(folder, path)
        if file.is_symlink():
            checksums[path] = os.readlink(file)
        elif file.is_file():
            with file.open("rb") as opened:
                checksums[path] = hashlib.file_digest(opened, "sha256").hexdigest()
    return checksums
