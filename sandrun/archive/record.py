"""Rewrites an unpacked record for its new place, and refuses one that names anything outside the run's own folders."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from sandrun import limits
from sandrun.archive.paths import folders_above, is_branch, is_commit, is_inside, refuse
from sandrun.engine.resuming.format_1.notes import TreeNote, read_notes
from sandrun.engine.resuming.relocation import Grow, Relocation
from sandrun.errors import ErrorInfo, RecordAccessError
from sandrun.events import (
    BranchesLeft,
    Checkout,
    FileChange,
    HeadMove,
    NodeFinished,
    NodeStarted,
    QuestionAsked,
    RunCreated,
    Snapshot,
    SnapshotTaken,
    Stored,
    Worktree,
    WorktreeCommitted,
    WorktreeFinished,
)
from sandrun.records.files import GIVEN_FILE
from sandrun.records.journal import JournalReader
from sandrun.records.state import RunState
from sandrun.records.stop_requests import is_attended
from sandrun.records.store import Claim, RunFolder
from sandrun.text import parse_json

_WITH_A_SNAPSHOT = ("snapshot_taken", "tree_entered", "node_finished")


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
    trees: set[str]
    """Those whose files came along."""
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
                        moved = _as_line(self._moved(json.loads(line), grow_line))
                        self.grow(len(moved) - len(line))
                        target.write(moved)
            draft.replace(journal)
            return self._checked()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            refuse("its record is damaged")

    def rename_snapshots(self, ids: Mapping[tuple[str, str], str]) -> None:
        """`ids` has the new id of each, by its tree and its old id."""
        journal, draft = self.record / "events.jsonl", self.record / "events.draft"
        with journal.open() as source, draft.open("x") as target:
            for event in map(json.loads, source):
                snapshot = event.get("snapshot") if event["type"] in _WITH_A_SNAPSHOT else None
                if snapshot:
                    snapshot["id"] = ids.get((snapshot["repository"], snapshot["id"]), snapshot["id"])
                target.write(_as_line(event))
        draft.replace(journal)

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
        if listed := event.get("dirty_file"):  # A part of a note of format 1, which is read whole.
            _require(is_inside(listed["file"]), listed["file"])
            _room_in_a_line()(listed["size"])
        match event["type"]:
            case "run_created":
                event["file"] = self.workflow_file or event["file"]
            case "work_rescued":  # The work stays on the machine where it was kept, and so must the way back to it.
                event["command"] = recorded["command"]
            case "tree_left" if event["tree"]["repository"] == self.root and self.root not in self.trees:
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

        try:
            state = RunFolder(self.record).read(check)
            for note in read_notes(self.record):
                self._check(note)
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
                for content in named("committed", "before", "after"):
                    _require(not content.partition(":")[2].startswith("-"), content)  # git would take it for an option.
            case Snapshot():
                commits.append(part.id)
            case SnapshotTaken():
                files = list(part.own_files)
            case BranchesLeft():
                branches, commits = list(part.tips), list(part.tips.values())
            case TreeNote():
                files = [*part.files, *part.own_files]
                branches, commits = [*branches, *part.tips], [*commits, *part.tips.values()]
                self._watched.update(os.path.dirname(f"{part.repository}/{path}") for path in part.files)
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
            case WorktreeFinished() | WorktreeCommitted():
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


def _as_line(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"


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


class _Given(BaseModel):
    """The keys that are read as more than a value to show."""

    argv: list[str] = []
    env: dict[str, Any] = {}
    headers: dict[str, Any] = {}
    cwd: str = ""
    prompt: str = ""
    stdin: str = ""
    body: str = ""


def check_given(file: Path) -> None:
    """Raises RecordAccessError."""
    if file.stat().st_size > limits.LINE_BYTES:
        refuse(f"a {file.name} of its record is larger than {limits.in_mib(limits.LINE_BYTES)}")
    try:
        _Given.model_validate(parse_json(file.read_bytes().decode(errors="replace")))
    except json.JSONDecodeError:
        pass  # A runner that was killed leaves it torn, and readers pass over that.
    except ValueError:
        refuse(f"a {file.name} of its record is damaged")


_PORTABLE = re.compile(r"(claude|codex)/.*\.jsonl", re.DOTALL)


def is_portable_session(path: str) -> bool:
    """For a path in the run's folder of sessions. Other CLIs keep logins there, or tie a session to its folder."""
    return _PORTABLE.fullmatch(path) is not None


def relocate_sessions(sessions: Path, moves: Mapping[str, str], grow: Grow) -> None:
    # codex goes on in the folder that its session names, wherever it is started.
    for file in list(sessions.glob("codex/**/*.jsonl")):
        Relocation(moves).in_json_text().rewrite(file, grow)
    # claude files a session under its working folder, with a hyphen for each character but letters and digits.
    names = {_as_project(old): _as_project(new) for old, new in moves.items()}
    for project in list(sessions.glob("claude/*")):
        if old := max((old for old in names if f"{project.name}-".startswith(f"{old}-")), key=len, default=None):
            project.rename(project.with_name(names[old] + project.name.removeprefix(old)))


def _as_project(folder: str) -> str:
    return re.sub(r"[^a-zA-Z0-9]", "-", folder)


def claim_idle_run(folder: RunFolder, held: AsyncExitStack) -> Claim:
    """Not one that `retry` or `wait` is about to resume: that attempt would be refused, which ends the loop."""
    if is_attended(folder) or not (claim := held.enter_context(Claim(folder))).acquire():
        fix = "wait for it to end, or `sandrun stop` it"
        raise RecordAccessError(f"run {folder.id} is still running here, or is about to make another attempt; {fix}")
    return claim
