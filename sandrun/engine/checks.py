"""`check`: runs one after its node's work, and again wherever its pass no longer holds.

A pass holds only for the files that the check leaves. So each check that has passed becomes a `RequiredCheck`, which
keeps its snapshot and its scope. Before work is delivered or acted on, `recheck` compares those snapshots with the
present one, and runs the checks that have not seen it.

The checks inside an execution that a resume reuses whole are required too. Their scopes are rebuilt from the record.
"""

from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from sandrun.engine.concurrency import FailureScope
from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import is_act
from sandrun.engine.digests import why_rerun
from sandrun.engine.execution import NodeExecution
from sandrun.engine.history import Record
from sandrun.engine.leaf import run_leaf
from sandrun.engine.results import Result
from sandrun.engine.sandboxing import with_sandbox
from sandrun.engine.scope import Group, Parent, Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.engine.used_files import enter_file
from sandrun.errors import GitError
from sandrun.events import NodeFinished, Section, Snapshot
from sandrun.execution_id import ExecutionId, InWorktree, Item, Round
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.masking import MissingSecret
from sandrun.nodes.command import RunNode
from sandrun.process.loop import outlast_cancellation
from sandrun.resume.reuse import results_in
from sandrun.workflow.graph import GraphNode, in_order
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode

_MOST_SWEEPS = 3
"""Files may change during a check, by a formatter or by a person, and the checks must then see those."""


async def run_check(attempt: AttemptContext, check: GraphNode, scope: Scope) -> None:
    """Runs a check after the work whose scope is given, unless its earlier pass still holds. Raises CheckError."""
    if attempt.is_rehearsal:
        return
    required = _required_check(attempt, check, scope)
    record = _record_of(attempt, required)
    may_reuse = False
    if record and record.event.status == "succeeded":
        required.has_passed = True
        required.passed_on = record.event.snapshot
        may_reuse = await _pass_holds(attempt, required, await _snapshot_of(attempt, required.tree))
    await _execute(NodeExecution(attempt, check, required.scope, "node", check.spec.kind), required, may_reuse)
    attempt.required_checks.add(required)


def require_as_check(attempt: AttemptContext, command: GraphNode, scope: Scope, ending: Result | NodeFinished) -> None:
    """Lets a command take the place of the check that its merging worktree lacks, if it passed and changed no file.

    It runs again under a key of its own, which leaves the command's own result as it is.
    """
    if attempt.is_rehearsal or ending.status != "succeeded" or ending.changes or ending.move:
        return
    required = _required_check(attempt, command, replace(scope, steps=(*scope.steps, InWorktree())))
    required.has_passed = True
    required.passed_on = ending.snapshot
    if isinstance(ending, NodeFinished):
        required.is_from_record = True
        first = attempt.history.records.get(ending.key)
        again = _record_of(attempt, required)
        if first and again and again.order > first.order and again.event.status == "succeeded":
            required.passed_on = again.event.snapshot
    attempt.required_checks.add(required)


def _required_check(attempt: AttemptContext, check: GraphNode, scope: Scope) -> RequiredCheck:
    assert isinstance(check.spec, RunNode)
    scope = replace(scope, section="check", always_run=False)
    own = attempt.own_scope(check, scope)
    command = check.spec.as_typed(attempt.renderer(check, own))
    signature = (command, own.cwd, frozenset(own.env.declared.items()), own.sandbox is None)
    return RequiredCheck(check, scope, repository_of(own.cwd), signature)


def _record_of(attempt: AttemptContext, check: RequiredCheck) -> Record | None:
    return attempt.history.records.get(ExecutionId(check.node.id, check.scope.steps).key)


async def _execute(execution: NodeExecution, check: RequiredCheck, may_reuse: bool) -> None:
    assert isinstance(check.node.spec, RunNode)
    with execution.recording():
        if not (may_reuse and execution.restore()):
            check.has_passed = False
            await run_leaf(execution, check.node.spec, execution.scope)
            check.has_passed = True
            check.passed_on = execution.result.snapshot
    execution.result.raise_unless_ended_well()


# Checking again


async def recheck_before(execution: NodeExecution, scope: Scope) -> None:
    """Runs the checks that must hold before this leaf starts.

    Nothing may act on files that a check has not seen. After a resume, the first command or request is held back in the
    same way by the checks that passed in an earlier attempt.
    """
    attempt = execution.attempt
    node = execution.node
    required = attempt.required_checks
    folder = scope.worktree_folder
    # Clean-up and error branches must run whatever state the files are in.
    if attempt.is_rehearsal or scope.is_reaction or any(each.section == "branch" for each in node.lineage):
        return
    acts = required.has_any(folder) and is_act(node)
    if not (acts or folder in required.has_some_from_record):
        return
    tree = repository_of(attempt.own_scope(node, scope).cwd)
    in_its_tree = [check for check in required.of(folder) if check.tree == tree]
    from_record = [check for check in in_its_tree if check.is_from_record]
    if acts:
        await recheck(attempt, in_its_tree, scope)
    elif node.spec.kind in ("run", "http"):
        await recheck(attempt, from_record, scope)
    elif not node.spec.may_edit:
        return
    for check in from_record:
        check.is_from_record = False
    if not any(check.is_from_record for check in required.of(folder)):
        required.has_some_from_record.discard(folder)


async def recheck(attempt: AttemptContext, checks: list[RequiredCheck], scope: Scope) -> None:
    """Runs those of `checks` that have not passed on the present files, for the work in `scope`. Raises CheckError."""
    if not checks or attempt.is_rehearsal:
        return
    # Of the checks that run the same command in the same way, only the latest is needed.
    distinct = list({check.signature: check for check in checks}.values())
    async with attempt.required_checks.locks[scope.worktree_folder]:
        for _ in range(_MOST_SWEEPS):
            if await _sweep(attempt, distinct, scope):
                return


async def _sweep(attempt: AttemptContext, checks: list[RequiredCheck], scope: Scope) -> bool:
    """Runs each check whose pass does not hold. Returns whether all held, so that none had to run."""
    snapshots: dict[str | None, Snapshot | None] = {}
    all_held = True
    for check in checks:
        if check.tree not in snapshots:
            snapshots[check.tree] = await _snapshot_of(attempt, check.tree)
        if not await _pass_holds(attempt, check, snapshots[check.tree]):
            await _check_again(attempt, check, scope)
            snapshots.clear()
            all_held = False
    return all_held


async def _snapshot_of(attempt: AttemptContext, tree: str | None) -> Snapshot | None:
    if tree:
        with suppress(GitError), file_errors():
            return await attempt.snapshots.take(tree)
    return None


async def _pass_holds(attempt: AttemptContext, check: RequiredCheck, now: Snapshot | None) -> bool:
    if not check.has_passed:
        return False
    if check.tree is None:
        return True  # Outside git no change can be seen, so a check there runs once.
    if check.passed_on is None or now is None:
        return False
    try:
        changes = await attempt.snapshots.changes(check.passed_on, now)
    except GitError:
        return False
    return all(attempt.trees.use[check.tree].is_by_product(change) for change in changes)


async def _check_again(attempt: AttemptContext, check: RequiredCheck, trigger: Scope) -> None:
    """A group that has ended has undone its set-up, so that is put up and taken down once more around the check."""
    async with AsyncExitStack() as cleanups:
        for group in check.scope.groups:
            if group.has_ended:
                scope = replace(_once_more(group.scope, trigger), always_run=True, is_reaction=True)
                cleanups.push_async_callback(_take_down, attempt, group.node, scope)
                await _set_up(attempt, group.node, scope)
        execution = NodeExecution(attempt, check.node, _once_more(check.scope, trigger), "node", check.node.spec.kind)
        if check.has_passed:
            execution.reuse.rerun_reason = "the files have changed"
        await _execute(execution, check, may_reuse=False)


def _once_more(scope: Scope, trigger: Scope) -> Scope:
    """Returns `scope` under the clocks of the work that waits for it. What runs there changes no earlier result."""
    return replace(
        scope,
        parent=Parent(scope.parent.key),
        results=scope.results.new_child(),
        failure_scope=FailureScope(outer=trigger.failure_scope),
        stopwatches=trigger.stopwatches,
    )


async def _set_up(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    for node in _free_nodes(group, "nodes"):
        if node.spec.always_run:
            result = await attempt.run_node(attempt, node, scope)
            if result.unhandled:
                raise result.unhandled


async def _take_down(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    """Runs the group's `finally`, whatever cancellation comes, but for the nodes that would post or publish again."""
    nodes = [node for node in _free_nodes(group, "finally") if not any(map(is_act, node.walk()))]
    scope = replace(scope, section="finally", is_cleanup=True, failure_scope=FailureScope())

    async def run_each() -> None:
        for node in nodes:
            failure = (await attempt.run_node(attempt, node, scope)).unhandled
            if failure:
                attempt.warn(f"clean-up failed: {failure.info.message}", failure.info.node, level="error")

    if not attempt.ending.skips_cleanup:
        await outlast_cancellation(attempt.ending.start_cleanup(run_each()))


def _free_nodes(group: GraphNode, section: Section) -> list[GraphNode]:
    """Returns the nodes of that block which cost nothing and ask nobody, in the order of their needs."""
    nodes = in_order(group.block(section))
    return [node for node in nodes if not any(each.spec.calls_agent or each.spec.kind == "ask" for each in node.walk())]


# The checks inside a reused execution


def require_recorded_checks(execution: NodeExecution) -> None:
    """Walks the record of a reused execution as the engine would walk the workflow, and requires each check in it."""
    attempt = execution.attempt
    if not attempt.is_rehearsal:
        _walk_node(attempt, execution.node, execution.scope, attempt.history.records[execution.key])


def _walk_node(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    event = record.event
    # A worktree's checks held when it was delivered, and one that failed delivers nothing.
    if event.kind == "worktree" or event.status == "skipped" or not attempt.definitions.has_check(node):
        return
    passes = [child for child in record.children if child.event.role in ("item", "round")]
    if event.kind == "for_each":
        for item in passes:
            _walk_node(attempt, node, _scope_of_item(attempt, scope, item), item)
        return
    _walk_block(attempt, node.block("branch"), replace(scope, parent=Parent(event.key)), record)
    scope = with_sandbox(attempt, node, scope)
    if event.kind != "repeat":
        _walk_work(attempt, node, scope, record)
    elif passes:
        _walk_node(attempt, node, _scope_of_last_round(attempt, node, scope, passes), passes[-1])


def _walk_work(attempt: AttemptContext, node: GraphNode, scope: Scope, record: Record) -> None:
    if node.id in attempt.definitions.implied_checks:
        require_as_check(attempt, node, scope, record.event)
        return
    scope = replace(attempt.own_scope(node, scope), parent=Parent(record.event.key))
    if not isinstance(node.spec, UsesNode):
        _walk_group(attempt, node, scope, record)
        return
    inputs = inputs_from(node.spec.with_, node.body.graph.workflow.inputs, attempt.renderer(node, scope))
    in_file = with_sandbox(attempt, node.body, enter_file(node, scope, inputs, attempt.recorder.masker))
    root = in_file.file.loaded.graph.root
    if not root.spec.worktree:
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
    """A check that was added or edited since is required too. One that `on_error` let fail is not."""
    if check is None:
        return
    first = next((child.event for child in owner.children if child.event.node == check.id), None)
    if owner.event.status != "succeeded" and not (first and first.status == "succeeded"):
        return
    required = _required_check(attempt, check, scope)
    required.is_from_record = True
    latest = _record_of(attempt, required)
    if latest and latest.event.status == "succeeded" and latest.event.saw:
        now = attempt.digests.of_dependencies(check, scope, whole=False)
        then = {name: latest.event.saw.get(name, "") for name in now}
        then["needs"] = now["needs"]  # The snapshot tells whether the work before it has changed.
        required.has_passed = why_rerun(then, now) is None
        required.passed_on = latest.event.snapshot
    attempt.required_checks.add(required)


def _scope_of_item(attempt: AttemptContext, scope: Scope, record: Record) -> Scope:
    event = record.event
    index = event.index or 0
    label = event.labels[-1] if event.labels else ""
    item = event.item
    with suppress(MissingSecret):
        item = attempt.recorder.masker.unmask(item)
    scope = scope.one_pass(Item(record.id.items[-1].name, index, label), item=item, index=index)
    scope.results.update(results_in(attempt, record))
    return scope


def _scope_of_last_round(attempt: AttemptContext, loop: GraphNode, scope: Scope, rounds: list[Record]) -> Scope:
    previous = None
    if len(rounds) > 1:
        members = frozenset(node.id for node in loop.walk())
        previous = attempt.views(members, results_in(attempt, rounds[-2]), scope.file)
    scope = scope.one_pass(Round(len(rounds)), iteration={"number": len(rounds), "previous": previous})
    scope.results.update(results_in(attempt, rounds[-1]))
    return scope
