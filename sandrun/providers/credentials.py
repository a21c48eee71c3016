"""Which kind of credential a CLI uses for a call, and so who pays for it.

Each function follows its CLI's own order of precedence, and gives None where that cannot be told.
No secret leaves this module: a credential is known by the name of its variable or file.
"""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.providers import cli_home
from sandrun.providers.base import Call
from sandrun.providers.json_values import field_of, number
from sandrun.providers.stream import Credential
from sandrun.providers.untrusted_files import read_settings

_CLAUDE_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")
_CLOUD_PROVIDERS = ("amazon-bedrock", "google-vertex", "google-vertex-anthropic")
_CODEX_ROUTES = ("--oss", "--profile", "-p", "model_provider", "--ignore-user-config")


def of_claude(call: Call, key_source: str) -> Credential:
    """`key_source` is the stream's `apiKeySource`, which is "none" for all but a plain API key."""
    folder = cli_home.claude_home(call.env).folder
    if key_source != "none":
        is_a_variable = bool(call.env.get(key_source))
        return Credential("api_key", key_source, overrides_login=is_a_variable and _has_claude_login(call.env))
    settings = _json(folder / "settings.json")
    if cloud := _first_set(call.env, *_CLAUDE_CLOUDS) or _first_set(_at(settings, "env"), *_CLAUDE_CLOUDS):
        return Credential("cloud", cloud)
    if _first_set(call.env, "ANTHROPIC_AUTH_TOKEN"):
        return Credential("api_key", "ANTHROPIC_AUTH_TOKEN", overrides_login=_has_claude_login(call.env))
    if _at(settings, "env", "ANTHROPIC_AUTH_TOKEN"):
        return Credential("api_key", "settings.json")
    return Credential("login", _first_set(call.env, "CLAUDE_CODE_OAUTH_TOKEN"))


def _has_claude_login(env: Mapping[str, str]) -> bool:
    if _first_set(env, "CLAUDE_CODE_OAUTH_TOKEN") or _claude_login(env):
        return True
    # On macOS the login is in the keychain, and only the account is in a file.
    return b'"oauthAccount"' in read_settings(cli_home.folder_from(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json")


def _claude_login(env: Mapping[str, str]) -> Any:
    return _at(_json(cli_home.claude_home(env).folder / ".credentials.json"), "claudeAiOauth")


def claude_login_awaits_renewal(env: Mapping[str, str]) -> bool:
    """Whether its access token has run out while it still holds the means to renew that."""
    login = _claude_login(env)
    expires_at = number(_at(login, "expiresAt"))
    return bool(_at(login, "refreshToken") and expires_at and expires_at / 1000 < time.time())


def of_codex(call: Call) -> Credential | None:
    if any(word.removeprefix("--config=").partition("=")[0] in _CODEX_ROUTES for word in call.args):
        return None
    folder = cli_home.codex_home(call.env).folder
    provider = _codex_provider(folder / "config.toml")
    if variable := _at(provider, "env_key"):
        return Credential("api_key", str(variable))
    if _at(provider, "experimental_bearer_token"):
        return Credential("api_key", "config.toml")
    if provider is not None and not _at(provider, "requires_openai_auth"):
        return None
    saved = _json(folder / "auth.json")
    has_login = bool(_at(saved, "tokens")) and _at(saved, "auth_mode") != "apikey"
    if _first_set(call.env, "CODEX_API_KEY"):
        return Credential("api_key", "CODEX_API_KEY", overrides_login=has_login)
    if has_login:
        return Credential("login")
    return Credential("api_key", "auth.json") if _at(saved, "OPENAI_API_KEY") else None


def _codex_provider(config_file: Path) -> Any:
    """The settings of the model provider that is chosen, or None for OpenAI's own."""
    content = read_settings(config_file)
    if b"model_provider" not in content:
        return None
    import tomllib

    with suppress(ValueError):
        config = tomllib.loads(content.decode())
        name = _at(config, "profiles", str(config.get("profile")), "model_provider") or config.get("model_provider")
        if name in (None, "openai"):
            return None
        return _at(config, "model_providers", str(name)) or {}
    return {}


def of_pi(call: Call, provider: str) -> Credential:
    """`provider` is the one that its stream names. pi calls none without a credential."""
    saved = _at(_json(cli_home.pi_home(call.env).folder / "auth.json"), provider, "type")
    if "--api-key" in call.args:
        return Credential("api_key", "--api-key")
    if saved == "oauth":
        return Credential("login")
    if saved:
        return Credential("api_key", "auth.json")
    if provider == "anthropic" and _first_set(call.env, "ANTHROPIC_OAUTH_TOKEN"):
        return Credential("login", "ANTHROPIC_OAUTH_TOKEN")
    if provider in _CLOUD_PROVIDERS:
        return Credential("cloud", provider)
    return Credential("login" if provider == "github-copilot" else "api_key")


def of_opencode(call: Call) -> Credential | None:
    home = cli_home.opencode_home(call.env)
    configs = [_json(call.cwd / "opencode.json"), _json(home.folder / "opencode.json")]
    model = call.model or _at(configs[0], "model") or _at(configs[1], "model")
    provider = str(model).partition("/")[0]
    saved = _at(_json(home.sessions / "auth.json"), provider, "type")
    if saved == "oauth":
        return Credential("login")
    if any(_at(config, "provider", provider, "options", "apiKey") for config in configs):
        return Credential("api_key", "opencode.json")
    if saved:
        return Credential("api_key", "auth.json")
    if provider in _CLOUD_PROVIDERS:
        return Credential("cloud", provider)
    variable = _first_set(call.env, f"{provider.upper()}_API_KEY")
    return Credential("api_key", variable) if variable else None


def of_gemini(call: Call) -> Credential | None:
    files = (call.cwd / ".gemini/settings.json", cli_home.gemini_home(call.env).folder / "settings.json")
    chosen = next(filter(None, (_at(_json(file), "security", "auth", "selectedType") for file in files)), None)
    key = _first_set(call.env, "GEMINI_API_KEY")
    if chosen == "gemini-api-key":
        return Credential("api_key", key)
    if chosen == "oauth-personal":
        return Credential("login")
    if chosen in ("vertex-ai", "compute-default-credentials", "cloud-shell"):
        return Credential("cloud", chosen)
    if _first_set(call.env, "GOOGLE_GENAI_USE_GCA"):
        return Credential("login")
    if cloud := _first_set(call.env, "GOOGLE_GENAI_USE_VERTEXAI"):
        return Credential("cloud", cloud)
    return Credential("api_key", key) if key else None


def of_copilot(call: Call) -> Credential | None:
    """A GitHub token, like a login, draws on its owner's Copilot plan."""
    if _first_set(call.env, "COPILOT_PROVIDER_BASE_URL"):
        key = _first_set(call.env, "COPILOT_PROVIDER_BEARER_TOKEN", "COPILOT_PROVIDER_API_KEY")
        return Credential("api_key", key) if key else None
    return Credential("login", _first_set(call.env, "COPILOT_GITHUB_TOKEN", "GH_TOKEN", "GITHUB_TOKEN"))


def _first_set(variables: Any, *names: str) -> str | None:
    for name in names:
        if isinstance(variables, Mapping) and variables.get(name) not in (None, "", "0", "false"):
            return name
    return None


def _json(file: Path) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(read_settings(file))
    return None


def _at(data: Any, *keys: str) -> Any:
    for key in keys:
        data = field_of(data, key)
    return data
