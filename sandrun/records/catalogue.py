"""A line for each run, so that the newest can be found without opening them all.

It is only a cache of the journals' first lines. The folders that exist decide, and one that it lacks is read and added.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from sandrun.disk import append_lines
from sandrun.events import RunCreated
from sandrun.text import digest

# A line is the start time, three marks and the run's name. Sorted as text, lines are in the order of time.
_NAME_STARTS = len("0000000000.000000 ") + 3 * len("f0123456789abcdef ")


def file_mark(file: str) -> str:
    return f"f{digest(file)[:16]}"


def directory_mark(directory: str) -> str:
    return f"d{digest(directory)[:16]}"


def job_mark(created: RunCreated) -> str:
    """The same for runs of one file, in one directory, with the same inputs."""
    return f"j{digest(created.file, created.directory, created.inputs_digest)[:16]}"


def _line(name: str, created: RunCreated) -> str:
    marks = file_mark(created.file), directory_mark(created.directory), job_mark(created)
    return f"{created.time:017.6f} {' '.join(marks)} {name}"


class Catalogue:
    def __init__(self, file: Path) -> None:
        self._file = file

    def add(self, runs: Mapping[str, RunCreated]) -> list[str]:
        lines = [_line(name, created) for name, created in runs.items()]
        append_lines(self._file, lines)
        return lines

    def newest_first(
        self, names: Collection[str], mark: str, header_of: Callable[[str], RunCreated | None]
    ) -> list[str]:
        """Those of the runs `names` that have `mark`."""
        known = {}
        with suppress(OSError):
            known = {line[_NAME_STARTS:]: line for line in os.fsdecode(self._file.read_bytes()).split("\n")}
        lines = list(filter(None, map(known.get, names)))
        if len(lines) < len(names):
            lines += self.add({name: created for name in names if name not in known and (created := header_of(name))})
        return [line[_NAME_STARTS:] for line in sorted((line for line in lines if mark in line), reverse=True)]

    def forget_all(self) -> None:
        with suppress(OSError):
            self._file.unlink()
