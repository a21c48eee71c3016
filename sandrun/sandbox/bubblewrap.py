"""The bubblewrap back end: Linux namespaces around the host's own system folders."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.process.spawn import Command, ProcessError, Spawner, capture
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, empty_folders, outermost_first

_SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/sys")))
# Root may write these even without capabilities, and the kernel would act on that outside.
_KERNEL_CONTROLS = tuple(map(Path, ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")))
_LOADER_VARIABLES = ("LD_", "GCONV_PATH")
_PROBE_SECONDS = 30
_NO_NAMESPACES = (
    "it needs user namespaces, which a container's profile may forbid; on Ubuntu 24.04 and later, allow them with "
    "`sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0`, or for bwrap alone as docs/ci.md shows"
)


class Bubblewrap:
    program = "bwrap"
    install = "install bubblewrap, as with `sudo apt install bubblewrap` or `sudo dnf install bubblewrap` (Linux only)"
    system = _SYSTEM
    _probed_hosts: tuple[str, ...] | None = None
    _advice = _NO_NAMESPACES

    @cached_property
    def _path(self) -> str:
        return shutil.which(self.program) or self.program

    async def start(self, spawner: Spawner) -> None:
        reason = await self._why_probe_fails(spawner)
        if reason:
            raise SandboxError("the sandbox cannot start", detail=reason, hint=self._advice, retryable=False)

    async def _why_probe_fails(self, spawner: Spawner) -> str | None:
        probe = Sandbox(self, hosts=self._probed_hosts).wrap(Command(["true"], Path("/"), {"PATH": os.defpath}))
        try:
            output = await capture(spawner, probe, _PROBE_SECONDS)
        except ProcessError as error:
            return f"{self.program} {error}"
        if output.code == 0:
            return None
        return output.reason or f"{self.program} gave no answer"

    def wrap(self, sandbox: Sandbox, command: Command) -> Command:
        # There is no --die-with-parent: it would kill at once, where the guardian gives a grace.
        argv = [self._path, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session"]
        if os.geteuid() == 0:
            # Without this, root cannot start codex's own sandbox inside ours. It adds nothing to root's `chmod u+s`.
            argv += ["--cap-add", "CAP_SETFCAP"]
        if sandbox.network or sandbox.hosts is not None:
            argv.append("--share-net")
        argv += ["--proc", "/proc", "--dev", "/dev"]
        for mount in outermost_first([*_system_mounts(), *sandbox.mounts]):
            argv += _mount_options(mount)
        env = {}
        for name, value in command.env.items():
            if name.startswith(_LOADER_VARIABLES):
                # In bwrap's own environment, this would load a library of the sandbox's choosing on the host.
                argv += ["--setenv", name, value]
            else:
                env[name] = value
        argv += ["--remount-ro", "/", "--chdir", str(command.cwd), "--"]
        if command.terminal is not None:
            # The terminal is taken only inside, or Ctrl-C would end bwrap itself.
            argv += ["setsid", "--ctty", "--wait", "--"]
        wrapped = replace(command, argv=[*argv, *command.argv], cwd=Path("/"), env=env)
        if sandbox.hosts is None:
            return wrapped
        from sandrun.sandbox.network.proxy import behind_proxy  # Only a list of hosts needs the proxy and h11.

        return behind_proxy(self._path, sandbox, wrapped)

    async def stop(self, spawner: Spawner) -> None:
        """Nothing is left: the namespaces end with their command."""


class _BehindProxy(Bubblewrap):
    """This back end's probe has an empty list of hosts, and so runs one bwrap inside another."""

    _probed_hosts = ()
    _advice = "a list of hosts needs one bwrap to run inside another, which this system's policy may forbid"


BEHIND_PROXY = _BehindProxy()
"""This is started before the first sandbox with a list of hosts, which asks more of the system."""


def _mount_options(mount: Mount) -> list[str]:
    if mount.source is None:
        return ["--tmpfs", str(mount.target)]
    if mount.writable:
        return ["--bind", str(mount.source), str(mount.target)]
    return ["--ro-bind", str(mount.source), str(mount.target)]


def _system_mounts() -> Iterator[Mount]:
    yield from bind_mounts(*_SYSTEM)
    if os.geteuid() == 0:
        yield from bind_mounts(*_KERNEL_CONTROLS)
    # With systemd-resolved, this is a link into /run.
    yield from bind_mounts(Path("/etc/resolv.conf").resolve())
    yield from empty_folders()
