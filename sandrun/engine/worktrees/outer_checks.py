"""The checks outside a worktree that are to judge its work: those around it, and check nodes later in its group.

Such a check runs in its own tree, and sees the work only if that lands there. Otherwise it must pass in the worktree
before the work is delivered.
"""

from dataclasses import replace

from sandrun.engine.briefing import scope_inside
from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.trees import RequiredCheck, Trees, as_required, how_to_switch, wrong_branch
from sandrun.errors import GitError, TemplateError
from sandrun.execution_id import Item, spell_key
from sandrun.records.state import WorktreeRecord
from sandrun.workflow.graph import GraphNode


def outer_checks_of(node: GraphNode) -> list[GraphNode]:
    """Returns the checks outside the node's worktree that must judge its work."""
    return [check for check in node.judges if check.follows(node) and _must_judge(check, node)]


def _must_judge(check: GraphNode, node: GraphNode) -> bool:
    """Tells whether the check must judge the node's work.

    A check around the node must. A later one must only if it is a `check` node that always runs, and whose failure
    stops the run. The check of any other later node may be meant for that node's own work.
    """
    holder = check.parent
    assert holder
    if holder.encloses(node):
        return True
    return holder.spec.kind == "check" and holder.spec.when is None and holder.spec.on_error == "stop"


def required_inside(attempt: AttemptContext, node: GraphNode, inside: Scope, key: str | None) -> list[RequiredCheck]:
    """Returns the outer checks as they are to run in the worktree. `key` is that of the worktree's execution."""
    # Several worktrees may run one check at the same time, so each run of it is named after its worktree.
    step = Item.with_key(spell_key(node.id), index=0, label="")
    required = []
    for check in outer_checks_of(node):
        assert check.parent
        try:
            scope = scope_inside(check.parent, inside, attempt.rendering).moved_into(inside)
            # It runs the worktree's code, which must not get out of its sandbox that way.
            sandbox = inside.workplace.sandbox or scope.workplace.sandbox
            scope = replace(scope, steps=(*inside.steps, step), parent=Parent(key)).working_in(sandbox=sandbox)
            required.append(as_required(check, scope, attempt.rendering))
        except TemplateError as error:
            reason = f"{check.id} must pass in the worktree of {node.id}, before the later nodes have run"
            error.fill_in(hint=f"{reason}; if it is about one of those, put it on that node")
            raise
    return [check for check in required if check.tree == inside.workplace.worktree_folder]


async def has_passed_in_worktrees(trees: Trees, check: RequiredCheck) -> bool:
    """Tells whether an outer check may be skipped in its own tree.

    It may if it has passed in each worktree that it judges, and no work has reached its own tree.
    """
    judged = trees.worktrees.by_outer_check[check.key]
    if not check.tree:
        return False
    branch = await trees.git.branch_of(check.tree)
    if branch not in trees.own_branches:
        _require_branch_with_the_work(check, judged, branch)
    use = trees.use[check.tree]
    edited_in_own_tree = use.left_by_nodes.keys() - use.by_products.keys()
    if edited_in_own_tree:
        return False
    if any(record.is_merged and record.worktree.target == branch for record in trees.worktrees.by_folder.values()):
        return False
    return all(record.finished and check.node.id in record.finished.passed_checks for record in judged)


def _require_branch_with_the_work(check: RequiredCheck, judged: list[WorktreeRecord], branch: str | None) -> None:
    """If the user has switched branch since work landed in the checkout, the check would pass without seeing it."""
    for record in judged:
        assert record.finished
        tree = record.worktree.repository
        target = record.worktree.target
        if check.node.id in record.finished.awaited_checks and tree == check.tree and branch != target:
            hint = f"{how_to_switch(tree, target)}, then resume"
            raise GitError(wrong_branch(tree, branch, target), hint=hint, retryable=False)


def carry_over(attempt: AttemptContext, check: RequiredCheck, outer: Scope) -> None:
    """Requires a check of an inner worktree in the outer one, where its work has landed."""
    required = as_required(check.node, check.scope.moved_into(outer), attempt.rendering)
    required.has_passed = check.has_passed
    required.passed_on = check.passed_on
    if required.tree == outer.workplace.worktree_folder:
        attempt.trees.required_checks.add(required)
