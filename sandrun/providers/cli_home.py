"""Where a CLI keeps its settings, logins and sessions."""

import os
from collections.abc import Mapping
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
