"""Reads a `changes.diff` file by file, with the number of lines that each has gained and lost."""

import re
from pathlib import Path
from typing import NamedTuple

_COUNTS = re.compile(r"(?m)^# (\d+) added, (\d+) removed\.\n")


class FileDiff(NamedTuple):
    path: str
    notes: list[str]
    """That it is added or deleted, and why its lines are not there."""
    added: int
    removed: int
    hunks: bytes


def read_file_diffs(file: Path) -> list[FileDiff]:
    try:
        data = file.read_bytes()
    except FileNotFoundError:
        return []
    return [_parse(section) for section in (b"\n" + data).split(b"\ndiff --git ")[1:]]


def _parse(section: bytes) -> FileDiff:
    start, mark, rest = section.partition(b"\n@@")
    hunks, heading = mark + rest, start.decode(errors="replace")
    added, removed = hunks.count(b"\n+"), hunks.count(b"\n-")
    if counts := _COUNTS.search(heading):
        added, removed = int(counts[1]), int(counts[2])
    names, *lines = _COUNTS.sub("", heading).split("\n")
    notes = [line.removeprefix("# ") for line in lines if line.startswith("# ")]
    if "--- /dev/null" in lines:
        notes.insert(0, "added")
    if "+++ /dev/null" in lines:
        notes.insert(0, "deleted")
    path = names[: len(names) // 2].strip('"').removeprefix("a/")
    return FileDiff(path, notes, added, removed, hunks.strip(b"\n"))
