"""Makes the checkout's hooks run in a worktree. git reads a relative `core.hooksPath` from each tree's own top."""

import asyncio
import os
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.git.locks import own_folder
from sandrun.git.step_notes import noted_in_worktree
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.shield import outlast_cancellation
from sandrun.text import digest

_FIRST_WITH_HOOK_COMMAND = (2, 36)


@light_dataclass
class Hooks:
    """Where the checkout's hooks are."""

    copies: tuple[str, ...] = ()
    """Untracked files of a hooks folder within the tree, such as husky's."""
    folder: Path | None = None
    """A hooks folder that is no part of the tree."""
    is_relative: bool = False
    in_tree: Path = Path()
    """Where they are from each tree's top, if there is no `folder`."""

    def has(self, name: str, tree: str) -> bool:
        return os.access((self.folder or tree / self.in_tree) / name, os.X_OK)


async def find_hooks(git: Git, repository: str) -> Hooks:
    answer = await git.config(repository, "--type=path", "--get-all", "-z", "core.hooksPath")
    configured = answer.fields[:-1]  # The last is ours, which switches the hooks off.
    if not configured:
        return Hooks(folder=layout_of(repository).common / "hooks")
    top, path = Path(repository), Path(os.path.normpath(configured[-1]))
    if path.is_absolute():
        return Hooks(folder=path)
    if not path.parts:
        return Hooks()
    if path.parts[0] in ("..", ".git") or (top / path).resolve() != top / path:
        return Hooks(folder=(top / path).resolve(), is_relative=True)
    # husky's stubs run the scripts in the folder above.
    whole = path.parent if path.name == "_" and path.parent.parts else path
    untracked = await git.run(repository, "ls-files", "-z", "--others", "--", f":(literal){whole}")
    return Hooks(tuple(untracked.fields), in_tree=path)


async def run_pre_commit_hook(git: Git, worktree: Worktree, base: str) -> None:
    """Over the branch's whole change. A hook looks at what is staged, so HEAD is put at `base` while it runs."""
    if await git.version() < _FIRST_WITH_HOOK_COMMAND:
        return
    with noted_in_worktree(git, worktree, detached_from=worktree.branch):
        try:
            await git.run(worktree.folder, "update-ref", "--no-deref", "HEAD", base, access="commit")
            await git.run(worktree.folder, "hook", "run", "--ignore-missing", "pre-commit", access="commit")
        except GitError as error:
            if error.info.exit_code is None or not error.info.message.startswith("git hook"):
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
    await git.run(tree, "symbolic-ref", "HEAD", f"refs/heads/{branch}", access="commit", must_finish=True)


def hook_variables(hooks: Hooks, tree: str, inherited: str) -> dict[str, str]:
    """Points git at the hooks in this one tree: a repository that a test makes must not get them."""
    if not (hooks.is_relative and hooks.folder):
        return {}
    layout = layout_of(tree)
    spelled = str(hooks.folder).replace("\\", "\\\\").replace('"', '\\"')
    file = own_folder(layout.common) / f"hooks-{digest(spelled)}.config"
    if not (file.exists() and file.stat().st_size):
        file.write_bytes(os.fsencode(f'[core]\nhooksPath = "{spelled}"\n'))
    pattern = "".join(f"\\{each}" if each in "*?[\\" else each for each in str(layout.own))
    key, value = (each.replace("'", "'\\''") for each in (f"includeIf.gitdir:{pattern}.path", str(file)))
    return {"GIT_CONFIG_PARAMETERS": f"{inherited} '{key}'='{value}'".lstrip()}
