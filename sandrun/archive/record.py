"""Moves a run's record and its agents' sessions to their new place.

`Rewriter` changes the paths in an unpacked record to those of this machine. `_Checker` then refuses the record if it
names anything outside the run's own folders, since `resume` and `clean` act on what a record says.
"""

import glob
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, is_dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from sandrun import limits
from sandrun.archive.manifest import folders_above, is_branch, is_commit, is_inside, lies_in, refuse
from sandrun.errors import ErrorInfo, RecordAccessError
from sandrun.event_values import Checkout, FileChange, HeadMove, Snapshot, Stored, Worktree
from sandrun.events import (
    BranchesLeft,
    NodeFinished,
    NodeStarted,
    QuestionAsked,
    RunCreated,
    SnapshotTaken,
    WorktreeCommitted,
    WorktreeFinished,
)
from sandrun.records.files import GIVEN_FILE
from sandrun.records.journal import JournalReader
from sandrun.records.side_files import is_attended
from sandrun.records.state import RunState
from sandrun.records.store import Claim, RunFolder
from sandrun.resume.format_1_trees import TreeNote, read_notes
from sandrun.resume.relocation import Grow, Relocation
from sandrun.text import parse_json

_WITH_A_SNAPSHOT = ("snapshot_taken", "tree_entered", "node_finished")
_LONGEST_COMMIT_ID = 64


def claim_idle_run(folder: RunFolder, held: AsyncExitStack) -> Claim:
    """Keeps other processes from a run while it is exported or replaced.

    A run that `retry` or `wait` is about to resume is not idle: that attempt would be refused, which ends the loop.
    """
    if not is_attended(folder.path):
        claim = held.enter_context(Claim(folder))
        if claim.acquire():
            return claim
    fix = "wait for it to end, or `sandrun stop` it"
    raise RecordAccessError(f"run {folder.id} is still running here, or is about to make another attempt; {fix}")


class JournalDigest(NamedTuple):
    """Identifies a journal's events, whatever paths they hold. Two copies of a run are compared by it."""

    events: int
    digest: str


def journal_digest(journal: Path, most_events: int | None = None) -> JournalDigest:
    count = 0
    summed = hashlib.sha256()
    for event in islice(JournalReader(journal), most_events or None):
        count += 1
        summed.update(f"{type(event).__name__} {event.time}\n".encode())
    return JournalDigest(count, summed.hexdigest())


@dataclass(eq=False, repr=False)
class Rewriter:
    """Rewrites an unpacked record for this machine, and checks it."""

    record: Path
    """The scratch folder into which the record was unpacked."""
    folder: RunFolder
    """The folder that the run will have in this store."""
    root: str
    relocation: Relocation
    grow: Grow
    """Counts the bytes that the new paths add, and refuses the archive once it exceeds its size limit."""
    workflow_file: str | None
    """The file that `--workflow` names, if any."""
    trees: set[str]
    """The trees whose uncommitted files came along."""
    sessions: str
    """The names of the session files that came along, as one text in which to search for an id."""
    foreign_branches: set[str]
    """The branches that were here before the run, and that `clean` must never delete."""
    lost_sessions: dict[str, None] = field(default_factory=dict)
    """The nodes whose sessions stayed behind, as an ordered set."""
    _growth_by_file: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._checker = _Checker(self.folder, self.root, self.workflow_file)

    def rewrite(self) -> RunState:
        """Rewrites and checks the record, and returns the run's state. It raises RecordAccessError."""
        try:
            self._rewrite_journal()
            return self._checker.check_record(self.record)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            refuse("its record is damaged")

    def check_links(self) -> None:
        """Checks the record's paths again. This is needed once the run's commits, and so their links, are in place."""
        self._checker.check_links()

    def rename_snapshots(self, ids: Mapping[tuple[str, str], str]) -> None:
        """Gives the snapshots their new ids, which `ids` has by tree and old id."""
        journal = self.record / "events.jsonl"
        draft = self.record / "events.draft"
        with journal.open() as source, draft.open("x") as target:
            for line in source:
                event = json.loads(line)
                snapshot = event.get("snapshot")
                if event["type"] in _WITH_A_SNAPSHOT and snapshot:
                    snapshot["id"] = ids.get((snapshot["repository"], snapshot["id"]), snapshot["id"])
                target.write(_as_line(event))
        draft.replace(journal)

    def _rewrite_journal(self) -> None:
        journal = self.record / "events.jsonl"
        draft = self.record / "events.draft"
        with journal.open("rb") as source, draft.open("x") as target:
            while line := source.readline(limits.LINE_BYTES):
                grow_line = _line_limit()
                grow_line(len(line.removesuffix(b"\n")) + 1)  # The 1 refuses a line that `readline` cut short.
                if line.endswith(b"\n"):
                    moved = _as_line(self._move_event(json.loads(line), grow_line))
                    self.grow(len(moved) - len(line))
                    target.write(moved)
        draft.replace(journal)

    def _move_event(self, recorded: dict[str, Any], grow_line: Grow) -> dict[str, Any]:
        event: dict[str, Any] = self.relocation.of_value(recorded, grow_line)
        for name in ("output_file", "stdout", "stderr"):
            stored = event.get(name)
            if stored:
                stored["size"] += self._move_file(stored["file"], stored.get("form"))
        # With no session on record, a node that would carry it on fails. Some CLIs would begin an empty one instead.
        if event.get("session_id") and event["session_id"] not in self.sessions:
            event["session_id"] = None
            self.lost_sessions[event["node"]] = None
        if recorded.get("expected_files"):
            event["expected_files"] = [self._move_pattern(each, grow_line) for each in recorded["expected_files"]]
        dirty_file = event.get("dirty_file")
        if dirty_file:  # Format 1 has a part of an event in this file, and it is read whole, like a line.
            _require(is_inside(dirty_file["file"]), dirty_file["file"])
            grow_dirty_file = _line_limit()
            grow_dirty_file(dirty_file["size"])
        match event["type"]:
            case "run_created":
                event["file"] = self.workflow_file or event["file"]
            case "work_rescued":  # The work stays on the machine where it was kept, and so must the way back to it.
                event["command"] = recorded["command"]
            case "tree_left" if event["tree"]["repository"] == self.root and self.root not in self.trees:
                event["tree"]["dirty"] = {}
                event["dirty_file"] = None
                event["no_longer_dirty"] = None
            case "worktree_opened" if event["worktree"]["branch"] in self.foreign_branches:
                event["worktree"]["is_named"] = True  # sandrun never deletes a named branch.
        return event

    def _move_pattern(self, pattern: str, grow_line: Grow) -> str:
        """Moves a glob of expected files. One outside the run's folders will match nothing, so its node runs again."""
        moved: str = self.relocation.escaped(glob.escape).of_value(pattern, grow_line)
        tops = (self.root, self.folder.artifacts, self.folder.worktrees)
        is_in_a_top = any(moved.startswith(glob.escape(str(top)) + "/") for top in tops)
        if is_in_a_top and ".." not in moved.split("/"):
            return moved
        return glob.escape(str(self.folder.path / "left-behind"))

    def _move_file(self, name: str, form: str | None) -> int:
        """Rewrites the paths in a stored value, once, and returns by how many bytes it grew."""
        if name in self._growth_by_file:
            return self._growth_by_file[name]
        _require(is_inside(name) and name.startswith("attempt-"), name)
        relocation = self.relocation.in_json_text() if form == "json" else self.relocation
        file = self.record / name
        growth = relocation.rewrite(file, self.grow) if file.is_file() else 0
        self._growth_by_file[name] = growth
        return growth


class _Checker:
    """Refuses a record that names a file, folder, branch or commit which is not the run's to use."""

    def __init__(self, folder: RunFolder, root: str, workflow_file: str | None) -> None:
        self._folder = folder
        self._root = root
        self._workflow_file = workflow_file
        self._used_paths: set[str] = set()
        """The paths in the checkout and the worktrees that a resume enters or reads."""

    def check_record(self, record: Path) -> RunState:
        try:
            state = RunFolder(record).read(self._check_event)
            for note in read_notes(record):
                self._check_part(note)
        except RecordAccessError as error:  # The scratch folder's name means nothing to the user.
            raise RecordAccessError(str(error).replace(f"{record}/", "the archive's ")) from None
        self.check_links()
        _check_worktrees(state)
        _check_files(record, len(state.attempts))
        return state

    def check_links(self) -> None:
        for path in self._used_paths:
            _require(lies_in(path, self._root, self._folder.worktrees, self._folder.artifacts), path)

    def _check_event(self, event: object) -> None:
        for part in _parts_of(event):
            self._check_part(part)

    def _check_part(self, part: object) -> None:
        """Checks an event, or one of the dataclasses in it."""

        def values_of(*fields: str) -> list[str]:
            values = [getattr(part, name, None) for name in fields]
            return [value for value in values if value is not None]

        files: list[str] = []
        trees = values_of("repository")
        branches = values_of("branch")
        commits = values_of("commit")
        match part:
            case RunCreated():
                self._check_creation(part)
            case Stored():
                files = [part.file]
            case NodeStarted():
                files = values_of("folder")
            case NodeFinished():
                files = values_of("folder")
                trees = values_of("tree")
                commits = list(part.commits or ())
            case QuestionAsked():
                _require(part.id.isalnum(), part.id)
                trees = values_of("tree")
            case FileChange():
                files = [part.path]
                self._used_paths.add(os.path.dirname(f"{part.repository}/{part.path}"))
                for content in values_of("committed", "before", "after"):
                    _require(not content.partition(":")[2].startswith("-"), content)  # git would take it for an option.
            case Snapshot():
                commits.append(part.id)
            case SnapshotTaken():
                files = list(part.own_files)
            case BranchesLeft():
                branches = list(part.tips)
                commits = list(part.tips.values())
            case TreeNote():
                files = [*part.files, *part.own_files]
                branches += part.tips.keys()
                commits += part.tips.values()
                self._used_paths.update(os.path.dirname(f"{part.repository}/{path}") for path in part.files)
            case HeadMove():
                branches = values_of("branch", "old_branch")
                commits = values_of("commit", "old_commit")
            case Checkout():
                _require(part.repository == self._root, part.repository)
            case Worktree():
                _require(part.repository == self._root, part.repository)
                _require(lies_in(os.path.dirname(part.folder), self._folder.worktrees), part.folder)
                files = [os.path.basename(part.folder), *part.copies]
                branches = values_of("branch", "target")
                commits = [part.base]
                for copy in part.copies:
                    self._add_used_file(f"{self._root}/{copy}")
            case WorktreeFinished() | WorktreeCommitted():
                commits = list(part.commits)
            case ErrorInfo(log=str(log)):
                _require(is_inside(log) or lies_in(log, self._folder.path), log)
        for file in files:
            _require(is_inside(file), file)
        for branch in branches:
            _require(is_branch(branch), branch)
        for commit in commits:
            _require(is_commit(commit), commit)
        self._used_paths.update(trees)

    def _check_creation(self, created: RunCreated) -> None:
        _require(created.run_id == self._folder.id, created.run_id)
        _require(lies_in(created.directory, self._root), created.directory)
        if created.file != self._workflow_file and not lies_in(os.path.dirname(created.file), self._root):
            refuse(f"its workflow {created.file!r} lies outside the checkout; say where it is with --workflow")
        _require(is_inside(os.path.basename(created.file)), created.file)
        self._used_paths.add(created.directory)
        if not self._workflow_file:
            self._add_used_file(created.file)

    def _add_used_file(self, file: str) -> None:
        if os.path.islink(file):  # A link that is here already is the user's own, wherever it leads.
            self._used_paths.add(os.path.dirname(file))
        else:
            self._used_paths.add(file)


def _check_worktrees(state: RunState) -> None:
    by_folder = state.worktrees.by_folder
    for folder in by_folder:
        if any(above in by_folder for above in folders_above(folder)):
            refuse("one of its worktrees lies in another")


def _check_files(record: Path, attempts: int) -> None:
    """Checks the files beside the journal that other commands trust."""
    # `attach` trusts the folders of later attempts, as this machine writes them.
    for folder in record.glob("attempt-*"):
        if int(folder.name.removeprefix("attempt-")) > attempts:
            refuse("it has logs of an attempt that its record lacks")
    for given in record.rglob(GIVEN_FILE):
        check_given(given)
    for fork in record.glob("git/*.fork"):
        if fork.stat().st_size > _LONGEST_COMMIT_ID:
            refuse("its record is damaged")
        commit = fork.read_text()
        if commit and not is_commit(commit):
            refuse("its record is damaged")


def _as_line(event: dict[str, Any]) -> str:
    return json.dumps(event, separators=(",", ":")) + "\n"


def _line_limit() -> Grow:
    """Returns a function that counts one line's bytes. A line is held in memory, so the limit holds as it grows too."""
    length = 0

    def grow(more: int) -> None:
        nonlocal length
        length += more
        if length > limits.LINE_BYTES:
            refuse(f"a line of its record is longer than {limits.in_mib(limits.LINE_BYTES)}")

    return grow


def _require(is_allowed: bool, name: str) -> None:
    if not is_allowed:
        refuse(f"its record names {ascii(name)[:200]}, which is not the run's to use")


def _parts_of(value: object) -> Iterator[object]:
    """Yields an event, and the dataclasses in it at any depth."""
    if is_dataclass(value):
        yield value
        for inner in vars(value).values():
            yield from _parts_of(inner)
    elif isinstance(value, tuple):
        for inner in value:
            yield from _parts_of(inner)


class _Given(BaseModel):
    """The keys of `given.json` whose types other commands rely on."""

    argv: list[str] = []
    env: dict[str, Any] = {}
    headers: dict[str, Any] = {}
    cwd: str = ""
    prompt: str = ""
    stdin: str = ""
    body: str = ""


def check_given(file: Path) -> None:
    """Refuses a node's `given.json` if it has the wrong shape, since `show`, `logs` and `report` trust that."""
    if file.stat().st_size > limits.LINE_BYTES:
        refuse(f"a {file.name} of its record is larger than {limits.in_mib(limits.LINE_BYTES)}")
    try:
        _Given.model_validate(parse_json(file.read_bytes().decode(errors="replace")))
    except json.JSONDecodeError:
        pass  # A runner that was killed leaves it torn, and readers pass over that.
    except ValueError:
        refuse(f"a {file.name} of its record is damaged")


def relocate_sessions(sessions: Path, moves: Mapping[str, str], grow: Grow) -> None:
    """Lets the CLIs find their sessions in this machine's folders. `moves` has the new path of each old one."""
    # codex goes on in the folder that its session names, wherever it is started.
    for file in list(sessions.glob("codex/**/*.jsonl")):
        Relocation(moves).in_json_text().rewrite(file, grow)
    # claude files a session under the name of its working folder.
    new_names = {_claude_project_name(old): _claude_project_name(new) for old, new in moves.items()}
    for project in list(sessions.glob("claude/*")):
        prefixes = [old for old in new_names if f"{project.name}-".startswith(f"{old}-")]
        if prefixes:
            old = max(prefixes, key=len)
            project.rename(project.with_name(new_names[old] + project.name.removeprefix(old)))


def _claude_project_name(folder: str) -> str:
    return re.sub(r"[^a-zA-Z0-9]", "-", folder)
