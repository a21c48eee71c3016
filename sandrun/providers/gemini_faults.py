"""The kind of a gemini failure, from its own fixed wording and the error objects that it prints on stderr."""

import re
import time
from collections.abc import Iterator

from sandrun.errors import Fault
from sandrun.providers import stream
from sandrun.providers.wording import Wordings, end_of_wait, fault_worded, is_spent_budget, reset_in

# These overrule the status: a bad key is a 400, and spent credit a 429.
_API_WORDINGS: Wordings = {
    "auth": "API key not valid|API key expired|API_KEY_INVALID",
    "quota": r"credits are depleted|spend(ing)? cap|INSUFFICIENT_G1_CREDITS_BALANCE|limit: 0(?![\d.])",
    "network": "TypeError: fetch failed",
    "server": r"^\[API Error: (terminated|Incomplete JSON segment)",
}
_STREAM_WORDINGS: Wordings = {
    "incomplete": "The model response was blocked|Model response was truncated|The model returned reasoning thoughts",
    "server": "Model stream ended without a finish reason|The model returned an empty (text )?response",
}
NO_LOGIN = "When using .* you must specify|Please set an Auth method|.*no longer supported for Gemini Code Assist"
_RESET = r"(?:Suggested retry after|Please retry in|quota will reset after) ((?:\d+(?:\.\d+)?(?:h|ms|m|s))+)"
_LONGEST_NOTICE_LINES = 20


def api_fault(message: str, status: int | None, retry_at: float | None = None) -> Fault | None:
    if is_spent_budget(message):
        return Fault("quota")
    if fault := fault_worded(message, _API_WORDINGS):
        return fault
    retry_at = retry_at or end_of_wait(message, _RESET) or reset_in(message)
    fault = Fault.of_status(status)
    return Fault(fault.kind, retry_at) if fault and fault.kind in ("rate_limit", "server") else fault


def stream_fault(message: str) -> Fault | None:
    return fault_worded(message, _STREAM_WORDINGS, re.match)


class ErrorLog:
    """Follows stderr, where a notice of a retry and the report of a last error each take several lines."""

    def __init__(self) -> None:
        self._notice: list[str] = []
        self._in_report = False
        self._status: int | None = None
        self._retry_at: float | None = None
        self._reason = ""

    def fault(self, message: str) -> Fault | None:
        """Of the error with which gemini gave up."""
        return api_fault(f"{message}\n{self._reason}", self._status, self._retry_at)

    def read(self, line: str) -> Iterator[stream.Retrying]:
        if line.startswith("Error when talking to Gemini API"):
            self._in_report, self._notice, self._retry_at, self._reason = True, [], None, ""
            self._status = 404 if " ModelNotFoundError: " in line else 429 if "QuotaError: " in line else None
        elif attempt := re.match(r"Attempt \d+ failed(?: with (?:status )?(\d{3}))?", line):
            self._in_report, self._notice = False, [line]
            if "Retrying with backoff" in line:
                self._notice = []
                yield stream.Retrying(line, api_fault(line, int(attempt[1]) if attempt[1] else None))
        elif self._in_report:
            self._read_field(line)
        elif 0 < len(self._notice) < _LONGEST_NOTICE_LINES:
            self._notice.append(line)
        if self._notice and (wait := re.search(r"Retrying after (\d{1,15})ms\.\.\.$", line)):
            # Only a quota error that names its delay is worded so.
            cause, self._notice = "\n".join(self._notice), []
            yield stream.Retrying(cause, api_fault(cause, 429), wait=int(wait[1]) / 1000)

    def _read_field(self, line: str) -> None:
        if status := re.fullmatch(r"  status: (\d{3}),?", line):
            self._status = int(status[1])
        elif delay := re.fullmatch(r"  retryDelayMs: (\d+(?:\.\d+)?),?", line):
            self._retry_at = time.time() + float(delay[1]) / 1000
        elif line.startswith("  reason: "):
            self._reason = line
        self._in_report = line != "}"
