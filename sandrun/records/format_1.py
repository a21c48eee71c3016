"""What every reader and writer of a journal of format 1 needs. The rest is in `engine/resuming/format_1`."""

import re
from dataclasses import replace
from pathlib import Path

from sandrun.events import FORMAT, Event, NodeFinished

_STATED = re.compile(rb'"format": ?1(?=[,}])')


def without_passing_changes(event: Event) -> Event:
    """A node also listed the files that changed while it ran, and changed back."""
    if isinstance(event, NodeFinished) and any(each.before == each.after for each in event.changes):
        return replace(event, changes=tuple(each for each in event.changes if each.before != each.after))
    return event


def mark_as_newer(journal: Path) -> None:
    """Before an attempt adds to it. Earlier releases look only at the first line, and would call the rest damaged.

    It changes one byte in place, so a kill cannot tear the line, and every reader keeps its position.
    """
    with journal.open("r+b") as file:
        if stated := _STATED.search(file.readline()):
            file.seek(stated.end() - 1)
            file.write(b"%d" % FORMAT)
