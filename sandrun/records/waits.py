"""`waits`, in a run's folder: a line for each pause between its attempts, with its start and its seconds.

It is apart from the journal, which only the runner that has claimed the run may write.
"""

from contextlib import suppress

from sandrun.disk import append_lines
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
