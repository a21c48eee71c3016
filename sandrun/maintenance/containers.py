"""`clean`'s part in the container engines: what a killed run left, and the images that no run uses any more."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from sandrun.errors import SandboxError
from sandrun.process.loop import run_loop
from sandrun.records.store import Store
from sandrun.sandbox.containers.ownership import Inventory, inventories_of, owner_of


@dataclass
class CleanedEngines:
    containers: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def remove_containers(store: Store, dry_run: bool) -> CleanedEngines:
    async def clean(holdings: Inventory, cleaned: CleanedEngines) -> None:
        containers = [name for name in await holdings.containers() if not holdings.is_live(owner_of(name))]
        if containers and not dry_run:
            await holdings.remove(containers)
        cleaned.containers += containers

    return _in_each_engine(store, clean)


def remove_images(store: Store, removed_runs: Collection[str], dry_run: bool) -> CleanedEngines:
    """An image stays while a run that used it does: a new build has a new id, and a resume would run all again."""

    async def clean(holdings: Inventory, cleaned: CleanedEngines) -> None:
        images = await holdings.images()  # Before the notes, as an owner makes its note before its image.
        notes = [note for note in holdings.folder.iterdir() if not note.name.startswith(".")]
        needed = [note for note in notes if holdings.is_live(note.name) or is_kept_run(note.name)]
        in_use = {image for note in needed for image in note.read_text().split()}
        for image in (each for each in images if each not in in_use):
            # By name and without force, so that the user's own name for it, or container of it, keeps it.
            if not dry_run and (output := await holdings.engine.call("rmi", image)).code != 0:
                cleaned.faults.append(f"{image} stays: {output.reason}")
            else:
                cleaned.images.append(image)
        for note in () if dry_run else set(notes).difference(needed):
            note.unlink(missing_ok=True)

    def is_kept_run(owner: str) -> bool:
        return owner not in removed_runs and store.folder(owner).path.exists()

    return _in_each_engine(store, clean)


def _in_each_engine(store: Store, clean: Callable[[Inventory, CleanedEngines], Awaitable[None]]) -> CleanedEngines:
    async def clean_one(holdings: Inventory) -> None:
        try:
            await clean(holdings, cleaned)
        except SandboxError as error:
            cleaned.faults.append(" ".join(error.info.message.split()))

    cleaned = CleanedEngines()
    for holdings in inventories_of(store.home):
        run_loop(clean_one(holdings))
    return cleaned
