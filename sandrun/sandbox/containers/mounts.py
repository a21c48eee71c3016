"""A sandbox's mounts, as options for an engine."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.sandbox.containers.engines import Identity
from sandrun.sandbox.spec import Mount, home, tmpfs


def mount_options(identity: Identity, mounts: Iterable[Mount]) -> Iterator[str]:
    empty = map(tmpfs, (Path("/tmp"), Path("/var/tmp"), Path.home(), home()))
    by_target = {mount.target: mount for mount in (*empty, *mounts)}
    for mount in list(by_target.values()):
        around = next((by_target[each] for each in mount.target.parents if each in by_target), None)
        if around and around.source and around.writable:
            _make_mount_point(mount, around.source.resolve(), mount.target.relative_to(around.target))
        elif around and not around.source and around.target.is_relative_to(home()):
            # The engine would make the folders between as root, and a program could not write to ~/.cache.
            by_target |= {each: tmpfs(each) for each in mount.target.parents if around.target in each.parents}
    for mount in sorted(by_target.values(), key=lambda mount: len(mount.target.parts)):
        if mount.source:
            yield bind_option(mount.source, mount.target, mount.writable)
        elif ":" in str(mount.target):
            raise SandboxError(f"a container cannot hide {mount.target}, as its path has a colon", retryable=False)
        else:
            yield f"--tmpfs={mount.target}:{','.join(['rw', 'exec', 'mode=1777', *identity.tmpfs_options])}"


def bind_option(source: Path, target: Path, writable: bool) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={source}", f"target={target}", *["readonly"] * (not writable)])
    return "--mount=" + line.getvalue().removesuffix("\r\n")


def _make_mount_point(mount: Mount, folder: Path, relative: Path) -> None:
    """One that the engine makes in a folder of the user's would not belong to the user."""
    point = (folder / relative).resolve()
    if point.is_relative_to(folder) and not point.exists():
        try:
            point.parent.mkdir(parents=True, exist_ok=True)
            point.touch() if mount.source and not mount.source.is_dir() else point.mkdir(exist_ok=True)
        except OSError as error:
            raise SandboxError(f"nothing can be mounted at {point}: {error.strerror}") from None
