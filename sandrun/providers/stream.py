"""What any CLI's stream can say, in one vocabulary."""

from typing import Any

from sandrun.events import Usage
from sandrun.frozen import frozen


@frozen
class Session:
    id: str


@frozen
class Fragment:
    """A piece of streamed text. A secret may be split over several, so the log gets them joined."""

    text: str
    is_speech: bool = False
    """The agent's own words, as opposed to its thoughts or a tool's arguments."""
    is_message: bool = False
    """True where the whole message never follows, so the pieces are all there is."""


@frozen
class Message:
    """A whole message of the agent's own."""

    text: str


@frozen
class ToolCall:
    name: str
    arguments: Any = None


@frozen
class MayHaveActed:
    """A tool may be running that the stream will show only afterwards."""


@frozen
class Denial:
    tool: str
    reason: str


@frozen
class Retrying:
    cause: str
    status: int | None = None
    """An HTTP status that was given as data."""
    status_in_text: int | None = None
    """One that was only found in the message: enough to stop early, not to advise a harness."""
    wait: float | None = None


@frozen
class Failed:
    message: str
    status: int | None = None


@frozen
class Recovered:
    """Earlier errors and retries no longer count."""


@frozen
class Working:
    """A new turn has begun, so an earlier final event was not the last."""


@frozen
class Pending:
    """Whether background work is running that the CLI will wait for."""

    tasks: bool


@frozen
class Finished:
    answer: str | None = None


@frozen
class Spent:
    usage: Usage


@frozen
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
