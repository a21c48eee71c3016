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
    """Writable, so that a refreshed token is not lost."""
    variables: tuple[str, ...]
    """Glob patterns."""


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
        logins=(folder / ".credentials.json",),
        variables=("ANTHROPIC_*", "CLAUDE_*", "DISABLE_*"),
    )


def codex_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "CODEX_HOME", ".codex")
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        settings=within(folder, "config.toml AGENTS.md rules prompts"),
        logins=(folder / "auth.json",),
        variables=("OPENAI_*", "CODEX_*"),
    )


def pi_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "PI_CODING_AGENT_DIR", ".pi/agent")
    return CliHome(
        folder=folder,
        sessions=folder / "sessions",
        # A key in auth.json may be a shell command, so that is no more writable than the settings.
        settings=within(folder, "auth.json settings.json models.json mcp.json AGENTS.md extensions skills prompts bin"),
        variables=("PI_*", *MODEL_KEYS),
    )


def opencode_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "XDG_CONFIG_HOME", ".config") / "opencode"
    data = folder_from(env, "XDG_DATA_HOME", ".local/share") / "opencode"
    return CliHome(
        folder=folder,
        sessions=data,
        # A login in auth.json may name remote config to load, so that is no more writable than the settings.
        settings=(data / "auth.json", *within(folder, "opencode.json opencode.jsonc AGENTS.md agents commands skills")),
        variables=("OPENCODE_*", "XDG_CONFIG_HOME", "XDG_DATA_HOME", *MODEL_KEYS),
    )


def opencode_2_home(env: Mapping[str, str]) -> CliHome:
    """OpenCode 2 copies auth.json into its database of sessions, which a sandbox keeps with the run's record."""
    shared = opencode_home(env)
    return replace(shared, settings=tuple(file for file in shared.settings if file.name != "auth.json"))


def gemini_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "GEMINI_CLI_HOME", "") / ".gemini"
    return CliHome(
        folder=folder,
        sessions=folder / "tmp",
        settings=within(folder, "settings.json trustedFolders.json GEMINI.md .env policies commands extensions"),
        logins=within(folder, "oauth_creds.json google_accounts.json gemini-credentials.json"),
        variables=("GEMINI_*", "GOOGLE_API_KEY", "GOOGLE_GEMINI_*", "GOOGLE_GENAI_*", "GOOGLE_CLOUD_*"),
    )


def copilot_home(env: Mapping[str, str]) -> CliHome:
    folder = folder_from(env, "COPILOT_HOME", ".copilot")
    return CliHome(
        folder=folder,
        sessions=folder / "session-state",
        settings=within(folder, "config.json settings.json mcp-config.json copilot-instructions.md agents skills"),
        variables=("COPILOT_*", "GH_TOKEN", "GITHUB_TOKEN", "GH_HOST"),
    )
