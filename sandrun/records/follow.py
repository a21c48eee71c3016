"""A run's logs as a stream of text, to their present end or for as long as the run is live."""

import codecs
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from sandrun.events import AttemptStarted, NodeFinished, NodeStarted
from sandrun.light_dataclasses import light_dataclass
from sandrun.limits import MIB
from sandrun.records.files import LOG_STREAMS
from sandrun.records.journal import JournalReader
from sandrun.records.store import RunFolder
from sandrun.records.transcripts import Entry, Tally, TranscriptReader, is_agents_call

Form = Literal["short", "full", "raw"]
"""Of an agent's stdout: a transcript, one with nothing shortened, or the stream."""

_POLL_SECONDS = 0.1


@light_dataclass
class LogPiece:
    name: str
    stream: str
    content: str | Entry | Tally


class _Tail:
    def __init__(self, folder: Path, name: str, stream: str) -> None:
        self._file = folder / f"{stream}.log"
        self._name, self._stream = name, stream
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
        self._source = event.name, f"transcript ({event.agent})" if event.agent else "transcript"
        self._tally = Tally()

    def read(self, has_ended: bool) -> Iterator[LogPiece]:
        for entry in self._reader.read(has_ended):
            self._tally.count(entry)
            yield LogPiece(*self._source, entry)
        if has_ended and self._tally.calls:
            yield LogPiece(*self._source, self._tally)


def _tails(folder: Path, event: NodeStarted | NodeFinished, form: Form) -> list[_Tail | _TranscriptTail]:
    own = folder / str(event.folder)
    if form != "raw" and is_agents_call(folder, event):
        return [_TranscriptTail(own, event, form == "full"), _Tail(own, event.name, "stderr")]
    return [_Tail(own, event.name, stream) for stream in LOG_STREAMS]


def read_logs(
    folder: RunFolder, attempt: int, wanted: Callable[[str, str], bool], follow: bool, form: Form
) -> Iterator[LogPiece]:
    """The logs of the executions whose id and path are `wanted`. A reused one has those of the attempt that ran it."""
    journal = JournalReader(folder.journal)
    tails: dict[str, list[_Tail | _TranscriptTail]] = {}
    seen: set[str] = set()
    # The folder by path. Each agent of a list has its own, and only one of them gets an ending.
    running: dict[str, str] = {}
    reading = 0
    while True:
        is_live = folder.is_live()
        for event in journal:
            if isinstance(event, AttemptStarted):
                reading = event.attempt
            elif isinstance(event, NodeStarted | NodeFinished) and reading == attempt and event.folder:
                if wanted(event.node, event.path) and event.folder not in seen:
                    seen.add(event.folder)
                    tails[event.folder], running[event.path] = _tails(folder.path, event, form), event.folder
                if isinstance(event, NodeFinished):
                    running.pop(event.path, None)
        growing = set(running.values()) if is_live and reading == attempt else set()
        for node_folder in list(tails):
            for tail in tails[node_folder] if node_folder in growing else tails.pop(node_folder):
                yield from tail.read(has_ended=node_folder not in growing)
        if not (follow and is_live):
            return
        time.sleep(_POLL_SECONDS)
