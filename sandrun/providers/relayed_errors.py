"""The kind of an error that pi or opencode passes on, as text, from any of the many APIs that they speak to."""

import re
import time
from functools import partial

from sandrun.errors import Fault
from sandrun.providers.wording import Wordings, end_of_wait, fault_worded

_SPENT_CREDIT = r"(?i)insufficient_quota|exceeded your current quota|credit balance is too low"
# Google words a limit per minute like spent credit, and only its details tell the two apart.
_PASSING_QUOTA = r"PerMinute|retry in [\d.]+m?s"
_WORDINGS: Wordings = {
    "rate_limit": r"rate[ _]limit|usage[ _]limit|too many requests",
    "auth": r"authentication_error|incorrect api key|invalid x-api-key|api key not valid",
    "request": r"not_found_error|does not exist or you do not have access",
    "network": r"^(connection error|fetch failed|cannot connect to api|unable to connect|request timed out)",
    "server": r"overloaded|server_error|\"api_error\"|internal server error|server had an error|service unavailable"
    r"|bad gateway|^terminated$|^stream ended without finish_reason",
}
_RESET_TIME = r'"resets_at\\*": ?(\d{10})\b'
_RESET_DELAY = r"(?i)(?:try again|retry) in ~?((?:\d{1,9}(?:\.\d+)? ?(?:ms|min|[hms]))+)\b"


def fault_of(text: str, status: int | None = None, retry_after: float | None = None) -> Fault | None:
    """`retry_after` is the API's own header, in seconds."""
    if re.search(_SPENT_CREDIT, text):
        fault: Fault | None = Fault("rate_limit" if re.search(_PASSING_QUOTA, text) else "quota")
    elif "API_KEY_INVALID" in text:  # Google's comes with a 400.
        fault = Fault("auth")
    else:
        fault = Fault.of_status(status) or fault_worded(text, _WORDINGS, partial(re.search, flags=re.IGNORECASE))
    if fault != Fault("rate_limit"):
        return fault
    named = float(reset[1]) if (reset := re.search(_RESET_TIME, text)) else end_of_wait(text, _RESET_DELAY)
    return Fault("rate_limit", named or (time.time() + retry_after if retry_after else None))
