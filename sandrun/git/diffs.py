"""The difference between two snapshots as text: for people to read, and as hunks for a resume to compare."""

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sandrun.errors import GitError
from sandrun.events import FileChange, Snapshot
from sandrun.git.calls import SUBMODULE_MODE, Git, object_in
from sandrun.git.stand_ins import is_named_for_secrets, is_unread, stands_for_secret
from sandrun.masking import Masker
from sandrun.text import from_bytes, to_bytes

_FILES_IN_A_CALL = 100
_LARGEST_MASKED_BYTES = 64 * 1024
_PLAIN = ("--no-color", "--no-ext-diff", "--no-textconv", "--no-renames")
_SETTINGS = ("core.bigFileThreshold=1m", "diff.suppressBlankEmpty=false")
_HUNK_HEADER = re.compile(r"@@ -(\d+)(?:,(\d+))? ")


class Hunk(NamedTuple):
    """Lines that took the place of others."""

    start: int
    """How many lines of the old text come before it."""
    removed: list[str]
    added: list[str]


async def hunks_between(git: Git, tree: str, old: str, new: str) -> list[Hunk] | None:
    """For two contents of one file. None if they cannot be compared line by line."""
    try:
        answer = await git.run(
            tree, "diff", *_PLAIN, "--unified=0", *map(str, map(object_in, (old, new))), access="read"
        )
    except GitError:  # One of them is a stand-in, or the repository has dropped it.
        return None
    hunks: list[Hunk] = []
    for line in from_bytes(answer.data).split("\n"):
        if header := _HUNK_HEADER.match(line):
            is_insertion = header[2] == "0"
            hunks.append(Hunk(int(header[1]) if is_insertion else int(header[1]) - 1, [], []))
        elif hunks and line.startswith("-"):
            hunks[-1].removed.append(line[1:])
        elif hunks and line.startswith("+"):
            hunks[-1].added.append(line[1:])
    return hunks or None


async def text_of(git: Git, tree: str, content: str) -> str | None:
    try:
        return from_bytes((await git.run(tree, "cat-file", "blob", str(object_in(content)), access="read")).data)
    except GitError:
        return None


async def unified_diff(
    git: Git,
    before: Snapshot,
    after: Snapshot,
    changes: Sequence[FileChange],
    masker: Masker,
    most_files: int = _FILES_IN_A_CALL,
) -> str:
    """Names all `changes`, which are in git's order, and has the lines of the first `most_files`.

    The files must still be as in `after`.
    """
    readable = [each for each in changes[:most_files] if not _why_not_read(each)]
    patches: dict[str, str] = {}
    for start in range(0, len(readable), _FILES_IN_A_CALL):
        patches |= await _patches(git, before, after, readable[start : start + _FILES_IN_A_CALL])
    counts: dict[str, str] | None = None
    parts = []
    for number, change in enumerate(changes):
        hunks = patches.get(change.path)
        reason = _why_not_read(change)
        if number >= most_files:
            reason = reason or f"it is not among the first {most_files:,} files"
        elif stands_for_secret(change.after) and (masked := await _with_masks(git, change, masker)):
            parts += [masker.mask_text(_heading(change, [])), masked]
            continue
        reason = reason or _why_not_shown(hunks, masker)
        if reason is None:
            parts.append(masker.mask_text(_heading(change, []) + str(hunks)))
            continue
        notes = [f"Not shown: {reason}."]
        if not _why_not_read(change):
            if counts is None:
                counts = await _line_counts(git, before, after)
            notes += filter(None, [counts.get(change.path)])
        parts.append(masker.mask_text(_heading(change, notes)))
    return "".join(parts)


async def _line_counts(git: Git, before: Snapshot, after: Snapshot) -> dict[str, str]:
    """By path, as a sentence. git has none for a binary file."""
    arguments = ("diff-tree", "-r", "-z", "--numstat", *_PLAIN, before.id, after.id)
    try:
        answer = await git.run(after.repository, *arguments, access="read")
    except GitError:
        return {}
    rows = (field.split("\t", 2) for field in answer.fields)
    return {path: f"{added} added, {removed} removed." for added, removed, path in rows if added != "-"}


async def _with_masks(git: Git, change: FileChange, masker: Masker) -> str | None:
    """For a file with a secret that the run knows. No snapshot holds its text, but people must see the edit."""
    if is_named_for_secrets(change.path):  # Its other values are secrets too, which the run may not know.
        return None
    tree, file = change.repository, Path(change.repository, change.path)
    try:
        is_plain = file.resolve() == file and file.is_file() and file.stat().st_size <= _LARGEST_MASKED_BYTES
        new = file.read_bytes() if is_plain else b""
    except OSError:
        return None
    old = await text_of(git, tree, change.before) if change.before else ""
    if old is None or b"\0" in new or not masker.holds_secret(new):
        return None
    # A filter such as git-crypt's keeps a file's text out of the repository, so it stays out of a diff too.
    attribute = await git.run(tree, "check-attr", "-z", "filter", "--", change.path, access="read")
    if attribute.fields[2] not in ("unspecified", "unset"):
        return None
    old_lines, new_lines = (masker.mask_text(text).splitlines() for text in (old, from_bytes(new)))
    without_names = islice(difflib.unified_diff(old_lines, new_lines, lineterm=""), 2, None)
    return "".join(f"{line}\n" for line in without_names)


async def _patches(git: Git, before: Snapshot, after: Snapshot, changes: list[FileChange]) -> dict[str, str]:
    """By path, git's hunks, or its word that the file is binary."""
    if not changes:
        return {}
    paths = [f":(literal){each.path}" for each in changes]
    arguments = ("diff-tree", "-r", "--unified=3", *_PLAIN, before.id, after.id, "--", *paths)
    try:
        answer = await replace(git, settings=_SETTINGS).run(after.repository, *arguments, access="read")
    except GitError:
        return {}
    _, *sections = re.split(r"(?m)^(diff --git .*)\n", from_bytes(answer.data))
    # A file that became a link has two sections under one title.
    by_title: dict[str, str] = {}
    for title, section in zip(sections[::2], sections[1::2], strict=True):
        start = re.search(r"(?m)^(@@ |Binary files )", section)
        by_title[title] = by_title.get(title, "") + (section[start.start() :] if start else "")
    if len(by_title) != len(changes):  # A file became a folder, whose files git has added.
        return {}
    return {change.path: hunks for change, hunks in zip(changes, by_title.values(), strict=True)}


def _why_not_read(change: FileChange) -> str | None:
    sides = (change.before, change.after)
    if any(map(stands_for_secret, sides)):
        return "it holds a secret"
    if any(map(is_unread, sides)):
        return "it is too large, or no plain file"
    if any(side and side.startswith(SUBMODULE_MODE) for side in sides):
        return "it is a repository of its own"
    return None


def _why_not_shown(hunks: str | None, masker: Masker) -> str | None:
    if hunks is None:
        return "its text is not known"
    if hunks.startswith("Binary files ") or "\0" in hunks:
        return "it is binary, encrypted or too large"
    # The marks at the start of each line would hide a secret of several lines from the masker.
    if masker.holds_secret(_text_without(hunks, "+")):
        return "it held a secret"
    # A file that a node has committed has no stand-in.
    if masker.holds_secret(_text_without(masker.mask_text(hunks), "-")):
        return "it holds a secret"
    return None


def _text_without(hunks: str, mark: str) -> bytes:
    return to_bytes("\n".join(line[1:] for line in hunks.split("\n") if not line.startswith(mark)))


def _heading(change: FileChange, notes: list[str]) -> str:
    old, new = (name if name.isprintable() else json.dumps(name) for name in (f"a/{change.path}", f"b/{change.path}"))
    lines = [f"diff --git {old} {new}"]
    if not (change.before and change.after):
        mode = "100755" if (change.before or change.after or "").startswith("100755") else "100644"
        lines.append(f"{'new' if change.after else 'deleted'} file mode {mode}")
    lines += [f"# {note}" for note in notes]
    lines += [f"--- {old if change.before else '/dev/null'}", f"+++ {new if change.after else '/dev/null'}"]
    return "".join(f"{line}\n" for line in lines)
