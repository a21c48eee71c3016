"""Makes, starts and stops the back ends of one attempt, or of a command such as `clean`."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from sandrun.errors import SandboxError
from sandrun.process.spawn import Spawner
from sandrun.sandbox.bubblewrap import Bubblewrap
from sandrun.sandbox.containers.backend import Container
from sandrun.sandbox.containers.builds import copied_by
from sandrun.sandbox.containers.engines import ENGINES
from sandrun.sandbox.containers.ownership import inventories_of
from sandrun.sandbox.spec import Backend
from sandrun.workflow.graph import ContainerSpec

BUBBLEWRAP = Bubblewrap()


def program_for(kind: str) -> tuple[str, str]:
    """Returns the program that a `type` of sandbox needs, and how to get it."""
    if kind == "bubblewrap":
        return BUBBLEWRAP.program, BUBBLEWRAP.install
    return ENGINES[kind].program, ENGINES[kind].install


class Backends:
    def __init__(
        self,
        spawner: Spawner,
        home: Path,
        run_id: str | None = None,
        specs: Iterable[ContainerSpec] = (),
        tell: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`specs` are the containers that the run declares. `tell` is called when a build or a pull begins."""
        self._spawner = spawner
        self._home = home
        self._run_id = run_id
        self._specs = list(specs)
        self._tell = tell
        self._containers: dict[ContainerSpec, Container] = {}
        self._started: set[Backend] = set()
        self._for_git: Backend | None = None
        self._choosing_for_git = asyncio.Lock()

    def container(self, spec: ContainerSpec) -> Container:
        if spec not in self._containers:
            owner = self._run_id or os.urandom(6).hex()
            self._containers[spec] = Container(spec, self._home, owner, self._tell)
        return self._containers[spec]

    def pinned(self, backend: Backend) -> ContainerSpec | None:
        """Returns a spec that names a started container's image by its id, and so gives the same container again."""
        for container in self._containers.values():
            if container is backend:
                return container.spec._replace(image=container.image_id, build=None)
        return None

    def copied_into_images(self) -> list[Path]:
        """Returns the files and folders that the builds of the run's images copy."""
        paths = []
        for spec in self._specs:
            if spec.build:
                paths += copied_by(spec.build)
        return paths

    async def start(self, backend: Backend) -> None:
        if backend not in self._started:
            await backend.start(self._spawner)
            self._started.add(backend)

    async def for_git(self) -> Backend:
        """Chooses where sandrun's own git calls run: in bubblewrap, the quickest, or else in an engine of the run's."""
        async with self._choosing_for_git:
            if self._for_git is None:
                containers = map(self.container, self._specs_for_git())
                self._for_git = await self._first_that_starts([BUBBLEWRAP, *containers])
        return self._for_git

    async def _first_that_starts(self, backends: list[Backend]) -> Backend:
        """The last one is returned untried. If it cannot start either, its error is the one that the user sees."""
        for backend in backends[:-1]:
            with suppress(SandboxError):
                await self.start(backend)
                return backend
        return backends[-1]

    def _specs_for_git(self) -> list[ContainerSpec]:
        if sys.platform != "linux":
            return self._specs[:1]  # The host's programs do not run in a container.
        if self._run_id is None:
            used = [inventory.engine.program for inventory in inventories_of(self._home)]
            engines = used or list(ENGINES)  # A store into which a run is being imported may have used none yet.
        else:
            engines = [spec.engine for spec in self._specs]
        return [ContainerSpec(engine) for engine in dict.fromkeys(engines) if shutil.which(engine)]

    async def stop(self) -> None:
        backends = {*self._started, *self._containers.values()}
        self._started = set()
        for backend in backends:
            await backend.stop(self._spawner)
