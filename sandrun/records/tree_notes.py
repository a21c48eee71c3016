"""Keeps the journal's notes of a git tree small, however many files are dirty.

A note has only what differs from the run's last note of that tree. If that is much, as it may be in the first, it goes
into a file, which only a resume reads.
"""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from sandrun.errors import RecordAccessError, RecordError
from sandrun.events import Stored, TreeLeft, TreeNoted, TreeState
from sandrun.git.contents import Differences
from sandrun.records.files import read_value
from sandrun.records.recorder import Recorder

_MOST_INLINE_FILES = 1000


class TreeNotes:
    def __init__(self, run_folder: Path) -> None:
        self._run_folder = run_folder
        self._last: dict[str, Differences] = {}

    def fields_for(self, tree: TreeState, recorder: Recorder) -> dict[str, Any]:
        """Those of the next note."""
        last, file = self._last.get(tree.repository, {}), None
        self._last[tree.repository] = tree.dirty
        new = {path: contents for path, contents in tree.dirty.items() if last.get(path) != contents}
        if len(new) > _MOST_INLINE_FILES and recorder.journal:
            new, file = {}, _store(new, recorder)
        gone = tuple(last.keys() - tree.dirty)
        return {"tree": replace(tree, dirty=new), "dirty_file": file, "no_longer_dirty": gone}

    def whole(self, note: TreeNoted | TreeLeft) -> TreeState:
        """To be called for each note of the journal, in order."""
        earlier = {} if note.no_longer_dirty is None else self._last.get(note.tree.repository, {})
        dirty = self._last[note.tree.repository] = earlier | listed_in(note, self._run_folder)
        for path in note.no_longer_dirty or ():
            dirty.pop(path, None)
        return replace(note.tree, dirty=dirty)


def _store(dirty: Differences, recorder: Recorder) -> Stored:
    name, data = f"{recorder.new_folder('tree')}/dirty.json", json.dumps(dirty, separators=(",", ":")).encode()
    with recorder.writing(), open(recorder.create(name), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file)  # The journal must not outlast it in a power cut, as all later notes rest on it.
    return Stored(name, len(data), "json")


def listed_in(note: TreeNoted | TreeLeft, run_folder: Path) -> Differences:
    if note.dirty_file is None:
        return note.tree.dirty
    try:
        return TypeAdapter(Differences).validate_python(read_value(run_folder, note.dirty_file))
    except RecordError as error:
        raise RecordAccessError(error.info.message) from None
    except (ValueError, RecursionError):
        raise RecordAccessError(f"{run_folder / note.dirty_file.file}: this file of the record is damaged") from None
