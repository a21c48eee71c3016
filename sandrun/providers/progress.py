"""Notices an agent that makes no progress: one whose CLI keeps retrying, and one that goes in circles."""

import re
import time
from collections import defaultdict

from sandrun.durations import format_duration
from sandrun.errors import AgentError, Fault
from sandrun.providers.stream import Retrying, ToolCall, ToolResult

DEFAULT_REPEATS = 20
_LONGEST_CIRCLE = 10
_REFRESH_SECONDS = 1.5


def awaits_first_token(notice: Retrying) -> bool:
    """Whether silence after this notice is a slow server's, which may send nothing before its first token."""
    if re.search("(?i)timed out", notice.cause):
        return True
    # A CLI that does not name its wait may be asleep instead.
    return notice.wait is not None and "Loading model" in notice.cause


class StallClock:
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

    def count_retry(self, notice: Retrying, fault: Fault | None, now: float) -> AgentError | None:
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

    def overdue(self, notice: Retrying, fault: Fault | None) -> AgentError:
        """The error for a CLI that has been silent since its notice."""
        return self._error(f"it kept retrying past its stall_timeout of {format_duration(self._limit)}", notice, fault)

    def _error(self, what: str, notice: Retrying, fault: Fault | None) -> AgentError:
        facts = fault.facts() if fault else {}
        return AgentError(f"{self._agent} was stopped, as {what}", detail=notice.cause, detail_source="result", **facts)


class ToolHistory:
    """The running and the latest tool calls of one agent call.

    A step is a tool call together with its result. One that is not among the latest few is progress, and starts all
    counts anew. The order of the steps does not matter, since calls that run at once end in any order.
    """

    def __init__(self) -> None:
        self._running: dict[str, ToolCall] = {}
        self._counts: dict[str | None, dict[int, int]] = defaultdict(dict)
        """For the agent and each subagent, how often each of its latest steps has come since its last progress."""

    def begin(self, call: ToolCall) -> None:
        self._running[str(call.id)] = call

    def running(self, call_id: object) -> ToolCall | None:
        return self._running.get(str(call_id))

    def end(self, result: ToolResult) -> int:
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
