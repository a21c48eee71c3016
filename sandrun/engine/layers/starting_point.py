"""The branch and commit that a run's worktrees start from, and what a repository must have for them to work."""

from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Checkout
from sandrun.git.calls import Git
from sandrun.git.layout import repository_of
from sandrun.git.merging import OLDEST_GIT
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.load import LoadedWorkflow
from sandrun.workflow.models import RunNode
from sandrun.workflow.options import WorktreeSettings


def require_repository(folder: Path) -> str:
    if (repository := repository_of(folder)) is None:
        fix = "start the run in one, or make one with `git init` and a first commit"
        raise GitError(f"`worktree` needs a git repository, and {folder} is in none; {fix}", retryable=False)
    return repository


async def look_at_checkout(git: Git, repository: str) -> Checkout:
    if (commit := await git.commit_named(repository, "HEAD")) is None:
        raise GitError(f"`worktree` needs a commit to start from, and {repository} has none yet", retryable=False)
    return Checkout(repository, await git.branch_of(repository), commit)


async def require_identity(git: Git, repository: str) -> None:
    """Asked before the work, which would otherwise be paid for and then fail at its commit."""
    for role in ("AUTHOR", "COMMITTER"):
        if (await git.run(repository, "var", f"GIT_{role}_IDENT", access="read", may_exit=(0, 128))).code:
            fix = "set `git config user.name` and `user.email`, or GIT_AUTHOR_* and GIT_COMMITTER_* (NAME and EMAIL)"
            raise GitError(f"git has no identity to commit the worktree's changes with; {fix}", retryable=False)


async def require_merging(git: Git, target: str | None) -> None:
    if target is None:
        fix = "switch to a branch and start a new run, or leave `merge` out"
        raise GitError(
            f"`merge: true` has no branch to merge into: the run began on a detached HEAD; {fix}", retryable=False
        )
    if (version := await git.version()) < OLDEST_GIT:
        wanted, found = (".".join(map(str, each)) for each in (OLDEST_GIT, version))
        raise GitError(f"`merge: true` needs git {wanted} or later, and this is {found}", retryable=False)


async def check_start(git: Git, loaded: LoadedWorkflow, known: dict[str, Checkout]) -> Checkout | None:
    """The run's own checkout, before any node moves it. Raises only what is sure to fail a worktree later."""
    wanted = [node for node in loaded.graph.nodes.values() if node.spec.worktree]
    commands = [node for node in loaded.graph.nodes.values() if isinstance(node.spec, RunNode)]
    sure = [loaded.workflow.worktree] if loaded.workflow.worktree else _sure(wanted, commands)
    try:
        repository = require_repository(Path.cwd())
        checkout = known.get(repository) or await look_at_checkout(git, repository)
    except GitError:
        if sure:
            raise
        return None
    if sure:
        await require_identity(git, repository)
    if any(settings and settings.merge for settings in sure):
        await require_merging(git, checkout.branch)
    return checkout


def _sure(wanted: list[GraphNode], commands: list[GraphNode]) -> list[WorktreeSettings]:
    """An earlier command may yet make the repository or set the identity, so only the first worktree is sure."""
    first = wanted[0]
    is_in_doubt = any(each.spec.when or each.section == "branch" for each in first.lineage)
    is_in_doubt |= any(each.spec.cwd or each.spec.env for each in first.lineage[:-1])
    assert first.spec.worktree
    return [] if is_in_doubt or any(map(first.follows, commands)) else [first.spec.worktree]
