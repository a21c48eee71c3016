"""What an image is built from, so that it is built once for each content."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from sandrun.errors import SandboxError


def content_digest(containerfile: Path) -> str:
    """Of the file and of what it copies."""
    context, summed = containerfile.parent, hashlib.sha256()
    try:
        summed.update(text := containerfile.read_bytes())
        found = {path for each in _sources(os.fsdecode(text)) for path in _matches(context, each)}
        for path in sorted({each for source in found for each in _all_in(source)}):
            summed.update(b"\0%s\0%d\0" % (bytes(path.relative_to(context)), path.lstat().st_mode))
            if path.is_symlink():
                summed.update(bytes(path.readlink()))
            if path.is_file() and (path in found or not path.is_symlink()):
                with path.open("rb") as file:
                    summed.update(hashlib.file_digest(file, "sha256").digest())
    except OSError as error:
        raise SandboxError(f"`sandbox.build`: {error.filename}: {error.strerror}", retryable=False) from None
    return summed.hexdigest()[:24]


def copied_by(containerfile: Path) -> list[Path]:
    """The files and folders that decide what a build copies.

    A wildcard's folder counts whole, as a new file there could match. Not so the context, which may be the project.
    """
    context, paths = containerfile.parent, set()
    with suppress(OSError):  # The build says what is wrong.
        for pattern in _sources(os.fsdecode(containerfile.read_bytes())):
            fixed = list(takewhile(lambda part: not re.search("[*?]", part), Path(pattern).parts))
            paths.update([context.joinpath(*fixed)] if fixed else _matches(context, pattern))
    return sorted(paths)


def _matches(context: Path, pattern: str) -> list[Path]:
    return [context] if pattern == "." else list(context.glob(pattern))


def _sources(text: str) -> Iterator[str]:
    """Patterns for what a build reads of its folder. In doubt, that is all of it."""
    yield from (".containerignore", ".dockerignore")
    if re.search(r"(?im)^\s*#\s*escape\s*=|--mount=(?!\S*type=(cache|tmpfs|secret|ssh))", text):
        yield "."
    joined = re.sub(r"\\[ \t]*\r?\n", "", re.sub(r"(?m)^\s*#.*\n", "", text))
    for options, arguments in re.findall(r"(?im)^\s*(?:COPY|ADD)((?:\s+--\S+)*)\s+(.*)", joined):
        if "--from=" in options:
            continue
        if re.search(r"""[$"'\\\[]|\*\*|\.\.""", arguments):
            yield "."
        else:
            yield from (os.path.normpath(each.lstrip("/")) for each in arguments.split()[:-1])


def _all_in(source: Path) -> Iterator[Path]:
    yield source
    for folder, folders, files in os.walk(source):
        folders[:] = [name for name in folders if name != ".git"]
        yield from (Path(folder, name) for name in (*folders, *files))
