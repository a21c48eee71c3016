"""From how a call ended to its error, if it has one."""

import re
import signal
import time

from sandrun.durations import format_duration
from sandrun.errors import AgentError, DetailSource, Fault
from sandrun.light_dataclasses import light_dataclass
from sandrun.providers.base import StreamFormat
from sandrun.providers.stream import Retrying
from sandrun.providers.transcript import Transcript

STDOUT_LINES = 20
_NOISE_CHARACTERS = 400
_REFRESH_SECONDS = 1.5


@light_dataclass
class OutputExcerpt:
    """As much of a call's output as an error shows."""

    stderr: str
    last_stdout_lines: str


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def why_call_failed(
    transcript: Transcript, stream: StreamFormat | None, exit_code: int | None, has_answer: bool
) -> str | None:
    """What is wrong with the call, worded to follow the CLI's name. No exit code: it was ended once it had finished."""
    if exit_code:
        went_well = transcript.has_final_event and not (transcript.error or transcript.retry or transcript.fault)
        return describe_exit(exit_code) + ", although its stream reported success" * (went_well and has_answer)
    ended = "exited with code 0" if exit_code == 0 else "finished without exiting"
    if transcript.error and transcript.fault == Fault("incomplete"):
        return f"{ended}, but its answer is not whole"
    if transcript.error:
        return f"{ended}, but its stream ended in an error"
    if stream and exit_code == 0 and not transcript.has_final_event:
        return f"{ended}, but its stream stopped short of its final event"
    if not has_answer and not transcript.tool_calls:
        return f"{ended}, but gave neither an answer nor a tool call"
    return None


def agent_error(
    message: str, transcript: Transcript, stream: StreamFormat | None, exit_code: int | None, printed: OutputExcerpt
) -> AgentError:
    error, retry = transcript.error, transcript.retry
    reported = (error and error.message.strip()) or (retry and retry.cause.strip()) or ""
    result = (error.message if error else transcript.answer if transcript.has_final_event else "").strip()
    choices: list[tuple[DetailSource, str]] = [
        ("stderr", printed.stderr),
        ("result", result),
        ("stdout", printed.last_stdout_lines),
    ]
    if error and not exit_code:
        choices.insert(0, choices.pop(1))
    source, detail = next(((source, text) for source, text in choices if text.strip()), (None, None))
    fault = transcript.fault
    if error and stream and exit_code and fault is None:
        fault = Fault.of_status(stream.status_of_exit(exit_code))
    return AgentError(
        message if detail else f"{message}, and printed nothing",
        exit_code=exit_code,
        detail=detail,
        detail_source=source,
        reported=reported if reported and not _shows_at_a_glance(detail or "", reported) else None,
        **(fault.facts() if fault else {}),
    )


def _shows_at_a_glance(detail: str, cause: str) -> bool:
    return cause in detail and len(detail) - len(cause) < _NOISE_CHARACTERS


def awaits_first_token(notice: Retrying) -> bool:
    """Whether silence after this notice is a slow server's, which may send nothing before its first token."""
    if re.search("(?i)timed out", notice.cause):
        return True
    # A CLI that does not name its wait may be asleep instead.
    return notice.wait is not None and "Loading model" in notice.cause


class StallClock:
    """Runs from a CLI's first notice of a retry, until it makes progress."""

    def __init__(self, agent: str, limit: float) -> None:
        self._agent, self._limit = agent, limit
        self._since: float | None = None
        self._rejections = 0

    def reset(self) -> None:
        self._since, self._rejections = None, 0

    def note(self, notice: Retrying, fault: Fault | None, now: float) -> AgentError | None:
        """The error, if the CLI should not go on."""
        self._since = now if self._since is None else self._since
        kind = fault and fault.kind
        self._rejections += kind == "auth"
        left = self.seconds_left(now)
        limit = f"its stall_timeout of {format_duration(self._limit)}"
        # One quick retry of a rejected login is let through, as the CLI may have refreshed its token.
        if kind == "auth" and (self._rejections >= 2 or (notice.wait or 0) > _REFRESH_SECONDS):
            what = "the API rejected its credentials"
        elif kind in ("quota", "request"):
            what = "it was retrying what cannot succeed"
        elif left <= 0:
            what = f"it kept retrying past {limit}" if self._limit else "it began to retry, and stall_timeout is 0"
        elif fault and fault.retry_at and fault.retry_at - time.time() > left:
            what = f"the provider's limit resets only after {limit}"
        elif (notice.wait or 0) > left:
            what = f"its next retry, in {format_duration(notice.wait or 0)}, would pass {limit}"
        else:
            return None
        return self._error(what, notice, fault)

    def seconds_left(self, now: float) -> float:
        return self._limit - (0 if self._since is None else now - self._since)

    def overdue(self, notice: Retrying, fault: Fault | None) -> AgentError:
        """For a CLI that has been silent since its notice."""
        return self._error(f"it kept retrying past its stall_timeout of {format_duration(self._limit)}", notice, fault)

    def _error(self, what: str, notice: Retrying, fault: Fault | None) -> AgentError:
        facts = fault.facts() if fault else {}
        return AgentError(f"{self._agent} was stopped, as {what}", detail=notice.cause, detail_source="result", **facts)
