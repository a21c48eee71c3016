"""Checksums of a file's lines, by which an edit is recognised after a rebase, a pull or further edits."""

import os
import zlib
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from sandrun.events import FileChange
from sandrun.git.calls import Git
from sandrun.light_dataclasses import light_dataclass

Lines = frozenset[int]

MOST_FILES = 100
"""Of one node's changes. A sample is enough to tell whether its work is there."""
_MOST_LINES = 16
_LARGEST_BYTES = 1024 * 1024


def lines_of(text: bytes) -> Lines:
    return frozenset(zlib.crc32(line) for line in map(bytes.strip, text.splitlines()) if line)


def lines_on_disk(repository: str, path: str) -> Lines:
    return lines_of(_read(repository, path) or b"")


async def lines_in_git(git: Git, repository: str, contents: Iterable[str | None]) -> dict[str | None, Lines]:
    """Of those `contents` that the repository has."""
    return {content: lines_of(text) for content, text in (await _blobs(git, repository, contents)).items()}


@light_dataclass
class Edit:
    """A changed file's two texts. Each is None where there is no small, plain file."""

    change: FileChange
    old: bytes | None
    new: bytes | None
    is_against_commit: bool
    """The file had uncommitted changes that were never read, so `old` is what the commit has."""


class EditedLines:
    """Reads what a node has edited, and adds to its changes which lines came and went."""

    def __init__(self, git: Git, holds_secret: Callable[[bytes], bool]) -> None:
        self._git, self._holds_secret = git, holds_secret
        self._latest: dict[str, tuple[str | None, bytes | None]] = {}
        """By file, as git does not have a content that is not committed."""

    async def read(self, changes: Iterable[FileChange]) -> list[Edit]:
        """The first few. The files must be as the node left them."""
        chosen = list(islice(changes, MOST_FILES))
        if not chosen:
            return []
        repository = chosen[0].repository
        earlier = {each: self._latest.get(f"{repository}/{each.path}", ("", None)) for each in chosen}
        unknown = (each.committed for each in chosen if earlier[each][0] != each.before)
        blobs, edits = await _blobs(self._git, repository, unknown), []
        for change, (content, old) in earlier.items():
            is_known, new = content == change.before, _read(repository, change.path)
            old = old if is_known else blobs.get(change.committed)
            self._latest[f"{repository}/{change.path}"] = change.after, new
            edits.append(Edit(change, old, new, not is_known and change.before != change.committed))
        return edits

    def of_files(self, changes: Iterable[FileChange], edits: Iterable[Edit]) -> tuple[FileChange, ...]:
        """`changes`, with lines for those that are among the `edits`."""
        described = {
            each.change: _with_lines(each.change, self._without_secrets(each.old), self._without_secrets(each.new))
            for each in edits
        }
        return tuple(described.get(change, change) for change in changes)

    async def of_commits(self, changes: Collection[FileChange]) -> tuple[FileChange, ...]:
        contents = (content for change in changes for content in (change.before, change.after))
        blobs = await _blobs(self._git, next(iter(changes)).repository, contents) if changes else {}
        lines = {content: self._without_secrets(text) for content, text in blobs.items()}
        return tuple(
            _with_lines(each, lines.get(each.before, Lines()), lines.get(each.after, Lines())) for each in changes
        )

    def _without_secrets(self, text: bytes | None) -> Lines:
        if text and self._holds_secret(text):
            text = b"\n".join(line for line in text.splitlines() if not self._holds_secret(line))
        return lines_of(text or b"")


def _with_lines(change: FileChange, old: Lines, new: Lines) -> FileChange:
    return replace(change, added=tuple(sorted(new - old)[:_MOST_LINES]), removed=tuple(sorted(old - new)[:_MOST_LINES]))


def _read(repository: str, path: str) -> bytes | None:
    """Not through a link, which a sandbox could have pointed at any of the user's files."""
    file = f"{os.path.realpath(repository)}/{path}"
    with suppress(OSError):
        if os.path.isfile(file) and os.path.realpath(file) == file and os.path.getsize(file) <= _LARGEST_BYTES:
            with open(file, "rb") as opened:
                return opened.read()
    return None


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
