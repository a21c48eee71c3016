"""The checkout that worktrees start from: what it must have, and where a new worktree would differ from it."""

from contextlib import suppress
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import GitError, RepositoryError
from sandrun.events import Checkout, Worktree
from sandrun.git.calls import OLDEST_GIT, Git
from sandrun.git.copies import is_copy
from sandrun.git.hooks import Hooks, hook_variables
from sandrun.git.layout import repository_of
from sandrun.git.locks import exclusively
from sandrun.git.python_environments import python_variables
from sandrun.git.status import uncommitted
from sandrun.records.worktrees import WorktreeRecords
from sandrun.text import some
from sandrun.workflow.templates import is_template


def require_repository(folder: Path) -> str:
    if (repository := repository_of(folder)) is None:
        fix = "start the run in one, or make one with `git init` and a first commit"
        raise GitError(f"`worktree` needs a git repository, and {folder} is in none; {fix}", retryable=False)
    return repository


async def read_checkout(git: Git, repository: str) -> Checkout:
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
        checkout = known.checkouts.get(repository) or await read_checkout(git, repository)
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


async def worktree_variables(
    attempt: AttemptContext, git: Git, scope: Scope, worktree: Worktree, hooks: Hooks
) -> dict[str, str]:
    """They point git at the checkout's hooks, and Python at the worktree's code."""
    if attempt.confinement and hooks.folder:
        attempt.confinement.hooks[Path(worktree.folder)] = hooks.folder
    env = scope.whole_env
    # The user's own `git -c` settings may hold credentials, which a sandbox must not see.
    settings = "" if attempt.confinement else env.get("GIT_CONFIG_PARAMETERS", "")
    variables = hook_variables(hooks, worktree.folder, settings)
    if (await git.run(worktree.folder, "ls-files", "-z", "--recurse-submodules", "--", ":(glob)**/*.py")).data:
        # A declared variable may hold what a sandbox printed, so it does not choose the venv that is copied.
        variables |= python_variables(worktree, scope.env.outer if attempt.confinement else env)
    return variables


async def left_out_changes(attempt: AttemptContext, git: Git, worktree: Worktree, source: str) -> str | None:
    """Says which uncommitted changes in the tree `source` the worktree lacks."""
    async with exclusively(worktree.repository, git.seconds):  # Or a merge that is under way would look like some.
        changes = await uncommitted(git, source, untracked="normal")
    paths = [
        path for _, path in changes if not is_copy(worktree, path) and not _is_the_runs(attempt, Path(source, path))
    ]
    return f"the worktree leaves out the uncommitted changes in {source}: {some(paths)}" if paths else None


def _is_the_runs(attempt: AttemptContext, path: Path) -> bool:
    """The workflow and its prompts, or where the output goes, as in `2> run.log`."""
    if path.is_dir():
        return all(_is_the_runs(attempt, each) for each in path.iterdir()) if not path.is_symlink() else False
    with suppress(OSError):
        return attempt.snapshots.sorter.is_own_output(path.stat()) or any(map(path.samefile, attempt.loaded.files))
    return False
