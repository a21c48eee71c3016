"""What happens in a run, as data. The journal, `--events`, the progress lines and resume all read these."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from sandrun.errors import ErrorInfo
from sandrun.frozen import frozen, frozen_by_keyword
from sandrun.masking import Masker

FORMAT = 1

RunStatus = Literal["running", "succeeded", "failed", "interrupted", "crashed"]
NodeStatus = Literal["succeeded", "failed", "skipped", "cancelled", "pending"]
Strategy = Literal["continue", "fallback", "branch"]
Role = Literal["node", "item", "round", "work"]
"""`work` is what a node does inside its worktree, before the commit."""
Section = Literal["nodes", "finally", "branch"]


@dataclass(frozen=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float | None = None
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from a cache."""

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    @property
    def unpriced(self) -> bool:
        return self.usd is None and self.tokens > 0

    def __add__(self, other: "Usage") -> "Usage":
        """Unknown cost is never zero: a sum with unpriced tokens in it has no price."""
        unknown = self.unpriced or other.unpriced or (self.usd is None and other.usd is None)
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            None if unknown else round((self.usd or 0) + (other.usd or 0), 9),
            self.cached_tokens + other.cached_tokens,
        )


@dataclass(frozen=True)
class Stored:
    """A value kept, masked, as the first `size` bytes of a file in the run folder."""

    file: str
    size: int
    form: Literal["text", "json"] = "text"


@frozen
class FileChange:
    """A file's content before and after a node, and in the commit checked out before it. None is no file."""

    repository: str
    path: str
    committed: str | None
    before: str | None
    after: str | None
    """Equal to `before` for a file that changed meanwhile and changed back."""


def lasting(changes: Iterable[FileChange]) -> list[FileChange]:
    return [change for change in changes if change.before != change.after]


@frozen
class TreeState:
    """A git tree at one moment: its commit, and each differing file's content in that commit and on disk."""

    repository: str
    commit: str | None
    dirty: dict[str, tuple[str | None, str | None]]
    tick: int = 0
    """Orders the looks of one attempt."""


@frozen
class Checkout:
    """Where a repository stood when the run first looked. No branch is a detached HEAD."""

    repository: str
    branch: str | None
    commit: str


@frozen
class Worktree:
    repository: str
    folder: str
    branch: str
    base: str
    """The commit that it started from."""
    target: str | None = None
    """The branch that it would be merged into."""
    copies: tuple[str, ...] = ()
    is_named: bool = False
    """By the workflow's author, so sandrun never deletes the branch."""
    is_sandboxed: bool = False


@frozen_by_keyword
class Event:
    time: float = field(default_factory=time.time)


@frozen_by_keyword
class RunCreated(Event):
    format: int = FORMAT
    run_id: str
    workflow: str
    file: str
    directory: str
    inputs_digest: str


@frozen_by_keyword
class AttemptStarted(Event):
    attempt: int
    version: str
    inputs: dict[str, Any]
    secret_inputs: list[str]
    agent: str | None
    model: str | None
    nodes: dict[str, str | None]
    """Every node of the file, with the id of the node around it."""


@frozen_by_keyword
class NodeEvent(Event):
    node: str
    path: str
    """The id and its place in loops: `edit#2` is round 2, `review[0]` the first item."""
    key: str
    """Like `path`, but it names an item by its value, so it means the same work in every attempt."""


@frozen_by_keyword
class NodeStarted(NodeEvent):
    kind: str
    parent: str | None
    folder: str | None = None
    agent: str | None = None


@frozen_by_keyword
class NodeActed(NodeEvent):
    """From here on the node may have had an effect."""

    fingerprint: str


@frozen_by_keyword
class NodeActivity(NodeEvent):
    kind: Literal["message", "tool", "retry", "denial"]
    message: str


@frozen_by_keyword
class LoopSized(NodeEvent):
    """How many items it has, or how many rounds it may take."""

    size: int


@frozen_by_keyword
class PassingEvent(NodeEvent):
    """For those who watch the run. It is not recorded."""


@frozen_by_keyword
class NodePrinted(PassingEvent):
    """What a command printed or an agent said, masked already."""

    text: str


@frozen_by_keyword
class NodeHeard(PassingEvent):
    """Its process has started or shown life, and from now may be silent, or stay once finished, for `limit`."""

    limit: float
    has_finished: bool


@frozen_by_keyword
class UsageReported(NodeEvent):
    """All that one agent call has used so far, and the last running total that its CLI gave for the session."""

    usage: Usage
    session_id: str | None
    session_total: Usage


@frozen_by_keyword
class TreeNoted(NodeEvent):
    """The tree before a node with `expect.changes`, for the case that the node never gets to finish."""

    tree: TreeState


@frozen_by_keyword
class BranchStarted(NodeEvent):
    then: Literal["recover", "stop"]
    error: ErrorInfo


@frozen_by_keyword
class NodeFinished(NodeEvent):
    kind: str
    parent: str | None
    role: Role
    section: Section
    status: NodeStatus
    handled: Strategy | None = None
    reused: bool = False
    seconds: float = 0
    condition: str | None = None
    has_output: bool = False
    output: Any = None
    output_file: Stored | None = None
    error: ErrorInfo | None = None
    stdout: Stored | None = None
    stderr: Stored | None = None
    exit_code: int | None = None
    completed: bool = False
    session_id: str | None = None
    branch: str | None = None
    commits: tuple[str, ...] | None = None
    folder: str | None = None
    index: int | None = None
    item: Any = None
    changes: tuple[FileChange, ...] = ()
    fingerprint: str = ""
    """Equal when the definition, the values read and the work before it are the same."""
    stamp: str = ""
    """Changes whenever the node's followers must run again."""


@frozen_by_keyword
class CheckoutNoted(Event):
    checkout: Checkout


@frozen_by_keyword
class WorktreeOpened(Event):
    """Written before git is asked, so that no worktree is ever unrecorded. The workflow's own has no path or key."""

    path: str | None
    key: str | None
    worktree: Worktree


@frozen_by_keyword
class WorktreeFinished(Event):
    """All its work is committed."""

    path: str | None
    folder: str
    commits: tuple[str, ...]
    merged: bool


@frozen_by_keyword
class WorkDiscarded(Event):
    """Recorded results that no attempt may reuse."""

    keys: list[str]
    message: str


@frozen_by_keyword
class Notice(Event):
    message: str
    level: Literal["info", "warning", "error"] = "warning"
    path: str | None = None


@frozen_by_keyword
class AttemptFinished(Event):
    status: RunStatus
    seconds: float
    output: Any = None
    output_file: Stored | None = None
    error: ErrorInfo | None = None
    signal: str | None = None


Listener = Callable[[Event], None]

_FREE_TEXT = ("inputs", "message", "output", "item", "condition")
_FREE_ERROR_TEXT = ("message", "detail", "reported", "hint")


def change_error_text(error: ErrorInfo, change: Callable[[Any], Any]) -> ErrorInfo:
    return replace(error, **{name: change(getattr(error, name)) for name in _FREE_ERROR_TEXT})


def masked(event: Event, masker: Masker) -> Event:
    """`event` with its data masked. Ids, statuses and paths stay, or the record would not open."""
    texts = ((name, getattr(event, name, None)) for name in _FREE_TEXT)
    changes = {name: shown for name, text in texts if text is not None and (shown := masker.mask(text)) is not text}
    if error := getattr(event, "error", None):
        changes["error"] = change_error_text(error, masker.mask)
    return replace(event, **changes) if changes else event
