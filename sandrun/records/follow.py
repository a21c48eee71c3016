"""A run's logs as a stream of text, to their present end or for as long as the run is live."""

import codecs
import time
from collections.abc import Callable, Iterator
from itertools import chain

from sandrun.events import AttemptStarted, NodeFinished, NodeStarted
from sandrun.light_dataclasses import light_dataclass
from sandrun.limits import MIB
from sandrun.records.files import LOG_STREAMS
from sandrun.records.journal import JournalReader
from sandrun.records.store import RunFolder

_POLL_SECONDS = 0.1


@light_dataclass
class LogText:
    path: str
    stream: str
    text: str


class _Tail:
    def __init__(self, folder: RunFolder, node_folder: str, path: str, stream: str) -> None:
        self._file = folder.path / node_folder / f"{stream}.log"
        self._path, self._stream = path, stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def read(self) -> Iterator[LogText]:
        if self._file.exists():
            with self._file.open("rb") as file:
                file.seek(self._offset)
                while chunk := file.read(MIB):
                    self._offset += len(chunk)
                    yield LogText(self._path, self._stream, self._decoder.decode(chunk))


def read_logs(folder: RunFolder, attempt: int, wanted: Callable[[str, str], bool], follow: bool) -> Iterator[LogText]:
    """The logs of the executions whose id and path are `wanted`. A reused one has those of the attempt that ran it."""
    journal = JournalReader(folder.journal)
    tails: dict[str, list[_Tail]] = {}
    reading = 0
    while True:
        goes_on = follow and folder.is_live()
        ended = []
        for event in journal:
            if isinstance(event, AttemptStarted):
                reading = event.attempt
            elif isinstance(event, NodeStarted | NodeFinished) and reading == attempt and event.folder:
                if wanted(event.node, event.path) and event.folder not in tails:
                    tails[event.folder] = [_Tail(folder, event.folder, event.path, name) for name in LOG_STREAMS]
                if isinstance(event, NodeFinished):
                    ended.append(event.folder)
        for tail in chain.from_iterable(tails.values()):
            yield from tail.read()
        for node_folder in ended:
            tails.pop(node_folder, None)
        if not goes_on:
            return
        time.sleep(_POLL_SECONDS)
