"""Settings: where a project's and a user's files lie, what they add to a workflow, and what each node ends up with.

The stronger wins, in this order: a flag, the node, the workflow's `defaults`, the project's settings, the user's, and
the built-in value.
"""

import math
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from platformdirs import user_config_path

from sandrun.disk import has_git_data
from sandrun.errors import WorkflowError
from sandrun.workflow.document import Document
from sandrun.workflow.graph import Graph, GraphNode
from sandrun.workflow.options import Defaults, Overrides, Settings

T = TypeVar("T")

PROJECT_FOLDER = ".sandrun"
NO_PROJECT_MARK = "not-a-project"
"""An empty folder in `PROJECT_FOLDER`. It says that a sandbox could have made the `.git` beside that folder."""
_FILE = "settings.yaml"
_KEYS_FOR_ONE_PROVIDER = ("model", "args", "effort")

Layer = tuple[Settings, Document]
"""The settings of one file, and the document that they were read from."""


class FoundSettings(NamedTuple):
    files: list[Path]
    """The settings files that apply, the stronger first."""
    folders: list[Path]
    """Every folder in which a settings file would apply."""
    of_outer_project: Path | None
    """The one of `files` that lies around the workflow's own repository. Only its `sandbox` applies."""


def find_settings(workflow: Path) -> FoundSettings:
    """Finds the nearest settings of the workflow's project, and the user's.

    A sandbox can make a `.git` beside a workflow, so the search goes on to the project in which the run starts.
    """
    in_own_project = _project_folders(workflow.parent)
    above = list(in_own_project[-1].parents)
    here = Path().resolve()
    in_outer_project = []
    if here in above:
        in_outer_project = [*above[: above.index(here)], *_project_folders(here)]
    searched = []
    for folder in (*in_own_project, *in_outer_project):
        searched.append(folder / PROJECT_FOLDER)
        if _has_settings(searched[-1]):
            break
    users = user_config_path("sandrun")
    files = [folder / _FILE for folder in (searched[-1], users) if _has_settings(folder)]
    of_outer_project = None
    if len(searched) > len(in_own_project):
        of_outer_project = searched[-1] / _FILE
    return FoundSettings(files, [*searched, users], of_outer_project)


def settings_paths(folders: Iterable[Path]) -> list[Path]:
    """Returns where the settings of these folders are or would be."""
    return [folder / _FILE for folder in folders]


def _has_settings(folder: Path) -> bool:
    if os.path.lexists(folder / _FILE):
        return True
    misnamed = folder / "settings.yml"
    if os.path.lexists(misnamed):
        raise WorkflowError(f"{misnamed} would not be read; rename it to {_FILE}")
    return False


def _project_folders(start: Path) -> list[Path]:
    """Returns the folders from `start` up to the top of its repository, or outside one, to the working directory."""
    folders = [start, *start.parents]
    repositories = [each for each in folders if _is_project(each)]
    top = repositories[0] if repositories else Path().resolve()
    for outer in repositories[1:]:
        # A `.git` among a project's tracked files, which a sandbox can make, does not cut them off from its settings.
        if _tracks_files_in(outer, top):
            top = outer
    if top not in folders:
        return [start]
    return folders[: folders.index(top) + 1]


def _is_project(folder: Path) -> bool:
    return has_git_data(folder) and not (folder / PROJECT_FOLDER / NO_PROJECT_MARK).exists()


def _tracks_files_in(repository: Path, folder: Path) -> bool:
    argv = ["git", "--literal-pathspecs", "-c", "core.fsmonitor=", "ls-files", "-z", "--", str(folder)]
    try:
        listed = subprocess.run(argv, cwd=repository, capture_output=True, stdin=subprocess.DEVNULL).stdout
    except OSError:
        return False
    return os.fsencode(f"{folder.relative_to(repository)}/") in listed


def add_settings(layers: list[Layer]) -> None:
    """Fills what the first layer, the workflow, leaves open. Its document learns which file each such key is from."""
    (workflow, document), *weaker = layers
    # All are chosen before any is taken, as taking `agent` would change the choice for the keys that go with it.
    sources = {key: _weaker_layer_for_default(key, layers) for key in Defaults.keys()}  # noqa: SIM118
    for key, source in sources.items():
        if source is None:
            continue
        settings, origin = source
        setattr(workflow.defaults, key, getattr(settings.defaults, key))
        if key == "agent":
            workflow.defaults.choices = settings.defaults.choices
        document.borrowed["defaults", key] = origin
    for settings, origin in weaker:
        for key in ("providers", "limits"):
            own: dict[str, Any] = getattr(workflow, key)
            for name, value in getattr(settings, key).items():
                if name not in own:
                    own[name] = value
                    document.borrowed[key, name] = origin
        for key in ("budget", "sandbox"):
            if getattr(workflow, key) is None and getattr(settings, key) is not None:
                setattr(workflow, key, getattr(settings, key))
                document.borrowed[(key,)] = origin
        workflow.free_models = [*workflow.free_models, *settings.free_models]
        workflow.secrets = [*workflow.secrets, *settings.secrets]
        workflow.not_secrets = [*workflow.not_secrets, *settings.not_secrets]


def _weaker_layer_for_default(key: str, layers: list[Layer]) -> Layer | None:
    """Returns the strongest layer that sets this key of `defaults`, unless that is the workflow itself.

    A key such as `model` counts only if it was written for the agent that is chosen in the end. A layer that names no
    agent was written for the one that the weaker layers name.
    """
    agents = [settings.defaults.first_agent for settings, _ in layers]
    chosen_agent = next(filter(None, agents), None)
    for number, (settings, _) in enumerate(layers):
        value = agents[number] if key == "agent" else getattr(settings.defaults, key)
        written_for = next(filter(None, agents[number:]), chosen_agent)
        if value is None or (key in _KEYS_FOR_ONE_PROVIDER and written_for != chosen_agent):
            continue
        if number == 0:
            return None
        return layers[number]
    return None


def apply_settings(graph: Graph, flags: Overrides) -> None:
    """Fills in the settings of each node of one file."""
    workflow = graph.workflow
    is_used_file = graph.root.parent is not None
    timeout_flag = None if is_used_file else flags.timeout
    graph.root.spec.timeout = first_set(timeout_flag, workflow.timeout, math.inf)
    workflow.max_parallel = first_set(flags.max_parallel, workflow.max_parallel)
    for node in graph.named.values():
        spec = node.spec
        defaults = workflow.defaults
        if spec.default_timeout is None:  # It takes no time of its own.
            spec.timeout = first_set(spec.timeout, math.inf)
        else:
            spec.timeout = first_set(spec.timeout, defaults.timeout, spec.default_timeout)
        if spec.calls_agent and node.judges:
            # The check judges the work, so a denied tool need not fail it.
            defaults = defaults.model_copy(update={"on_denied": defaults.on_denied or "warn"})
        node.backups = spec.apply_defaults(defaults, flags)
        node.says_idempotent = _declared_idempotent(node)
    for node in graph.named.values():
        node.spec.idempotent = first_set(node.says_idempotent, node.spec.is_safe_to_repeat)
    graph.root.spec.idempotent = True  # This comes last, or every node would inherit it.


def _declared_idempotent(node: GraphNode) -> bool | None:
    if node.section == "check":
        return True
    for each in node.enclosing_in_file:
        if each.spec.idempotent is not None:
            return each.spec.idempotent
    caller = node.graph.root.parent
    return caller.says_idempotent if caller else None


def first_set(*choices: T | None) -> T:
    """Returns the first choice that is not None."""
    return next(choice for choice in choices if choice is not None)
