"""Decides whether and when an agent call may start, for all the runs that share one `$SANDRUN_HOME`.

The circuit breaker holds calls back from a provider that keeps failing, and tickets enforce a workflow's `limits`.
`engine/call_admission.py` joins them to a running node.

Both keep their state in small files, so they need no server. The functions here read, write and lock those files.
Every lock is on a regular file that is open for writing, as NFS grants locks on nothing else.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, make_ignored_folder, try_lock, wait_for_lock, write_all

FOLDER = "providers"
"""The folder under `$SANDRUN_HOME` that holds these files."""


def open_private(file: Path, flags: int = 0) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, PRIVATE_FILE)


def is_locked(file: Path) -> bool:
    """Returns whether a living process holds the file's lock."""
    with suppress(FileNotFoundError), file.open("r+b", buffering=0) as opened:
        return not try_lock(opened.fileno())
    return False


@contextmanager
def exclusively(folder: Path, patience: float) -> Iterator[None]:
    """Holds the folder's lock, for a few file operations only.

    It raises TimeoutError, an OSError, if it has waited `patience` seconds, as when a suspended run has the lock.
    """
    try:
        descriptor = open_private(folder / "mutex")
    except FileNotFoundError:
        make_ignored_folder(folder.parent)
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        descriptor = open_private(folder / "mutex")
    try:
        if not wait_for_lock(descriptor, patience):
            raise TimeoutError
        yield
    finally:
        os.close(descriptor)


def read_json(file: Path) -> Any:
    """Returns None if the file is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def write_json(file: Path, value: Any) -> None:
    """Replaces the file whole, so that readers need no lock. The writer must hold the folder's lock."""
    draft = file.with_name("draft")
    descriptor = open_private(draft, os.O_TRUNC)
    try:
        write_all(descriptor, json.dumps(value).encode())
    finally:
        os.close(descriptor)
    draft.replace(file)
