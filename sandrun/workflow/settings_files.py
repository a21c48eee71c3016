"""A project's and a user's settings: where they lie, and what they add to a workflow."""

import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.disk import has_git_data
from sandrun.errors import WorkflowError
from sandrun.workflow.document import Document
from sandrun.workflow.options import Defaults, Settings

PROJECT_FOLDER = ".sandrun"
NO_PROJECT_MARK = "not-a-project"
"""An empty folder in `PROJECT_FOLDER`. The `.git` beside that came while a sandbox could have made it."""
_FILE = "settings.yaml"
_FOR_ONE_PROVIDER = ("model", "args", "effort")

Layer = tuple[Settings, Document]


class FoundSettings(NamedTuple):
    files: list[Path]
    """Those that apply, the stronger first."""
    folders: list[Path]
    """Every folder in which one would."""
    of_outer_project: Path | None
    """The one of `files` that lies around the workflow's own repository. Only its `sandbox` applies."""


def find_settings(workflow: Path) -> FoundSettings:
    """A sandbox can make a `.git` beside a workflow, so the search goes on to the project in which the run starts."""
    from platformdirs import user_config_path

    own, here = _project_folders(workflow.parent), Path().resolve()
    around = list(own[-1].parents)
    outer = [*around[: around.index(here)], *_project_folders(here)] if here in around else []
    folders = []
    for folder in (*own, *outer):
        folders.append(folder / PROJECT_FOLDER)
        if _has_settings(folders[-1]):
            break
    users = user_config_path("sandrun")
    files = [folder / _FILE for folder in (*folders[-1:], users) if _has_settings(folder)]
    return FoundSettings(files, [*folders, users], folders[-1] / _FILE if len(folders) > len(own) else None)


def settings_paths(folders: Iterable[Path]) -> list[Path]:
    """Where the settings of these folders are or would be."""
    return [folder / _FILE for folder in folders]


def _has_settings(folder: Path) -> bool:
    if os.path.lexists(folder / _FILE):
        return True
    if os.path.lexists(misnamed := folder / "settings.yml"):
        raise WorkflowError(f"{misnamed} would not be read; rename it to {_FILE}")
    return False


def _project_folders(start: Path) -> list[Path]:
    """Up to the top of the repository. Outside one, up to the working directory."""
    folders = [start, *start.parents]
    top, *around = [each for each in folders if _is_project(each)] or [Path().resolve()]
    for outer in around:
        if _tracks_files_in(outer, top):
            top = outer
    return folders[: folders.index(top) + 1] if top in folders else [start]


def _is_project(folder: Path) -> bool:
    return has_git_data(folder) and not (folder / PROJECT_FOLDER / NO_PROJECT_MARK).exists()


def _tracks_files_in(repository: Path, folder: Path) -> bool:
    """Then a `.git` in the folder, which a sandbox can make, does not cut it off from the project's settings."""
    argv = ["git", "--literal-pathspecs", "-c", "core.fsmonitor=", "ls-files", "-z", "--", str(folder)]
    try:
        listed = subprocess.run(argv, cwd=repository, capture_output=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        return False
    return os.fsencode(f"{folder.relative_to(repository)}/") in listed


def add_settings(layers: list[Layer]) -> None:
    """The first layer is the workflow. It gets what it leaves open, and its document learns where that stands."""
    (workflow, document), *weaker = layers
    for key, source in list(_defaults_to_take(layers)):
        for name in ("agent", "choices") if key == "agent" else (key,):
            setattr(workflow.defaults, name, getattr(source[0].defaults, name))
        document.borrowed["defaults", key] = source[1]
    for settings, origin in weaker:
        for key in ("providers", "limits"):
            own: dict[str, Any] = getattr(workflow, key)
            for name in [name for name in getattr(settings, key) if name not in own]:
                own[name], document.borrowed[key, name] = getattr(settings, key)[name], origin
        for key in ("budget", "sandbox"):
            if getattr(workflow, key) is None and getattr(settings, key) is not None:
                setattr(workflow, key, getattr(settings, key))
                document.borrowed[key,] = origin
        workflow.free_models = [*workflow.free_models, *settings.free_models]
        workflow.secrets = [*workflow.secrets, *settings.secrets]
        workflow.not_secrets = [*workflow.not_secrets, *settings.not_secrets]


def _defaults_to_take(layers: list[Layer]) -> Iterator[tuple[str, Layer]]:
    agents = [settings.defaults.first_agent for settings, _ in layers]
    chosen = next(filter(None, agents), None)
    for key in Defaults.keys():  # noqa: SIM118
        for number, layer in enumerate(layers):
            written_for = next(filter(None, agents[number:]), chosen)
            is_set = (agents[number] if key == "agent" else getattr(layer[0].defaults, key)) is not None
            if is_set and (key not in _FOR_ONE_PROVIDER or written_for == chosen):
                if number:
                    yield key, layer
                break
