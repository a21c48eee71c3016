"""The URLs at which each CLI reaches its model: those that the user's variables and settings give, else its maker's.

A subscription's login adds the hosts at which it is renewed.

Only the user's own settings count. A project's lie in the repository, which a sandbox can write.
"""

import json
import re
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sandrun.light_dataclasses import light_dataclass
from sandrun.providers.cli_home import CliHome

_MAKERS = {
    "anthropic": "api.anthropic.com",
    "cerebras": "api.cerebras.ai",
    "deepseek": "api.deepseek.com",
    "fireworks": "api.fireworks.ai",
    "github-copilot": "api.githubcopilot.com api.individual.githubcopilot.com",
    "google": "generativelanguage.googleapis.com",
    "groq": "api.groq.com",
    "mistral": "api.mistral.ai",
    "openai": "api.openai.com",
    "openai-codex": "chatgpt.com auth.openai.com",
    "opencode": "opencode.ai",
    "openrouter": "openrouter.ai",
    "vercel-ai-gateway": "ai-gateway.vercel.sh",
    "xai": "api.x.ai",
    "zai": "api.z.ai",
}
_OF_A_LOGIN = {
    "anthropic": "platform.claude.com",
    "github-copilot": "api.github.com api.business.githubcopilot.com api.enterprise.githubcopilot.com",
    "openai": _MAKERS["openai-codex"],
    "openai-codex": "auth.openai.com",
}
"""What a subscription with each of pi's and opencode's providers reaches, beyond what a key does."""
_KEYS = {"google": "GEMINI_API_KEY", "vercel-ai-gateway": "AI_GATEWAY_API_KEY"}
_COMMENT_OR_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/|,(?=\s*[}\]])', re.DOTALL)


@light_dataclass
class UserSettings:
    env: Mapping[str, str]
    home: CliHome
    model: str | None
    read: Callable[[Path], str]
    """Gives nothing for a file that is missing, or that a sandbox could have written."""

    def load(self, name: str | Path) -> Any:
        text = self.read(self.home.folder / name)
        with suppress(ValueError):
            return tomllib.loads(text) if str(name).endswith(".toml") else _json_with_comments(text)
        return {}


def api_urls(program: str, settings: UserSettings) -> list[str]:
    return _BY_PROGRAM[program](settings)


def _claude(settings: UserSettings) -> list[str]:
    url = _text(settings.load("settings.json"), "env", "ANTHROPIC_BASE_URL") or settings.env.get("ANTHROPIC_BASE_URL")
    if not url:
        return _https("api.anthropic.com platform.claude.com")
    has_login = _text(settings.load(".credentials.json"), "claudeAiOauth", "refreshToken")
    return [url, *_https("platform.claude.com" if has_login else "")]


def _codex(settings: UserSettings) -> list[str]:
    config = settings.load("config.toml")
    name = _text(config, "profiles", _text(config, "profile"), "model_provider") or _text(config, "model_provider")
    url = _text(config, "model_providers", name, "base_url") or _text(config, "openai_base_url")
    url = url or settings.env.get("OPENAI_BASE_URL", "")
    if not url:
        return _https(f"{_MAKERS['openai']} {_MAKERS['openai-codex']}")
    has_login = _text(settings.load("auth.json"), "tokens", "refresh_token")
    return [url, *_https("auth.openai.com" if has_login else "")]


def _gemini(settings: UserSettings) -> list[str]:
    name = "GOOGLE_GEMINI_BASE_URL"
    in_file = re.search(rf"^(?:export )?{name}=[\"']?([^\s\"']+)", settings.read(settings.home.folder / ".env"), re.M)
    url = settings.env.get(name) or settings.env.get("GOOGLE_VERTEX_BASE_URL") or (in_file and in_file[1])
    of_login = _https("cloudcode-pa.googleapis.com oauth2.googleapis.com")
    if not url:
        return [*_https(_MAKERS["google"]), *of_login]
    return [url, *of_login] if _text(settings.load("oauth_creds.json"), "refresh_token") else [url]


def _copilot(settings: UserSettings) -> list[str]:
    if url := settings.env.get("COPILOT_PROVIDER_BASE_URL"):
        return [url]
    host = (settings.env.get("COPILOT_GH_HOST") or settings.env.get("GH_HOST", "")).removeprefix("https://").rstrip("/")
    if host and host != "github.com":
        return _https(f"{host} api.{host} copilot-api.{host}")
    plans = (f"api.{plan}githubcopilot.com" for plan in ("", "individual.", "business.", "enterprise."))
    return _https(" ".join(["api.github.com", *plans]))


def _pi(settings: UserSettings) -> list[str]:
    own = {name: _text(each, "baseUrl") for name, each in _table(settings.load("models.json"), "providers").items()}
    default = _text(settings.load("settings.json"), "defaultProvider")
    # A bare model's name is looked for among all providers.
    chosen = settings.model.partition("/")[0] if settings.model else default
    return _of_provider(chosen, own, settings, settings.load("auth.json"))


def _opencode(settings: UserSettings) -> list[str]:
    files = ["opencode.json", "opencode.jsonc", *filter(None, [settings.env.get("OPENCODE_CONFIG")])]
    configs = list(map(settings.load, files))
    with suppress(ValueError):
        configs.append(_json_with_comments(settings.env.get("OPENCODE_CONFIG_CONTENT", "")))
    own, default = {}, ""
    for config in configs:
        default = _text(config, "model") or default
        for name, each in (_table(config, "provider") | _table(config, "providers")).items():
            if url := _text(each, "options", "baseURL") or _text(each, "settings", "baseURL"):
                own[name] = re.sub(r"\{env:(\w+)\}", lambda found: settings.env.get(found[1], ""), url)
    chosen = (settings.model or default).partition("/")[0]
    logins = settings.load(settings.home.sessions / "auth.json")
    return _of_provider(chosen, own, settings, logins) or _https(_MAKERS["opencode"])


def _of_provider(chosen: str, own: Mapping[str, str], settings: UserSettings, logins: Any) -> list[str]:
    """Where none that is known is chosen, the CLI picks among those that the user has set up."""
    known = {name: _https(hosts) for name, hosts in _MAKERS.items()} | {name: [url] for name, url in own.items() if url}
    for name, hosts in _OF_A_LOGIN.items():
        if _text(logins, name, "type") == "oauth":
            known[name] = [*known[name], *_https(hosts)]
    if domain := _text(logins, "github-copilot", "enterpriseUrl").removeprefix("https://").rstrip("/"):
        known["github-copilot"] = [*known["github-copilot"], *_https(f"api.{domain} copilot-api.{domain}")]
    if chosen in known:
        return known[chosen]
    with_key = {name for name in known if settings.env.get(_KEYS.get(name, f"{name.upper()}_API_KEY"))}
    return [url for name in known if name in {*own, *with_key, *_table(logins)} for url in known[name]]


def _https(hosts: str) -> list[str]:
    return [f"https://{host}" for host in hosts.split()]


def _json_with_comments(text: str) -> Any:
    return json.loads(_COMMENT_OR_LAST_COMMA.sub(lambda found: found[1] or "", text))


def _table(data: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, dict) else None
    return data if isinstance(data, dict) else {}


def _text(data: Any, *keys: str) -> str:
    value = _table(data, *keys[:-1]).get(keys[-1])
    return value if isinstance(value, str) else ""


_BY_PROGRAM = {
    "claude": _claude,
    "codex": _codex,
    "pi": _pi,
    "opencode": _opencode,
    "gemini": _gemini,
    "copilot": _copilot,
}
