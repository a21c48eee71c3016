"""The checks inside an execution that a resume reuses whole. They are owed like any other.

To run one again takes the scope that it ran in, which is rebuilt here from the record and the workflow as it is now.
"""

from contextlib import suppress
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.layers.checks import owe_as_check, owed_check
from sandrun.engine.layers.expectations import own_scope
from sandrun.engine.layers.sandboxing import with_sandbox
from sandrun.engine.resuming.history import Record
from sandrun.engine.resuming.premises import why_rerun
from sandrun.engine.resuming.reuse import results_in
from sandrun.engine.scope import Group, Parent, Scope
from sandrun.engine.used_files import enter_file
from sandrun.execution_id import ExecutionId, Item, Round
from sandrun.masking import MissingSecret
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode


def owe_recorded_checks(execution: NodeExecution) -> None:
    attempt = execution.attempt
    if not attempt.is_rehearsal:
        _enter(attempt, execution.node, execution.scope, attempt.history.records[execution.key])


def _enter(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    event = record.event
    # A worktree's checks were settled when it was delivered, and one that failed delivers nothing.
    if event.kind == "worktree" or event.status == "skipped" or not attempt.definitions.has_check(node):
        return
    passes = [each for each in record.children if each.event.role in ("item", "round")]
    if event.kind == "for_each":
        for item in passes:
            _enter(attempt, node, _scope_of_item(attempt, scope, item), item)
        return
    inside = replace(scope, parent=Parent(event.key))
    _enter_block(attempt, record, node.block("branch"), inside)
    scope = with_sandbox(attempt, node, scope)
    if event.kind != "repeat":
        _enter_work(attempt, node, scope, record)
    elif passes:
        _enter(attempt, node, _scope_of_last_round(attempt, node, scope, passes), passes[-1])


def _enter_work(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    if node.id in attempt.definitions.implied_checks:
        owe_as_check(attempt, node, scope, record.event)
        return
    scope = replace(own_scope(attempt, node, scope), parent=Parent(record.event.key))
    body, body_scope = node.body, scope
    if isinstance(node.spec, UsesNode):
        inputs = inputs_from(node.spec.with_, body.graph.workflow.inputs, attempt.renderer(node, scope))
        body_scope = with_sandbox(attempt, body, enter_file(node, scope, inputs, attempt.recorder.masker))
        body = body_scope.file.loaded.graph.root
    if body is node or not body.spec.worktree:
        body_scope = replace(body_scope, groups=(*body_scope.groups, Group(body, body_scope, has_ended=True)))
        _enter_block(attempt, record, body.block("nodes"), body_scope)
        _owe(attempt, body.check, body_scope, record)
    if body is not node:
        _owe(attempt, node.check, scope, record)


def _enter_block(attempt: AttemptContext, record: Record, nodes: list[GraphNode], scope: Scope) -> None:
    records = {each.event.node: each for each in record.children}
    for node in nodes:
        if node.id in records:
            _enter(attempt, node, scope, records[node.id])


def _owe(attempt: AttemptContext, check: GraphNode | None, scope: Scope, owner: Record) -> None:
    """A check that was added or edited since is owed too. One that `on_error` let fail is not."""
    if check is None:
        return
    first = next((each.event for each in owner.children if each.event.node == check.id), None)
    if owner.event.status != "succeeded" and not (first and first.status == "succeeded"):
        return
    owed = owed_check(attempt, check, replace(scope, section="check", always_run=False))
    latest = attempt.history.records.get(ExecutionId(check.id, scope.steps).key)
    if latest and latest.event.status == "succeeded" and latest.event.saw:
        now = attempt.premises.of(check, scope, whole=False)
        then = {name: latest.event.saw.get(name, "") for name in now} | {"needs": now["needs"]}
        owed.has_passed, owed.passed_on = why_rerun(then, now) is None, latest.event.snapshot
    owed.is_from_record = True
    attempt.owed_checks.add(owed)


def _scope_of_item(attempt: AttemptContext, scope: Scope, record: Record) -> Scope:
    event, index = record.event, record.event.index or 0
    item = event.item
    with suppress(MissingSecret):
        item = attempt.recorder.masker.unmask(item)
    step = Item(record.id.items[-1].name, index, event.labels[-1] if event.labels else "")
    scope = scope.one_pass(step, item=item, index=index)
    scope.results.update(results_in(attempt, record))
    return scope


def _scope_of_last_round(attempt: AttemptContext, loop: GraphNode, scope: Scope, rounds: list[Record]) -> Scope:
    previous = None
    if len(rounds) > 1:
        previous = attempt.views(
            frozenset(each.id for each in loop.walk()), results_in(attempt, rounds[-2]), scope.file
        )
    scope = scope.one_pass(Round(len(rounds)), iteration={"number": len(rounds), "previous": previous})
    scope.results.update(results_in(attempt, rounds[-1]))
    return scope
