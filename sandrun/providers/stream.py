"""What any CLI's stream can say, in one vocabulary."""

from dataclasses import dataclass
from typing import Any

from sandrun.events import Usage


@dataclass(frozen=True)
class Session:
    id: str


@dataclass(frozen=True)
class Fragment:
    """A piece of streamed text. A secret may be split over several, so the log gets them joined."""

    text: str
    is_speech: bool = False
    """The agent's own words, as opposed to its thoughts or a tool's arguments."""
    is_message: bool = False
    """True where the whole message never follows, so the pieces are all there is."""


@dataclass(frozen=True)
class Message:
    """A whole message of the agent's own."""

    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any = None


@dataclass(frozen=True)
class MayHaveActed:
    """A tool may be running that the stream will show only afterwards."""


@dataclass(frozen=True)
class Denial:
    tool: str
    reason: str


@dataclass(frozen=True)
class Retrying:
    cause: str
    status: int | None = None
    """An HTTP status that was given as data."""
    status_in_text: int | None = None
    """One that was only found in the message: enough to stop early, not to advise a harness."""
    wait: float | None = None


@dataclass(frozen=True)
class Failed:
    message: str
    status: int | None = None


@dataclass(frozen=True)
class Recovered:
    """Earlier errors and retries no longer count."""


@dataclass(frozen=True)
class Working:
    """A new turn has begun, so an earlier final event was not the last."""


@dataclass(frozen=True)
class Pending:
    """Whether background work is running that the CLI will wait for."""

    tasks: bool


@dataclass(frozen=True)
class Finished:
    answer: str | None = None


@dataclass(frozen=True)
class Spent:
    usage: Usage


@dataclass(frozen=True)
class SessionTotal:
    """A running total, which includes the session's earlier calls."""

    usage: Usage


StreamEvent = (
    Session
    | Fragment
    | Message
    | ToolCall
    | MayHaveActed
    | Denial
    | Retrying
    | Failed
    | Recovered
    | Working
    | Pending
    | Finished
    | Spent
    | SessionTotal
)
