"""What an agent's sandbox was built from. It is kept with the call, so that no later edit of a file can widen it."""

import json
from pathlib import Path

from sandrun.light_dataclasses import keyword_dataclass
from sandrun.sandbox.backends import BUBBLEWRAP, Backends
from sandrun.sandbox.spec import ContainerSpec, Mount, Sandbox

RECIPE_FILE = "sandbox.json"


@keyword_dataclass
class Recipe:
    declared: Sandbox
    folder: Path
    """The one that is writable: the worktree, or else where the run started."""
    branch: str | None
    hooks: Path | None
    own_files: list[Path]
    settings_folders: list[Path]
    container: ContainerSpec | None = None
    """With its image's id for a name."""

    def as_json(self) -> str:
        declared = self.declared
        container = self.container
        mounts = list(map(vars, declared.mounts))
        settings = {
            "type": container.engine if container else "bubblewrap",
            "network": declared.network,
            "hosts": declared.hosts,
            "mounts": mounts,
        }
        return json.dumps({**vars(self), "declared": settings}, default=str)

    @staticmethod
    def from_json(text: str, backends: Backends) -> "Recipe":
        """Raises ValueError, LookupError or TypeError if it is damaged."""
        data = json.loads(text)
        settings = data["declared"]
        mounts = (Mount(Path(each["target"]), Path(each["source"]), each["writable"]) for each in settings["mounts"])
        hosts = None if settings["hosts"] is None else tuple(settings["hosts"])
        container = None
        if settings["type"] != "bubblewrap":
            engine, image, _, args = data["container"]
            container = ContainerSpec(engine, str(image), None, tuple(args))
        return Recipe(
            container=container,
            declared=Sandbox(
                backends.container(container) if container else BUBBLEWRAP, tuple(mounts), settings["network"], hosts
            ),
            folder=Path(data["folder"]),
            branch=data["branch"],
            hooks=Path(data["hooks"]) if data["hooks"] else None,
            own_files=list(map(Path, data["own_files"])),
            settings_folders=list(map(Path, data["settings_folders"])),
        )
