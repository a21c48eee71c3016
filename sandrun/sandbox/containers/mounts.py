"""A container's file system: a sandbox's mounts as options for an engine, and the files that give the user a name.

`ssh`, `whoami` and Node.js fail for a user who has no name. Podman adds the user to the image's /etc/passwd and
/etc/group, and Docker does not. So one container for each image shows what those files hold, and any that lacks the
user is covered by a copy with one more line.
"""

import csv
import grp
import io
import os
import pwd
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import SandboxError
from sandrun.sandbox.containers.engines import Identity
from sandrun.sandbox.spec import Mount, home, outermost_first, tmpfs

_ACCOUNT_FILES = ("passwd", "group")
PRINT_ACCOUNTS = f"""
for file in {" ".join(_ACCOUNT_FILES)}; do
    [ ! -r /etc/$file ] || while IFS= read -r line || [ "$line" ]; do printf '%s\\n' "$file $line"; done < /etc/$file
done
"""


def mount_options(identity: Identity, mounts: Iterable[Mount]) -> Iterator[str]:
    empty_folders = map(tmpfs, (Path("/tmp"), Path("/var/tmp"), Path.home(), home()))
    by_target = {mount.target: mount for mount in (*empty_folders, *mounts)}
    for mount in list(by_target.values()):
        around = _nearest_around(mount, by_target)
        if around is None:
            continue
        if around.source and around.writable:
            _make_mount_point(mount, around.source.resolve(), mount.target.relative_to(around.target))
        elif not around.source and around.target.is_relative_to(home()):
            # The engine would make the folders between as root, and a program could not write to ~/.cache.
            by_target |= {each: tmpfs(each) for each in mount.target.parents if around.target in each.parents}
    for mount in outermost_first(by_target.values()):
        if mount.source:
            yield bind_option(mount.source, mount.target, mount.writable)
        elif ":" in str(mount.target):
            raise SandboxError(f"a container cannot hide {mount.target}, as its path has a colon", retryable=False)
        else:
            options = ",".join(["rw", "exec", "mode=1777", *identity.tmpfs_options])
            yield f"--tmpfs={mount.target}:{options}"


def _nearest_around(mount: Mount, by_target: dict[Path, Mount]) -> Mount | None:
    for folder in mount.target.parents:
        if folder in by_target:
            return by_target[folder]
    return None


def bind_option(source: Path, target: Path, writable: bool) -> str:
    """The engines read the option as a line of CSV, so a path with a comma or a quote must be quoted."""
    fields = ["type=bind", f"source={source}", f"target={target}"]
    if not writable:
        fields.append("readonly")
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _make_mount_point(mount: Mount, folder: Path, relative: Path) -> None:
    """A mount point that the engine made in a folder of the user's would not belong to the user."""
    point = (folder / relative).resolve()
    if not point.is_relative_to(folder) or point.exists():
        return
    try:
        point.parent.mkdir(parents=True, exist_ok=True)
        if mount.source and not mount.source.is_dir():
            point.touch()
        else:
            point.mkdir(exist_ok=True)
    except OSError as error:
        raise SandboxError(f"nothing can be mounted at {point}: {error.strerror}") from None


def save_accounts(folder: Path, printed: str, uid: int, gid: int) -> None:
    """Makes `folder`, with a copy of each account file that lacks the user. PRINT_ACCOUNTS gave `printed`."""
    user = group = "user"
    with suppress(KeyError):
        user = group = pwd.getpwuid(uid).pw_name
        group = grp.getgrgid(gid).gr_name
    entries = {"passwd": f"{user}:x:{uid}:{gid}::{Path.home()}:/bin/sh", "group": f"{group}:x:{gid}:"}
    folder.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        made = Path(scratch, "accounts")
        made.mkdir()
        for name, entry in entries.items():
            lines = [line.removeprefix(f"{name} ") for line in printed.splitlines() if line.startswith(f"{name} ")]
            if _id_in(entry) not in map(_id_in, lines):
                (made / name).write_bytes(os.fsencode("\n".join([entry, *lines, ""])))
        with suppress(OSError):  # Another run was quicker.
            made.rename(folder)


def account_mounts(folder: Path) -> list[Mount]:
    return [Mount(Path("/etc", name), folder / name) for name in _ACCOUNT_FILES if (folder / name).exists()]


def _id_in(line: str) -> str | None:
    fields = line.split(":")
    if len(fields) < 3:
        return None
    return fields[2]
