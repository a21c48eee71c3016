"""The commands, and the one place where an error becomes a message and an exit code."""

import os
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from keyword import iskeyword
from typing import Annotated, NoReturn

import typer

from sandrun import __version__
from sandrun.cli.exits import FAILED, REFUSED, SECRETS, SUCCEEDED, leave
from sandrun.errors import ErrorInfo, Failure, RecordAccessError, Refusal
from sandrun.report.terminal import OutputLost, on_github_actions, put_text, say

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_VERSION = f"sandrun {__version__}"
# Each is a module here, with a function of its name. A keyword gets an underscore.
_COMMANDS = (
    *("guide", "init", "run", "resume", "retry", "wait", "answer", "stop", "attach"),
    *("validate", "test", "graph", "schema", "doctor"),
    *("runs", "items", "show", "logs", "report", "stats", "export", "import", "clean"),
)


def _print_version(asked: bool) -> None:
    if asked:
        put_text(_VERSION)
        raise typer.Exit


@app.callback()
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
        for name in set(_COMMANDS) & set(arguments[:1]) or _COMMANDS:
            module = name + "_" * iskeyword(name)
            app.command(name)(getattr(import_module(f"sandrun.cli.{module}"), module))
        code = app(arguments or ["--help"], prog_name="sandrun", standalone_mode=False)
        leave((code or 0) if arguments else REFUSED)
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


def _fill_closed_streams() -> None:
    """Started with a standard stream closed, we would open the journal in its place and print into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _end_with(code: int, kind: str, message: str) -> NoReturn:
    message = SECRETS.mask_text(message)
    say(message if kind == "WorkflowError" else f"error: {message}", "red")
    if on_github_actions() and not any(word.startswith("--lifeline=") for word in sys.argv):
        from sandrun.report.github import annotate

        annotate(kind, message)
    if "--json" in sys.argv[2:]:
        from sandrun.report.result import put_json, refusal_json

        retryable = False if code == REFUSED else None
        with suppress(OutputLost):
            put_json(
                refusal_json(ErrorInfo(kind, message, retryable=retryable), "refused" if code == REFUSED else "failed")
            )
    leave(code)
