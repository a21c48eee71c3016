"""The APIs of the many model makers to which pi and opencode speak: their keys, their hosts and their errors."""

import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from sandrun.errors import Fault
from sandrun.providers.cli_home import https
from sandrun.providers.parsing import (
    Wordings,
    fault_worded,
    is_spent_budget,
    renewal_fault,
    reset_in,
    table_at,
    text_at,
)

MODEL_KEYS = (
    *(f"{maker}_API_KEY" for maker in ("AI_GATEWAY", "ANTHROPIC", "AZURE_OPENAI", "CEREBRAS", "DEEPSEEK", "FIREWORKS")),
    *(f"{maker}_API_KEY" for maker in ("GEMINI", "GROQ", "MISTRAL", "OPENAI", "OPENCODE", "OPENROUTER", "XAI", "ZAI")),
    "ANTHROPIC_OAUTH_TOKEN",
)

CLOUD_PROVIDERS = ("amazon-bedrock", "google-vertex", "google-vertex-anthropic")

_HOSTS = {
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
_LOGIN_HOSTS = {
    "anthropic": "platform.claude.com",
    "github-copilot": "api.github.com api.business.githubcopilot.com api.enterprise.githubcopilot.com",
    "openai": _HOSTS["openai-codex"],
    "openai-codex": "auth.openai.com",
}
"""The hosts that a subscription reaches, beyond those that a key does."""
_ODD_KEY_NAMES = {"google": "GEMINI_API_KEY", "vercel-ai-gateway": "AI_GATEWAY_API_KEY"}

_SPENT_CREDIT = r"(?i)insufficient_quota|exceeded your current quota|credit balance is too low"
# Google words a limit per minute like spent credit, and only its details tell the two apart.
_PASSING_QUOTA = r"PerMinute|retry in [\d.]+m?s"
_WORDINGS: Wordings = {
    "rate_limit": r"rate[ _]limit|usage[ _]limit|too many requests",
    "auth": r"authentication_error|incorrect api key|invalid x-api-key|api key not valid",
    "request": r"not_found_error|does not exist or you do not have access",
    "network": r"^(connection error|fetch failed|cannot connect to api|unable to connect|request timed out)",
    "server": r"overloaded|server_error|\"api_error\"|internal ?server ?error|server had an error|service unavailable"
    r"|bad gateway|^terminated$|^stream ended without finish_reason|^loading model|headers timed out",
}


def provider_urls(chosen: str, configured: Mapping[str, str], env: Mapping[str, str], logins: Any) -> list[str]:
    """The URLs of the chosen model provider. `configured` has the user's own providers, each with its URL if any.

    If `chosen` is empty or unknown, the CLI may pick any provider that the user has set up, so all of those count.
    """
    urls = {name: https(*hosts.split()) for name, hosts in _HOSTS.items()}
    urls |= {name: [url] for name, url in configured.items() if url}
    for name, hosts in _LOGIN_HOSTS.items():
        if text_at(logins, name, "type") == "oauth":
            urls[name] += https(*hosts.split())
    domain = text_at(logins, "github-copilot", "enterpriseUrl").removeprefix("https://").rstrip("/")
    if domain:
        urls["github-copilot"] += https(f"api.{domain}", f"copilot-api.{domain}")
    if chosen in urls:
        return urls[chosen]
    set_up = []
    for name in urls:
        has_key = env.get(_ODD_KEY_NAMES.get(name, f"{name.upper()}_API_KEY"))
        if has_key or name in configured or name in table_at(logins):
            set_up += urls[name]
    return set_up


def fault_of(text: str, status: int | None = None, retry_after: float | None = None) -> Fault | None:
    """The fault of an API's error that a CLI passes on as text. `retry_after` is the API's header, in seconds."""
    fault = _kind_of(text, status)
    if fault is None or fault.kind not in ("rate_limit", "server"):
        return fault
    retry_at = None
    if fault.kind == "rate_limit":
        retry_at = reset_in(text)
    if not retry_at and retry_after:
        retry_at = time.time() + retry_after
    return Fault(fault.kind, retry_at or None)


def _kind_of(text: str, status: int | None) -> Fault | None:
    if is_spent_budget(text):
        return Fault("quota")
    if re.search(_SPENT_CREDIT, text):
        return Fault("rate_limit" if re.search(_PASSING_QUOTA, text) else "quota")
    if "API_KEY_INVALID" in text:  # Google's comes with a 400.
        return Fault("auth")
    fits = partial(re.search, flags=re.IGNORECASE)
    return renewal_fault(text) or Fault.of_status(status) or fault_worded(text, _WORDINGS, fits)
