"""Reads what nodes printed, and what agents were asked, said and did. All that comes out is still masked.

An agent's log is its CLI's raw stream, which `TranscriptReader` turns into entries that are the same for every CLI.
`read_logs` follows the logs of a whole attempt, for as long as it is live if need be.
"""

import codecs
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, Literal

from sandrun import limits
from sandrun.events import AttemptStarted, NodeFinished, NodeStarted
from sandrun.limits import MIB
from sandrun.providers import stream
from sandrun.providers.replay import LogReplay, main_argument, shortened, stream_format_of
from sandrun.records.attempts import ExecutionRecord
from sandrun.records.files import LOG_STREAMS, read_given
from sandrun.records.journal import JournalReader
from sandrun.records.store import RunFolder
from sandrun.text import plural

_MOST_OPEN_CALLS = 1000


@dataclass(eq=False, repr=False)
class Prompt:
    """What the agent was asked."""

    text: str


@dataclass(eq=False, repr=False)
class Message:
    """Text that the agent wrote."""

    text: str
    continues: bool = False
    """This message is the next piece of the plain text before it."""
    is_whole: bool = True
    """This is False for plain text, of which more may follow."""


@dataclass(eq=False, repr=False)
class ToolCall:
    """The agent's call of one tool."""

    number: int
    """Calls are numbered from 1."""
    name: str
    text: str
    """The call's command or file, or else all its arguments."""


@dataclass(eq=False, repr=False)
class ToolResult:
    """The result of the tool call with the same `number`. Every call gets one, though not always as the next entry."""

    number: int
    text: str
    is_error: bool
    outcome: str
    """A few words: `ok`, `FAILED`, `FAILED, exit code 127`, or that the stream does not tell."""


@dataclass(eq=False, repr=False)
class Note:
    """A retry, a denial, an error, or something else that is not the agent's own word."""

    text: str
    is_error: bool = False


Entry = Prompt | Message | ToolCall | ToolResult | Note


@dataclass(eq=False, repr=False)
class Tally:
    """Counts a transcript's tool calls, and those that failed."""

    calls: int = 0
    failed: int = 0

    def count(self, entry: Entry) -> None:
        if isinstance(entry, ToolCall):
            self.calls += 1
        elif isinstance(entry, ToolResult) and entry.is_error:
            self.failed += 1

    def __str__(self) -> str:
        text = plural(self.calls, "tool call")
        if self.failed:
            text += f", {self.failed:,} FAILED"
        return text


def read_transcript(folder: Path, execution: ExecutionRecord) -> Iterator[Entry]:
    """Yields the transcript of one execution in the run's `folder`. Only an agent's call has one."""
    event = execution.finished or execution.started
    if event and event.folder and is_agents_call(folder, event):
        yield from TranscriptReader(folder / event.folder, event.agent, PurePath(event.folder)).read(has_ended=True)


def is_agents_call(folder: Path, event: NodeStarted | NodeFinished) -> bool:
    """Tells whether an execution called an agent. The oldest records name none in an ending, so a prompt counts too."""
    return bool(event.folder and (event.agent or (folder / event.folder / "prompt.txt").exists()))


class TranscriptReader:
    """Reads one call's log folder, which may still be growing. It holds one line of the stream at a time."""

    def __init__(self, folder: Path, agent: str | None, shown_folder: PurePath | None) -> None:
        """Long calls and results are shortened, with a pointer into `shown_folder`. None keeps them whole."""
        self._folder = folder
        self._agent = agent
        self._shown_folder = shown_folder
        self._has_begun = False
        self._replay: LogReplay | None = None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._line = 0
        self._calls = 0
        self._open_calls: dict[str, int] = {}
        self._last_error = ""

    def read(self, has_ended: bool, given: dict[str, Any] | None = None) -> Iterator[Entry]:
        """Yields what is new since the last read. A caller that has what the call was `given` may pass it on."""
        file = self._folder / "stdout.log"
        has_log = file.exists()  # It is made once the prompt is written.
        if not self._has_begun and (has_log or has_ended):
            self._has_begun = True
            given = given or read_given(self._folder, ".", texts=["prompt"])
            if "prompt" in given:
                yield Prompt(given["prompt"])
            if has_log:
                stream_format = stream_format_of(file, given.get("format", self._agent))
                if stream_format != "text":
                    self._replay = LogReplay(stream_format)
        if has_log and self._replay:
            yield from self._events(file, self._replay, has_ended)
        elif has_log:
            yield from self._text(file)

    def _text(self, file: Path) -> Iterator[Message]:
        with file.open("rb") as log:
            log.seek(self._offset)
            while chunk := log.read(limits.MIB):
                yield Message(self._decoder.decode(chunk), continues=self._offset > 0, is_whole=False)
                self._offset += len(chunk)

    def _events(self, file: Path, replay: LogReplay, has_ended: bool) -> Iterator[Entry]:
        with file.open("rb") as log:
            log.seek(self._offset)
            while line := log.readline(limits.LINE_BYTES + 1):
                is_too_long = len(line) > limits.LINE_BYTES and not line.endswith(b"\n")
                while is_too_long and line and not line.endswith(b"\n"):
                    line = log.readline(limits.MIB)
                if not (line.endswith(b"\n") or has_ended):
                    return
                self._offset = log.tell()
                self._line += 1
                if is_too_long:
                    yield Note(f"line {self._line} of the stream is longer than {limits.in_mib(limits.LINE_BYTES)}")
                    continue
                for event in replay.line(line):
                    yield from self._entries(event)
        if has_ended:
            for event in replay.end():
                yield from self._entries(event)
            while self._open_calls:
                yield self._without_result(next(iter(self._open_calls)))

    def _entries(self, event: stream.StreamEvent) -> Iterator[Entry]:
        match event:
            case stream.Message():
                yield Message(event.text)
            case stream.ToolCall():
                key = str(event.id)
                if key in self._open_calls:
                    yield self._without_result(key)
                elif len(self._open_calls) >= _MOST_OPEN_CALLS:
                    yield self._without_result(next(iter(self._open_calls)))
                self._calls += 1
                self._open_calls[key] = self._calls
                yield ToolCall(self._calls, event.name, self._short(main_argument(event.arguments)))
            case stream.ToolResult() if str(event.id) in self._open_calls:
                number = self._open_calls.pop(str(event.id))
                yield ToolResult(number, self._short(event.text or ""), event.has_failed, event.outcome)
            case stream.Fragment():
                yield Note(f"cut off while it was being streamed: {self._short(event.text)}")
            case stream.Retrying():
                yield Note(f"the CLI is retrying: {self._short(event.cause)}")
            case stream.Denial():
                yield Note(f"denied {event.tool}: {self._short(event.reason)}", is_error=True)
            case stream.Failed() if event.message not in ("", self._last_error):
                self._last_error = event.message
                yield Note(self._short(event.message), is_error=True)
            case stream.Caution():
                yield Note(self._short(event.message))

    def _without_result(self, key: str) -> ToolResult:
        return ToolResult(self._open_calls.pop(key), "", False, "no result in the stream")

    def _short(self, text: str) -> str:
        text = text.strip("\r\n")
        if self._shown_folder is None:
            return text
        return shortened(text, f"on line {self._line} of {self._shown_folder}/stdout.log")


Form = Literal["short", "full", "raw"]
"""How to show an agent's stdout: as a transcript, as one with nothing shortened, or as the raw stream."""

_POLL_SECONDS = 0.1


@dataclass(eq=False, repr=False)
class LogPiece:
    """A piece of one execution's log or transcript."""

    name: str
    stream: str
    content: str | Entry | Tally


class _LogTail:
    def __init__(self, folder: Path, name: str, stream: str) -> None:
        self._file = folder / f"{stream}.log"
        self._name = name
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def read(self, has_ended: bool) -> Iterator[LogPiece]:
        if self._file.exists():
            with self._file.open("rb") as file:
                file.seek(self._offset)
                while chunk := file.read(MIB):
                    self._offset += len(chunk)
                    yield LogPiece(self._name, self._stream, self._decoder.decode(chunk))


class _TranscriptTail:
    def __init__(self, folder: Path, event: NodeStarted | NodeFinished, in_full: bool) -> None:
        self._reader = TranscriptReader(folder, event.agent, None if in_full else folder)
        self._name = event.name
        self._stream = "transcript"
        if event.agent:
            self._stream += f" ({event.agent})"
        self._tally = Tally()

    def read(self, has_ended: bool) -> Iterator[LogPiece]:
        for entry in self._reader.read(has_ended):
            self._tally.count(entry)
            yield LogPiece(self._name, self._stream, entry)
        if has_ended and self._tally.calls:
            yield LogPiece(self._name, self._stream, self._tally)


def _tails(folder: Path, event: NodeStarted | NodeFinished, form: Form) -> list[_LogTail | _TranscriptTail]:
    own = folder / str(event.folder)
    if form != "raw" and is_agents_call(folder, event):
        return [_TranscriptTail(own, event, form == "full"), _LogTail(own, event.name, "stderr")]
    return [_LogTail(own, event.name, stream) for stream in LOG_STREAMS]


def read_logs(
    folder: RunFolder, attempt: int, wanted: Callable[[str, str], bool], follow: bool, form: Form
) -> Iterator[LogPiece]:
    """Yields the logs of the executions whose id and path are `wanted`.

    A reused execution has the logs of the attempt that ran it.
    """
    journal = JournalReader(folder.journal)
    tails: dict[str, list[_LogTail | _TranscriptTail]] = {}
    seen: set[str] = set()
    # The folder by path. Each agent of a list has its own, and only one of them gets an ending.
    running: dict[str, str] = {}
    attempt_being_read = 0
    while True:
        is_live = folder.is_live()
        for event in journal:
            if isinstance(event, AttemptStarted):
                attempt_being_read = event.attempt
            elif isinstance(event, NodeStarted | NodeFinished) and attempt_being_read == attempt and event.folder:
                if wanted(event.node, event.path) and event.folder not in seen:
                    seen.add(event.folder)
                    tails[event.folder] = _tails(folder.path, event, form)
                    running[event.path] = event.folder
                if isinstance(event, NodeFinished):
                    running.pop(event.path, None)
        growing: set[str] = set()
        if is_live and attempt_being_read == attempt:
            growing.update(running.values())
        for node_folder in list(tails):
            has_ended = node_folder not in growing
            for tail in tails[node_folder]:
                yield from tail.read(has_ended)
            if has_ended:
                del tails[node_folder]
        if not (follow and is_live):
            return
        time.sleep(_POLL_SECONDS)
