"""The error family. A `Refusal` comes before any node runs (exit 2); a `Failure` ends a node (exit 1)."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

DetailSource = Literal["stderr", "result", "stdout"]


@dataclass(frozen=True)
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


class RecordAccessError(Refusal):
    """A run's record cannot be found, read or created."""


@dataclass(frozen=True)
class ErrorInfo:
    """A failure as data: in events, in the JSON result and in templates."""

    type: str
    message: str
    node: str | None = None
    exit_code: int | None = None
    detail: str | None = None
    detail_source: DetailSource | None = None
    reported: str | None = None
    retryable: bool | None = None
    retry_after: float | None = None
    hint: str | None = None
    source: str | None = None
    log: str | None = None
    worktree: str | None = None


class Failure(Exception):
    retryable: ClassVar[bool | None] = None
    catchable: bool = True
    """Whether an `on_error` strategy may handle it."""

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


class PermissionDeniedError(Failure):
    retryable = False


class CommandError(Failure):
    """A `run` node failed."""


class HttpError(Failure):
    """An `http` node failed."""


class FailError(Failure):
    """A `fail` node ran."""


class TemplateError(Failure):
    retryable = False


class OutputError(Failure):
    """An output does not fit its `output_schema`."""


class ExpectationError(Failure):
    """The proof of work is missing."""


class RepeatLimitError(Failure):
    """A loop ran out of rounds or of patience."""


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
