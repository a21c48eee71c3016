"""Tells whose fault it is that an item has failed. It also holds for recorded errors."""

from sandrun.breaker.refusals import BREAKER_REFUSAL
from sandrun.errors import (
    AgentError,
    BudgetError,
    ErrorInfo,
    ExpectationError,
    HttpError,
    InternalError,
    MergeError,
    RecordError,
    RunTimeoutError,
)

_OBSTRUCTION = " cannot be merged"
"""The first line of a MergeError says so if the checkout or the target is in the way, and the work is not at fault."""
_PROVIDERS_KINDS = ("auth", "quota", "rate_limit", "server", "network")
_THE_RUNS_FAILURES = {each.__name__ for each in (BudgetError, RunTimeoutError, RecordError, InternalError)}


def is_items_fault(error: ErrorInfo) -> bool:
    """Otherwise any item would have failed so, and the failure does not show whether this one can succeed."""
    if error.type == MergeError.__name__:
        return _OBSTRUCTION not in error.message.partition("\n")[0]
    if error.kind in _PROVIDERS_KINDS and error.type != HttpError.__name__:
        return False
    if error.type == AgentError.__name__:
        return not error.message.startswith(BREAKER_REFUSAL)
    return error.type not in _THE_RUNS_FAILURES


def is_for_a_person_to_accept(error: ErrorInfo) -> bool:
    """Whether the work was held back only until someone says that its changes to tests are right."""
    return error.type == ExpectationError.__name__ and "--accept-changes" in (error.hint or "")
