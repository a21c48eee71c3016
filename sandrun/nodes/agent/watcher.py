"""Reads an agent's output as it comes: logs it, follows its stream, and stops a call that should not go on."""

import asyncio
import codecs
import math
import re
from contextlib import suppress

from sandrun import limits
from sandrun.errors import AgentError, Failure, Fault, PermissionDeniedError
from sandrun.nodes.agent.plan import CallPlan
from sandrun.nodes.agent.reporting import BILLED_EVENTS, ActivityReporter, Billing
from sandrun.nodes.agent.stream_log import SessionLog, StreamLog
from sandrun.nodes.contexts import LAST_SEEN_CHARACTERS, NodeRecord, RunContext, last_line, limit
from sandrun.process.clocks import Clocks
from sandrun.process.pipes import LineBuffer
from sandrun.process.spawn import Watcher
from sandrun.providers import stream
from sandrun.providers.base import Reader
from sandrun.providers.progress import DEFAULT_REPEATS, StallClock, ToolHistory, awaits_first_token
from sandrun.providers.replay import main_argument
from sandrun.providers.transcript import Transcript
from sandrun.records.recorder import Log

_SECONDS_TO_FINISH = 2
_LONGEST_NOTICE_BYTES = 64 * 1024
_SHELL_TOOL = re.compile("bash|shell|run_shell_command|command_execution", re.IGNORECASE)
_NEXT_PERMISSIONS = {"read-only": "set `permissions: edit` or `full`", "edit": "set `permissions: full`"}


class AgentWatcher(Watcher):
    """Turns one call's output into stream events, and hands each to the transcript, the reports and the guards."""

    def __init__(
        self, plan: CallPlan, transcript: Transcript, context: RunContext, clocks: Clocks, stdout: Log, stderr: Log
    ) -> None:
        self._plan = plan
        self._transcript = transcript
        self._context = context
        self._clocks = clocks
        self._stdout = stdout
        self._stderr = stderr

        self._billing = Billing(plan, transcript, context)
        self._reporter = ActivityReporter(context)
        self._tools = _ToolGuard(plan, context.record, self._reporter)
        self._stall = StallClock(str(plan.spec.agent), limit(plan.spec.stall_timeout))

        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stderr_lines = LineBuffer()
        self._stderr_came_last = False
        self._reader: Reader | None = None
        self._stream: StreamLog | None = None
        self._session_log: SessionLog | None = None
        if plan.provider.format:
            self._read_with(plan.provider.format.reader())

        self._is_ending = False
        self._may_have_called_model = plan.provider.format is None and plan.provider.calls_a_model
        """Plain text never shows whether it has."""
        self._is_streaming = False
        """Text has come since the last notice of a retry. That is progress only once it is a whole message."""
        self._over_budget: Failure | None = None
        self.alarm: Failure | None = None
        """The call's error if the clocks' alarm rings."""

        credential = plan.provider.credential(plan.call)
        if credential:
            self._billing.take([credential])

    def _read_with(self, reader: Reader) -> None:
        plan = self._plan
        if plan.provider.cli_home:
            reader.call = plan.call
        self._reader = reader
        self._stream = StreamLog(reader, self._stdout)
        if plan.launch.session_log:
            self._session_log = SessionLog(reader, plan.files.on_host(plan.launch.session_log))

    @property
    def fault(self) -> Fault | None:
        """The failure that the CLI is still caught in."""
        if self._is_streaming and not self._transcript.error:
            return None
        return self._transcript.fault

    @property
    def last_seen(self) -> str:
        """What the agent was last seen doing, for the message of a timeout."""
        logs = [self._stdout, self._stderr]
        if self._stderr_came_last:
            logs.reverse()
        seen = self._reporter.last_seen or last_line(*logs)
        if self._reporter.background:
            seen += f"; it was waiting for {self._reporter.background}"
        return seen

    def stdout(self, chunk: bytes) -> None:
        self._stderr_came_last = False
        if self._stream is None:
            self._stdout.write(chunk)
            if not self._is_ending:
                self._transcript.take_plain_text(self._decoder.decode(chunk))
        elif self._stream.passes_limit(chunk):
            self._stream.give_up(chunk)
            self._stream = None
            self._is_ending = True
            longest = limits.in_mib(limits.LINE_BYTES)
            raise AgentError(f"{self._plan.spec.agent} printed an event line longer than the limit of {longest}")
        else:
            self._follow(self._stream.feed(chunk) + self._session_events())
        self._clocks.set_finished(self._transcript.is_finished)

    def stderr(self, chunk: bytes) -> None:
        self._stderr_came_last = True
        self._stderr.write(chunk)
        if self._reader is None:
            return
        for line in self._stderr_lines.feed(chunk):
            text = line[:_LONGEST_NOTICE_BYTES].decode(errors="replace").rstrip()
            self._follow(list(self._reader.stderr(text)))
        if self._stderr_lines.waiting > _LONGEST_NOTICE_BYTES:
            self._stderr_lines.take()

    def ending(self) -> None:
        # A CLI answers TERM with an abort or an error, which says nothing about its work.
        self._is_ending = True

    def read_last_line(self) -> None:
        if self._stream:
            self._follow(self._stream.finish() + self._session_events())

    def read_afterwards(self) -> None:
        """Reads what the CLI has left in its own files. It is called only if the CLI got to the end of its work."""
        if self._reader is None:
            return
        was_ending = self._is_ending
        self._is_ending = False
        # Whatever a CLI keeps in files of its own, and however it changes that, the call itself has ended.
        with suppress(OSError, ValueError):
            self._follow(list(self._reader.afterwards(self._plan.files)))
            if self._billing.version is None:
                self._billing.take(self._reader.version(self._plan.files))
        self._is_ending = was_ending

    def close(self, usage_report: bytes) -> None:
        """Ends the logs and reports what was used, however the call has ended."""
        self._is_ending = True
        self.read_last_line()
        self._reporter.end_speech()
        if self._stream and usage_report:
            self._follow(self._stream.events_in(usage_report))
        self._billing.close(self._may_have_called_model)

    def _session_events(self) -> list[stream.StreamEvent]:
        if self._session_log is None:
            return []
        return self._session_log.read_new()

    def _follow(self, events: list[stream.StreamEvent]) -> None:
        """Takes the events of one read. What a call did and used counts even once it is being ended."""
        if not events:
            return
        self._may_have_called_model = True
        kinds = set(map(type, events))
        if stream.ToolCall in kinds or stream.MayHaveActed in kinds:
            self._context.effects.begin()
        billed = [event for event in events if type(event) in BILLED_EVENTS]
        try:
            if not self._is_ending:
                self._take([event for event in events if type(event) not in BILLED_EVENTS])
        except Failure:
            self._is_ending = True
            raise
        finally:
            self._reporter.flush()
            if billed:
                self._billing.take(billed)
                self._over_budget = self._over_budget or self._context.spending.budget_error()
        if not self._is_ending:
            self._set_alarm(calls_a_tool=stream.ToolCall in kinds)

    def _take(self, events: list[stream.StreamEvent]) -> None:
        """A stall is raised only after the last event, as a later one may show that the CLI got through."""
        stall: AgentError | None = None
        for event in self._reporter.thinned(events):
            self._transcript.take(event)
            if self._transcript.retry is None or isinstance(event, stream.Finished):
                self._stall.reset()
                self._is_streaming = False
                stall = None
            elif isinstance(event, stream.Retrying):
                self._is_streaming = False
                now = asyncio.get_running_loop().time()
                stall = self._stall.count_retry(event, self._transcript.fault, now) or stall
            elif isinstance(event, stream.Fragment):
                self._is_streaming = True
            self._reporter.take(event)
            self._react(event)
        if stall:
            raise stall

    def _react(self, event: stream.StreamEvent) -> None:
        match event:
            case stream.SessionId():
                self._check_session(event.id)
            case stream.ToolCall():
                self._tools.begin(event)
            case stream.ToolResult():
                self._tools.end(event)
            case stream.Denial():
                self._tools.deny(event)
            case stream.Caution():
                self._context.record.warn(event.message)

    def _check_session(self, session_id: str) -> None:
        """A continued session must keep its id, and a fork must get a new one."""
        resume = self._plan.call.resume
        if resume is None:
            return
        has_same_id = session_id == resume.session_id
        if has_same_id != (resume.mode == "continue"):
            wanted = f"{resume.mode} the session {resume.session_id}"
            raise AgentError(f"{self._plan.spec.agent} did not {wanted}: it is in the session {session_id}")

    def _set_alarm(self, calls_a_tool: bool) -> None:
        """The alarm ends a call that has passed the budget, or whose CLI has fallen silent in its retries."""
        transcript = self._transcript
        if self._over_budget and not transcript.is_finished:
            if calls_a_tool:
                self._clocks.set_alarm(0)
            elif self.alarm is not self._over_budget:
                # The usage of a last message comes just before the end, and that answer is paid for.
                self._clocks.set_alarm(_SECONDS_TO_FINISH)
            self.alarm = self._over_budget
        elif transcript.retry and self._silence_is_a_stall(transcript.retry):
            self.alarm = self._stall.overdue(transcript.retry, transcript.fault)
            self._clocks.set_alarm(self._stall.seconds_left(asyncio.get_running_loop().time()))
        else:
            self.alarm = None
            self._clocks.set_alarm(math.inf)

    def _silence_is_a_stall(self, retry: stream.Retrying) -> bool:
        stream_format = self._plan.provider.format
        if not (stream_format and stream_format.shows_recovery):
            return False
        return not (self._is_streaming or self._transcript.is_finished or awaits_first_token(retry))


class _ToolGuard:
    """Fails a call whose tool calls go in circles, or that is denied a tool."""

    def __init__(self, plan: CallPlan, record: NodeRecord, reporter: ActivityReporter) -> None:
        self._plan = plan
        self._record = record
        self._reporter = reporter
        self._history = ToolHistory()

    def begin(self, call: stream.ToolCall) -> None:
        self._history.begin(call)

    def end(self, result: stream.ToolResult) -> None:
        spec = self._plan.spec
        call = self._history.running(result.id)
        times = self._history.end(result)
        most = spec.max_tool_repeats or DEFAULT_REPEATS
        if call and most != "none" and times > most:
            tool = self._reporter.describe(call.name, call.arguments)
            raise AgentError(
                f"{spec.agent} was stopped, as it goes in circles: {tool} "
                f"gave the same result {times} times, with nothing new in between",
                hint="reword the prompt or use another model; if it is meant to poll, raise `max_tool_repeats`",
            )

    def deny(self, denial: stream.Denial) -> None:
        spec = self._plan.spec
        call = self._history.running(denial.id)
        arguments = denial.arguments
        if call and call.name == denial.tool:
            arguments = call.arguments
        tool = self._reporter.describe(denial.tool, arguments)
        if any(command in main_argument(arguments) for command in self._plan.call.deny):
            # No setting would allow it, and the work can be done without it.
            self._record.warn(f"{spec.agent} was denied {tool}, as all worktrees share one stash")
            return
        message = f"{spec.agent} was denied {tool} under `permissions: {spec.permissions}`"
        if spec.on_denied == "warn":
            reason = self._record.recorder.masker.clip(denial.reason, LAST_SEEN_CHARACTERS)
            self._record.warn(f"{message}: {reason}")
            return
        message += f"; {self._how_to_allow(denial)}; to go on without it, set `on_denied: warn`"
        raise PermissionDeniedError(message, detail=denial.reason, detail_source="result")

    def _how_to_allow(self, denial: stream.Denial) -> str:
        if denial.is_final:
            return "it would work outside the node's folder"
        permissions = self._plan.call.permissions
        widen = _NEXT_PERMISSIONS.get(permissions, "change the CLI's own settings")
        if self._plan.provider.takes_allow and permissions != "full" and _SHELL_TOOL.fullmatch(denial.tool):
            return f"to allow it, list the command under `allow`, or {widen}"
        return f"to allow it, {widen}, or allow just this through `args`"
