"""Makes the checkout's hooks run in a worktree. git reads a relative `core.hooksPath` from each tree's own top."""

import os
from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.git.locks import own_folder
from sandrun.light_dataclasses import light_dataclass
from sandrun.text import digest


@light_dataclass
class Hooks:
    """Where the checkout's hooks are."""

    copies: tuple[str, ...] = ()
    """Untracked files of a hooks folder within the tree, such as husky's."""
    folder: Path | None = None
    """A hooks folder that is no part of the tree."""
    is_relative: bool = False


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
    return Hooks(tuple((await git.run(repository, "ls-files", "-z", "--others", "--", f":(literal){whole}")).fields))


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
