"""The error family. A `Refusal` comes before any node runs (exit 2); a `Failure` ends a node (exit 1)."""

import time
from dataclasses import replace
from typing import Any, ClassVar, Literal

from sandrun.light_dataclasses import value_dataclass

DetailSource = Literal["stderr", "result", "stdout"]
FaultKind = Literal["auth", "quota", "request", "rate_limit", "server", "network", "incomplete"]
"""Whose failure it is, where it is a provider's or a server's."""

_ADVICE: dict[FaultKind, tuple[bool | None, str]] = {
    "auth": (False, "the key or login is rejected; correct it or log in again, then resume"),
    "quota": (False, "the account's credit is spent; add credit or use another account, then resume"),
    "request": (False, "the request itself is refused; check the model's name and the prompt's length"),
    "rate_limit": (True, "a usage limit is reached; `sandrun retry` and `sandrun wait` wait for it to lift"),
    "server": (True, "the fault is at the other end, and may pass; try again, as `sandrun retry` does"),
    "network": (True, "there is no connection; check the network, the proxy and the address, then resume"),
    "incomplete": (None, "the answer was cut off or withheld; ask for less at once, or reword the prompt"),
}
_LONGEST_RESET_SECONDS = 366 * 86400


@value_dataclass
class Fault:
    """What is known of a provider's or a server's failure. It only advises."""

    kind: FaultKind
    retry_at: float | None = None
    """When the provider says that its limit resets, in Unix seconds. Never a CLI's own backoff."""

    @staticmethod
    def of_status(status: int | None) -> "Fault | None":
        """From an HTTP status alone."""
        kinds: dict[int, FaultKind] = {401: "auth", 402: "quota", 403: "auth", 408: "server", 429: "rate_limit"}
        if status in kinds:
            return Fault(kinds[status])
        if status and 500 <= status < 600:
            return Fault("server")
        return Fault("request") if status in (400, 404, 405, 410, 413, 414, 415, 422) else None

    def facts(self) -> dict[str, Any]:
        """As fields of an error."""
        retryable, hint = _ADVICE[self.kind]
        facts = {"kind": self.kind, "retryable": retryable, "hint": hint}
        if self.retry_at is None or not (after := self.retry_at - time.time()) < _LONGEST_RESET_SECONDS:
            return facts
        return {**facts, "retry_at": round(self.retry_at, 3), "retry_after": max(0.0, round(after, 3))}


@value_dataclass
class Problem:
    """One thing wrong with what the user gave, and where it stands."""

    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class Refusal(Exception):
    def __init__(self, *problems: Problem | str) -> None:
        super().__init__("\n".join(map(str, problems)))


class UsageError(Refusal):
    """A bad flag or argument."""


class WorkflowError(Refusal):
    """A wrong workflow file."""


class InputError(Refusal):
    """A missing, unknown or ill-typed input."""


class MissingProgramError(Refusal):
    """A program that the run is sure to need is not installed."""


class RepositoryError(Refusal):
    """The git repository cannot hold a worktree that the run is sure to need."""


class ResumeError(Refusal):
    """Another attempt is not allowed."""


class AnswerError(Refusal):
    """An answer is not taken."""


class RecordAccessError(Refusal):
    """A run's record cannot be found, read or created."""


@value_dataclass
class ErrorInfo:
    """A failure as data: in events, in the JSON result and in templates."""

    type: str
    message: str
    node: str | None = None
    exit_code: int | None = None
    detail: str | None = None
    detail_source: DetailSource | None = None
    reported: str | None = None
    kind: FaultKind | None = None
    retryable: bool | None = None
    retry_at: float | None = None
    retry_after: float | None = None
    hint: str | None = None
    source: str | None = None
    log: str | None = None
    worktree: str | None = None


class Failure(Exception):
    retryable: ClassVar[bool | None] = None
    catchable: bool = True
    """Whether an `on_error` strategy may handle it."""
    is_for_the_agent: bool = False
    """Whether another round of a loop could mend it, as it can a conflict or what a hook rejects."""
    is_breaker: bool = False
    """Whether an open breaker refused the call, so that no CLI was started."""

    def __init__(self, message: str, **facts: Any) -> None:
        if facts.get("detail"):
            message = f"{message}:\n{facts['detail']}"
        super().__init__(message)
        self.info = ErrorInfo(type(self).__name__, message, **{"retryable": self.retryable, **facts})

    @staticmethod
    def recorded(info: ErrorInfo) -> "Failure":
        failure = Failure(info.message)
        failure.info = info
        return failure

    def note(self, **facts: Any) -> None:
        """Add the facts that are not known yet."""
        self.info = replace(self.info, **{key: value for key, value in facts.items() if not getattr(self.info, key)})


class AgentError(Failure):
    """A provider CLI failed."""


class BreakerError(AgentError):
    """To workflows and scripts it is the AgentError that the call would have ended in."""

    is_breaker = True

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message, **facts)
        self.info = replace(self.info, type=AgentError.__name__)


class PermissionDeniedError(Failure):
    retryable = False


class CommandError(Failure):
    """A `run` node failed."""


class CheckError(Failure):
    """A `check` failed."""


class BlockedError(Failure):
    """An agent has said that the job cannot be done."""

    retryable = False


class HttpError(Failure):
    """An `http` node failed."""


class FailError(Failure):
    """A `fail` node ran."""


class RejectedError(Failure):
    """A person answered `reject`."""

    retryable = False


class TemplateError(Failure):
    retryable = False


class OutputError(Failure):
    """An output does not fit its `output_schema`."""


class ExpectationError(Failure):
    """The proof of work is missing."""


class RepeatLimitError(Failure):
    """A loop ran out of rounds or of patience."""

    retryable = False


class GitError(Failure):
    """A git step of sandrun's own failed."""


class MergeError(Failure):
    """A worktree's branch conflicts with its target, or the checkout is in the way."""


class SandboxError(Failure):
    """A sandbox could not be set up. Nothing runs outside it instead."""


class IdleTimeoutError(Failure):
    retryable = True


class NodeTimeoutError(Failure):
    retryable = True


class RunTimeoutError(Failure):
    retryable = True
    catchable = False


RAISE_THE_BUDGET = "it spans all attempts of this run; raise `budget`, then resume"


class BudgetError(Failure):
    retryable = False
    catchable = False


class NotIdempotentError(Failure):
    """An attempt reached a node that may have acted before and must not act twice."""

    retryable = False
    catchable = False


class RecordError(Failure):
    """The run's record cannot be written."""

    catchable = False


class InternalError(Failure):
    """A fault in sandrun itself."""

    catchable = False
