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
        if name == "echo":
            return _ECHO_PROVIDER
        provider: Provider = import_module(f"sandrun.providers.{name}").PROVIDER
        return provider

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
    stream_format = replace(cli.format, reports_tokens=not cli.format.tokens_need_usage_file)
    return replace(provider, format=stream_format, mentions=cli.mentions, slash_guard=cli.slash_guard)
