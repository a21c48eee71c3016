"""What any CLI's stream can say, in one vocabulary."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from sandrun.errors import Fault
from sandrun.events import CredentialKind, Usage


class StreamEvent:
    """What a provider's reader makes of a line."""


@dataclass(eq=False)
class SessionId(StreamEvent):
    """The CLI has named its session."""

    id: str


@dataclass(eq=False)
class Fragment(StreamEvent):
    """A piece of streamed text. A secret may be split over several, so the log gets them joined."""

    text: str
    is_speech: bool = False
    """The text is the agent's own words, as opposed to its thoughts or a tool's arguments."""
    is_message: bool = False
    """The whole message never follows, so the pieces are all there is."""


@dataclass(eq=False)
class Message(StreamEvent):
    """A whole message of the agent's own."""

    text: str
    continues: bool = False
    """It is the rest of the message before, which was cut off."""


@dataclass(eq=False)
class ToolCall(StreamEvent):
    """The agent has called a tool."""

    name: str
    arguments: Any = None
    id: Any = None
    subagent: str | None = None
    """The subagent that makes the call, where the stream tells them apart."""


@dataclass(eq=False)
class ToolResult(StreamEvent):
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
        """Some CLIs take a command that ran for a success, whatever its exit code."""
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


@dataclass(eq=False)
class MayHaveActed(StreamEvent):
    """A tool may be running that the stream will show only afterwards."""


@dataclass(eq=False)
class Denial(StreamEvent):
    """The CLI has refused a tool call."""

    tool: str
    reason: str
    is_final: bool = False
    """Wider permissions would not allow it."""
    id: Any = None
    """The id of the tool call."""
    arguments: Any = None
    """They are given for a call that the stream has not shown as running."""


@dataclass(eq=False)
class Retrying(StreamEvent):
    """A request has failed, and the CLI will send it again."""

    cause: str
    fault: Fault | None = None
    wait: float | None = None
    """How long the CLI says that it will sleep first."""


@dataclass(eq=False)
class Failed(StreamEvent):
    """The CLI has reported a failure."""

    message: str
    fault: Fault | None = None


@dataclass(eq=False)
class Diagnosis(StreamEvent):
    """The kind of the present failure, where that comes apart from its message. It holds until progress is made."""

    fault: Fault


@dataclass(eq=False)
class Caution(StreamEvent):
    """Something that the user should know and that does not fail the call, such as an MCP server that is down."""

    message: str


@dataclass(eq=False)
class OverBudget(StreamEvent):
    """The CLI has stopped itself at the dollar limit that it was given."""

    answer_is_whole: bool = False
    """It was the last message that passed the limit."""


@dataclass(eq=False)
class Recovered(StreamEvent):
    """Earlier errors and retries no longer count."""


@dataclass(eq=False)
class Working(StreamEvent):
    """A new turn has begun, so an earlier final event was not the last."""


@dataclass(eq=False)
class Pending(StreamEvent):
    """The background work that is running and that the CLI will wait for, each task in a few words."""

    tasks: tuple[str, ...]


@dataclass(eq=False)
class Finished(StreamEvent):
    """The CLI's final event. Without an `answer`, the last message is the answer."""

    answer: str | None = None


@dataclass(eq=False)
class Spent(StreamEvent):
    """More tokens or dollars have been used. `Usage(at_least=True)` says that not all of it can be known."""

    usage: Usage
    is_extra: bool = False
    """The CLI's own total leaves it out."""


@dataclass(eq=False)
class SessionTotal(StreamEvent):
    """A running total, which includes the session's earlier calls."""

    usage: Usage


@dataclass(eq=False)
class NotionalPrice(StreamEvent):
    """The CLI does not know the model, and has priced it like another."""


@dataclass(eq=False)
class Credential(StreamEvent):
    """What the CLI authenticates with, and so who pays. The secret itself is never here."""

    kind: CredentialKind
    source: str | None = None
    """The name of the variable or file that holds it."""
    overrides_login: bool = False


@dataclass(eq=False)
class CliVersion(StreamEvent):
    """The CLI has given its version."""

    version: str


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
