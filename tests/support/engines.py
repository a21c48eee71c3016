"""Finds a project's own containers and images among all that the engine holds."""

from contextlib import suppress

import psutil

from sandrun.sandbox.containers.engines import ENGINES
from sandrun.sandbox.containers.ownership import Inventory
from tests.support.containers import ENGINE


def containers_of(project, home=None):
    label = Inventory(home or project.home, ENGINES["podman"]).label_option().removeprefix("--")
    return project.command(ENGINE, "ps", "--all", f"--filter={label}", "--format={{.Names}}").exits(0).out.split()


def has_no_containers(project):
    """Nor the files of one."""
    return not (containers_of(project) or any(project.home.glob("containers/*/.sandrun-*")))


def images_of(project, home=None):
    repository = Inventory(home or project.home, ENGINES["podman"]).repository
    ours = ("--all", f"--filter=reference={repository}")
    names = project.command(ENGINE, "images", *ours, "--format={{.Repository}}:{{.Tag}}").exits(0).out.split()
    return {name for name in names if name.startswith(repository)}  # Podman lists each name of an image that matches.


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
