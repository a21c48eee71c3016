"""The arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sandrun.durations import parse_duration, parse_time_limit
from sandrun.errors import UsageError
from sandrun.limits import ITEMS

PROMPT_INPUT = "prompt"
"""-p sets this input. So its text is never read as a template, is masked like any value, and tells runs apart."""


def duration_option(name: str, help: str, parse: Callable[[str], float] = parse_duration) -> Any:
    def parser(text: str) -> float:
        try:
            return parse(str(text))
        except ValueError as error:
            raise BadParameter(str(error)) from None

    return Option(name, parser=parser, metavar="DURATION", help=help)


def _run_names() -> list[str]:
    from sandrun.records.store import Store

    return ["last", *(folder.id for _, folder in Store().by_last_activity()[:50])]


def _agent_names() -> list[str]:
    from sandrun.providers.registry import BUILT_IN

    return list(BUILT_IN)


JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
RunArgument = Annotated[
    str, Argument(metavar="RUN", help="A run's id, a unique prefix of it, or `last`.", autocompletion=_run_names)
]
AgentOption = Annotated[
    str | None,
    Option("--agent", metavar="NAME", help="Move every agent node to this provider.", autocompletion=_agent_names),
]
FileArgument = Annotated[Path, Argument(metavar="FILE", help="The workflow file.", readable=False)]
FileOrPromptArgument = Annotated[
    Path | None, Argument(metavar="FILE", help="The workflow file, unless -p is given.", readable=False)
]
AttemptOption = Annotated[int | None, Option("--attempt", min=1, metavar="N", help="An earlier attempt.")]
ResumeFlag = Annotated[
    bool,
    Option("--resume", help="Continue the latest run of this file, directory and inputs, if it did not succeed."),
]


@dataclass(init=False, eq=False, repr=False)
class _FlagGroup:
    """Flags that several commands take together. Each field is one flag."""

    def as_arguments(self) -> list[str]:
        """The command line that gives these flags to a child."""
        arguments = []
        for field in fields(self):
            flag, value = f"--{field.name.replace('_', '-')}", getattr(self, field.name)
            if value is True:
                arguments.append(flag)
            elif isinstance(value, float):
                arguments.append(f"{flag}={value:f}".replace("inf", "none"))
            elif value is not None and value is not False:
                arguments += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
        return arguments


@dataclass(eq=False, repr=False)
class RunFlags(_FlagGroup):
    """The flags of every command that makes an attempt."""

    input: Annotated[
        list[str] | None,
        Option("--input", "-i", metavar="NAME=VALUE", help="An input; NAME=@path reads a file, @- stdin."),
    ] = None
    json: Annotated[bool, Option("--json", help="Print the result as one JSON object.")] = False
    events: Annotated[
        Path | None, Option("--events", metavar="PATH", readable=False, help="Write events here, as JSON lines.")
    ] = None
    keep_going: Annotated[bool, Option("--keep-going", help="After a failure, let independent nodes finish.")] = False
    dry_run: Annotated[bool, Option("--dry-run", help="Print the order, commands and prompts; run nothing.")] = False
    force: Annotated[
        bool, Option("--force", help="Resume past max_attempts, and repeat nodes that are not idempotent.")
    ] = False
    accept_changes: Annotated[
        bool, Option("--accept-changes", help="Resume although reused work has not seen a change to the tree.")
    ] = False
    last_attempt: Annotated[
        bool, Option("--last-attempt", help="No retry will follow: apply each `after` strategy now.")
    ] = False
    no_breaker: Annotated[bool, Option("--no-breaker", help="Call a provider although its breaker is open.")] = False
    agent: AgentOption = None
    model: Annotated[str | None, Option("--model", metavar="NAME", help="The model for every agent node.")] = None
    max_parallel: Annotated[int | None, Option("--max-parallel", min=1, metavar="N", help="Processes at once.")] = None
    timeout: Annotated[
        float | None, duration_option("--timeout", "For the whole attempt: 90s, 10m, 1h30m or none.", parse_time_limit)
    ] = None
    idle_timeout: Annotated[
        float | None, duration_option("--idle-timeout", "For a silent agent or command.", parse_time_limit)
    ] = None
    completion_timeout: Annotated[
        float | None, duration_option("--completion-timeout", "For a finished agent to exit.")
    ] = None
    stall_timeout: Annotated[float | None, duration_option("--stall-timeout", "For a CLI's own retries.")] = None
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only errors on stderr.")] = False
    verbose: Annotated[bool, Option("--verbose", "-v", help="Stream text, tool calls and output.")] = False
    plain: Annotated[bool, Option("--plain", help="Plain lines, even on a terminal.")] = False
    heartbeat: Annotated[
        float | None,
        duration_option("--heartbeat", "How often plain lines say what is running; 30s.", parse_time_limit),
    ] = None
    # This is the descriptor of a socket to the harness, so it is set only in a child of `sandrun retry`.
    lifeline: Annotated[int | None, Option("--lifeline", hidden=True)] = None


@dataclass(eq=False, repr=False)
class PromptFlags(_FlagGroup):
    """The flags that take the place of a file. `prompt` and `check` are lists only so that a second use is refused."""

    prompt: Annotated[
        list[str] | None, Option("--prompt", "-p", metavar="TEXT", help="Give an agent this task, with no file.")
    ] = None
    check: Annotated[
        list[str] | None, Option("--check", metavar="COMMAND", help="With -p: must pass on the agent's work.")
    ] = None
    rounds: Annotated[
        int | None, Option("--rounds", min=1, max=ITEMS, metavar="N", help="With --check: the most rounds; 3.")
    ] = None
    worktree: Annotated[bool, Option("--worktree", help="With -p: work in a git worktree, and leave a branch.")] = False
    merge: Annotated[bool, Option("--merge", help="With -p: work in a worktree, and merge it into this branch.")] = (
        False
    )

    def require_to_suit(self, file: Path | None) -> None:
        """Raises a UsageError unless there is either a file and none of these flags, or one task and no file."""
        if not self.prompt:
            if file is None:
                raise UsageError('give a workflow FILE, or a task, as in `sandrun run -p "Fix the login bug"`')
            if given := self.as_arguments():
                flag = given[0].partition("=")[0]
                raise UsageError(f"{flag} goes with -p; a file has the keys `check`, `repeat` and `worktree`")
            return
        if file is not None:
            fix = "quote the whole prompt and the whole check; --worktree and --merge take no value"
            raise UsageError(f"-p takes the place of FILE, so `{file}` is left over; {fix}")
        _require_one_text("-p", self.prompt, "put the whole task in one")
        if self.check:
            _require_one_text("--check", self.check, "join the commands with &&")
        elif self.rounds:
            raise UsageError("--rounds goes with --check, which says when the work is done")


def _require_one_text(flag: str, values: list[str], how_to_join: str) -> None:
    if len(values) > 1:
        raise UsageError(f"{flag} is given more than once; {how_to_join}")
    if not values[0].strip():
        raise UsageError(f"{flag} is empty")
    try:
        values[0].encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise UsageError(f"{flag} is not UTF-8 text") from None


def with_run_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Turns each `RunFlags` or `PromptFlags` parameter into one option per field, as Typer has no groups."""
    groups: dict[str, type[_FlagGroup]] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if parameter.annotation in (RunFlags, PromptFlags):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in parameters]

    @wraps(command)
    def gathered(**given: Any) -> int:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        return command(**given)

    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
