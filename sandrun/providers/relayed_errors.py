"""The kind of an error that pi or opencode passes on, as text, from any of the many APIs that they speak to."""

import re
import time
from functools import partial

from sandrun.errors import Fault
from sandrun.providers.wording import Wordings, fault_worded, is_spent_budget, renewal_fault, reset_in

_SPENT_CREDIT = r"(?i)insufficient_quota|exceeded your current quota|credit balance is too low"
# Google words a limit per minute like spent credit, and only its details tell the two apart.
_PASSING_QUOTA = r"PerMinute|retry in [\d.]+m?s"
_WORDINGS: Wordings = {
    "rate_limit": r"rate[ _]limit|usage[ _]limit|too many requests",
    "auth": r"authentication_error|incorrect api key|invalid x-api-key|api key not valid",
    "request": r"not_found_error|does not exist or you do not have access",
    "network": r"^(connection error|fetch failed|cannot connect to api|unable to connect|request timed out)",
    "server": r"overloaded|server_error|\"api_error\"|internal ?server ?error|server had an error|service unavailable"
    r"|bad gateway|^terminated$|^stream ended without finish_reason|^loading model|headers timed out",
}


def fault_of(text: str, status: int | None = None, retry_after: float | None = None) -> Fault | None:
    """`retry_after` is the API's own header, in seconds."""
    fault = _kind_of(text, status)
    if fault is None or fault.kind not in ("rate_limit", "server"):
        return fault
    named = reset_in(text) if fault.kind == "rate_limit" else None
    return Fault(fault.kind, named or (time.time() + retry_after if retry_after else None))


def _kind_of(text: str, status: int | None) -> Fault | None:
    if is_spent_budget(text):
        return Fault("quota")
    if re.search(_SPENT_CREDIT, text):
        return Fault("rate_limit" if re.search(_PASSING_QUOTA, text) else "quota")
    if "API_KEY_INVALID" in text:  # Google's comes with a 400.
        return Fault("auth")
    fits = partial(re.search, flags=re.IGNORECASE)
    return renewal_fault(text) or Fault.of_status(status) or fault_worded(text, _WORDINGS, fits)
