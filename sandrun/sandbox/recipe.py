"""What an agent's sandbox was built from. It is kept with the call, so that no later edit of a file can widen it."""

import json
from pathlib import Path

from sandrun.light_dataclasses import keyword_dataclass
from sandrun.sandbox.confinement import BACKENDS
from sandrun.sandbox.spec import Mount, Sandbox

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

    def as_json(self) -> str:
        declared = self.declared
        kind = next(name for name, backend in BACKENDS.items() if backend is declared.backend)
        mounts = list(map(vars, declared.mounts))
        settings = {"type": kind, "network": declared.network, "hosts": declared.hosts, "mounts": mounts}
        return json.dumps({**vars(self), "declared": settings}, default=str)

    @staticmethod
    def from_json(text: str) -> "Recipe":
        """Raises ValueError, LookupError or TypeError if it is damaged."""
        data = json.loads(text)
        settings = data["declared"]
        mounts = (Mount(Path(each["target"]), Path(each["source"]), each["writable"]) for each in settings["mounts"])
        hosts = None if settings["hosts"] is None else tuple(settings["hosts"])
        return Recipe(
            declared=Sandbox(BACKENDS[settings["type"]], tuple(mounts), settings["network"], hosts),
            folder=Path(data["folder"]),
            branch=data["branch"],
            hooks=Path(data["hooks"]) if data["hooks"] else None,
            own_files=list(map(Path, data["own_files"])),
            settings_folders=list(map(Path, data["settings_folders"])),
        )
