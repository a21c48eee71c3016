"""The providers by name: the built-in ones, `echo`, and those that a workflow declares."""

import sys
from collections.abc import Mapping

from sandrun.lazy_imports import LazyImports
from sandrun.providers.base import Call, Launch, Provider

ECHO = "echo"
"""This provider answers with its prompt. It calls no model and edits nothing."""
_COPY_STDIN = "import shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)"
ECHO_PROVIDER = Provider(
    program=sys.executable,
    launch=lambda _: Launch([sys.executable, "-IS", "-c", _COPY_STDIN]),
    format=None,
    calls_a_model=False,
)

_CLI_NAMES = ("claude", "codex", "pi", "opencode", "gemini", "copilot")
_DOTTED_NAMES = {name: f"sandrun.providers.{name}.PROVIDER" for name in _CLI_NAMES}

CLIS: Mapping[str, Provider] = LazyImports(_DOTTED_NAMES)
BUILT_IN: Mapping[str, Provider] = LazyImports({**_DOTTED_NAMES, ECHO: f"{__name__}.ECHO_PROVIDER"})
FORMATS = ("text", *CLIS)


def declared_provider(command: list[str], format_name: str) -> Provider:
    """A workflow's own command, whose output is plain text or the stream of a built-in CLI."""

    def launch(call: Call) -> Launch:
        # sandrun does not know this program's flags, so it hands the settings on.
        env = {
            "SANDRUN_MODEL": call.model or "",
            "SANDRUN_PERMISSIONS": call.permissions,
            "SANDRUN_ALLOW": "\n".join(call.allow),
            "SANDRUN_EFFORT": call.effort or "",
        }
        return Launch([*command, *call.args], env=env)

    provider = Provider(program=command[0], launch=launch, format=None, sessions=())
    if format_name not in CLIS:
        return provider
    cli = CLIS[format_name]
    assert cli.format
    stream_format = cli.format._replace(reports_tokens=not cli.format.tokens_need_usage_file)
    return provider._replace(format=stream_format, mentions=cli.mentions, slash_guard=cli.slash_guard)
