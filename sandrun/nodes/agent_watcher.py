"""Reads an agent's output as it comes: logs it, follows its stream, and stops a call that should not go on."""

import asyncio
import codecs
from collections.abc import Iterable

from sandrun import limits
from sandrun.errors import AgentError, Failure, PermissionDeniedError
from sandrun.events import UsageReported
from sandrun.nodes.narrator import Narrator
from sandrun.nodes.step import LAST_SEEN_CHARACTERS, Step, limit
from sandrun.nodes.stream_log import StreamLog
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
_ACTS = {stream.ToolCall, stream.MayHaveActed}
_SPENDINGS = {stream.Spent, stream.SessionTotal}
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
        self._stderr_lines = LineBuffer()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stream = StreamLog(self._reader, stdout) if self._reader else None
        self._is_ending = False
        self.narrator = Narrator(step)
        self.stderr_came_last = False

    def stdout(self, chunk: bytes) -> None:
        self.stderr_came_last = False
        if self._stream is None:
            self._stdout.write(chunk)
            if not self._is_ending:
                self._transcript.take_plain_text(self._decoder.decode(chunk))
        elif self._stream.passes_limit(chunk):
            self._stream.give_up(chunk)
            self._stream, self._is_ending = None, True
            longest = limits.in_mib(limits.LINE_BYTES)
            raise AgentError(f"{self._node.agent} printed an event line longer than the limit of {longest}")
        else:
            self._follow(self._stream.feed(chunk))
        self._clocks.note_finished(self._transcript.is_finished)

    def stderr(self, chunk: bytes) -> None:
        self.stderr_came_last = True
        self._stderr.write(chunk)
        if self._reader:
            for line in self._stderr_lines.feed(chunk):
                if notices := [*self._reader.stderr(line[:_LONGEST_NOTICE_BYTES].decode(errors="replace").rstrip())]:
                    self._follow(notices)
            if self._stderr_lines.waiting > _LONGEST_NOTICE_BYTES:
                self._stderr_lines.take()

    def ending(self) -> None:
        # A CLI answers TERM with an abort or an error, which says nothing about its work.
        self._is_ending = True

    def read_last_line(self) -> None:
        if self._stream:
            self._follow(self._stream.finish())

    def close(self, usage_report: bytes) -> None:
        self._is_ending = True
        self.read_last_line()
        self.narrator.end_speech()
        if self._stream and usage_report:
            self._follow(self._stream.read_file(usage_report))

    def _follow(self, events: list[stream.StreamEvent]) -> None:
        kinds = set(map(type, events))
        # What a call did and used counts even after the call is stopped.
        if kinds & _ACTS:
            self._step.note_acting()
        try:
            self._judge(self.narrator.thinned([event for event in events if type(event) not in _SPENDINGS]))
        finally:
            self.narrator.flush()
            if kinds & _SPENDINGS:
                self._note_usage([event for event in events if type(event) in _SPENDINGS])

    def _judge(self, events: Iterable[stream.StreamEvent]) -> None:
        stall: AgentError | None = None
        try:
            for event in () if self._is_ending else events:
                self._transcript.take(event)
                stall = self._judge_stall(event, stall)
                self._react(event)
            if stall:
                raise stall
        except Failure:
            self._is_ending = True
            raise

    def _judge_stall(self, event: stream.StreamEvent, stall: AgentError | None) -> AgentError | None:
        """Lines that have arrived already may show that the CLI got through, or gave its own verdict."""
        if self._transcript.retry is None or isinstance(event, stream.Finished):
            self._stall.reset()
            return None
        return (
            isinstance(event, stream.Retrying) and self._stall.note(event, asyncio.get_running_loop().time())
        ) or stall

    def _note_usage(self, events: list[stream.StreamEvent]) -> None:
        transcript = self._transcript
        for event in events:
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
