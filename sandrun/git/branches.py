"""The rules for branch names.

A name that a workflow builds must be plain, so that a value in it cannot turn it into an option, a path or a revision.
A branch that exists already only has to follow git's own, looser rules.
"""

import re
import unicodedata

from sandrun.errors import GitError
from sandrun.text import digest

OWN_PREFIX = "sandrun/"
"""The branches that sandrun names itself start with this."""

_PART = r"\w(?:[\w+-]|\.(?=[\w+-]))*(?<!\.lock)"
_PLAIN_NAME = rf"{_PART}(?:/{_PART})*"
_TAKEN_BY_GIT = r"(refs|heads|remotes|tags)/.*|[A-Z_]*HEAD|[0-9a-f]{40}|[0-9a-f]{64}"
_FORBIDDEN_BY_GIT = r"[\0- ~^:?*\[\\\x7f]|\.\.|@\{|^-|\.$|\.lock(/|$)|(^|/)\.|^(HEAD|@)$"
_LONGEST_VALUE_BYTES = 100
_LONGEST_SLUG = 40


def why_no_branch_name(name: str) -> str | None:
    """Returns why a workflow may not give a branch this name, or None if it may."""
    if re.fullmatch(_TAKEN_BY_GIT, name):
        return f"git would read `{name}` as something other than a branch; put a prefix such as `work/` before it"
    if not re.fullmatch(_PLAIN_NAME, name):
        return f"`{name}` is no name for a branch; use letters, digits, `-`, `_` and `.`, with `/` between parts"
    return None


def checked_branch(name: str) -> str:
    """Returns the value of `worktree.branch`, or raises GitError if it is no plain name."""
    fault = why_no_branch_name(name)
    if fault:
        raise GitError(f"`worktree.branch`: {fault}", retryable=False)
    return name


def is_forbidden_by_git(name: str) -> bool:
    """Returns whether the name has a character or a sequence that git allows in no branch."""
    return re.search(_FORBIDDEN_BY_GIT, name) is not None


def as_name_part(value: str, _: list[str]) -> str:
    """Makes a template's value fit into a branch name.

    A value that is a plain name already stays as it is. Any other, such as a title, becomes words and hyphens.
    """
    if re.fullmatch(_PLAIN_NAME, value) and len(value.encode()) <= 2 * _LONGEST_VALUE_BYTES:
        return value
    words = "-".join(re.findall(r"\w+", value))
    shortened = words.encode()[:_LONGEST_VALUE_BYTES].decode(errors="ignore")
    if words and shortened == words:
        return words
    # The digest tells apart two long titles that differ only at their ends.
    return f"{shortened.rstrip('-')}-{digest(value)[:6]}".lstrip("-")


def as_slug(text: str) -> str:
    """Returns a few lower-case ASCII words, which every file system and shell takes as they are. It may be empty."""
    decomposed = unicodedata.normalize("NFKD", text)
    without_accents = "".join(each for each in decomposed if not unicodedata.combining(each))
    words = re.findall("[a-z0-9]+", without_accents.lower())
    return "-".join(words)[:_LONGEST_SLUG].rstrip("-")
