"""From how a call ended to its error, if it has one."""

import signal
from typing import Any

from sandrun.durations import format_duration
from sandrun.errors import AgentError, DetailSource
from sandrun.frozen import frozen
from sandrun.providers.base import Format
from sandrun.providers.stream import Retrying
from sandrun.providers.transcript import Transcript

STDOUT_LINES = 20
_REJECTED_KEY = (401, 403)


@frozen
class Printed:
    """As much of a call's output as an error shows."""

    stderr: str
    last_stdout_lines: str


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def find_fault(transcript: Transcript, stream: Format | None, exit_code: int | None, has_answer: bool) -> str | None:
    """What is wrong with the call, worded to follow the CLI's name. No exit code: it was ended once it had finished."""
    if exit_code:
        return describe_exit(exit_code)
    ended = "exited with code 0" if exit_code == 0 else "finished without exiting"
    if transcript.error:
        return f"{ended}, but its stream ended in an error"
    if stream and exit_code == 0 and not transcript.has_final_event:
        return f"{ended}, but its stream stopped short of its final event"
    if not has_answer and not transcript.tool_calls:
        return f"{ended}, but gave neither an answer nor a tool call"
    return None


def agent_error(
    message: str, transcript: Transcript, stream: Format | None, exit_code: int | None, printed: Printed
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
    status = error.status if error else retry.status if retry else None
    if error and stream and exit_code and status is None:
        status = stream.status_of_exit(exit_code)
    return AgentError(
        message if detail else f"{message}, and printed nothing",
        exit_code=exit_code,
        detail=detail,
        detail_source=source,
        reported=reported if reported and reported not in (detail or "") else None,
        **_advice(status),
    )


def _advice(status: int | None) -> dict[str, Any]:
    if status in _REJECTED_KEY:
        return {"retryable": False}
    return {"retryable": True} if status and 500 <= status < 600 else {}


class StallClock:
    """Runs from a CLI's first notice of a retry. Only a notice can ring it: a recovered CLI may be long silent."""

    def __init__(self, agent: str, limit: float) -> None:
        self._agent, self._limit = agent, limit
        self._since: float | None = None
        self._rejections = 0

    def reset(self) -> None:
        self._since, self._rejections = None, 0

    def note(self, notice: Retrying, now: float) -> AgentError | None:
        """The error, if the CLI should not go on."""
        self._since = now if self._since is None else self._since
        self._rejections += (notice.status or notice.status_in_text) in _REJECTED_KEY
        stalled = now - self._since
        limit = f"its stall_timeout of {format_duration(self._limit)}"
        if self._rejections >= 2:
            what = "the API rejected its credentials twice"
        elif stalled >= self._limit:
            what = f"it kept retrying past {limit}" if self._limit else "it began to retry, and stall_timeout is 0"
        elif stalled + (notice.wait or 0) > self._limit:
            what = f"its next retry, in {format_duration(notice.wait or 0)}, would pass {limit}"
        else:
            return None
        return AgentError(
            f"{self._agent} was stopped, as {what}",
            detail=notice.cause,
            detail_source="result",
            retry_after=None if self._rejections >= 2 else notice.wait,
            **_advice(notice.status),
        )
