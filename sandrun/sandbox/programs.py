"""Brings an agent's program into its sandbox, wherever it is installed."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from sandrun.process.spawn import Command
from sandrun.sandbox.installations import Survey, installation_of, interpreter_of, is_shared, is_within
from sandrun.sandbox.spec import Sandbox, bind_mounts
from sandrun.sandbox.toolchains import project_folders, trusted_path


def with_program(sandbox: Sandbox, command: Command) -> tuple[Sandbox, Command]:
    """Shows the command's program and its interpreter, read-only, and nothing that merely lies near them."""
    search_path, trusted = command.env.get("PATH", os.defpath), trusted_path()
    program = _find(command, search_path) if sandbox.backend.system else None
    if program is None or program != _find(command, trusted):
        return sandbox, command  # A declared PATH may hold what a sandbox printed.
    survey = Survey(sandbox.untrusted, sandbox.backend.system, trusted)
    if not (real := survey.real(program)):
        return _with_projects_own(sandbox, installation_of(program) or program), command
    env, files = dict(command.env), [real]
    if (interpreter := interpreter_of(real, trusted)) and (real_interpreter := survey.real(interpreter)):
        files.append(real_interpreter)
        if not sandbox.shows(interpreter):
            env["PATH"] = os.pathsep.join([str(real_interpreter.parent), search_path])
    survey.program(real)
    for prefix in (file.parent.parent for file in files if file.parent.name == "bin" and not sandbox.shows(file)):
        if (prefix / "lib").is_dir() and not is_shared(prefix) and not (prefix / ".git").exists():
            survey.installation(prefix)
    mounts = [mount for mount in survey.mounts if not sandbox.shows(mount.target)]
    return sandbox.plus(mounts), replace(command, argv=[str(real), *command.argv[1:]], env=env)


def _find(command: Command, search_path: str) -> Path | None:
    name = command.argv[0]
    found = shutil.which(command.cwd / name if os.sep in name else name, path=search_path)
    return Path(os.path.abspath(found)) if found else None


def _with_projects_own(sandbox: Sandbox, path: Path) -> Sandbox:
    """A worktree may use a program of the checkout. A link there may be a sandbox's, so it is not followed."""
    if sandbox.shows(path) or not is_within(path.parent, project_folders(sandbox)) or path.resolve() != path:
        return sandbox
    return sandbox.plus(bind_mounts(path))
