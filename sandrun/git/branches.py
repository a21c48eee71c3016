"""Names for branches. A value in one is data: it cannot make the name an option, a path or a revision."""

import re
import unicodedata

from sandrun.errors import GitError
from sandrun.text import digest

_PART = r"\w(?:[\w+-]|\.(?=[\w+-]))*(?<!\.lock)"
_PLAIN_NAME = re.compile(rf"{_PART}(?:/{_PART})*")
_TAKEN_BY_GIT = re.compile(r"(refs|heads|remotes|tags)/.*|[A-Z_]*HEAD|[0-9a-f]{40}|[0-9a-f]{64}")
_LONGEST_VALUE_BYTES = 100
_LONGEST_SLUG = 40


def as_name_part(value: str, _: list[str]) -> str:
    """A value that is a branch's name already stays as it is. Any other, such as a title, becomes words and hyphens."""
    if _PLAIN_NAME.fullmatch(value) and len(value.encode()) <= 2 * _LONGEST_VALUE_BYTES:
        return value
    words = "-".join(re.findall(r"\w+", value))
    kept = words.encode()[:_LONGEST_VALUE_BYTES].decode(errors="ignore")
    # Two long titles may differ only at their ends.
    return words if words and kept == words else f"{kept.rstrip('-')}-{digest(value)[:6]}".lstrip("-")


def as_slug(text: str) -> str:
    """A few lower-case ASCII words, which every file system and shell takes as they are. May be empty."""
    letters = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    return "-".join(re.findall("[a-z0-9]+", letters.lower()))[:_LONGEST_SLUG].rstrip("-")


def why_no_branch_name(name: str) -> str | None:
    if _TAKEN_BY_GIT.fullmatch(name):
        return f"git would read `{name}` as something other than a branch; put a prefix such as `work/` before it"
    if not _PLAIN_NAME.fullmatch(name):
        return f"`{name}` is no name for a branch; use letters, digits, `-`, `_` and `.`, with `/` between parts"
    return None


def checked_branch(name: str) -> str:
    if fault := why_no_branch_name(name):
        raise GitError(f"`worktree.branch`: {fault}", retryable=False)
    return name
