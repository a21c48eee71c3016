"""The kind of a codex failure, from the code in its session file or from its own fixed wording."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, tzinfo

from sandrun.errors import Fault, FaultKind
from sandrun.providers.parsing import Wordings, fault_worded, is_spent_budget, renewal_fault, reset_in

KIND_OF_CODE: Mapping[str, FaultKind] = {
    "unauthorized": "auth",
    "api_key_spend_limit_exceeded": "quota",
    "project_spend_limit_exceeded": "quota",
    "organization_spend_limit_exceeded": "quota",
    "bad_request": "request",
    "context_window_exceeded": "request",
    "invalid_prompt": "request",
    "model_not_found": "request",
    "rate_limit_exceeded": "rate_limit",
    "internal_server_error": "server",
    "server_overloaded": "server",
    "bio_policy": "incomplete",
    "cyber_policy": "incomplete",
}
"""`usage_limit_exceeded` is left out, as it stands both for spent credit and for a spent window."""

_CUT = "stream disconnected before completion: "
# Each is matched at the start, as the server's own text may follow.
_WORDINGS: Wordings = {
    "auth": "Missing environment variable|Your access token could not be refreshed",
    "quota": "Quota exceeded|Your workspace is out of credits|You hit your spend cap|To use Codex with your ChatGPT",
    "rate_limit": f"You.ve hit your usage limit|rate limit exceeded|{_CUT}Rate limit reached",
    "request": "Codex ran out of room in the model|The model `[^`]*` does not exist",
    "incomplete": f"({_CUT})?Incomplete response returned",
    "network": f"Connection failed|{_CUT}(Connection refused|failed to lookup address|error sending request)",
    "server": f"We.re currently experiencing high demand|Selected model is at capacity|{_CUT}",
}
_STATUS = r"(?:unexpected status|exceeded retry limit, last status:) (\d{3})"
_RESET_TIME = r"[Tt]ry again at (?:(\w{3} \d+)(?:st|nd|rd|th), (\d{4}) )?(\d+:\d\d [AP]M)"


def fault_in(message: str) -> Fault | None:
    if is_spent_budget(message):
        return Fault("quota")
    if message.startswith("{"):
        return Fault("request")  # The body of a 400, which it passes on as it is.
    status = re.match(_STATUS, message)
    if status:
        # A proxy may refuse WebSockets with any status, and codex then succeeds over HTTPS.
        if "url: ws" in message and "Incorrect API key" not in message:
            return None
        return Fault.of_status(int(status[1]))
    fault = fault_worded(message, _WORDINGS, re.match) or renewal_fault(message)
    if fault == Fault("rate_limit"):
        return Fault("rate_limit", reset_in(message))
    return fault


def end_of_reset_minute(message: str, zone: tzinfo | None) -> float | None:
    """codex drops the seconds, so only by the end of the minute that it names is the limit sure to have reset."""
    named = re.search(_RESET_TIME, message)
    if named:
        date, year, clock = named.groups()
        day = f"{datetime.now(zone):%b %d %Y}"
        if date:
            day = f"{date} {year}"
        with suppress(ValueError, OverflowError):
            minute = datetime.strptime(f"{day} {clock}", "%b %d %Y %I:%M %p")
            return minute.replace(tzinfo=zone).timestamp() + 60
    return None
