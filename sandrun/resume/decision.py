"""Decides whether a resume reuses each recorded execution, checks again, runs it again, or refuses.

What succeeded is reused. It runs again only for one of these reasons, which its verdict states:

1. `--from` names it or something before it.
2. What it was given has changed, or work that it needs is done anew.
3. Its work is lost.
4. It is a check that has not seen the present files, or it says that it may always run.

Finished work is final, so rules 2 and 3 do not reach it. In a tree that was changed from outside, a plain command
may have been a test, a build or a deployment. sandrun does not guess which: unless the workflow says, it refuses.

Nothing here touches git, the disk or the clock. `facts.py` gathers the facts, and `plan.py` applies the verdicts.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Literal

from sandrun.engine.definitions import is_act
from sandrun.engine.history import History, Record, edits_of
from sandrun.execution_id import ExecutionId, InWorktree, Item, Round, Step
from sandrun.records.state import WorktreeRecords
from sandrun.workflow.graph import GraphNode

Action = Literal["reuse", "check again", "run again", "refuse"]
Ending = Literal["succeeded", "handled", "unfinished"]
Files = Literal["unchanged", "changed", "changed since format 1"]
Folder = Literal["there", "remade", "removed"]
"""This says whether a tree still has the files that git ignores, such as installed packages.

A remade folder has lost them. A finished worktree's folder was removed, and is remade only if something must run in it.
"""
NOT_SET_UP_AGAIN = "its tree is new, but it does not say `idempotent: true`"


class Outlasts(Flag):
    """These flags name the changes that do not make a result run again."""

    NOTHING = 0
    NEW_INPUTS = auto()
    """The execution's prompt, command or schema has changed, or a value that it reads."""
    NEW_NEEDS = auto()
    """Work before it is done again."""
    LOST_WORK = auto()
    """The execution's edits, its commit or its files are gone."""
    OUTSIDE_CHANGES = auto()
    """The execution's tree has changed in any other way."""


_CHANGES_TO_THE_WORKFLOW = Outlasts.NEW_INPUTS | Outlasts.NEW_NEEDS


class Finality:
    """Finished work is final. This works out which changes each finished item, round or worktree outlasts."""

    def __init__(self, history: History, nodes: Mapping[str, GraphNode], worktrees: WorktreeRecords) -> None:
        self._history = history
        self._nodes = nodes
        self._finished_worktrees = {each.opened.key for each in worktrees.by_folder.values() if each.finished}
        self._known: dict[Record, Outlasts] = {}

    def of(self, key: str) -> Outlasts:
        """Returns the changes that the execution outlasts, which include all that those around it outlast."""
        outlasts = Outlasts.NOTHING
        for each in (key, *self._history.executions.around(key)):
            record = self._history.records.last_resolved.get(each)
            if record:
                outlasts |= self.of_record(record)
        return outlasts

    def of_record(self, record: Record) -> Outlasts:
        if record.event.role not in ("item", "round") and not self._is_finished_worktree(record):
            return Outlasts.NOTHING
        if record not in self._known:
            self._known[record] = self._work_out(record)
        return self._known[record]

    def _work_out(self, record: Record) -> Outlasts:
        if self._is_finished_worktree(record):
            return ~Outlasts.NOTHING
        if record.event.role == "item" and record.event.status == "succeeded" and record.id.items[-1].key:
            return ~Outlasts.NOTHING  # A backlog's item is never taken again.
        inside = list(record.walk())
        has_committed = any(each.event.commits or each.event.move for each in inside)
        has_edited = has_committed or any(edits_of(each.event.kind, each.event.changes) for each in inside)
        if record.event.role == "round":
            if has_committed:
                return _CHANGES_TO_THE_WORKFLOW | Outlasts.LOST_WORK
            # A round that only judged, as a review does, has not seen work that is done anew.
            return _CHANGES_TO_THE_WORKFLOW if has_edited else Outlasts.NEW_INPUTS
        if record.event.status == "succeeded" and any(map(self._is_finished_worktree, inside)):
            return _CHANGES_TO_THE_WORKFLOW | Outlasts.OUTSIDE_CHANGES
        has_made_files = any(each.event.changes for each in inside if each.event.section != "check")
        if record.event.status == "succeeded" and (has_edited or has_made_files):
            return _CHANGES_TO_THE_WORKFLOW
        return _CHANGES_TO_THE_WORKFLOW if any(map(self._has_acted, inside)) else Outlasts.NOTHING

    def _is_finished_worktree(self, record: Record) -> bool:
        return record.event.status == "succeeded" and record.event.key in self._finished_worktrees

    def _has_acted(self, record: Record) -> bool:
        node = self._nodes.get(record.event.node)
        return node is not None and record.event.key in self._history.acts and is_act(node)


@dataclass(eq=False, repr=False, kw_only=True)
class Work:
    """This holds what is known of one execution of an earlier attempt."""

    id: ExecutionId
    path: str
    node: GraphNode
    is_leaf: bool = True
    is_check: bool = False
    ending: Ending = "succeeded"
    outlasts: Outlasts = Outlasts.NOTHING
    new_input: str | None = None
    """This says which of its dependencies has changed, if one has."""
    is_reached: bool = True
    """This is false if something before it must run first."""
    loss: str | None = None
    """This says what part of its work is gone, if any is."""
    second_try: str | None = None
    """This says why its handled failure is tried again, if it is."""
    stale: str | None = None
    """This says why a passed check, or the answer to a question, no longer counts."""
    tree: str | None = None
    files: Files = "unchanged"
    folder: Folder = "there"
    always_runs: bool = False
    may_have_judged: bool = False
    """The work may have been a test: a command, or an agent that steers the run, with no editing agent after it."""
    has_acted: bool = False
    must_act_once: bool = False
    publishes: bool = False
    """The node's script posts, pushes or publishes, and the node does not say whether it is idempotent."""


@dataclass(eq=False, repr=False, kw_only=True)
class Request:
    """This holds what the command line asks of a resume."""

    start: str | None = None
    """This is the argument of `--from`."""
    from_node: GraphNode | None = None
    from_executions: Sequence[ExecutionId] = ()
    """These are the node's items or rounds that `--from` names. If there are none, it names them all."""
    accepts_changes: bool = False
    forces: bool = False


@dataclass(eq=False, repr=False)
class Verdict:
    """What a resume does with one execution, and why."""

    action: Action
    reason: str
    record: Literal["keep", "outdate", "discard"] = "keep"
    """With `outdate`, the nodes after it can still be reused. With `discard`, they run again too."""
    lifted_by: str | None = None
    """This flag lets the user go on despite a refusal."""


@dataclass(eq=False, repr=False)
class ResumeFacts:
    """All that the decision knows of a run's earlier attempts."""

    works: Sequence[Work]
    nodes: Mapping[str, GraphNode] = field(default_factory=dict)


def decide(facts: ResumeFacts, request: Request) -> dict[Work, Verdict]:
    """Returns a verdict for each execution."""
    asked_for = _asked_for(facts, request)
    lost = Predecessors(facts.nodes, (work.id for work in facts.works if _is_lost(work)))
    tried_again = Predecessors(facts.nodes, (work.id for work in facts.works if work.second_try))
    verdicts = {}
    for work in facts.works:
        follows_a_loss = lost.precede(work.id)
        if work in asked_for:
            verdict = Verdict("run again", "--from asks for it", "discard")
        else:
            verdict = _verdict(work, request, follows_a_loss or tried_again.precede(work.id))
        if verdict.action == "run again":
            is_for_a_loss = work not in asked_for and (follows_a_loss or _is_lost(work))
            verdict = _refusal_to_repeat(work, request, is_for_a_loss) or verdict
        verdicts[work] = verdict
    # Only now is it known which removed worktrees must be made again, and so may need their set-up repeated.
    trees_in_use = {work.tree for work, verdict in verdicts.items() if verdict.action != "reuse"}
    for work, verdict in verdicts.items():
        is_remade = work.folder == "remade" or (work.folder == "removed" and work.tree in trees_in_use)
        if is_remade and verdict.action == "reuse":
            verdicts[work] = _verdict_in_a_new_tree(work)
    return verdicts


def _asked_for(facts: ResumeFacts, request: Request) -> set[Work]:
    """Returns the executions that `--from` names, and all that come after them."""
    start = request.from_node
    if start is None:
        return set()
    named = [work for work in facts.works if start in work.node.lineage and _is_within(work, request.from_executions)]
    earlier = Predecessors(facts.nodes, request.from_executions or (work.id for work in named))
    followers = [work for work in facts.works if earlier.precede(work.id)]
    if not request.from_executions:  # The node itself may never have run.
        followers += [work for work in facts.works if work.node.follows(start)]
    return {*named, *followers}


def _is_within(work: Work, executions: Iterable[ExecutionId]) -> bool:
    return not executions or any(work.id.is_within(each.steps) for each in executions)


def _is_lost(work: Work) -> bool:
    return bool(work.loss) and Outlasts.LOST_WORK not in work.outlasts


def _verdict(work: Work, request: Request, follows_new_work: bool) -> Verdict:
    """Returns the verdict of the first rule that applies."""
    is_check = work.is_check
    repeat: Action = "check again" if is_check else "run again"
    if work.stale and is_check:
        return Verdict("check again", work.stale)
    if work.stale:
        return Verdict("run again", work.stale, "outdate")
    if work.second_try:
        return Verdict(repeat, work.second_try, "outdate")
    if work.ending == "unfinished":
        return Verdict(repeat, "it has not succeeded yet")
    if work.files == "changed since format 1" and work.is_leaf and not request.accepts_changes:
        return Verdict("refuse", "was recorded by an earlier release, which noted less", lifted_by="--accept-changes")
    if _is_lost(work):
        return Verdict("run again", str(work.loss), "discard")
    if work.always_runs:
        return Verdict("run again", "it has `always_run`")
    if work.new_input:
        return Verdict("run again", work.new_input)
    if (follows_new_work or not work.is_reached) and Outlasts.NEW_NEEDS not in work.outlasts:
        return Verdict(repeat, "something before it runs again")
    if is_check and work.ending == "handled":
        return Verdict("reuse", "its failure was handled")
    if is_check:
        return Verdict("reuse", "its result holds for the present files")
    return _verdict_on_its_tree(work, request)


def _verdict_on_its_tree(work: Work, request: Request) -> Verdict:
    """Decides whether a change to its tree affects work that nothing else makes run again."""
    if work.files != "changed" or Outlasts.OUTSIDE_CHANGES in work.outlasts:
        if work.outlasts:
            return Verdict("reuse", "finished work is final")
        if work.ending == "succeeded":
            return Verdict("reuse", "it succeeded")
        return Verdict("reuse", "its failure was handled")
    if work.may_have_judged and work.node.says_idempotent:
        return Verdict("run again", "the files have changed, and it says `idempotent: true`", "outdate")
    if work.may_have_judged and work.ending == "succeeded" and work.node.spec.idempotent:
        if request.accepts_changes:
            return Verdict("reuse", "--accept-changes says so")
        return Verdict("refuse", "has not seen these files", lifted_by="--accept-changes")
    return Verdict("reuse", "the change to the files does not undo it")


def _verdict_in_a_new_tree(work: Work) -> Verdict:
    """Decides whether a command that may have been set-up runs again, as its tree has lost git's ignored files."""
    if work.node.says_idempotent:
        return Verdict("run again", "its tree is new, and it says `idempotent: true`", "outdate")
    return Verdict("reuse", NOT_SET_UP_AGAIN)


def _refusal_to_repeat(work: Work, request: Request, is_for_a_loss: bool) -> Verdict | None:
    """Returns a refusal if running the work again would repeat an act without the user's consent."""
    if work.has_acted and work.must_act_once and not request.forces:
        return Verdict("refuse", "may have acted already and is not idempotent", lifted_by="--force")
    is_unasked = is_for_a_loss and not (request.accepts_changes or work.always_runs)
    if work.publishes and work.ending == "succeeded" and is_unasked:
        return Verdict("refuse", "has acted already, and would again, as work is gone", lifted_by="--accept-changes")
    return None


@dataclass(eq=False, repr=False)
class BranchChoice:
    """This is the last change of branch that a node made in a tree."""

    node: str
    old_branch: str | None
    branch: str | None
    is_reused: bool


def is_on_wrong_branch(now: str | None, left: str | None, choice: BranchChoice | None) -> bool:
    """Tells whether someone has moved the tree off the run's branch.

    `left` is the branch that the last attempt left the tree on. None is a detached HEAD, as a CI job may have.
    """
    if now == left:
        return False
    if choice is None:
        return now is not None
    return now != choice.branch and (choice.is_reused or now != choice.old_branch)


Steps = tuple[Step, ...]


class Predecessors:
    """Indexes some executions, so that it is quick to tell whether another comes after any of them."""

    def __init__(self, nodes: Mapping[str, GraphNode], executions: Iterable[ExecutionId]) -> None:
        self._nodes = nodes
        self._by_node: dict[GraphNode, list[Steps]] = defaultdict(list)
        for each in executions:
            self._by_node[nodes[each.node]].append(_items_and_rounds(each))
        self._by_item: dict[tuple[GraphNode, int], dict[Step | None, set[Steps]]] = {}

    def precede(self, execution: ExecutionId) -> bool:
        """Tells whether any of the indexed executions comes before `execution`."""
        node = self._nodes[execution.node]
        steps = _items_and_rounds(execution)
        for earlier in self._by_node:
            shared = steps[: _loops_around_both(node, earlier)]
            for other in self._in_the_same_item(earlier, shared):
                if _comes_after(node, shared, earlier, other):
                    return True
        return False

    def _in_the_same_item(self, node: GraphNode, shared: Steps) -> set[Steps]:
        """Returns the steps of the node's indexed executions in the first item of `shared`, cut to its length."""
        depth = len(shared)
        if (node, depth) not in self._by_item:
            by_item: dict[Step | None, set[Steps]] = defaultdict(set)
            for steps in self._by_node[node]:
                outer_steps = steps[:depth]
                by_item[_first_item(outer_steps)].add(outer_steps)
            self._by_item[node, depth] = by_item
        return self._by_item[node, depth][_first_item(shared)]


def _comes_after(node: GraphNode, steps: Steps, other_node: GraphNode, other_steps: Steps) -> bool:
    for mine, theirs in zip(steps, other_steps, strict=False):
        if mine != theirs:
            return isinstance(mine, Round) and isinstance(theirs, Round) and mine.number > theirs.number
    return node.follows(other_node)


def _items_and_rounds(execution: ExecutionId) -> Steps:
    return tuple(step for step in execution.steps if not isinstance(step, InWorktree))


def _first_item(steps: Steps) -> Step | None:
    return next((step for step in steps if isinstance(step, Item)), None)


def _loops_around_both(one: GraphNode, other: GraphNode) -> int:
    """Counts the loops that both nodes are in. An error branch is inside a `for_each` but outside a `repeat`."""
    count = 0
    for mine, theirs in zip(one.lineage, other.lineage, strict=False):
        if mine is not theirs:
            break
        if mine.spec.for_each is not None:
            count += 1
        if mine.spec.repeat and mine.encloses(one) and mine.encloses(other):
            count += 1
    return count
