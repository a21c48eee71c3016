"""What a provider is: how to launch its CLI, and how to read what that prints."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import field
from pathlib import Path
from typing import Any, Literal

from sandrun.errors import AgentError
from sandrun.light_dataclasses import keyword_dataclass, light_dataclass
from sandrun.providers.cli_home import CliHome
from sandrun.providers.mentions import Mentions
from sandrun.providers.stream import CliVersion, Credential, Fragment, StreamEvent
from sandrun.workflow.permissions import Permissions

_PLAIN_WORDS = r" *[\w./@+][\w./@+:= -]*"
_TOOL_NAME = r"mcp__\S+|mcp_[\w-]+_[\w*-]+|WebFetch|WebSearch|web_fetch|google_web_search"


def unless_plain_words(entry: str) -> str | None:
    """In a CLI's rule, a comma, a parenthesis or a wildcard would allow more than the command."""
    if re.fullmatch(_TOOL_NAME, entry.strip()):
        fix = "allow it in the CLI's own settings or through `args`, as with claude's --allowedTools"
        return f"`allow` takes shell commands, and `{entry.strip()}` is a tool; {fix}"
    if re.fullmatch(_PLAIN_WORDS, entry):
        return None
    return f"`allow` takes a command's first words, such as `npm test`, with no pattern or shell syntax: {entry!r}"


@light_dataclass
class Resume:
    """The earlier session that a call goes on from."""

    mode: Literal["continue", "fork"]
    session_id: str
    file: Path | None = None
    """The match for the provider's `session_files`."""


@light_dataclass
class Call:
    """What a node asks of a CLI, with its templates rendered."""

    model: str | None
    permissions: Permissions
    args: list[str]
    cwd: Path
    env: Mapping[str, str]
    artifacts: Path
    folder: Path
    """For files that go with this one call."""
    resume: Resume | None = None
    allow: list[str] = field(default_factory=list)
    """Commands that it may run, with any arguments, although its permissions are below `full`."""
    deny: tuple[str, ...] = ()
    """Commands that it may not run, whatever its permissions and `allow` say."""
    scripts: list[Path] = field(default_factory=list)
    """Those of `allow` that sandrun wrote, each in a folder of its own. It must not be able to change them."""
    effort: str | None = None
    usd_left: float | None = None
    """Of the run's budget, for a CLI that can hold itself to a limit."""

    def model_flag(self) -> list[str]:
        return [f"--model={self.model}"] if self.model else []

    def allowed(self, problem_with: Callable[[str], str | None] = unless_plain_words) -> list[str]:
        """The entries of `allow`, fit to go into a rule."""
        entries = [] if self.permissions == "full" else self.allow
        if problem := next(filter(None, map(problem_with, entries)), None):
            raise AgentError(problem, retryable=False)
        return [" ".join(entry.split()) for entry in entries]


@light_dataclass
class Launch:
    """How to start a CLI for one call: its command line, further variables, and files to write first."""

    argv: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)
    usage_file: Path | None = None
    """A JSON file that the CLI writes as it exits, to be read like one more event."""
    session_log: Path | None = None
    """A file of JSON lines that the CLI adds to as it works, for `Reader.session_log`."""


@light_dataclass
class CliFiles:
    """Where and when one call ran, by which the files that its CLI wrote are found."""

    env: Mapping[str, str]
    cwd: Path
    on_host: Callable[[Path], Path]
    """Where a path of the CLI's lies outside its sandbox. What a sandbox wrote there is not to be trusted."""
    since: float
    """When the call began."""


class Reader:
    """Turns one call's output into stream events. What it does not recognise, it passes over."""

    call: Call | None = None
    """None for a log that is read again, and for a declared provider, whose command may choose another account."""

    def stdout(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        return ()

    def results(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """The tool results in a line of stdout. They follow what `stdout` makes of that line."""
        return ()

    def with_results(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        return (*self.stdout(event), *self.results(event))

    def retell(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """A logged line, for a transcript."""
        return self.with_results(event)

    def streamed(self, text: str) -> Iterable[StreamEvent]:
        """A run of fragments, as the log has joined them."""
        return (Fragment(text),)

    def stderr(self, line: str) -> Iterable[StreamEvent]:
        return ()

    def session_log(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        return ()

    def afterwards(self, files: CliFiles) -> Iterable[StreamEvent]:
        """What the stream leaves out and the CLI's session files hold."""
        return ()

    def version(self, files: CliFiles) -> Iterable[CliVersion]:
        """From the session files. Asked only if nothing cheaper has told."""
        return ()


@keyword_dataclass
class StreamFormat:
    """A CLI's JSON stream."""

    reader: Callable[[], Reader]
    reports_cost: bool = False
    prices_at_end: bool = False
    """Its tokens come as it works, and their cost only with its final event."""
    reports_tokens: bool = True
    shows_recovery: bool = False
    """A retry that gets through shows at once, so silence after a notice means that it is still retrying."""
    status_of_exit: Callable[[int], int | None] = lambda _: None


@keyword_dataclass
class Provider:
    """All that sandrun knows of one agent CLI."""

    program: str
    launch: Callable[[Call], Launch]
    format: StreamFormat | None
    """None for plain text, where all of stdout is the answer."""
    package: str | None = None
    """On npm."""
    tested: str | None = None
    """The version that the contract tests run."""
    version: str | None = None
    """The one that is installed, once that is known."""
    credential: Callable[[Call], Credential | None] = lambda _: None
    """For a CLI whose stream says nothing of it."""
    sessions: tuple[str, ...] = ("continue", "fork")
    session_files: Callable[[Mapping[str, str], str], tuple[Path, str]] | None = None
    """For a CLI that forks from a file: the folder and glob that find a session's file."""
    cli_home: Callable[[Mapping[str, str]], CliHome] | None = None
    mentions: Mentions | None = None
    """For a CLI that attaches the file which an `@name` in its prompt names."""
    slash_guard: str = ""
    """Put before a prompt that only a value has made start with `/`."""
    calls_a_model: bool = True
    is_free: bool = False
    """Its model costs nothing."""
    efforts: tuple[str, ...] = ()
    """The values of `effort` that it has a setting for."""
    takes_allow: bool = False
    allow_problem: Callable[[str], str | None] = unless_plain_words
    """Why an entry of `allow` cannot be put into the CLI's rules, if it cannot."""
    for_version: "Callable[[tuple[int, ...]], Provider] | None" = None
    """For a CLI whose versions differ. Raises ValueError for one whose permissions cannot be enforced."""

    @property
    def install(self) -> str:
        return f"npm install -g {self.package}" if self.package else "install it or correct its `command`"
