"""Digests of values, by which two attempts tell whether they have the same one."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

from sandrun.masking import Masker, is_rotatable
from sandrun.text import to_bytes

# A CI job that is run again gets these folders and files under other names.
_RUNNER_PATHS = (
    *(f"GITHUB_{name}" for name in ("OUTPUT", "ENV", "PATH", "STEP_SUMMARY", "STATE", "EVENT_PATH", "WORKSPACE")),
    *("RUNNER_TEMP", "RUNNER_WORKSPACE", "RUNNER_TOOL_CACHE", "CI_PROJECT_DIR", "CI_BUILDS_DIR", "WORKSPACE_TMP"),
    *("BUILDKITE_BUILD_CHECKOUT_PATH", "CIRCLE_WORKING_DIRECTORY", "AGENT_TEMPDIRECTORY", "BUILD_SOURCESDIRECTORY"),
)
# The shell or sandrun sets these for each command, or they name a passing place.
_PASSING = {"_", "PWD", "OLDPWD", "SHLVL", "TMPDIR", "SSH_AUTH_SOCK", "SANDRUN_ARTIFACTS", *_RUNNER_PATHS}


@cache
def counts_by_value(variable: str) -> bool:
    """False for a password, token or API key, so that rotating one repeats nothing, and for a passing path."""
    return not (variable in _PASSING or is_rotatable(variable))


def path_roles(checkout: str, store: str, env: Mapping[str, str]) -> dict[str, str]:
    runner = {env[name]: name for name in _RUNNER_PATHS if env.get(name, "").startswith("/")}
    return {path.rstrip("/"): role for path, role in {**runner, store: "store", checkout: "checkout"}.items()}


def path_pattern(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Finds these absolute paths in text or in JSON, but not as a part of another path or name.

    The slash comes before the look behind, so that the search can skip from one slash to the next.
    """
    longest_first = b"|".join(re.escape(path[1:]) for path in sorted(paths, key=len, reverse=True))
    return re.compile(rb"/(?:(?<=\\n/)|(?<![\w./-]/))(?:%s)(?![\w.-])" % longest_first)


class Digests:
    """A value counts by its real content, secret or not, but for two things.

    A known path counts by its role. A secret goes in through scrypt, so that a stored digest is no cheap test of a
    guess at it; or not at all, if it is named as a password, token or API key.
    """

    def __init__(self, masker: Masker, salt: str, roles: Mapping[str, str]) -> None:
        self._masker, self._salt = masker, to_bytes(salt)
        self._roles = {json.dumps(path)[1:-1].encode(): f"<{role}>".encode() for path, role in roles.items() if path}

    def of(self, value: Any) -> str:
        return self.of_masked([json.dumps(self._masker.mask(value))])

    def of_masked(self, json_chunks: Iterable[str]) -> str:
        """Raises MissingSecret."""
        secrets: dict[bytes, int] = {}

        def stand_in(label: str, secret: bytes) -> bytes:
            is_login = is_rotatable(label.rpartition(".")[2])
            return b"<login>" if is_login else b"<secret %d>" % secrets.setdefault(secret, len(secrets))

        summed = hashlib.sha256()
        for chunk in json_chunks:
            summed.update(self._with_roles(self._masker.rewrite_masks(to_bytes(chunk), stand_in)))
        if secrets:
            summed.update(_slow_hash(b"\0".join(secrets), self._salt))
        return summed.hexdigest()

    def _with_roles(self, text: bytes) -> bytes:
        if not any(path in text for path in self._roles):
            return text
        return path_pattern(self._roles).sub(lambda path: self._roles[path[0]], text)


@cache
def _slow_hash(secrets: bytes, salt: bytes) -> bytes:
    return hashlib.scrypt(secrets, salt=salt, n=2**14, r=8, p=1)
