"""Walks the workflow. A node may be a group, and a group runs nodes, so the two halves of this file call each other.

A node's keys apply from the outermost to the innermost: `when`, `for_each`, `on_error`, `sandbox`, `worktree`,
`repeat`, the node's own work, and `check`. Each function of the first half applies one of those and calls the next.
The code for a key that many workflows lack is imported where that key is applied, and is handed the next function.

A group's nodes and then its check run under its timeout, and each node starts the moment that its needs have ended.
Then its output is rendered, and its `finally` runs however the rest went. The root of a workflow file is a group too.
"""

import asyncio
from collections import ChainMap, defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from sandrun.durations import format_duration
from sandrun.engine.concurrency import FailureScope, Stopwatch, side_by_side
from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution, as_failure, kind_of_work
from sandrun.engine.leaf import run_leaf
from sandrun.engine.results import NO_OUTPUT, Result, error_view
from sandrun.engine.scope import Group, Parent, Scope, failing_at
from sandrun.engine.watching import WatchedWork
from sandrun.errors import ErrorInfo, Failure, NodeTimeoutError, RunTimeoutError
from sandrun.nodes.leaf import LeafNode, Waiting, limit
from sandrun.process.loop import outlast_cancellation
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.inputs import inputs_from
from sandrun.workflow.models import UsesNode

if TYPE_CHECKING:
    from sandrun.engine.worktrees.worktree import ManagedWorktree


_NODES_IN_A_MESSAGE = 10


async def run_node(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Result:
    """Runs or reuses the node. A failure is in the result, and is not raised."""
    if node.spec.always_run:
        scope = replace(scope, mode=scope.mode.but(always_run=True))
    kind = _item_kind(node) if node.spec.for_each is None else "for_each"
    execution = NodeExecution(attempt, node, scope, "node", kind)
    with execution.recording():
        if not _is_wanted(execution):
            execution.result.status = "skipped"
        elif not execution.restore():
            await _run_items(execution)
    return execution.result


def _item_kind(node: GraphNode) -> str:
    """Returns the kind of the node's execution inside any `for_each`. A kind names the outermost key left to apply."""
    if node.spec.worktree:
        return "worktree"
    return kind_of_work(node)


def _is_wanted(execution: NodeExecution) -> bool:
    when = execution.node.spec.when
    if when is None:
        return True
    try:
        return execution.attempt.rendering.renderer(execution.node, execution.scope).condition(when, "when")
    except Failure as failure:
        failure.catchable = False
        raise


async def _run_items(execution: NodeExecution) -> None:
    node = execution.node
    if node.spec.once_per:
        from sandrun.engine.backlog.working import Backlog

        await Backlog(execution, _item_kind(node), _run_with_on_error).run()
    elif node.spec.for_each is not None:
        from sandrun.engine.fan_out import FanOut

        await FanOut(execution, _item_kind(node)).run(_run_item)
    else:
        await _run_with_on_error(execution)


async def _run_item(item: NodeExecution) -> None:
    with item.recording():
        if not item.restore():
            await _run_with_on_error(item)


async def _run_with_on_error(execution: NodeExecution) -> None:
    if execution.node.spec.on_error != "stop":
        from sandrun.engine.on_error import OnError

        await OnError(execution, _run_block).run(_run_with_kept_work)
        return
    try:
        await _run_with_kept_work(execution, execution.scope)
    except Failure as failure:
        execution.fail(failure)
        raise


async def _run_with_kept_work(execution: NodeExecution, scope: Scope) -> None:
    """Runs the node. In a backlog's item, it tries the work that an earlier run has left before paying for any."""
    turn = scope.loops.backlog_turn
    if turn:
        await turn.kept_work.try_first(execution, scope, partial(_run_in_sandbox_and_worktree, execution))
    else:
        await _run_in_sandbox_and_worktree(execution, scope)


async def _run_in_sandbox_and_worktree(execution: NodeExecution, scope: Scope) -> None:
    """Applies `sandbox` and `worktree`."""
    attempt = execution.attempt
    scope = attempt.with_sandbox(execution.node, scope)
    if not execution.node.spec.worktree:
        await _run_rounds(execution, scope, worktree=None)
        return
    assert attempt.worktree_manager
    async with attempt.worktree_manager.around_node(execution, scope) as (work, worktree):
        with work.recording():
            if not work.restore():
                await _run_rounds(work, work.scope, worktree)


async def _run_rounds(execution: NodeExecution, scope: Scope, worktree: "ManagedWorktree | None") -> None:
    """Applies `repeat`, and collects the agents' calls for a node that judges them. `worktree` is the node's own."""
    node = execution.node
    if not (node.spec.repeat or node.check or node.spec.protect):
        await _run_leaf_or_group(execution, scope)
        return
    with _judging_agents(execution.attempt, node, scope) as inside:
        if node.spec.repeat:
            from sandrun.engine.repeat import Repeat

            await Repeat(execution, inside, inside.judged_calls[-1], worktree, _run_leaf_or_group).run()
        else:
            await _run_leaf_or_group(execution, inside)


@contextmanager
def _judging_agents(attempt: AttemptContext, node: GraphNode, scope: Scope) -> Iterator[Scope]:
    """Collects the calls of the agents in the node. If its check passes though they changed nothing, it fails."""
    from sandrun.engine.judging import AgentCalls

    agents = AgentCalls(attempt, node, scope)
    with agents.collecting() as inside:
        yield inside
    if node.check:
        agents.fail_if_nothing_changed()


async def _run_leaf_or_group(execution: NodeExecution, scope: Scope) -> None:
    spec = execution.node.spec
    try:
        if isinstance(spec, LeafNode):
            await _run_checked_leaf(execution, spec, scope)
        else:
            await _run_group(execution, scope)
    finally:
        execution.adopt_check_result()


async def _run_checked_leaf(execution: NodeExecution, spec: LeafNode, scope: Scope) -> None:
    attempt = execution.attempt
    node = execution.node
    checks = attempt.checks
    if not await execution.restore_work(scope):
        await checks.recheck_before(execution, scope)
        await run_leaf(execution, spec, scope)

    is_judged_agent = spec.is_editing_agent and (node.protected_by or node.judges or scope.judged_calls)
    lands_in_its_round = spec.repeat and spec.worktree
    if node.check or is_judged_agent or lands_in_its_round:
        execution.record_work()

    with execution.undone_if_cancelled():
        if spec.is_editing_agent and not attempt.is_rehearsal:
            await _protect_tests(execution, scope)
        if node.check:
            inside = execution.inner(attempt.rendering.own_scope(node, scope))
            await checks.run(node.check, replace(inside, upstream_stamp=execution.result.stamp))
    if node.id in attempt.definitions.implied_checks:
        checks.use_command_as_check(node, scope, execution.result)


async def _protect_tests(execution: NodeExecution, scope: Scope) -> None:
    has_edited = execution.result.changes or execution.earlier_changes
    if has_edited or execution.node.protected_by:
        from sandrun.engine.judging import judge_test_changes

        await judge_test_changes(execution, scope)


# Groups


async def run_workflow(attempt: AttemptContext) -> Result:
    """Runs the workflow that the run was started with. A failure goes to `attempt.ending`, and is not raised."""
    scope = replace(
        attempt.root_scope,
        results=ChainMap(),
        parent=Parent(None),
        run_names={**attempt.root_scope.run_names, "error": None},
        failure_scope=FailureScope(attempt.ending.fail),
    )
    try:
        output = await _run_file(attempt, scope)
        await _recheck_after_finally(attempt, scope)
        if output is not NO_OUTPUT:
            output = attempt.recorder.keep(output, "output")
        return Result("succeeded", output=output)
    except Waiting:
        return Result("waiting")
    except Exception as error:
        attempt.ending.fail(as_failure(error))
        return Result("failed")


async def _recheck_after_finally(attempt: AttemptContext, scope: Scope) -> None:
    """Runs the required checks again if the workflow's `finally` has changed their files.

    A check is left out if `finally` has switched branch, since the work stays behind as it was checked.
    """
    if not scope.file.loaded.graph.root.block("finally"):
        return
    checks = []
    for check in attempt.trees.required_checks.of(None):
        now = attempt.trees.snapshots.latest(check.tree or "")
        has_switched_branch = now and check.passed_on and now.branch != check.passed_on.branch
        if not has_switched_branch:
            checks.append(check)
    await attempt.checks.recheck(checks, scope)


async def _run_group(execution: NodeExecution, scope: Scope) -> None:
    """Runs a node that holds other nodes, or that uses a file of them."""
    attempt = execution.attempt
    node = execution.node
    execution.start()
    watched = WatchedWork(execution, scope)
    async with watched.watching():
        inside = execution.inner(watched.scope)
        if isinstance(node.spec, UsesNode):
            inputs = inputs_from(node.spec.with_, node.body.graph.workflow.inputs, watched.render)
            watched.output = await _run_file(attempt, inside.enter_file(node, inputs, attempt.recorder.masker))
            await _run_own_check(attempt, node, inside)
        else:
            watched.output = await _run_sections(attempt, node, inside)
        facts = execution.result.facts
        inner = [result.facts for result in execution.as_parent.results("nodes")]
        facts.completed = any(each.completed for each in inner)
        facts.missed_signal = next((each.missed_signal for each in inner if each.missed_signal), None)


async def _run_file(attempt: AttemptContext, scope: Scope) -> Any:
    """Runs the root group of the scope's file, and returns its output. `scope` has the file's `env` already."""
    root = scope.file.loaded.graph.root
    with failing_at(root, "sandbox"):
        scope = attempt.with_sandbox(root, scope)
    if not root.spec.worktree:
        return await _run_root(attempt, root, scope)
    assert attempt.worktree_manager
    with failing_at(root, "worktree"):
        async with attempt.worktree_manager.around_file(attempt, root, scope) as inside:
            return await _run_root(attempt, root, inside)


async def _run_root(attempt: AttemptContext, root: GraphNode, scope: Scope) -> Any:
    if not (root.check or root.spec.protect):
        return await _run_sections(attempt, root, scope)
    with _judging_agents(attempt, root, scope) as inside:
        return await _run_sections(attempt, root, inside)


async def _run_sections(attempt: AttemptContext, node: GraphNode, outer: Scope) -> Any:
    """Runs the group's nodes, its check and its `finally`, and returns its output."""
    group = Group(node, outer)
    scope = replace(outer, groups=(*outer.groups, group))
    try:
        with failing_at(node, "timeout"):
            await _run_in_time(attempt, node, scope)
        output = _output_of(attempt, node, scope)
    except Waiting:
        # The group has not ended, so its `finally` is not due unless a group around it fails.
        if outer.groups:
            outer.groups[-1].waiting_groups += [*group.waiting_groups, (node, scope)]
        raise
    except Exception as error:
        failure = as_failure(error)
        scope.failure_scope.abort(failure)
        await _clean_up_all(attempt, group, scope, failure.info)
        raise failure from None
    except asyncio.CancelledError:
        await _clean_up_all(attempt, group, scope, _cause_of_cancellation(attempt))
        raise
    else:
        await _clean_up(attempt, node, scope, None)
        return output
    finally:
        group.has_ended = True


def _cause_of_cancellation(attempt: AttemptContext) -> ErrorInfo:
    if attempt.ending.first_failure:
        return attempt.ending.first_failure.info
    return attempt.ending.interruption or ErrorInfo("Cancelled", "the group was cancelled")


async def _run_in_time(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    stopwatch = Stopwatch(limit(group.spec.timeout))
    scope = replace(scope, stopwatches=(*scope.stopwatches, stopwatch))
    try:
        async with stopwatch.timeout:
            await _run_block(attempt, group.block("nodes"), scope)
            if group.spec.protect and scope.judged_calls and scope.judged_calls[-1].node is group:
                await scope.judged_calls[-1].require_protected_files()
            await _run_own_check(attempt, group, scope)
            if group.parent is None:
                await attempt.checks.recheck(attempt.trees.required_checks.of(scope.workplace.worktree_folder), scope)
    except TimeoutError:
        raise _timeout_error(group, scope) from None


def _timeout_error(group: GraphNode, scope: Scope) -> Failure:
    started = [node.id for node in group.block("nodes") if node.id in scope.results]
    cut_off = [node_id for node_id in started if scope.results[node_id].status == "cancelled"]
    message = f"did not finish within its timeout of {format_duration(limit(group.spec.timeout))}"
    if cut_off:
        message += f"; still running: {', '.join(cut_off[:_NODES_IN_A_MESSAGE])}"
    if group.parent:
        return NodeTimeoutError(f"the group {message}")
    return RunTimeoutError(f"the run {message}")


async def _run_block(attempt: AttemptContext, nodes: list[GraphNode], scope: Scope) -> None:
    """Runs sibling nodes by their needs. Raises the first unhandled failure, or else Waiting if a node waits."""
    unmet_needs = {node: len(node.needs) for node in nodes}
    followers = defaultdict(list)
    for node in nodes:
        for need in node.needs:
            followers[need].append(node)
    is_cleanup = scope.section == "finally"
    waiting: list[GraphNode] = []

    async def run_one(node: GraphNode, failure_scope: FailureScope) -> None:
        stamps = sorted(scope.results[need.id].stamp for need in node.needs)
        own = replace(scope, failure_scope=failure_scope, upstream_stamp=digest(scope.upstream_stamp, stamps))
        result = await run_node(attempt, node, own)
        if result.status == "waiting":
            waiting.append(node)
            return
        for follower in followers[node]:
            # A step of clean-up runs after a failed step too, unless it names that in `needs`.
            runs_regardless = is_cleanup and follower.spec.needs is None
            if runs_regardless or not result.unhandled:
                unmet_needs[follower] -= 1
                if unmet_needs[follower] == 0 and not siblings.stopped:
                    siblings.start(partial(run_one, follower))

    async with side_by_side(scope.failure_scope, attempt.options.keep_going or is_cleanup) as siblings:
        for node in nodes:
            if not node.needs:
                siblings.start(partial(run_one, node))
    if waiting:
        raise Waiting


async def _run_own_check(attempt: AttemptContext, group: GraphNode, scope: Scope) -> None:
    if group.check:
        upstream_stamp = digest(scope.upstream_stamp, _stamps_of_nodes(scope))
        await attempt.checks.run(group.check, replace(scope, upstream_stamp=upstream_stamp))


def _stamps_of_nodes(scope: Scope) -> list[str]:
    return sorted(result.stamp for result in scope.parent.results("nodes"))


def _output_of(attempt: AttemptContext, group: GraphNode, scope: Scope) -> Any:
    templates = group.spec.output_templates()
    if not templates:
        return scope.last_output(group.block("nodes") or group.block("check"))
    with failing_at(group, "output"):
        return attempt.rendering.renderer(group, scope).value(templates[0], "output")


async def _clean_up_all(attempt: AttemptContext, group: Group, scope: Scope, error: ErrorInfo) -> None:
    """Runs the `finally` of the groups that wait inside a failed or cancelled group, and then the group's own."""
    async with AsyncExitStack() as cleanups:  # Each runs, even if a cancellation comes during another.
        cleanups.push_async_callback(_clean_up, attempt, group.node, scope, error)
        for inner, inner_scope in reversed(group.waiting_groups):
            # The timeouts between the two groups are over.
            inner_scope = replace(inner_scope, stopwatches=scope.stopwatches)
            cleanups.push_async_callback(_clean_up, attempt, inner, inner_scope, error)


async def _clean_up(attempt: AttemptContext, group: GraphNode, scope: Scope, error: ErrorInfo | None) -> None:
    """Runs `finally`, whatever cancellation comes. Its failure is raised only if there is no earlier `error`."""
    if not group.block("finally") or attempt.ending.skips_cleanup:
        return
    cleanup_scope = replace(
        scope,
        section="finally",
        failure_scope=FailureScope(),
        upstream_stamp=_stamp_of_ending(attempt, group, scope, error),
        run_names={**scope.run_names, "error": error_view(error)},
        mode=scope.mode.but(is_cleanup=True, is_reaction=True),
    )
    outcome: Failure | Waiting | None = None

    async def run_finally() -> None:
        nonlocal outcome
        try:
            await _run_block(attempt, group.block("finally"), cleanup_scope)
        except Waiting as waiting:
            outcome = waiting
        except Failure as failure:
            outcome = failure
            if error:
                attempt.warn(f"clean-up failed too: {failure.info.message}", failure.info.node, level="error")

    await outlast_cancellation(attempt.ending.start_cleanup(run_finally()))
    if outcome and error is None:
        raise outcome


def _stamp_of_ending(attempt: AttemptContext, group: GraphNode, scope: Scope, error: ErrorInfo | None) -> str:
    """Returns what `finally` depends on. It runs again after each failure, and after set-up that always runs."""
    has_set_up = any(scope.file.definitions.has_always_run(node) for node in group.block("nodes"))
    if error is None and not has_set_up:
        # False stands for no attempt in particular. Stored stamps were made with it, so it cannot be None.
        return digest(scope.upstream_stamp, _stamps_of_nodes(scope), False)
    ended_in = attempt.number
    questions = attempt.history.questions
    if error is None and questions.nodes_asked_about:
        # A question in `finally` must find the ending that it was asked about, or no answer would ever count.
        ended_in = questions.waiting_cleanups.get(scope.parent.key, attempt.number)
    return digest(scope.upstream_stamp, _stamps_of_nodes(scope), ended_in)
