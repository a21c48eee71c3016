"""Tells one account from another by what a call is given: its keys, its login and its endpoint.

A wrong split costs a few failed calls, and a wrong match holds a working account back. So what is in doubt counts.
"""

import base64
import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from sandrun.masking.credentials import Secrecy, secrecy_of
from sandrun.providers.cli_home import CliHome

_ROUTES = ("*_PROXY", "AWS_*", "AZURE_*", "CLOUD_ML_REGION", "GOOGLE_APPLICATION_CREDENTIALS")
# These are compiled when first used, which is only after a failure.
_OF_A_TERMINAL = r"_(SESSION_ID|THREAD_ID|SSE_PORT|PID|ENTRYPOINT)$"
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
    """Files are read at once, as a login may change during the call. All else waits until `tag` is needed."""

    def __init__(
        self,
        cli_home: CliHome | None,
        env: Mapping[str, str],
        declared_names: Collection[str],
        command: Sequence[str],
        args: Sequence[str],
    ) -> None:
        """`command` is that of a declared provider, which may read any variable."""
        self._env, self._declared_names, self._command, self._args = env, declared_names, command, args
        self._patterns = (*_ROUTES, *(cli_home.variables if cli_home else ()))
        self._logins: list[bytes] = []
        self._settings: list[tuple[str, bytes]] = []
        for file in (*cli_home.logins, *cli_home.settings) if cli_home else ():
            if file.name.endswith((".json", ".jsonc", ".toml", ".env")) and (content := _content(file)):
                if file.name == "auth.json" or (cli_home and file in cli_home.logins):
                    self._logins.append(content)
                else:
                    self._settings.append((file.suffix, content))

    @cached_property
    def identity(self) -> bytes:
        """A quick digest of secrets, so it must never be stored."""
        settings = [each for suffix, content in self._settings if (each := _access_settings(suffix, content))]
        named = json.dumps(settings, default=str)
        variables = {name: value for name, value in self._env.items() if value and self._counts(name, named)}
        parts = [variables, settings, list(map(_login, self._logins)), self._command, list(self._access_arguments())]
        return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()

    def tag(self, salt: str) -> str:
        """What may be stored: testing one guess at a key against it takes as long as a password's hash."""
        return _slow_hash(self.identity, salt)

    def _counts(self, name: str, settings: str) -> bool:
        if any(fnmatchcase(name.upper(), pattern) for pattern in self._patterns):
            return not re.search(_OF_A_TERMINAL, name)
        may_be_read = bool(self._command) or name in self._declared_names or name in settings
        return may_be_read and (secrecy_of(name) is Secrecy.SECRET or bool(re.search(_ACCESS_VARIABLE, name)))

    def _access_arguments(self) -> Iterator[str]:
        for before, argument in pairwise(["", *self._args]):
            follows_flag = before.startswith("-") and "=" not in before and re.match(_ACCESS_ARGUMENT, before)
            if follows_flag or re.match(_ACCESS_ARGUMENT, argument):
                yield argument


@lru_cache(maxsize=256)
def _slow_hash(identity: bytes, salt: str) -> str:
    return hashlib.scrypt(identity, salt=salt.encode(errors="replace"), n=2**14, r=8, p=1, dklen=16).hex()


def _content(file: Path) -> bytes:
    with suppress(OSError, ValueError):
        if file.is_file():
            return file.read_bytes()
    return b""


def _access_settings(suffix: str, content: bytes) -> Any:
    """CLIs keep counters and caches among their settings, so only the keys that choose an account count."""
    import tomllib

    try:
        settings = tomllib.loads(content.decode()) if suffix == ".toml" else json.loads(content)
        chosen = {key: value for key, value in settings.items() if re.fullmatch(_ACCESS_SETTING, key)}
        login = settings.get("oauthAccount") or {}
        return chosen | {key: login[key] for key in ("accountUuid", "organizationUuid", "emailAddress") if key in login}
    except (ValueError, TypeError, AttributeError, RecursionError):
        return content.decode("latin-1")


def _login(content: bytes) -> Any:
    try:
        return json.loads(content, object_hook=_without_renewals)
    except (ValueError, RecursionError):
        return content.decode("latin-1")


def _without_renewals(login: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what a CLI renews by itself, as long as something remains that tells two logins apart."""

    def keys(pattern: str) -> list[str]:
        return [key for key, value in login.items() if value and re.fullmatch(pattern, key)]

    renewed = keys("last_refresh")
    if refresh_tokens := keys(_REFRESH_TOKEN):
        renewed += keys(_SHORT_LIVED)
        if keys(_ACCOUNT_ID):
            # The members of a team share its id.
            login["subjects"] = [_subject(login[key]) for key in sorted(renewed)]
            renewed += refresh_tokens
    return {key: value for key, value in login.items() if key not in renewed}


def _subject(token: Any) -> Any:
    """Whose JSON web token it is, if it is one."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        return json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["sub"]
    return None
