"""Which version of an agent CLI is installed, for the record, and for those that must be launched by it."""

import asyncio
import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from sandrun.process.spawn import Command, ProcessError, Spawner, capture
from sandrun.providers.base import Provider
from sandrun.sandbox.programs import with_program
from sandrun.sandbox.spec import Backend, Sandbox

VERSION_SECONDS = 30
_VERSION = re.compile(r"^(?:\w+ )?v?(\d+\.\d+\.\d+)\S*$", re.MULTILINE)
_MANIFEST_BYTES = 1024 * 1024
_known: dict[tuple[Path, int], str | None] = {}
"""By a program's file and its time, as a CLI may update itself in the middle of a run."""
_in_images: dict[tuple[Backend, str, str | None], str | None] = {}


class UnsupportedVersion(Exception):
    """One whose permissions sandrun cannot enforce."""


def at_version(provider: Provider, version: str) -> Provider:
    try:
        if provider.for_version:
            provider = provider.for_version(tuple(map(int, version.split("."))))
        return replace(provider, version=version)
    except ValueError as error:
        fault = f"sandrun cannot enforce the permissions of {provider.program} {version}: {error}"
        raise UnsupportedVersion(f"{fault}; {provider.install}@{provider.tested}") from None


async def as_installed(
    provider: Provider, cwd: Path, env: Mapping[str, str], spawner: Spawner | None, sandbox: Sandbox | None = None
) -> Provider:
    """Starts the CLI at most once, and only with a spawner and if its launch depends on the answer.

    Where no version is found, the provider's own launch holds, which one that would ignore its permissions rejects.
    """
    if not provider.for_version:
        spawner = None
    if sandbox and not sandbox.backend.system:
        if spawner is None:
            return provider
        async with _one_at_a_time(asyncio.get_running_loop()):
            if (place := (sandbox.backend, provider.program, env.get("PATH"))) not in _in_images:
                _in_images[place] = await _printed_version(
                    Command([provider.program, "--version"], cwd, env), spawner, sandbox
                )
        return at_version(provider, version) if (version := _in_images[place]) else provider
    found = provider.package and shutil.which(provider.program, path=env.get("PATH", os.defpath))
    if not found:
        return provider
    file = Path(found).resolve()
    key = (file, file.stat().st_mtime_ns)
    async with _one_at_a_time(asyncio.get_running_loop()):
        if key not in _known:
            if version := _packaged_version(file, provider.program):
                _known[key] = version
            elif spawner:
                _known[key] = await _printed_version(Command([found, "--version"], cwd, env), spawner, sandbox)
            elif not provider.for_version:
                _known[key] = None
    return at_version(provider, version) if (version := _known.get(key)) else provider


@cache
def _one_at_a_time(loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


def _packaged_version(file: Path, program: str) -> str | None:
    """From the npm package that has this very file as its program."""
    for folder in file.parents[:3]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            if (manifest := folder / "package.json").is_file() and manifest.stat().st_size < _MANIFEST_BYTES:
                package = json.loads(manifest.read_bytes())
                if folder / package["bin"][program] == file and (version := _VERSION.match(package["version"])):
                    return version[1]
    return None


async def _printed_version(command: Command, spawner: Spawner, sandbox: Sandbox | None) -> str | None:
    if sandbox:  # The program may be one that an earlier node wrote there.
        sandbox, command = with_program(sandbox, command)
        command = sandbox.wrap(command)
    with suppress(ProcessError):
        output = await capture(spawner, command, VERSION_SECONDS)
        # An old pi prints its version on stderr.
        if output.code == 0 and (version := _VERSION.search(output.text or output.reason)):
            return version[1]
    return None
