"""The error family. A `Refusal` comes before any node runs (exit 2); a `Failure` ends a node (exit 1)."""

import time
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

DetailSource = Literal["stderr", "result", "stdout"]
FaultKind = Literal["auth", "quota", "request", "rate_limit", "server", "network", "incomplete"]
"""The cause of a failure that lies with a provider or a server."""
PROVIDERS_FAULTS = ("auth", "quota", "rate_limit", "server", "network")
"""These kinds of error are the provider's fault, and say nothing about the task."""

# A recorded error shows some facts only by its wording, so these texts must not change.
BREAKER_REFUSAL = "the breaker for "
"""The message of a `BreakerError` starts so."""
CANNOT_BE_MERGED = "cannot be merged"
"""A `MergeError`'s first line says so if the checkout or the target is in the way, and the work is not at fault."""
ACCEPT_CHANGES = "--accept-changes"
"""The hint of an `ExpectationError` names this flag if the work is held back only for its changes to tests."""

_ADVICE: dict[FaultKind, tuple[bool | None, str]] = {
    "auth": (False, "the key or login is rejected; correct it or log in again, then resume"),
    "quota": (False, "the account's credit is spent; add credit or use another account, then resume"),
    "request": (False, "the request itself is refused; check the model's name and the prompt's length"),
    "rate_limit": (True, "a usage limit is reached; `sandrun retry` and `sandrun wait` wait for it to lift"),
    "server": (True, "the fault is at the other end, and may pass; try again, as `sandrun retry` does"),
    "network": (True, "there is no connection; check the network, the proxy and the address, then resume"),
    "incomplete": (None, "the answer was cut off or withheld; ask for less at once, or reword the prompt"),
}
"""For each kind of fault, whether another try may help (None is unknown), and the hint for the user."""
_KINDS_BY_STATUS: dict[int, FaultKind] = {401: "auth", 402: "quota", 403: "auth", 408: "server", 429: "rate_limit"}
_LONGEST_RESET_SECONDS = 366 * 86400


class Fault(NamedTuple):
    """What is known of a provider's or a server's failure. It only advises."""

    kind: FaultKind
    retry_at: float | None = None
    """When the provider says that its limit resets, in Unix seconds. Never a CLI's own backoff."""

    @staticmethod
    def of_status(status: int | None) -> "Fault | None":
        """Returns the fault that an HTTP status alone implies."""
        if status in _KINDS_BY_STATUS:
            return Fault(_KINDS_BY_STATUS[status])
        if status and 500 <= status < 600:
            return Fault("server")
        if status in (400, 404, 405, 410, 413, 414, 415, 422):
            return Fault("request")
        return None

    def facts(self) -> dict[str, Any]:
        """Returns the fault as fields of an `ErrorInfo`. A reset that is absurdly far off is left out."""
        retryable, hint = _ADVICE[self.kind]
        facts: dict[str, Any] = {"kind": self.kind, "retryable": retryable, "hint": hint}
        if self.retry_at is not None:
            seconds_left = self.retry_at - time.time()
            if seconds_left < _LONGEST_RESET_SECONDS:
                facts["retry_at"] = round(self.retry_at, 3)
                facts["retry_after"] = max(0.0, round(seconds_left, 3))
        return facts


class Problem(NamedTuple):
    """One thing wrong with what the user gave, and its place in a file."""

    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None

    def __str__(self) -> str:
        place = ":".join(str(part) for part in (self.file, self.line, self.column) if part is not None)
        return f"{place}: {self.message}" if place else self.message


class Refusal(Exception):
    """sandrun will not do what it was asked, and has run no node."""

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
    """An answer to an `ask` node's question cannot be accepted."""


class RecordAccessError(Refusal):
    """A run's record cannot be found, read or created."""


@dataclass(frozen=True, repr=False)
class ErrorInfo:
    """A failure as data: in events, in the JSON result and in templates."""

    type: str
    message: str
    node: str | None = None
    exit_code: int | None = None
    detail: str | None = None
    """What the program printed or answered, or a list that goes with the message. `message` ends with it too."""
    detail_source: DetailSource | None = None
    reported: str | None = None
    """What the agent or its CLI said, where that tells more than `detail`."""
    kind: FaultKind | None = None
    retryable: bool | None = None
    retry_at: float | None = None
    retry_after: float | None = None
    """The seconds from the failure until `retry_at`, which is when a limit resets, in Unix seconds."""
    hint: str | None = None
    source: str | None = None
    """The place in the workflow file where the failed node or key is written."""
    log: str | None = None
    worktree: str | None = None

    @property
    def cause(self) -> str:
        """Returns the most direct account of the failure, which is the provider's own if there is one."""
        return self.reported or self.detail or self.message

    @property
    def is_breaker_refusal(self) -> bool:
        """Tells whether an open breaker refused the call. A record shows that only by the message."""
        return self.type == AgentError.__name__ and self.message.startswith(BREAKER_REFUSAL)

    @property
    def is_turned_away(self) -> bool:
        """Tells whether sandrun did not let the node try. Such a failure does not count toward `on_error.after`."""
        return self.is_breaker_refusal or self.type in (BudgetError.__name__, NotIdempotentError.__name__)

    @property
    def is_items_fault(self) -> bool:
        """Tells whether the failure is one item's own. If not, any item of a backlog would have failed so."""
        if self.type == MergeError.__name__:
            first_line = self.message.partition("\n")[0]
            return f" {CANNOT_BE_MERGED}" not in first_line
        if self.kind in PROVIDERS_FAULTS and self.type != HttpError.__name__:
            return False
        failures_of_the_run = [each.__name__ for each in (BudgetError, RunTimeoutError, RecordError, InternalError)]
        return not (self.is_breaker_refusal or self.type in failures_of_the_run)

    @property
    def awaits_acceptance(self) -> bool:
        """Tells whether the work was held back only until someone says that its changes to tests are right."""
        return self.type == ExpectationError.__name__ and ACCEPT_CHANGES in (self.hint or "")


class Failure(Exception):
    """A node has failed. The keywords that it takes are the fields of `ErrorInfo`."""

    retryable: ClassVar[bool | None] = None
    catchable: bool = True
    """An `on_error` strategy may handle the failure."""
    is_for_the_agent: bool = False
    """Another round of a loop could mend the failure, as it can a conflict or what a hook rejects."""
    is_breaker: ClassVar[bool] = False
    """An open breaker has refused the call just now, so that no CLI was started."""
    recorded_as: ClassVar["type[Failure] | None"] = None
    """If this is set, records, workflows and scripts see the failure as this type instead of its own."""

    def __init__(self, message: str, **facts: Any) -> None:
        if facts.get("detail"):
            message = f"{message}:\n{facts['detail']}"
        super().__init__(message)
        recorded_type = self.recorded_as or type(self)
        self.info = ErrorInfo(recorded_type.__name__, message, **{"retryable": self.retryable, **facts})

    @staticmethod
    def recorded(info: ErrorInfo) -> "Failure":
        """Returns a failure that an earlier attempt has recorded, to be raised again."""
        failure = Failure(info.message)
        failure.info = info
        return failure

    def fill_in(self, **facts: Any) -> None:
        """Fills in those fields of the error that are still empty."""
        self.info = replace(self.info, **{key: value for key, value in facts.items() if not getattr(self.info, key)})

    def add_hint(self, hint: str) -> None:
        """Puts a hint before any that the error has."""
        if self.info.hint:
            hint += f"\n{self.info.hint}"
        self.info = replace(self.info, hint=hint)


class AgentError(Failure):
    """A provider CLI failed."""


class BreakerError(AgentError):
    """An open breaker refused the call. To workflows and scripts it is the AgentError that the call would have met."""

    recorded_as = AgentError
    is_breaker = True


class PermissionDeniedError(Failure):
    """An agent's CLI denied it a tool."""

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
    """A template or an expression could not be evaluated."""

    retryable = False


class OutputError(Failure):
    """An output does not fit its `output_schema`."""


class ExpectationError(Failure):
    """A node's work is not what the workflow demands of it, as with `expect` or `protect`."""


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
    """A process was silent for longer than its `idle_timeout`."""

    retryable = True


class NodeTimeoutError(Failure):
    """A node took longer than its `timeout`."""

    retryable = True


class RunTimeoutError(Failure):
    """The attempt took longer than the workflow's `timeout`."""

    retryable = True
    catchable = False


RAISE_THE_BUDGET = "it spans all attempts of this run; raise `budget`, then resume"


class BudgetError(Failure):
    """The run has spent its `budget`."""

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
