"""Gives a command a network namespace whose only way out is a proxy in the runner, for as long as it runs."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.process.shield import outlast_cancellation
from sandrun.process.spawn import Command
from sandrun.sandbox.network.connection import Connection
from sandrun.sandbox.network.rules import AllowList
from sandrun.sandbox.network.streams import Stream
from sandrun.sandbox.spec import Sandbox
from sandrun.workflow.hosts import Host

_LAUNCHER = Path(__file__).with_name("launcher.py")
_MOST_CONNECTIONS = 128
"""For one command at a time, as each takes two of the runner's descriptors. Further ones wait."""
_MOST_LISTENERS = 253
_SECONDS_WITHOUT_DESCRIPTORS = 0.1


def behind_proxy(bwrap: str, sandbox: Sandbox, command: Command) -> Command:
    """`command` is the sandbox's own bwrap, which must share the network that it is started in.

    The launcher runs before that one, so neither Python nor the runner's socket need be visible inside.
    """
    proxy = _Proxy(AllowList(sandbox.hosts or ()), sandbox.on_blocked or (lambda _host, _reason: None))
    services = ",".join(f"{each.name}:{each.port}" for each in proxy.allowed.loopback_services)
    namespace = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "--"]
    launcher = [sys.executable, "-IS", str(_LAUNCHER), str(proxy.handover), services]
    # The user's own proxy cannot be reached from inside, and its address may hold a password.
    hidden = ("http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy")
    env = {name: value for name, value in command.env.items() if name.lower() not in hidden}
    return replace(command, argv=[*namespace, *launcher, *command.argv], env=env, beside=proxy.serving)


class _Proxy:
    def __init__(self, allowed: AllowList, on_blocked: Callable[[str, str], None]) -> None:
        self.allowed, self._on_blocked = allowed, on_blocked
        # Not in $TMPDIR, which a sandbox may see, and which may be too long for a socket's path.
        self.handover = Path(f"/tmp/sandrun-proxy-{os.urandom(12).hex()}")
        self._room = asyncio.Semaphore(_MOST_CONNECTIONS)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        with ExitStack() as cleanup:
            try:
                door = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                door.bind(str(self.handover))
                cleanup.callback(self.handover.unlink, missing_ok=True)
                self.handover.chmod(0o600)
                door.listen()
            except OSError as error:
                raise SandboxError(f"the sandbox's proxy cannot start: {error}") from None
            server = asyncio.create_task(self._serve(door, cleanup))
            try:
                yield
            finally:
                server.cancel()
                await outlast_cancellation(asyncio.create_task(asyncio.wait([server])))
            if not server.cancelled():
                raise SandboxError(f"the sandbox's proxy failed: {server.exception()!r}")

    async def _serve(self, door: socket.socket, cleanup: ExitStack) -> None:
        await _readable(door)
        with door.accept()[0] as launcher:
            self.handover.unlink()
            await _readable(launcher)
            descriptors = socket.recv_fds(launcher, 1, _MOST_LISTENERS)[1]
        listeners = [cleanup.enter_context(socket.socket(fileno=each)) for each in descriptors]
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                listener.set_inheritable(False)
                service = None if listener is listeners[0] else Host(*listener.getsockname()[:2])
                tasks.create_task(self._accept(listener, service, tasks))
            await asyncio.Future()

    async def _accept(self, listener: socket.socket, service: Host | None, tasks: asyncio.TaskGroup) -> None:
        listener.setblocking(False)
        while True:
            await _readable(listener)
            await self._room.acquire()
            try:
                client = listener.accept()[0]
            except OSError:
                self._room.release()
                await asyncio.sleep(_SECONDS_WITHOUT_DESCRIPTORS)
            else:
                tasks.create_task(self._serve_client(client, service))

    async def _serve_client(self, accepted: socket.socket, service: Host | None) -> None:
        client = Stream(*await asyncio.open_connection(sock=accepted))
        try:
            await Connection(client, self.allowed, self._on_blocked).serve(service)
        finally:
            client.close()
            self._room.release()


async def _readable(source: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)
