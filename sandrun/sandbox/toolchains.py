"""Shows a sandbox the project's environment and the user's programs, read-only.

Only the variables that sandrun was started with, and files that no sandbox could write, decide what is shown. So a venv
in the project is never asked for its base interpreter: all those of pyenv and uv are shown instead.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.git.layout import repository_of
from sandrun.git.sandbox_writes import LIST_FILE, note_written, written_folders
from sandrun.process.spawn import inherited
from sandrun.sandbox.installations import Survey, folder_named, hidden, installation_of, is_shared, is_within
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home

_ACTIVE = ("VIRTUAL_ENV", "CONDA_PREFIX")
_VARIABLES = (*_ACTIVE, "PYENV_ROOT", "PYENV_VERSION", "RUSTUP_HOME", "RUSTUP_TOOLCHAIN", "UV_PYTHON_INSTALL_DIR")


class Toolchains:
    """The survey is made once, and again only when a folder that it read has changed."""

    def __init__(self, records: Path) -> None:
        self._records = records
        self._last: tuple[tuple[Path, ...], Survey, list[Mount]] | None = None

    def note_writable(self, mounts: Iterable[Mount]) -> None:
        """Must come before a sandbox with these mounts starts."""
        folders = [mount.source.resolve() for mount in mounts if mount.source and mount.writable]
        try:
            note_written(self._records, [each for each in folders if not is_within(each, [self._records.resolve()])])
        except OSError as error:
            raise SandboxError(f"{self._records / LIST_FILE} cannot be written: {error.strerror}") from None

    def added_to(self, sandbox: Sandbox) -> Sandbox:
        if not sandbox.backend.system:
            return sandbox  # An image brings its own programs.
        projects = project_folders(sandbox)
        untrusted = tuple(sorted({self._records.resolve(), *projects, *written_folders(self._records)}))
        if not (self._last and self._last[0] == untrusted and self._last[1].is_current):
            survey = _survey(untrusted, sandbox.backend.system)
            self._last = untrusted, survey, survey.mounts
        shown = [mount.target for mount in sandbox.mounts if mount.source]
        mounts = [mount for mount in self._last[2] if not is_within(mount.target, shown)]
        mounts += _own_environments(sandbox, projects)
        env = {name: value for name, value in inherited().items() if name in _VARIABLES}
        return replace(sandbox, mounts=(*mounts, *sandbox.mounts), env={**env, **sandbox.env}, untrusted=untrusted)


def project_folders(sandbox: Sandbox) -> list[Path]:
    """Never trusted, even if only worktrees are writable: their work is merged into the checkout."""
    trees = [mount.source.parent for mount in sandbox.mounts if mount.source and mount.source.name == ".git"]
    folders = {
        Path.cwd(),
        Path(repository_of(Path.cwd()) or "/"),
        *(tree for tree in trees if (tree / ".git").is_dir()),
    }
    return [folder for folder in folders if not is_shared(folder)]


def trusted_path() -> str:
    return os.pathsep.join(map(str, _program_folders()))


def _program_folders() -> list[Path]:
    env = inherited()
    entries = [*env.get("PATH", "").split(os.pathsep), *(f"{env[name]}/bin" for name in _ACTIVE if env.get(name))]
    return list(dict.fromkeys(Path(os.path.normpath(entry)) for entry in entries if os.path.isabs(entry)))


def _survey(untrusted: tuple[Path, ...], system: tuple[Path, ...]) -> Survey:
    env, folders = inherited(), _program_folders()
    survey = Survey(untrusted, system, trusted_path())
    for folder in folders:
        real = survey.real(folder)
        if real is None:
            survey.entries(folder)  # An earlier node may yet make it.
        elif survey.is_system(real) or is_shared(real):
            continue
        elif folder.name == "shims" and (folder.parent / "versions").is_dir():
            survey.version_manager(folder.parent)
        elif root := installation_of(folder / "program"):
            survey.installation(root)
        elif is_within(real, [home()]) or is_within(folder, [Path.home()]) or (real / "rustup").exists():
            survey.folder_of_programs(folder)
            if (real / "rustup").exists():
                rustup = folder_named(env, "RUSTUP_HOME", Path.home() / ".rustup")
                survey.show(rustup / "settings.toml")
                survey.show(rustup / "toolchains")
            if real == home() / ".local" / "bin":  # For `pip install --user`.
                for packages in folder.parent.glob("lib/python*/site-packages"):
                    survey.show(packages)
    data = folder_named(env, "XDG_DATA_HOME", Path.home() / ".local" / "share")
    survey.versions(folder_named(env, "UV_PYTHON_INSTALL_DIR", data / "uv" / "python"))
    survey.versions(folder_named(env, "PYENV_ROOT", Path.home() / ".pyenv") / "versions")
    return survey


def _own_environments(sandbox: Sandbox, projects: list[Path]) -> Iterator[Mount]:
    """The active venv or node_modules in the checkout, which a worktree borrows. No link may lead to it."""
    folders = [folder for folder in _program_folders() if is_within(folder, projects)]
    for root in dict.fromkeys(filter(None, (installation_of(folder / "program") for folder in folders))):
        if not is_within(root.parent, projects) or os.path.realpath(root) != str(root):
            continue
        around = [mount for mount in sandbox.mounts if is_within(root, [mount.target]) and mount.source]
        if not around:
            yield from bind_mounts(root)
            if (settings := root / "pip.conf").is_file() and not settings.is_symlink():
                yield hidden(settings)
            continue
        nearest = sorted(around, key=lambda mount: len(mount.target.parts))[-1]
        if nearest.writable and nearest.source == nearest.target:
            # A mount point cannot be swapped for a link just as another sandbox is being shown it.
            steps = (each for each in (root, *root.parents) if nearest.target in each.parents)
            yield from bind_mounts(*steps, writable=True)
