"""Takes one execution's result from an earlier attempt's record, or gives a new result its version."""

import json
from collections.abc import Mapping
from dataclasses import replace
from time import time
from typing import Any

from sandrun.engine.containers import container_around
from sandrun.engine.context import AttemptContext
from sandrun.engine.results import NO_OUTPUT, Result
from sandrun.engine.scope import Scope
from sandrun.errors import Failure, TemplateError
from sandrun.events import NodeActed, NodeFinished, Role, Stored, unmasked
from sandrun.execution_id import ExecutionId
from sandrun.git.branches import as_name_part
from sandrun.masking import MissingSecret
from sandrun.nodes.contexts import Facts
from sandrun.resume.acts import is_act
from sandrun.resume.digests import why_rerun
from sandrun.resume.finality import Outlasts
from sandrun.resume.format_1 import digests as format_1
from sandrun.resume.history import Record, edits_of
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode

_CONTAINERS = ("for_each", "repeat", "group", "uses", "worktree", "check")


class Reuse:
    def __init__(self, attempt: AttemptContext, node: GraphNode, scope: Scope, own_id: ExecutionId, kind: str) -> None:
        self._attempt, self._node, self._scope, self._id, self._kind = attempt, node, scope, own_id, kind
        self._dependencies: dict[bool, dict[str, str]] = {}
        self.rerun_reason = attempt.history.rerun_reasons.get(own_id.key)

    def dependencies(self, result: Result) -> dict[str, str]:
        """What to record with a result."""
        images = images_seen(self._attempt, self._node)
        return (
            self._dependencies_now(self._rests_on_whole(result.status, result.handled))
            | self._secrets_in(result.output)
            | images
        )

    def fingerprint(self) -> str:
        """Of what shapes its work."""
        return digest(sorted(self._dependencies_now(whole=False).items()))

    def recovery_stamp(self, message: str) -> str:
        """What the nodes of its `then: recover` branch rest on: its work, and the message of its failure."""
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

    def _rests_on_whole(self, status: str, handled: str | None) -> bool:
        """Whether an ending depends on the keys that only steer a node, such as its clocks and `worktree`."""
        return (status != "succeeded" and handled != "repeat") or self._kind == "worktree"

    def _secrets_in(self, output: Any) -> dict[str, str]:
        """A mask is restored from the present environment, which would alter the output if the secret has changed."""
        if isinstance(output, Stored):
            masks = [json.dumps(output.masks)] if output.masks else None
            return {"output": self._attempt.digests.of_masked(masks)} if masks else {}
        has_mask = output is not NO_OUTPUT and self._attempt.recorder.masker.mask(output) != output
        return {"output": self._attempt.digests.of_value(output)} if has_mask else {}

    def restore(self, role: Role, result: Result) -> bool:
        """Fill `result` and the results inside it from the record, and say so in this attempt's events.

        A rehearsal supposes that what runs again only to see new files or values will end as it did before.
        """
        attempt, node, scope = self._attempt, self._node, self._scope
        is_supposed = attempt.is_rehearsal and self._kind not in _CONTAINERS
        record = attempt.history.records.get(self._id.key)
        if is_supposed and (last := attempt.history.last_resolved.get(self._id.key)):
            record = record if attempt.options.retries_failed and last.event.handled else last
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
        if not (events := self._take_over(record, result)):
            return False
        events[-1] = replace(events[-1], parent=scope.parent.key, section=scope.section, index=result.index)
        self._emit_as_reused(events, record.event.path)
        return True

    def restore_work(self, result: Result) -> NodeFinished | None:
        """Like `restore`, for a leaf's own work without its check or landing. Returns the recorded ending."""
        record = self._attempt.history.provisional[self._id.key]
        if self._scope.always_run or not self._take_over(record, result):
            return None
        return record.event

    def restore_failure(self, result: Result) -> NodeFinished | None:
        """Like `restore`, for a failure whose error branch waits. Returns the recorded ending, which the caller renews.

        To run the work again would pay or act twice, and change the failure that the question is about.
        """
        history, key = self._attempt.history, self._id.key
        record, recovery = history.records.get(key), history.recoveries.get(key)
        if not (record and recovery and record.event.status == "waiting"):
            return None
        work = [each for each in record.children if each.event.section != "branch"]
        failed = replace(record.event, status="failed", error=recovery.error)
        if not (events := self._take_over(Record(failed, work, record.order), result)):
            return None
        self._emit_as_reused(events[:-1], failed.path)
        return failed

    def repeat_failure(self) -> Failure | None:
        """For an item that is not tried again: says in this attempt's events how it failed in an earlier one."""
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

    def _take_over(self, record: Record, result: Result) -> list[NodeFinished]:
        """Returns the record's events, its own last; or none, if it no longer holds."""
        attempt, node = self._attempt, self._node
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
        """Whether finished work is reused despite that change. The first time for each node, a note says so."""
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
        """That makes it a new worktree, unless the name only follows its item's place in the list, or the attempt."""
        settings, scope = self._node.spec.worktree, self._scope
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
        whole = self._rests_on_whole(earlier.status, earlier.handled)
        if earlier.kind != self._kind:
            return "its definition has changed"
        if earlier.saw is None:
            is_same = format_1.has_fingerprint(earlier.fingerprint, self._attempt, self._node, self._scope, whole)
            return None if is_same else "its definition, a value that it reads or something before it has changed"
        then = {name: value for name, value in earlier.saw.items() if heeds_nodes or name != "output"}
        output = self._secrets_in(earlier.output_file or earlier.output) if "output" in then else {}
        images = images_like(then, self._attempt, self._node)
        now = self._dependencies_now(whole)
        if then["definition"] != now["definition"]:
            now = format_1.dependencies_like(then, self._attempt, self._node, self._scope, whole) or now
        return why_rerun(then, now | output | images, heeds_nodes=heeds_nodes)

    def stamp(self, result: Result, inner: list[Result]) -> str:
        """What its followers rest on: they run again when it changes. `inner` leaves out its `finally`."""
        attempt, scope = self._attempt, self._scope
        inner_stamps = sorted(each.stamp for each in inner)
        earlier = attempt.history.last_resolved.get(self._id.key)
        if earlier and (self._only_lists(earlier, result) or self._ends_as_before(earlier, result, inner_stamps)):
            return earlier.event.stamp
        ran_itself = self._kind not in _CONTAINERS and result.status != "skipped"
        if (ran_itself or (result.failure and self._kind != "for_each")) and not scope.always_run:
            return digest(attempt.number, self._id.key)
        seen = attempt.digests.of_value(_seen(result.output, result.facts.stdout))
        return digest(scope.upstream_stamp, result.status, [] if scope.always_run else inner_stamps, seen)

    def _only_lists(self, earlier: Record, result: Result) -> bool:
        """A new list disturbs no item that is still in it, so its maker's new output reaches only those who read it."""
        event = earlier.event
        if self._node.id not in self._scope.file.definitions.list_sources or event.status != result.status:
            return False
        has_same_needs = event.saw is None or event.saw["needs"] == self._scope.upstream_stamp
        return has_same_needs and not (result.move or edits_of(self._kind, result.changes))

    def _ends_as_before(self, earlier: Record, result: Result, inner_stamps: list[str]) -> bool:
        """Then only the nodes that read a new value of its own run again, and not all that follow it."""
        event, digests = earlier.event, self._attempt.digests
        if (event.status, event.handled) != (result.status, result.handled) or self._why_rerun(event, False):
            return False
        if event.saw is None or self._scope.always_run:
            output = (event.output_file or event.output) if event.has_output else NO_OUTPUT
            then = _seen(output, event.stdout)
            try:
                then = then if isinstance(then, Stored) else self._attempt.recorder.masker.unmask(then)
            except MissingSecret:
                return False
            if digests.of_value(then) != digests.of_value(_seen(result.output, result.facts.stdout)):
                return False
        if self._scope.always_run:
            return True
        if self._kind in _CONTAINERS or inner_stamps:
            before = (each.event.stamp for each in earlier.children if each.event.section in ("nodes", "branch"))
            return inner_stamps == sorted(before)
        return self._id.key in self._attempt.history.outdated or not (
            result.move or edits_of(self._kind, result.changes)
        )


def results_in(attempt: AttemptContext, record: Record) -> dict[str, Result]:
    """Those that a template inside a recorded item or round can read, by node."""
    visible: dict[str, Result] = {}
    _rebuild(attempt, record, [], visible)
    return visible


def _seen(output: Any, stdout: Stored | None) -> Any:
    """A command that failed has no output, but its followers may read what it printed."""
    return stdout if output is NO_OUTPUT else output


def _rebuild(attempt: AttemptContext, record: Record, events: list[NodeFinished], visible: dict[str, Result]) -> Result:
    """Adds the events innermost first, and to `visible` the results that later nodes may read by id."""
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
    result = Result(
        status=event.status,
        handled=event.handled,
        failure=Failure.recorded(event.error) if event.error else None,
        facts=Facts(**{name: getattr(event, name) for name in vars(Facts())}),
        changes=event.changes,
        tree=event.tree,
        move=event.move,
        snapshot=event.snapshot,
        check=next(
            (each for each, child in zip(children, record.children, strict=True) if child.event.section == "check"),
            None,
        ),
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
    """Of the node and those inside it, as far as their containers have been started."""
    if attempt.confinement is None:
        return {}
    backends = attempt.confinement.backends
    specs = {each.id: container_around(each) for each in node.walk() if each.spec.starts_program}
    ids = {name: spec and backends.container(spec).image_id for name, spec in specs.items()}
    return {f"image.{name}": found.removeprefix("sha256:") for name, found in ids.items() if found}


def images_like(then: Mapping[str, str], attempt: AttemptContext, node: GraphNode) -> dict[str, str]:
    """What to compare with a record. One that names no image for a node does not rest on one."""
    return {name: found for name, found in images_seen(attempt, node).items() if name in then}
