"""The checks outside a worktree that are to judge its work: those around it, and check nodes later in its group.

Such a check runs in its own tree, and sees the work only if that lands there. Otherwise it must pass in the worktree
before the work is delivered.
"""

from dataclasses import replace

from sandrun.engine.briefing import scope_inside
from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Parent, Scope
from sandrun.engine.trees import RequiredCheck
from sandrun.errors import TemplateError
from sandrun.execution_id import Item, spell_key
from sandrun.workflow.graph import GraphNode


def outer_checks_of(node: GraphNode) -> list[GraphNode]:
    """`node` has the worktree."""
    return [check for check in node.judges if check.follows(node) and _is_about(check, node)]


def _is_about(check: GraphNode, node: GraphNode) -> bool:
    """The check of a later node may be about that node's own work, or may never be owed."""
    holder = check.parent
    assert holder
    if holder.encloses(node):
        return True
    return holder.spec.kind == "check" and holder.spec.when is None and holder.spec.on_error == "stop"


def required_inside(attempt: AttemptContext, node: GraphNode, inside: Scope, key: str | None) -> list[RequiredCheck]:
    """Returns the outer checks as they are to run in the worktree, whose execution has that key."""
    # Several worktrees may run one check at the same time, so each run of it is named after its worktree.
    step = Item.with_key(spell_key(node.id), index=0, label="")
    required = []
    for check in outer_checks_of(node):
        assert check.parent and attempt.checks
        try:
            scope = scope_inside(check.parent, inside, attempt.rendering).moved_into(inside)
            # It runs the worktree's code, which must not get out of its sandbox that way.
            sandbox = inside.workplace.sandbox or scope.workplace.sandbox
            scope = replace(scope, steps=(*inside.steps, step), parent=Parent(key)).working_in(sandbox=sandbox)
            required.append(attempt.checks.as_required(check, scope))
        except TemplateError as error:
            reason = f"{check.id} must pass in the worktree of {node.id}, before the later nodes have run"
            error.note(hint=f"{reason}; if it is about one of those, put it on that node")
            raise
    return [check for check in required if check.tree == inside.workplace.worktree_folder]
