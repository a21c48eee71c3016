"""Finds which version of an agent CLI is installed. The record shows it, and the launch of some CLIs depends on it."""

import asyncio
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.process.spawn import Command, ProcessError, Spawner, capture
from sandrun.providers.base import Provider

if TYPE_CHECKING:
    from sandrun.sandbox.spec import Backend, Sandbox

VERSION_SECONDS = 30
_VERSION = r"(?m)^(?:\w+ )?v?(\d+\.\d+\.\d+)\S*$"
_MANIFEST_BYTES = 1024 * 1024

_on_this_system: dict[tuple[str, int, int], str | None] = {}
"""The version of each program by its inode and time of change, as a CLI may update itself in the middle of a run."""
_in_images: "dict[tuple[Backend, str, str | None], str | None]" = {}
"""The version in each container, of each program, on each PATH."""


class UnsupportedVersion(Exception):
    """sandrun cannot enforce the permissions of the version that is installed."""


def at_version(provider: Provider, version: str) -> Provider:
    """The provider for one version of its CLI. Raises UnsupportedVersion."""
    try:
        if provider.for_version:
            provider = provider.for_version(tuple(map(int, version.split("."))))
        return provider._replace(version=version)
    except ValueError as error:
        fault = f"sandrun cannot enforce the permissions of {provider.program} {version}: {error}"
        raise UnsupportedVersion(f"{fault}; {provider.install}@{provider.tested}") from None


async def as_installed(
    provider: Provider, cwd: Path, env: Mapping[str, str], spawner: Spawner | None, sandbox: "Sandbox | None" = None
) -> Provider:
    """The provider for the installed version of its CLI.

    The CLI is started at most once, and only if there is a spawner and its launch depends on the answer.
    If no version is found, the provider is returned as it is. That is safe, as a version that would ignore the
    permissions of the default launch rejects that launch.
    """
    if not provider.for_version:
        spawner = None
    if sandbox and not sandbox.backend.system:
        version = await _version_in_image(provider, cwd, env, spawner, sandbox)
    else:
        version = await _version_on_this_system(provider, cwd, env, spawner, sandbox)
    if version is None:
        return provider
    return at_version(provider, version)


async def _version_in_image(
    provider: Provider, cwd: Path, env: Mapping[str, str], spawner: Spawner | None, sandbox: "Sandbox"
) -> str | None:
    if spawner is None:
        return None
    key = (sandbox.backend, provider.program, env.get("PATH"))
    async with _one_at_a_time(asyncio.get_running_loop()):
        if key not in _in_images:
            command = Command([provider.program, "--version"], cwd, env)
            _in_images[key] = await _printed_version(command, spawner, sandbox)
    return _in_images[key]


async def _version_on_this_system(
    provider: Provider, cwd: Path, env: Mapping[str, str], spawner: Spawner | None, sandbox: "Sandbox | None"
) -> str | None:
    found = provider.package and shutil.which(provider.program, path=env.get("PATH", os.defpath))
    if not found:
        return None
    status = os.stat(found)
    key = (found, status.st_ino, status.st_mtime_ns)
    async with _one_at_a_time(asyncio.get_running_loop()):
        if key not in _on_this_system:
            version = _packaged_version(Path(found).resolve(), provider.program)
            if version is None and provider.for_version:
                if spawner is None:
                    return None  # A later caller that has a spawner may yet find out.
                version = await _printed_version(Command([found, "--version"], cwd, env), spawner, sandbox)
            _on_this_system[key] = version
    return _on_this_system[key]


@cache
def _one_at_a_time(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    """Returns the loop's lock for looking up versions, so that parallel nodes do not each start the CLI."""
    return asyncio.Lock()


def _packaged_version(file: Path, program: str) -> str | None:
    """The version of the npm package that has this very file as its program."""
    for folder in file.parents[:3]:
        manifest = folder / "package.json"
        with suppress(OSError, ValueError, LookupError, TypeError):
            if manifest.is_file() and manifest.stat().st_size < _MANIFEST_BYTES:
                package = json.loads(manifest.read_bytes())
                version = re.match(_VERSION, package["version"])
                if version and folder / package["bin"][program] == file:
                    return version[1]
    return None


async def _printed_version(command: Command, spawner: Spawner, sandbox: "Sandbox | None") -> str | None:
    if sandbox:  # The program may be one that an earlier node wrote there.
        from sandrun.sandbox.programs import with_program

        sandbox, command = with_program(sandbox, command)
        command = sandbox.wrap(command)
    with suppress(ProcessError):
        output = await capture(spawner, command, VERSION_SECONDS)
        # An old pi prints its version on stderr.
        version = re.search(_VERSION, output.text or output.reason)
        if version and output.code == 0:
            return version[1]
    return None
