"""The branch and commit that a run's worktrees start from, and what a repository must have for them to work."""

from pathlib import Path

from sandrun.engine.scope import Scope
from sandrun.errors import GitError, RepositoryError
from sandrun.events import Checkout
from sandrun.git.calls import OLDEST_GIT, Git
from sandrun.git.layout import repository_of
from sandrun.records.worktrees import WorktreeRecords
from sandrun.workflow.templates import is_template


def require_repository(folder: Path) -> str:
    if (repository := repository_of(folder)) is None:
        fix = "start the run in one, or make one with `git init` and a first commit"
        raise GitError(f"`worktree` needs a git repository, and {folder} is in none; {fix}", retryable=False)
    return repository


async def look_at_checkout(git: Git, repository: str) -> Checkout:
    if (commit := await git.commit_named(repository, "HEAD")) is None:
        raise GitError(f"`worktree` needs a commit to start from, and {repository} has none yet", retryable=False)
    return Checkout(repository, await git.branch_of(repository), commit)


async def require_ready(git: Git, repository: str, merges: bool, target: str | None) -> None:
    """Asked before the work, which would otherwise be paid for and then fail at its commit or merge."""
    for role in ("AUTHOR", "COMMITTER"):
        if (await git.run(repository, "var", f"GIT_{role}_IDENT", access="read", may_exit=(0, 128))).code:
            fix = "set `git config user.name` and `user.email`, or GIT_AUTHOR_* and GIT_COMMITTER_* (NAME and EMAIL)"
            raise GitError(f"git has no identity to commit the worktree's changes with; {fix}", retryable=False)
    if merges and target is None:
        fix = "switch to a branch and start a new run, or leave `merge` out"
        raise GitError(
            f"`merge: true` has no branch to merge into: the run began on a detached HEAD; {fix}", retryable=False
        )
    if merges and (version := await git.version()) < OLDEST_GIT:
        wanted, found = (".".join(map(str, each)) for each in (OLDEST_GIT, version))
        raise GitError(f"`merge: true` needs git {wanted} or later, and this is {found}", retryable=False)


async def _require_branch(git: Git, repository: str, name: str) -> None:
    refs = (f"refs/heads/{name}", f"refs/remotes/*/{name}")
    if not (await git.run(repository, "for-each-ref", "--count=1", *refs)).text:
        raise GitError(f"`worktree.merge`: there is no branch `{name}` in {repository}", retryable=False)


async def check_start(git: Git, scope: Scope, known: WorktreeRecords) -> Checkout | None:
    """The run's own checkout, before any node moves it. Refuses only what is sure to fail a worktree later."""
    nodes = list(scope.file.loaded.graph.root.walk())
    first = next((node for node in nodes if node.spec.worktree), nodes[0])
    if first.spec.worktree is None:
        return None
    # An earlier command may yet make the repository or set the identity, so only the first worktree can be sure.
    is_in_doubt = any(each.spec.when or each.section == "branch" for each in first.lineage)
    is_in_doubt |= any(each.spec.cwd or each.spec.env for each in first.lineage[1:-1])
    is_in_doubt |= any(first.follows(node) for node in nodes if node.spec.script is not None)
    try:
        repository = require_repository(scope.cwd)
        checkout = known.checkouts.get(repository) or await look_at_checkout(git, repository)
        if not is_in_doubt:
            merge = first.spec.worktree.merge
            await require_ready(git, repository, bool(merge), merge if isinstance(merge, str) else checkout.branch)
            if isinstance(merge, str) and not is_template(merge):
                await _require_branch(git, repository, merge.strip())
    except GitError as error:
        if is_in_doubt:
            return None
        raise RepositoryError(error.info.message) from None
    return checkout
