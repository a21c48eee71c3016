"""Where a CLI keeps its settings, logins and sessions."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

from sandrun.light_dataclasses import keyword_dataclass


@keyword_dataclass
class CliHome:
    """What a CLI needs of the user's home and environment. A sandbox hides the rest."""

    folder: Path
    """Its own folder, which it must be able to write to."""
    sessions: Path
    settings: tuple[Path, ...]
    """Read-only, as they can name programs that the CLI would later run outside."""
    logins: tuple[Path, ...] = ()
    """A sandbox gets copies, of which only renewed tokens come back."""
    subscriptions: tuple[str, ...] = ()
    """The entries of the first login file whose refresh tokens work only once."""
    renewal_lock: Path | None = None
    """The folder that the CLI makes beside that file while it renews them."""
    login_advice: str
    """How to log in so that a sandbox, which has no keyring, sees it."""
    variables: tuple[str, ...]
    """Glob patterns."""

    def subscriptions_for(self, model: str | None) -> list[str]:
        """A model that is written as `provider/name` uses only that provider's."""
        provider, slash, _ = (model or "").partition("/")
        return [each for each in self.subscriptions if each == provider or not slash]


MODEL_KEYS = (
    *(f"{maker}_API_KEY" for maker in ("AI_GATEWAY", "ANTHROPIC", "AZURE_OPENAI", "CEREBRAS", "DEEPSEEK", "FIREWORKS")),
    *(f"{maker}_API_KEY" for maker in ("GEMINI", "GROQ", "MISTRAL", "OPENAI", "OPENCODE", "OPENROUTER", "XAI", "ZAI")),
    "ANTHROPIC_OAUTH_TOKEN",
)
"""For the CLIs that speak to many makers' models."""


def folder_from(env: Mapping[str, str], variable: str, under_home: str) -> Path:
    """The folder that `variable` names, or else the one at `under_home`."""
    return _folder(env.get(variable) or os.path.join(env.get("HOME", "/"), under_home))


@cache
def _folder(spelled: str) -> Path:
    return Path(os.path.expanduser(spelled)).absolute()


@cache  # Each call asks for the same few, and making them is a twentieth of its cost.
def within(folder: Path, names: str) -> tuple[Path, ...]:
    return tuple(folder / name for name in names.split())


def claude_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "CLAUDE_CONFIG_DIR", ".claude")
    account = folder_from(env, "CLAUDE_CONFIG_DIR", "") / ".claude.json"
    return CliHome(
        folder=folder,
        sessions=folder / "projects",
        settings=(account, *within(folder, "settings.json CLAUDE.md agents commands skills rules plugins hooks")),
        logins=within(folder, ".credentials.json"),
        subscriptions=("claudeAiOauth",),
        renewal_lock=within(folder, ".oauth_refresh.lock")[0],
        login_advice="run `claude setup-token`, and export its token as CLAUDE_CODE_OAUTH_TOKEN",
        variables=("ANTHROPIC_*", "CLAUDE_*", "DISABLE_*"),
    )


def codex_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "CODEX_HOME", ".codex")
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "config.toml AGENTS.md rules prompts"),
        logins=within(folder, "auth.json"),
        subscriptions=("tokens",),
        login_advice='set `cli_auth_credentials_store = "file"` in its config.toml, and run `codex login`',
        variables=("OPENAI_*", "CODEX_*"),
    )


def pi_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "PI_CODING_AGENT_DIR", ".pi/agent")
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "settings.json models.json mcp.json AGENTS.md extensions skills prompts bin"),
        logins=within(folder, "auth.json"),
        subscriptions=("anthropic", "openai-codex"),
        renewal_lock=within(folder, "auth.json.lock")[0],
        login_advice="use `/login` in pi",
        variables=("PI_*", *MODEL_KEYS),
    )


def opencode_home(env: Mapping[str, str]) -> CliHome:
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


def opencode_2_home(env: Mapping[str, str]) -> CliHome:
    """OpenCode 2 copies auth.json into its database of sessions, which a sandbox keeps with the run's record."""
    advice = "OpenCode 2 keeps its logins among your sessions, so export an API key, such as OPENCODE_API_KEY"
    return replace(opencode_home(env), logins=(), subscriptions=(), login_advice=advice)


def gemini_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "GEMINI_CLI_HOME", "") / ".gemini"
    return CliHome(
        folder=folder,
        sessions=folder / "tmp",
        settings=within(folder, "settings.json trustedFolders.json GEMINI.md .env policies commands extensions"),
        logins=within(folder, "oauth_creds.json google_accounts.json gemini-credentials.json"),
        login_advice="export GEMINI_API_KEY, or put it in ~/.gemini/.env",
        variables=("GEMINI_*", "GOOGLE_API_KEY", "GOOGLE_GEMINI_*", "GOOGLE_GENAI_*", "GOOGLE_CLOUD_*"),
    )


def copilot_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "COPILOT_HOME", ".copilot")
    return CliHome(
        folder=folder,
        sessions=folder / "session-state",
        settings=within(folder, "config.json settings.json mcp-config.json copilot-instructions.md agents skills"),
        login_advice="export a token as COPILOT_GITHUB_TOKEN, such as the one that `gh auth token` prints",
        variables=("COPILOT_*", "GH_TOKEN", "GITHUB_TOKEN", "GH_HOST"),
    )
