"""OpenCode 1 and 2, which share a program's name and their settings, but not their flags or permission rules."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from sandrun.errors import AgentError
from sandrun.providers.base import AttachRequest, Call, Launch, Provider, StreamFormat, flag_words, plain_words_problem
from sandrun.providers.cli_home import (
    CliHome,
    UserSettings,
    first_enabled,
    folder_from,
    https,
    json_with_comments,
    read_json,
    within,
)
from sandrun.providers.model_apis import CLOUD_PROVIDERS, MODEL_KEYS, provider_urls
from sandrun.providers.opencode.reader import PLUGIN, OpencodeReader
from sandrun.providers.parsing import table_at, text_at, value_at
from sandrun.providers.stream import Credential

_RUN = ("opencode", "run", "--format", "json", "--title", "sandrun", "--print-logs")
_CONFIG = "OPENCODE_CONFIG_CONTENT"


def allow_problem(entry: str) -> str | None:
    # These are wildcards, a stand-in for a slash, and the start of {env:...} and {file:...}. None can be escaped.
    odd = re.search(r"[*?\\{]", entry)
    if odd:
        return f"opencode would not take the `{odd[0]}` in `{entry}` literally; leave it out of `allow`"
    return plain_words_problem(entry)


def launch_1(call: Call) -> Launch:
    argv = [*_RUN, f"--dir={call.cwd}", "--log-level", "ERROR", *call.model_flag()]
    if call.effort:
        argv.append(f"--variant={call.effort}")
    argv += [*_session_and_rights(call), *call.args]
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
        if not isinstance(outside, dict):
            outside = {"*": outside}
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
        ours |= _rules_2(call)
    try:
        config = json.loads(call.env.get(_CONFIG) or "{}")
        config |= {key: config.get(key, []) + added for key, added in ours.items()}
    except (ValueError, TypeError, AttributeError):
        raise AgentError(f"{_CONFIG} must be a plain JSON object, as sandrun adds to it", retryable=False) from None
    env = {_CONFIG: json.dumps(config), "OPENCODE_LOG_LEVEL": "ERROR", "PWD": str(call.cwd)}
    return Launch(argv, env, files={call.folder / "index.js": PLUGIN})


def _rules_2(call: Call) -> dict[str, list[Any]]:
    """The `permissions` and `policies` for OpenCode 2's config, which carry the same rules.

    Permissions take a tool from the model's list. Policies hold even where an agent's own rules allow the tool.
    """
    edit_rules = {
        "read-only": {"*": "deny"},
        "edit": {"*": "allow", "/*": "deny", f"{call.artifacts}/*": "allow"},
        "full": {},
    }
    permissions = []
    policies = []
    for action, rules in (("edit", edit_rules[call.permissions]), ("shell", _shell_rules(call))):
        for resource, effect in rules.items():
            permissions.append({"action": action, "resource": resource, "effect": effect})
            policies.append({"action": "tool.use", "resource": f"{action}:{resource}", "effect": effect})
    return {"permissions": permissions, "policies": policies}


def _model_flag_2(call: Call) -> list[str]:
    if not call.effort:
        return call.model_flag()
    if not call.model:
        raise AgentError("OpenCode 2 takes `effort` only as a variant of a model; set `model` too", retryable=False)
    return [f"--model={call.model.partition('#')[0]}#{call.effort}"]


def _session_and_rights(call: Call) -> list[str]:
    flags = []
    if call.permissions == "full":
        flags.append("--auto")
    if call.resume:
        flags.append(f"--session={call.resume.session_id}")
        if call.resume.mode == "fork":
            flags.append("--fork")
    return flags


def _shell_rules(call: Call) -> dict[str, str]:
    """Maps patterns to `allow` or `deny`. For each command in a line, opencode takes the last pattern that matches."""
    denied = {f"{command} *": "deny" for command in call.deny}
    if call.permissions == "full":
        return denied
    commands = call.allowed(allow_problem)
    rules = {"*": "deny", **{f"{command} *": "allow" for command in commands}}
    if not commands:
        return rules  # With any further rule, opencode would offer the shell all the same.
    if call.permissions == "read-only":
        merging_stderr = {f"{command}{rest} 2>&1": "allow" for command in commands for rest in ("", " *")}
        rules |= {"*>*": "deny", **merging_stderr, "*>*>*": "deny"}
    for pattern in denied:
        rules.pop(pattern, None)  # It must come last, even if `allow` names the same command.
        rules[pattern] = "deny"
    return rules


def attach_1(request: AttachRequest) -> list[str]:
    flags = request.kept_flags("--model", "--agent", short={"-m": "--model"})
    return ["opencode", *flag_words(flags), f"--session={request.session_id}"]


def attach_2(request: AttachRequest) -> list[str]:
    """OpenCode 2 has no flag for a model, and takes the session's."""
    return ["opencode", "--standalone", f"--session={request.session_id}"]


def home_1(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "XDG_CONFIG_HOME", ".config") / "opencode"
    data = folder_from(env, "XDG_DATA_HOME", ".local/share") / "opencode"
    return CliHome(
        folder=folder,
        sessions=data,
        settings=within(folder, "opencode.json opencode.jsonc AGENTS.md agents commands skills"),
        logins=within(data, "auth.json"),
        subscriptions=("anthropic", "openai"),
        login_advice="run `opencode auth login`",
        variables=("OPENCODE_*", "XDG_CONFIG_HOME", "XDG_DATA_HOME", *MODEL_KEYS),
    )


def home_2(env: Mapping[str, str]) -> CliHome:
    """The home of OpenCode 1 without its logins, which a sandbox must not get.

    OpenCode 2 copies auth.json into its database of sessions, which a sandbox keeps with the run's record.
    """
    advice = "OpenCode 2 keeps its logins among your sessions, so export an API key, such as OPENCODE_API_KEY"
    return home_1(env)._replace(logins=(), subscriptions=(), login_advice=advice)


def api_urls(settings: UserSettings) -> list[str]:
    env = settings.env
    configs = [settings.json("opencode.json"), settings.json("opencode.jsonc")]
    if env.get("OPENCODE_CONFIG"):
        configs.append(settings.json(env["OPENCODE_CONFIG"]))
    configs.append(json_with_comments(env.get(_CONFIG, "")))
    configured = {}
    default_model = ""
    for config in configs:
        default_model = text_at(config, "model") or default_model
        providers = table_at(config, "provider") | table_at(config, "providers")
        for name, provider in providers.items():
            url = text_at(provider, "options", "baseURL") or text_at(provider, "settings", "baseURL")
            if url:
                configured[name] = re.sub(r"\{env:(\w+)\}", lambda found: env.get(found[1], ""), url)
    chosen = (settings.model or default_model).partition("/")[0]
    logins = settings.json(settings.home.sessions / "auth.json")
    return provider_urls(chosen, configured, env, logins) or https("opencode.ai")


def credential(call: Call) -> Credential | None:
    home = home_1(call.env)
    configs = [read_json(call.cwd / "opencode.json"), read_json(home.folder / "opencode.json")]
    model = call.model or value_at(configs[0], "model") or value_at(configs[1], "model")
    provider = str(model).partition("/")[0]
    saved = value_at(read_json(home.sessions / "auth.json"), provider, "type")
    if saved == "oauth":
        return Credential("login")
    if any(value_at(config, "provider", provider, "options", "apiKey") for config in configs):
        return Credential("api_key", "opencode.json")
    if saved:
        return Credential("api_key", "auth.json")
    if provider in CLOUD_PROVIDERS:
        return Credential("cloud", provider)
    variable = first_enabled(call.env, f"{provider.upper()}_API_KEY")
    return Credential("api_key", variable) if variable else None


def for_version(version: tuple[int, ...]) -> Provider:
    if not (1, 1) <= version < (3,):
        raise ValueError("only the permission rules of versions 1.1 to 2.x are known")
    if version >= (2,):
        return _VERSION_2
    return PROVIDER._replace(package="opencode-ai", tested="1.19.5")


PROVIDER = Provider(
    program="opencode",
    package="@opencode/cli",
    tested="2.2.5",
    # This is safe for a version that is not known: OpenCode 2, which would ignore these rules, rejects `--dir`.
    launch=launch_1,
    attach=attach_1,
    credential=credential,
    api_urls=api_urls,
    cli_home=home_1,
    format=StreamFormat(reader=OpencodeReader, reports_cost=True, shows_recovery=True),
    efforts=("none", "minimal", "low", "medium", "high", "xhigh", "max"),
    takes_allow=True,
    allow_problem=allow_problem,
    for_version=for_version,
)
# OpenCode 2 announces each wait, so it needs no `shows_recovery`, by which silence counts as a stall.
_VERSION_2 = PROVIDER._replace(
    launch=launch_2,
    attach=attach_2,
    cli_home=home_2,
    format=StreamFormat(reader=OpencodeReader, reports_cost=True),
)
