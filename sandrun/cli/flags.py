"""The flags that `run`, `resume` and `retry` share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from sandrun.durations import parse_duration, parse_time_limit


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
AttemptOption = Annotated[int | None, Option("--attempt", min=1, metavar="N", help="An earlier attempt.")]
ResumeFlag = Annotated[
    bool,
    Option("--resume", help="Continue the latest run of this file, directory and inputs, if it did not succeed."),
]


@dataclass(eq=False, repr=False)  # Not a light one, as its signature is read.
class RunFlags:
    input: Annotated[
        list[str] | None, Option("--input", "-i", metavar="NAME=VALUE", help="An input; NAME=@path reads a file.")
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
    lifeline: Annotated[int | None, Option("--lifeline", hidden=True)] = None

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


def with_run_flags(command: Callable[..., int]) -> Callable[..., int]:
    """Typer has no groups of options: this spreads a command's `flags` parameter into those of RunFlags."""
    shared = inspect.signature(RunFlags).parameters
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "flags"]
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*own, *shared.values())]

    @wraps(command)
    def gathered(**given: Any) -> int:
        flags = RunFlags(**{name: given.pop(name) for name in shared})
        return command(flags=flags, **given)

    gathered.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return gathered
