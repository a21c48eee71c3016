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
from sandrun.process.loop import outlast_cancellation
from sandrun.process.spawn import Command
from sandrun.sandbox.network.connection import AllowList, Connection
from sandrun.sandbox.network.forwarding import Stream
from sandrun.sandbox.spec import PROXY_NAMES, Sandbox
from sandrun.workflow.hosts import Host

_LAUNCHER = Path(__file__).with_name("launcher.py")
_MOST_CONNECTIONS = 128
"""One command may have this many at a time, as each takes two of the runner's descriptors. Further ones wait."""
_MOST_LISTENERS = 253
"""Linux passes at most this many descriptors in one message."""
_SECONDS_AFTER_FAILED_ACCEPT = 0.1


def behind_proxy(bwrap: str, sandbox: Sandbox, command: Command) -> Command:
    """Wraps `command` so that it starts in a new network namespace, whose only way out is the proxy.

    `command` is the sandbox's own bwrap, which must share the network that it is started in. The launcher runs before
    that bwrap, so neither Python nor the runner's socket need be visible inside the sandbox.
    """
    proxy = _Proxy(AllowList(sandbox.hosts or ()), sandbox.on_blocked or (lambda _host, _reason: None))
    services = ",".join(f"{each.name}:{each.port}" for each in proxy.allowed.loopback_services)
    namespace = [bwrap, "--unshare-user", "--unshare-net", "--dev-bind", "/", "/", "--"]
    launcher = [sys.executable, "-IS", str(_LAUNCHER), str(proxy.handover_path), services]
    # The user's own proxy cannot be reached from inside, and its address may hold a password.
    env = {name: value for name, value in command.env.items() if name.lower() not in PROXY_NAMES}
    return replace(command, argv=[*namespace, *launcher, *command.argv], env=env, beside=proxy.serving)


class _Proxy:
    def __init__(self, allowed: AllowList, on_blocked: Callable[[str, str], None]) -> None:
        self.allowed = allowed
        self._on_blocked = on_blocked
        # The launcher hands its listeners over here.
        # It is not in $TMPDIR, which a sandbox may see, and which may be too long for a socket's path.
        self.handover_path = Path(f"/tmp/sandrun-proxy-{os.urandom(12).hex()}")
        self._free_slots = asyncio.Semaphore(_MOST_CONNECTIONS)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        with ExitStack() as cleanup:
            try:
                handover_socket = cleanup.enter_context(socket.socket(socket.AF_UNIX))
                handover_socket.bind(str(self.handover_path))
                cleanup.callback(self.handover_path.unlink, missing_ok=True)
                self.handover_path.chmod(0o600)
                handover_socket.listen()
            except OSError as error:
                raise SandboxError(f"the sandbox's proxy cannot start: {error}") from None
            server = asyncio.create_task(self._serve(handover_socket, cleanup))
            try:
                yield
            finally:
                server.cancel()
                await outlast_cancellation(asyncio.create_task(asyncio.wait([server])))
            if not server.cancelled():
                raise SandboxError(f"the sandbox's proxy failed: {server.exception()!r}")

    async def _serve(self, handover_socket: socket.socket, cleanup: ExitStack) -> None:
        await _readable(handover_socket)
        with handover_socket.accept()[0] as launcher:
            self.handover_path.unlink()
            await _readable(launcher)
            descriptors = socket.recv_fds(launcher, 1, _MOST_LISTENERS)[1]
        listeners = [cleanup.enter_context(socket.socket(fileno=each)) for each in descriptors]
        async with asyncio.TaskGroup() as tasks:
            for listener in listeners:
                listener.set_inheritable(False)
                service = None
                if listener is not listeners[0]:  # The first is the proxy's own.
                    service = Host(*listener.getsockname()[:2])
                tasks.create_task(self._accept(listener, service, tasks))
            await asyncio.Future()  # Serve until cancelled.

    async def _accept(self, listener: socket.socket, service: Host | None, tasks: asyncio.TaskGroup) -> None:
        listener.setblocking(False)
        while True:
            await _readable(listener)
            await self._free_slots.acquire()
            try:
                client = listener.accept()[0]
            except OSError:
                self._free_slots.release()
                await asyncio.sleep(_SECONDS_AFTER_FAILED_ACCEPT)
            else:
                tasks.create_task(self._serve_client(client, service))

    async def _serve_client(self, accepted: socket.socket, service: Host | None) -> None:
        client = Stream(*await asyncio.open_connection(sock=accepted))
        try:
            await Connection(client, self.allowed, self._on_blocked).serve(service)
        finally:
            client.close()
            self._free_slots.release()


async def _readable(source: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(source, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(source)
