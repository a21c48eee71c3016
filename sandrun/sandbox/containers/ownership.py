"""Which containers and images are whose, so that only sandrun's own are ever removed, and only once nothing uses them.

A container is labelled with its store, and named after its owner: a run, or a passing command. A built image is named
after its store. Each owner has a file in `$SANDRUN_HOME/containers/ENGINE`, which lists its built images and is locked
while the owner lives.
"""

import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import SandboxError
from sandrun.process.loop import await_lock
from sandrun.process.protocol import remove_files
from sandrun.sandbox.containers.engines import ENGINES, Engine
from sandrun.text import digest

_STORE_LABEL = "sandrun.store"


class Inventory:
    """The containers and images that one store has in one engine."""

    def __init__(self, home: Path, engine: Engine) -> None:
        self.engine = engine
        self.folder = home / "containers" / engine.program
        """This folder holds a file for each owner. Its other entries have names that start with a dot."""
        # Two machines or CI jobs may share an engine, and have their stores at one path.
        self._store = digest(os.uname().nodename, str(home))[:12]
        self.repository = f"localhost/sandrun-{self._store}"

    def label_option(self) -> str:
        return f"--label={_STORE_LABEL}={self._store}"

    def folder_of(self, container: str) -> Path:
        """Returns the folder for a container's script.

        An engine in a virtual machine sees the store, as it must for a worktree, but not $TMPDIR.
        """
        return self.folder / f".{container}"

    @contextmanager
    def register(self, owner: str, image: str | None) -> Iterator[None]:
        """Marks `owner` as live for the length of the block, and as a user of the built `image` for good."""
        with ExitStack() as held:
            try:
                for folder in (self.folder.parent.parent, self.folder.parent, self.folder):
                    folder.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
                file = held.enter_context((self.folder / owner).open("a"))
                fcntl.flock(file, fcntl.LOCK_SH)
                print(image or "", file=file, flush=True)
            except OSError as error:
                raise SandboxError(f"{self.folder} cannot be written: {error.strerror}") from None
            yield

    def is_live(self, owner: str) -> bool:
        try:
            with (self.folder / owner).open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return not isinstance(error, FileNotFoundError)
        return False

    @asynccontextmanager
    async def building(self, tag: str) -> AsyncIterator[None]:
        """Holds the lock for building an image, so that of several runs that want it, only one builds it."""
        with (self.folder / f".{tag.rpartition(':')[2]}").open("a") as lock:
            await await_lock(lock.fileno())
            yield

    async def containers(self) -> list[str]:
        """Returns the names of the store's containers, which `owner_of` reads."""
        ours = f"--filter=label={_STORE_LABEL}={self._store}"
        return (await self.engine.ask("ps", "--all", ours, "--format={{.Names}}")).split()

    async def remove(self, containers: list[str]) -> None:
        await self.engine.ask(*self.engine.removal(*containers))
        for name in containers:
            remove_files(str(self.folder_of(name)))

    async def images(self) -> list[str]:
        # Without both options Podman reads every unnamed image, and fails if another program removes one meanwhile.
        ours = ("--all", f"--filter=reference={self.repository}")
        names = (await self.engine.ask("images", *ours, "--format={{.Repository}}:{{.Tag}}")).split()
        return sorted({name for name in names if name.startswith(f"{self.repository}:") and "<" not in name})


def container_name(owner: str) -> str:
    return f"sandrun-{owner}-{os.urandom(6).hex()}"


def owner_of(container: str) -> str:
    return container.removeprefix("sandrun-").rpartition("-")[0]


def inventories_of(home: Path) -> list[Inventory]:
    """Returns an inventory for each engine that this store has used."""
    inventories = [Inventory(home, engine) for engine in ENGINES.values()]
    return [inventory for inventory in inventories if inventory.folder.is_dir()]


async def remove_containers_of(run_id: str, home: Path) -> None:
    for inventory in inventories_of(home):
        if not (inventory.folder / run_id).exists():
            continue
        names = [name for name in await inventory.containers() if owner_of(name) == run_id]
        if names:
            await inventory.remove(names)
