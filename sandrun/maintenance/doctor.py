"""`doctor`: checks that this machine has what workflows need. It asks programs for versions, and calls no model."""

import asyncio
import os
import re
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from sandrun.errors import SandboxError
from sandrun.git.calls import OLDEST_GIT
from sandrun.nodes.agent.cli_version import VERSION_SECONDS, UnsupportedVersion, at_version
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Command, ProcessError, Spawner, capture, inherited
from sandrun.providers.base import Provider
from sandrun.providers.registry import CLIS
from sandrun.records.store import home_folder
from sandrun.sandbox.backends import BUBBLEWRAP
from sandrun.sandbox.containers.engines import ENGINES, Engine
from sandrun.sandbox.spec import Backend

Verdict = Literal["ok", "untested", "missing", "broken"]


@dataclass(eq=False, repr=False)
class Finding:
    """One line of the report. It `is_fatal` if what it found keeps every workflow from running."""

    name: str
    verdict: Verdict
    version: str = ""
    advice: str = ""
    is_fatal: bool = False


def check_machine() -> list[Finding]:
    return [*run_loop(_check_programs()), _check_records()]


async def _check_programs() -> list[Finding]:
    with closing(Spawner()) as spawner:
        checks = [_check_cli(provider, spawner) for provider in CLIS.values()]
        checks += [_check_bash(spawner), _check_git(spawner), _check_sandbox(BUBBLEWRAP, spawner)]
        checks += [_check_engine(engine, spawner) for engine in ENGINES.values()]
        return await asyncio.gather(*checks)


async def _ask_version(program: str, install: str, spawner: Spawner) -> Finding:
    if not shutil.which(program):
        return Finding(program, "missing", advice=install)
    try:
        output = await capture(spawner, Command([program, "--version"], Path.cwd(), inherited()), VERSION_SECONDS)
    except ProcessError as error:
        return Finding(program, "broken", advice=f"it {error}")
    version = re.search(r"\d+\.\d+(\.\d+)?", output.text or output.reason)  # pi prints its version on stderr.
    if output.code == 0 and version:
        return Finding(program, "ok", version[0])
    if not isinstance(output.code, int):
        return Finding(program, "broken", advice=f"`{program} --version` hung for {VERSION_SECONDS}s")
    return Finding(program, "broken", advice=f"`{program} --version` gave no version: {output.reason}")


async def _check_cli(provider: Provider, spawner: Spawner) -> Finding:
    finding = await _ask_version(provider.program, provider.install, spawner)
    if finding.verdict != "ok":
        return finding
    try:
        installed = at_version(provider, finding.version)
    except UnsupportedVersion as error:
        return Finding(finding.name, "broken", finding.version, str(error))
    if finding.version != installed.tested:
        advice = f"tested with {provider.tested}; if it misbehaves: {provider.install}@{provider.tested}"
        return replace(finding, verdict="untested", advice=advice)
    if installed.package != provider.package:
        return replace(finding, advice=f"the current package is {provider.package}")
    return finding


async def _check_bash(spawner: Spawner) -> Finding:
    finding = await _ask_version("bash", "`run` scripts need it; install your system's bash", spawner)
    return replace(finding, is_fatal=finding.verdict != "ok")


async def _check_git(spawner: Spawner) -> Finding:
    finding = await _ask_version("git", "`worktree` and `expect.changes` need it; install your system's git", spawner)
    if finding.verdict != "ok":
        return finding
    version = tuple(int(number) for number in finding.version.split("."))
    if version < OLDEST_GIT:
        oldest = ".".join(str(number) for number in OLDEST_GIT)
        return replace(finding, verdict="untested", advice=f"`merge: true` needs {oldest}")
    return finding


async def _check_sandbox(backend: Backend, spawner: Spawner) -> Finding:
    finding = await _ask_version(backend.program, f"for `sandbox`, {backend.install}", spawner)
    if finding.verdict == "ok":
        try:
            await backend.start(spawner)
        except SandboxError as error:
            return Finding(finding.name, "broken", finding.version, f"{error.info.detail}; {error.info.hint}")
        await backend.stop(spawner)
    return finding


async def _check_engine(engine: Engine, spawner: Spawner) -> Finding:
    """Asks a container engine for `info` too, as `--version` says only that its client works."""
    advice = f"only for `sandbox: {{type: {engine.program}}}`; {engine.install}"
    fault = None
    try:
        # This comes first. Under a keeper, even `--version` could start the process that Podman leaves for later calls.
        if shutil.which(engine.program):
            await engine.ask("info")
    except SandboxError as error:
        fault = " ".join(error.info.message.split())
    finding = await _ask_version(engine.program, advice, spawner)
    if fault:
        return replace(finding, verdict="broken", advice=fault)
    return finding


def _check_records() -> Finding:
    home = home_folder()
    nearest = next(each for each in (home, *home.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return Finding("records", "ok", advice=str(home))
    advice = f"{home} cannot be written; set SANDRUN_HOME to a folder that can"
    return Finding("records", "broken", advice=advice, is_fatal=True)
