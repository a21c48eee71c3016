"""The zip file. Its index gives each name and size, so all is judged before anything is unpacked.

Names are percent-encoded where they are not ASCII. A member's comment is its time in nanoseconds, by which a resume
knows a file that is huge or holds a secret.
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
from sandrun.archive.manifest import Manifest, parse_manifest
from sandrun.archive.paths import PATH_BYTES, folders_above, is_inside, link_stays_inside, moves_with_record, refuse
from sandrun.disk import PRIVATE_FOLDER
from sandrun.errors import RecordAccessError

MANIFEST, BUNDLE, LFS = "manifest.json", "commits.bundle", "lfs"
_BESIDE_THE_PARTS = re.compile(rf"{re.escape(MANIFEST)}|{re.escape(BUNDLE)}|{LFS}/[0-9a-f]{{64}}")
_IN_A_PART = re.compile(r"(record|artifacts|sessions|trees/\d+)/(.+)", re.DOTALL)
_AS_THEY_ARE = string.punctuation.replace("%", "").replace("\\", "") + " "
_ENTRY_BYTES = 66
"""What the index takes for a member, beside its name."""


def _past_a_limit(files: int, size: int, index: int) -> str | None:
    if files > limits.ARCHIVE_FILES:
        return f"it has more than {limits.ARCHIVE_FILES:,} files"
    if size > limits.ARCHIVE_BYTES:
        return f"it unpacks to more than {limits.in_mib(limits.ARCHIVE_BYTES)}"
    if index > limits.ARCHIVE_INDEX_BYTES:
        return f"its list of files is larger than {limits.in_mib(limits.ARCHIVE_INDEX_BYTES)}"
    return None


def _past_a_limit_on_folders(names: Iterable[str]) -> str | None:
    """Those that the names only imply count too, as each takes room on the disk."""
    folders: set[str] = set()
    for name in names:
        if name.count("/") > limits.ARCHIVE_DEPTH:
            return f"{name[:200]!a} lies more than {limits.ARCHIVE_DEPTH} folders deep"
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
        if len(folders) > limits.ARCHIVE_FILES:
            return f"it has more than {limits.ARCHIVE_FILES:,} folders"
    return None


def write_archive(target: IO[bytes], manifest: Manifest, files: dict[str, Path]) -> None:
    """`files` are by their names in the archive. One that is a folder stands for itself alone."""
    described, abouts = manifest.encode(), {name: file.lstat() for name, file in files.items()}
    spelled = {name: quote(os.fsencode(name), _AS_THEY_ARE) for name in files}
    size = len(described) + sum(about.st_size for about in abouts.values())
    index = max(len(described), sum(len(name) + _ENTRY_BYTES for name in (MANIFEST, *spelled.values())))
    if fault := _past_a_limit(len(files) + 1, size, index):
        largest = files[max(files, key=lambda name: abouts[name].st_size)]
        raise RecordAccessError(f"the run cannot be exported, as {fault}; its largest file is {largest}")
    if fault := _past_a_limit_on_folders(files):
        raise RecordAccessError(f"the run cannot be exported, as {fault}")
    with ZipFile(target, "w", ZIP_DEFLATED) as archive:
        archive.writestr(MANIFEST, described)
        for name, about in abouts.items():
            member = ZipInfo(spelled[name] + "/" * stat.S_ISDIR(about.st_mode))
            member.external_attr, member.comment = about.st_mode << 16, b"%d" % about.st_mtime_ns
            if stat.S_ISREG(about.st_mode):
                member.compress_type, member.file_size = ZIP_STORED if name == BUNDLE else ZIP_DEFLATED, about.st_size
                with files[name].open("rb") as source, archive.open(member, "w") as packed:
                    shutil.copyfileobj(source, packed, limits.MIB)
            else:
                archive.writestr(member, os.fsencode(os.readlink(files[name])) if stat.S_ISLNK(about.st_mode) else b"")


def begins_like_an_archive(file: Path) -> bool:
    """A zip file begins with 30 bytes about its first member, and then that one's name."""
    with file.open("rb") as opened:
        start = opened.read(30 + len(MANIFEST))
    return start.startswith(b"PK") and start.endswith(MANIFEST.encode())


class _BoundedFile(io.FileIO):
    def read(self, size: int | None = -1, /) -> bytes:
        """zipfile reads the whole index in one call, whatever size it claims."""
        if fault := _past_a_limit(0, 0, size or 0):
            refuse(fault)
        return super().read(size)


@contextmanager
def _damage_refused() -> Iterator[None]:
    try:
        yield
    except (BadZipFile, EOFError, ValueError, OverflowError, RuntimeError, zlib.error, struct.error) as error:
        refuse(f"it is damaged, or `sandrun export` did not write it ({ascii(str(error))[1:-1][:200]})")


@contextmanager
def open_archive(file: Path) -> Iterator["Archive"]:
    """Raises RecordAccessError."""
    if not stat.S_ISREG(file.stat().st_mode):
        refuse(f"{file} is no regular file")
    with _BoundedFile(str(file)) as opened:
        with _damage_refused():
            archive = Archive(ZipFile(opened))
        yield archive


class Archive:
    def __init__(self, zipped: ZipFile) -> None:
        self._zipped, listed = zipped, zipped.infolist()
        self.size = sum(member.file_size for member in listed)
        if fault := _past_a_limit(len(listed), self.size, 0):
            refuse(fault)
        self._members = {os.fsdecode(unquote_to_bytes(each.filename)).removesuffix("/"): each for each in listed}
        if len(self._members) < len(listed):
            refuse("it holds a file twice")
        if fault := _past_a_limit_on_folders(self._members):
            refuse(fault)
        for name, member in self._members.items():
            self._check(name, member)
        if MANIFEST not in self._members or "record/events.jsonl" not in self._members:
            refuse("it holds no run")
        if self._members[MANIFEST].file_size > limits.ARCHIVE_INDEX_BYTES:
            refuse(f"its manifest is larger than {limits.in_mib(limits.ARCHIVE_INDEX_BYTES)}")
        self.manifest = parse_manifest(self._read(self._members[MANIFEST]))

    def _read(self, member: ZipInfo) -> bytes:
        """No more than it claims to hold."""
        with self._zipped.open(member) as packed:
            return packed.read(member.file_size + 1)

    def _check(self, name: str, member: ZipInfo) -> None:
        shown, in_part = ascii(name[:200]), _IN_A_PART.fullmatch(name)
        if not is_inside(name):
            refuse(f"the path {shown} leaves its folder or reaches into .git")
        if member.compress_type not in (ZIP_STORED, ZIP_DEFLATED) or not 0 <= member.header_offset < 2**40:
            refuse(f"{shown} is damaged")
        if any(above in self._members for above in folders_above(name)):
            refuse(f"the path {shown} leads through a link or a file")
        part, path = in_part.groups() if in_part else ("", name)
        if not (moves_with_record(path) if part == "record" else part or _BESIDE_THE_PARTS.fullmatch(name)):
            refuse(f"{shown} is no part of a run")
        kind = stat.S_IFMT(member.external_attr >> 16)
        if kind == stat.S_IFLNK:
            may_link = part not in ("", "record", "sessions") and member.file_size < PATH_BYTES
            if not (may_link and link_stays_inside(path, os.fsdecode(self._read(member)))):
                refuse(f"the link {shown} leaves its folder or reaches into .git")
        elif kind not in (0, stat.S_IFREG) and (kind, part) != (stat.S_IFDIR, "artifacts"):
            refuse(f"{shown} is no regular file")

    def grow(self, more: int) -> None:
        """What the paths of its new place add to it counts toward its limit."""
        self.size += more
        if fault := _past_a_limit(0, self.size, 0):
            refuse(f"{fault} with the paths of this checkout and store in it")

    def paths_in(self, part: str) -> list[str]:
        return [name.removeprefix(f"{part}/") for name in self._members if name.startswith(f"{part}/")]

    def unpack(self, folder: Path) -> None:
        """Into an empty folder. Links come last, so that nothing is written through one, whatever the case of names."""
        if self.size > shutil.disk_usage(folder).free:
            refuse(f"it unpacks to {limits.in_mib(self.size)}, for which {folder.parent} has no room")
        with _damage_refused():
            for name in self._members:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            for name, member in sorted(self._members.items(), key=lambda each: _is_link(each[1])):
                self._unpack(member, folder / name)

    def _unpack(self, member: ZipInfo, path: Path) -> None:
        mode = member.external_attr >> 16
        if stat.S_ISDIR(mode):
            path.mkdir(PRIVATE_FOLDER)
        elif _is_link(member):
            path.symlink_to(os.fsdecode(self._read(member)))
        else:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777 | 0o600)
            with open(descriptor, "wb") as target, self._zipped.open(member) as packed:
                shutil.copyfileobj(packed, target, limits.MIB)
        if member.comment:
            os.utime(path, ns=(int(member.comment),) * 2, follow_symlinks=False)


def _is_link(member: ZipInfo) -> bool:
    return stat.S_ISLNK(member.external_attr >> 16)
