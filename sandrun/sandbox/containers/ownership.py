"""Which containers and images are whose, so that only sandrun's own are ever removed, and only once nothing uses them.

A container is labelled with its store, and named after its owner: a run, or a passing command. A built image is named
after its store. Each owner has a note in `$SANDRUN_HOME/containers/ENGINE`, which lists its built images and is locked
while the owner lives.
"""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import SandboxError
from sandrun.process.delegated import remove_files
from sandrun.sandbox.containers.engines import ENGINES, Engine
from sandrun.text import digest

_STORE_LABEL = "sandrun.store"


class Holdings:
    """What one store has in one engine."""

    def __init__(self, home: Path, engine: Engine) -> None:
        self.engine, self.notes = engine, home / "containers" / engine.program
        # Two machines or CI jobs may share an engine, and have their stores at one path.
        self._store = digest(os.uname().nodename, str(home))[:12]
        self.repository = f"localhost/sandrun-{self._store}"

    def label_option(self) -> str:
        return f"--label={_STORE_LABEL}={self._store}"

    def folder_of(self, container: str) -> Path:
        """For its script. An engine in a virtual machine sees the store, as it must for a worktree, but not $TMPDIR."""
        return self.notes / f".{container}"

    @contextmanager
    def note(self, owner: str, image: str | None) -> Iterator[None]:
        with ExitStack() as held:
            try:
                for folder in (self.notes.parent.parent, self.notes.parent, self.notes):
                    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
                file = held.enter_context((self.notes / owner).open("a"))
                fcntl.flock(file, fcntl.LOCK_SH)
                print(image or "", file=file, flush=True)
            except OSError as error:
                raise SandboxError(f"{self.notes} cannot be written: {error.strerror}") from None
            yield

    def is_live(self, owner: str) -> bool:
        try:
            with (self.notes / owner).open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    @asynccontextmanager
    async def building(self, tag: str) -> AsyncIterator[None]:
        """Runs that want the same image take turns, so that one builds it."""
        with (self.notes / f".{tag.rpartition(':')[2]}").open("a") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await asyncio.sleep(0.1)
            yield

    async def containers(self) -> list[str]:
        """Their names, which `owner_of` reads."""
        ours = f"--filter=label={_STORE_LABEL}={self._store}"
        return (await self.engine.ask("ps", "--all", ours, "--format={{.Names}}")).split()

    async def remove(self, containers: list[str]) -> None:
        await self.engine.ask(*self.engine.removal(*containers))
        for name in containers:
            remove_files(str(self.folder_of(name)))

    async def images(self) -> list[str]:
        names = (await self.engine.ask("images", "--format={{.Repository}}:{{.Tag}}")).split()
        return sorted({name for name in names if name.startswith(f"{self.repository}:") and "<" not in name})


def container_name(owner: str) -> str:
    return f"sandrun-{owner}-{os.urandom(6).hex()}"


def owner_of(container: str) -> str:
    return container.removeprefix("sandrun-").rpartition("-")[0]


def holdings_of(home: Path) -> list[Holdings]:
    """Only for the engines that this store has used."""
    return [each for engine in ENGINES.values() if (each := Holdings(home, engine)).notes.is_dir()]


async def remove_containers_of(run_id: str, home: Path) -> None:
    for holdings in holdings_of(home):
        containers = await holdings.containers() if (holdings.notes / run_id).exists() else []
        if names := [name for name in containers if owner_of(name) == run_id]:
            await holdings.remove(names)
