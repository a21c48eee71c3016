"""Reads an agent's output as it comes: logs it, follows its stream, and stops a call that should not go on."""

import asyncio
import codecs
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from sandrun import limits
from sandrun.errors import AgentError, Failure, Fault, PermissionDeniedError
from sandrun.nodes.agent.activity import ActivityReporter
from sandrun.nodes.agent.billing import BILLED_EVENTS, Billing
from sandrun.nodes.agent.stream_log import SessionLog, StreamLog
from sandrun.nodes.contexts import LAST_SEEN_CHARACTERS, RunContext, limit
from sandrun.process.clocks import Clocks
from sandrun.process.pipes import LineBuffer
from sandrun.process.spawn import Watcher
from sandrun.providers import stream
from sandrun.providers.base import Call, CliFiles, Provider
from sandrun.providers.progress import DEFAULT_REPEATS, StallClock, ToolHistory, awaits_first_token
from sandrun.providers.replay import main_argument
from sandrun.providers.transcript import Transcript
from sandrun.records.recorder import Log

if TYPE_CHECKING:
    from sandrun.nodes.agent.spec import AgentNode

_SECONDS_TO_FINISH = 2
_LONGEST_NOTICE_BYTES = 64 * 1024
_ACTS = {stream.ToolCall, stream.MayHaveActed}
_SHELL_TOOL = re.compile("bash|shell|run_shell_command|command_execution", re.IGNORECASE)
_NEXT_PERMISSIONS = {"read-only": "set `permissions: edit` or `full`", "edit": "set `permissions: full`"}


class AgentWatcher(Watcher):
    def __init__(
        self,
        spec: "AgentNode",
        provider: Provider,
        call: Call,
        transcript: Transcript,
        billing: Billing,
        context: RunContext,
        clocks: Clocks,
        stdout: Log,
        stderr: Log,
        session_log: Path | None,
    ) -> None:
        stream_format, self._takes_allow = provider.format, provider.takes_allow
        self._spec, self._resume, self._transcript = spec, call.resume, transcript
        self._billing, self._context, self._clocks = billing, context, clocks
        self._stdout, self._stderr = stdout, stderr
        self._reader = stream_format.reader() if stream_format else None
        if self._reader and provider.cli_home:
            self._reader.call = call
        if credential := provider.credential(call):
            billing.take([credential])
        self._stall = StallClock(str(spec.agent), limit(spec.stall_timeout))
        self._tools, self._denied_commands = ToolHistory(), call.deny
        self._stderr_lines = LineBuffer()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stream = StreamLog(self._reader, stdout) if self._reader else None
        self._session_log = SessionLog(self._reader, session_log) if self._reader and session_log else None
        self._is_ending = False
        self._has_begun = stream_format is None and provider.calls_a_model
        """It may have called its model. Plain text never shows whether it has."""
        self._is_streaming = False
        """Since the last notice of a retry. Only a whole message is progress, but this one may yet become that."""
        self._shows_recovery = bool(stream_format and stream_format.shows_recovery)
        self._over_budget: Failure | None = None
        self.alarm: Failure | None = None
        """What it means if the clocks' alarm rings."""
        self.reporter = ActivityReporter(context)
        self.stderr_came_last = False

    @property
    def fault(self) -> Fault | None:
        """The failure that the CLI is still caught in."""
        return None if self._is_streaming and not self._transcript.error else self._transcript.fault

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
            raise AgentError(f"{self._spec.agent} printed an event line longer than the limit of {longest}")
        else:
            self._follow(self._stream.feed(chunk) + self._logged())
        self._clocks.set_finished(self._transcript.is_finished)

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
            self._follow(self._stream.finish() + self._logged())

    def _logged(self) -> list[stream.StreamEvent]:
        return self._session_log.news() if self._session_log else []

    def read_afterwards(self, files: CliFiles) -> None:
        """Once the CLI has exited by itself."""
        if self._reader:
            was_ending, self._is_ending = self._is_ending, False
            # Whatever a CLI keeps in files of its own, and however it changes that, the call itself has ended.
            with suppress(OSError, ValueError):
                self._follow([*self._reader.afterwards(files)])
                if self._billing.version is None:
                    self._billing.take(self._reader.version(files))
            self._is_ending = was_ending

    def close(self, usage_report: bytes) -> None:
        self._is_ending = True
        self.read_last_line()
        self.reporter.end_speech()
        if self._stream and usage_report:
            self._follow(self._stream.read_file(usage_report))
        self._billing.close(self._has_begun)

    def _follow(self, events: list[stream.StreamEvent]) -> None:
        kinds = set(map(type, events))
        self._has_begun |= bool(events)
        # What a call did and used counts even after the call is stopped.
        if kinds & _ACTS:
            self._context.note_acting()
        billed, others = [], events
        if kinds & BILLED_EVENTS:
            billed = [event for event in events if type(event) in BILLED_EVENTS]
            others = [event for event in events if type(event) not in BILLED_EVENTS]
        try:
            self._judge(self.reporter.thinned(others))
        finally:
            self.reporter.flush()
            if billed:
                self._billing.take(billed)
                self._over_budget = self._over_budget or self._context.budget_error()
        if events and not self._is_ending:
            self._set_alarm(goes_on=stream.ToolCall in kinds)

    def _set_alarm(self, goes_on: bool) -> None:
        """For a call that has passed the budget, or whose CLI has fallen silent in its retries."""
        transcript, seconds = self._transcript, math.inf
        if self._over_budget and not transcript.is_finished:
            # The usage of a last message comes just before the end, and that answer is paid for.
            if goes_on or self.alarm is not self._over_budget:
                self._clocks.set_alarm(0 if goes_on else _SECONDS_TO_FINISH)
            self.alarm = self._over_budget
            return
        self.alarm = None
        is_silent = self._shows_recovery and not (self._is_streaming or transcript.is_finished)
        if transcript.retry and is_silent and not awaits_first_token(transcript.retry):
            seconds = self._stall.seconds_left(asyncio.get_running_loop().time())
            self.alarm = self._stall.overdue(transcript.retry, transcript.fault)
        self._clocks.set_alarm(seconds)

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
            self._is_streaming = False
            return None
        if not isinstance(event, stream.Retrying):
            self._is_streaming |= isinstance(event, stream.Fragment)
            return stall
        self._is_streaming = False
        return self._stall.count_retry(event, self._transcript.fault, asyncio.get_running_loop().time()) or stall

    def _react(self, event: stream.StreamEvent) -> None:
        self.reporter.take(event)
        if isinstance(event, stream.SessionId):
            self._check_session(event.id)
        elif isinstance(event, stream.ToolCall):
            self._tools.begin(event)
        elif isinstance(event, stream.ToolResult):
            self._check_for_circles(event)
        elif isinstance(event, stream.Denial):
            self._deny(event)
        elif isinstance(event, stream.Caution):
            self._context.warn(event.message)

    def _check_session(self, session_id: str) -> None:
        if self._resume and (session_id == self._resume.session_id) != (self._resume.mode == "continue"):
            wanted = f"{self._resume.mode} the session {self._resume.session_id}"
            raise AgentError(f"{self._spec.agent} did not {wanted}: it is in the session {session_id}")

    def _check_for_circles(self, result: stream.ToolResult) -> None:
        call, times = self._tools.running(result.id), self._tools.end(result)
        most = self._spec.max_tool_repeats or DEFAULT_REPEATS
        if call and most != "none" and times > most:
            tool = self.reporter.describe(call.name, call.arguments)
            raise AgentError(
                f"{self._spec.agent} was stopped, as it goes in circles: {tool} "
                f"gave the same result {times} times, with nothing new in between",
                hint="reword the prompt or use another model; if it is meant to poll, raise `max_tool_repeats`",
            )

    def _deny(self, denial: stream.Denial) -> None:
        spec, call = self._spec, self._tools.running(denial.id)
        arguments = call.arguments if call and call.name == denial.tool else denial.arguments
        tool = self.reporter.describe(denial.tool, arguments)
        if any(command in main_argument(arguments) for command in self._denied_commands):
            # No setting would allow it, and the work can be done without it.
            self._context.warn(f"{spec.agent} was denied {tool}, as all worktrees share one stash")
            return
        message = f"{spec.agent} was denied {tool} under `permissions: {spec.permissions}`"
        if spec.on_denied == "warn":
            self._context.warn(f"{message}: {self._context.recorder.masker.clip(denial.reason, LAST_SEEN_CHARACTERS)}")
            return
        allow = _NEXT_PERMISSIONS.get(str(spec.permissions), "change the CLI's own settings")
        if self._takes_allow and spec.permissions != "full" and _SHELL_TOOL.fullmatch(denial.tool):
            fix = f"to allow it, list the command under `allow`, or {allow}"
        else:
            fix = f"to allow it, {allow}, or allow just this through `args`"
        if denial.is_final:
            fix = "it would work outside the node's folder"
        fix += "; to go on without it, set `on_denied: warn`"
        raise PermissionDeniedError(f"{message}; {fix}", detail=denial.reason, detail_source="result")
