"""Chooses which of the host's programs a sandbox is shown, always read-only.

Every sandbox gets the project's environment and the programs on the user's PATH (`Toolchains`). An agent's also gets
its CLI, wherever that is installed (`with_program`). If a command still lacks something, `missing_mount_hint` says what
to mount, and the user decides.

Only the variables that sandrun was started with, and files that no sandbox could write, decide what is shown. So a venv
in the project is never asked for its base interpreter: all those of pyenv and uv are shown instead.
"""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.git.layout import repository_of
from sandrun.git.sandbox_writes import LIST_FILE, add_written_folders, written_folders
from sandrun.process.spawn import Command, inherited
from sandrun.sandbox.installations import (
    ProgramMounts,
    hidden,
    installation_of,
    interpreter_of,
    is_program,
    is_too_broad,
    is_within,
    link_chain,
)
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home, outermost_first

_ACTIVE_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX")
_TOOLCHAIN_VARIABLES = (
    *_ACTIVE_ENVIRONMENTS,
    "PYENV_ROOT",
    "PYENV_VERSION",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "UV_PYTHON_INSTALL_DIR",
)
_NOT_FOUND = re.compile(
    r"(?:^|: |execvp )['‘]?([^:'‘’\n\0]{1,1024}?)['’]?: "  # noqa: RUF001
    r"(?:(?:command )?not found|No such file or directory|cannot execute|bad interpreter)",
    re.MULTILINE,
)
_LONGEST_OUTPUT = 8192


class Toolchains:
    """Adds the user's programs to sandboxes. They are found once, and again only when a folder has changed."""

    def __init__(self, records: Path) -> None:
        self._records = records
        self._found: ProgramMounts | None = None
        self._mounts: list[Mount] = []

    def record_writable(self, mounts: Iterable[Mount]) -> None:
        """Marks the writable folders as untrusted for good. Call it before a sandbox with these mounts starts."""
        folders = [mount.source.resolve() for mount in mounts if mount.source and mount.writable]
        try:
            add_written_folders(
                self._records, [each for each in folders if not is_within(each, [self._records.resolve()])]
            )
        except OSError as error:
            raise SandboxError(f"{self._records / LIST_FILE} cannot be written: {error.strerror}") from None

    def added_to(self, sandbox: Sandbox) -> Sandbox:
        """Returns the sandbox with the user's programs, the project's environment and their variables added."""
        if sandbox.has_image:
            return sandbox
        projects = _project_folders(sandbox)
        untrusted = tuple(sorted({self._records.resolve(), *projects, *written_folders(self._records)}))
        if not (self._found and self._found.untrusted == untrusted and self._found.is_current):
            self._found = _find_toolchains(untrusted, sandbox.backend.system)
            self._mounts = self._found.mounts
        shown = [mount.target for mount in sandbox.mounts if mount.source]
        mounts = [mount for mount in self._mounts if not is_within(mount.target, shown)]
        mounts += _project_environments(sandbox, projects)
        env = {name: value for name, value in inherited().items() if name in _TOOLCHAIN_VARIABLES}
        return replace(sandbox, mounts=(*mounts, *sandbox.mounts), env={**env, **sandbox.env}, untrusted=untrusted)


def _project_folders(sandbox: Sandbox) -> list[Path]:
    """Returns the working directory and the checkouts that the sandbox works on.

    They are never trusted, even if only worktrees are writable, as a worktree's work is merged into its checkout.
    """
    folders = {Path.cwd(), Path(repository_of(Path.cwd()) or "/")}
    for mount in sandbox.mounts:
        if mount.source and mount.source.name == ".git" and mount.source.is_dir():
            folders.add(mount.source.parent)
    return [folder for folder in folders if not is_too_broad(folder)]


def _trusted_folders() -> list[Path]:
    """Returns the folders of programs that sandrun itself was started with."""
    env = inherited()
    entries = env.get("PATH", "").split(os.pathsep)
    entries += [f"{env[name]}/bin" for name in _ACTIVE_ENVIRONMENTS if env.get(name)]
    return list(dict.fromkeys(Path(os.path.normpath(entry)) for entry in entries if os.path.isabs(entry)))


def _trusted_path() -> str:
    return os.pathsep.join(map(str, _trusted_folders()))


def _find_toolchains(untrusted: tuple[Path, ...], system: tuple[Path, ...]) -> ProgramMounts:
    found = ProgramMounts(untrusted, system, _trusted_path())
    for folder in _trusted_folders():
        _add_folder_on_path(found, folder)
    data = _folder_in_variable("XDG_DATA_HOME", Path.home() / ".local" / "share")
    found.add_versions(_folder_in_variable("UV_PYTHON_INSTALL_DIR", data / "uv" / "python"))
    found.add_versions(_folder_in_variable("PYENV_ROOT", Path.home() / ".pyenv") / "versions")
    return found


def _add_folder_on_path(found: ProgramMounts, folder: Path) -> None:
    real = found.resolve(folder)
    if real is None:
        found.watch(folder)  # An earlier node may yet make it.
        return
    if found.is_system(real) or is_too_broad(real):
        return
    has_rustup = (real / "rustup").exists()
    if folder.name == "shims" and (folder.parent / "versions").is_dir():
        found.add_version_manager(folder.parent)
    elif root := _installation_with(folder):
        found.add_installation(root)
    elif is_within(real, [home()]) or is_within(folder, [Path.home()]) or has_rustup:
        found.add_folder_of_programs(folder)
        if has_rustup:
            rustup = _folder_in_variable("RUSTUP_HOME", Path.home() / ".rustup")
            found.add(rustup / "settings.toml")
            found.add(rustup / "toolchains")
        if real == home() / ".local" / "bin":  # `pip install --user` puts programs here.
            for packages in folder.parent.glob("lib/python*/site-packages"):
                found.add(packages)


def _installation_with(folder_of_programs: Path) -> Path | None:
    """Returns the installation, such as a venv, that a folder on PATH belongs to."""
    return installation_of(folder_of_programs / "program")


def _folder_in_variable(name: str, default: Path) -> Path:
    value = inherited().get(name, "")
    if os.path.isabs(value):
        return Path(value)
    return default


def _project_environments(sandbox: Sandbox, projects: list[Path]) -> Iterator[Mount]:
    """Shows the active venv or node_modules in the checkout, which a worktree borrows. No link may lead to it."""
    roots = [_installation_with(folder) for folder in _trusted_folders() if is_within(folder, projects)]
    for root in dict.fromkeys(roots):
        if root is None or not is_within(root.parent, projects) or os.path.realpath(root) != str(root):
            continue
        around = [mount for mount in sandbox.mounts if is_within(root, [mount.target]) and mount.source]
        if not around:
            yield from bind_mounts(root)
            pip_settings = root / "pip.conf"
            if pip_settings.is_file() and not pip_settings.is_symlink():
                yield hidden(pip_settings)
            continue
        nearest = outermost_first(around)[-1]
        if nearest.writable and nearest.source == nearest.target:
            # A mount point cannot be swapped for a link just as another sandbox is being shown it.
            steps = [each for each in (root, *root.parents) if nearest.target in each.parents]
            yield from bind_mounts(*steps, writable=True)


def with_program(sandbox: Sandbox, command: Command) -> tuple[Sandbox, Command]:
    """Shows the command's program and its interpreter, read-only, and nothing that merely lies near them."""
    if sandbox.has_image:
        return sandbox, command
    search_path = command.env.get("PATH", os.defpath)
    trusted_path = _trusted_path()
    program = _which(command.argv[0], command.cwd, search_path)
    if program is None or program != _which(command.argv[0], command.cwd, trusted_path):
        return sandbox, command  # A declared PATH may hold what a sandbox printed.
    found = ProgramMounts(sandbox.untrusted, sandbox.backend.system, trusted_path)
    real = found.resolve(program)
    if real is None:
        return _with_program_of_project(sandbox, installation_of(program) or program), command

    env = dict(command.env)
    files = [real]
    interpreter = interpreter_of(real, trusted_path)
    if interpreter and (real_interpreter := found.resolve(interpreter)):
        files.append(real_interpreter)
        if not sandbox.shows(interpreter):
            env["PATH"] = os.pathsep.join([str(real_interpreter.parent), search_path])
    found.add_program(real)
    for file in files:
        if file.parent.name == "bin" and not sandbox.shows(file) and _looks_like_a_prefix(file.parent.parent):
            found.add_installation(file.parent.parent)
    mounts = [mount for mount in found.mounts if not sandbox.shows(mount.target)]
    return sandbox.plus(mounts), replace(command, argv=[str(real), *command.argv[1:]], env=env)


def _which(name: str, cwd: Path, search_path: str) -> Path | None:
    if os.sep in name:
        name = str(cwd / name)
    found = shutil.which(name, path=search_path)
    if not found:
        return None
    return Path(os.path.abspath(found))


def _looks_like_a_prefix(folder: Path) -> bool:
    return (folder / "lib").is_dir() and not is_too_broad(folder) and not (folder / ".git").exists()


def _with_program_of_project(sandbox: Sandbox, path: Path) -> Sandbox:
    """Shows `path` if it lies in the checkout, whose programs a worktree may use.

    A path that leads through a link is not shown, as a sandbox may have made the link.
    """
    if sandbox.shows(path) or not is_within(path.parent, _project_folders(sandbox)) or path.resolve() != path:
        return sandbox
    return sandbox.plus(bind_mounts(path))


def missing_mount_hint(sandbox: Sandbox, output: str, cwd: Path, search_path: str) -> str | None:
    """Names the mount that a failed command lacked, from what the shell said in its `output`."""
    if sandbox.has_image:
        return None  # The host's programs are of no use in an image.
    search_path = os.pathsep.join(str(cwd / entry) for entry in search_path.split(os.pathsep))
    for mentioned in reversed(_NOT_FOUND.findall(output[-_LONGEST_OUTPUT:])):
        name = mentioned.removeprefix("execvp ")
        program = _which(name, cwd, search_path)
        if program is None:
            continue
        lacking = _mounts_lacking_for(sandbox, program, search_path)
        if lacking:
            mounts = ", ".join(map(_as_yaml, lacking))
            return f"`{name}` needs files that the sandbox does not show; add `mounts: [{mounts}]` to `sandbox`"
    return None


def _mounts_lacking_for(sandbox: Sandbox, program: Path, search_path: str) -> list[Path]:
    files = []
    for each in (program, interpreter_of(program, search_path)):
        if each and is_program(each):
            files += link_chain(each)
    return list(dict.fromkeys(_mount_for(file) for file in files if not sandbox.shows(file)))


def _mount_for(file: Path) -> Path:
    if root := installation_of(file):
        return root
    if file.parent.name == "bin" and not is_too_broad(file.parent):
        return file.parent
    return file


def _as_yaml(path: Path) -> str:
    text = str(path)
    if path.is_relative_to(home()):
        text = f"~/{path.relative_to(home())}"
    if re.fullmatch(r"[\w~/.+-]+", text):
        return text
    return json.dumps(text)
