"""Tells a node's own failure from one in which sandrun turned the node away, as an open breaker does.

Only an error's type and message are read, so the answer also holds for the errors in old records.
"""

from sandrun.errors import (
    AgentError,
    BudgetError,
    ErrorInfo,
    NotIdempotentError,
)

BREAKER_REFUSAL = "the breaker for "
"""A refusal's message begins with this. Its type and kind are those that the call would have ended in."""


def is_turned_away(error: ErrorInfo | None) -> bool:
    """Returns whether sandrun did not let the node try. Such a failure does not count toward `on_error.after`."""
    if error is None:
        return False
    if error.type == AgentError.__name__:
        return error.message.startswith(BREAKER_REFUSAL)
    return error.type in (BudgetError.__name__, NotIdempotentError.__name__)
