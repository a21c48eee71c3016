"""Tells a node's own failure from one in which sandrun turned the node away. It also holds for recorded errors."""

from sandrun.errors import (
    AgentError,
    BudgetError,
    ErrorInfo,
    NotIdempotentError,
)

BREAKER_REFUSAL = "the breaker for "
"""How the message begins. The error's type and kind are those that the call would have ended in."""


def is_turned_away(error: ErrorInfo | None) -> bool:
    """Such a failure does not show whether the node can succeed, so it does not count toward `after`."""
    if error is None:
        return False
    if error.type == AgentError.__name__:
        return error.message.startswith(BREAKER_REFUSAL)
    return error.type in (BudgetError.__name__, NotIdempotentError.__name__)
