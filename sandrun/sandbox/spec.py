"""A sandbox, described without regard to what enforces it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from sandrun.errors import SandboxError
from sandrun.process.spawn import Command, Spawner, inherited

PROXY_NAMES = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
"""Programs read their proxy from these variables, in lower or in upper case."""

_HARMLESS_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "LANG", "LANGUAGE", "NO_COLOR")
_VARIABLES_FOR_AN_IMAGE = ("HOME", "USER", "LOGNAME", "TERM", "TZ", "NO_COLOR")
_HOST_PYTHON_VARIABLES = ("PATH", "VIRTUAL_ENV", "PYTHONPATH")


@dataclass(eq=False, repr=False)
class Mount:
    """A path that a sandbox is shown."""

    target: Path
    source: Path | None
    """With no source, the target is an empty folder that is gone with the command."""
    writable: bool = False


def bind_mounts(*paths: Path, writable: bool = False) -> list[Mount]:
    """Makes those of `paths` that exist visible inside, each at its own place."""
    return [Mount(path, path, writable) for path in paths if path.exists()]


def tmpfs(path: Path) -> Mount:
    return Mount(path, None, writable=True)


def outermost_first(mounts: Iterable[Mount]) -> list[Mount]:
    """Puts mounts in the order in which they are made. Those of equal depth keep their order."""
    return sorted(mounts, key=lambda mount: len(mount.target.parts))


def empty_folders() -> list[Mount]:
    """Returns the folders that every sandbox gets empty and writable."""
    return [tmpfs(folder) for folder in dict.fromkeys((Path("/tmp"), Path("/var/tmp"), Path.home(), home()))]


def home() -> Path:
    return Path.home().resolve()


@dataclass(eq=False, repr=False)
class ShownLogin:
    """An agent's copy of the user's login, which exists only while its command runs."""

    mounts: list[Mount]
    keep_in_step: Callable[[Command], Command]
    """Adds to the wrapped command the work of making the copy and of saving its renewals."""


class Backend(Protocol):
    """What enforces a sandbox. It is started before its first command, wraps each one, and is stopped at the end."""

    program: str
    install: str
    """What the user should do if the program is missing."""
    system: tuple[Path, ...]
    """The host's folders that every command sees, read-only. There are none if an image supplies the system."""

    async def start(self, spawner: Spawner) -> None:
        """Raises SandboxError, so that a sandbox which cannot work is never taken for a command that failed."""

    def wrap(self, sandbox: "Sandbox", command: Command) -> Command:
        """Returns the command on the host that runs `command` inside.

        All that it starts must stay below it, or be covered by its `delegation`.
        If the command has a `terminal`, that must become its controlling terminal inside.
        """

    async def stop(self, spawner: Spawner) -> None:
        """Removes whatever `start` and the commands have left."""


@dataclass(eq=False, repr=False)
class Sandbox:
    """A command in a sandbox sees the system, an empty home, /tmp and /var/tmp, and the `mounts`.

    The deeper mount wins, and of two at one place the later.
    """

    backend: Backend
    mounts: tuple[Mount, ...] = ()
    network: bool = False
    hosts: tuple[str, ...] | None = None
    """The hosts that it may reach through a proxy, although it has no `network`."""
    env: Mapping[str, str] = field(default_factory=dict)
    """The host's variables that it needs, beyond the harmless ones."""
    on_blocked: Callable[[str, str], None] | None = None
    """Called with each host that the proxy refuses, and the reason."""
    untrusted: tuple[Path, ...] = ()
    """The host's folders that any sandbox may have written. Nothing in them decides what this one is shown."""
    around: Callable[[], AbstractAsyncContextManager[None]] | None = None
    """The runner enters this before each command starts, and leaves it once the command's processes are gone."""
    login: ShownLogin | None = None
    login_hint: str | None = None
    """The advice to give if an agent that has no login file to show is refused."""
    on_secret: Callable[[str], None] | None = None
    """Called with each token of a login that the sandbox is shown."""

    def plus(self, mounts: Iterable[Mount], env: Mapping[str, str] | None = None) -> "Sandbox":
        return replace(self, mounts=(*self.mounts, *mounts), env={**self.env, **(env or {})})

    def showing(self, *paths: Path) -> "Sandbox":
        """Adds these paths of the host, read-only."""
        return self.plus(bind_mounts(*paths))

    def for_work_in(self, cwd: Path, artifacts: Path) -> "Sandbox":
        """Adds the run's artifacts, and makes sure that a program can start in `cwd`."""
        sandbox = self.plus(bind_mounts(artifacts, writable=True))
        if not sandbox.shows(cwd):
            raise SandboxError(f"`cwd` is {cwd}, outside the sandbox; add it to `sandbox.mounts`", retryable=False)
        if not sandbox.on_host(cwd).is_dir():
            raise SandboxError(f"the working directory {cwd} does not exist")
        return sandbox

    @property
    def has_image(self) -> bool:
        """Tells whether the sandbox's programs are those of an image, and not the host's."""
        return not self.backend.system

    @property
    def variables(self) -> dict[str, str]:
        """The variables that a command in it starts with."""
        host = inherited()
        if self.has_image:
            # An image has its own programs, and seldom the user's locale.
            variables = {name: host[name] for name in host if name in _VARIABLES_FOR_AN_IMAGE}
            variables["LANG"] = "C.UTF-8"
        else:
            variables = {name: host[name] for name in host if name in _HARMLESS_VARIABLES or name.startswith("LC_")}
        # Not /tmp, where a CI job's scratch home may lie: codex will not work from a home under $TMPDIR.
        variables["TMPDIR"] = "/var/tmp"
        return {**variables, **self.env}

    def suitable(self, of_worktree: Mapping[str, str]) -> dict[str, str]:
        """Returns the worktree's variables to set inside. An image gets none that lead to the host's Python."""
        if not self.has_image:
            return dict(of_worktree)
        return {name: value for name, value in of_worktree.items() if name not in _HOST_PYTHON_VARIABLES}

    def shows(self, path: Path) -> bool:
        """Tells whether the host's own `path` is visible inside."""
        visible = [mount.target for mount in self.mounts if mount.source]
        if not path.is_relative_to(home()):
            visible += self.backend.system
        return any(path.is_relative_to(folder) for folder in visible)

    def on_host(self, path: Path) -> Path:
        """Translates a path inside the sandbox to the host's path for the same file."""
        for mount in sorted(self.mounts, key=lambda mount: -len(mount.target.parts)):
            if mount.source and path.is_relative_to(mount.target):
                return mount.source / path.relative_to(mount.target)
        return path

    def describe(self) -> str:
        if self.hosts:
            network = f"only to {', '.join(self.hosts)}"
        elif self.network:
            network = "on"
        else:
            network = "off"
        writable = [str(mount.target) for mount in self.mounts if mount.source and mount.writable]
        return "\n".join([f"network {network}; writable:", *dict.fromkeys(writable)])

    def wrap(self, command: Command) -> Command:
        """Returns the command on the host that runs `command` inside, where it sees no variable but its own `env`."""
        sandbox = self
        if self.login:
            sandbox = self.plus(self.login.mounts)
        wrapped = self.backend.wrap(sandbox, command)
        if self.around:
            wrapped = wrapped.beside_also(self.around)
        if self.login:
            wrapped = self.login.keep_in_step(wrapped)
        return wrapped
