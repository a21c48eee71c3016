"""Follows the events of one item while a run has it, and keeps the memory in step with them.

Whatever a later run must not do again is written down as it happens, and a landing even before it happens. So a kill
at any moment costs at most the call that was under way.

Two kinds of "step" are remembered: a worktree that has committed, and an "act", which is a node that has an effect
outside the run, such as a push or a post. `kept_work.py` remembers the agents and commands between them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from sandrun.engine.backlog.kept_work import ItemLeaves, KeptWork
from sandrun.engine.definitions import acts_once_in_a_run, is_act, is_in_error_branch
from sandrun.engine.execution import NodeExecution
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.errors import ErrorInfo, RecordAccessError, RecordError
from sandrun.event_values import Usage
from sandrun.events import (
    Event,
    ItemNoted,
    NodeActed,
    NodeEvent,
    NodeFinished,
    NodeStarted,
    UsageReported,
    WorkDiscarded,
    WorktreeCommitted,
    WorktreeFinished,
    WorktreeOpened,
)
from sandrun.execution_id import ExecutionId, Item, Round
from sandrun.masking.free_text import without_credentials
from sandrun.nodes.leaf import Facts
from sandrun.records.attempts import as_short_line, cause_of, last_words_of
from sandrun.records.files import read_value
from sandrun.records.memory import Entry, FinishedStep, Memory
from sandrun.text import as_text, digest, some
from sandrun.workflow.graph import GraphNode

FAILURES_THAT_PARK = 2
_REMEMBERED_FACTS = ("exit_code", "completed", "agent", "branch", "commits")


class ItemNodes:
    """The nodes that each item of one backlog is made of, and the ids of some kinds among them."""

    def __init__(self, backlog: GraphNode) -> None:
        nodes = list(backlog.walk())
        self.by_id = {node.id: node for node in nodes if node is not node.graph.root}
        self.merging = {node.id for node in nodes if node.spec.worktree and node.spec.worktree.merge}
        self.acts = {node.id for node in nodes if is_act(node)}
        self.acting_once = {node.id for node in nodes if acts_once_in_a_run(node)}
        self.steps = {node.id for node in nodes if self._is_step(node, backlog)}
        """The success of these nodes holds for later runs too."""
        self.leaves = ItemLeaves(backlog)

    def _is_step(self, node: GraphNode, backlog: GraphNode) -> bool:
        depth = len(backlog.lineage)
        is_in_branch_or_finally = any(each.section != "nodes" for each in node.lineage[depth:])
        if is_in_branch_or_finally:
            return False
        if node.id in self.acts:
            return True
        # A worktree inside another is only as safe as that one.
        is_in_a_worktree = any(outer.spec.worktree for outer in node.lineage[depth - 1 : -1])
        return bool(node.spec.worktree) and not is_in_a_worktree


class Turn:
    """One run's turn at one item. `entry` is what the memory holds of the item."""

    def __init__(self, whole: NodeExecution, nodes: ItemNodes, memory: Memory, step: Item, value: Any) -> None:
        self.step = step
        self.value = value
        self.key = str(step.key)
        self.id = ExecutionId(whole.node.id, (*whole.scope.steps, step))
        self.entry = Entry()
        self.was_edited_by_hand = False
        self.was_reopened = False
        self.has_new_value = False
        self.running_acts: set[str] = set()
        self._attempt = whole.attempt
        self._run_id = whole.attempt.recorder.folder.id
        self._nodes = nodes
        self._memory = memory
        self._backlog = whole.id.without_rounds.key
        self._usage_before = Usage()
        self._usage_by_call: dict[str, Usage] = {}
        self._last_ending_by_node: dict[str, NodeFinished] = {}
        self._worktrees_by_folder: dict[str, WorktreeOpened] = {}

    @cached_property
    def value_digest(self) -> str:
        return digest(_with_sorted_fields(self._attempt.recorder.masker.mask(self.value)))

    @cached_property
    def kept_work(self) -> KeptWork:
        """The item's work from earlier runs. Use it only after `take`, which reads the entry anew."""
        return KeptWork(self._nodes.leaves, self.entry.progress, self._run_id)

    @property
    def failures(self) -> int:
        """Returns how often the item has failed, over all runs."""
        return self.entry.progress.failures

    @property
    def is_last_try(self) -> bool:
        return self.failures + 1 >= FAILURES_THAT_PARK

    @property
    def holder(self) -> str | None:
        """Returns the other run that the item is left to, if there is one."""
        if self.entry.run == self._run_id:
            return None
        return self._memory.holder_of(self.entry.state, self.entry.run)

    @property
    def is_open(self) -> bool:
        """Returns whether this run may take the item."""
        return self.entry.state in ("open", "waiting") and not self.holder

    def take(self) -> bool:
        """Holds the item for this run. Returns False if another has taken or finished it since the list was read."""
        if self._attempt.is_rehearsal:
            self._begin()
            return True
        with self._memory.transaction():
            self.entry = self._memory.read(self._backlog, self.key) or Entry(self.step.label)
            if not self.is_open:
                return False
            self._begin()
            self._memory.write(self._backlog, {self.key: self.entry})
        return True

    def _begin(self) -> None:
        entry = self.entry
        progress = entry.progress
        self.has_new_value = progress.value not in (None, self.value_digest)
        self.was_reopened = progress.is_reopened
        self._usage_before = entry.usage
        if self.has_new_value:
            progress.failures = 0
            progress.leaves = {}
            progress.steps = {key: step for key, step in progress.steps.items() if not step.is_worktree}
        if self.was_reopened or self.has_new_value:
            self._allow_acts_again()
        entry.state = "open"
        entry.run = self._run_id
        progress.value = self.value_digest
        progress.is_reopened = False
        progress.files = None

    def _allow_acts_again(self) -> None:
        """Forgets the item's acts that failed or were in an error branch, which a resume would refuse to repeat."""
        history = self._attempt.history
        own_keys = {self.id.key, *history.executions.inside(self.id.key)}
        for key in history.acts.keys() & own_keys:
            node = self._nodes.by_id.get(history.acts[key].node)
            record = history.records.latest.get(key)
            is_resolved = record and record.is_resolved
            if (node and is_in_error_branch(node)) or not is_resolved:
                del history.acts[key]

    @contextmanager
    def following(self) -> Iterator[None]:
        """Follows the run's events while the item runs, and then announces how it has ended."""
        listeners = self._attempt.recorder.listeners
        listeners.append(self._on_event)
        try:
            yield
        finally:
            listeners.remove(self._on_event)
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
        """Writes the item's state into the run's record."""
        entry = self.entry
        state: str = entry.state
        note = entry.note
        holder = self.holder
        if holder:
            state = "held"
            note = f"left to run {holder}"
        event = ItemNoted(
            node=self.id.node,
            path=self.id.path,
            key=self.id.key,
            labels=self.id.labels,
            state=state,
            note=note,
            branch=entry.branch,
            commit=entry.commit,
        )
        self._attempt.recorder.emit(event)

    def kept_worktree(self, key: str | None) -> tuple[str, str] | None:
        """Returns the folder and the branch in which that execution was left unfinished, by whichever run."""
        return self.entry.progress.worktrees.get(key or "")

    def restore_step(self, execution: NodeExecution) -> bool:
        """Gives a worktree or an act the result from the earlier run that finished it. Returns whether one did."""
        step = self.entry.progress.steps.get(execution.key)
        if step is None or step.landing or step.run == self._run_id:
            return False
        for node_id, saved in self._attempt.recorder.masker.unmask(step.results).items():
            result = execution.result if node_id == execution.node.id else Result()
            result.status = saved["status"]
            result.output = saved.get("output", NO_OUTPUT)
            result.facts = Facts(**saved["facts"])
            result.reused = True
            execution.scope.results[node_id] = result
        self._attempt.warn(f"run {step.run} has done this, so it is not done again", execution.path, level="info")
        return True

    def _on_event(self, event: Event) -> None:
        match event:
            case NodeEvent() if self._is_in_item(event.key):
                self._on_node_event(event)
            case WorkDiscarded():
                self.kept_work.discard(event.keys)
            case WorktreeOpened(key=str(key), worktree=worktree) if self._is_in_item(key):
                self._worktrees_by_folder[worktree.folder] = event
                self.entry.progress.worktrees[key] = (worktree.folder, worktree.branch)
                self.entry.branch = worktree.branch
                self.entry.commit = None
                self.save()
            case WorktreeCommitted() if event.folder in self._worktrees_by_folder:
                self._on_worktree_committed(self._worktrees_by_folder[event.folder], event.commits)
                self.save()
            case WorktreeFinished() if event.folder in self._worktrees_by_folder:
                self._on_worktree_finished(self._worktrees_by_folder[event.folder], event.commits)
                self.save()

    def _is_in_item(self, key: str) -> bool:
        if f"[{self.step.name}]" not in key:  # Each running item sees all events, so most are turned away unparsed.
            return False
        inner = ExecutionId.parse(key)
        return inner.node in self._nodes.by_id and inner.is_within(self.id.steps)

    def _on_node_event(self, event: NodeEvent) -> None:
        match event:
            case UsageReported():
                self._usage_by_call[event.key] = event.usage
                self.entry.usage = sum(self._usage_by_call.values(), self._usage_before)
            case NodeStarted() if event.folder and event.node in self._nodes.acts:
                self.running_acts.add(event.key)
            case NodeStarted() if event.folder and event.kind == "agent":
                self.save()  # Its earlier result is dropped, and must stay so if a kill cuts this call off.
            case NodeActed() if event.node in self._nodes.acting_once:
                self.entry.progress.acts_under_way.append(event.path)
                self.save()
            case NodeFinished():
                self._last_ending_by_node[event.node] = event
                self.running_acts.discard(event.key)
                self._correct_step(event)
                if self.kept_work.remember(event, self._saved_result):
                    self.save()
                if event.key == self.id.key and not event.is_provisional:
                    self._on_item_finished(event)
                elif not event.reused:
                    self._on_node_finished(event)

    def _correct_step(self, ended: NodeFinished) -> None:
        """Updates the step remembered for a `uses` node with the node's real ending, or drops it if the node failed.

        The step was written when the used file's own worktree finished, before the node had its output or passed its
        check.
        """
        steps = self.entry.progress.steps
        step = steps.get(ended.key)
        if step is None or step.landing or ended.kind != "uses" or ended.reused:
            return
        if ended.status == "succeeded":
            step.results[ended.node] = self._saved_result(ended)
        elif ended.status == "failed":
            del steps[ended.key]

    def _on_node_finished(self, ended: NodeFinished) -> None:
        progress = self.entry.progress
        if ended.status == "succeeded" or ended.handled:
            progress.acts_under_way = [path for path in progress.acts_under_way if path != ended.path]
        is_new_work = bool(ended.changes or ended.move)
        if ended.key in self.kept_work.reused:
            is_new_work = self.was_edited_by_hand
        if ended.kind == "agent" and is_new_work:
            # What an earlier run has pushed or posted lacks this work, so those acts must be done again.
            progress.steps = {
                key: step for key, step in progress.steps.items() if step.is_worktree or step.run == self._run_id
            }
        is_an_act = ended.node in self._nodes.acts
        is_whole_node = ended.role != "work" and ended.kind not in ("worktree", "for_each")
        if is_an_act and is_whole_node and ended.status == "succeeded":
            self._remember_step(ended.key)
        if is_an_act or ended.kind == "agent":
            self.save()

    def _on_worktree_committed(self, opened: WorktreeOpened, commits: tuple[str, ...]) -> None:
        """Remembers a landing before it happens, so that a later run can ask git whether it did."""
        if self._merges(opened) and commits:
            step = self._remember_worktree(opened, commits)
            if step:
                step.landing = (opened.worktree.repository, str(opened.worktree.target))

    def _on_worktree_finished(self, opened: WorktreeOpened, commits: tuple[str, ...]) -> None:
        self.entry.progress.worktrees.pop(str(opened.key), None)
        self.kept_work.deliver(opened.worktree.folder)
        step = self._remember_worktree(opened, commits)
        if self._merges(opened):
            self.entry.branch = None
            self.entry.commit = commits[-1] if commits else None
        elif step:
            step.branch = (opened.worktree.repository, opened.worktree.branch)

    def _merges(self, opened: WorktreeOpened) -> bool:
        return ExecutionId.parse(str(opened.key)).node in self._nodes.merging

    def _remember_worktree(self, opened: WorktreeOpened, commits: tuple[str, ...]) -> FinishedStep | None:
        key = str(opened.key)
        step = self._remember_step(key)
        if step:
            step.is_worktree = True
            step.commits = list(commits)
            result = step.results.setdefault(ExecutionId.parse(key).node, {"facts": {}})
            result["status"] = "succeeded"
            result["facts"] |= {"branch": opened.worktree.branch, "commits": step.commits}
        return step

    def _remember_step(self, key: str) -> FinishedStep | None:
        """Remembers the execution as a finished step, with the results inside it, and returns that step.

        Returns None for a node that is no step, and for one in a loop: the next run's rounds are not this one's.
        """
        step_id = ExecutionId.parse(key)
        is_in_a_round = any(isinstance(each, Round) for each in step_id.steps[len(self.id.steps) :])
        if is_in_a_round or step_id.node not in self._nodes.steps:
            return None
        results = {}
        for node in self._nodes.by_id[step_id.node].walk():
            if node.id in self._last_ending_by_node:
                results[node.id] = self._saved_result(self._last_ending_by_node[node.id])
        step = FinishedStep(self._run_id, results)
        self.entry.progress.steps[key] = step
        return step

    def _saved_result(self, ended: NodeFinished) -> dict[str, Any]:
        """Returns what a later run's templates may read of the node."""
        facts = {name: getattr(ended, name) for name in _REMEMBERED_FACTS}
        saved: dict[str, Any] = {"status": ended.status, "facts": facts}
        output = ended.output
        if ended.output_file:
            output = read_value(self._attempt.recorder.folder.path, ended.output_file)
        # A mask for a guessed credential could not be undone, so a later node would be given altered data.
        if ended.has_output and without_credentials(as_text(output)) == as_text(output):
            saved["output"] = output
        return saved

    def _on_item_finished(self, ended: NodeFinished) -> None:
        entry = self.entry
        if ended.status == "succeeded":
            entry.state = "done"
            entry.note = as_short_line(last_words_of(ended))
        elif ended.status == "waiting":
            entry.state = "waiting"
            entry.note = f"it waits for an answer in run {entry.run}"
        elif ended.error and not ended.reused:
            self._on_item_failed(ended.error)
        elif not ended.reused:
            entry.note = "it was cut off"
        if entry.state == "open" and entry.progress.acts_under_way:
            park_after_an_act(entry)
        self.save()

    def undo_success(self, error: ErrorInfo) -> None:
        """Turns a finished item into a failed one, as one of its checks has run again and failed."""
        self.entry.state = "open"
        self._on_item_failed(error)
        self.save()
        self.announce()

    def _on_item_failed(self, error: ErrorInfo) -> None:
        entry = self.entry
        entry.note = cause_of(error)
        if error.is_items_fault:
            entry.progress.failures += 1
            if error.retryable is False or entry.progress.failures >= FAILURES_THAT_PARK:
                entry.state = "parked"


def park_after_an_act(entry: Entry) -> None:
    """Parks an item whose act began but did not end well. Only a person can tell whether the act took place."""
    doubt = f"{some(entry.progress.acts_under_way)} may have acted and is not idempotent"
    entry.state = "parked"
    entry.note = as_short_line(f"{doubt}; {entry.note}".removesuffix("; "))


def _with_sorted_fields(value: Any) -> Any:
    """Sorts the fields of each object, so that the same fields in another order do not count as a new value."""
    if isinstance(value, dict):
        return {str(name): _with_sorted_fields(value[name]) for name in sorted(value, key=str)}
    if isinstance(value, list):
        return [_with_sorted_fields(each) for each in value]
    return value
