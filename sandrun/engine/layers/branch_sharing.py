"""Who in a run may have a named branch after whom: a later round or node goes on with it, another item never."""

from sandrun.engine.context import AttemptContext
from sandrun.errors import GitError
from sandrun.execution_id import ExecutionId, Item, with_labels
from sandrun.workflow.graph import GraphNode


def are_fellow_items(path: str, other: str) -> bool:
    """Whether two executions of one node first differ in the item of a `for_each`, and not in a round."""
    ours, theirs = ExecutionId.parse(path), ExecutionId.parse(other)
    return ours.node == theirs.node and isinstance((ours.parting(theirs) or (None,))[0], Item)


def claim_branch(attempt: AttemptContext, node: GraphNode, path: str, repo: str, branch: str, folder: str) -> None:
    """git refuses a shared branch only while both are at work, so that the outcome would depend on their timing."""
    node = attempt.loaded.graph.nodes[node.id]
    users = [attempt.branch_users.get((repo, branch, node))]
    # An item that a resume reuses never comes here.
    if (record := attempt.worktrees.by_branch.get((repo, branch))) and record.worktree.folder != folder:
        users.append(record.opened.path)
    if other := next((each for each in users if each and are_fellow_items(path, each)), None):
        fix = "put `{{ index }}` or something else of the item's own in `worktree.branch`"
        name = record.opened.name if record and record.opened.path == other else None
        name = name or with_labels(other, attempt.recorder.labels.get(other, ()))
        raise GitError(f"{name} has the branch {branch} too; {fix}", retryable=False)
    attempt.branch_users[repo, branch, node] = path


def folder_to_take_over(attempt: AttemptContext, node: GraphNode, path: str, repo: str, branch: str) -> str | None:
    """The worktree that an earlier round or node left on the branch, with its uncommitted work."""
    record = attempt.worktrees.by_branch.get((repo, branch))
    if record is None or not (other := record.opened.path):
        return None
    if other == path:
        return record.worktree.folder
    node, earlier = attempt.loaded.graph.nodes[node.id], attempt.loaded.graph.nodes.get(ExecutionId.parse(other).node)
    is_over = not are_fellow_items(path, other) if earlier is node else earlier and node.follows(earlier)
    return record.worktree.folder if record.is_kept and is_over else None
