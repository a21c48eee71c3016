"""What an agent's sandbox was built from. It is kept with the call, so that no later edit of a file can widen it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandrun.sandbox.backends import BUBBLEWRAP, Backends
from sandrun.sandbox.spec import Backend, ContainerSpec, Mount, Sandbox


@dataclass(eq=False, kw_only=True)
class Recipe:
    declared: Sandbox
    folder: Path
    """The writable folder: the worktree, or else where the run started."""
    branch: str | None
    hooks: Path | None
    own_files: list[Path]
    settings_folders: list[Path]
    container: ContainerSpec | None = None
    """Its image is named by its id."""

    def as_json(self) -> str:
        declared = {
            "type": self.container.engine if self.container else "bubblewrap",
            "network": self.declared.network,
            "hosts": self.declared.hosts,
            "mounts": [vars(mount) for mount in self.declared.mounts],
        }
        return json.dumps({**vars(self), "declared": declared}, default=str)

    @staticmethod
    def from_json(text: str, backends: Backends) -> "Recipe":
        """Raises ValueError, LookupError or TypeError if the text is damaged."""
        data = json.loads(text)
        backend: Backend = BUBBLEWRAP
        container = None
        if data["declared"]["type"] != "bubblewrap":
            engine, image, _, args = data["container"]
            container = ContainerSpec(engine, str(image), None, tuple(args))
            backend = backends.container(container)
        return Recipe(
            declared=_declared_sandbox(backend, data["declared"]),
            folder=Path(data["folder"]),
            branch=data["branch"],
            hooks=Path(data["hooks"]) if data["hooks"] else None,
            own_files=list(map(Path, data["own_files"])),
            settings_folders=list(map(Path, data["settings_folders"])),
            container=container,
        )


def _declared_sandbox(backend: Backend, declared: dict[str, Any]) -> Sandbox:
    mounts = [Mount(Path(each["target"]), Path(each["source"]), each["writable"]) for each in declared["mounts"]]
    hosts = None
    if declared["hosts"] is not None:
        hosts = tuple(declared["hosts"])
    return Sandbox(backend, tuple(mounts), declared["network"], hosts)
