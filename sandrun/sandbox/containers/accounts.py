"""Gives the user a name inside a container. `ssh`, `whoami` and Node.js fail for a user who has none.

Podman adds the user to the image's /etc/passwd and /etc/group, and Docker does not. So one container for each image
shows what those files hold, and any that lacks the user is covered by a copy with one more line.
"""

import grp
import os
import pwd
import tempfile
from contextlib import suppress
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.sandbox.spec import Mount

_FILES = ("passwd", "group")
PRINT_ACCOUNTS = f"""
for file in {" ".join(_FILES)}; do
    [ ! -r /etc/$file ] || while IFS= read -r line || [ "$line" ]; do printf '%s\\n' "$file $line"; done < /etc/$file
done
"""


def save_accounts(folder: Path, printed: str, uid: int, gid: int) -> None:
    """Makes `folder`, with the files that lack the user. `printed` is the output of PRINT_ACCOUNTS."""
    user = group = "user"
    with suppress(KeyError):
        user = group = pwd.getpwuid(uid).pw_name
        group = grp.getgrgid(gid).gr_name
    entries = {"passwd": f"{user}:x:{uid}:{gid}::{Path.home()}:/bin/sh", "group": f"{group}:x:{gid}:"}
    folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (made := Path(scratch, "accounts")).mkdir()
        for name, entry in entries.items():
            lines = [line.removeprefix(f"{name} ") for line in printed.splitlines() if line.startswith(f"{name} ")]
            if _number_in(entry) not in map(_number_in, lines):
                (made / name).write_bytes(os.fsencode("\n".join([entry, *lines, ""])))
        with suppress(OSError):  # Another run was quicker.
            made.rename(folder)


def account_mounts(folder: Path) -> list[Mount]:
    return [Mount(Path("/etc", name), folder / name) for name in _FILES if (folder / name).exists()]


def _number_in(line: str) -> list[str]:
    return line.split(":")[2:3]
