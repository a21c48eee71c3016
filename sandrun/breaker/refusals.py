"""Tells a node's own failure from one in which sandrun turned the node away. It also holds for recorded errors."""

from sandrun.errors import (
    AgentError,
    BudgetError,
    ErrorInfo,
    HttpError,
    InternalError,
    MergeError,
    NotIdempotentError,
    RecordError,
    RunTimeoutError,
)

BREAKER_REFUSAL = "the breaker for "
"""How the message begins. The error's type and kind are those that the call would have ended in."""
_OBSTRUCTION = " cannot be merged"
"""The first line of a MergeError says so if the checkout or the target is in the way, and the work is not at fault."""
_PROVIDERS_KINDS = ("auth", "quota", "rate_limit", "server", "network")
_THE_RUNS_FAILURES = {each.__name__ for each in (BudgetError, RunTimeoutError, RecordError, InternalError)}


def is_turned_away(error: ErrorInfo | None) -> bool:
    """Such a failure does not show whether the node can succeed, so it does not count toward `after`."""
    if error is None:
        return False
    if error.type == AgentError.__name__:
        return error.message.startswith(BREAKER_REFUSAL)
    return error.type in (BudgetError.__name__, NotIdempotentError.__name__)


def is_items_fault(error: ErrorInfo) -> bool:
    """Otherwise any item would have failed so, and the failure does not show whether this one can succeed."""
    if error.type == MergeError.__name__:
        return _OBSTRUCTION not in error.message.partition("\n")[0]
    if error.kind in _PROVIDERS_KINDS and error.type != HttpError.__name__:
        return False
    if error.type == AgentError.__name__:
        return not error.message.startswith(BREAKER_REFUSAL)
    return error.type not in _THE_RUNS_FAILURES
