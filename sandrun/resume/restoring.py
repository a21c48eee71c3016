"""Makes from a record what the engine would have had if it had run the execution again.

That is its result, with those of the executions inside it, and the checks in it that must still pass. A check runs
again in its scope, so the scopes are rebuilt from the record too.
"""

from contextlib import suppress
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.digests import why_rerun
from sandrun.engine.execution import NodeExecution
from sandrun.engine.history import Record
from sandrun.engine.results import Result
from sandrun.engine.scope import Group, Parent, Scope
from sandrun.engine.trees import as_required
from sandrun.errors import Failure
from sandrun.events import NodeFinished, unmasked
from sandrun.execution_id import Item, Round
from sandrun.masking import MissingSecret
from sandrun.nodes.leaf import Facts
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode


def rebuild(attempt: AttemptContext, record: Record, events: list[NodeFinished], visible: dict[str, Result]) -> Result:
    """Makes a result from a record.

    It adds the record's events to `events`, innermost first, and the results that later nodes may read to `visible`.
    """
    rounds = record.rounds
    children = []
    for child in record.children:
        is_visible = child.event.role in ("node", "work") or (rounds and child is rounds[-1])
        children.append(rebuild(attempt, child, events, visible if is_visible else {}))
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


def _results_in(attempt: AttemptContext, record: Record) -> dict[str, Result]:
    """Returns, by node id, the results that a template inside a recorded item or round can read."""
    visible: dict[str, Result] = {}
    rebuild(attempt, record, [], visible)
    return visible


def require_recorded_checks(execution: NodeExecution) -> None:
    """Walks the record of a reused execution as the engine would walk the workflow, and requires each check in it."""
    attempt = execution.attempt
    if attempt.definitions.has_check(attempt.loaded.graph.root) and not attempt.is_rehearsal:
        _walk_node(attempt, execution.node, execution.scope, attempt.history.records.latest[execution.key])


def _walk_node(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    event = record.event
    if event.status == "skipped" or not attempt.definitions.has_check(node):
        return
    if event.kind == "worktree":
        # Its checks held when it was delivered. They are still owed only by a worktree that it has landed in.
        if attempt.trees.has_landed_in_worktree(node, scope):
            inside = scope.in_worktree_step()
            for work in record.children:
                if work.event.role == "work":
                    _walk_node(attempt, node, inside, work)
        return
    passes = [child for child in record.children if child.event.role in ("item", "round")]
    if event.kind == "for_each":
        for item in passes:
            _walk_node(attempt, node, _scope_of_item(attempt, scope, item), item)
        return
    _walk_block(attempt, node.block("branch"), replace(scope, parent=Parent(event.key)), record)
    scope = attempt.with_sandbox(node, scope)
    if event.kind != "repeat":
        _walk_work(attempt, node, scope, record)
    elif passes:
        _walk_node(attempt, node, _scope_of_last_round(attempt, node, scope, passes), passes[-1])


def _walk_work(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    if node.id in attempt.definitions.implied_checks:
        attempt.checks.use_command_as_check(node, scope, record.event)
        return
    scope = replace(attempt.rendering.own_scope(node, scope), parent=Parent(record.event.key))
    if not isinstance(node.spec, UsesNode):
        _walk_group(attempt, node, scope, record)
        return
    inputs = inputs_from(node.spec.with_, node.body.graph.workflow.inputs, attempt.rendering.renderer(node, scope))
    in_file = attempt.with_sandbox(node.body, scope.enter_file(node, inputs, attempt.recorder.masker))
    root = in_file.file.loaded.graph.root
    if not root.spec.worktree or attempt.trees.has_landed_in_worktree(root, scope):
        _walk_group(attempt, root, in_file, record)
    _require_recorded(attempt, node.check, scope, record)


def _walk_group(attempt: AttemptContext, group: GraphNode, scope: Scope, record: Record) -> None:
    scope = replace(scope, groups=(*scope.groups, Group(group, scope, has_ended=True)))
    _walk_block(attempt, group.block("nodes"), scope, record)
    _require_recorded(attempt, group.check, scope, record)


def _walk_block(attempt: AttemptContext, nodes: list[GraphNode], scope: Scope, parent: Record) -> None:
    records = {child.event.node: child for child in parent.children}
    for node in nodes:
        if node.id in records:
            _walk_node(attempt, node, scope, records[node.id])


def _require_recorded(attempt: AttemptContext, check: GraphNode | None, scope: Scope, owner: Record) -> None:
    """Makes the check of `owner` required, and notes its recorded pass if that still holds.

    A check that was added or edited since is required too. One that `on_error` let fail is not.
    """
    if check is None:
        return
    first = next((child.event for child in owner.children if child.event.node == check.id), None)
    if owner.event.status != "succeeded" and not (first and first.status == "succeeded"):
        return
    required = as_required(check, scope, attempt.rendering)
    required.is_from_record = True
    latest = attempt.history.records.latest.get(required.key)
    if latest and latest.event.status == "skipped":
        return  # All the work that it judges was in worktrees, where it has passed.
    if latest and latest.event.status == "succeeded" and latest.event.saw:
        now = attempt.digests.of_dependencies(check, scope, in_full=False)
        then = {name: latest.event.saw.get(name, "") for name in now}
        then["needs"] = now["needs"]  # The snapshot tells whether the work before it has changed.
        required.has_passed = why_rerun(then, now) is None
        required.passed_on = latest.event.snapshot
    attempt.trees.required_checks.add(required)


def _scope_of_item(attempt: AttemptContext, scope: Scope, record: Record) -> Scope:
    event = record.event
    index = event.index or 0
    label = event.labels[-1] if event.labels else ""
    item = event.item
    with suppress(MissingSecret):
        item = attempt.recorder.masker.unmask(item)
    scope = scope.one_pass(Item(record.id.items[-1].name, index, label), item=item, index=index)
    scope.results.update(_results_in(attempt, record))
    return scope


def _scope_of_last_round(attempt: AttemptContext, loop: GraphNode, scope: Scope, rounds: list[Record]) -> Scope:
    previous = None
    if len(rounds) > 1:
        members = frozenset(node.id for node in loop.walk())
        previous = attempt.rendering.views(members, _results_in(attempt, rounds[-2]), scope.file)
    scope = scope.one_pass(Round(len(rounds)), iteration={"number": len(rounds), "previous": previous})
    scope.results.update(_results_in(attempt, rounds[-1]))
    return scope
