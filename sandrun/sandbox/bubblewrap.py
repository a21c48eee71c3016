"""The bubblewrap back end: Linux namespaces around the host's own system folders."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.process.capture import capture
from sandrun.process.spawn import Command, ProcessError, Spawner
from sandrun.sandbox.spec import Mount, Sandbox, bind_mounts, home, tmpfs

_SYSTEM = tuple(map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/opt", "/nix", "/sys")))
# Root may write these even without capabilities, and the kernel would act on that outside.
_KERNEL_CONTROLS = tuple(map(Path, ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")))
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
        probe = Sandbox(self, hosts=self._probed_hosts).wrap(Command(["true"], Path("/"), {"PATH": os.defpath}))
        try:
            output = await capture(spawner, probe, _PROBE_SECONDS)
            reason = None if output.code == 0 else output.reason or f"{self.program} gave no answer"
        except ProcessError as error:
            reason = f"{self.program} {error}"
        if reason:
            raise SandboxError("the sandbox cannot start", detail=reason, hint=self._advice, retryable=False)

    def wrap(self, sandbox: Sandbox, command: Command) -> Command:
        # No --die-with-parent: it would kill at once, where the guardian gives a grace.
        argv = [self._path, "--unshare-all", "--unshare-user", "--cap-drop", "ALL", "--new-session"]
        # Without this, root cannot start codex's own sandbox inside ours. It adds nothing to root's `chmod u+s`.
        argv += ["--cap-add", "CAP_SETFCAP"] * (os.geteuid() == 0)
        argv += ["--share-net"] * (sandbox.network or sandbox.hosts is not None) + ["--proc", "/proc", "--dev", "/dev"]
        mounts = [*_system_mounts(), *sandbox.mounts]
        for mount in sorted(mounts, key=lambda mount: len(mount.target.parts)):
            if mount.source is None:
                argv += ["--tmpfs", str(mount.target)]
            else:
                argv += ["--bind" if mount.writable else "--ro-bind", str(mount.source), str(mount.target)]
        # In bwrap's own environment, these would load a library of the sandbox's choosing on the host.
        for_loader = {name: value for name, value in command.env.items() if name.startswith(("LD_", "GCONV_PATH"))}
        argv += [word for name, value in for_loader.items() for word in ("--setenv", name, value)]
        argv += ["--remount-ro", "/", "--chdir", str(command.cwd), "--"]
        # Taken only inside, or Ctrl-C would end bwrap itself.
        argv += [*(["setsid", "--ctty", "--wait", "--"] if command.terminal is not None else []), *command.argv]
        env = {name: value for name, value in command.env.items() if name not in for_loader}
        wrapped = replace(command, argv=argv, cwd=Path("/"), env=env)
        if sandbox.hosts is None:
            return wrapped
        from sandrun.sandbox.network.proxy import behind_proxy  # Only a list needs h11 and ssl.

        return behind_proxy(self._path, sandbox, wrapped)

    async def stop(self, spawner: Spawner) -> None:
        """Nothing is left: the namespaces end with their command."""


class _BehindProxy(Bubblewrap):
    _probed_hosts = ()
    _advice = "a list of hosts needs one bwrap to run inside another, which this system's policy may forbid"


BEHIND_PROXY = _BehindProxy()
"""Started before the first sandbox with a list of hosts, which asks more of the system."""


def _system_mounts() -> Iterator[Mount]:
    yield from bind_mounts(*_SYSTEM, *(_KERNEL_CONTROLS if os.geteuid() == 0 else ()))
    # With systemd-resolved, this is a link into /run.
    yield from bind_mounts(Path("/etc/resolv.conf").resolve())
    yield from map(tmpfs, dict.fromkeys((Path("/tmp"), Path("/var/tmp"), Path.home(), home())))
