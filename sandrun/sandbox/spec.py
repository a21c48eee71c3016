"""A sandbox, described without regard to what enforces it."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import field, replace
from pathlib import Path
from typing import NamedTuple, Protocol

from sandrun.light_dataclasses import light_dataclass
from sandrun.process.spawn import Command, Spawner, inherited

_HARMLESS = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "TERM", "TZ", "LANG", "LANGUAGE", "NO_COLOR")
_FOR_AN_IMAGE = ("HOME", "USER", "LOGNAME", "TERM", "TZ", "NO_COLOR")


@light_dataclass
class Mount:
    target: Path
    source: Path | None
    """None for an empty folder that is gone with the command."""
    writable: bool = False


def bind_mounts(*paths: Path, writable: bool = False) -> list[Mount]:
    """Mounts that make those of `paths` that exist visible inside, each at its own place."""
    return [Mount(path, path, writable) for path in paths if path.exists()]


def tmpfs(path: Path) -> Mount:
    return Mount(path, None, writable=True)


@light_dataclass
class ShownLogin:
    """An agent's copy of the user's login, which exists only while its command runs."""

    mounts: list[Mount]
    keep_in_step: Callable[[Command], Command]
    """Adds to the wrapped command the work of making the copy and of saving its renewals."""


class ContainerSpec(NamedTuple):
    engine: str
    image: str | None = None
    build: Path | None = None
    """The Containerfile."""
    args: tuple[str, ...] = ()


class Backend(Protocol):
    """What enforces a sandbox. It is started before its first command, wraps each one, and is stopped at the end."""

    program: str
    install: str
    """What to do if the program is missing."""
    system: tuple[Path, ...]
    """The host's folders that every command sees, read-only. Empty if an image supplies the system."""

    async def start(self, spawner: Spawner) -> None:
        """Raises SandboxError, so that a sandbox which cannot work is never taken for a command that failed."""

    def wrap(self, sandbox: "Sandbox", command: Command) -> Command:
        """The command on the host that runs this one inside. What it starts stays below it, or is `delegation`'s.

        If the command has a `terminal`, that must become its controlling terminal inside.
        """

    async def stop(self, spawner: Spawner) -> None:
        """Removes whatever `start` and the commands have left."""


@light_dataclass
class Sandbox:
    """A command in it sees the system, an empty home, /tmp and /var/tmp, and these mounts.

    The deeper mount wins, and of two at one place the later.
    """

    backend: Backend
    mounts: tuple[Mount, ...] = ()
    network: bool = False
    hosts: tuple[str, ...] | None = None
    """Without `network`, those that it may reach all the same, through a proxy."""
    env: Mapping[str, str] = field(default_factory=dict)
    """What it needs of the host's variables, beyond the harmless ones."""
    on_blocked: Callable[[str, str], None] | None = None
    """Is told each host that the proxy refuses, and why."""
    untrusted: tuple[Path, ...] = ()
    """The host's folders that any sandbox may have written. Nothing in them decides what this one is shown."""
    around: Callable[[], AbstractAsyncContextManager[None]] | None = None
    """What the runner does before each command starts, and once its tree is gone."""
    login: ShownLogin | None = None
    login_hint: str | None = None
    """For an agent that has no login file to show, in case it is then refused."""
    on_secret: Callable[[str], None] | None = None
    """Is told each token of a login that the sandbox is shown."""

    def plus(self, mounts: Iterable[Mount], env: Mapping[str, str] | None = None) -> "Sandbox":
        return replace(self, mounts=(*self.mounts, *mounts), env={**self.env, **(env or {})})

    @property
    def variables(self) -> dict[str, str]:
        harmless = {name: text for name, text in inherited().items() if name in _HARMLESS or name.startswith("LC_")}
        if not self.backend.system:  # An image has its own programs, and seldom the user's locale.
            harmless = {name: text for name, text in harmless.items() if name in _FOR_AN_IMAGE} | {"LANG": "C.UTF-8"}
        # Not /tmp, where a CI job's scratch home may lie: codex will not work from a home under $TMPDIR.
        return {**harmless, "TMPDIR": "/var/tmp", **self.env}

    def suitable(self, of_worktree: Mapping[str, str]) -> dict[str, str]:
        """A worktree's variables. Those that lead to the host's Python would replace an image's own."""
        left_out = () if self.backend.system else ("PATH", "VIRTUAL_ENV", "PYTHONPATH")
        return {name: value for name, value in of_worktree.items() if name not in left_out}

    def shows(self, path: Path) -> bool:
        """Whether the host's own `path` is visible inside."""
        sources = (mount.target for mount in self.mounts if mount.source)
        system = () if path.is_relative_to(home()) else self.backend.system
        return any(path.is_relative_to(folder) for folder in (*system, *sources))

    def on_host(self, path: Path) -> Path:
        """Where what is at `path` inside lies outside."""
        for mount in sorted(self.mounts, key=lambda mount: -len(mount.target.parts)):
            if mount.source and path.is_relative_to(mount.target):
                return mount.source / path.relative_to(mount.target)
        return path

    def describe(self) -> str:
        writable = (str(mount.target) for mount in self.mounts if mount.source and mount.writable)
        network = f"only to {', '.join(self.hosts)}" if self.hosts else "on" if self.network else "off"
        return "\n".join([f"network {network}; writable:", *dict.fromkeys(writable)])

    def wrap(self, command: Command) -> Command:
        """The command's `env` is all that it will see."""
        wrapped = self.backend.wrap(self.plus(self.login.mounts) if self.login else self, command)
        if self.around:
            wrapped = wrapped.beside_also(self.around)
        if self.login:
            wrapped = self.login.keep_in_step(wrapped)
        return wrapped


def home() -> Path:
    return Path.home().resolve()
