"""The commands, and the one place where an error becomes a message and an exit code."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, Any, NamedTuple, NoReturn

import typer

from sandrun import __version__
from sandrun.cli.exits import FAILED, REFUSED, SECRETS, SUCCEEDED, annotate_on_github, leave
from sandrun.errors import ErrorInfo, Failure, RecordAccessError, Refusal
from sandrun.report.terminal import OutputLost, put_text, say

_new_app = partial(typer.Typer, rich_markup_mode=None, pretty_exceptions_enable=False)
_HELP_FLAGS = {"help_option_names": ["-h", "--help"]}
_VERSION = f"sandrun {__version__}"


class _Command(NamedTuple):
    module: str
    """The module of this package that has a function of the command's name."""
    summary: str
    """The first line of that function's help. It is repeated here so that `sandrun --help` need not load them all."""


_COMMANDS = {
    "guide": _Command("init", "Print one page with all that it takes to write a workflow."),
    "init": _Command("init", "Write a starter workflow, or copy an example. Nothing is overwritten."),
    "run": _Command("run", "Run a workflow or a single task, once."),
    "resume": _Command("run", "Make another attempt at a run, reusing what succeeded."),
    "retry": _Command("retry", "Run a workflow or a single task, and resume it after each failure."),
    "wait": _Command(
        "retry",
        "Sleep until a failed run is worth another attempt. Exit 1 at once if none can help, 3 if it needs an answer.",
    ),
    "answer": _Command("answer", "Answer the question that a run waits at. A resume then goes on."),
    "stop": _Command("stop", "End a live run, and its `retry` or `wait`, as SIGTERM does. Wait until it has ended."),
    "attach": _Command("attach", "Open an agent's own CLI on a node's session, in its folder and sandbox."),
    "validate": _Command("workflows", "Check workflow files, and print how long their clocks allow."),
    "test": _Command("test", "Run the cases in NAME.test.yaml against NAME.yaml, with stubs."),
    "graph": _Command("workflows", "Print a workflow's shape, as a tree or for Mermaid."),
    "schema": _Command("workflows", "Print the JSON Schema of a workflow file, for editors."),
    "doctor": _Command(
        "maintenance", "Check the agent CLIs, git and the sandbox, and list open breakers. No model is called."
    ),
    "runs": _Command("runs", "List the recorded runs, newest first."),
    "items": _Command("items", "List what is remembered of a backlog's items."),
    "show": _Command("show", "Show a run, or what one node was given and gave back."),
    "logs": _Command("show", "Print each agent's transcript, and what other nodes wrote."),
    "report": _Command("report", "Write a run as one HTML file that opens offline, and print its path."),
    "stats": _Command("runs", "Print each node's failure rate, times and cost over past runs."),
    "export": _Command("archive", "Pack a run, with its work, to go on with it elsewhere."),
    "import": _Command("archive", "Take an exported run into this checkout."),
    "clean": _Command("maintenance", "Remove merged worktrees and left-over containers, and old runs if asked."),
}


def _print_version(asked: bool) -> None:
    if asked:
        put_text(_VERSION)
        raise typer.Exit


def _main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run YAML workflows through coding-agent CLIs, and fail fast.

    \b
    To begin:
      sandrun init                              write workflow.yaml
      sandrun run workflow.yaml                 run it, with no account
      sandrun run workflow.yaml --agent claude  make it real

    Exit codes: 0 the run succeeded, 1 it failed, 2 it was refused before any node ran, 3 it waits for an answer.
    """


def run_command_line() -> NoReturn:
    _fill_closed_streams()
    SECRETS.add_variables(os.environ, [])
    arguments = sys.argv[1:]
    try:
        if arguments == ["--version"]:  # Typer would import Pydantic to parse it.
            put_text(_VERSION)
            leave(SUCCEEDED)
        code = _call_typer(arguments)
        if not arguments:
            leave(REFUSED)
        leave(code or SUCCEEDED)
    except typer.TyperException as error:
        _end_with(
            REFUSED, "UsageError", f"{error.format_message()}\nSee `sandrun --help` and `sandrun COMMAND --help`."
        )
    except Refusal as refusal:
        _end_with(REFUSED, type(refusal).__name__, str(refusal))
    except OSError as error:  # Once nodes run, the engine turns these into failures.
        _end_with(REFUSED, RecordAccessError.__name__, f"{error.filename or 'the working directory'}: {error.strerror}")
    except Failure as failure:
        _end_with(FAILED, failure.info.type, failure.info.message)
    except OutputLost as error:
        say(f"error: {error}", "red")
        leave(FAILED)
    except Exception:
        _end_with(FAILED, "InternalError", f"sandrun itself failed; please report this:\n{traceback.format_exc()}")


def _call_typer(arguments: list[str]) -> Any:
    """Loads only the command that the arguments name. If they name none, Typer needs only a list of all."""
    if arguments and arguments[0] in _COMMANDS:
        name, *rest = arguments
        app = _new_app(add_completion=False)
        app.command(context_settings=_HELP_FLAGS)(load_command(name))
        return app(rest, prog_name=f"sandrun {name}", standalone_mode=False)

    app = _new_app(callback=_main, context_settings=_HELP_FLAGS)
    words = arguments or _words_being_completed()
    for name, command in _COMMANDS.items():
        if name in words:
            app.command(name)(load_command(name))
        else:
            app.command(name, help=command.summary)(lambda: None)
    return app(arguments or ["--help"], prog_name="sandrun", standalone_mode=False)


def load_command(name: str) -> Callable[..., int | None]:
    module = import_module(f"sandrun.cli.{_COMMANDS[name].module}")
    if iskeyword(name):
        name += "_"
    function: Callable[..., int | None] = getattr(module, name)
    return function


def _words_being_completed() -> list[str]:
    """A shell that asks for completions passes the command line in a variable, and not as arguments."""
    line = os.environ.get("_TYPER_COMPLETE_ARGS") or os.environ.get("COMP_WORDS", "")
    return line.split()[1:]


def _fill_closed_streams() -> None:
    """If we were started with a standard stream closed, the journal would take its place and be printed into."""
    descriptor = os.open(os.devnull, os.O_RDWR)
    while descriptor <= 2:
        os.set_inheritable(descriptor, True)
        descriptor = os.open(os.devnull, os.O_RDWR)
    os.close(descriptor)


def _end_with(code: int, kind: str, message: str) -> NoReturn:
    message = SECRETS.mask_text(message)
    if kind == "WorkflowError":  # Each of its lines starts with a place in the file, as editors expect.
        say(message, "red")
    else:
        say(f"error: {message}", "red")
    if not any(word.startswith("--lifeline=") for word in sys.argv):  # The harness annotates only its last attempt.
        annotate_on_github(kind, message)
    if "--json" in sys.argv[2:]:
        with suppress(OutputLost):
            _put_error_json(code, kind, message)
    leave(code)


def _put_error_json(code: int, kind: str, message: str) -> None:
    from sandrun.report.result import refusal_json
    from sandrun.report.summary import put_json

    if code == REFUSED:
        result = refusal_json(ErrorInfo(kind, message, retryable=False))
    else:
        result = refusal_json(ErrorInfo(kind, message), "failed")
    put_json(result)
