"""Names the mount that a command lacked, from what the shell said. It only advises: the user decides."""

import json
import os
import re
import shutil
from pathlib import Path

from sandrun.sandbox.installations import installation_of, interpreter_of, is_program, is_shared, link_chain
from sandrun.sandbox.spec import Sandbox, home

_NOT_FOUND = re.compile(
    r"(?:^|: |execvp )['‘]?([^:'‘’\n\0]{1,1024}?)['’]?: "  # noqa: RUF001
    r"(?:(?:command )?not found|No such file or directory|cannot execute|bad interpreter)",
    re.MULTILINE,
)
_LONGEST_OUTPUT = 8192


def missing_mount_hint(sandbox: Sandbox, output: str, cwd: Path, search_path: str) -> str | None:
    if not sandbox.backend.system:
        return None  # The host's programs are of no use in an image.
    search_path = os.pathsep.join(str(cwd / entry) for entry in search_path.split(os.pathsep))
    for said in reversed(_NOT_FOUND.findall(output[-_LONGEST_OUTPUT:])):
        name = said.removeprefix("execvp ")
        found = shutil.which(cwd / name if os.sep in name else name, path=search_path)
        if found and (lacking := _lacking(sandbox, Path(os.path.normpath(found)), search_path)):
            mounts = ", ".join(map(_as_written, lacking))
            return f"`{name}` needs files that the sandbox does not show; add `mounts: [{mounts}]` to `sandbox`"
    return None


def _lacking(sandbox: Sandbox, program: Path, search_path: str) -> list[Path]:
    interpreter = interpreter_of(program, search_path)
    files = [file for each in (program, interpreter) if each and is_program(each) for file in link_chain(each)]
    return list(dict.fromkeys(_mount_for(file) for file in files if not sandbox.shows(file)))


def _mount_for(file: Path) -> Path:
    return installation_of(file) or (file.parent if file.parent.name == "bin" and not is_shared(file.parent) else file)


def _as_written(path: Path) -> str:
    text = f"~/{path.relative_to(home())}" if path.is_relative_to(home()) else str(path)
    return text if re.fullmatch(r"[\w~/.+-]+", text) else json.dumps(text)
