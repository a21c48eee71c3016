"""Brings a program that is installed outside the system folders, as by nvm or pipx, into a sandbox."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from sandrun.process.spawn import Command
from sandrun.sandbox.spec import Sandbox, bind_mounts, home


def with_program(sandbox: Sandbox, command: Command) -> tuple[Sandbox, Command]:
    """Shows the command's program and its interpreter, read-only, and nothing that merely lies near them."""
    search_path = command.env.get("PATH", os.defpath)
    program = _find(command.argv[0], command.cwd, search_path)
    if program is None or _is_writable(sandbox, program):
        return sandbox, command  # A link there may be an earlier sandbox's, so it is not followed.
    files, env = [program.resolve()], dict(command.env)
    interpreter = _interpreter(files[0], command.cwd, search_path)
    if interpreter and not _is_writable(sandbox, interpreter):
        files += [interpreter, interpreter.resolve()]
        if not sandbox.shows(interpreter):
            env["PATH"] = os.pathsep.join([str(files[-1].parent), search_path])
    roots = dict.fromkeys(_installation(file) for file in files if not sandbox.shows(file))
    return sandbox.plus(bind_mounts(*roots)), replace(command, argv=[str(files[0]), *command.argv[1:]], env=env)


def _find(name: str, cwd: Path, search_path: str) -> Path | None:
    found = shutil.which(cwd / name if os.sep in name else name, path=search_path)
    return Path(os.path.abspath(found)) if found else None


def _is_writable(sandbox: Sandbox, file: Path) -> bool:
    return any(mount.source and mount.writable and file.is_relative_to(mount.target) for mount in sandbox.mounts)


def _interpreter(script: Path, cwd: Path, search_path: str) -> Path | None:
    with script.open("rb") as file:
        first_line = file.readline(256)
    words = os.fsdecode(first_line[2:]).split() if first_line.startswith(b"#!") else []
    name = next((word for word in words if os.path.basename(word) != "env" and not word.startswith("-")), None)
    return _find(name, cwd, search_path) if name else None


def _installation(file: Path) -> Path:
    """An npm tree, a prefix with bin and lib such as a venv, or else the file alone."""
    if packages := [folder for folder in file.parents if folder.name == "node_modules"]:
        return packages[-1]
    prefix = file.parent.parent
    is_shared = home().is_relative_to(prefix) or prefix == home() / ".local" or (prefix / ".git").exists()
    return prefix if file.parent.name == "bin" and (prefix / "lib").is_dir() and not is_shared else file
