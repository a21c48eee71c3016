"""`waits`, in a run's folder: a line for each pause between its attempts, with its start and its seconds.

It is apart from the journal, which only the runner that has claimed the run may write.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from sandrun.disk import append_lines
from sandrun.git.layout import repository_of
from sandrun.records.store import RunFolder


def note_wait(folder: RunFolder, began: float, seconds: float) -> None:
    # The next attempt reports a full disk or a record that is gone.
    append_lines(folder.path / "waits", [f"{began:.3f} {seconds:.3f}"])


def seconds_waited(folder: RunFolder) -> float:
    """Two waits at the same time count once."""
    spans = []
    with suppress(FileNotFoundError):
        for line in (folder.path / "waits").read_bytes().split(b"\n"):
            with suppress(ValueError):
                began, seconds = map(float, line.split())
                spans.append((began, began + seconds))
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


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


_FILE = "imported.json"


@dataclass(frozen=True)
class Origin:
    """Where a run began, which some of its digests depend on."""

    file: str
    directory: str
    root: str
    home: str


@dataclass(frozen=True)
class ImportNote:
    origin: Origin
    next_attempt: int
    missing: dict[str, list[str]]
    """By tree, the ignored files that the run wrote and that stayed behind."""

    def write(self, run_folder: Path) -> None:
        (run_folder / _FILE).write_text(json.dumps(asdict(self)))

    def missing_before(self, attempt: int) -> dict[str, list[str]]:
        return self.missing if attempt == self.next_attempt else {}


def read_import_note(run_folder: Path) -> ImportNote | None:
    try:
        fields = json.loads((run_folder / _FILE).read_bytes())
    except FileNotFoundError:
        return None
    return ImportNote(Origin(**fields.pop("origin")), **fields)
