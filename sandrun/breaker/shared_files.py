"""Small files that runs share. Locks are on regular files open for writing, as NFS grants them on nothing else."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sandrun.disk import PRIVATE_FILE, PRIVATE_FOLDER, make_ignored_folder, try_lock, write_all

FOLDER = "providers"
"""Under `$SANDRUN_HOME`."""


def open_private(file: Path, flags: int = 0) -> int:
    return os.open(file, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | flags, PRIVATE_FILE)


def is_locked(file: Path) -> bool:
    """Whether its holder lives."""
    with suppress(FileNotFoundError), file.open("r+b", buffering=0) as opened:
        return not try_lock(opened.fileno())
    return False


@contextmanager
def exclusively(folder: Path, patience: float) -> Iterator[None]:
    """For a few file operations. Raises TimeoutError, an OSError, if a suspended run holds the lock."""
    try:
        descriptor = open_private(folder / "mutex")
    except FileNotFoundError:
        make_ignored_folder(folder.parent)
        folder.mkdir(PRIVATE_FOLDER, exist_ok=True)
        descriptor = open_private(folder / "mutex")
    try:
        deadline = time.monotonic() + patience
        while not try_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(0.001)
        yield
    finally:
        os.close(descriptor)


def read_json(file: Path) -> Any:
    """None if it is missing or damaged."""
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def write_json(file: Path, value: Any) -> None:
    """Call it under the folder's lock. A reader needs none, as the file is replaced whole."""
    draft = file.with_name("draft")
    descriptor = open_private(draft, os.O_TRUNC)
    try:
        write_all(descriptor, json.dumps(value).encode())
    finally:
        os.close(descriptor)
    draft.replace(file)
