"""What any CLI's stream can say, in one vocabulary."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from sandrun.errors import Fault
from sandrun.event_values import Usage
from sandrun.events import CredentialKind


class SessionId(NamedTuple):
    """The CLI has named its session."""

    id: str


class Fragment(NamedTuple):
    """A piece of streamed text. A secret may be split over several, so the log gets them joined."""

    text: str
    is_speech: bool = False
    """The text is the agent's own words, as opposed to its thoughts or a tool's arguments."""
    is_message: bool = False
    """The whole message never follows, so the pieces are all there is."""


class Message(NamedTuple):
    """A whole message of the agent's own."""

    text: str
    continues: bool = False
    """It is the rest of the message before, which was cut off."""


class ToolCall(NamedTuple):
    """The agent has called a tool."""

    name: str
    arguments: Any = None
    id: Any = None
    subagent: str | None = None
    """The subagent that makes the call, where the stream tells them apart."""


class ToolResult(NamedTuple):
    """A tool has answered."""

    id: Any
    """The id of its tool call."""
    text: str | None
    """It is None if the stream leaves the text out."""
    is_error: bool | None
    """It is None if the stream does not tell."""
    exit_code: Any = None

    @property
    def has_failed(self) -> bool:
        """Whether the tool reported an error or an exit code other than 0, which some CLIs take for a success."""
        return bool(self.is_error or self._has_exited_badly)

    @property
    def _has_exited_badly(self) -> bool:
        return type(self.exit_code) is int and self.exit_code != 0

    @property
    def outcome(self) -> str:
        """How the tool call ended, in a few words for a person."""
        if self._has_exited_badly:
            return f"FAILED, exit code {self.exit_code}"
        if self.is_error:
            return "FAILED"
        if self.is_error is None:
            missing = "exit code or output" if self.text is None else "exit code"
            return f"ended (no {missing} in the stream)"
        if self.text is None:
            return "ok (no output in the stream)"
        return "ok"


class MayHaveActed:
    """A tool may be running that the stream will show only afterwards."""


class Denial(NamedTuple):
    """The CLI has refused a tool call."""

    tool: str
    reason: str
    is_final: bool = False
    """Wider permissions would not allow it."""
    id: Any = None
    """The id of the tool call."""
    arguments: Any = None
    """The call's arguments, in case the stream has not shown the call as running."""


class Retrying(NamedTuple):
    """A request has failed, and the CLI will send it again."""

    cause: str
    fault: Fault | None = None
    wait: float | None = None
    """How long the CLI says that it will sleep first."""


class Failed(NamedTuple):
    """The CLI has reported a failure."""

    message: str
    fault: Fault | None = None


class Diagnosis(NamedTuple):
    """The kind of the present failure, where that comes apart from its message. It holds until progress is made."""

    fault: Fault


class Caution(NamedTuple):
    """Something that the user should know and that does not fail the call, such as an MCP server that is down."""

    message: str


class OverBudget(NamedTuple):
    """The CLI has stopped itself at the dollar limit that it was given."""

    answer_is_whole: bool = False
    """The limit was passed only by the final message, so the answer is complete."""


class Recovered:
    """Earlier errors and retries no longer count."""


class Working:
    """A new turn has begun, so an earlier final event was not the last."""


class Pending(NamedTuple):
    """The background work that is running and that the CLI will wait for, each task in a few words."""

    tasks: tuple[str, ...]


class Finished(NamedTuple):
    """The CLI's final event. Without an `answer`, the last message is the answer."""

    answer: str | None = None


class Spent(NamedTuple):
    """More tokens or dollars have been used. `Usage(at_least=True)` says that not all of it can be known."""

    usage: Usage
    is_extra: bool = False
    """The CLI's own total leaves it out."""


class SessionTotal(NamedTuple):
    """A running total, which includes the session's earlier calls."""

    usage: Usage


class NotionalPrice:
    """The CLI does not know the model, and has priced it like another."""


class Credential(NamedTuple):
    """What the CLI authenticates with, and so who pays. The secret itself is never here."""

    kind: CredentialKind
    source: str | None = None
    """The name of the variable or file that holds it."""
    overrides_login: bool = False
    """The user has a login too, but the CLI takes this key in its place."""


class CliVersion(NamedTuple):
    """The CLI has given its version."""

    version: str


StreamEvent = (
    SessionId
    | Fragment
    | Message
    | ToolCall
    | ToolResult
    | MayHaveActed
    | Denial
    | Retrying
    | Failed
    | Diagnosis
    | Caution
    | OverBudget
    | Recovered
    | Working
    | Pending
    | Finished
    | Spent
    | SessionTotal
    | NotionalPrice
    | Credential
    | CliVersion
)
"""What a provider's reader makes of a line."""


def version_in(value: Any) -> Iterator[CliVersion]:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}\.[\w.+-]{1,40}", value):
        yield CliVersion(value)


def failed_servers(cli: str, servers: list[Any], reported: set[str]) -> Iterator[Caution]:
    """A caution for each MCP server that is down. `reported` collects their names, so that each is told once."""
    for server in servers:
        match server:
            case {"name": str(name), "status": "failed" | "needs-auth" as status} if name not in reported:
                reported.add(name)
                yield Caution(f"{cli} runs without the MCP server {name} ({server.get('error') or status})")
