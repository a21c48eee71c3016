"""The values that events carry: what a call used, where a long output is kept, and the state of a git tree.

All text in them is masked, as in an event, unless its field is marked `Safe[...]`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from sandrun.masking import Safe


@dataclass(frozen=True, repr=False)
class Usage:
    """The tokens and the cost of one agent call, or of several added up."""

    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from a cache."""
    at_least: bool = False
    """More was used that the CLI did not report."""
    usd_at_least: float = field(default=0, compare=False)
    """In a sum that has no price, this is the cost of the calls that have one."""
    notional_usd: float = 0
    """The part of the cost that nobody is billed, as a subscription covers it or the CLI guessed the price."""
    unreported_calls: int = 0
    """Calls that gave neither tokens nor a cost."""

    @property
    def known_usd(self) -> float:
        return self.usd_at_least if self.usd is None else self.usd

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def unpriced(self) -> bool:
        """Whether something was used whose cost is not known."""
        return self.usd is None and (self.tokens > 0 or self.unreported_calls > 0)

    def __add__(self, other: "Usage") -> "Usage":
        """Adds two usages. If either has an unknown cost, so has the sum: such a cost never counts as zero."""
        has_no_price = self.unpriced or other.unpriced or (self.usd is None and other.usd is None)
        known_usd = round(self.known_usd + other.known_usd, 9)
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            usd=None if has_no_price else known_usd,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            at_least=self.at_least or other.at_least,
            usd_at_least=known_usd if has_no_price else 0,
            notional_usd=round(self.notional_usd + other.notional_usd, 9),
            unreported_calls=self.unreported_calls + other.unreported_calls,
        )


@dataclass(frozen=True, repr=False)
class Stored:
    """A value kept, masked, as the first `size` bytes of a file in the run folder."""

    file: Safe[str]
    size: int
    form: Literal["text", "json"] = "text"
    masks: Safe[tuple[str, ...]] = ()
    """The masks in the file that an attempt must be able to restore before it reuses the value."""


@dataclass(frozen=True, repr=False)
class Snapshot:
    """A git tree's files at one moment, as git would commit them. A detached HEAD has no branch."""

    repository: Safe[str]
    id: Safe[str]
    """The id of git's tree object, which is the same for the same files, committed or not."""
    commit: Safe[str | None]
    branch: Safe[str | None]


@dataclass(eq=False, repr=False)
class FileChange:
    """A file's content before and after a node, and in the commit. Each is `MODE:OBJECT`, or None for no file."""

    repository: Safe[str]
    path: str
    committed: Safe[str | None]
    before: Safe[str | None]
    after: Safe[str | None]


def combined(changes: Iterable[FileChange]) -> list[FileChange]:
    """Returns one change for each file of a tree, from before its first change to after its last."""
    by_path: dict[str, FileChange] = {}
    for change in changes:
        by_path[change.path] = replace(by_path.get(change.path, change), after=change.after)
    return [change for change in by_path.values() if change.before != change.after]


@dataclass(eq=False, repr=False)
class HeadMove:
    """A node has committed, or changed branch. A detached HEAD has no branch."""

    old_branch: Safe[str | None]
    branch: Safe[str | None]
    old_commit: Safe[str | None]
    commit: Safe[str | None]


@dataclass(eq=False, repr=False)
class Checkout:
    """A repository's branch and commit when the run first used it. A detached HEAD has no branch."""

    repository: Safe[str]
    branch: Safe[str | None]
    commit: Safe[str]


@dataclass(eq=False, repr=False)
class Worktree:
    """A git worktree that a run has made or entered."""

    repository: Safe[str]
    folder: Safe[str]
    branch: Safe[str]
    base: Safe[str]
    """The commit that it started from."""
    target: Safe[str | None] = None
    """The branch that it would be merged into."""
    copies: Safe[tuple[str, ...]] = ()
    """The untracked files and folders that it gets from the checkout, and that are never committed."""
    is_named: bool = False
    """Whether the workflow's author named the branch, in which case sandrun never deletes it."""
    is_sandboxed: bool = False
    has_new_branch: bool = False
    """Whether sandrun made the branch, which then holds nothing but what was done in the worktree."""
