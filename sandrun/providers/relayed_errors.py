"""The kind of an error that pi or opencode passes on, as text, from any of the many APIs that they speak to."""

import re
import time

from sandrun.errors import Fault, FaultKind

_SPENT_CREDIT = re.compile(r"insufficient_quota|exceeded your current quota|credit balance is too low", re.I)
# Google words a limit per minute like spent credit, and only its details tell the two apart.
_PASSING_QUOTA = re.compile(r"PerMinute|retry in [\d.]+m?s")
_WORDINGS: dict[FaultKind, str] = {
    "rate_limit": r"rate[ _]limit|usage[ _]limit|too many requests",
    "auth": r"authentication_error|incorrect api key|invalid x-api-key|api key not valid",
    "request": r"not_found_error|does not exist or you do not have access",
    "network": r"^(connection error|fetch failed|cannot connect to api|unable to connect|request timed out)",
    "server": r"overloaded|server_error|\"api_error\"|internal server error|server had an error|service unavailable"
    r"|bad gateway|^terminated$|^stream ended without finish_reason",
}
_RESET_TIME = re.compile(r'"resets_at\\*": ?(\d{10})\b')
_RESET_DELAY = re.compile(r"(?:try again|retry) in ~?((?:\d{1,9}(?:\.\d+)? ?(?:ms|min|[hms]))+)\b", re.I)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


def fault_of(text: str, status: int | None = None, retry_after: float | None = None) -> Fault | None:
    """`retry_after` is the API's own header, in seconds."""
    if _SPENT_CREDIT.search(text):
        kind: FaultKind | None = "rate_limit" if _PASSING_QUOTA.search(text) else "quota"
    elif "API_KEY_INVALID" in text:  # Google's comes with a 400.
        kind = "auth"
    elif by_status := Fault.of_status(status):
        kind = by_status.kind
    else:
        kind = next((each for each, wording in _WORDINGS.items() if re.search(wording, text, re.I)), None)
    if kind == "rate_limit":
        return Fault(kind, _reset_in(text) or (time.time() + retry_after if retry_after else None))
    return Fault(kind) if kind else None


def _reset_in(text: str) -> float | None:
    if reset := _RESET_TIME.search(text):
        return float(reset[1])
    if delay := _RESET_DELAY.search(text):
        parts = re.findall(r"([\d.]+) ?(ms|min|[hms])", delay[1].lower())
        return time.time() + sum(float(amount) * _SECONDS[unit] for amount, unit in parts)
    return None
