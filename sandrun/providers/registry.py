"""The providers by name: the built-in ones, `echo`, and those that a workflow declares."""

import sys
from dataclasses import replace

from sandrun.providers import claude, codex, copilot, gemini, opencode, pi
from sandrun.providers.base import Call, Launch, Provider

_ECHO = "import shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)"

CLIS = {module.PROVIDER.program: module.PROVIDER for module in (claude, codex, pi, opencode, gemini, copilot)}
BUILT_IN: dict[str, Provider] = {
    **CLIS,
    "echo": Provider(
        program=sys.executable, launch=lambda _: Launch([sys.executable, "-IS", "-c", _ECHO]), format=None, free=True
    ),
}
FORMATS = ("text", *CLIS)


def declared_provider(command: list[str], format_name: str) -> Provider:
    def launch(call: Call) -> Launch:
        # sandrun does not know this program's flags, so it hands the settings on.
        env = {"SANDRUN_MODEL": call.model or "", "SANDRUN_PERMISSIONS": call.permissions}
        env |= {"SANDRUN_ALLOW": "\n".join(call.allow), "SANDRUN_EFFORT": call.effort or ""}
        return Launch([*command, *call.args], env=env)

    provider = Provider(program=command[0], launch=launch, format=None, sessions=())
    if (like := CLIS.get(format_name)) is None:
        return provider
    assert like.format
    # copilot's tokens come from a file that only sandrun's own command line asks for.
    stream = replace(like.format, reports_tokens=format_name != "copilot")
    return replace(provider, format=stream, escape_value=like.escape_value, slash_guard=like.slash_guard)
