"""Finds a project's own containers and images among all that the user's Podman holds."""

from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sandrun.sandbox.containers.engines import ENGINES
from sandrun.sandbox.containers.ownership import Holdings

ENGINE_NAMES = [pytest.param(name, marks=pytest.mark.container) for name in ENGINES]


def containers_of(project, home=None):
    label = Holdings(home or project.home, ENGINES["podman"]).label_option().removeprefix("--")
    return project.command("podman", "ps", "--all", f"--filter={label}", "--format={{.Names}}").exits(0).out.split()


def has_no_containers(project):
    """Nor the files of one."""
    folder = Path(project.env.get("XDG_RUNTIME_DIR", "/tmp"))
    files = [path for run in project.run_folders for path in folder.glob(f"sandrun-{run.name}-*")]
    return not (containers_of(project) or files)


def images_of(project, home=None):
    repository = Holdings(home or project.home, ENGINES["podman"]).repository
    names = project.command("podman", "images", "--format={{.Repository}}:{{.Tag}}").exits(0).out.split()
    return {name for name in names if name.startswith(repository)}


def kill_with_keepers(running):
    """The runner, its guardian, its keepers and their clients, so that only the containers are left."""
    runner = psutil.Process(running.pid)
    (guardian,) = runner.children()
    keepers = guardian.children()
    clients = [each for keeper in keepers for each in keeper.children() if "--sig-proxy=false" in each.cmdline()]
    for each in (runner, guardian, *keepers):
        each.suspend()
    for each in (guardian, *keepers, runner, *clients):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    running.wait()
