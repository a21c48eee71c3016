"""OpenAI Codex: its command line, its settings and its login."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from sandrun.providers.base import AttachRequest, Call, Launch, Provider, StreamFormat, flag_words
from sandrun.providers.cli_home import CliHome, UserSettings, first_enabled, https, read_json, read_settings, within
from sandrun.providers.codex.reader import CodexReader, codex_folder
from sandrun.providers.parsing import table_at, text_at
from sandrun.providers.stream import Credential
from sandrun.workflow.permissions import Permissions

_SANDBOXES = {"read-only": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
# Only its log says how long it will sleep before a retry, and that an MCP server is down.
_LOGGED = "codex_core::responses_retry=warn,codex_mcp::rmcp_client=warn"
_WITHOUT_ITS_SANDBOX = r"danger-full-access|--dangerously-bypass-approvals-and-sandbox|--yolo"
_ROUTING_ARGS = ("--oss", "--profile", "-p", "model_provider", "--ignore-user-config")
"""With any of these, config.toml no longer tells which API is called."""


def launch(call: Call) -> Launch:
    """Makes the `codex exec` command, which leaves `allow` out.

    codex runs any command in its sandbox anyway, and its own allow rules would lift that sandbox.
    """
    # Its help calls -c deprecated, but `exec` ignores -a and has no other flag for these two settings.
    argv = ["codex", "exec", "--json", "-c", 'approval_policy="never"', "-s", _SANDBOXES[call.permissions]]
    # A login shell would reset PATH, and so lose the virtual environment in which the checks run.
    argv += ["-c", "allow_login_shell=false"]
    if call.effort:
        argv += ["-c", f"model_reasoning_effort={json.dumps(call.effort)}"]
    if call.permissions == "edit":
        argv.append(f"--add-dir={call.artifacts}")
    argv += [*call.model_flag(), *call.args]
    if call.resume:
        argv += ["fork" if call.resume.mode == "fork" else "resume", call.resume.session_id]
    return Launch([*argv, "-"], {"RUST_LOG": f"{call.env.get('RUST_LOG') or 'error'},{_LOGGED}"})


def inner_sandbox_probe(permissions: Permissions | None, args: Sequence[str]) -> list[str] | None:
    """A command that tests whether codex's own sandbox can start, or None if the call does not use that sandbox.

    codex keeps to its permissions through the sandbox, which a container's engine may forbid.
    """
    if permissions == "full" or re.search(_WITHOUT_ITS_SANDBOX, " ".join(args)):
        return None
    return ["codex", "sandbox", "--", "/bin/sh", "-c", ":"]


def attach(request: AttachRequest) -> list[str]:
    """Makes the `codex resume` command. It keeps the sandbox's mode, without which codex refuses `--add-dir`."""
    flags = request.kept_flags(
        "--model",
        "--profile",
        "--sandbox",
        "--local-provider",
        repeatable=["--config", "--add-dir"],
        short={"-m": "--model", "-p": "--profile", "-s": "--sandbox", "-c": "--config"},
    )
    flags = [(flag, value) for flag, value in flags if not value.startswith("approval_policy=")]
    # A shared background server would not have the node's variables, and would outlive the CLI.
    argv = ["codex", "resume", "--no-daemon", *flag_words(flags)]
    if "--oss" in request.headless_argv:
        argv.append("--oss")
    return [*argv, request.session_id]


def home(env: Mapping[str, str]) -> CliHome:
    folder = codex_folder(env)
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "config.toml AGENTS.md rules prompts"),
        logins=within(folder, "auth.json"),
        subscriptions=("tokens",),
        login_advice='set `cli_auth_credentials_store = "file"` in its config.toml, and run `codex login`',
        variables=("OPENAI_*", "CODEX_*"),
    )


def api_urls(settings: UserSettings) -> list[str]:
    config = {}
    with suppress(ValueError):
        config = tomllib.loads(settings.text("config.toml"))
    url = (
        text_at(config, "model_providers", _model_provider(config), "base_url")
        or text_at(config, "openai_base_url")
        or settings.env.get("OPENAI_BASE_URL")
    )
    if not url:
        return https("api.openai.com", "chatgpt.com", "auth.openai.com")
    if text_at(settings.json("auth.json"), "tokens", "refresh_token"):
        return [url, *https("auth.openai.com")]
    return [url]


def credential(call: Call) -> Credential | None:
    if any(word.removeprefix("--config=").partition("=")[0] in _ROUTING_ARGS for word in call.args):
        return None
    folder = codex_folder(call.env)
    try:
        config = tomllib.loads(read_settings(folder / "config.toml").decode())
    except ValueError:
        return None
    name = _model_provider(config)
    if name not in ("", "openai"):
        provider = table_at(config, "model_providers", name)
        if provider.get("env_key"):
            return Credential("api_key", str(provider["env_key"]))
        if provider.get("experimental_bearer_token"):
            return Credential("api_key", "config.toml")
        if not provider.get("requires_openai_auth"):
            return None
    saved = table_at(read_json(folder / "auth.json"))
    has_login = bool(saved.get("tokens")) and saved.get("auth_mode") != "apikey"
    if first_enabled(call.env, "CODEX_API_KEY"):
        return Credential("api_key", "CODEX_API_KEY", overrides_login=has_login)
    if has_login:
        return Credential("login")
    if saved.get("OPENAI_API_KEY"):
        return Credential("api_key", "auth.json")
    return None


def _model_provider(config: dict[str, Any]) -> str:
    """The name of the model provider that config.toml chooses, if it chooses one."""
    profile = text_at(config, "profile")
    return text_at(config, "profiles", profile, "model_provider") or text_at(config, "model_provider")


PROVIDER = Provider(
    program="codex",
    package="@openai/codex",
    tested="0.177.4",
    launch=launch,
    inner_sandbox_probe=inner_sandbox_probe,
    attach=attach,
    trust_file="config.toml",
    credential=credential,
    api_urls=api_urls,
    cli_home=home,
    # It shows nothing until an answer is whole, so silence after a retry may be a recovery.
    format=StreamFormat(reader=CodexReader, shows_recovery=False),
    efforts=("low", "medium", "high", "xhigh", "max", "ultra"),
    takes_allow=True,
)
