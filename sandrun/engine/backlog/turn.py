"""One run's turn at one item. It follows the item's events, and keeps the memory in step with them.

Whatever a later run must not do again is written down as it happens, and a landing even before it happens. So a kill
at any moment costs at most the call that was under way.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from sandrun.engine.execution import NodeExecution
from sandrun.engine.on_error import is_items_fault
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.errors import ErrorInfo, RecordAccessError, RecordError
from sandrun.events import (
    Event,
    ItemNoted,
    NodeActed,
    NodeEvent,
    NodeFinished,
    NodeStarted,
    Usage,
    UsageReported,
    WorktreeCommitted,
    WorktreeFinished,
    WorktreeOpened,
)
from sandrun.execution_id import ExecutionId, Item, Round
from sandrun.masking.free_text import without_credentials
from sandrun.nodes.contexts import Facts
from sandrun.records.files import read_value
from sandrun.records.items import as_note, cause_of, last_words_of
from sandrun.records.memory import Entry, FinishedStep, Memory
from sandrun.resume.acts import is_act, is_reaction, must_act_once
from sandrun.text import as_text, digest, some
from sandrun.workflow.graph import GraphNode

FAILURES_THAT_PARK = 2


class Members:
    """The nodes that the items of one backlog are made of."""

    def __init__(self, node: GraphNode) -> None:
        self.nodes = {each.id: each for each in node.walk() if each is not each.graph.root}
        self.merging = {each.id for each in node.walk() if each.spec.worktree and each.spec.worktree.merge}
        self.acts = {each.id for each in node.walk() if is_act(each)}
        self.single_acts = {each.id for each in node.walk() if must_act_once(each) and not is_reaction(each)}
        self.lasting: set[str] = set()
        """Those whose success holds for later runs too. A worktree inside another is only as safe as that one."""
        for each in node.walk():
            inside = each.lineage[len(node.lineage) :]
            is_in_a_worktree = any(around.spec.worktree for around in each.lineage[len(node.lineage) - 1 : -1])
            is_lasting = each.id in self.acts or (each.spec.worktree and not is_in_a_worktree)
            if is_lasting and all(around.section == "nodes" for around in inside):
                self.lasting.add(each.id)


class Turn:
    def __init__(self, whole: NodeExecution, members: Members, memory: Memory, step: Item, value: Any) -> None:
        self._attempt, self._members, self._memory = whole.attempt, members, memory
        self._backlog = whole.id.in_any_round.key
        self.step, self.value, self.key = step, value, str(step.key)
        self.id = ExecutionId(whole.node.id, (*whole.scope.steps, step))
        self.entry = Entry()
        self.was_edited_by_hand = False
        self.was_reopened = False
        self.has_new_value = False
        self.running_acts: set[str] = set()
        self._usage_before = Usage()
        self._calls: dict[str, Usage] = {}
        self._endings: dict[str, NodeFinished] = {}
        """The latest of each node."""
        self._worktrees: dict[str, WorktreeOpened] = {}

    @cached_property
    def value_digest(self) -> str:
        return digest(_sorted(self._attempt.recorder.masker.mask(self.value)))

    @property
    def is_last_try(self) -> bool:
        return self.entry.progress.failures + 1 >= FAILURES_THAT_PARK

    @property
    def holder(self) -> str | None:
        """The other run that the item is left to."""
        if self.entry.run == self._attempt.recorder.folder.id:
            return None
        return self._memory.holder_of(self.entry.state, self.entry.run)

    def take(self) -> bool:
        """Holds the item for this run, unless another has taken or finished it since the list was read."""
        if not self._attempt.is_rehearsal:
            with self._memory.transaction():
                self.entry = self._memory.read(self._backlog, self.key) or Entry(self.step.label)
                if self.entry.state not in ("open", "waiting") or self.holder:
                    return False
                self._begin()
                self._memory.write(self._backlog, {self.key: self.entry})
        else:
            self._begin()
        return True

    def _begin(self) -> None:
        entry, progress = self.entry, self.entry.progress
        self.has_new_value = progress.value not in (None, self.value_digest)
        self.was_reopened, self._usage_before = progress.is_reopened, entry.usage
        progress.is_reopened, progress.files = False, None
        if self.has_new_value:
            progress.failures = 0
            progress.steps = {key: step for key, step in progress.steps.items() if not step.is_worktree}
        if self.was_reopened or self.has_new_value:
            self._allow_acts_again()
        entry.state, entry.run, progress.value = "open", self._attempt.recorder.folder.id, self.value_digest

    def _allow_acts_again(self) -> None:
        """A resume would refuse to repeat an act that failed, or one that answered the failure which is now over."""
        history = self._attempt.history
        for key in history.acts.keys() & {self.id.key, *history.executions.inside(self.id.key)}:
            node, record = self._members.nodes.get(history.acts[key].node), history.records.get(key)
            is_in_a_branch = node and any(each.section == "branch" for each in node.lineage)
            if is_in_a_branch or not (record and record.is_resolved):
                del history.acts[key]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around the item's execution."""
        listeners = self._attempt.recorder.listeners
        listeners.append(self._apply)
        try:
            yield
        finally:
            listeners.remove(self._apply)
            self.running_acts.clear()
            self.announce()

    def save(self) -> None:
        if self._attempt.is_rehearsal:
            return
        try:
            self._memory.write(self._backlog, {self.key: self.entry})
        except RecordAccessError as error:
            self._attempt.recorder.fail(RecordError(str(error)))

    def announce(self) -> None:
        entry = self.entry
        recorder = self._attempt.recorder
        state: str = entry.state
        note = entry.note
        if holder := self.holder:
            state, note = "held", f"left to run {holder}"
        identity: dict[str, Any] = {"node": self.id.node, "path": self.id.path, "key": self.id.key}
        recorder.emit(
            ItemNoted(
                **identity, labels=self.id.labels, state=state, note=note, branch=entry.branch, commit=entry.commit
            )
        )

    def kept_worktree(self, key: str | None) -> tuple[str, str] | None:
        """The folder and the branch in which that execution was left unfinished, by whichever run."""
        return self.entry.progress.worktrees.get(key or "")

    def restore_step(self, execution: NodeExecution) -> bool:
        """Takes the result of a worktree or an act from the earlier run that finished it."""
        attempt, step = self._attempt, self.entry.progress.steps.get(execution.key)
        if step is None or step.landing or step.run == attempt.recorder.folder.id:
            return False
        for node_id, saved in attempt.recorder.masker.unmask(step.results).items():
            result = execution.result if node_id == execution.node.id else Result()
            result.status, result.output, result.reused = saved["status"], saved.get("output", NO_OUTPUT), True
            result.facts = Facts(**saved["facts"])
            execution.scope.results[node_id] = result
        attempt.warn(f"run {step.run} has done this, so it is not done again", execution.path, level="info")
        return True

    def _apply(self, event: Event) -> None:
        match event:
            case NodeEvent() if self._is_its_own(event.key):
                self._apply_node_event(event)
            case WorktreeOpened(key=str(key), worktree=worktree) if self._is_its_own(key):
                self._worktrees[worktree.folder] = event
                self.entry.progress.worktrees[key] = worktree.folder, worktree.branch
                self.entry.branch, self.entry.commit = worktree.branch, None
                self.save()
            case WorktreeCommitted() | WorktreeFinished() if event.folder in self._worktrees:
                self._note_worktree(self._worktrees[event.folder], event)
                self.save()

    def _is_its_own(self, key: str) -> bool:
        if f"[{self.step.name}]" not in key:
            return False
        inner = ExecutionId.parse(key)
        return inner.node in self._members.nodes and inner.is_within(self.id.steps)

    def _apply_node_event(self, event: NodeEvent) -> None:
        match event:
            case UsageReported():
                self._calls[event.key] = event.usage
                self.entry.usage = sum(self._calls.values(), self._usage_before)
            case NodeStarted() if event.folder and event.node in self._members.acts:
                self.running_acts.add(event.key)
            case NodeActed() if event.node in self._members.single_acts:
                self.entry.progress.acts_under_way.append(event.path)
                self.save()
            case NodeFinished():
                self._endings[event.node] = event
                self.running_acts.discard(event.key)
                self._correct_step(event)
                if event.key == self.id.key and not event.is_provisional:
                    self._settle(event)
                elif not event.reused:
                    self._note_ending(event)

    def _correct_step(self, ended: NodeFinished) -> None:
        """A used file's own worktree finishes before the node that uses it has its output, or has passed its check."""
        steps = self.entry.progress.steps
        step = steps.get(ended.key)
        if step is None or step.landing or ended.kind != "uses" or ended.reused:
            return
        if ended.status == "succeeded":
            step.results[ended.node] = self._as_saved(ended)
        elif ended.status == "failed":
            del steps[ended.key]

    def _note_ending(self, ended: NodeFinished) -> None:
        progress, is_an_act = self.entry.progress, ended.node in self._members.acts
        if ended.status == "succeeded" or ended.handled:
            progress.acts_under_way = [path for path in progress.acts_under_way if path != ended.path]
        if ended.kind == "agent" and (ended.changes or ended.move):
            # What an earlier run has pushed or posted lacks this work.
            run_id = self._attempt.recorder.folder.id
            progress.steps = {
                key: each for key, each in progress.steps.items() if each.is_worktree or each.run == run_id
            }
        is_whole = ended.role != "work" and ended.kind not in ("worktree", "for_each")
        if is_an_act and is_whole and ended.status == "succeeded":
            self._remember_step(ended.key)
        if is_an_act or ended.kind == "agent":
            self.save()

    def _note_worktree(self, opened: WorktreeOpened, event: WorktreeCommitted | WorktreeFinished) -> None:
        key, worktree = str(opened.key), opened.worktree
        node_id = ExecutionId.parse(key).node
        merges = node_id in self._members.merging
        if isinstance(event, WorktreeFinished):
            self.entry.progress.worktrees.pop(key, None)
            if merges:
                self.entry.branch, self.entry.commit = None, next(reversed(event.commits), None)
        elif not (merges and event.commits):
            return
        if step := self._remember_step(key):
            own = step.results.setdefault(node_id, {"facts": {}})
            own["status"], step.is_worktree, step.commits = "succeeded", True, list(event.commits)
            own["facts"] |= {"branch": worktree.branch, "commits": step.commits}
            if isinstance(event, WorktreeCommitted):
                step.landing = worktree.repository, str(worktree.target)
            elif not merges:
                step.branch = worktree.repository, worktree.branch

    def _remember_step(self, key: str) -> FinishedStep | None:
        """One in a loop is not remembered, as the next run's rounds are not this one's."""
        step_id = ExecutionId.parse(key)
        is_in_a_round = any(isinstance(each, Round) for each in step_id.steps[len(self.id.steps) :])
        if is_in_a_round or step_id.node not in self._members.lasting:
            return None
        inside = (each.id for each in self._members.nodes[step_id.node].walk())
        results = {node: self._as_saved(self._endings[node]) for node in inside if node in self._endings}
        step = self.entry.progress.steps[key] = FinishedStep(self._attempt.recorder.folder.id, results)
        return step

    def _as_saved(self, ended: NodeFinished) -> dict[str, Any]:
        facts = {name: getattr(ended, name) for name in ("exit_code", "completed", "agent", "branch", "commits")}
        saved: dict[str, Any] = {"status": ended.status, "facts": facts}
        output = ended.output
        if ended.output_file:
            output = read_value(self._attempt.recorder.folder.path, ended.output_file)
        # A mask for a guessed credential could not be undone, so a later node would be given altered data.
        if ended.has_output and without_credentials(as_text(output)) == as_text(output):
            saved["output"] = output
        return saved

    def _settle(self, ended: NodeFinished) -> None:
        entry = self.entry
        if ended.status == "succeeded":
            entry.state, entry.note = "done", as_note(last_words_of(ended))
        elif ended.status == "waiting":
            entry.state, entry.note = "waiting", f"it waits for an answer in run {entry.run}"
        elif ended.error and not ended.reused:
            self._note_failure(ended.error)
        elif not ended.reused:
            entry.note = "it was cut off"
        if entry.state == "open" and entry.progress.acts_under_way:
            park_after_an_act(entry)
        self.save()

    def _note_failure(self, error: ErrorInfo) -> None:
        entry, progress = self.entry, self.entry.progress
        entry.note = cause_of(error)
        if is_items_fault(error):
            progress.failures += 1
            if error.retryable is False or progress.failures >= FAILURES_THAT_PARK:
                entry.state = "parked"


def park_after_an_act(entry: Entry) -> None:
    """Only a person can tell whether the act took place."""
    doubt = f"{some(entry.progress.acts_under_way)} may have acted and is not idempotent"
    entry.state, entry.note = "parked", as_note(f"{doubt}; {entry.note}".removesuffix("; "))


def _sorted(value: Any) -> Any:
    """A program may print an object's fields in any order."""
    if isinstance(value, dict):
        return {str(name): _sorted(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list):
        return [_sorted(each) for each in value]
    return value
