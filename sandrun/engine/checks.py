"""`check`: runs one after its node's work, and again wherever its pass no longer holds.

A pass holds for the snapshot that the check leaves. Each one is noted as owed, with the scope that it ran in. At the
moments that count, `settle` compares those snapshots with the present one, and runs the checks that have not seen it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from sandrun.engine.concurrency import FailureScope
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.engine.leaf import run_leaf
from sandrun.engine.results import Result
from sandrun.engine.sandboxing import with_sandbox
from sandrun.engine.scope import Group, Parent, Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.engine.used_files import enter_file
from sandrun.errors import Failure, GitError
from sandrun.events import NodeFinished, Section, Snapshot
from sandrun.execution_id import ExecutionId, InWorktree, Item, Round
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.masking import MissingSecret
from sandrun.nodes.command import RunNode
from sandrun.process.loop import outlast_cancellation
from sandrun.resume.acts import is_act
from sandrun.resume.digests import why_rerun
from sandrun.resume.history import Record
from sandrun.resume.reuse import results_in
from sandrun.workflow.graph import GraphNode, in_order
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode

_SWEEPS = 2
"""A check may rewrite files, as a formatter does, and the checks before it must then see those."""


async def run_check(attempt: AttemptContext, check: GraphNode, scope: Scope) -> None:
    """`scope` is that of the work which it follows. Raises CheckError."""
    if attempt.is_rehearsal:
        return
    scope = replace(scope, section="check", always_run=False)
    owed = required_check(attempt, check, scope)
    record = attempt.history.records.get(ExecutionId(check.id, scope.steps).key)
    if record and record.event.status == "succeeded":
        owed.has_passed, owed.passed_on = True, record.event.snapshot
    may_reuse = owed.has_passed and await _holds(attempt, owed, await _now(attempt, owed.tree))
    await _execute(attempt, owed, scope, may_reuse)
    attempt.required_checks.add(owed)


def require_as_check(attempt: AttemptContext, command: GraphNode, scope: Scope, ending: Result | NodeFinished) -> None:
    """For a command that stands for the check which its merging worktree lacks, if it passed and changed no file.

    It runs again under a key of its own, so that this leaves the command's result as it is.
    """
    if attempt.is_rehearsal or ending.status != "succeeded" or ending.changes or ending.move:
        return
    owed = required_check(
        attempt, command, replace(scope, section="check", steps=(*scope.steps, InWorktree()), always_run=False)
    )
    owed.has_passed, owed.passed_on = True, ending.snapshot
    if isinstance(ending, NodeFinished):
        owed.is_from_record, records = True, attempt.history.records
        first, again = records.get(ending.key), records.get(ExecutionId(command.id, owed.scope.steps).key)
        if first and again and again.order > first.order and again.event.status == "succeeded":
            owed.passed_on = again.event.snapshot
    attempt.required_checks.add(owed)


def required_check(attempt: AttemptContext, check: GraphNode, scope: Scope) -> RequiredCheck:
    assert isinstance(check.spec, RunNode)
    own = attempt.own_scope(check, scope)
    command = check.spec.as_typed(attempt.renderer(check, own))
    signature = command, own.cwd, frozenset(own.env.declared.items()), own.sandbox is None
    return RequiredCheck(check, scope, repository_of(own.cwd), signature, has_passed=False, passed_on=None)


async def _execute(
    attempt: AttemptContext, owed: RequiredCheck, scope: Scope, may_reuse: bool = False, is_again: bool = False
) -> None:
    assert isinstance(owed.node.spec, RunNode)
    execution = NodeExecution(attempt, owed.node, scope, "node", owed.node.spec.kind)
    if is_again:
        execution.reuse.rerun_reason = "the files have changed"
    with execution.recording():
        if not (may_reuse and execution.restore()):
            owed.has_passed = False
            await run_leaf(execution, owed.node.spec, scope)
            owed.has_passed, owed.passed_on = True, execution.result.snapshot
    execution.result.raise_unless_ended_well()


async def recheck_before(execution: NodeExecution, scope: Scope) -> None:
    """For a leaf that is about to run. Nothing may act on files that a check has not seen."""
    attempt, node, folder = execution.attempt, execution.node, scope.worktree_folder
    owed = attempt.required_checks
    # Clean-up and error branches must run whatever state the files are in.
    if attempt.is_rehearsal or scope.is_reaction or any(each.section == "branch" for each in node.lineage):
        return
    acts = owed.has_any(folder) and is_act(node)
    if not (acts or folder in owed.has_some_from_record):
        return
    tree = repository_of(attempt.own_scope(node, scope).cwd)
    in_its_tree = [each for each in owed.of(folder) if each.tree == tree]
    from_record = [each for each in in_its_tree if each.is_from_record]
    if acts:
        await recheck(attempt, in_its_tree, scope)
    elif node.spec.kind in ("run", "http"):
        await recheck(attempt, from_record, scope)
    elif not node.spec.may_edit:
        return
    for each in from_record:
        each.is_from_record = False
    if not any(each.is_from_record for each in owed.of(folder)):
        owed.has_some_from_record.discard(folder)


async def recheck(attempt: AttemptContext, checks: list[RequiredCheck], scope: Scope) -> None:
    """Runs those of `checks` that have not passed on the present files, for the work in `scope`. Raises CheckError."""
    if not checks or attempt.is_rehearsal:
        return
    equal_checks: dict[Hashable, list[RequiredCheck]] = defaultdict(list)
    for check in checks:
        equal_checks[check.signature].append(check)
    async with attempt.required_checks.locks[scope.worktree_folder]:
        for _ in range(_SWEEPS):
            if await _sweep(attempt, equal_checks.values(), scope) < 2:
                return


async def _sweep(attempt: AttemptContext, equal_checks: Iterable[list[RequiredCheck]], scope: Scope) -> int:
    """Returns the position, from 1, of the last check that had to run, or 0. Of equal checks the latest runs."""
    now: dict[str | None, Snapshot | None] = {}
    last_run = 0
    for position, (*_, check) in enumerate(equal_checks, 1):
        if check.tree not in now:
            now[check.tree] = await _now(attempt, check.tree)
        if not await _holds(attempt, check, now[check.tree]):
            await _check_again(attempt, check, scope)
            now[check.tree], last_run = check.passed_on, position
    return last_run


async def _now(attempt: AttemptContext, tree: str | None) -> Snapshot | None:
    with suppress(GitError), file_errors():
        return await attempt.snapshots.take(tree) if tree else None
    return None


async def _holds(attempt: AttemptContext, check: RequiredCheck, now: Snapshot | None) -> bool:
    """Outside git no change can be seen, so a check there runs once."""
    if not check.has_passed or check.tree is None:
        return check.has_passed
    if check.passed_on is None or now is None:
        return False
    try:
        changes = await attempt.snapshots.changes(check.passed_on, now)
    except GitError:
        return False
    return all(map(attempt.trees.use[check.tree].is_by_product, changes))


async def _check_again(attempt: AttemptContext, check: RequiredCheck, trigger: Scope) -> None:
    """A group that has ended has undone its set-up, so that is put up and taken down once more."""
    async with AsyncExitStack() as ending:
        for group in check.scope.groups:
            if group.has_ended:
                scope = replace(_afresh(group.scope, trigger), always_run=True, is_reaction=True)
                ending.push_async_callback(_take_down, attempt, group.node, scope)
                await _run_commands(
                    attempt, [each for each in _commands(group.node, "nodes") if each.spec.always_run], scope
                )
        await _execute(attempt, check, _afresh(check.scope, trigger), is_again=check.has_passed)


def _afresh(scope: Scope, trigger: Scope) -> Scope:
    """`scope` once more, under the clocks of the work that waits for it. What runs there changes no earlier result."""
    return replace(
        scope,
        parent=Parent(scope.parent.key),
        results=scope.results.new_child(),
        failure_scope=FailureScope(outer=trigger.failure_scope),
        stopwatches=trigger.stopwatches,
    )


def _commands(group: GraphNode, section: Section) -> list[GraphNode]:
    """The nodes of that block which cost nothing and ask nobody."""
    nodes = in_order(group.block(section))
    return [node for node in nodes if not any(each.spec.calls_agent or each.spec.kind == "ask" for each in node.walk())]


async def _run_commands(attempt: AttemptContext, nodes: list[GraphNode], scope: Scope) -> None:
    for node in nodes:
        if failure := (await attempt.run_node(attempt, node, scope)).unhandled:
            raise failure


async def _take_down(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    """Its `finally`, whatever cancellation comes, but for the nodes that would post or publish a second time."""
    nodes = [node for node in _commands(group, "finally") if not any(map(is_act, node.walk()))]
    scope = replace(scope, section="finally", is_cleanup=True, failure_scope=FailureScope())

    async def run_each() -> None:
        for node in nodes:
            try:
                await _run_commands(attempt, [node], scope)
            except Failure as failure:
                attempt.warn(f"clean-up failed: {failure.info.message}", failure.info.node, level="error")

    if not attempt.ending.skips_cleanup:
        await outlast_cancellation(attempt.ending.start_cleanup(run_each()))


def require_recorded_checks(execution: NodeExecution) -> None:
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
        require_as_check(attempt, node, scope, record.event)
        return
    scope = replace(attempt.own_scope(node, scope), parent=Parent(record.event.key))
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
    owed = required_check(attempt, check, replace(scope, section="check", always_run=False))
    latest = attempt.history.records.get(ExecutionId(check.id, scope.steps).key)
    if latest and latest.event.status == "succeeded" and latest.event.saw:
        now = attempt.digests.of_dependencies(check, scope, whole=False)
        then = {name: latest.event.saw.get(name, "") for name in now} | {"needs": now["needs"]}
        owed.has_passed, owed.passed_on = why_rerun(then, now) is None, latest.event.snapshot
    owed.is_from_record = True
    attempt.required_checks.add(owed)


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
