"""This module reads what a record of format 1 says of its git trees, which is less than a snapshot.

0.3 noted a tree's commit and its dirty files at the end of an attempt, and before a node with `expect.changes`. Up to
0.2, and after a kill, all that is known is how the nodes left the files that they changed.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter

from sandrun.errors import RecordAccessError, RecordError
from sandrun.events import Stored
from sandrun.git.status import is_cache
from sandrun.records.files import read_value

_Dirty = dict[str, tuple[str | None, str | None]]
"""This gives each path's content in the commit and on disk."""


@dataclass
class _TreeState:
    repository: str
    commit: str | None
    dirty: _Dirty
    branch: str | None = None


@dataclass
class _Line:
    """This is a `tree_left` or a `tree_noted` event."""

    tree: _TreeState
    key: str | None = None
    tips: dict[str, str] = field(default_factory=dict)
    own_files: tuple[str, ...] = ()
    no_longer_dirty: tuple[str, ...] | None = None
    """Unless this is None, the dirty files are only those that differ from the tree's last note."""
    dirty_file: Stored | None = None
    """This file holds the list of dirty files if it is long."""


@dataclass
class TreeNote:
    repository: str
    commit: str | None
    branch: str | None
    files: dict[str, str | None]
    """This has the content of the files that differ from the commit."""
    tips: dict[str, str]
    own_files: tuple[str, ...]
    before_key: str | None
    """This execution was about to begin. None stands for the end of an attempt."""
    attempt: int


def read_notes(record: Path) -> Iterator[TreeNote]:
    """Yields the notes in the journal's order. It may raise RecordAccessError."""
    try:
        yield from _read_notes(record)
    except RecordError as error:
        raise RecordAccessError(error.info.message) from None
    except (ValueError, RecursionError):
        raise RecordAccessError(f"{record}/events.jsonl: a note of a git tree in this record is damaged") from None


def _read_notes(record: Path) -> Iterator[TreeNote]:
    lines = TypeAdapter(_Line)
    lists = TypeAdapter(_Dirty)
    dirty_by_tree: dict[str, _Dirty] = defaultdict(dict)
    attempt = 0
    with (record / "events.jsonl").open("rb") as journal:
        for event in (json.loads(line) for line in journal if line.endswith(b"\n")):
            if event["type"] == "attempt_started":
                attempt += 1
            if event["type"] not in ("tree_left", "tree_noted"):
                continue
            line = lines.validate_python(event)
            tree = line.tree
            dirty = dirty_by_tree[tree.repository]
            if line.no_longer_dirty is None:
                dirty.clear()
            if line.dirty_file:
                dirty |= lists.validate_python(read_value(record, line.dirty_file))
            else:
                dirty |= tree.dirty
            for path in line.no_longer_dirty or ():
                dirty.pop(path, None)
            files = {path: on_disk for path, (committed, on_disk) in dirty.items() if committed or not is_cache(path)}
            yield TreeNote(
                tree.repository, tree.commit, tree.branch, files, line.tips, line.own_files, line.key, attempt
            )


def last_notes(record: Path) -> dict[str, TreeNote]:
    """Returns each tree's latest note from the end of an attempt."""
    return {note.repository: note for note in read_notes(record) if note.before_key is None}
