"""Refuses to export work that holds a known secret.

Masking would alter the run's work, and leaving a file behind would lose a part of that work.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from sandrun import limits
from sandrun.errors import RecordAccessError
from sandrun.masking import Masker
from sandrun.text import some

_OVERLAP_BYTES = 64 * 1024


def refuse_secrets_in_files(files: Mapping[str, Path], masker: Masker) -> None:
    """Searches the files, and the names that they have in the archive."""
    found = [str(file) for name, file in files.items() if names_secret(name, masker) or _holds_secret(file, masker)]
    if found:
        _refuse(some(found), "take it out, or have git ignore such a file")


def refuse_secrets_in_commits(added_text: list[tuple[str, bytes]], masker: Masker) -> None:
    for commit, added in added_text:
        if masker.holds_secret(added):
            _refuse(f"the commit {commit}", "take it out of the branch's history")


def refuse_secrets_in_lfs_objects(objects: Mapping[str, Path], masker: Masker) -> None:
    for name, file in objects.items():
        if _holds_secret(file, masker):
            _refuse(f"the LFS object {name[:10]}", "take its file out of the branch's history")


def names_secret(path: str | Path, masker: Masker) -> bool:
    return masker.holds_secret(os.fsencode(path))


def _holds_secret(file: Path, masker: Masker) -> bool:
    if file.is_symlink():
        return names_secret(file.readlink(), masker)
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        earlier = b""
        while chunk := opened.read(limits.MIB):
            if masker.holds_secret(earlier + chunk):
                return True
            earlier = chunk[-_OVERLAP_BYTES:]
    return False


def _refuse(place: str, fix: str) -> NoReturn:
    otherwise = "if it is no secret, list its variable under `not_secrets`"
    raise RecordAccessError(f"the run cannot be exported, as there is a secret in {place}; {fix}; {otherwise}")
