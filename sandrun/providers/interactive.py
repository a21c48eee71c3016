"""Each CLI's command line for a person who talks on in the session of a headless call.

Of the call's own flags, those that choose the model and its surroundings are kept. Those that answer for an absent
person are not, so the CLI asks for permission as it usually does. codex keeps its sandbox's mode, without
which it refuses `--add-dir`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from sandrun.providers import opencode
from sandrun.providers.base import Provider

_KEPT = {
    "claude": "--model --effort --agent --settings --mcp-config",
    "codex": "--model -m --profile -p --config -c --sandbox -s --add-dir --local-provider",
    "pi": "--model --provider --thinking --session-dir",
    "opencode": "--model -m --agent",
    "gemini": "--model -m",
    "copilot": "--model --reasoning-effort --add-dir --agent",
}
TRUST_FILES = {"codex": "config.toml"}
"""For a CLI that goes no further until it has saved that a folder is trusted: the file, in its own folder."""
_LONG_NAMES = {"-m": "--model", "-p": "--profile", "-s": "--sandbox", "-c": "--config"}
_REPEATABLE = ("--config", "--add-dir", "--mcp-config")


def interactive_argv(provider: Provider, headless: Sequence[str], session_id: str, extra: Sequence[str]) -> list[str]:
    """`provider` is that of the installed version, `headless` the call's command line, and `extra` the person's."""
    given = {_long(word.partition("=")[0]) for word in extra}.difference(_REPEATABLE)
    kept = _kept_flags(headless, _KEPT[provider.program].split())
    return [*_resuming(provider, [each for each in kept if _long(each[0]) not in given], headless, session_id), *extra]


def _long(flag: str) -> str:
    return _LONG_NAMES.get(flag, flag)


def _resuming(provider: Provider, flags: list[tuple[str, str]], headless: Sequence[str], session_id: str) -> list[str]:
    program = provider.program
    if program == "pi":  # It takes no `--flag=value`.
        return [program, *(word for flag in flags for word in flag), "--session", session_id]
    words = [word for flag in flags for word in (["=".join(flag)] if flag[0].startswith("--") else flag)]
    # A shared background server would not have the node's variables, and would outlive the CLI.
    if program == "codex":
        return [program, "resume", "--no-daemon", *words, *["--oss"] * ("--oss" in headless), session_id]
    if provider.launch is opencode.launch_2:  # It has no flag for a model, and takes the session's.
        return [program, "--standalone", f"--session={session_id}"]
    return [program, *words, f"--{'session' if program == 'opencode' else 'resume'}={session_id}"]


def _kept_flags(argv: Sequence[str], kept: list[str]) -> Iterator[tuple[str, str]]:
    for word, following in pairwise([*argv, ""]):
        flag, has_value, value = word.partition("=")
        value = value if has_value else following
        if flag in kept and not value.startswith("approval_policy="):
            yield flag, value
