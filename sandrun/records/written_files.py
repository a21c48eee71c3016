"""The files that `report -o` and the like wrote, or an export left out. To a resume they are no change."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from sandrun.disk import append_lines
from sandrun.git.layout import repository_of
from sandrun.records.store import RunFolder

_LIST = "written-files"


def note_written(folder: RunFolder, file: Path) -> None:
    file = file.resolve()
    if repository := repository_of(file.parent):
        note_as_no_change(folder, repository, [os.path.relpath(file, repository)])


def note_as_no_change(folder: RunFolder, tree: str, paths: Iterable[str]) -> None:
    append_lines(folder.path / _LIST, [json.dumps([tree, path]) for path in paths])


def written_files(folder: RunFolder) -> Iterator[tuple[str, str]]:
    """Each as its git tree and its path there."""
    with suppress(FileNotFoundError):
        for line in (folder.path / _LIST).read_bytes().split(b"\n"):
            with suppress(ValueError):  # A full disk may have torn it.
                repository, path = json.loads(line)
                yield repository, path
