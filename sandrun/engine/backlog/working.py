"""Works through a backlog: reads what is remembered of its list, takes the open items, and ends the node.

An item's own failure touches no other. Any other failure, such as a usage limit, would meet every further item too, so
it stops the node and leaves the items open.
"""

import asyncio
import hashlib
import os
import shlex
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from sandrun.disk import has_git_data
from sandrun.engine.backlog.turn import Members, Turn, park_after_an_act
from sandrun.engine.concurrency import FailureScope, side_by_side
from sandrun.engine.execution import NodeExecution
from sandrun.engine.fan_out import TreeLocks, item_execution, item_labels, items_of, set_result, width_of
from sandrun.engine.on_error import is_for_a_person_to_accept, is_items_fault
from sandrun.engine.results import Result
from sandrun.errors import FailError, Failure, NotIdempotentError, RecordAccessError, RecordError, TemplateError
from sandrun.events import BacklogRead, LoopSized
from sandrun.execution_id import ExecutionId, Item, spell_key
from sandrun.git.calls import Git
from sandrun.git.status import is_cache, uncommitted
from sandrun.light_dataclasses import light_dataclass
from sandrun.masking.credentials import credentials_in
from sandrun.nodes.leaf import Waiting
from sandrun.records.memory import Entry, FinishedStep
from sandrun.text import as_text, digest, plural
from sandrun.workflow.templates import as_template
from sandrun.workflow.values import describe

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
        record = history.records.get(turn.id.key) or history.last_resolved.get(turn.id.key)
        if record is None or record.event.error is None:
            return False
        if options.accepts_changes and is_for_a_person_to_accept(record.event.error):
            return True
        return options.retries_failed and record.event.handled is not None

    def _is_asked_for(self, turn: Turn) -> bool:
        """By `--from`. Only one that names the item takes it again, and not one that names a node for all items."""
        asked = self._attempt.options.from_execution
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
        item.scope = replace(item.scope, loops=replace(item.scope.loops, turn=turn))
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
        if record and record.is_resolved:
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


LONGEST_KEY = 300


def keys_of(whole: NodeExecution, items: list[Any]) -> list[str]:
    """As they are spelled in paths. Raises TemplateError if one is missing or doubled."""
    indexes: dict[str, int] = {}
    for index, key in enumerate(_rendered(whole, items)):
        if key in indexes:
            raise TemplateError(f"`once_per` gives the items at {indexes[key]} and {index} the same key, `{key}`")
        indexes[key] = index
    return list(indexes)


def _rendered(whole: NodeExecution, items: list[Any]) -> Iterator[str]:
    source = as_template(str(whole.node.spec.once_per))
    for index, item in enumerate(items):
        scope = whole.scope.one_pass(Item(""), item=item, index=index)
        what = f"once_per, for the item at {index}"
        key = whole.attempt.renderer(whole.node, scope).value(source, what)
        if fault := _why_no_key(whole, key):
            raise TemplateError(f"`once_per` gives the item at {index} no key: {fault}")
        yield spell_key(as_text(key))


def _why_no_key(whole: NodeExecution, key: Any) -> str | None:
    if isinstance(key, bool) or not isinstance(key, str | int | float):
        return f"it must be a text or a whole number, and is {describe(key)}"
    if isinstance(key, float):  # 1.1 and 1.10 would be one item.
        return f"it must be a text or a whole number, and is {key}; have the list give it in quotes"
    text = as_text(key)
    if not text.strip():
        return "it is empty"
    if len(text) > LONGEST_KEY:
        return f"it is longer than {LONGEST_KEY} characters"
    if whole.attempt.recorder.masker.mask_text(text) != text or any(credentials_in("", "", text)):
        return "it holds a secret, and keys are shown and stored"
    return None


async def has_landed(git: Git, step: FinishedStep) -> bool:
    """A person may have merged its branch, or its run was killed just after it did so."""
    if step.landing is None:
        return False
    repository, target = step.landing
    with suppress(Failure):  # Such as for a commit that the repository has dropped.
        tip = await git.tip_of(repository, target)
        return tip is not None and all([await git.contains(repository, tip, each) for each in step.commits])
    return False


async def lost_steps(git: Git, steps: Mapping[str, FinishedStep]) -> list[str]:
    """The keys of those whose branch is gone, as on a new CI runner. An act after one may have pushed it in time."""
    lost = []
    for key, step in reversed(list(steps.items())):
        if not step.is_worktree:
            break
        with suppress(Failure):
            if step.branch and not await git.tip_of(*step.branch):
                lost.append(key)
    return lost


async def digest_of_files(git: Git, folders: Iterable[str]) -> str | None:
    """Of the work in those worktrees; None if one is gone. Unlike a snapshot's id, it is the same in every run."""
    parts: list[object] = []
    try:
        for folder in sorted(folders):
            if not has_git_data(folder):
                return None
            changes = await uncommitted(git, folder)
            paths = sorted(path for state, path in changes if state != "??" or not is_cache(path))
            parts.append(await git.commit_named(folder, "HEAD"))
            parts.append(await asyncio.to_thread(_contents, folder, paths))
    except (Failure, OSError):
        return None
    return digest(parts) if parts else None


def _contents(folder: str, paths: list[str]) -> dict[str, str]:
    """A file that was deleted has none."""
    contents = dict.fromkeys(paths, "")
    for path in paths:
        file = Path(folder, path)
        if file.is_symlink():
            contents[path] = os.readlink(file)
        elif file.is_file():
            with file.open("rb") as opened:
                contents[path] = hashlib.file_digest(opened, "sha256").hexdigest()
    return contents
