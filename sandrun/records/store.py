"""The run folders under `$SANDRUN_HOME`: making, finding, opening, locking and removing them.

Three locks, which the kernel drops however their holder dies:
- `claim.lock`, for whoever may write to the folder: a runner, or `clean`;
- the journal's, which says that the run is live. Readers probe it, so it cannot be the first as well;
- `processes.lock`, held by the guardian until all that the runner started is gone.
"""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from sandrun.disk import (
    PRIVATE_FILE,
    PRIVATE_FOLDER,
    append_lines,
    make_ignored_folder,
    remove_tree,
    try_lock,
    wait_for_lock,
)
from sandrun.errors import RecordAccessError
from sandrun.events import Event, RunCreated
from sandrun.git.layout import repository_of
from sandrun.records.journal import JournalReader, JournalWriter, mark_as_newer
from sandrun.records.side_files import AnswerFiles
from sandrun.records.state import KEPT_SUFFIX, RunState
from sandrun.text import digest

_UNFINISHED = ".unfinished-"
_PROCESS_WAIT_SECONDS = 15
_SEE_RUNS = "`sandrun runs` lists the runs"


def home_folder() -> Path:
    chosen = os.environ.get("SANDRUN_HOME")
    if chosen:
        return Path(os.path.expanduser(chosen)).resolve()
    from platformdirs import user_state_path

    return user_state_path("sandrun").resolve()


class RunFolder(NamedTuple):
    """The places where one run keeps its files, and ways to read them without a lock."""

    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def home(self) -> Path:
        return self.path.parent.parent

    @property
    def journal(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def artifacts(self) -> Path:
        """This folder lies beside the record, not in it: nodes write there, and what they write is not masked."""
        return self.home / "artifacts" / self.id

    @property
    def worktrees(self) -> Path:
        return self.home / "worktrees" / self.id

    @property
    def git_recovery(self) -> Path:
        """This folder holds what the next attempt must know of git's work: unfinished steps and fork points."""
        return self.path / "git"

    @property
    def snapshots(self) -> Path:
        """This folder has those git objects of the run's snapshots that the repository did not have."""
        return self.path / "snapshots"

    @property
    def indexes(self) -> Path:
        """The scratch folder of an attempt's snapshots."""
        return self.path / "indexes"

    @property
    def sessions(self) -> Path:
        """Sandboxed agent CLIs keep their conversations in this folder."""
        return self.home / "sessions" / self.id

    def make_side_folder(self, side_folder: Path) -> None:
        """Makes one of the run's folders outside its record. Only the user can read it, and git ignores it."""
        make_ignored_folder(side_folder.parent)
        side_folder.mkdir(PRIVATE_FOLDER, exist_ok=True)

    def remove_side_folders(self) -> None:
        kept = self.worktrees.glob(f"*{KEPT_SUFFIX}")
        for side_folder in filter(Path.exists, (self.artifacts, self.sessions, *kept)):
            remove_tree(side_folder)
        with suppress(OSError):  # It is only ever removed when empty.
            self.worktrees.rmdir()

    def header(self) -> RunCreated:
        first = next(iter(JournalReader(self.journal)), None)
        if not isinstance(first, RunCreated):
            raise RecordAccessError(f"{self.journal}:1: this line of the record is damaged")
        return first

    def is_live(self) -> bool:
        mode = "r+b" if os.access(self.journal, os.W_OK) else "rb"  # A read-only copy can still be looked at.
        with suppress(FileNotFoundError), self.journal.open(mode) as journal:
            return not try_lock(journal.fileno(), fcntl.LOCK_SH)
        return False

    def is_waiting(self) -> bool:
        """Tells whether the run waits for an answer, or for the resume that takes one up."""
        with suppress(RecordAccessError):
            return self.read().status == "waiting"
        return False

    def read(self, also: Callable[[Event], None] | None = None) -> RunState:
        """Adds up the journal. `also` gets each event as well, which spares a caller a second reading."""
        state = RunState(self.header())
        reader = JournalReader(self.journal)
        was_live = self.is_live()  # It is asked again below, as a runner may start or end meanwhile.
        for event in reader:
            state.apply(event)
            if also:
                also(event)
        state.is_live = was_live or self.is_live()
        state.is_torn = reader.is_torn and not state.is_live
        if state.attempts:
            for question in state.attempts[-1].open_questions:
                answer = AnswerFiles(self.path).read(question.id)
                if answer:
                    state.choices_given[question.id] = answer.choice
        return state


class Claim(ExitStack):
    """The sole right to write to a run's folder, until it is closed."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def _open(self, path: Path, flags: int) -> int:
        descriptor = os.open(path, flags, PRIVATE_FILE)
        self.callback(os.close, descriptor)
        return descriptor

    def acquire(self) -> bool:
        """Returns False if another process has the claim. Raises FileNotFoundError if the run is gone."""
        try:
            return self._take() and not self.folder.is_live()
        except FileNotFoundError:
            raise
        except OSError as error:
            raise RecordAccessError(f"{self.folder.path} cannot be locked for writing: {error.strerror}") from None

    def _take(self) -> bool:
        return try_lock(self._open(self.folder.path / "claim.lock", os.O_RDWR | os.O_CREAT))

    def await_earlier_processes(self) -> int:
        """Waits until all that a killed runner started has ended. Returns the lock for the new guardian to hold."""
        descriptor = self._open(self.folder.path / "processes.lock", os.O_RDWR | os.O_CREAT)
        if not wait_for_lock(descriptor, _PROCESS_WAIT_SECONDS):
            raise RecordAccessError(f"processes of run {self.folder.id} are still being ended; try again shortly")
        return descriptor

    def go_live(self) -> JournalWriter:
        """Locks the journal, which tells everyone that the run is live, and returns its writer."""
        descriptor = self._open(self.folder.journal, os.O_RDWR | os.O_APPEND | os.O_CREAT)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        mark_as_newer(self.folder.journal)
        return JournalWriter(descriptor, _end_of_last_whole_line(descriptor))


def _end_of_last_whole_line(descriptor: int) -> int:
    end = os.fstat(descriptor).st_size
    while end:
        start = max(0, end - 65536)
        newline = os.pread(descriptor, end - start, start).rfind(b"\n")
        if newline >= 0:
            return start + newline + 1
        end = start
    return 0


class Store:
    """All the recorded runs."""

    def __init__(self) -> None:
        self.home = home_folder()
        self._runs = self.home / "runs"
        self._catalogue = Catalogue(self._runs / ".catalogue")

    def folder(self, run_id: str) -> RunFolder:
        return RunFolder(self._runs / run_id)

    def create(self, created: RunCreated) -> tuple[Claim, JournalWriter]:
        """A folder appears whole, locked and with its first event, or not at all."""
        final = self.folder(created.run_id)
        claim = Claim(self.folder(_UNFINISHED + created.run_id))
        try:
            self.home.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
            for parent in (self._runs, final.artifacts.parent):
                make_ignored_folder(parent)
            claim.folder.path.mkdir(PRIVATE_FOLDER)
            claim._take()
            journal = claim.go_live()
            journal.append(created)
            claim.folder.path.rename(final.path)
        except OSError as error:
            claim.close()
            shutil.rmtree(claim.folder.path, ignore_errors=True)
            fix = "make room or set SANDRUN_HOME to a folder that you can write to"
            raise RecordAccessError(f"no record can be written under {self.home}: {error.strerror}; {fix}") from None
        self._catalogue.add({created.run_id: created})
        claim.folder = final
        return claim, journal

    def scratch_folder(self) -> TemporaryDirectory[str]:
        """Returns a temporary folder on the store's disk. It makes no store where there is none."""
        parent = next(each for each in (self._runs, *self._runs.parents) if each.is_dir())
        return TemporaryDirectory(prefix=_UNFINISHED, dir=parent)

    def adopt(self, record: Path, folder: RunFolder) -> None:
        """Takes in a whole record from a scratch folder."""
        make_ignored_folder(self._runs)
        record.chmod(PRIVATE_FOLDER)
        record.rename(folder.path)
        self._catalogue.add({folder.id: folder.header()})

    def _names(self) -> list[str]:
        try:
            return [name for name in os.listdir(self._runs) if name[0] != "."]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise RecordAccessError(f"{self._runs} cannot be read: {error.strerror}") from None

    def newest_first(self, tag: str = "", on_damage: Callable[[str], None] = lambda _: None) -> Iterator[RunFolder]:
        """Lists all runs, or those with one of the catalogue's tags."""

        def header_of(name: str) -> RunCreated | None:
            try:
                return self.folder(name).header()
            except RecordAccessError as error:
                on_damage(str(error))
                return None

        return map(self.folder, self._catalogue.newest_first(self._names(), tag, header_of))

    def by_last_activity(self) -> list[tuple[float, RunFolder]]:
        """Lists all runs, even damaged ones, with the time of their last event and the most recent first."""
        found = []
        for folder in map(self.folder, self._names()):
            with suppress(OSError):
                found.append((folder.journal.stat().st_mtime, folder))
        return sorted(found, key=lambda run: run[0], reverse=True)

    def _newest_nearby(self) -> RunFolder | None:
        """Looks for a run of this directory, then for the run whose worktree this is, then in this repository."""
        here = Path.cwd()
        newest = next(self.newest_first(directory_tag(str(here))), None)
        if newest:
            return newest
        worktrees = self.home / "worktrees"
        if here.parent.is_relative_to(worktrees):
            return self.find(here.relative_to(worktrees).parts[0])
        repository = repository_of(here)
        if not repository:
            return None
        for folder in self.newest_first():
            with suppress(RecordAccessError):
                if repository_of(Path(folder.header().directory)) == repository:
                    return folder
        return None

    def find(self, name: str, only_nearby: bool = False) -> RunFolder:
        """Finds a run by its id or a unique prefix. `last` is the newest nearby, or else the newest of all."""
        if name == "last":
            newest = self._newest_nearby()
            if newest:
                return newest
            if only_nearby:
                raise RecordAccessError(f"no run was started in this directory or repository; {_SEE_RUNS}")
            matches = list(islice(self.newest_first(), 1))
        else:
            matches = [self.folder(each) for each in self._names() if name and each.startswith(name)]
        if not matches:
            raise RecordAccessError(f"there is no run `{name}` under {self.home}; {_SEE_RUNS}")
        if len(matches) > 1:
            ids = sorted(run.id for run in matches)
            raise RecordAccessError(f"`{name}` fits several runs: {', '.join(ids[:10])}")
        return matches[0]

    def remove(self, folder: RunFolder) -> bool:
        """Removes a run. Returns False if it is live, or gone already."""
        with Claim(folder) as claim:
            try:
                if not claim.acquire():
                    return False
                # Renamed first, so that an interrupted removal leaves no half of a run.
                run = self.folder(folder.id.removeprefix(_UNFINISHED))
                doomed = folder.path.rename(self._runs / f"{_UNFINISHED}{run.id}")
                if not run.path.exists():  # Since an interrupted removal, the run may have been imported again.
                    run.remove_side_folders()
                claim.close()  # NFS cannot empty a folder while a file in it is open.
                shutil.rmtree(doomed)
            except FileNotFoundError:
                return False
            except OSError as error:
                raise RecordAccessError(f"{error.filename} cannot be removed: {error.strerror}") from None
        return True

    def remove_leftovers(self) -> None:
        """Remove what a killed runner or `clean` left half made, and the catalogue's lines of removed runs."""
        self._catalogue.forget_all()
        self.newest_first()  # This writes the catalogue anew.
        for path in self._runs.glob(f"{_UNFINISHED}*"):
            with suppress(FileNotFoundError):
                if path.stat().st_mtime < time.time() - 3600:
                    self.remove(RunFolder(path))


# A line is the start time, three tags and the run's name. Sorted as text, lines are in the order of time.
_NAME_STARTS = len("0000000000.000000 ") + 3 * len("f0123456789abcdef ")


def file_tag(file: str) -> str:
    return f"f{digest(file)[:16]}"


def directory_tag(directory: str) -> str:
    return f"d{digest(directory)[:16]}"


def job_tag(created: RunCreated) -> str:
    """This tag is the same for runs of one file, in one directory, with the same inputs."""
    return f"j{digest(created.file, created.directory, created.inputs_digest)[:16]}"


def _catalogue_line(name: str, created: RunCreated) -> str:
    tags = file_tag(created.file), directory_tag(created.directory), job_tag(created)
    return f"{created.time:017.6f} {' '.join(tags)} {name}"


class Catalogue:
    """A file with a line for each run, so that the newest can be found without opening them all.

    It is only a cache of the journals' first lines. The folders that exist decide, and one that it lacks is read and
    added. A line has tags, which are short digests, by which the runs of a file, a directory or a job are picked out.
    """

    def __init__(self, file: Path) -> None:
        self._file = file

    def add(self, runs: Mapping[str, RunCreated]) -> list[str]:
        lines = [_catalogue_line(name, created) for name, created in runs.items()]
        append_lines(self._file, lines)
        return lines

    def newest_first(
        self, names: Collection[str], tag: str, header_of: Callable[[str], RunCreated | None]
    ) -> list[str]:
        """Returns those of the runs `names` that have `tag`."""
        known = {}
        with suppress(OSError):
            known = {line[_NAME_STARTS:]: line for line in os.fsdecode(self._file.read_bytes()).split("\n")}
        lines = []
        missing = {}
        for name in names:
            if name in known:
                lines.append(known[name])
            elif created := header_of(name):
                missing[name] = created
        if missing:
            lines += self.add(missing)
        tagged = [line for line in lines if tag in line]
        return [line[_NAME_STARTS:] for line in sorted(tagged, reverse=True)]

    def forget_all(self) -> None:
        with suppress(OSError):
            self._file.unlink()
