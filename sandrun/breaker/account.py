"""Tells one account from another by what a call is given: its keys, its login and its endpoint.

Mistaking one account for two costs a few failed calls, but mistaking two for one holds a working account back. So
anything that might choose an account is made part of its identity.
"""

import base64
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from sandrun.masking import slow_hash
from sandrun.masking.credentials import Secrecy, secrecy_of
from sandrun.providers.cli_home import CliHome

_ROUTING_VARIABLES = ("*_PROXY", "AWS_*", "AZURE_*", "CLOUD_ML_REGION", "GOOGLE_APPLICATION_CREDENTIALS")
_TEXT_FILE_ENDINGS = (".json", ".jsonc", ".toml", ".env")
_CLAUDE_ACCOUNT_KEYS = ("accountUuid", "organizationUuid", "emailAddress")
_TAG_BYTES = 16

# These patterns are compiled when they are first used, which is only after a failure.
_PER_TERMINAL_VARIABLE = r"_(SESSION_ID|THREAD_ID|SSE_PORT|PID|ENTRYPOINT)$"
_ACCESS_VARIABLE = r"(?i)(^|_)(KEY|URL|URI|BASE|HOST|PORT|ENDPOINT|PROFILE|ACCOUNT|REGION|MODEL)$"
_ACCESS_ARGUMENT = r"(?i)[\w.-]*(model|provider|profile|settings|key|url|host|endpoint)[\w.-]*(=|$)"
_ACCESS_SETTING = (
    r"(?i)env|security|profiles?|(default|model)?_?(model|providers?)|\w*base_?url|apiKeyHelper|primaryApiKey"
    r"|last_?logged_?in_?user|copilot_?tokens"
)
_REFRESH_TOKEN = r"(?i)refresh(_?token)?"
_SHORT_LIVED = r"(?i)access(_?token)?|id_?token|.*expir.*"
_ACCOUNT_ID = r"(?i)account_?id"


class Account:
    """The account that one call uses.

    The CLI's files are read at once, as a login may change during the call. They are parsed only if the identity is
    asked for, which a provider that works never needs.
    """

    def __init__(
        self,
        cli_home: CliHome | None,
        env: Mapping[str, str],
        declared_names: Collection[str],
        command: Sequence[str],
        args: Sequence[str],
    ) -> None:
        """`declared_names` are the variables that the workflow sets. Only a declared provider has a `command`."""
        self._env = env
        self._declared_names = declared_names
        self._command = command
        self._args = args
        self._variable_patterns = list(_ROUTING_VARIABLES)
        self._logins: list[bytes] = []
        self._settings: list[tuple[str, bytes]] = []
        if cli_home:
            self._variable_patterns += cli_home.variables
            self._read_files(cli_home)

    def _read_files(self, cli_home: CliHome) -> None:
        for file in (*cli_home.logins, *cli_home.settings):
            content = _read_text_file(file)
            if not content:
                continue
            if file.name == "auth.json" or file in cli_home.logins:
                self._logins.append(content)
            else:
                self._settings.append((file.suffix, content))

    @cached_property
    def identity(self) -> bytes:
        """A digest that is equal for calls of one account. It is a quick hash of secrets, so it is never stored."""
        parsed = (_access_settings(suffix, content) for suffix, content in self._settings)
        settings = [each for each in parsed if each]
        settings_text = json.dumps(settings, default=str)
        variables = {
            name: value for name, value in self._env.items() if value and self._chooses_account(name, settings_text)
        }
        logins = [_parse_login(content) for content in self._logins]
        parts = [variables, settings, logins, self._command, list(self._access_arguments())]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()

    def tag(self, salt: str) -> str:
        """Returns a name for the account that is safe to store."""
        return slow_hash(self.identity, salt.encode(errors="replace"))[:_TAG_BYTES].hex()

    def _chooses_account(self, variable: str, settings_text: str) -> bool:
        if any(fnmatchcase(variable.upper(), pattern) for pattern in self._variable_patterns):
            return not re.search(_PER_TERMINAL_VARIABLE, variable)
        # A declared provider's command may read any variable.
        may_be_read = self._command or variable in self._declared_names or variable in settings_text
        if not may_be_read:
            return False
        return secrecy_of(variable) is Secrecy.SECRET or bool(re.search(_ACCESS_VARIABLE, variable))

    def _access_arguments(self) -> Iterator[str]:
        """Yields the flags that may choose an account, and their values."""
        for before, argument in pairwise(["", *self._args]):
            follows_flag = before.startswith("-") and "=" not in before and re.match(_ACCESS_ARGUMENT, before)
            if follows_flag or re.match(_ACCESS_ARGUMENT, argument):
                yield argument


def _read_text_file(file: Path) -> bytes:
    """Returns a file's bytes, which are empty if it is missing, unreadable or not a text file, such as a database."""
    with suppress(OSError, ValueError):
        if str(file).endswith(_TEXT_FILE_ENDINGS) and os.path.isfile(file):
            return file.read_bytes()
    return b""


def _access_settings(suffix: str, content: bytes) -> Any:
    """Returns the settings that choose an account, as CLIs also keep counters and caches in the same file."""
    try:
        settings = _parse_settings(suffix, content)
        chosen = {key: value for key, value in settings.items() if re.fullmatch(_ACCESS_SETTING, key)}
        login = settings.get("oauthAccount") or {}
        return chosen | {key: login[key] for key in _CLAUDE_ACCOUNT_KEYS if key in login}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return content.decode("latin-1")


def _parse_settings(suffix: str, content: bytes) -> Any:
    if suffix == ".toml":
        import tomllib  # A run with no failure never needs it.

        return tomllib.loads(content.decode())
    return json.loads(content)


def _parse_login(content: bytes) -> Any:
    try:
        return json.loads(content, object_hook=_without_renewals)
    except (ValueError, RecursionError):
        return content.decode("latin-1")


def _without_renewals(login: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what a CLI renews by itself, as long as something remains that tells two logins apart."""

    def keys_like(pattern: str) -> list[str]:
        return [key for key, value in login.items() if value and re.fullmatch(pattern, key)]

    renewed = keys_like("last_refresh")
    refresh_tokens = keys_like(_REFRESH_TOKEN)
    if refresh_tokens:
        renewed += keys_like(_SHORT_LIVED)
        if keys_like(_ACCOUNT_ID):
            # The members of a team share its id, so the subjects of their tokens tell them apart.
            login["subjects"] = [_subject_of(login[key]) for key in sorted(renewed)]
            renewed += refresh_tokens
    return {key: value for key, value in login.items() if key not in renewed}


def _subject_of(token: Any) -> Any:
    """Returns the user that a JSON web token names, or None for any other value."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        payload = base64.urlsafe_b64decode(token.split(".")[1] + "==")
        return json.loads(payload)["sub"]
    return None
