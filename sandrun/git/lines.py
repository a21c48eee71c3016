"""Checksums of a file's lines, by which an edit is recognised after a rebase, a pull or further edits."""

import os
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace

from sandrun.events import FileChange
from sandrun.git.calls import Git

Lines = frozenset[int]

MOST_FILES = 100
"""Of one node's changes. A sample is enough to tell whether its work is there."""
_MOST_LINES = 16
_LARGEST_BYTES = 1024 * 1024


def lines_of(text: bytes) -> Lines:
    return frozenset(zlib.crc32(line) for line in map(bytes.strip, text.splitlines()) if line)


def lines_on_disk(repository: str, path: str) -> Lines:
    return lines_of(_read(repository, path))


async def lines_in_git(git: Git, repository: str, contents: Iterable[str | None]) -> dict[str | None, Lines]:
    """Of those `contents` that the repository has."""
    return {content: lines_of(text) for content, text in (await _blobs(git, repository, contents)).items()}


class EditedLines:
    """Adds to a node's changes which lines came and went."""

    def __init__(self, git: Git, holds_secret: Callable[[bytes], bool]) -> None:
        self._git, self._holds_secret = git, holds_secret
        self._latest: dict[str, tuple[str | None, Lines]] = {}
        """By file, as git does not have a content that is not committed."""

    async def of_files(self, changes: Collection[FileChange], wanted: Collection[FileChange]) -> tuple[FileChange, ...]:
        """`changes`, with lines for those that are `wanted`. The files must be as the node left them."""
        chosen = list(wanted)[:MOST_FILES]
        if not chosen:
            return tuple(changes)
        repository = chosen[0].repository
        earlier = {each: self._latest.get(f"{repository}/{each.path}", ("", Lines())) for each in chosen}
        unknown = (each.committed for each in chosen if earlier[each][0] != each.before)
        blobs, described = await _blobs(self._git, repository, unknown), {}
        for change, (content, old) in earlier.items():
            new = self._without_secrets(_read(repository, change.path))
            old = old if content == change.before else self._without_secrets(blobs.get(change.committed, b""))
            self._latest[f"{repository}/{change.path}"] = change.after, new
            described[change] = _with_lines(change, old, new)
        return tuple(described.get(change, change) for change in changes)

    async def of_commits(self, changes: Collection[FileChange]) -> tuple[FileChange, ...]:
        contents = (content for change in changes for content in (change.before, change.after))
        blobs = await _blobs(self._git, next(iter(changes)).repository, contents) if changes else {}
        lines = {content: self._without_secrets(text) for content, text in blobs.items()}
        return tuple(
            _with_lines(each, lines.get(each.before, Lines()), lines.get(each.after, Lines())) for each in changes
        )

    def _without_secrets(self, text: bytes) -> Lines:
        if self._holds_secret(text):
            text = b"\n".join(line for line in text.splitlines() if not self._holds_secret(line))
        return lines_of(text)


def _with_lines(change: FileChange, old: Lines, new: Lines) -> FileChange:
    return replace(change, added=tuple(sorted(new - old)[:_MOST_LINES]), removed=tuple(sorted(old - new)[:_MOST_LINES]))


def _read(repository: str, path: str) -> bytes:
    file = f"{repository}/{path}"
    with suppress(OSError):
        if os.path.isfile(file) and not os.path.islink(file) and os.path.getsize(file) <= _LARGEST_BYTES:
            with open(file, "rb") as opened:
                return opened.read()
    return b""


async def _blobs(git: Git, repository: str, contents: Iterable[str | None]) -> dict[str | None, bytes]:
    """Those that are small files. Sizes are asked first, so that a huge one is never read."""

    async def ask(option: str, names: Iterable[str]) -> bytes:
        asked = "".join(f"{name}\n" for name in names).encode()
        return (await git.run(repository, "cat-file", option, stdin=asked)).data if asked else b""

    by_blob = {content[7:]: content for content in contents if content and content.startswith("100")}
    listed = (line.decode().split() for line in (await ask("--batch-check", by_blob)).splitlines())
    sizes = {words[0]: int(words[2]) for words in listed if words[1] == "blob" and int(words[2]) <= _LARGEST_BYTES}
    data, at = await ask("--batch=", sizes), 0
    found: dict[str | None, bytes] = {}
    for blob, size in sizes.items():
        found[by_blob[blob]] = data[at + 1 : (at := at + 1 + size)]
        at += 1
    return found
