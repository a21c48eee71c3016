"""Where answers come from: a person who is there, or files that were left between two attempts."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import RecordAccessError
from sandrun.events import QuestionAsked


class Answer(NamedTuple):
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
