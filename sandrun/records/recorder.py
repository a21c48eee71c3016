"""Writes one attempt into its run's folder. All that passes through here is masked."""

import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from sandrun import limits
from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, write_all
from sandrun.errors import RecordError, TemplateError
from sandrun.event_values import Stored
from sandrun.events import AttemptFinished, Event, Listener, Notice, PassingEvent, masked
from sandrun.masking import MaskedStream, Masker, masks_in
from sandrun.records import files
from sandrun.records.journal import JournalWriter
from sandrun.records.store import RunFolder
from sandrun.text import as_text, to_bytes

_BUFFER_BYTES = 8192
INLINE_BYTES = 64 * 1024
"""A larger value stays in a file, out of memory and out of the journal."""


class Recorder:
    """Writes an attempt's events, logs and large values, and passes the events on to its listeners.

    A failed write does not raise, or clean-up could not run on a full disk. It sets `failure` instead.
    """

    def __init__(self, folder: RunFolder, attempt: int, masker: Masker) -> None:
        """A recorder writes nothing until it is given a `journal`."""
        self.folder = folder
        self.masker = masker
        self.journal: JournalWriter | None = None
        self.listeners: list[Listener] = []
        self.labels: dict[str | None, tuple[str, ...]] = {}
        """The labels of the running executions by path, so that a notice needs to give only its path."""
        self.failure: RecordError | None = None
        self.on_failure: Callable[[RecordError], None] = lambda _: None
        self._attempt = f"attempt-{attempt}"
        self._serials = itertools.count(1)
        self._topics_seen: set[tuple[str, ...]] = set()

    def is_first_time(self, *topic: str) -> bool:
        """Returns True only once for each topic, so that a fan-out gives a warning once and not for every item."""
        if topic in self._topics_seen:
            return False
        self._topics_seen.add(topic)
        return True

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns an OSError in the block into the recorder's `failure`, and does not raise it."""
        try:
            yield
        except OSError as error:
            message = f"the run's record in {self.folder.path} cannot be written: {error.strerror}"
            self.fail(RecordError(message, hint="what it held is intact; make room, then resume"))

    def fail(self, failure: RecordError) -> None:
        """Stops the run, as what it does from here on would be forgotten."""
        if self.failure is None:
            self.failure = failure
            self.on_failure(failure)

    def emit(self, event: Event) -> None:
        if isinstance(event, Notice) and self.labels.get(event.path):
            event = replace(event, labels=self.labels[event.path])
        event = masked(event, self.masker)
        if self.journal and self._belongs_in_journal(event):
            with self.writing():
                self.journal.append(event)
        for listener in self.listeners:
            listener(event)

    def _belongs_in_journal(self, event: Event) -> bool:
        if self.failure:
            # After a lost event, later ones would tell a wrong story; only the ending is still worth a try.
            return isinstance(event, AttemptFinished)
        return not isinstance(event, PassingEvent)

    def sync(self) -> None:
        if self.journal:
            with self.writing():
                self.journal.sync()

    def new_folder(self, name: str) -> str:
        """Makes a folder for one execution, and returns its path relative to the run's."""
        short_name = name.encode()[:200].decode(errors="ignore")[:100]  # A file's name may have only 255 bytes.
        relative = f"{self._attempt}/{next(self._serials):03}-{short_name.replace('/', '.')}"
        with self.writing():
            try:
                os.mkdir(f"{self.folder.path}/{relative}", PRIVATE_FOLDER)
            except (FileNotFoundError, FileExistsError):  # The attempt's folder is made with its first execution.
                for folder in (self._attempt, relative):
                    (self.folder.path / folder).mkdir(PRIVATE_FOLDER, exist_ok=True)
        return relative

    def create(self, file: str | Path) -> int:
        return os.open(os.path.join(self.folder.path, file), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, PRIVATE_FILE)

    def write_masked(self, file: str | Path, chunks: Iterable[str]) -> int:
        """Writes text that is masked already, and returns its size."""
        with self.writing(), open(self.create(file), "wb", _BUFFER_BYTES) as target:
            return sum(target.write(to_bytes(chunk)) for chunk in chunks)
        return 0

    def write_given(self, folder: str, given: Mapping[str, Any]) -> None:
        safe = {name: self.masker.mask(value) for name, value in given.items() if value not in (None, {})}
        for name in files.GIVEN_TEXTS:
            if name in safe:
                self.write_masked(f"{folder}/{name}.txt", [safe.pop(name)])
        self.write_masked(f"{folder}/{files.GIVEN_FILE}", [json.dumps(safe, ensure_ascii=False), "\n"])

    def keep(self, value: Any, name: str) -> Any:
        """Returns `value` if it is small, and else the file that now holds it."""
        if isinstance(value, Stored):
            if value.size > INLINE_BYTES:
                return value
            return self.load(value)
        if not self.journal or len(as_text(value)) <= INLINE_BYTES:
            return value
        safe = self.masker.mask(value)
        if isinstance(safe, str):
            return self._keep_in_file(name, [safe], "text")
        return self._keep_in_file(name, [json.dumps(safe)], "json")

    def keep_list(self, values: list[Any], name: str) -> Any:
        """Works like `keep`, for a list of values that may be in files themselves."""
        if not self.journal or not any(isinstance(value, Stored) for value in values):
            return self.keep([self.load(value) for value in values], name)

        def chunks() -> Iterator[str]:
            for index, value in enumerate(values):
                yield ", " if index else "["
                yield from self.as_masked_json(value)
            yield "]"

        return self._keep_in_file(name, chunks(), "json")

    def as_masked_json(self, value: Any) -> Iterator[str]:
        if not isinstance(value, Stored):
            value = self.masker.mask(value)
        return files.json_chunks(self.folder.path, value)

    def _keep_in_file(self, name: str, chunks: Iterable[str], form: Literal["text", "json"]) -> Stored:
        suffix = "txt" if form == "text" else "json"
        file = f"{self.new_folder(name)}/output.{suffix}"
        stored = Stored(file, self.write_masked(file, chunks), form)
        return replace(stored, masks=tuple(sorted(masks_in(files.byte_chunks(self.folder.path, stored)))))

    def load(self, value: Any) -> Any:
        """Returns the real value, secrets included."""
        if not isinstance(value, Stored):
            return value
        if value.size > limits.VALUE_BYTES:
            limit = limits.in_mib(limits.VALUE_BYTES)
            raise TemplateError(
                f"a value of {value.size:,} bytes passes the limit of {limit}; hand it on as a file in run.artifacts"
            )
        return self.masker.unmask(files.read_value(self.folder.path, value))


class Log:
    """One output stream of a node, masked on its way to the disk."""

    def __init__(
        self, recorder: Recorder, file: str, tap: Callable[[bytes], None] | None = None, holds_back: bool = False
    ) -> None:
        """`tap` gets each masked piece as it is written.

        With `holds_back`, all output stays in memory until `close`, for a node whose secrets are known only at its end.
        """
        self._held: bytearray | None = None
        if holds_back:
            self._held = bytearray()
        self._holds_back = holds_back
        self._masks: set[str] = set()
        self.is_cut = False
        """The output that was held back passed its limit, and the rest was dropped."""
        self._recorder = recorder
        self._file = file
        self._tap = tap
        self._descriptor: int | None = None
        self._masked = MaskedStream(recorder.masker)
        self._size = 0
        self._size_without_newlines = 0
        self.is_blank = True
        with recorder.writing():
            self._descriptor = recorder.create(file)

    def write(self, chunk: bytes) -> None:
        if self._held is None:
            self._store(self._masked.feed(chunk))
        elif self.is_cut or len(self._held) + len(chunk) > limits.LINE_BYTES:
            self.is_cut = True
        else:
            self._held += chunk

    @property
    def held(self) -> bytes:
        return bytes(self._held or b"")

    def _store(self, data: bytes) -> None:
        if not data or self._descriptor is None or self._recorder.failure:
            return
        with self._recorder.writing():
            write_all(self._descriptor, data)
            content = data.rstrip(b"\r\n")
            if content:
                self._size_without_newlines = self._size + len(content)
            self._size += len(data)
            self.is_blank = self.is_blank and data.isspace()
        self._masks |= masks_in([data])
        if self._tap:
            self._tap(data)

    def close(self) -> None:
        if self._held:
            self._store(self._recorder.masker.mask_bytes(self.held))
        else:
            self._store(self._masked.end())
        self._held = None
        if self._descriptor is not None:
            with self._recorder.writing():
                os.close(self._descriptor)
            self._descriptor = None

    @property
    def whole(self) -> Stored:
        """The whole log as a stored value, which lists its masks only if the log was held back.

        An ordinary log is seldom read, so a secret that cannot be restored in it is no reason to run its node again.
        """
        if not self._holds_back:
            return Stored(self._file, self._size)
        return Stored(self._file, self._size, masks=tuple(sorted(self._masks)))

    @property
    def trimmed(self) -> Stored:
        """The log without the newlines at its end, as it becomes a node's output."""
        return Stored(self._file, self._size_without_newlines, masks=tuple(sorted(self._masks)))

    def last_lines(self, count: int, most_bytes: int) -> str:
        if self.is_blank:
            return ""
        text = files.last_lines(self._recorder.folder.path, self.trimmed, count, most_bytes)
        return str(self._recorder.masker.unmask(text))

    def two_ends(self) -> str:
        if self.is_blank:
            return ""
        text = files.two_ends(self._recorder.folder.path, self.trimmed)
        return str(self._recorder.masker.unmask(text))
