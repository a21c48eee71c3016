"""The scratch folder in which cases run, and what keeps them inside it.

Each case gets a new git repository and an empty store. It sees none of the user's git settings, and a `cwd` outside the
repository is replaced by a folder inside it.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from sandrun.engine.scope import Scope
from sandrun.errors import GitError, TemplateError
from sandrun.git.branches import why_no_branch_name
from sandrun.git.calls import Git
from sandrun.process.spawn import Spawner
from sandrun.providers.registry import CLIS
from sandrun.records.store import home_folder
from sandrun.text import to_bytes
from sandrun.workflow.templates import Renderer

_GIT_CONFIG = "[user]\n\tname = sandrun test\n\temail = test@sandrun.invalid\n"
_ELSEWHERE = ".elsewhere"
# These would bring in the user's repository, settings or hooks.
_GIT_VARIABLES = (
    *("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX", "GIT_OBJECT_DIRECTORY"),
    *("GIT_ALTERNATE_", "GIT_QUARANTINE_", "GIT_NAMESPACE", "GIT_CONFIG", "GIT_TEMPLATE_DIR", "GIT_TRACE"),
)


class SharedSpawner(Spawner):
    """The one spawner that all cases share.

    It ties no command to a run, as no case is resumed, and forks no keeper in advance, as a stub needs none.
    """

    def hold(self, descriptor: int, marks: range) -> None:
        pass

    def expecting_command(self) -> AbstractContextManager[None]:
        return nullcontext()


@dataclass(eq=False, repr=False)
class Places:
    """Where one case may write."""

    repository: Path
    store: Path
    """The store holds the worktrees and the artifacts."""

    def contain(self, path: Path) -> bool:
        return path.is_relative_to(self.repository) or path.is_relative_to(self.store)

    def instead_of(self, folder: Path) -> Path:
        """Returns the folder itself if a case may write there, and otherwise a substitute in the repository."""
        if self.contain(folder):
            return folder
        return self.repository / _ELSEWHERE / folder.relative_to(folder.anchor)

    def is_substitute(self, folder: Path) -> bool:
        return folder.is_relative_to(self.repository / _ELSEWHERE)

    def write(self, cwd: Path, files: Mapping[str, str | None]) -> None:
        """Writes files, and deletes those whose text is None. It raises ValueError."""
        for name, text in files.items():
            try:
                path = (cwd / name).resolve()
                if not self.contain(path) or self._is_in_git_folder(path):
                    raise ValueError(f"the file `{name}` would lie outside the scratch repository, or in its .git")
                if text is None:
                    path.unlink(missing_ok=True)
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(to_bytes(text))
            except OSError as error:
                raise ValueError(f"the file `{name}` cannot be written: {error.strerror}") from None

    def _is_in_git_folder(self, path: Path) -> bool:
        return any(part.lower() == ".git" for part in path.relative_to(self.store.parent).parts)

    async def add_branches(self, git: Git, names: Iterable[str]) -> None:
        """Makes the branches that the workflow's worktrees start from or merge into, as a new repository lacks them.

        A name that git refuses is skipped here, so that it fails the run itself.
        """
        repository = str(self.repository)
        for name in dict.fromkeys(names):
            if not why_no_branch_name(name) and not await git.commit_named(repository, name):
                with suppress(GitError):
                    await git.run(repository, "branch", "--quiet", "--", name)


@dataclass(eq=False, repr=False, kw_only=True)
class ScratchScope(Scope):
    """The scope of a case's nodes."""

    places: Places
    programs: Path

    @property
    def whole_env(self) -> dict[str, str]:
        """Returns the variables by which the engine looks for programs, with a PATH on which every CLI seems installed.

        The engine would otherwise skip a backup agent that is not installed. Commands run with the real PATH.
        """
        env = super().whole_env
        return {**env, "PATH": f"{env.get('PATH', os.defpath)}{os.pathsep}{self.programs}"}

    def with_cwd(self, source: str, render: Renderer) -> Scope:
        """Keeps `cwd` out of the user's repository. The folder is made, as a stubbed node might have made it."""
        cwd = self.places.instead_of(super().with_cwd(source, render).workplace.cwd)
        try:
            cwd.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise TemplateError(f"`cwd` cannot be made: {error}") from None
        return self.working_in(cwd=cwd)


class Scratch:
    """The scratch folder of one `sandrun test`, and the environments that keep the user's settings out of it."""

    def __init__(self, root: Path, env: Mapping[str, str]) -> None:
        self._root = root
        self._store = root / "store"
        self._empty = root / "empty"
        self._numbers = count(1)
        self._removals = ThreadPoolExecutor(4)
        self.users_store = home_folder()
        """The user's store keeps the images of `real` nodes, so that they are built once and `clean` finds them."""

        self.programs = root / "programs"
        """A folder in which every agent's CLI seems to be installed."""
        self.programs.mkdir()
        for name in CLIS:
            (self.programs / name).symlink_to(sys.executable)

        (root / "gitconfig").write_text(_GIT_CONFIG)
        self.node_env = {name: value for name, value in env.items() if not name.startswith(_GIT_VARIABLES)}
        """The nodes' environment, in which a `real` agent still finds its login."""
        self.node_env |= {"GIT_CONFIG_GLOBAL": str(root / "gitconfig"), "GIT_CONFIG_NOSYSTEM": "1"}
        self.node_env["SANDRUN_HOME"] = str(self._store)

        self.own_env = {**self.node_env, "XDG_CONFIG_HOME": str(root / "config")}
        """This process's environment, in which it finds none of the user's settings but Podman's."""
        users_config = Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        (root / "config").mkdir()
        (root / "config/containers").symlink_to(users_config / "containers")

    async def new_repository(self, git: Git, files: Mapping[str, str | None]) -> Places:
        """Makes a repository with `files` in its last commit. To copy an empty one is far quicker than `git init`."""
        if not self._empty.exists():
            await git.run(self._root, "init", "--quiet", "--template=", "--initial-branch=main", str(self._empty))
            await git.run(self._empty, "commit", "--quiet", "--allow-empty", "--message=Start")
        places = Places(self._root / f"case-{next(self._numbers)}", self._store)
        shutil.copytree(self._empty, places.repository, copy_function=shutil.copyfile)
        if files:
            places.write(places.repository, files)
            await git.run(places.repository, "add", "--all")
            await git.run(places.repository, "commit", "--quiet", "--allow-empty", "--message=Add the case's files")
        return places

    def discard(self, places: Places) -> None:
        """Deletes a case's folders at once, on another thread. That is quickest before their files reach the disk."""
        # The store is first moved aside, as the next case needs an empty one at the same path.
        store = places.store.rename(places.repository.with_suffix(".store"))
        for folder in (places.repository, store):
            self._removals.submit(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        self._removals.shutdown()
