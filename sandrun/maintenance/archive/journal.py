"""Rewrites an unpacked record for its new place, and refuses one that names anything outside the run's own folders."""

import glob
import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sandrun import limits
from sandrun.engine.resuming.relocation import Grow, Relocation
from sandrun.errors import ErrorInfo, RecordAccessError
from sandrun.events import (
    Checkout,
    FileChange,
    HeadMove,
    NodeFinished,
    NodeStarted,
    QuestionAsked,
    RunCreated,
    Stored,
    TreeLeft,
    TreeNoted,
    TreeState,
    Worktree,
    WorktreeFinished,
)
from sandrun.maintenance.archive.given_files import check_given
from sandrun.maintenance.archive.paths import folders_above, is_branch, is_commit, is_inside, refuse
from sandrun.records.files import GIVEN_FILE
from sandrun.records.journal import JournalReader
from sandrun.records.state import RunState
from sandrun.records.store import RunFolder
from sandrun.records.tree_notes import listed_in


def course_of(journal: Path, most: int | None = None) -> tuple[int, str]:
    """How many events it has, up to `most`, and a digest of them that is the same wherever the run lies."""
    count, summed = 0, hashlib.sha256()
    for count, event in enumerate(JournalReader(journal), 1):
        summed.update(f"{type(event).__name__} {event.time}\n".encode())
        if count == most:
            break
    return count, summed.hexdigest()


def lies_in(path: str, *folders: str | Path) -> bool:
    """By its spelling, and also once links are followed."""
    return any(
        path == top or (path.startswith(f"{top}/") and is_inside(path[len(top) + 1 :]) and _resolves_in(path, top))
        for top in map(str, folders)
    )


def _resolves_in(path: str, folder: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


@dataclass
class Rewriter:
    record: Path
    """The unpacked one."""
    folder: RunFolder
    root: str
    relocation: Relocation
    grow: Grow
    workflow_file: str | None
    own_files: dict[str, list[str]]
    """For each tree that came along, the files that are to count as no change from outside."""
    sessions: str
    """The names of the session files that came along."""
    foreign_branches: set[str]
    """Those that were here before the run, and that `clean` must never delete."""
    lost_sessions: dict[str, None] = field(default_factory=dict)
    """The nodes that had one."""
    _growth: dict[str, int] = field(default_factory=dict)
    _watched: set[str] = field(default_factory=set)
    """The paths in the checkout and the worktrees that a resume enters or reads."""

    def check_links(self) -> None:
        """To be called again once the run's commits are checked out, as those may bring links."""
        for path in self._watched:
            _require(self._is_tree(path), path)

    def rewrite(self) -> RunState:
        journal, draft = self.record / "events.jsonl", self.record / "events.draft"
        try:
            with journal.open("rb") as source, draft.open("x") as target:
                for line in iter(partial(source.readline, limits.LINE_BYTES), b""):
                    grow_line = _room_in_a_line()
                    grow_line(len(line.removesuffix(b"\n")) + 1)  # One that was cut at the limit is past it.
                    if line.endswith(b"\n"):
                        moved = json.dumps(self._moved(json.loads(line), grow_line), separators=(",", ":")) + "\n"
                        self.grow(len(moved) - len(line))
                        target.write(moved)
            draft.replace(journal)
            return self._checked()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            refuse("its record is damaged")

    def _moved(self, recorded: dict[str, Any], grow_line: Grow) -> dict[str, Any]:
        event: dict[str, Any] = self.relocation.of_value(recorded, grow_line)
        for name in ("output_file", "stdout", "stderr"):
            if stored := event.get(name):
                stored["size"] += self._move_file(stored["file"], stored.get("form"))
        # With no session on record, a node that would carry it on fails, where some CLIs would begin an empty one.
        if (session := event.get("session_id")) and session not in self.sessions:
            event["session_id"], self.lost_sessions[event["node"]] = None, None
        if patterns := recorded.get("expected_files"):
            event["expected_files"] = [self._moved_pattern(each, grow_line) for each in patterns]
        match event["type"]:
            case "run_created":
                event["file"] = self.workflow_file or event["file"]
            case "tree_left":
                tree = event["tree"]["repository"]
                event["own_files"] = sorted({*event["own_files"], *self.own_files.get(tree, ())})
                if tree == self.root and tree not in self.own_files:  # No node worked there.
                    event["tree"]["dirty"], event["dirty_file"], event["no_longer_dirty"] = {}, None, None
            case "worktree_opened" if event["worktree"]["branch"] in self.foreign_branches:
                event["worktree"]["is_named"] = True
        return event

    def _moved_pattern(self, pattern: str, grow_line: Grow) -> str:
        """One that leads elsewhere matches nothing from now on, so its node runs again."""
        moved: str = self.relocation.spelled(glob.escape).of_value(pattern, grow_line)
        tops = (glob.escape(str(top)) + "/" for top in (self.root, self.folder.artifacts, self.folder.worktrees))
        is_near = moved.startswith(tuple(tops)) and ".." not in moved.split("/")
        return moved if is_near else glob.escape(str(self.folder.path / "left-behind"))

    def _move_file(self, name: str, form: str | None) -> int:
        """Returns by how many bytes it grew."""
        if name not in self._growth:
            _require(is_inside(name) and name.startswith("attempt-"), name)
            relocation = self.relocation.in_json_text() if form == "json" else self.relocation
            self._growth[name] = relocation.rewrite(file, self.grow) if (file := self.record / name).is_file() else 0
        return self._growth[name]

    def _checked(self) -> RunState:
        def check(event: object) -> None:
            for part in _parts_of(event):
                self._check(part)
            if isinstance(event, TreeNoted | TreeLeft) and event.dirty_file:
                _room_in_a_line()(event.dirty_file.size)
                self._check(replace(event.tree, dirty=listed_in(event, self.record)))

        try:
            state = RunFolder(self.record).read(check)
        except RecordAccessError as error:  # Its scratch folder means nothing to the user.
            raise RecordAccessError(str(error).replace(f"{self.record}/", "the archive's ")) from None
        self.check_links()
        folders = state.worktrees.by_folder
        for folder, each in folders.items():
            state.worktrees.merged_into(each.worktree)  # Raises if its targets go round in a circle.
            if any(above in folders for above in folders_above(folder)):
                refuse("one of its worktrees lies in another")
        # `attach` trusts the folders of later attempts, as this machine writes them.
        if any(int(each.name.removeprefix("attempt-")) > len(state.attempts) for each in self.record.glob("attempt-*")):
            refuse("it has logs of an attempt that its record lacks")
        for given in self.record.rglob(GIVEN_FILE):
            check_given(given)
        for fork in self.record.glob("git/*.fork"):
            if fork.stat().st_size > 64 or not is_commit(fork.read_text() or "0" * 40):
                refuse("its record is damaged")
        return state

    def _check(self, part: object) -> None:
        def named(*names: str) -> list[str]:
            return [value for name in names if (value := getattr(part, name, None)) is not None]

        files, trees, branches, commits = list[str](), named("repository"), named("branch"), named("commit")
        match part:
            case RunCreated():
                _require(part.run_id == self.folder.id, part.run_id)
                _require(lies_in(part.directory, self.root), part.directory)
                if part.file != self.workflow_file and not lies_in(os.path.dirname(part.file), self.root):
                    refuse(f"its workflow {part.file!r} lies outside the checkout; say where it is with --workflow")
                _require(is_inside(os.path.basename(part.file)), part.file)
                self._watched.add(part.directory)
                self._watch([] if self.workflow_file else [part.file])
            case Stored():
                files = [part.file]
            case NodeStarted():
                files = named("folder")
            case NodeFinished():
                files, trees, commits = named("folder"), named("tree"), list(part.commits or ())
            case QuestionAsked():
                _require(part.id.isalnum(), part.id)
                trees = named("tree")
            case FileChange():
                files = [part.path]
                self._watched.add(os.path.dirname(f"{part.repository}/{part.path}"))
            case TreeState():
                files = list(part.dirty)
                self._watched.update(os.path.dirname(f"{part.repository}/{path}") for path in files)
            case TreeLeft():
                files, branches, commits = list(part.own_files), list(part.tips), list(part.tips.values())
            case HeadMove():
                branches, commits = named("branch", "old_branch"), named("commit", "old_commit")
            case Checkout():
                _require(part.repository == self.root, part.repository)
            case Worktree():
                _require(part.repository == self.root, part.repository)
                _require(lies_in(os.path.dirname(part.folder), self.folder.worktrees), part.folder)
                files = [os.path.basename(part.folder), *part.copies]
                branches, commits = named("branch", "target"), [part.base]
                self._watch(f"{self.root}/{copy}" for copy in part.copies)
            case WorktreeFinished():
                commits = list(part.commits)
            case ErrorInfo(log=str(log)):
                _require(is_inside(log) or lies_in(log, self.folder.path), log)
        for names, holds in ((files, is_inside), (branches, is_branch), (commits, is_commit)):
            for name in names:
                _require(holds(name), name)
        self._watched.update(trees)

    def _watch(self, files: Iterable[str]) -> None:
        """One that is a link here already is the user's own, wherever it leads."""
        self._watched.update(os.path.dirname(file) if os.path.islink(file) else file for file in files)

    def _is_tree(self, path: str) -> bool:
        return lies_in(path, self.root, self.folder.worktrees, self.folder.artifacts)


def _room_in_a_line() -> Grow:
    """A line is held in memory, so its limit also holds while its paths get longer."""
    length = 0

    def grow(more: int) -> None:
        nonlocal length
        if (length := length + more) > limits.LINE_BYTES:
            refuse(f"a line of its record is longer than {limits.in_mib(limits.LINE_BYTES)}")

    return grow


def _require(holds: bool, name: str) -> None:
    if not holds:
        refuse(f"its record names {ascii(name)[:200]}, which is not the run's to use")


def _parts_of(value: object) -> Iterator[object]:
    """An event, and the dataclasses in it at any depth."""
    if is_dataclass(value):
        yield value
    for inner in vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ():
        yield from _parts_of(inner)
