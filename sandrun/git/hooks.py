"""Makes the checkout's hooks run in a worktree.

git reads a relative `core.hooksPath` from each tree's own top, so a worktree may lack the hooks that it names. Those
within the tree are then copied, and git is pointed at those outside it.
"""

import asyncio
import os
import re
from dataclasses import dataclass
from pathlib import Path

from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.git.calls import Git, double_quoted
from sandrun.git.layout import layout_of
from sandrun.git.locks import own_folder
from sandrun.git.steps import worktree_step
from sandrun.process.loop import outlast_cancellation
from sandrun.text import digest

_FIRST_WITH_HOOK_COMMAND = (2, 36)


@dataclass(eq=False, repr=False)
class Hooks:
    """Where the checkout's hooks are."""

    copies: tuple[str, ...] = ()
    """A worktree needs these untracked files of a hooks folder within the tree, such as husky's."""
    folder: Path | None = None
    """This is the hooks folder, if it is no part of the tree."""
    is_relative: bool = False
    """This says that `folder` is set by a relative path, which leads elsewhere from a worktree."""
    in_tree: Path = Path()
    """If there is no `folder`, the hooks are at this path from each tree's top."""

    def has(self, name: str, tree: str) -> bool:
        folder = self.folder or Path(tree, self.in_tree)
        return os.access(folder / name, os.X_OK)


async def find_hooks(git: Git, repository: str) -> Hooks:
    answer = await git.config(repository, "--type=path", "--get-all", "-z", "core.hooksPath")
    configured = answer.fields[:-1]  # The last value is sandrun's own, which switches the hooks off.
    if not configured:
        return Hooks(folder=layout_of(repository).common / "hooks")
    path = Path(os.path.normpath(configured[-1]))
    if path.is_absolute():
        return Hooks(folder=path)
    if not path.parts:  # They are at the tree's top.
        return Hooks()
    folder = Path(repository, path)
    if path.parts[0] in ("..", ".git") or folder.resolve() != folder:
        return Hooks(folder=folder.resolve(), is_relative=True)
    needed = path
    if path.name == "_" and path.parent.parts:
        needed = path.parent  # husky's stubs run the scripts in the folder above.
    untracked = await git.run(repository, "ls-files", "-z", "--others", "--", f":(literal){needed}")
    return Hooks(copies=tuple(untracked.fields), in_tree=path)


def hook_variables(hooks: Hooks, tree: str, inherited: str) -> dict[str, str]:
    """Returns the variables that point git at the hooks, given the `inherited` value of GIT_CONFIG_PARAMETERS.

    They apply to this one tree, as a repository that a test makes must not get the hooks.
    """
    if not (hooks.is_relative and hooks.folder):
        return {}
    layout = layout_of(tree)
    quoted = double_quoted(hooks.folder)
    file = own_folder(layout.common) / f"hooks-{digest(quoted[1:-1])}.config"
    if not (file.exists() and file.stat().st_size):
        file.write_bytes(os.fsencode(f"[core]\nhooksPath = {quoted}\n"))
    git_folder_as_glob = re.sub(r"[*?\[\\]", r"\\\g<0>", str(layout.own))
    key = _single_quoted(f"includeIf.gitdir:{git_folder_as_glob}.path")
    value = _single_quoted(str(file))
    return {"GIT_CONFIG_PARAMETERS": f"{inherited} {key}={value}".lstrip()}


def _single_quoted(text: str) -> str:
    escaped = text.replace("'", "'\\''")
    return f"'{escaped}'"


async def run_pre_commit_hook(git: Git, worktree: Worktree, base: str) -> None:
    """Runs the hook over the branch's whole change. A hook judges what is staged, so HEAD is at `base` meanwhile."""
    if await git.version() < _FIRST_WITH_HOOK_COMMAND:
        return
    with worktree_step(git, worktree, detached_from=worktree.branch):
        try:
            await git.run(worktree.folder, "update-ref", "--no-deref", "HEAD", base, access="commit")
            await git.run(worktree.folder, "hook", "run", "--ignore-missing", "pre-commit", access="commit")
        except GitError as error:
            is_rejection = error.info.exit_code is not None and error.info.message.startswith("git hook")
            if not is_rejection:
                raise
            rejection = GitError(
                f"the pre-commit hook rejects the commits on {worktree.branch}",
                detail=error.info.detail,
                exit_code=error.info.exit_code,
                hint="correct the files in the worktree, then resume",
            )
            rejection.is_for_the_agent = True
            raise rejection from None
        finally:
            await outlast_cancellation(asyncio.ensure_future(reattach(git, worktree.folder, worktree.branch)))


async def reattach(git: Git, tree: str, branch: str) -> None:
    """Puts a detached HEAD back on its branch, and leaves the index and the files as they are."""
    await git.run(tree, "symbolic-ref", "HEAD", f"refs/heads/{branch}", access="commit", must_finish=True)
