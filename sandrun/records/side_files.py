"""The small files beside a run's journal: its waits, the files that sandrun wrote for it, and where it came from.

Commands other than the runner write these. They cannot use the journal, which only a runner that has claimed the run
may write.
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

_WRITTEN_FILES = "written-files"
_IMPORT_FILE = "imported.json"


def waits_file(folder: RunFolder) -> Path:
    """This file has a line for each pause between two attempts, with its start and its seconds."""
    return folder.path / "waits"


def note_wait(folder: RunFolder, began: float, seconds: float) -> None:
    # The next attempt reports a full disk or a record that is gone.
    append_lines(waits_file(folder), [f"{began:.3f} {seconds:.3f}"])


def seconds_waited(folder: RunFolder) -> float:
    """Returns how long the run has waited in all. Two waits at the same time count once."""
    spans = []
    with suppress(FileNotFoundError):
        for line in waits_file(folder).read_bytes().split(b"\n"):
            with suppress(ValueError):
                began, seconds = map(float, line.split())
                spans.append((began, began + seconds))
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def note_written(folder: RunFolder, file: Path) -> None:
    """Records a file that `report -o` or the like has written, so that a resume does not take it for a change."""
    file = file.resolve()
    repository = repository_of(file.parent)
    if repository:
        note_as_no_change(folder, repository, [os.path.relpath(file, repository)])


def note_as_no_change(folder: RunFolder, tree: str, paths: Iterable[str]) -> None:
    append_lines(folder.path / _WRITTEN_FILES, [json.dumps([tree, path]) for path in paths])


def written_files(folder: RunFolder) -> Iterator[tuple[str, str]]:
    """Yields the files that are no change to a resume, each as its git tree and its path there."""
    with suppress(FileNotFoundError):
        for line in (folder.path / _WRITTEN_FILES).read_bytes().split(b"\n"):
            with suppress(ValueError):  # A full disk may have torn it.
                repository, path = json.loads(line)
                yield repository, path


@dataclass(frozen=True)
class Origin:
    """Where a run began, which some of its digests depend on."""

    file: str
    directory: str
    root: str
    home: str


@dataclass(frozen=True)
class ImportNote:
    """What `import` leaves in a run's folder for the attempts that follow."""

    origin: Origin
    next_attempt: int
    missing: dict[str, list[str]]
    """By tree, the ignored files that the run wrote and that stayed behind."""

    def write(self, run_folder: Path) -> None:
        (run_folder / _IMPORT_FILE).write_text(json.dumps(asdict(self)))

    def missing_before(self, attempt: int) -> dict[str, list[str]]:
        return self.missing if attempt == self.next_attempt else {}


def read_import_note(run_folder: Path) -> ImportNote | None:
    try:
        fields = json.loads((run_folder / _IMPORT_FILE).read_bytes())
    except FileNotFoundError:
        return None
    return ImportNote(Origin(**fields.pop("origin")), **fields)
