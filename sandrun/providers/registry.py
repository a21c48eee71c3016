"""The providers by name: the built-in ones, `echo`, and those that a workflow declares."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import import_module

from sandrun.providers.base import Call, Launch, Provider

_ECHO = "import shutil, sys; shutil.copyfileobj(sys.stdin.buffer, sys.stdout.buffer)"
_ECHO_PROVIDER = Provider(
    program=sys.executable,
    launch=lambda _: Launch([sys.executable, "-IS", "-c", _ECHO]),
    format=None,
    calls_a_model=False,
)


class _Providers(Mapping[str, Provider]):
    """Each CLI's provider is the `PROVIDER` of the module with its name. A run imports only those that it uses."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __getitem__(self, name: str) -> Provider:
        if name not in self:
            raise KeyError(name)
        return _ECHO_PROVIDER if name == "echo" else import_module(f"sandrun.providers.{name}").PROVIDER

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


CLIS = _Providers("claude", "codex", "pi", "opencode", "gemini", "copilot")
BUILT_IN = _Providers(*CLIS, "echo")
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
    return replace(provider, format=stream, mentions=like.mentions, slash_guard=like.slash_guard)
