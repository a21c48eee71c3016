"""How to launch OpenCode 1 and 2, which share a program's name but not their flags or their permission rules."""

import json
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sandrun.errors import AgentError
from sandrun.providers import credentials
from sandrun.providers.base import Call, Launch, Provider, StreamFormat, unless_plain_words
from sandrun.providers.cli_home import opencode_2_home, opencode_home
from sandrun.providers.opencode_stream import PLUGIN, OpencodeReader

_RUN = ("opencode", "run", "--format", "json", "--title", "sandrun", "--print-logs")
_CONFIG = "OPENCODE_CONFIG_CONTENT"


def allow_problem(entry: str) -> str | None:
    # Wildcards, what is matched as a slash, and the start of {env:...} and {file:...}. None can be escaped.
    if odd := re.search(r"[*?\\{]", entry):
        return f"opencode would not take the `{odd[0]}` in `{entry}` literally; leave it out of `allow`"
    return unless_plain_words(entry)


def launch_1(call: Call) -> Launch:
    argv = [*_RUN, f"--dir={call.cwd}", "--log-level", "ERROR", *call.model_flag()]
    argv += [*([f"--variant={call.effort}"] if call.effort else []), *_session_and_rights(call), *call.args]
    if call.permissions == "full" and not call.deny:
        return Launch(argv)
    if call.allow and call.permissions == "read-only":
        # Its rules never see the redirection in `(pytest) > file`, or in a bare `> file`.
        raise AgentError(
            "OpenCode 1 cannot keep a shell from writing files, so it takes no `allow` under `read-only`; "
            f"set `permissions: edit`, or {PROVIDER.install}",
            retryable=False,
        )
    rules: dict[str, Any] = {}
    with suppress(ValueError, TypeError):
        rules.update(json.loads(call.env.get("OPENCODE_PERMISSION", "{}")))
    # The last rule that matches wins, and a key that the user's config has too keeps its earlier place there.
    # `bash *` matches just what `bash` does, and so comes last.
    ours: dict[str, Any] = {"bash *": _shell_rules(call)}
    if call.permissions != "full":
        outside = rules.pop("external_directory", {})
        outside = outside if isinstance(outside, dict) else {"*": outside}
        rules["external_directory"] = {**outside, f"{call.artifacts}/*": "allow"}
        ours["edit *"] = "allow" if call.permissions == "edit" else "deny"
    env = {"OPENCODE_PERMISSION": json.dumps(rules | ours)}
    # An agent's own rules come later still.
    with suppress(ValueError, TypeError, AttributeError):
        config = json.loads(call.env.get(_CONFIG) or "{}")
        for name in ("build", "general"):
            config.setdefault("agent", {}).setdefault(name, {}).setdefault("permission", {}).update(ours)
        env[_CONFIG] = json.dumps(config)
    return Launch(argv, env)


def launch_2(call: Call) -> Launch:
    # Its shared background service would not see this call's config, and would outlive the call.
    argv = [*_RUN, "--standalone", *_model_flag_2(call), *_session_and_rights(call), *call.args]
    ours: dict[str, list[Any]] = {"plugins": [str(call.folder)]}
    if call.permissions != "full" or call.deny:
        edits = {"edit": {"*": "allow", "/*": "deny", f"{call.artifacts}/*": "allow"}, "read-only": {"*": "deny"}}
        rules = {"edit": edits.get(call.permissions, {}), "shell": _shell_rules(call)}
        flat = [(action, *rule) for action, each in rules.items() for rule in each.items()]
        # Permissions take a tool from the model's list. Policies hold even where an agent's own rules allow it.
        ours["permissions"] = [{"action": action, "resource": what, "effect": effect} for action, what, effect in flat]
        ours["policies"] = [
            {"action": "tool.use", "resource": f"{action}:{what}", "effect": effect} for action, what, effect in flat
        ]
    try:
        config = json.loads(call.env.get(_CONFIG) or "{}")
        config |= {key: config.get(key, []) + added for key, added in ours.items()}
    except (ValueError, TypeError, AttributeError):
        raise AgentError(f"{_CONFIG} must be a plain JSON object, as sandrun adds to it", retryable=False) from None
    env = {_CONFIG: json.dumps(config), "OPENCODE_LOG_LEVEL": "ERROR", "PWD": str(call.cwd)}
    return Launch(argv, env, files={call.folder / "index.js": PLUGIN})


def _model_flag_2(call: Call) -> list[str]:
    if not call.effort:
        return call.model_flag()
    if not call.model:
        raise AgentError("OpenCode 2 takes `effort` only as a variant of a model; set `model` too", retryable=False)
    return [f"--model={call.model.partition('#')[0]}#{call.effort}"]


def _session_and_rights(call: Call) -> list[str]:
    flags = ["--auto"] if call.permissions == "full" else []
    if call.resume:
        flags += [f"--session={call.resume.session_id}", *(["--fork"] if call.resume.mode == "fork" else [])]
    return flags


def _shell_rules(call: Call) -> dict[str, str]:
    """opencode parses a command line, and holds each command in it to the last pattern that matches."""
    denied = {f"{command} *": "deny" for command in call.deny}
    if call.permissions == "full":
        return denied
    commands = call.allowed(allow_problem)
    rules = {"*": "deny", **{f"{command} *": "allow" for command in commands}}
    if commands and call.permissions == "read-only":
        merging_stderr = {f"{command}{rest} 2>&1": "allow" for command in commands for rest in ("", " *")}
        rules |= {"*>*": "deny", **merging_stderr, "*>*>*": "deny"}
    # Where nothing is allowed, a further rule would have it offer the shell all the same.
    for pattern in denied if commands else ():
        rules.pop(pattern, None)  # It must come last, even if `allow` names the same command.
        rules[pattern] = "deny"
    return rules


def for_version(version: tuple[int, ...]) -> Provider:
    if not (1, 1) <= version < (3,):
        raise ValueError("only the permission rules of versions 1.1 to 2.x are known")
    return _VERSION_2 if version >= (2,) else replace(PROVIDER, package="opencode-ai", tested="1.19.5")


PROVIDER = Provider(
    program="opencode",
    package="@opencode/cli",
    tested="2.2.5",
    # Safe for a version that is not known: OpenCode 2, which would ignore these rules, rejects `--dir`.
    launch=launch_1,
    credential=credentials.of_opencode,
    cli_home=opencode_home,
    format=StreamFormat(reader=OpencodeReader, reports_cost=True, shows_recovery=True),
    efforts=("none", "minimal", "low", "medium", "high", "xhigh", "max"),
    takes_allow=True,
    allow_problem=allow_problem,
    for_version=for_version,
)
# It announces each wait, so it needs no alarm.
_VERSION_2 = replace(
    PROVIDER, launch=launch_2, cli_home=opencode_2_home, format=StreamFormat(reader=OpencodeReader, reports_cost=True)
)
