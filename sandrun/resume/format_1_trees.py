"""Reads what a record of format 1 says of its git trees, and adds the snapshots that it lacks.

0.3 noted a tree's commit and its dirty files at the end of an attempt, and before a node with `expect.changes`. Up to
0.2, and after a kill, all that is known is how the nodes left the files that they changed. Once `complete_history` has
made snapshots of that, a resume treats the record as any other.
"""

import hashlib
import json
import os
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pydantic import TypeAdapter

from sandrun.engine.context import AttemptContext
from sandrun.errors import GitError, RecordAccessError, RecordError
from sandrun.event_values import Snapshot, Stored
from sandrun.events import AttemptStarted, NodeFinished, NodeStarted, WorktreeFinished
from sandrun.git.calls import SUBMODULE_MODE, file_errors
from sandrun.git.layout import repository_of
from sandrun.git.stand_ins import secret_stand_in
from sandrun.git.status import is_cache
from sandrun.git.worktrees import is_intact
from sandrun.records.files import read_value
from sandrun.records.journal import JournalReader

_Dirty = dict[str, tuple[str | None, str | None]]
"""This gives each path's content in the commit and on disk."""


@dataclass(eq=False, repr=False)
class _TreeState:
    """A tree as format 1 wrote it down."""

    repository: str
    commit: str | None
    dirty: _Dirty
    branch: str | None = None


@dataclass(eq=False, repr=False)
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


@dataclass(eq=False, repr=False)
class TreeNote:
    """The state of a tree at one moment of a format 1 attempt."""

    repository: str
    commit: str | None
    branch: str | None
    files: dict[str, str | None]
    """This has the content of the files that differ from the commit."""
    tips: dict[str, str]
    own_files: tuple[str, ...]
    before_key: str | None
    """This is the key of the execution that was about to begin, or None at the end of an attempt."""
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


# Making snapshots of the notes

Contents = dict[str, str | None]

_WITH_SECRET = "secret:"


async def complete_history(attempt: AttemptContext) -> None:
    """Adds to the attempt's history what format 1 did not record: snapshots, branch tips and agents at work."""
    past = _Past(attempt)
    trees = attempt.history.effects.trees
    for note in past.left.values():
        trees[note.repository].tips = note.tips
    for started in past.running.values():
        node = attempt.loaded.graph.nodes.get(started.node)
        if started.kind == "agent" and node and node.spec.may_edit:
            tree = _tree_around(attempt, started.key)
            if tree:
                trees[tree].agents_at_work.add(started.key)
    attempt.trees.own.update(trees, past.edited)
    for tree in sorted(attempt.trees.own):
        if trees[tree].snapshot is None and _is_in_use(attempt, tree):
            with file_errors():
                await _add_snapshots(attempt, tree, past)


def tree_of(attempt: AttemptContext, event: NodeFinished) -> str | None:
    """Returns the tree that a command or an agent ran in, which its event did not name up to 0.2."""
    if event.saw is not None or event.kind not in ("agent", "run"):
        return None
    return event.changes[0].repository if event.changes else _tree_around(attempt, event.key)


class _Past:
    """This holds what the journal says of the trees, beyond what a history holds."""

    def __init__(self, attempt: AttemptContext) -> None:
        self.edited: dict[str, Contents] = defaultdict(dict)
        """For each tree, this says how the nodes left the files that they changed."""
        self.running: dict[str, NodeStarted] = {}
        """A kill cut these executions off in the last attempt, if that is of format 1."""
        self.left: dict[str, TreeNote] = {}
        """This says how the last attempt left each tree."""
        self.cut_off: dict[str, TreeNote] = {}
        """This has the tree from before each execution that has not recorded its changes."""
        self._read_events(attempt)
        self._read_notes(attempt)

    def _read_events(self, attempt: AttemptContext) -> None:
        for event in JournalReader(attempt.recorder.folder.journal):
            match event:
                case AttemptStarted():
                    self.running.clear()
                case NodeStarted() if attempt.history.attempts[-1].format == 1:
                    self.running[event.key] = event
                case NodeFinished(reused=False):
                    self.running.pop(event.key, None)
                    for change in event.changes:
                        if change.committed or not is_cache(change.path):
                            self.edited[change.repository][change.path] = change.after
                case WorktreeFinished(merged=True):
                    self._forget_merged(event.folder)

    def _forget_merged(self, worktree: str) -> None:
        """Forgets a merged worktree's files in every tree, as no node has noted what the merge made of them."""
        merged = self.edited.pop(worktree, {})
        for files in self.edited.values():
            for path in merged:
                files.pop(path, None)

    def _read_notes(self, attempt: AttemptContext) -> None:
        history = attempt.history
        for note in read_notes(attempt.recorder.folder.path):
            attempt.trees.snapshots.sorter.own_files[note.repository].update(note.own_files)
            if note.before_key is None:
                if note.attempt == len(history.attempts):
                    self.left[note.repository] = note
            elif note.before_key not in history.records.latest and note.before_key not in history.effects.cut_off:
                self.cut_off[note.before_key] = note


def _tree_around(attempt: AttemptContext, key: str) -> str | None:
    for outer in (*attempt.history.executions.around(key), None):
        folders = attempt.trees.worktrees.folders_by_key.get(outer)
        if folders:
            return min(folders)
    return repository_of(attempt.directory)


def _is_in_use(attempt: AttemptContext, tree: str) -> bool:
    worktree = attempt.trees.worktrees.by_folder.get(tree)
    if worktree:
        return not worktree.finished and is_intact(worktree.worktree)
    return repository_of(Path(tree)) == tree


async def _add_snapshots(attempt: AttemptContext, tree: str, past: _Past) -> None:
    snapshots = attempt.trees.snapshots
    history = attempt.history
    note = past.left.get(tree)
    worktree = attempt.trees.worktrees.by_folder.get(tree)
    if worktree:
        snapshots.sorter.copies[tree] = worktree.worktree.copies
    # This attempt may not know those secrets, and must still not store the files.
    known = note.files if note else past.edited[tree]
    secret = [path for path, content in known.items() if content and content.startswith(_WITH_SECRET)]
    snapshots.sorter.remember(tree, dict.fromkeys(secret, secret_stand_in(0, 0)), stored=())
    now = await snapshots.take(tree)
    present = await snapshots.contents(now)
    if note:
        last = await _as_noted(attempt, note, now, present)
    else:
        # Nothing is known of the other files, so they count as unchanged.
        files = {each.path: each.after for each in await snapshots.uncommitted(now)}
        files |= _translated(known, now, present)
        last = replace(now, id=await snapshots.assemble(tree, now.commit, files))
    history.effects.trees[tree].snapshot = last
    history.effects.trees[tree].is_from_format_1 = True
    # Format 1 does not say which files a command saw, and it must not run again as a landing's check for that alone.
    for record in history.records.latest.values():
        event = record.event
        if note and event.kind == "run" and event.tree == tree and not (event.changes or event.move):
            event.snapshot = event.snapshot or last
    for key, before in past.cut_off.items():
        if before.repository == tree:
            history.effects.cut_off[key] = await _as_noted(attempt, before, now, present)


async def _as_noted(attempt: AttemptContext, note: TreeNote, now: Snapshot, present: Mapping[str, str]) -> Snapshot:
    """Makes a snapshot from a note. If git has dropped the note's commit, the snapshot's id leads to no files."""
    files_id = "0" * len(now.id)
    with suppress(GitError):
        files = _translated(note.files, now, present)
        files_id = await attempt.trees.snapshots.assemble(note.repository, note.commit, files)
    return Snapshot(note.repository, files_id, note.commit, note.branch)


def _translated(noted: Contents, now: Snapshot, present: Mapping[str, str]) -> Contents:
    """Turns noted contents into those of a snapshot.

    A file that is still as it was noted gets its present content, and any other gets a different one.
    """
    files: Contents = {}
    for path, content in noted.items():
        if content is None or content == present.get(path):
            files[path] = content
        elif _is_as_noted(Path(now.repository, path), content):
            files[path] = present.get(path)
        elif _is_of_git(content, len(now.id)):
            files[path] = content
        else:
            files[path] = secret_stand_in(0, len(now.id))
    return files


def _is_of_git(content: str, id_length: int) -> bool:
    mode, _, name = content.partition(":")
    return mode in ("100644", "100755", "120000", SUBMODULE_MODE) and len(name) == id_length and name.isalnum()


def _is_as_noted(file: Path, noted: str) -> bool:
    """Tells whether the file is unchanged. Format 1 knew it by its time, or by a hash of its unfiltered bytes."""
    mode, _, name = noted.partition(":")
    try:
        about = file.lstat()
        if stat.S_ISDIR(about.st_mode):
            # Of a repository with edits there is only a digest, which cannot be made again.
            return mode == SUBMODULE_MODE and len(name) not in (40, 64)
        if noted.startswith(_WITH_SECRET):
            return name == str(about.st_mtime_ns)
        if "-" in name:
            return name == f"{about.st_size}-{about.st_mtime_ns}"
        if not stat.S_ISREG(about.st_mode) or bool(about.st_mode & stat.S_IXUSR) != (mode == "100755"):
            return False
        with file.open("rb") as opened:
            header = b"blob %d\0" % os.fstat(opened.fileno()).st_size
            algorithm = "sha256" if len(name) == 64 else "sha1"
            return name == hashlib.file_digest(opened, lambda: hashlib.new(algorithm, header)).hexdigest()
    except OSError:
        return False
