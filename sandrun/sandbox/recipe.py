"""What a sandbox is built from: the mounts that a workflow declares, and the `Recipe` of an agent's sandbox.

The recipe is kept with the call, so that no later edit of a file can widen the sandbox of `sandrun attach`.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from sandrun.errors import SandboxError
from sandrun.sandbox.backends import BUBBLEWRAP, Backends
from sandrun.sandbox.spec import Backend, Mount, Sandbox
from sandrun.workflow.graph import ContainerSpec
from sandrun.workflow.options import MountSettings
from sandrun.workflow.templates import Renderer


@dataclass(eq=False, repr=False, kw_only=True)
class Recipe:
    """All that it takes to build an agent's sandbox again."""

    FILE: ClassVar = "sandbox.json"
    """A recipe has this name in an agent call's folder."""

    declared: Sandbox
    folder: Path
    """The writable folder: the worktree, or else where the run started."""
    branch: str | None
    """The branch that the agent may commit to, if `folder` is a worktree."""
    hooks: Path | None
    """The folder of the worktree's git hooks, if it lies outside the worktree."""
    own_files: list[Path]
    """The files that the next attempt reads, such as the workflow. They are read-only inside."""
    settings_folders: list[Path]
    container: ContainerSpec | None = None
    """The container's image is named by its id."""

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


def declared_mounts(declared: list[MountSettings], render: Renderer, directory: Path) -> tuple[Mount, ...]:
    """Renders `sandbox.mounts`, whose relative paths start at `directory`."""
    mounts = []
    for settings in declared:
        path = _mount_path(settings.path, render, directory)
        if settings.optional and not path.exists():
            continue
        require_mountable(path, directory)
        target = _mount_path(settings.target, render, directory) if settings.target else path
        mounts.append(Mount(target, path, settings.writable))
    return tuple(mounts)


def _mount_path(source: str, render: Renderer, directory: Path) -> Path:
    text = render.text(source, "sandbox.mounts")
    if not text or "\0" in text:
        raise SandboxError(f"`sandbox.mounts`: `{source}` gives no path", retryable=False)
    if source.startswith("~"):  # Only the author's own tilde is expanded, and not one in a value.
        text = os.path.expanduser(text)
    return Path(os.path.normpath(directory / text))


def require_mountable(path: Path, directory: Path) -> None:
    if not path.exists():
        raise SandboxError(f"`sandbox.mounts`: {path} does not exist")
    if path.is_relative_to(directory) and not path.resolve().is_relative_to(directory):
        message = f"{path} leads out of the project by a link, which a sandbox may have made; name its real place"
        raise SandboxError(f"`sandbox.mounts`: {message}", retryable=False)
