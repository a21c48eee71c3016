"""Reads an agent's output as it comes: logs it, follows its stream, and stops a call that should not go on.

That is one which passes the budget, is denied a tool, goes in circles, or whose CLI keeps retrying.
"""

import asyncio
import codecs
import math
import re
import time
from collections import defaultdict
from contextlib import suppress

from sandrun import limits
from sandrun.durations import format_duration
from sandrun.errors import AgentError, Failure, Fault, PermissionDeniedError
from sandrun.nodes.agent.plan import CallPlan
from sandrun.nodes.agent.reporting import BILLED_EVENTS, ActivityReporter, Billing
from sandrun.nodes.agent.stream_log import SessionLog, StreamLog
from sandrun.nodes.leaf import LAST_SEEN_CHARACTERS, NodeRecord, RunContext, last_line, limit
from sandrun.process.clocks import Clocks
from sandrun.process.pipes import LineBuffer
from sandrun.process.spawn import Watcher
from sandrun.providers import stream
from sandrun.providers.base import Reader
from sandrun.providers.replay import main_argument
from sandrun.providers.transcript import Transcript
from sandrun.records.recorder import Log

_SECONDS_TO_FINISH = 2
_LONGEST_NOTICE_BYTES = 64 * 1024
_SHELL_TOOLS = ("bash", "shell", "run_shell_command", "command_execution")
_NEXT_PERMISSIONS = {"read-only": "set `permissions: edit` or `full`", "edit": "set `permissions: full`"}

_DEFAULT_REPEATS = 20
_LONGEST_CIRCLE = 10
_REFRESH_SECONDS = 1.5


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
        self._stall = _StallClock(str(plan.spec.agent), limit(plan.spec.stall_timeout))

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
        """A CLI that prints plain text never shows whether it has called its model, so it is assumed to."""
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
        """Hands each event to the transcript, the stall clock, the reporter and the guards.

        A stall is raised only after the last event, as a later one may show that the CLI got through.
        """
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
        """Fails the call unless a continued session has kept its id, or a fork has got a new one."""
        resume = self._plan.call.resume
        if resume is None:
            return
        has_same_id = session_id == resume.session_id
        if has_same_id != (resume.mode == "continue"):
            wanted = f"{resume.mode} the session {resume.session_id}"
            raise AgentError(f"{self._plan.spec.agent} did not {wanted}: it is in the session {session_id}")

    def _set_alarm(self, calls_a_tool: bool) -> None:
        """Sets or clears the alarm, which ends a call that is over the budget or has fallen silent in its retries."""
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
        return not (self._is_streaming or self._transcript.is_finished or _awaits_first_token(retry))


class _ToolGuard:
    """Fails a call whose tool calls go in circles, or that is denied a tool."""

    def __init__(self, plan: CallPlan, record: NodeRecord, reporter: ActivityReporter) -> None:
        self._plan = plan
        self._record = record
        self._reporter = reporter
        self._history = _ToolHistory()

    def begin(self, call: stream.ToolCall) -> None:
        self._history.begin(call)

    def end(self, result: stream.ToolResult) -> None:
        spec = self._plan.spec
        call = self._history.running(result.id)
        times = self._history.end(result)
        most = spec.max_tool_repeats or _DEFAULT_REPEATS
        if call and most != "none" and times > most:
            tool = self._reporter.describe(call.name, call.arguments)
            raise AgentError(
                f"{spec.agent} was stopped, as it goes in circles: {tool} "
                f"gave the same result {times} times, with nothing new in between",
                hint="reword the prompt or use another model; if it is meant to poll, raise `max_tool_repeats`",
            )

    def deny(self, denial: stream.Denial) -> None:
        """Fails the call for a tool that it was denied, or only warns where the call may go on without it."""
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
        if self._plan.provider.takes_allow and permissions != "full" and denial.tool.lower() in _SHELL_TOOLS:
            return f"to allow it, list the command under `allow`, or {widen}"
        return f"to allow it, {widen}, or allow just this through `args`"


class _ToolHistory:
    """The running and the latest tool calls of one agent call.

    A step is a tool call together with its result. One that is not among the latest few is progress, and starts all
    counts anew. The order of the steps does not matter, since calls that run at once end in any order.
    """

    def __init__(self) -> None:
        self._running: dict[str, stream.ToolCall] = {}
        self._counts: dict[str | None, dict[int, int]] = defaultdict(dict)
        """For the agent and each subagent, how often each of its latest steps has come since its last progress."""

    def begin(self, call: stream.ToolCall) -> None:
        self._running[str(call.id)] = call

    def running(self, call_id: object) -> stream.ToolCall | None:
        return self._running.get(str(call_id))

    def end(self, result: stream.ToolResult) -> int:
        """Returns how often this step has now come with no progress in between."""
        call = self._running.pop(str(result.id), None)
        if call is None:
            return 0
        counts = self._counts[call.subagent]
        if result.text is None:
            counts.clear()  # The stream leaves the result out, so it may be a new one.
            return 0
        step = hash((call.name, repr(call.arguments), result.text, result.has_failed))
        if step not in counts:
            latest = list(counts)[1 - _LONGEST_CIRCLE :]
            counts = self._counts[call.subagent] = dict.fromkeys(latest, 0)
        counts[step] = counts.pop(step, 0) + 1
        return counts[step]


def _awaits_first_token(notice: stream.Retrying) -> bool:
    """Tells whether silence after this notice is a slow server's, which may send nothing before its first token."""
    if re.search("(?i)timed out", notice.cause):
        return True
    # A CLI that does not name its wait may be asleep instead.
    return notice.wait is not None and "Loading model" in notice.cause


class _StallClock:
    """Runs from a CLI's first notice of a retry, until it makes progress."""

    def __init__(self, agent: str, limit: float) -> None:
        self._agent = agent
        self._limit = limit
        self._since: float | None = None
        self._rejections = 0

    def reset(self) -> None:
        self._since = None
        self._rejections = 0

    def seconds_left(self, now: float) -> float:
        if self._since is None:
            return self._limit
        return self._limit - (now - self._since)

    def count_retry(self, notice: stream.Retrying, fault: Fault | None, now: float) -> AgentError | None:
        """Returns an error if the CLI should not go on."""
        if self._since is None:
            self._since = now
        if fault and fault.kind == "auth":
            self._rejections += 1
        reason = self._why_stop(notice.wait or 0, fault, self.seconds_left(now))
        if reason is None:
            return None
        return self._error(reason, notice, fault)

    def _why_stop(self, wait: float, fault: Fault | None, seconds_left: float) -> str | None:
        limit = f"its stall_timeout of {format_duration(self._limit)}"
        # One quick retry of a rejected login is let through, as the CLI may have refreshed its token.
        if fault and fault.kind == "auth" and (self._rejections >= 2 or wait > _REFRESH_SECONDS):
            return "the API rejected its credentials"
        if fault and fault.kind in ("quota", "request"):
            return "it was retrying what cannot succeed"
        if not self._limit:
            return "it began to retry, and stall_timeout is 0"
        if seconds_left <= 0:
            return f"it kept retrying past {limit}"
        if fault and fault.retry_at and fault.retry_at - time.time() > seconds_left:
            return f"the provider's limit resets only after {limit}"
        if wait > seconds_left:
            return f"its next retry, in {format_duration(wait)}, would pass {limit}"
        return None

    def overdue(self, notice: stream.Retrying, fault: Fault | None) -> AgentError:
        """The error for a CLI that has been silent since its notice."""
        return self._error(f"it kept retrying past its stall_timeout of {format_duration(self._limit)}", notice, fault)

    def _error(self, what: str, notice: stream.Retrying, fault: Fault | None) -> AgentError:
        facts = fault.facts() if fault else {}
        return AgentError(f"{self._agent} was stopped, as {what}", detail=notice.cause, detail_source="result", **facts)
