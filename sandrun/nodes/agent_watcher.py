"""Reads an agent's output as it comes: logs it, follows its stream, and stops a call that should not go on."""

import codecs
import json
import time
from collections.abc import Iterable

from sandrun import limits
from sandrun.errors import AgentError, PermissionDeniedError
from sandrun.events import UsageReported
from sandrun.nodes.narrator import Narrator
from sandrun.nodes.step import LAST_SEEN_CHARACTERS, Step, limit
from sandrun.process.clocks import Clocks
from sandrun.process.pipes import LineBuffer
from sandrun.process.spawn import Watcher
from sandrun.providers import stream
from sandrun.providers.base import Format, Resume
from sandrun.providers.transcript import Transcript
from sandrun.providers.verdict import StallClock
from sandrun.records.recorder import Log
from sandrun.workflow.models import AgentNode

_LONGEST_NOTICE_BYTES = 64 * 1024
_NEXT_PERMISSIONS = {"read-only": "set `permissions: edit` or `full`", "edit": "set `permissions: full`"}


class AgentWatcher(Watcher):
    def __init__(
        self,
        node: AgentNode,
        stream_format: Format | None,
        resume: Resume | None,
        transcript: Transcript,
        step: Step,
        clocks: Clocks,
        stdout: Log,
        stderr: Log,
    ) -> None:
        self._node, self._resume, self._transcript, self._step, self._clocks = node, resume, transcript, step, clocks
        self._stdout, self._stderr = stdout, stderr
        self._reader = stream_format.reader() if stream_format else None
        self._stall = StallClock(str(node.agent), limit(node.stall_timeout))
        self._stdout_lines, self._stderr_lines = LineBuffer(), LineBuffer()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._fragments = _FragmentLog(stdout)
        self._is_ending = False
        self._is_past_line_limit = False
        self.narrator = Narrator(step)
        self.stderr_came_last = False

    def stdout(self, chunk: bytes) -> None:
        self.stderr_came_last = False
        if self._reader is None or self._is_past_line_limit:
            self._stdout.write(chunk)
            if not self._is_ending:
                self._transcript.take_plain_text(self._decoder.decode(chunk))
        else:
            self._read_lines(list(self._stdout_lines.feed(chunk)))
            if self._stdout_lines.waiting > limits.LINE_BYTES:
                self._is_past_line_limit = self._is_ending = True
                self._stdout.write(self._stdout_lines.take())
                longest = limits.in_mib(limits.LINE_BYTES)
                raise AgentError(f"{self._node.agent} printed an event line longer than the limit of {longest}")
        self._clocks.note_finished(self._transcript.is_finished)

    def stderr(self, chunk: bytes) -> None:
        self.stderr_came_last = True
        self._stderr.write(chunk)
        if self._reader:
            for line in self._stderr_lines.feed(chunk):
                self._follow(self._reader.stderr(line[:_LONGEST_NOTICE_BYTES].decode(errors="replace").rstrip()))
            if self._stderr_lines.waiting > _LONGEST_NOTICE_BYTES:
                self._stderr_lines.take()

    def ending(self) -> None:
        # A CLI answers TERM with an abort or an error, which says nothing about its work.
        self._is_ending = True

    def read_last_line(self) -> None:
        """A last line need not end in a newline."""
        if line := self._stdout_lines.take():
            self._read_lines([line])

    def close(self, usage_report: bytes) -> None:
        self._is_ending = True
        self.read_last_line()
        self._fragments.flush()
        self.narrator.end_speech()
        self._follow(self._parse(usage_report))

    def _read_lines(self, lines: list[bytes]) -> None:
        """All are logged before any can stop the call."""
        events = []
        for line in lines:
            found = self._parse(line)
            if found and isinstance(fragment := found[0], stream.Fragment):
                self._fragments.add(fragment.text)
            else:
                self._fragments.flush()
                self._stdout.write(line)
            events += found
        self._follow(events)

    def _parse(self, line: bytes) -> list[stream.StreamEvent]:
        try:
            event = json.loads(line.decode(errors="replace"))
        except (ValueError, RecursionError):
            return []
        return list(self._reader.stdout(event)) if self._reader and isinstance(event, dict) else []

    def _follow(self, events: Iterable[stream.StreamEvent]) -> None:
        stop: Exception | None = None
        stall: AgentError | None = None
        for event in events:
            # What a call used and did counts even after the call is stopped.
            if isinstance(event, stream.ToolCall | stream.MayHaveActed):
                self._step.note_acting()
            if isinstance(event, stream.Spent | stream.SessionTotal):
                self._note_usage(event)
            elif not self._is_ending:
                self._transcript.take(event)
                stall = self._judge_stall(event, stall)
                try:
                    self._react(event)
                except (AgentError, PermissionDeniedError) as error:
                    stop, self._is_ending = error, True
        self.narrator.flush()
        if stop := stop or stall:
            self._is_ending = True
            raise stop

    def _judge_stall(self, event: stream.StreamEvent, stall: AgentError | None) -> AgentError | None:
        """Lines that have arrived already may show that the CLI got through, or gave its own verdict."""
        if self._transcript.retry is None or isinstance(event, stream.Finished):
            self._stall.reset()
            return None
        return (isinstance(event, stream.Retrying) and self._stall.note(event, time.monotonic())) or stall

    def _note_usage(self, event: stream.StreamEvent) -> None:
        transcript = self._transcript
        transcript.take(event)
        self._step.recorder.emit(
            UsageReported(
                **self._step.identity,
                usage=transcript.usage,
                session_id=transcript.session_id,
                session_total=transcript.session_total,
            )
        )

    def _react(self, event: stream.StreamEvent) -> None:
        self.narrator.take(event)
        if isinstance(event, stream.Session):
            self._check_session(event.id)
        elif isinstance(event, stream.Denial):
            self._deny(event)

    def _check_session(self, session_id: str) -> None:
        if self._resume and (session_id == self._resume.session_id) != (self._resume.mode == "continue"):
            wanted = f"{self._resume.mode} the session {self._resume.session_id}"
            raise AgentError(f"{self._node.agent} did not {wanted}: it is in the session {session_id}")

    def _deny(self, denial: stream.Denial) -> None:
        node = self._node
        message = f"{node.agent} was denied {denial.tool} under `permissions: {node.permissions}`"
        if node.on_denied == "warn":
            self._step.warn(f"{message}: {self._step.recorder.masker.clip(denial.reason, LAST_SEEN_CHARACTERS)}")
            return
        allow = _NEXT_PERMISSIONS.get(str(node.permissions), "change the CLI's own settings")
        fix = f"to allow it, {allow}, or allow just this through `args`; to go on without it, set `on_denied: warn`"
        raise PermissionDeniedError(f"{message}; {fix}", detail=denial.reason, detail_source="result")


class _FragmentLog:
    """Logs a run of streamed pieces as one line, so that a secret split over them is still found and masked."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._is_open = False

    def add(self, text: str) -> None:
        if text:
            opening = b"" if self._is_open else b'{"type":"sandrun.streamed","text":"'
            self._log.write(opening + json.dumps(text).encode()[1:-1])
            self._is_open = True

    def flush(self) -> None:
        if self._is_open:
            self._log.write(b'"}\n')
            self._is_open = False
