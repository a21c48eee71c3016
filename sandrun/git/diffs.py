"""Writes the difference between two snapshots as a unified diff for people to read, with no secret in it."""

import difflib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from sandrun.errors import GitError
from sandrun.event_values import FileChange, Snapshot
from sandrun.git.calls import PLAIN_DIFF, SUBMODULE_MODE, Git, text_of
from sandrun.git.stand_ins import is_named_for_secrets, is_unread, stands_for_secret
from sandrun.masking import Masker
from sandrun.text import from_bytes, to_bytes

_FILES_IN_A_CALL = 100
_LARGEST_MASKED_BYTES = 64 * 1024
_SETTINGS = ("core.bigFileThreshold=1m", "diff.suppressBlankEmpty=false")


async def unified_diff(
    git: Git,
    before: Snapshot,
    after: Snapshot,
    changes: Sequence[FileChange],
    masker: Masker,
    most_files: int = _FILES_IN_A_CALL,
) -> str:
    """Returns a diff that names all `changes`, and has the lines of the first `most_files`.

    The changes must be in git's order, and the files must still be as in `after`.
    """
    readable = [each for each in changes[:most_files] if not _why_not_read(each)]
    patches: dict[str, str] = {}
    for start in range(0, len(readable), _FILES_IN_A_CALL):
        patches |= await _patches(git, before, after, readable[start : start + _FILES_IN_A_CALL])

    line_counts: dict[str, str] | None = None
    parts = []
    for number, change in enumerate(changes):
        is_among_first = number < most_files
        if is_among_first and stands_for_secret(change.after):
            masked = await _masked_patch(git, change, masker)
            if masked:
                parts += [masker.mask_text(_heading(change)), masked]
                continue

        patch = patches.get(change.path)
        why_not_read = _why_not_read(change)
        if why_not_read:
            reason: str | None = why_not_read
        elif not is_among_first:
            reason = f"it is not among the first {most_files:,} files"
        else:
            reason = _why_not_shown(patch, masker)
        if reason is None:
            parts.append(masker.mask_text(_heading(change) + str(patch)))
            continue

        comments = [f"Not shown: {reason}."]
        if not why_not_read:
            if line_counts is None:
                line_counts = await _line_counts(git, before, after)
            if change.path in line_counts:
                comments.append(line_counts[change.path])
        parts.append(masker.mask_text(_heading(change, comments)))
    return "".join(parts)


async def _patches(git: Git, before: Snapshot, after: Snapshot, changes: list[FileChange]) -> dict[str, str]:
    """Returns, by path, git's hunks or its line that says that the file is binary."""
    paths = [f":(literal){each.path}" for each in changes]
    arguments = ("diff-tree", "-r", "--unified=3", *PLAIN_DIFF, before.id, after.id, "--", *paths)
    try:
        answer = await replace(git, settings=_SETTINGS).run(after.repository, *arguments, access="read")
    except GitError:
        return {}
    _, *titles_and_sections = re.split(r"(?m)^(diff --git .*)\n", from_bytes(answer.data))
    by_title: dict[str, str] = {}
    for title, section in zip(titles_and_sections[::2], titles_and_sections[1::2], strict=True):
        by_title.setdefault(title, "")  # A file that became a link has two sections under one title.
        start = re.search(r"(?m)^(@@ |Binary files )", section)
        if start:
            by_title[title] += section[start.start() :]
    if len(by_title) != len(changes):  # A file became a folder, whose files git has added.
        return {}
    return {change.path: patch for change, patch in zip(changes, by_title.values(), strict=True)}


async def _line_counts(git: Git, before: Snapshot, after: Snapshot) -> dict[str, str]:
    """Returns, by path, a sentence that says how many lines were added and removed."""
    arguments = ("diff-tree", "-r", "-z", "--numstat", *PLAIN_DIFF, before.id, after.id)
    try:
        answer = await git.run(after.repository, *arguments, access="read")
    except GitError:
        return {}
    sentences = {}
    for row in answer.fields:
        added, removed, path = row.split("\t", 2)
        if added != "-":  # git has no counts for a binary file.
            sentences[path] = f"{added} added, {removed} removed."
    return sentences


async def _masked_patch(git: Git, change: FileChange, masker: Masker) -> str | None:
    """Compares a file that holds a known secret, with that masked. No snapshot has it, but people must see the edit."""
    if is_named_for_secrets(change.path):  # Its other values are secrets too, which the run may not know.
        return None
    tree = change.repository
    file = Path(tree, change.path)
    try:
        is_small_and_plain = file.resolve() == file and file.is_file() and file.stat().st_size <= _LARGEST_MASKED_BYTES
        if not is_small_and_plain:
            return None
        new = file.read_bytes()
    except OSError:
        return None
    old = await text_of(git, tree, change.before) if change.before else ""
    if old is None or b"\0" in new or not masker.holds_secret(new):
        return None
    # A filter such as git-crypt's keeps a file's text out of the repository, so it stays out of a diff too.
    attribute = await git.run(tree, "check-attr", "-z", "filter", "--", change.path, access="read")
    if attribute.fields[2] not in ("unspecified", "unset"):
        return None
    old_lines = masker.mask_text(old).splitlines()
    new_lines = masker.mask_text(from_bytes(new)).splitlines()
    without_file_names = islice(difflib.unified_diff(old_lines, new_lines, lineterm=""), 2, None)
    return "".join(f"{line}\n" for line in without_file_names)


def _why_not_read(change: FileChange) -> str | None:
    sides = (change.before, change.after)
    if any(map(stands_for_secret, sides)):
        return "it holds a secret"
    if any(map(is_unread, sides)):
        return "it is too large, or no plain file"
    if any(side and side.startswith(SUBMODULE_MODE) for side in sides):
        return "it is a repository of its own"
    return None


def _why_not_shown(patch: str | None, masker: Masker) -> str | None:
    if patch is None:
        return "its text is not known"
    if patch.startswith("Binary files ") or "\0" in patch:
        return "it is binary, encrypted or too large"
    # The marks at the start of each line would hide a secret of several lines from the masker.
    if masker.holds_secret(_text_without(patch, "+")):
        return "it held a secret"
    # A file that a node has committed has no stand-in.
    if masker.holds_secret(_text_without(masker.mask_text(patch), "-")):
        return "it holds a secret"
    return None


def _text_without(patch: str, mark: str) -> bytes:
    """Returns one side of a patch as plain text, by leaving out the lines that start with the other side's mark."""
    return to_bytes("\n".join(line[1:] for line in patch.split("\n") if not line.startswith(mark)))


def _heading(change: FileChange, comments: Sequence[str] = ()) -> str:
    old_name = _printable(f"a/{change.path}")
    new_name = _printable(f"b/{change.path}")
    lines = [f"diff --git {old_name} {new_name}"]
    if not change.before:
        lines.append(f"new file mode {_plain_mode(change.after)}")
        old_name = "/dev/null"
    if not change.after:
        lines.append(f"deleted file mode {_plain_mode(change.before)}")
        new_name = "/dev/null"
    lines += [f"# {comment}" for comment in comments]
    lines += [f"--- {old_name}", f"+++ {new_name}"]
    return "".join(f"{line}\n" for line in lines)


def _printable(name: str) -> str:
    if name.isprintable():
        return name
    return json.dumps(name)


def _plain_mode(content: str | None) -> str:
    """Returns the mode of an executable or an ordinary file, even for a link or a stand-in."""
    if content and content.startswith("100755"):
        return "100755"
    return "100644"
