"""Decides for each execution of a resumed run whether its recorded result still holds, and restores it if so.

A result is reused if its recorded dependencies equal the present ones, or if it is final (see `decision.py`). An
execution that does run again may still keep its stamp, which spares the nodes after it.
"""

from contextlib import suppress
from dataclasses import replace
from time import time
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import is_act
from sandrun.engine.digests import why_rerun
from sandrun.engine.execution import CONTAINER_KINDS, NodeExecution, Reuse, readable_output
from sandrun.engine.history import Record, edits_of
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.errors import Failure, TemplateError
from sandrun.event_values import Stored
from sandrun.events import NodeActed, NodeFinished
from sandrun.git.branches import as_name_part
from sandrun.masking import MissingSecret
from sandrun.resume import format_1_digests as format_1
from sandrun.resume.decision import Finality, Outlasts
from sandrun.resume.restoring import rebuild, require_recorded_checks


class RecordedReuse(Reuse):
    """Takes results from the run's history. The methods are described in `Reuse`."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._history = attempt.history
        self._finality = Finality(attempt.history, attempt.loaded.graph.nodes, attempt.trees.worktrees)

    def restore(self, execution: NodeExecution) -> bool:
        if execution.key not in self._history.records.last_resolved:
            return False
        self._learn_own_variables(execution)
        record = self._record_to_reuse(execution)
        if record is None or self._starts_regardless(execution, record):
            return False
        events = self._restore_record(execution, record)
        if not events:
            return False
        scope = execution.scope
        events[-1] = replace(events[-1], parent=scope.parent.key, section=scope.section, index=execution.result.index)
        self._emit_as_reused(execution, events, record.event.path)
        execution.is_restored = True
        require_recorded_checks(execution)
        return True

    def _record_to_reuse(self, execution: NodeExecution) -> Record | None:
        """Returns the execution's latest record, if it succeeded or had its failure handled.

        A rehearsal may take an older one, as it assumes that what runs again only to see new files or values will end
        as it did before.
        """
        attempt = self._attempt
        last = self._history.records.last_resolved[execution.key]
        is_retried = attempt.options.retries_failed and last.event.handled
        if attempt.is_rehearsal and execution.kind not in CONTAINER_KINDS and not is_retried:
            return last
        record = self._history.records.latest.get(execution.key)
        if record and record.is_resolved:
            return record
        return None

    def _starts_regardless(self, execution: NodeExecution, record: Record) -> bool:
        """Tells whether the execution starts again whatever its dependencies are."""
        node = execution.node
        scope = execution.scope
        is_final = bool(self._finality.of(execution.key))
        # A loop reuses its items or rounds one by one.
        is_loop = execution.kind == "for_each" or (execution.kind == "repeat" and record.event.status == "succeeded")
        if is_loop and not is_final:
            return True
        if self._attempt.is_rehearsal or node.id in self._history.questions.nodes_asked_about:
            return False
        return scope.mode.always_run or (not is_final and scope.file.definitions.has_always_run(node))

    def restore_work(self, execution: NodeExecution) -> bool:
        record = self._history.records.provisional.get(execution.key)
        if record is None:
            return False
        self._learn_own_variables(execution)
        if execution.scope.mode.always_run or not self._restore_record(execution, record):
            return False
        execution.start()
        self._continue_from(execution, record.event)
        return True

    def restore_failure(self, execution: NodeExecution) -> Failure | None:
        """Restores the failure, as to run the work again would pay or act twice, and change what the branch asks."""
        recovery = self._history.retries.recoveries.get(execution.key)
        if recovery is None:
            return None
        self._learn_own_variables(execution)
        record = self._history.records.latest.get(execution.key)
        if record is None or record.event.status != "waiting":
            return None
        work = [each for each in record.children if each.event.section != "branch"]
        failed = replace(record.event, status="failed", error=recovery.error)
        events = self._restore_record(execution, Record(failed, work, record.order))
        if not events:
            return None
        self._emit_as_reused(execution, events[:-1], failed.path)  # Its own ending comes after its branch.
        self._continue_from(execution, failed)
        self._attempt.warn("it is not run again, as its error branch was waiting", execution.path, level="info")
        return execution.result.failure

    def repeat_failure(self, execution: NodeExecution) -> Failure | None:
        record = self._history.records.latest.get(execution.key)
        if record is None or record.event.status != "failed" or record.event.error is None:
            return None
        events: list[NodeFinished] = []
        try:
            failed = rebuild(self._attempt, record, events, {})
        except MissingSecret:
            return Failure.recorded(record.event.error)
        self._emit_as_reused(execution, events, record.event.path)
        return failed.failure

    def _learn_own_variables(self, execution: NodeExecution) -> None:
        """Renders the node's `env`, so that the masker learns its secrets. The record may be masked with them."""
        with suppress(TemplateError):
            self._attempt.rendering.own_variables(execution.node, execution.scope)

    def _continue_from(self, execution: NodeExecution, ending: NodeFinished) -> None:
        execution.folder = ending.folder
        execution.has_acted = execution.key in self._history.acts

    def _restore_record(self, execution: NodeExecution, record: Record) -> list[NodeFinished]:
        """Fills the execution's result and returns the record's events, its own last. Returns none if it must run."""
        attempt = self._attempt
        node = execution.node
        events: list[NodeFinished] = []
        inner: dict[str, Result] = {}
        try:
            restored = rebuild(attempt, record, events, inner)
        except MissingSecret as missing:
            execution.rerun_reason = str(missing)
            return []
        reason = _why_rerun(execution, events[-1], heeds_nodes=not (attempt.is_rehearsal or is_act(node)))
        if reason and not self._is_final(execution, events[-1], reason):
            execution.rerun_reason = reason
            return []
        execution.rerun_reason = None
        execution.result.become(restored)
        execution.scope.results.update({node_id: each for node_id, each in inner.items() if node_id != node.id})
        return events

    def _is_final(self, execution: NodeExecution, earlier: NodeFinished, change: str) -> bool:
        """Tells whether finished work is reused despite the change. The user is told once for each node."""
        attempt = self._attempt
        scope = execution.scope
        outlasts = self._finality.of(execution.key)
        if Outlasts.NEW_INPUTS not in outlasts or _has_another_branch(execution, earlier):
            return False
        worktree = scope.workplace.worktree
        if worktree and earlier.saw and earlier.saw["cwd"] != execution.dependencies(in_full=False)["cwd"]:
            return False  # It was done in another worktree.
        needs_are_new = earlier.saw is not None and earlier.saw["needs"] != scope.upstream_stamp
        if needs_are_new and Outlasts.NEW_NEEDS not in outlasts:
            return False
        if attempt.recorder.is_first_time("finished work", execution.node.id):
            redo = f"`--from {execution.node.id}` has it done again"
            attempt.warn(f"{change}, but work that is finished stays as it is; {redo}", execution.path, level="info")
        return True

    def _emit_as_reused(self, execution: NodeExecution, events: list[NodeFinished], old_path: str) -> None:
        own = execution.id
        for event in events:
            path = event.path
            if old_path != own.path:  # Its item has moved in the list.
                path = own.new_path_of(path, old_path)
            labels = (*own.labels, *event.labels[len(own.labels) :])
            reused = event.status != "skipped"
            self._attempt.recorder.emit(replace(event, path=path, labels=labels, reused=reused, time=time()))

    def kept_stamp(self, execution: NodeExecution, inner_stamps: list[str]) -> str | None:
        earlier = self._history.records.last_resolved.get(execution.key)
        if earlier is None:
            return None
        if _only_makes_a_list(execution, earlier.event) or _ends_as_before(execution, earlier, inner_stamps):
            return earlier.event.stamp
        return None

    def is_same_act(self, execution: NodeExecution, act: NodeActed) -> bool:
        if act.fingerprint == execution.fingerprint():
            return True
        return format_1.is_same_act(act.fingerprint, self._attempt, execution.node, execution.scope)

    def recovery_stamp(self, execution: NodeExecution, message: str) -> str:
        old_stamp = format_1.recovery_stamp(self._attempt, execution.node, execution.scope, execution.key, message)
        return old_stamp or super().recovery_stamp(execution, message)

    def item_name(self, fan_out: NodeExecution, item: Any) -> str:
        old_name = format_1.recorded_item_name(self._attempt, fan_out.node, fan_out.scope, item)
        return old_name or super().item_name(fan_out, item)


def _why_rerun(execution: NodeExecution, earlier: NodeFinished, heeds_nodes: bool) -> str | None:
    """Returns the first dependency that has changed since that ending, in words."""
    attempt = execution.attempt
    node = execution.node
    scope = execution.scope
    in_full = execution.depends_on_whole_node(earlier.status, earlier.handled)
    if earlier.kind != execution.kind:
        return "its definition has changed"
    if earlier.saw is None:
        if format_1.has_fingerprint(earlier.fingerprint, attempt, node, scope, in_full):
            return None
        return "its definition, a value that it reads or something before it has changed"
    then = {name: value for name, value in earlier.saw.items() if heeds_nodes or name != "output"}
    now = execution.dependencies(in_full)
    if then["definition"] != now["definition"]:
        now = format_1.dependencies_like(then, attempt, node, scope, in_full) or now
    if "output" in then:
        now = now | attempt.digests.of_secrets_in(earlier.output_file or earlier.output)
    # It depends on no image but those that the record names.
    images = {name: image for name, image in execution.images().items() if name in then}
    return why_rerun(then, now | images, heeds_nodes=heeds_nodes)


def _has_another_branch(execution: NodeExecution, earlier: NodeFinished) -> bool:
    """Tells whether `worktree.branch` now names another branch, which makes it a new worktree.

    A name that follows the item's index or the attempt does not count.
    """
    node = execution.node
    scope = execution.scope
    settings = node.spec.worktree
    if not (earlier.kind == "worktree" and settings and settings.branch):
        return False
    if any(read[0] in ("index", "run") for read in scope.file.loaded.templates.reads(settings.branch)):
        return False
    try:
        name = execution.attempt.rendering.renderer(node, scope).text(settings.branch, "worktree.branch", as_name_part)
    except TemplateError:
        return False
    return name.strip() != earlier.branch


def _only_makes_a_list(execution: NodeExecution, earlier: NodeFinished) -> bool:
    """Tells whether the node only supplies a `for_each` list.

    Such a node keeps its stamp, so that the items which are still in the new list are reused.
    """
    scope = execution.scope
    if execution.node.id not in scope.file.definitions.list_sources or earlier.status != execution.result.status:
        return False
    has_same_needs = earlier.saw is None or earlier.saw["needs"] == scope.upstream_stamp
    return has_same_needs and not _has_edited(execution)


def _ends_as_before(execution: NodeExecution, earlier: Record, inner_stamps: list[str]) -> bool:
    """Tells whether a rerun may keep its stamp. If so, only nodes that read a changed value of it run again."""
    event = earlier.event
    result = execution.result
    if event.status != result.status or event.handled != result.handled:
        return False
    if _why_rerun(execution, event, heeds_nodes=False):
        return False
    if execution.scope.mode.always_run:
        return _has_same_output(execution, event)
    if event.saw is None and not _has_same_output(execution, event):
        return False
    if execution.kind in CONTAINER_KINDS or inner_stamps:
        before = (each.event.stamp for each in earlier.children if each.event.section in ("nodes", "branch"))
        return inner_stamps == sorted(before)
    return execution.key in execution.attempt.history.records.outdated or not _has_edited(execution)


def _has_same_output(execution: NodeExecution, earlier: NodeFinished) -> bool:
    attempt = execution.attempt
    output = NO_OUTPUT
    if earlier.has_output:
        output = earlier.output_file or earlier.output
    then = readable_output(output, earlier.stdout)
    if not isinstance(then, Stored):
        try:
            then = attempt.recorder.masker.unmask(then)
        except MissingSecret:
            return False
    now = readable_output(execution.result.output, execution.result.facts.stdout)
    return attempt.digests.of_value(then) == attempt.digests.of_value(now)


def _has_edited(execution: NodeExecution) -> bool:
    return bool(execution.result.move or edits_of(execution.kind, execution.result.changes))
