"""The small files beside a run's journal, by which other commands leave word for the run.

They hold its waits, the files that sandrun wrote for it, where it was imported from, the answers to its questions and
the requests to stop it. None of that can go in the journal, which only a runner that has claimed the run may write.
"""

import fcntl
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, append_lines, try_lock
from sandrun.errors import RecordAccessError
from sandrun.events import QuestionAsked
from sandrun.git.layout import repository_of

_WRITTEN_FILES = "written-files"
_IMPORT_FILE = "imported.json"


def waits_file(run_folder: Path) -> Path:
    """This file has a line for each pause between two attempts, with its start and its seconds."""
    return run_folder / "waits"


def record_wait(run_folder: Path, began: float, seconds: float) -> None:
    # The next attempt reports a full disk or a record that is gone.
    append_lines(waits_file(run_folder), [f"{began:.3f} {seconds:.3f}"])


def seconds_waited(run_folder: Path) -> float:
    """Returns how long the run has waited in all. Two waits at the same time count once."""
    spans = []
    with suppress(FileNotFoundError):
        for line in waits_file(run_folder).read_bytes().split(b"\n"):
            with suppress(ValueError):
                began, seconds = map(float, line.split())
                spans.append((began, began + seconds))
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total


def note_written(run_folder: Path, file: Path) -> None:
    """Records a file that `report -o` or the like has written, so that a resume does not take it for a change."""
    file = file.resolve()
    repository = repository_of(file.parent)
    if repository:
        note_as_no_change(run_folder, repository, [os.path.relpath(file, repository)])


def note_as_no_change(run_folder: Path, tree: str, paths: Iterable[str]) -> None:
    append_lines(run_folder / _WRITTEN_FILES, [json.dumps([tree, path]) for path in paths])


def written_files(run_folder: Path) -> Iterator[tuple[str, str]]:
    """Yields the files that are no change to a resume, each as its git tree and its path there."""
    with suppress(FileNotFoundError):
        for line in (run_folder / _WRITTEN_FILES).read_bytes().split(b"\n"):
            with suppress(ValueError):  # A full disk may have torn it.
                repository, path = json.loads(line)
                yield repository, path


@dataclass(eq=False, repr=False)
class Origin:
    """Where a run began, which some of its digests depend on."""

    file: str
    directory: str
    root: str
    home: str


@dataclass(eq=False, repr=False)
class ImportNote:
    """What `import` leaves in a run's folder for the attempts that follow."""

    origin: Origin
    next_attempt: int
    missing: dict[str, list[str]]
    """By tree, the ignored files that the run wrote and that stayed behind."""

    def write(self, run_folder: Path) -> None:
        (run_folder / _IMPORT_FILE).write_text(json.dumps(asdict(self)))

    def missing_before(self, attempt: int) -> dict[str, list[str]]:
        """Returns the files that the import did not bring, but only for the first attempt after it."""
        return self.missing if attempt == self.next_attempt else {}


def read_import_note(run_folder: Path) -> ImportNote | None:
    try:
        fields = json.loads((run_folder / _IMPORT_FILE).read_bytes())
    except FileNotFoundError:
        return None
    return ImportNote(Origin(**fields.pop("origin")), **fields)


class Answer(NamedTuple):
    """A person's answer to a question."""

    choice: str
    message: str


class Person(Protocol):
    def turn(self) -> AbstractAsyncContextManager[object]:
        """Returns the lock to hold while asking, so that the person gets one question at a time."""

    async def ask(self, question: QuestionAsked) -> Answer | None:
        """Returns None if the person does not answer now. The question is masked already."""


class AnswerFiles:
    """A file for each answer, named by the id of its question."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / "answers"

    def read(self, question_id: str) -> Answer | None:
        file = self._file(question_id)
        try:
            fields = json.loads(file.read_bytes())
            return Answer(str(fields["choice"]), str(fields["message"]))
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise RecordAccessError(f"{file} is damaged; remove it and answer again") from None

    def add(self, question_id: str, answer: Answer) -> Answer | None:
        """Stores the answer, unless there is one already, which it then returns. Of several at once, one wins."""
        with self._draft(answer) as draft:
            try:
                os.link(draft, self._file(question_id))
            except FileExistsError:
                return self.read(question_id)
        return None

    def replace(self, question_id: str, answer: Answer) -> None:
        with self._draft(answer) as draft:
            os.replace(draft, self._file(question_id))

    def _file(self, question_id: str) -> Path:
        return self._folder / f"{question_id}.json"

    @contextmanager
    def _draft(self, answer: Answer) -> Iterator[str]:
        """Yields a temporary file with the whole answer, so that no reader ever sees a part of one."""
        self._folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        descriptor, name = tempfile.mkstemp(prefix=".", dir=self._folder)
        try:
            with open(descriptor, "w") as file:
                json.dump(answer._asdict(), file)
                file.flush()
                os.fsync(descriptor)
            yield name
        finally:
            with suppress(FileNotFoundError):
                os.unlink(name)


# The file of requests to stop is a row of these bytes.
STOP = b"s"
STOP_NOW = b"n"
ACKNOWLEDGED = b"o"


def _requests_file(run_folder: Path) -> Path:
    return run_folder / "stop" / "requests"


class StopRequests:
    """The requests of `sandrun stop` that are added from this moment on. The file stays open until the process ends.

    No pid is stored and none is signalled. A runner, `retry` or `wait` holds a shared lock on the file for as long as
    it lives, and ends itself at a request that is added after it took the lock. So a request cannot reach a stranger,
    or a later attempt, whatever has become of a pid and on whichever machine the record was made.
    """

    def __init__(self, run_folder: Path) -> None:
        self._file = _requests_file(run_folder)
        self._file.parent.mkdir(PRIVATE_FOLDER, exist_ok=True)
        self._descriptor = os.open(self._file, os.O_RDWR | os.O_APPEND | os.O_CREAT, PRIVATE_FILE)
        self._start = os.fstat(self._descriptor).st_size

    def hold(self) -> None:
        """Takes the lock by which `sandrun stop` knows to wait for this process."""
        fcntl.flock(self._descriptor, fcntl.LOCK_SH)

    def wake_at_each(self) -> None:
        """Has Linux send us SIGCONT when the file grows, which a suspended process could not notice."""
        if sys.platform == "linux":
            with suppress(OSError):
                folder = os.open(self._file.parent, os.O_RDONLY)
                fcntl.fcntl(folder, fcntl.F_SETSIG, signal.SIGCONT)
                fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_MODIFY | fcntl.DN_MULTISHOT)

    def add(self, entry: bytes) -> None:
        os.write(self._descriptor, entry)

    def read(self) -> bytes:
        return os.pread(self._descriptor, max(0, os.fstat(self._descriptor).st_size - self._start), self._start)


def is_attended(run_folder: Path) -> bool:
    """Tells whether a runner works on the run, or `retry` or `wait` is about to have one do so."""
    with suppress(FileNotFoundError), _requests_file(run_folder).open("r+b") as file:
        return not try_lock(file.fileno())
    return False
