"""The back ends of one attempt, or of a command such as `clean`: it makes, starts and stops them."""

import asyncio
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun.errors import SandboxError
from sandrun.process.spawn import Spawner
from sandrun.sandbox.bubblewrap import Bubblewrap
from sandrun.sandbox.spec import Backend, ContainerSpec

if TYPE_CHECKING:
    from sandrun.sandbox.containers.backend import Container

BUBBLEWRAP = Bubblewrap()


def program_for(kind: str) -> tuple[str, str]:
    """The program that a `type` of sandbox needs, and how to get it."""
    if kind == "bubblewrap":
        return BUBBLEWRAP.program, BUBBLEWRAP.install
    from sandrun.sandbox.containers.engines import ENGINES  # A run without containers loads none of their code.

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
        """`specs` are the containers that the run declares. `tell` hears of a build or a pull."""
        self._spawner, self._home, self._run_id, self._tell = spawner, home, run_id, tell
        self._specs = list(specs)
        self._containers: dict[ContainerSpec, Container] = {}
        self._started: set[Backend] = set()
        self._for_git: Backend | None = None
        self._choosing = asyncio.Lock()

    def container(self, spec: ContainerSpec) -> "Container":
        from sandrun.sandbox.containers.backend import Container

        if spec not in self._containers:
            self._containers[spec] = Container(spec, self._home, self._run_id or os.urandom(6).hex(), self._tell)
        return self._containers[spec]

    def pinned(self, backend: Backend) -> ContainerSpec | None:
        """What gives this very container again, once it has started."""
        containers = (each for each in self._containers.values() if each is backend)
        return next((each.spec._replace(image=each.image_id, build=None) for each in containers), None)

    def copied_into_images(self) -> list[Path]:
        if not (files := [spec.build for spec in self._specs if spec.build]):
            return []
        from sandrun.sandbox.containers.builds import copied_by

        return [path for file in files for path in copied_by(file)]

    async def start(self, backend: Backend) -> None:
        if backend not in self._started:
            await backend.start(self._spawner)
            self._started.add(backend)

    async def for_git(self) -> Backend:
        """The host's own git in bubblewrap, which is the quickest; else in an engine that the run has anyway."""
        async with self._choosing:
            if self._for_git is None:
                self._for_git = await self._first_that_starts([BUBBLEWRAP, *map(self.container, self._specs_for_git())])
        return self._for_git

    async def _first_that_starts(self, backends: list[Backend]) -> Backend:
        """Or else the last, which then says why it cannot."""
        for backend in backends[:-1]:
            with suppress(SandboxError):
                await self.start(backend)
                return backend
        return backends[-1]

    def _specs_for_git(self) -> list[ContainerSpec]:
        if sys.platform != "linux":
            return self._specs[:1]  # The host's programs do not run in a container.
        engines = [spec.engine for spec in self._specs]
        if self._run_id is None:
            from sandrun.sandbox.containers.engines import ENGINES
            from sandrun.sandbox.containers.ownership import holdings_of

            # A store into which a run is being imported may have used none yet.
            engines = [each.engine.program for each in holdings_of(self._home)] or list(ENGINES)
        return [ContainerSpec(engine) for engine in dict.fromkeys(engines) if shutil.which(engine)]

    async def stop(self) -> None:
        backends, self._started = {*self._started, *self._containers.values()}, set()
        for backend in backends:
            await backend.stop(self._spawner)
