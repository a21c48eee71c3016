"""What `import` notes in a run's folder for the attempts that follow."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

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
