"""The sessions that move with a run: those of a sandbox, for the CLIs that find one again in another folder."""

import re
from collections.abc import Mapping
from pathlib import Path

from sandrun.engine.resuming.relocation import Grow, Relocation

_PORTABLE = re.compile(r"(claude|codex)/.*\.jsonl", re.DOTALL)


def is_portable(path: str) -> bool:
    """For a path in the run's folder of sessions. Other CLIs keep logins there, or tie a session to its folder."""
    return _PORTABLE.fullmatch(path) is not None


def relocate(sessions: Path, moves: Mapping[str, str], grow: Grow) -> None:
    # codex goes on in the folder that its session names, wherever it is started.
    for file in list(sessions.glob("codex/**/*.jsonl")):
        Relocation(moves).in_json_text().rewrite(file, grow)
    # claude files a session under its working folder, with a hyphen for each character but letters and digits.
    names = {_as_project(old): _as_project(new) for old, new in moves.items()}
    for project in list(sessions.glob("claude/*")):
        if old := max((old for old in names if f"{project.name}-".startswith(f"{old}-")), key=len, default=None):
            project.rename(project.with_name(names[old] + project.name.removeprefix(old)))


def _as_project(folder: str) -> str:
    return re.sub(r"[^a-zA-Z0-9]", "-", folder)
