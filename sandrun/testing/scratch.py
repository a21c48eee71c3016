"""The folder in which cases run, and what keeps them inside it."""

import os
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

from sandrun.engine.scope import Scope
from sandrun.errors import TemplateError
from sandrun.git.calls import Git
from sandrun.light_dataclasses import keyword_dataclass, light_dataclass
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
    """One for all cases. No record of theirs is resumed, and a stub needs no keeper."""

    def hold(self, descriptor: int, marks: range) -> None:
        pass

    def expecting_command(self) -> AbstractContextManager[None]:
        return nullcontext()


@light_dataclass
class Places:
    """Where one case may write."""

    repository: Path
    store: Path
    """It holds the worktrees and the artifacts."""

    def hold(self, path: Path) -> bool:
        return path.is_relative_to(self.repository) or path.is_relative_to(self.store)

    def instead_of(self, folder: Path) -> Path:
        """A folder in the scratch repository stands for one outside it."""
        return folder if self.hold(folder) else self.repository / _ELSEWHERE / folder.relative_to(folder.anchor)

    def stands_for_another(self, folder: Path) -> bool:
        return folder.is_relative_to(self.repository / _ELSEWHERE)

    def write(self, cwd: Path, files: Mapping[str, str | None]) -> None:
        """Raises ValueError."""
        for name, text in files.items():
            try:
                path = (cwd / name).resolve()
                if not self.hold(path) or ".git" in map(str.lower, path.relative_to(self.store.parent).parts):
                    raise ValueError(f"the file `{name}` would lie outside the scratch repository, or in its .git")
                if text is None:
                    path.unlink(missing_ok=True)
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(to_bytes(text))
            except OSError as error:
                raise ValueError(f"the file `{name}` cannot be written: {error.strerror}") from None


@keyword_dataclass
class ScratchScope(Scope):
    places: Places
    programs: Path

    @property
    def whole_env(self) -> dict[str, str]:
        """The engine passes over a backup agent that is not on this PATH. Commands do not get it."""
        env = super().whole_env
        return {**env, "PATH": f"{env.get('PATH', os.defpath)}{os.pathsep}{self.programs}"}

    def with_cwd(self, source: str, render: Renderer) -> Scope:
        """No worktree is ever made of the user's repository. The folder is made, as a stubbed node might have."""
        cwd = self.places.instead_of(super().with_cwd(source, render).cwd)
        try:
            cwd.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise TemplateError(f"`cwd` cannot be made: {error}") from None
        return replace(self, cwd=cwd)


class Scratch:
    def __init__(self, root: Path, env: Mapping[str, str]) -> None:
        self._root, self._numbers, self._removals = root, count(1), ThreadPoolExecutor(4)
        self._store, self._empty, self.programs = root / "store", root / "empty", root / "programs"
        (root / "gitconfig").write_text(_GIT_CONFIG)
        self.programs.mkdir()
        for name in CLIS:
            (self.programs / name).symlink_to(sys.executable)
        self.node_env = {name: value for name, value in env.items() if not name.startswith(_GIT_VARIABLES)}
        self.node_env |= {"GIT_CONFIG_GLOBAL": str(root / "gitconfig"), "GIT_CONFIG_NOSYSTEM": "1"}
        self.node_env["SANDRUN_HOME"] = str(self._store)
        self.own_env = {**self.node_env, "XDG_CONFIG_HOME": str(root / "config")}
        """For this process, which is to read none of the user's own settings. A `real` agent still finds its login."""
        self.users_store = home_folder()
        """It keeps the images that `real` nodes need, so that they are built once and `clean` finds them."""
        (root / "config").mkdir()
        # Podman needs its own settings.
        (root / "config/containers").symlink_to(
            Path(env.get("XDG_CONFIG_HOME") or Path.home() / ".config", "containers")
        )

    async def new_repository(self, git: Git, files: Mapping[str, str | None]) -> Places:
        """With `files` in its last commit. A copy of an empty one takes far less time than `git init`."""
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
        """Deleting waits on the disk, so it goes on beside the next case, and before the files are written out."""
        store = places.store.rename(places.repository.with_suffix(".store"))
        for folder in (places.repository, store):
            self._removals.submit(shutil.rmtree, folder, ignore_errors=True)

    def close(self) -> None:
        self._removals.shutdown()
