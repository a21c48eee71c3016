"""What a provider is: how to launch its CLI, and how to read what that prints."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple

from sandrun.errors import AgentError
from sandrun.providers.cli_home import CliHome, UserSettings
from sandrun.providers.stream import CliVersion, Credential, Fragment, StreamEvent
from sandrun.workflow.permissions import Permissions

_PLAIN_WORDS = r" *[\w./@+][\w./@+:= -]*"
_TOOL_NAME = r"mcp__\S+|mcp_[\w-]+_[\w*-]+|WebFetch|WebSearch|web_fetch|google_web_search"
_MENTION_MARK = "\udbff"  # This is half of a surrogate pair, which no text holds.
LONGEST_MENTION = 256

Exists = Callable[[str], bool]
"""Says whether there is anything at a path that is relative to the CLI's working directory."""


def plain_words_problem(entry: str) -> str | None:
    """Why an entry of `allow` is not just the first words of a command, if it is not.

    In a CLI's rule, a comma, a parenthesis or a wildcard would allow more than the command.
    """
    if re.fullmatch(_TOOL_NAME, entry.strip()):
        fix = "allow it in the CLI's own settings or through `args`, as with claude's --allowedTools"
        return f"`allow` takes shell commands, and `{entry.strip()}` is a tool; {fix}"
    if re.fullmatch(_PLAIN_WORDS, entry):
        return None
    return f"`allow` takes a command's first words, such as `npm test`, with no pattern or shell syntax: {entry!r}"


def script_command(script: Path) -> str:
    """The command that runs a script of sandrun's. An agent is told and allowed the very same spelling."""
    if re.fullmatch(r"[\w./@+:=-]+", str(script)):
        return str(script)
    return shlex.quote(str(script))


@dataclass(eq=False, repr=False)
class Resume:
    """The earlier session that a call goes on from."""

    mode: Literal["continue", "fork"]
    session_id: str
    file: Path | None = None
    """The session's file, for a provider that has `session_files`."""


class Call(NamedTuple):
    """What a node asks of a CLI, with its templates rendered."""

    model: str | None
    permissions: Permissions
    args: list[str]
    cwd: Path
    env: Mapping[str, str]
    artifacts: Path
    folder: Path
    """The folder for files that belong to this one call."""
    shared_folder: Path
    """The folder for files that are the same for every call. In a sandbox, that is the call's own."""
    resume: Resume | None = None
    allow: Sequence[str] = ()
    """Commands that the agent may run, with any arguments, although its permissions are below `full`."""
    deny: tuple[str, ...] = ()
    """Commands that the agent may not run, whatever its permissions and `allow` say."""
    scripts: Sequence[Path] = ()
    """The commands of `allow` that sandrun wrote, each in a folder of its own. The agent must not change them."""
    effort: str | None = None
    usd_left: float | None = None
    """What is left of the run's budget, for a CLI that can hold itself to a limit."""

    def model_flag(self) -> list[str]:
        return [f"--model={self.model}"] if self.model else []

    def allowed(self, problem_with: Callable[[str], str | None] = plain_words_problem) -> list[str]:
        """The entries of `allow`, checked and fit to go into a rule."""
        if self.permissions == "full":
            return []
        own_commands = list(map(script_command, self.scripts))
        allowed = []
        for entry in self.allow:
            if entry in own_commands:
                allowed.append(entry)
                continue
            problem = problem_with(entry)
            if problem:
                raise AgentError(problem, retryable=False)
            allowed.append(" ".join(entry.split()))
        return allowed


@dataclass(eq=False, repr=False)
class Launch:
    """How to start a CLI for one call: its command line, further variables, and files to write first."""

    argv: list[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[Path, str] = field(default_factory=dict)
    usage_file: Path | None = None
    """A JSON file that the CLI writes as it exits, to be read like one more event."""
    session_log: Path | None = None
    """A file of JSON lines that the CLI adds to as it works, for `Reader.session_log`."""


@dataclass(eq=False, repr=False)
class CliFiles:
    """Where and when one call ran, by which the files that its CLI wrote are found."""

    env: Mapping[str, str]
    cwd: Path
    on_host: Callable[[Path], Path]
    """Turns a path that the CLI sees into the host's. What a sandbox wrote there is not to be trusted."""
    since: float
    """When the call began."""


class Reader:
    """Turns one call's output into stream events, and passes over what it does not recognise.

    Each CLI has a subclass, which overrides the methods for the sources that its CLI uses.
    """

    call: Call | None = None
    """The call that is read. It is None for a replayed log, and for a declared provider, whose account is unknown."""

    def read(self, event: dict[str, Any]) -> list[StreamEvent]:
        """All that one line of stdout says."""
        return [*self.stdout(event), *self.tool_results(event)]

    def stdout(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """What a line of stdout says, apart from the results of tools."""
        return ()

    def tool_results(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """The results of tools in a line of stdout."""
        return ()

    def stderr(self, line: str) -> Iterable[StreamEvent]:
        return ()

    def session_log(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """What a line of `Launch.session_log` says."""
        return ()

    def afterwards(self, files: CliFiles) -> Iterable[StreamEvent]:
        """What can be told only once the CLI has exited, mostly from its session files."""
        return ()

    def version(self, files: CliFiles) -> Iterable[CliVersion]:
        """The CLI's version from its session files. This is asked only if no cheaper source has given the version."""
        return ()

    def replay(self, event: dict[str, Any]) -> Iterable[StreamEvent]:
        """What a line of a finished log says, for someone who reads the conversation."""
        return self.read(event)

    def replay_fragments(self, text: str) -> Iterable[StreamEvent]:
        """What a run of fragments says, which the log holds as one text."""
        return (Fragment(text),)


class StreamFormat(NamedTuple):
    """A CLI's JSON stream."""

    reader: Callable[[], Reader]
    reports_cost: bool = False
    prices_at_end: bool = False
    """Tokens are reported as the CLI works, and their cost only with its final event."""
    reports_tokens: bool = True
    tokens_need_usage_file: bool = False
    """Tokens are reported only in a file that sandrun's own command line asks for."""
    shows_recovery: bool = False
    """A retry that gets through shows at once, so silence after a notice means that the CLI is still retrying."""
    status_of_exit: Callable[[int], int | None] = lambda _: None
    """Gives the HTTP status that an exit code stands for."""


@dataclass(eq=False, repr=False)
class Mentions:
    """Keeps an `@name` in a template's value from attaching a file, and leaves every other `@` as it is.

    What a mention names may run on into the text after its value. So each is first marked, as its value is
    rendered, and is judged once the whole prompt is there.
    """

    start: str
    """A pattern for an `@` that may begin a mention."""
    may_attach: Callable[[str, Exists], bool] = lambda name, exists: True
    """Says whether the CLI may attach something for the text after an `@`."""

    def mark(self, value: str) -> str:
        """Puts a hidden mark before each `@` in a rendered value that may begin a mention."""
        return re.sub(self.start, f"{_MENTION_MARK}@", value)

    def escape_marked(self, prompt: str, exists: Exists) -> str:
        """Removes the marks from the whole prompt, and puts a backslash before each marked `@` that may attach."""
        first, *rest = prompt.split(f"{_MENTION_MARK}@")
        if not rest:
            return prompt
        unmarked = "@".join([first, *rest])
        start = re.compile(self.start)
        pieces = [first]
        position = len(first)
        for piece in rest:
            name = unmarked[position + 1 : position + 1 + LONGEST_MENTION]
            if start.match(unmarked, position) and self.may_attach(name, exists):
                pieces.append("\\")
            pieces += ["@", piece]
            position += 1 + len(piece)
        return "".join(pieces)


@dataclass(eq=False, repr=False)
class AttachRequest:
    """What `sandrun attach` needs to open the session of a headless call for a person.

    Of the call's own flags, a provider keeps those that choose the model and its surroundings. It drops those that
    answer for an absent person, so the CLI asks for permission as it usually does.
    """

    session_id: str
    headless_argv: Sequence[str]
    extra_args: Sequence[str]
    """The person's own arguments, which go at the end of the command line."""

    def kept_flags(
        self, *names: str, repeatable: Sequence[str] = (), short: Mapping[str, str] | None = None
    ) -> list[tuple[str, str]]:
        """The call's flags of these long names, with their values.

        A flag that the person gives replaces the call's, unless it is `repeatable`. `short` maps short names to long.
        """
        long_names = short or {}
        given = [word.partition("=")[0] for word in self.extra_args]
        replaced = {long_names.get(flag, flag) for flag in given}
        wanted = set(names).difference(replaced).union(repeatable)
        kept = []
        for word, following in pairwise([*self.headless_argv, ""]):
            flag, has_value, value = word.partition("=")
            if long_names.get(flag, flag) in wanted:
                kept.append((flag, value if has_value else following))
        return kept


def flag_words(flags: Iterable[tuple[str, str]]) -> list[str]:
    """Spells each flag as `--long=value` or as `-s value`."""
    words = []
    for flag, value in flags:
        if flag.startswith("--"):
            words.append(f"{flag}={value}")
        else:
            words += [flag, value]
    return words


class Provider(NamedTuple):
    """All that sandrun knows of one agent CLI."""

    program: str
    launch: Callable[[Call], Launch]
    format: StreamFormat | None
    """It is None for plain text, where all of stdout is the answer."""

    package: str | None = None
    """The CLI's package on npm."""
    tested: str | None = None
    """The version that the contract tests run."""
    version: str | None = None
    """The version that is installed, once that is known."""
    for_version: "Callable[[tuple[int, ...]], Provider] | None" = None
    """Gives the provider for one version, where versions differ. Raises ValueError if permissions cannot hold."""

    efforts: tuple[str, ...] = ()
    """The values of `effort` that the CLI has a setting for."""
    takes_allow: bool = False
    allow_problem: Callable[[str], str | None] = plain_words_problem
    """Says why an entry of `allow` cannot be put into the CLI's rules, if it cannot."""
    mentions: Mentions | None = None
    """It is set for a CLI that attaches the file which an `@name` in its prompt names."""
    slash_guard: str = ""
    """A prefix that keeps the CLI from taking a prompt for a command, where a template's value put `/` first."""
    inner_sandbox_probe: Callable[[Permissions | None, Sequence[str]], list[str] | None] = lambda *_: None
    """Gives a command that tries the CLI's own sandbox, if a call with these permissions and `args` needs that."""

    sessions: tuple[str, ...] = ("continue", "fork")
    """The modes of `session` that the CLI supports."""
    session_files: Callable[[Mapping[str, str], str], tuple[Path, str]] | None = None
    """Gives the folder and the glob that find a session's file, for a CLI that forks from a file."""
    attach: Callable[[AttachRequest], list[str]] | None = None
    """Gives the command line that opens a session for a person."""
    trust_file: str | None = None
    """The file in the CLI's folder in which it must save that a folder is trusted before it lets a person in."""

    cli_home: Callable[[Mapping[str, str]], CliHome] | None = None
    api_urls: Callable[[UserSettings], list[str]] = lambda _: []
    """Gives the URLs at which the CLI reaches its model and renews its login."""
    credential: Callable[[Call], Credential | None] = lambda _: None
    """Tells who pays, by the CLI's own order of precedence, where its stream does not. None means unknown."""
    calls_a_model: bool = True
    is_free: bool = False
    """The call's model costs nothing."""

    @property
    def install(self) -> str:
        """Advice on how to install the CLI, for an error message."""
        return f"npm install -g {self.package}" if self.package else "install it or correct its `command`"


def interactive_argv(provider: Provider, headless: Sequence[str], session_id: str, extra: Sequence[str]) -> list[str]:
    """The command line with which a person goes on in a session. `provider` is that of the installed version."""
    assert provider.attach
    return [*provider.attach(AttachRequest(session_id, headless, extra)), *extra]
