"""`check`: runs one after its node's work, and again wherever its pass no longer holds.

A pass holds only for the files that the check leaves. So each check that has passed becomes a `RequiredCheck`, which
keeps its snapshot and its scope. Before work is delivered or acted on, `recheck` compares those snapshots with the
present one, and runs the checks that have not seen it.
"""

from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from sandrun.engine.concurrency import FailureScope
from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import is_act, is_in_error_branch
from sandrun.engine.execution import Checks, NodeExecution
from sandrun.engine.leaf import run_leaf
from sandrun.engine.results import Result
from sandrun.engine.run_node import run_node
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.trees import RequiredCheck, as_required
from sandrun.errors import Failure, GitError
from sandrun.event_values import Snapshot
from sandrun.events import NodeFinished, Section
from sandrun.git.calls import file_errors
from sandrun.git.layout import repository_of
from sandrun.nodes.command import RunNode
from sandrun.process.loop import outlast_cancellation
from sandrun.workflow.graph import GraphNode, in_order

_MOST_SWEEPS = 3
"""Files may change during a check, by a formatter or by a person, and the checks must then see those."""


class CheckRunner(Checks):
    """Runs the checks of one attempt. The public methods are described in `Checks`."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._required = attempt.trees.required_checks

    async def run(self, check: GraphNode, scope: Scope) -> None:
        required = as_required(check, scope, self._attempt.rendering)
        execution = NodeExecution(self._attempt, check, required.scope, "node", check.spec.kind)
        if self._attempt.trees.worktrees.by_outer_check.get(execution.key):
            from sandrun.engine.worktrees.outer_checks import has_passed_in_worktrees

            if await has_passed_in_worktrees(self._attempt.trees, required):
                with execution.recording():
                    execution.result.status = "skipped"
                return
        record = self._attempt.history.records.latest.get(required.key)
        may_reuse = False
        if record and record.event.status == "succeeded":
            required.has_passed = True
            required.passed_on = record.event.snapshot
            may_reuse = await self._pass_holds(required, await self._snapshot_of(required.tree))
        await self._execute(execution, required, may_reuse)
        self._required.add(required)

    def use_command_as_check(self, command: GraphNode, scope: Scope, ending: Result | NodeFinished) -> None:
        """The command runs again under a key of its own, which leaves its own result as it is."""
        if ending.status != "succeeded" or ending.changes or ending.move:
            return
        required = as_required(command, scope.in_worktree_step(), self._attempt.rendering)
        required.has_passed = True
        required.passed_on = ending.snapshot
        if isinstance(ending, NodeFinished):
            required.is_from_record = True
            first = self._attempt.history.records.latest.get(ending.key)
            again = self._attempt.history.records.latest.get(required.key)
            if first and again and again.order > first.order and again.event.status == "succeeded":
                required.passed_on = again.event.snapshot
        self._required.add(required)

    async def _execute(self, execution: NodeExecution, check: RequiredCheck, may_reuse: bool) -> None:
        assert isinstance(check.node.spec, RunNode)
        with execution.recording():
            if not (may_reuse and self._attempt.reuse.restore(execution)):
                check.has_passed = False
                async with self._preparing_worktree(execution, check) as end_mark:
                    await run_leaf(execution, check.node.spec, execution.scope, end_mark)
                check.has_passed = True
                check.passed_on = execution.result.snapshot
        execution.result.raise_unless_ended_well()

    def _preparing_worktree(
        self, execution: NodeExecution, check: RequiredCheck
    ) -> AbstractAsyncContextManager[Path | None]:
        """Returns what surrounds a check in a worktree. In the user's checkout, nothing is committed or moved."""
        worktree = check.scope.workplace.worktree
        manager = self._attempt.worktree_manager
        if manager and worktree and check.tree == worktree.folder:
            return manager.around_check(execution, worktree)
        return nullcontext()

    async def recheck_before(self, execution: NodeExecution, scope: Scope) -> None:
        """A leaf that is not idempotent, or that publishes, waits for all the checks.

        After a resume, the first command or request waits for those that passed in an earlier attempt, and later ones
        then need not.
        """
        node = execution.node
        required = self._required
        folder = scope.workplace.worktree_folder
        # Clean-up and error branches must run whatever state the files are in.
        if scope.mode.is_reaction or is_in_error_branch(node):
            return
        acts = required.has_any(folder) and is_act(node)
        if not (acts or folder in required.has_some_from_record):
            return
        tree = repository_of(self._attempt.rendering.own_scope(node, scope).workplace.cwd)
        in_its_tree = [check for check in required.of(folder) if check.tree == tree]
        from_record = [check for check in in_its_tree if check.is_from_record]
        if acts:
            await self.recheck(in_its_tree, scope)
        elif node.spec.kind in ("run", "http"):
            await self.recheck(from_record, scope)
        elif not node.spec.may_edit:
            return
        for check in from_record:
            check.is_from_record = False
        if not any(check.is_from_record for check in required.of(folder)):
            required.has_some_from_record.discard(folder)

    async def recheck(self, checks: list[RequiredCheck], scope: Scope) -> None:
        if not checks:
            return
        # Of the checks that run the same command in the same way, only the latest is needed.
        distinct = list({check.signature: check for check in checks}.values())
        async with self._required.locks[scope.workplace.worktree_folder]:
            for _ in range(_MOST_SWEEPS):
                if await self._sweep(distinct, scope):
                    return

    async def _sweep(self, checks: list[RequiredCheck], scope: Scope) -> bool:
        """Runs each check whose pass does not hold. Returns whether all held, so that none had to run."""
        snapshots: dict[str | None, Snapshot | None] = {}
        all_held = True
        failures: list[Failure] = []
        for check in checks:
            if check.tree not in snapshots:
                snapshots[check.tree] = await self._snapshot_of(check.tree)
            if not await self._pass_holds(check, snapshots[check.tree]):
                try:
                    await self._check_again(check, scope)
                except Failure as failure:
                    # A backlog must learn of each finished item that has been undone, as no later run would look.
                    if not _is_of_another_backlog_item(check, scope):
                        raise
                    failures.append(failure)
                snapshots.clear()
                all_held = False
        if failures:
            raise failures[0]
        return all_held

    async def _snapshot_of(self, tree: str | None) -> Snapshot | None:
        if tree:
            with suppress(GitError), file_errors():
                return await self._attempt.trees.snapshots.take(tree)
        return None

    async def _pass_holds(self, check: RequiredCheck, now: Snapshot | None) -> bool:
        if not check.has_passed:
            return False
        if check.tree is None:
            return True  # Outside git no change can be seen, so a check there runs once.
        if check.passed_on is None or now is None:
            return False
        try:
            changes = await self._attempt.trees.snapshots.changes(check.passed_on, now)
        except GitError:
            return False
        return all(self._attempt.trees.use[check.tree].is_by_product(change) for change in changes)

    async def _check_again(self, check: RequiredCheck, trigger: Scope) -> None:
        """Runs the check again for the work in `trigger`.

        A group around the check that has ended has undone its set-up, so that is put up and taken down again.
        """
        async with AsyncExitStack() as cleanups:
            for group in check.scope.groups:
                if group.has_ended:
                    scope = _scope_for_recheck(group.scope, trigger)
                    scope = replace(scope, mode=scope.mode.but(always_run=True, is_reaction=True))
                    cleanups.push_async_callback(self._take_down, group.node, scope)
                    await self._set_up(group.node, scope)
            execution = NodeExecution(
                self._attempt, check.node, _scope_for_recheck(check.scope, trigger), "node", check.node.spec.kind
            )
            if check.has_passed:
                execution.rerun_reason = "the files have changed"
            self._warn_if_it_is_a_plain_command(check.node)
            await self._execute(execution, check, may_reuse=False)

    def _warn_if_it_is_a_plain_command(self, node: GraphNode) -> None:
        """A command that only stands for a check may be a deployment, which nobody has said is safe to repeat."""
        if node.section == "check" or node.says_idempotent:
            return
        if not self._attempt.recorder.is_first_time("implied", node.id):
            return
        reason = f"{node.id} runs again on the changed files, as it stands for the `check` that its worktree lacks"
        self._attempt.warn(f"{reason}; to stop that, give the worktree a `check`, or {node.id} `idempotent: false`")

    async def _set_up(self, group: GraphNode, scope: Scope) -> None:
        for node in _unpaid_nodes(group, "nodes"):
            if node.spec.always_run:
                result = await run_node(self._attempt, node, scope)
                if result.unhandled:
                    raise result.unhandled

    async def _take_down(self, group: GraphNode, scope: Scope) -> None:
        """Runs the group's `finally`, whatever cancellation comes, but for the nodes that would act again."""
        nodes = [node for node in _unpaid_nodes(group, "finally") if not any(map(is_act, node.walk()))]
        scope = replace(scope, section="finally", mode=scope.mode.but(is_cleanup=True), failure_scope=FailureScope())

        async def run_each() -> None:
            for node in nodes:
                failure = (await run_node(self._attempt, node, scope)).unhandled
                if failure:
                    self._attempt.warn(f"clean-up failed: {failure.info.message}", failure.info.node, level="error")

        if not self._attempt.ending.skips_cleanup:
            await outlast_cancellation(self._attempt.ending.start_cleanup(run_each()))


def _is_of_another_backlog_item(check: RequiredCheck, scope: Scope) -> bool:
    items = check.scope.id_of(check.node).items
    return any(item.key is not None and item not in scope.steps for item in items)


def _scope_for_recheck(scope: Scope, trigger: Scope) -> Scope:
    """Returns `scope` with the timeouts of `trigger`, which waits for the check. Its results replace no others."""
    return replace(
        scope,
        parent=Parent(scope.parent.key),
        results=scope.results.new_child(),
        failure_scope=FailureScope(outer=trigger.failure_scope),
        stopwatches=trigger.stopwatches,
    )


def _unpaid_nodes(group: GraphNode, section: Section) -> list[GraphNode]:
    """Returns the nodes of that block which cost nothing and ask nobody, in the order of their needs."""
    nodes = in_order(group.block(section))
    return [node for node in nodes if not any(each.spec.calls_agent or each.spec.kind == "ask" for each in node.walk())]
