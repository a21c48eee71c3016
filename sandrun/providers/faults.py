"""Reads a CLI's or an API's messages, where nothing else says what has failed or how long to wait."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime

from sandrun.durations import parse_duration
from sandrun.errors import Fault, FaultKind

Wordings = Mapping[FaultKind, str]
"""A pattern for each kind. The first that fits counts."""

_SPENT_BUDGET = (
    r"(?i)budget has been exceeded|budget_exceeded|crossed budget|exceeded ?budget|key limit exceeded"
    r"|(hit|reached|exceeded) (your|its|the) [\w' ]{0,40}(spend(ing)? (limit|cap)|specified (\w+ )?API usage limits)"
)
_FAILED_RENEWAL = r"(?i)(?:failed to refresh token|token refresh (?:request )?failed)\W+(?:.{0,200}?status=)?(\d{3})\b"
_RESET_TIME = r'"resets_at\\*": ?(\d{10})\b'
_RESET_DATE = r"Limit resets at: (\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) UTC"
_RESET_DELAY = (
    r"(?i)(?:try again|retry) (?:in|after) ~?((?:\d{1,9}(?:\.\d+)? ?(?:ms|min|[hms]))+)(?:ec|econd|ute|our)?s?\b"
)


def fault_worded(text: str, wordings: Wordings, fits: Callable[[str, str], object] = re.search) -> Fault | None:
    """The fault of the first pattern that fits the text."""
    for kind, pattern in wordings.items():
        if fits(pattern, text):
            return Fault(kind)
    return None


def end_of_wait(text: str, pattern: str) -> float | None:
    """When the wait ends that the pattern's first group finds, such as `1m30s`, in Unix seconds."""
    wait = re.search(pattern, text)
    if wait is None:
        return None
    return time.time() + parse_duration(wait[1].lower().replace("min", "m"))


def reset_in(text: str) -> float | None:
    """When a limit resets, in Unix seconds, as any API or gateway may word it."""
    moment = re.search(_RESET_TIME, text)
    if moment:
        return float(moment[1])
    date = re.search(_RESET_DATE, text)
    if date:
        with suppress(ValueError):
            return datetime.fromisoformat(f"{date[1]}Z").timestamp()
    return end_of_wait(text, _RESET_DELAY)


def is_spent_budget(text: str) -> bool:
    """Whether a gateway's budget or an account's spend limit is reached. That may come with 400, 403, 422 or 429."""
    return bool(re.search(_SPENT_BUDGET, text))


def renewal_fault(text: str) -> Fault | None:
    """The fault of a login that was not renewed. Only a refusal means that the user must log in again."""
    status = re.search(_FAILED_RENEWAL, text)
    if status is None:
        return None
    if status[1] in ("400", "401", "403"):
        return Fault("auth")
    return Fault("server")
