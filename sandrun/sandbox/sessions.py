"""Masked copies of the sessions that sandboxed CLIs keep in a run's store. An export carries these copies.

A session holds all that its agent was told and all that its tools printed. The CLI needs it as it is, so it is not
masked in place. Nor can an export mask it, as only the attempt knew the secret inputs, the secrets that nodes made, and
the login's tokens of that time. So the lines that a call has added are masked when the call ends.
"""

import json
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from sandrun import limits
from sandrun.logins.tokens import read_login, secrets_in
from sandrun.masking import Masker
from sandrun.providers.cli_home import opened_below
from sandrun.providers.registry import CLIS

MOVABLE = ("claude", "codex")
"""The CLIs that can find a session again in another folder. Others keep logins there, or tie it to its folder."""

_COPIES = "masked"


def is_movable(path: str) -> bool:
    """Tells whether `path`, relative to the run's folder of sessions, is a session file of a `MOVABLE` CLI."""
    return path.partition("/")[0] in MOVABLE and path.endswith(".jsonl")


def masked_copy_of(sessions: Path, path: str) -> Path:
    """Returns where the masked copy of the session file at `path` is kept. No sandbox sees that place."""
    return sessions / _COPIES / path


def add_logins(masker: Masker, env: Mapping[str, str]) -> None:
    """Gives the masker the present login tokens of the `MOVABLE` CLIs. It is for `export` and `attach`."""
    for cli in MOVABLE:
        cli_home = CLIS[cli].cli_home
        assert cli_home
        for file in cli_home(env).logins:
            masker.add_found(("login.token", secret) for secret in secrets_in(read_login(file)))


def update_masked_copies(sessions: Path, cli: str, session_id: str, masker: Masker) -> None:
    """Adds a session's new lines to its copies. The CLIs only ever append, and name the files after the session."""
    if cli not in MOVABLE:
        return
    for folder, _, names in os.walk(sessions / cli):
        for name in names:
            if session_id in f"{folder}/{name}" and name.endswith(".jsonl"):
                path = os.path.relpath(f"{folder}/{name}", sessions)
                append_masked(sessions, path, masked_copy_of(sessions, path), masker)


def append_masked(folder: Path, path: str, copy: Path, masker: Masker) -> None:
    """Appends to `copy` those lines of the file at `path` in `folder` that it does not have yet."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    with copy.open("a+b") as target:
        target.seek(0)
        sizes = [len(line) for line in target if line.endswith(b"\n")]
        target.truncate(sum(sizes))  # A line that was unfinished is copied anew.
        for line in islice(_lines_of(folder, path), len(sizes), None):
            target.write(_masked(line, masker))


def _lines_of(folder: Path, path: str) -> Iterator[bytes]:
    """Yields a session file's lines. It stops at a link, a pipe or an endless line, which a sandbox may have made."""
    with suppress(OSError), opened_below(folder, Path(path)) as descriptor:
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            with open(descriptor, "rb", closefd=False) as file:
                while 0 < len(line := file.readline(limits.LINE_BYTES)) < limits.LINE_BYTES:
                    yield line


def _masked(line: bytes, masker: Masker) -> bytes:
    """Masks the values and not the bytes, so that the line stays JSON which the CLI can read."""
    if not masker.holds_secret(line):
        return line
    try:
        return json.dumps(masker.mask(json.loads(line)), separators=(",", ":")).encode() + b"\n"
    except (ValueError, RecursionError):
        return masker.mask_bytes(line)
