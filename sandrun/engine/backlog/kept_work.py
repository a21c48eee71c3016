"""Lets a new run go on with an item where its last try stopped.

Each agent and command that succeeds is remembered, and a later run takes that result in place of the work. Checks and
`protect` are never remembered, so they judge the kept work like any other. It is thus "on trial": if it fails before an
agent has been called, the node that failed starts over, and the item has the try that it was due.

The edits of an item's agents are remembered too, however the call ended. They answer for those in every later run.
"""

import re
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from sandrun.engine.briefing import feedback_on
from sandrun.engine.definitions import is_act
from sandrun.engine.execution import NodeExecution
from sandrun.engine.history import edits_of
from sandrun.engine.results import NO_OUTPUT
from sandrun.engine.scope import Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.errors import AgentError, Failure
from sandrun.event_values import FileChange, HeadMove, combined
from sandrun.events import NodeFinished, WorkDiscarded
from sandrun.execution_id import ExecutionId, node_of
from sandrun.git.layout import repository_of
from sandrun.git.merging import Conflict
from sandrun.masking import MissingSecret
from sandrun.nodes.agent.spec import session_of
from sandrun.nodes.leaf import Facts
from sandrun.records.memory import FinishedLeaf, Progress
from sandrun.text import digest
from sandrun.workflow.graph import GraphNode

_HAND_FIX_OUTPUT = "Finished by hand."


class ItemLeaves:
    """Tells which of the agents and commands in one backlog's items are remembered."""

    def __init__(self, backlog: GraphNode) -> None:
        self._depth = len(backlog.lineage)
        self._nodes = list(backlog.walk())
        self._with_worktree = [node for node in self._nodes if node.spec.worktree]
        self.by_id = {node.id: node for node in self._nodes if self._is_remembered(node)}

    def _is_remembered(self, node: GraphNode) -> bool:
        if node.spec.kind not in ("agent", "run") or is_act(node):
            return False
        lineage = node.lineage[self._depth - 1 :]
        if any(each.spec.always_run for each in lineage) or any(each.section != "nodes" for each in lineage[1:]):
            return False
        if node.spec.kind == "run" and node.says_idempotent:
            return False
        if self.is_read(node, "stdout|stderr|messages"):  # These stay in the record of the run that made them.
            return False
        if any(each.spec.worktree for each in lineage) or any(map(node.follows, self._with_worktree)):
            return True
        # A command before the worktree may fetch the task or prepare the checkout, and costs nothing.
        return node.spec.calls_agent and any(each.follows(node) for each in self._with_worktree)

    @cached_property
    def _templates(self) -> str:
        return "\n".join(field.source for node in self._nodes for field in node.template_fields)

    def is_read(self, node: GraphNode, fields: str) -> bool:
        """Tells whether a template in the item names one of these fields of the node."""
        return bool(re.search(rf"\b{re.escape(node.name)}\W+({fields})\b", self._templates))

    def carrying_on(self, node: GraphNode) -> list[GraphNode]:
        """Returns the other agents that carry on this one's session."""
        found = []
        for other in self.by_id.values():
            session = session_of(other)
            if session and other is not node and other.graph.named[session.source] is node:
                found.append(other)
        return found


class KeptWork:
    """What one turn takes over from the item's earlier runs, and leaves for the later ones."""

    def __init__(self, leaves: ItemLeaves, progress: Progress, run_id: str) -> None:
        self.reused: set[str] = set()
        """The keys of the executions that were given an earlier run's result."""
        self._leaves = leaves
        self._progress = progress
        self._run_id = run_id
        self._folders_with_work: set[str] = set()
        self._running: dict[str, NodeExecution] = {}
        self._on_trial: dict[ExecutionId, str] = {}
        """The editing agents whose kept work has neither been delivered nor worked on, each with its worktree."""
        self._given: set[str] = set()
        """The same as `reused`, but by `_key_in_memory`, and a key stays when its leaf runs again."""
        self._recalled: set[str] = set()
        self._ended: set[str] = set()

    def take_over(self, folder: str, has_work: bool) -> None:
        """Notes that the run has taken over a worktree. The results from there are reused only if it `has_work`."""
        if has_work:
            self._folders_with_work.add(folder)

    def deliver(self, folder: str) -> None:
        """Forgets the results from a worktree whose work has been delivered."""
        self._forget(lambda _, leaf: leaf.worktree == folder)
        self._end_trial(folder)

    async def recall_edits(self, execution: NodeExecution, scope: Scope) -> None:
        """Counts the agent's edits from earlier runs that are still in the files as those of an earlier attempt."""
        attempt = execution.attempt
        key = _key_in_memory(execution.key)
        by_run = self._progress.edits.get(key, {})
        stored = [each for run, edits in by_run.items() if run != self._run_id for each in edits]
        if not stored or key in self._recalled or attempt.is_rehearsal:
            return
        self._recalled.add(key)
        tree = repository_of(attempt.rendering.own_scope(execution.node, scope).workplace.cwd)
        edits = combined(FileChange(**each) for each in stored if each["repository"] == tree)
        if not (tree and edits):
            return
        contents = await attempt.trees.snapshots.contents(await attempt.trees.snapshots.take(tree))
        edits = [each for each in edits if contents.get(each.path) == each.after]
        if not execution.node.protectors:
            # An uncommitted version was stored by the other run alone, so no diff can be made from it.
            edits = [each for each in edits if each.before in (None, each.committed)]
        attempt.history.effects.changes[execution.key][:0] = edits

    def restore(self, execution: NodeExecution, scope: Scope) -> bool:
        """Gives a leaf its result from an earlier run. Returns False if it must run, which outdates what follows it."""
        if execution.attempt.is_rehearsal:
            return False
        node = execution.node
        folder = scope.workplace.worktree_folder
        self._running[execution.key] = execution
        self.reused.discard(execution.key)
        leaf = self._reusable(execution, folder)
        if leaf and self._give(execution, scope, leaf):
            self.reused.add(execution.key)
            self._given.add(_key_in_memory(execution.key))
            return True
        is_outdated = self._progress.leaves.pop(_key_in_memory(execution.key), None) is not None
        if is_outdated or node.spec.is_editing_agent:
            self._forget_followers(execution, folder)
        if node.spec.is_editing_agent:
            self._end_trial(folder)
            if self._progress.edited_by_hand == folder:
                self._progress.edited_by_hand = None
        return False

    def _reusable(self, execution: NodeExecution, folder: str | None) -> FinishedLeaf | None:
        node = execution.node
        if folder and folder not in self._folders_with_work:
            return None
        leaf = self._progress.leaves.get(_key_in_memory(execution.key))
        if leaf and (leaf.run == self._run_id or leaf.worktree != folder):
            return None
        if folder and folder == self._progress.edited_by_hand and node.spec.is_editing_agent:
            return self._finished_by_hand(execution, leaf)
        if leaf is None or node.id not in self._leaves.by_id:
            return None
        if not leaf.is_editing and leaf.dependencies != _dependencies(execution):
            return None
        # A session stays with its run, so an agent that has yet to carry it on needs it made again.
        remembered = {node_of(key) for key in self._progress.leaves}
        if any(each.id not in remembered for each in self._leaves.carrying_on(node)):
            return None
        return leaf

    def _finished_by_hand(self, execution: NodeExecution, leaf: FinishedLeaf | None) -> FinishedLeaf | None:
        """Returns a result that lets a person's edit stand for an editing agent's work, or None if the agent must run.

        The edit stands in once for each agent, whether or not that agent had finished.
        """
        is_in_branch_or_finally = any(each.section != "nodes" for each in execution.node.lineage)
        if is_in_branch_or_finally or _key_in_memory(execution.key) in self._given:
            return None
        result: dict[str, Any] = {"output": _HAND_FIX_OUTPUT, "facts": {"agent": execution.node.spec.provider}}
        if leaf:
            result = leaf.result
        return FinishedLeaf(self._run_id, result | {"facts": result["facts"] | {"completed": True}}, is_editing=True)

    def _give(self, execution: NodeExecution, scope: Scope, leaf: FinishedLeaf) -> bool:
        """Makes the execution succeed with the remembered result. Returns False if a secret in that is missing."""
        attempt = execution.attempt
        try:
            saved = attempt.recorder.masker.unmask(leaf.result)
        except MissingSecret:
            return False
        result = execution.result
        execution.start()
        execution.succeed(saved.get("output", NO_OUTPUT))
        result.facts = Facts(**saved["facts"])
        result.changes = tuple(FileChange(**each) for each in leaf.changes)
        if leaf.move:
            result.move = HeadMove(**leaf.move)
        if leaf.is_editing and scope.workplace.worktree:
            self._begin_trial(execution, scope, scope.workplace.worktree.folder)
            note = "the work that is there is tried before another call is made"
        else:
            note = f"run {leaf.run} has done this, so it is not done again"
        attempt.warn(note, execution.path, level="info")
        return True

    def _begin_trial(self, execution: NodeExecution, scope: Scope, folder: str) -> None:
        """Puts the worktree's kept edits on trial, and counts them as made by this agent and the groups around it.

        They still count so if the agent starts over.
        """
        attempt = execution.attempt
        use = attempt.trees.use[folder]
        execution.result.tree = folder
        execution.result.changes = use.inherited_changes
        groups = [group.scope.parent.key for group in scope.groups if group.scope.workplace.worktree_folder == folder]
        for key in filter(None, [execution.key, *groups]):
            attempt.history.effects.changes[key][:0] = use.inherited_changes
        use.inherited_changes = ()
        self._on_trial[execution.id] = folder

    def _end_trial(self, folder: str | None) -> None:
        self._on_trial = {agent: place for agent, place in self._on_trial.items() if place != folder}

    def is_on_trial(self, execution: NodeExecution) -> bool:
        """Tells whether the execution has reused an editing agent's work, and has called no editing agent since."""
        inside = {node.id for node in execution.node.walk()}
        return any(agent.node in inside and agent.is_within(execution.scope.steps) for agent in self._on_trial)

    async def try_first(self, execution: NodeExecution, scope: Scope, work: Callable[[Scope], Awaitable[None]]) -> None:
        """Does a node's work, and starts it over if the kept work in it fails."""
        node = execution.node
        is_in_a_worktree = scope.workplace.worktree or node.spec.worktree or node.body.spec.worktree
        has_kept_work = self._progress.leaves or self._progress.edited_by_hand
        if not (is_in_a_worktree and has_kept_work):
            await work(scope)
            return

        def starts_over(failure: Failure) -> bool:
            return self.is_on_trial(execution) and self._may_be_the_works_fault(execution, failure)

        checks: list[RequiredCheck] = []
        loops = replace(scope.loops, checks_of_rounds=(*scope.loops.checks_of_rounds, checks))
        try:
            await work(replace(scope, failure_scope=scope.failure_scope.catching(starts_over), loops=loops))
        except Failure as failure:
            if not starts_over(failure):
                raise
            execution.attempt.trees.required_checks.release(checks)
            self._discard_results(execution)
            await work(replace(scope, feedback=feedback_on(failure.info)))

    def _may_be_the_works_fault(self, execution: NodeExecution, failure: Failure) -> bool:
        """Tells whether starting over without the kept results might mend the failure.

        A failed agent call or act is never made again, and only a loop puts a conflict in front of an agent.
        """
        error = failure.info
        if not (failure.catchable and error.is_items_fault):
            return False
        if error.type == AgentError.__name__ or isinstance(failure, Conflict):
            return False
        failed = execution.attempt.loaded.graph.nodes.get(node_of(error.node or ""))
        is_a_failed_act = failed and failed.spec.script and is_act(failed)
        return not (is_a_failed_act or self._progress.acts_under_way)

    def _discard_results(self, execution: NodeExecution) -> None:
        attempt = execution.attempt
        inside = {node.id for node in execution.node.walk()}
        ended = map(ExecutionId.parse, sorted(self._ended))
        keys = [each.key for each in ended if each.node in inside and each.is_within(execution.scope.steps)]
        event = WorkDiscarded(keys=keys, message=f"the kept work has failed, so {execution.id.name} starts over")
        attempt.recorder.emit(event)
        attempt.history.apply(event)
        execution.start_over()

    def discard(self, keys: list[str]) -> None:
        """Forgets the results of these executions, so that an agent that changed nothing is called again."""
        for key in keys:
            self._progress.leaves.pop(_key_in_memory(key), None)

    def remember(self, ended: NodeFinished, saved: Callable[[NodeFinished], dict[str, Any]]) -> bool:
        """Keeps a leaf's edits and result for later runs. Returns whether the memory may have changed.

        `saved` gives what a later run's templates may read of a node.
        """
        self._ended.add(ended.key)
        execution = self._running.pop(ended.key, None)
        if execution is None:
            return False
        node = execution.node
        key = _key_in_memory(ended.key)
        if node.spec.calls_agent and ended.changes:
            edits = self._progress.edits.setdefault(key, {}).setdefault(self._run_id, [])
            edits += map(asdict, ended.changes)
        folder = execution.scope.workplace.worktree_folder
        # What was done to the checkout may be gone by the next run.
        has_changed_the_checkout = not folder and (ended.move or edits_of(ended.kind, ended.changes))
        if ended.status != "succeeded" or node.id not in self._leaves.by_id or has_changed_the_checkout:
            return True
        leaf = FinishedLeaf(self._run_id, {}, folder, _dependencies(execution))
        leaf.is_editing = bool(folder) and node.spec.is_editing_agent
        if node.spec.kind == "run":
            leaf.changes = list(map(asdict, ended.changes))
            leaf.move = asdict(ended.move) if ended.move else None
            if ended.output_file:  # A long log would be written again with each change to the item.
                ended = replace(ended, has_output=False, output_file=None)
        leaf.result = saved(ended)
        if "output" in leaf.result or not self._leaves.is_read(node, "output"):
            self._progress.leaves[key] = leaf
        return True

    def _forget_followers(self, execution: NodeExecution, folder: str | None) -> None:
        """Forgets the results of the leaves that follow this one, which is about to run in the worktree `folder`.

        An editing agent's result is outdated only by another agent that edits the same worktree.
        """
        nodes = execution.attempt.loaded.graph.nodes

        def is_outdated(follower: ExecutionId, leaf: FinishedLeaf) -> bool:
            if leaf.is_editing and not (leaf.worktree == folder and execution.node.spec.is_editing_agent):
                return False
            is_in_another_item = follower.first_differing_steps(execution.id.without_rounds) is not None
            return follower.node in nodes and nodes[follower.node].follows(execution.node) and not is_in_another_item

        self._forget(is_outdated)

    def _forget(self, is_outdated: Callable[[ExecutionId, FinishedLeaf], bool]) -> None:
        leaves = self._progress.leaves
        self._progress.leaves = {
            key: leaf for key, leaf in leaves.items() if not is_outdated(ExecutionId.parse(key), leaf)
        }


def _key_in_memory(key: str) -> str:
    """Returns the key without rounds. Only a leaf's latest round is remembered, and stands for the next run's first."""
    return ExecutionId.parse(key).without_rounds.key


def _dependencies(execution: NodeExecution) -> str:
    """Digests the execution's dependencies, without its stamps and its folder, which mean nothing to another run."""
    dependencies = execution.dependencies(in_full=False)
    return digest(sorted(each for each in dependencies.items() if each[0] not in ("needs", "cwd", "passed_cwd")))
