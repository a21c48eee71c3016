"""The files that commands such as `report -o` wrote for a run. To a resume they are no change to the tree."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from sandrun.disk import append_lines
from sandrun.git.layout import repository_of
from sandrun.records.store import RunFolder

_LIST = "written-files"


def note_written(folder: RunFolder, file: Path) -> None:
    file = file.resolve()
    if repository := repository_of(file.parent):
        append_lines(folder.path / _LIST, [json.dumps([repository, os.path.relpath(file, repository)])])


def written_files(folder: RunFolder) -> Iterator[tuple[str, str]]:
    """Each as its git tree and its path there."""
    with suppress(FileNotFoundError):
        for line in (folder.path / _LIST).read_bytes().split(b"\n"):
            with suppress(ValueError):  # A full disk may have torn it.
                repository, path = json.loads(line)
                yield repository, path
