"""Finds what an image is built from, so that it is built once for each content."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from sandrun.errors import SandboxError

_COPY_INSTRUCTION = r"(?im)^\s*(?:COPY|ADD)((?:\s+--\S+)*)\s+(.*)"
# Another escape character changes how the file is read, and a bind mount can reach the whole context.
_MAY_READ_ANYTHING = r"(?im)^\s*#\s*escape\s*=|--mount=(?!\S*type=(cache|tmpfs|secret|ssh))"
# Variables, quotes, escapes, the JSON form, `**` and `..` are not interpreted here.
_NOT_PLAIN_PATHS = r"""[$"'\\\[]|\*\*|\.\."""


def content_digest(containerfile: Path) -> str:
    """Returns a digest of the Containerfile and of all that it copies."""
    context = containerfile.parent
    try:
        text = containerfile.read_bytes()
        checksum = hashlib.sha256(text)
        named: set[Path] = set()
        for pattern in _source_patterns(os.fsdecode(text)):
            named.update(_matches(context, pattern))
        copied: set[Path] = set()
        for source in named:
            copied.update(_all_in(source))
        for path in sorted(copied):
            checksum.update(b"\0%s\0%d\0" % (bytes(path.relative_to(context)), path.lstat().st_mode))
            if path.is_symlink():
                checksum.update(bytes(path.readlink()))
            if path.is_file() and (path in named or not path.is_symlink()):
                with path.open("rb") as file:
                    checksum.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise SandboxError(f"`sandbox.build`: {error.filename}: {error.strerror}", retryable=False) from None
    return checksum.hexdigest()[:24]


def copied_by(containerfile: Path) -> list[Path]:
    """Returns the files and folders that decide what a build copies.

    A wildcard's folder counts whole, as a new file there could match. The context does not, as it may be the project.
    """
    context = containerfile.parent
    paths = set()
    with suppress(OSError):  # The build says what is wrong.
        for pattern in _source_patterns(os.fsdecode(containerfile.read_bytes())):
            before_wildcard = list(takewhile(lambda part: not re.search("[*?]", part), Path(pattern).parts))
            if before_wildcard:
                paths.add(context.joinpath(*before_wildcard))
            else:
                paths.update(_matches(context, pattern))
    return sorted(paths)


def _matches(context: Path, pattern: str) -> list[Path]:
    if pattern == ".":
        return [context]
    return list(context.glob(pattern))


def _source_patterns(text: str) -> Iterator[str]:
    """Yields patterns for what a build reads of its folder. In doubt, that is all of it."""
    yield from (".containerignore", ".dockerignore")
    if re.search(_MAY_READ_ANYTHING, text):
        yield "."
    without_comments = re.sub(r"(?m)^\s*#.*\n", "", text)
    joined_lines = re.sub(r"\\[ \t]*\r?\n", "", without_comments)
    for options, arguments in re.findall(_COPY_INSTRUCTION, joined_lines):
        if "--from=" in options:
            continue
        if re.search(_NOT_PLAIN_PATHS, arguments):
            yield "."
            continue
        for source in arguments.split()[:-1]:
            yield os.path.normpath(source.lstrip("/"))


def _all_in(source: Path) -> Iterator[Path]:
    yield source
    for folder, folders, files in os.walk(source):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (Path(folder, name) for name in (*folders, *files))
