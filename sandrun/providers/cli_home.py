"""A CLI's own files: where it keeps its settings, logins and sessions, and how to read them safely.

A sandboxed agent may have put links, pipes or endless files among them, so every read is limited.
"""

import json
import os
import re
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from sandrun.limits import MIB

_STRING = r'"(?:\\.|[^"\\])*"'
_COMMENT = r"//[^\n]*|/\*.*?\*/"
_LAST_COMMA = r",(?=\s*[}\]])"


class CliHome(NamedTuple):
    """What a CLI needs of the user's home and environment. A sandbox hides the rest."""

    folder: Path
    """The CLI's own folder, which it must be able to write to."""
    sessions: Path
    settings: tuple[Path, ...]
    """A sandbox gets these read-only, as they can name programs that the CLI would later run outside."""
    login_advice: str
    """How to log in so that a sandbox, which has no keyring, sees the login."""
    variables: tuple[str, ...]
    """Glob patterns for the variables that the CLI reads."""
    logins: tuple[Path, ...] = ()
    """A sandbox gets copies of these, of which only renewed tokens come back."""
    subscriptions: tuple[str, ...] = ()
    """The keys in the first login file that hold a subscription's login, whose refresh token works only once."""
    renewal_lock: Path | None = None
    """The folder that the CLI makes beside the first login file, as a lock, while it renews a subscription's tokens."""

    def subscriptions_for(self, model: str | None) -> list[str]:
        """The subscriptions that a model may use. One written as `provider/name` uses only that provider's."""
        provider, slash, _ = (model or "").partition("/")
        return [each for each in self.subscriptions if each == provider or not slash]


def folder_from(env: Mapping[str, str], variable: str, under_home: str) -> Path:
    """The folder that `variable` names, or else the one at `under_home`."""
    folder = env.get(variable) or os.path.join(env.get("HOME", "/"), under_home)
    return _as_path(folder).absolute()


@cache
def _as_path(folder: str) -> Path:
    """Expands `~` in a folder's name. The result is cached, as every agent call asks for the same few folders."""
    return Path(os.path.expanduser(folder))


def within(folder: Path, names: str) -> tuple[Path, ...]:
    """The path in `folder` of each of the space-separated `names`."""
    return tuple(folder / name for name in names.split())


def first_enabled(variables: Any, *names: str) -> str | None:
    """The first of these variables that has a value and is not switched off."""
    if not isinstance(variables, Mapping):
        return None
    for name in names:
        if variables.get(name) not in (None, False, "", "0", "false"):
            return name
    return None


@dataclass(eq=False, repr=False)
class UserSettings:
    """The variables and files by which a CLI chooses its API.

    Only the user's own settings count. A project's lie in the repository, which a sandbox can write.
    """

    env: Mapping[str, str]
    home: CliHome
    model: str | None
    read: Callable[[Path], str]
    """Gives a file's text, or nothing for one that is missing or that a sandbox could have written."""

    def text(self, name: str | Path) -> str:
        return self.read(self.home.folder / name)

    def json(self, name: str | Path) -> Any:
        return json_with_comments(self.text(name))


def json_with_comments(text: str) -> Any:
    """The value in a settings file, or None if it is not valid."""
    for not_json in (_COMMENT, _LAST_COMMA):
        text = re.sub(f"(?s)({_STRING})|{not_json}", lambda found: found[1] or "", text)
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def https(*hosts: str) -> list[str]:
    return [f"https://{host}" for host in hosts]


def read_settings(file: Path) -> bytes:
    """Reads one of the user's own files. People link those from elsewhere, so links are followed."""
    if not os.path.isfile(file):
        return b""
    target = Path(os.path.realpath(file))
    return read_part(target.parent, Path(target.name), MIB)


def read_json(file: Path) -> Any:
    """The value in one of the user's own files, or None."""
    with suppress(ValueError, RecursionError):
        return json.loads(read_settings(file))
    return None


def read_part(root: Path, file: Path, size: int, from_end: bool = False) -> bytes:
    """Reads at most `size` bytes from the start or the end of a file. No link below `root` is followed.

    The result is empty if the file cannot be read, or is not a regular one.
    """
    with suppress(OSError), opened_below(root, file) as descriptor:
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode):
            length = min(size, status.st_size)
            offset = status.st_size - length if from_end else 0
            return os.pread(descriptor, length, offset)
    return b""


def take_file(file: Path, size: int) -> bytes:
    """Removes a file, and returns at most its last `size` bytes."""
    content = read_part(file.parent, Path(file.name), size, from_end=True)
    with suppress(OSError):
        file.unlink()
    return content


def names_in(root: Path, folder: Path) -> list[str]:
    with suppress(OSError), opened_below(root, folder) as descriptor:
        return os.listdir(descriptor)
    return []


@contextmanager
def opened_below(root: Path, inside: Path) -> Iterator[int]:
    """Opens a path below `root` step by step, so that no link is followed."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in inside.parts:
            folder = descriptor
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            os.close(folder)
        yield descriptor
    finally:
        os.close(descriptor)
