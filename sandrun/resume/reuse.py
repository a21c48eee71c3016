"""This module restores an execution's result from an earlier attempt, or gives a new result its stamp.

A result is reused if its recorded dependencies equal the present ones, or if it is final (see `finality.py`). One
dependency, `needs`, is made from the stamps of the nodes before it. A node that runs again thus makes later nodes run
again by getting a new stamp, and spares them by keeping its old one.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from time import time
from typing import Any

from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import is_act
from sandrun.engine.digests import why_rerun
from sandrun.engine.history import Record, edits_of
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, TemplateError
from sandrun.events import NodeActed, NodeFinished, Role, Stored, unmasked
from sandrun.execution_id import ExecutionId
from sandrun.git.branches import as_name_part
from sandrun.masking import MissingSecret
from sandrun.nodes.contexts import Facts
from sandrun.resume import format_1_digests as format_1
from sandrun.resume.finality import Outlasts
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode, container_around

_CONTAINERS = ("for_each", "repeat", "group", "uses", "worktree", "check")


class Reuse:
    """This decides for one execution whether its recorded result still holds."""

    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, own_id: ExecutionId, kind: str) -> None:
        self._attempt = attempt
        self._node = node
        self._scope = scope
        self._id = own_id
        self._kind = kind
        self._dependencies: dict[bool, dict[str, str]] = {}
        self.rerun_reason = attempt.history.rerun_reasons.get(own_id.key)

    def dependencies(self, result: Result) -> dict[str, str]:
        """Returns the digests to record with a result."""
        images = images_seen(self._attempt, self._node)
        return (
            self._dependencies_now(self._depends_on_whole_node(result.status, result.handled))
            | self._secrets_in(result.output)
            | images
        )

    def fingerprint(self) -> str:
        """Returns one digest of all that shapes the execution's work."""
        return digest(sorted(self._dependencies_now(whole=False).items()))

    def recovery_stamp(self, message: str) -> str:
        """Returns the stamp that the `then: recover` branch depends on. It covers the work and its error message."""
        earlier = format_1.recovery_stamp(self._attempt, self._node, self._scope, self._id.key, message)
        return earlier or digest(self.fingerprint(), self._attempt.digests.of_value(message))

    def is_repeat_of(self, act: NodeActed) -> bool:
        if act.fingerprint == self.fingerprint():
            return True
        return format_1.is_same_act(act.fingerprint, self._attempt, self._node, self._scope)

    def _dependencies_now(self, whole: bool) -> dict[str, str]:
        if whole not in self._dependencies:
            self._dependencies[whole] = self._attempt.digests.of_dependencies(self._node, self._scope, whole)
        return self._dependencies[whole]

    def _depends_on_whole_node(self, status: str, handled: str | None) -> bool:
        """Tells whether an ending also depends on the keys that only steer a node, such as its timeouts."""
        return (status != "succeeded" and handled != "repeat") or self._kind == "worktree"

    def _secrets_in(self, output: Any) -> dict[str, str]:
        """Digests an output that holds secrets.

        A mask is restored from the present environment, which would alter the output if the secret has changed.
        """
        digests = self._attempt.digests
        if isinstance(output, Stored):
            if output.masks:
                return {"output": digests.of_masked([json.dumps(output.masks)])}
        elif output is not NO_OUTPUT and self._attempt.recorder.masker.mask(output) != output:
            return {"output": digests.of_value(output)}
        return {}

    def restore(self, role: Role, result: Result) -> bool:
        """Fills `result` from the record and emits its events again. Returns False if the execution must run.

        A rehearsal assumes that what runs again only to see new files or values will end as it did before.
        """
        attempt = self._attempt
        node = self._node
        scope = self._scope
        assumes_same_ending = attempt.is_rehearsal and self._kind not in _CONTAINERS
        record = attempt.history.records.get(self._id.key)
        last = attempt.history.last_resolved.get(self._id.key)
        if assumes_same_ending and last:
            is_retried = attempt.options.retries_failed and last.event.handled
            if not is_retried:
                record = last
        if record is None or not record.is_resolved:
            return False
        is_final = bool(attempt.finality.of(self._id.key))
        # A loop is gone through again, and reuses its items or rounds one by one.
        is_loop = self._kind == "for_each" or (self._kind == "repeat" and record.event.status == "succeeded")
        if is_loop and not is_final:
            return False
        must_run = scope.always_run or (not is_final and scope.file.definitions.has_always_run(node))
        if must_run and not (attempt.is_rehearsal or node.id in attempt.history.questions.shown_nodes):
            return False
        events = self._restore_record(record, result)
        if not events:
            return False
        events[-1] = replace(events[-1], parent=scope.parent.key, section=scope.section, index=result.index)
        self._emit_as_reused(events, record.event.path)
        return True

    def restore_work(self, result: Result) -> NodeFinished | None:
        """Restores a leaf's own work, without its check or landing. Returns the recorded ending."""
        record = self._attempt.history.provisional[self._id.key]
        if self._scope.always_run or not self._restore_record(record, result):
            return None
        return record.event

    def restore_failure(self, result: Result) -> NodeFinished | None:
        """Restores a failure whose error branch waits. Returns the recorded ending, which the caller emits again.

        To run the work again would pay or act twice, and change the failure that the question is about.
        """
        record = self._attempt.history.records.get(self._id.key)
        recovery = self._attempt.history.recoveries.get(self._id.key)
        if not (record and recovery and record.event.status == "waiting"):
            return None
        work = [each for each in record.children if each.event.section != "branch"]
        failed = replace(record.event, status="failed", error=recovery.error)
        events = self._restore_record(Record(failed, work, record.order), result)
        if not events:
            return None
        self._emit_as_reused(events[:-1], failed.path)
        return failed

    def repeat_failure(self) -> Failure | None:
        """Emits the recorded failure of an item that is not tried again, and returns it."""
        record = self._attempt.history.records.get(self._id.key)
        if record is None or record.event.status != "failed" or record.event.error is None:
            return None
        events: list[NodeFinished] = []
        try:
            failed = _rebuild(self._attempt, record, events, {})
        except MissingSecret:
            return Failure.recorded(record.event.error)
        self._emit_as_reused(events, record.event.path)
        return failed.failure

    def _restore_record(self, record: Record, result: Result) -> list[NodeFinished]:
        """Fills `result` and returns the record's events, its own last. Returns none if it no longer holds."""
        attempt = self._attempt
        node = self._node
        events: list[NodeFinished] = []
        inner: dict[str, Result] = {}
        try:
            restored = _rebuild(attempt, record, events, inner)
        except MissingSecret as missing:
            self.rerun_reason = str(missing)
            return []
        self.rerun_reason = self._why_rerun(events[-1], heeds_nodes=not (attempt.is_rehearsal or is_act(node)))
        if self.rerun_reason and not self._is_final(events[-1], self.rerun_reason):
            return []
        self.rerun_reason = None
        vars(result).update(vars(restored), index=result.index, item=result.item)
        self._scope.results.update({node_id: each for node_id, each in inner.items() if node_id != node.id})
        return events

    def _is_final(self, earlier: NodeFinished, change: str) -> bool:
        """Tells whether finished work is reused despite the change. The user is told once for each node."""
        attempt = self._attempt
        outlasts = attempt.finality.of(self._id.key)
        if Outlasts.NEW_INPUTS not in outlasts or self._has_another_branch(earlier):
            return False
        if self._scope.worktree and earlier.saw and earlier.saw["cwd"] != self._dependencies_now(whole=False)["cwd"]:
            return False  # It was done in another worktree.
        needs_are_new = earlier.saw is not None and earlier.saw["needs"] != self._scope.upstream_stamp
        if needs_are_new and Outlasts.NEW_NEEDS not in outlasts:
            return False
        if self._node.id not in attempt.finality.warned_nodes:
            attempt.finality.warned_nodes.add(self._node.id)
            redo = f"`--from {self._node.id}` has it done again"
            attempt.warn(f"{change}, but work that is finished stays as it is; {redo}", self._id.path, level="info")
        return True

    def _has_another_branch(self, earlier: NodeFinished) -> bool:
        """Tells whether `worktree.branch` now names another branch, which makes it a new worktree.

        A name that follows the item's index or the attempt does not count.
        """
        settings = self._node.spec.worktree
        scope = self._scope
        if not (earlier.kind == "worktree" and settings and settings.branch):
            return False
        if any(read[0] in ("index", "run") for read in scope.file.loaded.templates.reads(settings.branch)):
            return False
        try:
            name = self._attempt.renderer(self._node, scope).text(settings.branch, "worktree.branch", as_name_part)
        except TemplateError:
            return False
        return name.strip() != earlier.branch

    def _emit_as_reused(self, events: list[NodeFinished], old_path: str) -> None:
        has_moved = old_path != self._id.path
        for event in events:
            path = self._id.moved(event.path, old_path) if has_moved else event.path
            labels = (*self._id.labels, *event.labels[len(self._id.labels) :])
            reused = event.status != "skipped"
            self._attempt.recorder.emit(replace(event, path=path, labels=labels, reused=reused, time=time()))

    def _why_rerun(self, earlier: NodeFinished, heeds_nodes: bool) -> str | None:
        whole = self._depends_on_whole_node(earlier.status, earlier.handled)
        if earlier.kind != self._kind:
            return "its definition has changed"
        if earlier.saw is None:
            is_same = format_1.has_fingerprint(earlier.fingerprint, self._attempt, self._node, self._scope, whole)
            if is_same:
                return None
            return "its definition, a value that it reads or something before it has changed"
        then = {name: value for name, value in earlier.saw.items() if heeds_nodes or name != "output"}
        output: dict[str, str] = {}
        if "output" in then:
            output = self._secrets_in(earlier.output_file or earlier.output)
        images = images_like(then, self._attempt, self._node)
        now = self._dependencies_now(whole)
        if then["definition"] != now["definition"]:
            now = format_1.dependencies_like(then, self._attempt, self._node, self._scope, whole) or now
        return why_rerun(then, now | output | images, heeds_nodes=heeds_nodes)

    def stamp(self, result: Result, inner: list[Result]) -> str:
        """Returns the result's stamp. Later nodes run again when it changes. `inner` leaves out `finally`."""
        attempt = self._attempt
        scope = self._scope
        inner_stamps = sorted(each.stamp for each in inner)
        earlier = attempt.history.last_resolved.get(self._id.key)
        if earlier and (
            self._only_makes_a_list(earlier, result) or self._ends_as_before(earlier, result, inner_stamps)
        ):
            return earlier.event.stamp
        ran_itself = self._kind not in _CONTAINERS and result.status != "skipped"
        if (ran_itself or (result.failure and self._kind != "for_each")) and not scope.always_run:
            return digest(attempt.number, self._id.key)
        seen = attempt.digests.of_value(_readable_output(result.output, result.facts.stdout))
        return digest(scope.upstream_stamp, result.status, [] if scope.always_run else inner_stamps, seen)

    def _only_makes_a_list(self, earlier: Record, result: Result) -> bool:
        """Tells whether the node only supplies a `for_each` list.

        Such a node keeps its stamp, so that the items which are still in the new list are reused.
        """
        event = earlier.event
        if self._node.id not in self._scope.file.definitions.list_sources or event.status != result.status:
            return False
        has_same_needs = event.saw is None or event.saw["needs"] == self._scope.upstream_stamp
        return has_same_needs and not (result.move or edits_of(self._kind, result.changes))

    def _ends_as_before(self, earlier: Record, result: Result, inner_stamps: list[str]) -> bool:
        """Tells whether a rerun may keep its stamp. If so, only nodes that read a changed value of it run again."""
        event = earlier.event
        digests = self._attempt.digests
        if (event.status, event.handled) != (result.status, result.handled) or self._why_rerun(
            event, heeds_nodes=False
        ):
            return False
        if event.saw is None or self._scope.always_run:
            output = (event.output_file or event.output) if event.has_output else NO_OUTPUT
            then = _readable_output(output, event.stdout)
            try:
                if not isinstance(then, Stored):
                    then = self._attempt.recorder.masker.unmask(then)
            except MissingSecret:
                return False
            if digests.of_value(then) != digests.of_value(_readable_output(result.output, result.facts.stdout)):
                return False
        if self._scope.always_run:
            return True
        if self._kind in _CONTAINERS or inner_stamps:
            before = (each.event.stamp for each in earlier.children if each.event.section in ("nodes", "branch"))
            return inner_stamps == sorted(before)
        has_edited = result.move or edits_of(self._kind, result.changes)
        return self._id.key in self._attempt.history.outdated or not has_edited


def results_in(attempt: AttemptContext, record: Record) -> dict[str, Result]:
    """Returns, by node id, the results that a template inside a recorded item or round can read."""
    visible: dict[str, Result] = {}
    _rebuild(attempt, record, [], visible)
    return visible


def _readable_output(output: Any, stdout: Stored | None) -> Any:
    """A command that failed has no output, but its followers may read what it printed."""
    return stdout if output is NO_OUTPUT else output


def _rebuild(attempt: AttemptContext, record: Record, events: list[NodeFinished], visible: dict[str, Result]) -> Result:
    """Makes a result from a record.

    It adds the record's events to `events`, innermost first, and the results that later nodes may read to `visible`.
    """
    rounds = [child for child in record.children if child.event.role == "round"]
    children = []
    for child in record.children:
        is_visible = child.event.role in ("node", "work") or (rounds and child is rounds[-1])
        children.append(_rebuild(attempt, child, events, visible if is_visible else {}))
    try:
        event = unmasked(record.event, attempt.recorder.masker)
    except MissingSecret:
        node = attempt.loaded.graph.nodes.get(record.event.node)
        if not (attempt.is_rehearsal and node and node.spec.idempotent):
            raise
        event = record.event
    events.append(event)
    checks = (each for each, child in zip(children, record.children, strict=True) if child.event.section == "check")
    result = Result(
        status=event.status,
        handled=event.handled,
        failure=Failure.recorded(event.error) if event.error else None,
        facts=Facts(**{name: getattr(event, name) for name in vars(Facts())}),
        changes=event.changes,
        tree=event.tree,
        move=event.move,
        snapshot=event.snapshot,
        check=next(checks, None),
        expected_files=event.expected_files,
        items=sorted(children, key=lambda item: item.index or 0) if event.kind == "for_each" else None,
        index=event.index,
        item=event.item,
        stamp=event.stamp,
        reused=True,
    )
    if event.kind in ("worktree", "repeat") and children:
        result.check = next((each.check for each in reversed(children) if each.check), None)
    if event.has_output:
        result.output = event.output_file or event.output
    visible[event.node] = result
    return result


def images_seen(attempt: AttemptContext, node: GraphNode) -> dict[str, str]:
    """Returns the image ids of the node and those inside it, as far as their containers have been started."""
    if attempt.confinement is None:
        return {}
    backends = attempt.confinement.backends
    specs = {each.id: container_around(each) for each in node.walk() if each.spec.starts_program}
    ids = {name: spec and backends.container(spec).image_id for name, spec in specs.items()}
    return {f"image.{name}": found.removeprefix("sha256:") for name, found in ids.items() if found}


def images_like(then: Mapping[str, str], attempt: AttemptContext, node: GraphNode) -> dict[str, str]:
    """Returns the present ids of the images that a record names. It does not depend on any other image."""
    return {name: found for name, found in images_seen(attempt, node).items() if name in then}
