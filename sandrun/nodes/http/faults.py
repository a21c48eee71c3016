"""The kind of a failed request, and when to send it again. Both rest on the status and the headers, never the body."""

import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from sandrun.errors import Fault, FaultKind

_HINTS: dict[FaultKind, str] = {
    "auth": "the server rejects the credentials, or they lack the right; check `http.headers`, then resume",
    "quota": "the server asks for payment; see to the account, then resume",
    "request": "the server refuses the request itself; check its method, address and body",
}
_SECONDS = re.compile(r"\d{1,10}(\.\d+)?")
_EARLIEST_UNIX_TIME = 1e9
"""Some servers give a reset as a time, and others as the seconds until then."""


def advice_on_status(status: int, headers: httpx.Headers) -> dict[str, Any]:
    """As fields of an error."""
    now = time.time()
    is_spent = headers.get("x-ratelimit-remaining", "").strip() == "0"
    after = _retry_after(headers, now)
    fault = Fault.of_status(status)
    if status == 429 or (status == 403 and (is_spent or "retry-after" in headers)):
        fault = Fault("rate_limit")
        after = _until_reset(headers, now) if after is None and is_spent else after
    if fault is None:
        return {"retryable": status >= 500 if status >= 400 else None, "retry_after": after}
    facts = Fault(fault.kind, None if after is None or fault.kind in _HINTS else now + after).facts()
    return {**facts, "retry_after": after, "hint": _HINTS.get(fault.kind, facts["hint"])}


def advice_on_error(error: Exception) -> dict[str, Any]:
    """For a request that got no whole answer."""
    if isinstance(error, httpx.ConnectError | httpx.ProxyError):
        return Fault("network").facts()
    return Fault("server").facts() if isinstance(error, httpx.NetworkError | httpx.RemoteProtocolError) else {}


def _retry_after(headers: httpx.Headers, now: float) -> float | None:
    value = headers.get("retry-after", "").strip()
    return float(value) if _SECONDS.fullmatch(value) else _until(_parse_date(value), now)


def _until_reset(headers: httpx.Headers, now: float) -> float | None:
    if not _SECONDS.fullmatch(value := headers.get("x-ratelimit-reset", "").strip()):
        return None
    return float(value) if float(value) < _EARLIEST_UNIX_TIME else _until(float(value), now)


def _until(moment: float | None, now: float) -> float | None:
    return None if moment is None else max(0.0, round(moment - now, 3))


def _parse_date(text: str) -> float | None:
    try:
        return parsedate_to_datetime(text).timestamp()
    except (ValueError, OverflowError):
        return None
