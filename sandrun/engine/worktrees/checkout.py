"""Inspects the checkout that worktrees start from: what it must have, and how a new worktree would differ from it."""

from contextlib import suppress
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.errors import GitError, RepositoryError
from sandrun.event_values import Checkout, Worktree
from sandrun.git.calls import OLDEST_GIT, Git
from sandrun.git.copies import is_copy
from sandrun.git.hooks import Hooks, hook_variables
from sandrun.git.layout import repository_of
from sandrun.git.locks import exclusively
from sandrun.git.python_environments import python_variables
from sandrun.git.status import uncommitted
from sandrun.records.state import WorktreeRecords
from sandrun.text import some
from sandrun.workflow.graph import GraphNode
from sandrun.workflow.templates import is_template


async def check_start(git: Git, scope: Scope, known: WorktreeRecords) -> Checkout | None:
    """Returns the branch and commit of the run's own checkout, before any node moves it.

    It raises RepositoryError only for what is sure to fail a worktree later.
    """
    nodes = list(scope.file.loaded.graph.root.walk())
    first = next((node for node in nodes if node.spec.worktree), None)
    if first is None:
        return None
    assert first.spec.worktree
    is_sure = _is_sure_to_start_here(first, nodes)
    try:
        repository = require_repository(scope.workplace.cwd)
        checkout = known.checkouts.get(repository) or await read_checkout(git, repository)
        if is_sure:
            merge = first.spec.worktree.merge
            target = merge if isinstance(merge, str) else checkout.branch
            await require_ready(git, repository, bool(merge), target)
            if isinstance(merge, str) and not is_template(merge):
                await _require_branch(git, repository, merge.strip())
    except GitError as error:
        if not is_sure:
            return None
        raise RepositoryError(error.info.message) from None
    return checkout


def _is_sure_to_start_here(first: GraphNode, nodes: list[GraphNode]) -> bool:
    """Returns whether the first node with a worktree is sure to run, and to find the checkout as it is now."""
    may_be_skipped = any(each.spec.when or each.section == "branch" for each in first.lineage)
    may_run_elsewhere = any(each.spec.cwd or each.spec.env for each in first.lineage[1:-1])
    # An earlier command may yet make the repository or set the identity.
    follows_a_command = any(first.follows(node) for node in nodes if node.spec.script is not None)
    return not (may_be_skipped or may_run_elsewhere or follows_a_command)


def require_repository(folder: Path) -> str:
    repository = repository_of(folder)
    if repository is None:
        fix = "start the run in one, or make one with `git init` and a first commit"
        raise GitError(f"`worktree` needs a git repository, and {folder} is in none; {fix}", retryable=False)
    return repository


async def read_checkout(git: Git, repository: str) -> Checkout:
    commit = await git.commit_named(repository, "HEAD")
    if commit is None:
        raise GitError(f"`worktree` needs a commit to start from, and {repository} has none yet", retryable=False)
    return Checkout(repository, await git.branch_of(repository), commit)


async def require_ready(git: Git, repository: str, merges: bool, target: str | None) -> None:
    """Raises GitError if git could not commit or merge. Otherwise the work would be paid for, and only then fail."""
    for role in ("AUTHOR", "COMMITTER"):
        identity = await git.run(repository, "var", f"GIT_{role}_IDENT", access="read", may_exit=(0, 128))
        if identity.code:
            fix = "set `git config user.name` and `user.email`, or GIT_AUTHOR_* and GIT_COMMITTER_* (NAME and EMAIL)"
            raise GitError(f"git has no identity to commit the worktree's changes with; {fix}", retryable=False)
    if not merges:
        return
    if target is None:
        fix = "switch to a branch and start a new run, or leave `merge` out"
        raise GitError(
            f"`merge: true` has no branch to merge into: the run began on a detached HEAD; {fix}", retryable=False
        )
    version = await git.version()
    if version < OLDEST_GIT:
        wanted = ".".join(map(str, OLDEST_GIT))
        found = ".".join(map(str, version))
        raise GitError(f"`merge: true` needs git {wanted} or later, and this is {found}", retryable=False)


async def _require_branch(git: Git, repository: str, name: str) -> None:
    refs = (f"refs/heads/{name}", f"refs/remotes/*/{name}")
    found = await git.run(repository, "for-each-ref", "--count=1", *refs)
    if not found.text:
        raise GitError(f"`worktree.merge`: there is no branch `{name}` in {repository}", retryable=False)


async def worktree_variables(
    attempt: AttemptContext, git: Git, scope: Scope, worktree: Worktree, hooks: Hooks
) -> dict[str, str]:
    """Returns the variables that point git at the checkout's hooks, and Python at the worktree's code."""
    if attempt.confinement:
        if hooks.folder:
            attempt.confinement.hooks[Path(worktree.folder)] = hooks.folder
        # The user's own `git -c` settings may hold credentials, which a sandbox must not see.
        git_settings = ""
        # A declared variable may hold what a sandbox printed, so it does not choose the venv that is copied.
        python_env = scope.env.outer
    else:
        git_settings = scope.whole_env.get("GIT_CONFIG_PARAMETERS", "")
        python_env = scope.whole_env
    variables = hook_variables(hooks, worktree.folder, git_settings)
    python_files = await git.run(worktree.folder, "ls-files", "-z", "--recurse-submodules", "--", ":(glob)**/*.py")
    if python_files.data:
        variables |= python_variables(worktree, python_env)
    return variables


async def left_out_changes(attempt: AttemptContext, git: Git, worktree: Worktree, source: str) -> str | None:
    """Returns a warning that names the uncommitted changes in the tree `source`, if the worktree lacks any."""
    # Without the lock, a merge that is under way would look like uncommitted changes.
    async with exclusively(worktree.repository, git.seconds):
        changes = await uncommitted(git, source, untracked="normal")
    paths = []
    for _, path in changes:
        if not is_copy(worktree, path) and not _belongs_to_the_run(attempt, Path(source, path)):
            paths.append(path)
    if not paths:
        return None
    return f"the worktree leaves out the uncommitted changes in {source}: {some(paths)}"


def _belongs_to_the_run(attempt: AttemptContext, path: Path) -> bool:
    """Returns whether the path holds only the workflow, its prompts, its test cases or output, as with `2> log`."""
    with suppress(OSError):
        if path.is_dir():
            return not path.is_symlink() and all(_belongs_to_the_run(attempt, each) for each in path.iterdir())
        is_output = attempt.trees.snapshots.sorter.is_own_output(path.stat())
        return is_output or any(path.samefile(file) or _holds_cases_of(file, path) for file in attempt.loaded.files)
    return False


def _holds_cases_of(workflow: Path, path: Path) -> bool:
    names = (f"{workflow.stem}.test.yaml", f"{workflow.stem}.test.yml")
    return path.name in names and path.parent.samefile(workflow.parent)
