"""Writes and reads the zip file. Its index gives every name and size, so all is checked before anything is unpacked.

Names are percent-encoded where they are not ASCII. A member's comment is its modification time in nanoseconds, by
which a resume recognises a file that is huge or holds a secret.
"""

import io
import os
import re
import shutil
import stat
import string
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote_to_bytes
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from sandrun import limits
from sandrun.archive.manifest import (
    PATH_BYTES,
    Manifest,
    folders_above,
    is_inside,
    link_stays_inside,
    moves_with_record,
    parse_manifest,
    refuse,
    refuse_if,
)
from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import RecordAccessError

MANIFEST = "manifest.json"
BUNDLE = "commits.bundle"
LFS = "lfs"

_BESIDE_THE_PARTS = re.compile(rf"{re.escape(MANIFEST)}|{re.escape(BUNDLE)}|{LFS}/[0-9a-f]{{64}}")
_IN_A_PART = re.compile(r"(record|artifacts|sessions|trees/\d+)/(.+)", re.DOTALL)
_NOT_ENCODED = string.punctuation.replace("%", "").replace("\\", "") + " "
_ENTRY_BYTES = 66
"""The room that a member takes in the index, beside its name."""
_FIRST_HEADER_BYTES = 30


def _past_a_limit(files: int = 0, size: int = 0, index: int = 0) -> str | None:
    """Says which limit an archive exceeds. `size` is the bytes of its unpacked files, `index` those of their list."""
    if files > limits.ARCHIVE_FILES:
        return f"it has more than {limits.ARCHIVE_FILES:,} files"
    if size > limits.ARCHIVE_BYTES:
        return f"it unpacks to more than {limits.in_mib(limits.ARCHIVE_BYTES)}"
    if index > limits.ARCHIVE_INDEX_BYTES:
        return f"its list of files is larger than {limits.in_mib(limits.ARCHIVE_INDEX_BYTES)}"
    return None


def _past_a_limit_on_folders(names: Iterable[str]) -> str | None:
    """Says which limit on depth or count the folders in these names exceed. Each folder takes room on the disk."""
    folders: set[str] = set()
    for name in names:
        if name.count("/") > limits.ARCHIVE_DEPTH:
            return f"{name[:200]!a} lies more than {limits.ARCHIVE_DEPTH} folders deep"
        folder = name.rpartition("/")[0]
        while folder and folder not in folders:
            folders.add(folder)
            folder = folder.rpartition("/")[0]
        if len(folders) > limits.ARCHIVE_FILES:
            return f"it has more than {limits.ARCHIVE_FILES:,} folders"
    return None


def write_archive(target: IO[bytes], manifest: Manifest, files: dict[str, Path]) -> None:
    """Writes `files`, whose keys are their names in the archive. A folder is written without what it holds."""
    manifest_bytes = manifest.encode()
    stats = {name: file.lstat() for name, file in files.items()}
    size = len(manifest_bytes) + sum(about.st_size for about in stats.values())
    index = sum(len(_encoded(name)) + _ENTRY_BYTES for name in (MANIFEST, *files))
    fault = _past_a_limit(files=len(files) + 1, size=size, index=max(index, len(manifest_bytes)))
    if fault:
        largest = max(files, key=lambda name: stats[name].st_size)
        raise RecordAccessError(f"the run cannot be exported, as {fault}; its largest file is {files[largest]}")
    fault = _past_a_limit_on_folders(files)
    if fault:
        raise RecordAccessError(f"the run cannot be exported, as {fault}")
    with ZipFile(target, "w", ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, manifest_bytes)
        for name, file in files.items():
            _write_member(archive, name, file, stats[name])


def _encoded(name: str) -> str:
    return quote(os.fsencode(name), _NOT_ENCODED)


def _write_member(archive: ZipFile, name: str, file: Path, about: os.stat_result) -> None:
    member = ZipInfo(_encoded(name))
    member.external_attr = about.st_mode << 16
    member.comment = b"%d" % about.st_mtime_ns
    if stat.S_ISREG(about.st_mode):
        member.file_size = about.st_size
        member.compress_type = ZIP_STORED if name == BUNDLE else ZIP_DEFLATED  # git has compressed the bundle.
        with file.open("rb") as source, archive.open(member, "w") as packed:
            shutil.copyfileobj(source, packed, limits.MIB)
    elif stat.S_ISLNK(about.st_mode):
        archive.writestr(member, os.fsencode(os.readlink(file)))
    else:
        member.filename += "/"
        archive.writestr(member, b"")


def begins_like_an_archive(file: Path) -> bool:
    """Returns whether a file is a zip file whose first member is a manifest. That name follows the first header."""
    with file.open("rb") as opened:
        start = opened.read(_FIRST_HEADER_BYTES + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


class _BoundedFile(io.FileIO):
    """Refuses a huge read, as `zipfile` reads the whole index in one call, whatever size the archive claims for it."""

    def read(self, size: int | None = -1, /) -> bytes:
        refuse_if(_past_a_limit(index=size or 0))
        return super().read(size)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (BadZipFile, EOFError, ValueError, OverflowError, RuntimeError, zlib.error, struct.error) as error:
        refuse(f"it is damaged, or `sandrun export` did not write it ({ascii(str(error))[1:-1][:200]})")


@contextmanager
def open_archive(file: Path) -> Iterator["Archive"]:
    """Opens an archive and checks its index and manifest, or raises RecordAccessError."""
    if not stat.S_ISREG(file.stat().st_mode):
        refuse(f"{file} is no regular file")
    with _BoundedFile(str(file)) as opened:
        with _refusing_damage():
            archive = Archive(ZipFile(opened))
        yield archive


class Archive:
    """An open archive whose names, links and sizes have been checked."""

    def __init__(self, zipped: ZipFile) -> None:
        self._zipped = zipped
        listed = zipped.infolist()
        self.size = sum(member.file_size for member in listed)
        refuse_if(_past_a_limit(files=len(listed), size=self.size))
        self._members = {os.fsdecode(unquote_to_bytes(each.filename)).removesuffix("/"): each for each in listed}
        if len(self._members) < len(listed):
            refuse("it holds a file twice")
        refuse_if(_past_a_limit_on_folders(self._members))
        for name, member in self._members.items():
            self._check(name, member)
        if MANIFEST not in self._members or "record/events.jsonl" not in self._members:
            refuse("it holds no run")
        if self._members[MANIFEST].file_size > limits.ARCHIVE_INDEX_BYTES:
            refuse(f"its manifest is larger than {limits.in_mib(limits.ARCHIVE_INDEX_BYTES)}")
        self.manifest = parse_manifest(self._read(self._members[MANIFEST]))

    def _read(self, member: ZipInfo) -> bytes:
        """Reads a member, but not past the size that it claims to have."""
        with self._zipped.open(member) as packed:
            return packed.read(member.file_size + 1)

    def _check(self, name: str, member: ZipInfo) -> None:
        shown = ascii(name[:200])
        if not is_inside(name):
            refuse(f"the path {shown} leaves its folder or reaches into .git")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or not 0 <= member.header_offset < 2**40:
            refuse(f"{shown} is damaged")
        if any(above in self._members for above in folders_above(name)):
            refuse(f"the path {shown} leads through a link or a file")

        part, path = _split_name(name)
        if not _belongs_to_a_run(part, path):
            refuse(f"{shown} is no part of a run")
        kind = stat.S_IFMT(_mode_of(member))
        is_artifact_folder = kind == stat.S_IFDIR and part == "artifacts"
        if kind == stat.S_IFLNK:
            may_link = part not in ("", "record", "sessions") and member.file_size < PATH_BYTES
            if not (may_link and link_stays_inside(path, os.fsdecode(self._read(member)))):
                refuse(f"the link {shown} leaves its folder or reaches into .git")
        elif kind not in (0, stat.S_IFREG) and not is_artifact_folder:
            refuse(f"{shown} is no regular file")

    def grow(self, more: int) -> None:
        """Counts toward the size limit the bytes that are added when paths are rewritten for this machine."""
        self.size += more
        fault = _past_a_limit(size=self.size)
        if fault:
            refuse(f"{fault} with the paths of this checkout and store in it")

    def paths_in(self, part: str) -> list[str]:
        return [name.removeprefix(f"{part}/") for name in self._members if name.startswith(f"{part}/")]

    def unpack(self, folder: Path) -> None:
        """Unpacks all into an empty folder.

        Links come last, so that nothing is written through one, even where the file system ignores the case of names.
        """
        if self.size > shutil.disk_usage(folder).free:
            refuse(f"it unpacks to {limits.in_mib(self.size)}, for which {folder.parent} has no room")
        with _refusing_damage():
            for name in self._members:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            for name, member in sorted(self._members.items(), key=lambda each: _is_link(each[1])):
                self._unpack(member, folder / name)

    def _unpack(self, member: ZipInfo, path: Path) -> None:
        mode = _mode_of(member)
        if stat.S_ISDIR(mode):
            path.mkdir(PRIVATE_FOLDER)
        elif _is_link(member):
            path.symlink_to(os.fsdecode(self._read(member)))
        else:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o600)
            with open(descriptor, "wb") as target, self._zipped.open(member) as packed:
                shutil.copyfileobj(packed, target, limits.MIB)
        if member.comment:
            modified = int(member.comment)
            os.utime(path, ns=(modified, modified), follow_symlinks=False)


def _split_name(name: str) -> tuple[str, str]:
    """Returns a member's part, such as `record` or `trees/0`, and its path there.

    The part is empty for a member outside the parts, such as the manifest.
    """
    match = _IN_A_PART.fullmatch(name)
    if match:
        return match[1], match[2]
    return "", name


def _belongs_to_a_run(part: str, path: str) -> bool:
    if part == "record":
        return moves_with_record(path)
    return bool(part or _BESIDE_THE_PARTS.fullmatch(path))


def _mode_of(member: ZipInfo) -> int:
    return member.external_attr >> 16


def _is_link(member: ZipInfo) -> bool:
    return stat.S_ISLNK(_mode_of(member))
