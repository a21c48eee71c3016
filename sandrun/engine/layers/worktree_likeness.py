"""Where a new worktree would differ from the checkout: what makes up for that, and what is only said."""

from contextlib import suppress
from pathlib import Path

from sandrun.engine.context import AttemptContext
from sandrun.engine.scope import Scope
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.committing import uncommitted
from sandrun.git.copies import is_copy
from sandrun.git.hooks import Hooks, hook_variables
from sandrun.git.locks import exclusively
from sandrun.git.python_environments import python_variables
from sandrun.text import some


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
        variables |= python_variables(worktree, scope.outer_env if attempt.confinement else env)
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
