"""What happens in a run, as data. The journal, `--events`, the progress lines and resume all read these.

All text in an event is masked, at any depth, unless its field is marked `Safe[...]`.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from sandrun.errors import ErrorInfo
from sandrun.event_values import Checkout, FileChange, HeadMove, Snapshot, Stored, Usage, Worktree
from sandrun.execution_id import with_labels
from sandrun.masking import Masker, Safe
from sandrun.masking.masker import change_text

FORMAT = 2
"""The version of the record's format."""
RESULT_FORMAT = 1
"""The version of what `--json` prints."""

RunStatus = Literal["running", "succeeded", "failed", "interrupted", "crashed", "waiting"]
NodeStatus = Literal["succeeded", "failed", "skipped", "cancelled", "pending", "waiting"]
Strategy = Literal["continue", "fallback", "branch", "repeat"]
"""`repeat` is for a round that failed its check, after which the loop goes on."""
Role = Literal["node", "item", "round", "work"]
"""`work` is what a node does inside its worktree, before the commit."""
CredentialKind = Literal["login", "api_key", "cloud"]
"""A subscription's login, a key that is billed by use, or an account with a cloud such as Bedrock."""
ItemState = Literal["open", "waiting", "done", "parked", "skipped"]
"""What is remembered of an item of a backlog."""
Section = Literal["nodes", "check", "finally", "branch"]


@dataclass(eq=False, repr=False, kw_only=True)
class Event:
    """Something that has happened in a run."""

    names_on_disk: ClassVar[dict[type["Event"], str]] = {}

    time: float = field(default_factory=time.time)

    def __init_subclass__(cls, on_disk: str | None) -> None:
        """`on_disk` is the event's `type` in the journal, which must never change. None is for one never written."""
        if on_disk:
            Event.names_on_disk[cls] = on_disk


@dataclass(eq=False, repr=False, kw_only=True)
class RunCreated(Event, on_disk="run_created"):
    """The first line of every journal."""

    format: int = FORMAT
    run_id: Safe[str]
    workflow: Safe[str]
    file: Safe[str]
    directory: Safe[str]
    inputs_digest: Safe[str]


@dataclass(eq=False, repr=False, kw_only=True)
class AttemptStarted(Event, on_disk="attempt_started"):
    """An attempt has begun."""

    attempt: int
    version: Safe[str]
    inputs: dict[str, Any]
    secret_inputs: Safe[list[str]]
    agent: Safe[str | None]
    model: Safe[str | None]
    nodes: Safe[dict[str, str | None]]
    """Every node of the file, with the id of the node around it."""
    keep_going: bool = False
    format: int = 1
    """The format of this attempt's events. A run that an earlier release began has attempts of both formats."""
    inline_workflow: dict[str, Any] | None = None
    """The workflow itself, if it came from the command line and so has no file."""
    max_attempts: int | None = None
    act_once: Safe[tuple[str, ...]] = ()
    """The ids of the nodes that a resume runs a second time only with --force."""


@dataclass(eq=False, repr=False, kw_only=True)
class NodeEvent(Event, on_disk=None):
    """An event about one execution: a node, or one item or round of it."""

    node: Safe[str]
    path: Safe[str]
    """The id and its place in loops: `edit#2` is round 2, `review[0]` the first item."""
    key: Safe[str]
    """Like `path`, but it names an item by its value, so it means the same work in every attempt."""
    labels: tuple[str, ...] = ()
    """What each item in `path` is called."""

    @property
    def name(self) -> str:
        return with_labels(self.path, self.labels)


@dataclass(eq=False, repr=False, kw_only=True)
class NodeStarted(NodeEvent, on_disk="node_started"):
    """An execution has begun its work."""

    kind: Safe[str]
    parent: Safe[str | None]
    folder: Safe[str | None] = None
    agent: Safe[str | None] = None
    rerun_reason: str | None = None
    """Why an earlier attempt's result is not reused."""


@dataclass(eq=False, repr=False, kw_only=True)
class NodeActed(NodeEvent, on_disk="node_acted"):
    """From here on the node may have had an effect."""

    fingerprint: Safe[str]


@dataclass(eq=False, repr=False, kw_only=True)
class NodeActivity(NodeEvent, on_disk="node_activity"):
    """An agent has said or done something."""

    kind: Literal["message", "tool", "retry", "denial", "waiting"]
    message: str


@dataclass(eq=False, repr=False, kw_only=True)
class LoopSized(NodeEvent, on_disk="loop_sized"):
    """A `for_each` knows how many items it has, or a `repeat` how many rounds it may take."""

    size: int
    uncounted: int = 0
    """This many rounds at the start do not count toward `max`. `size` includes them."""


@dataclass(eq=False, repr=False, kw_only=True)
class BacklogRead(NodeEvent, on_disk="backlog_read"):
    """A backlog's list has been compared with its memory."""

    passed_over: Safe[dict[str, int]]
    """How many items of its list are `done` or `skipped` already."""


@dataclass(eq=False, repr=False, kw_only=True)
class ItemNoted(NodeEvent, on_disk="item_noted"):
    """An item of a backlog has a new state. One that is `held` is left to another run."""

    state: Safe[str]
    note: str = ""
    branch: Safe[str | None] = None
    commit: Safe[str | None] = None


class PassingEvent(NodeEvent, on_disk=None):
    """An event that is only for those who watch the run. It is not recorded."""


@dataclass(eq=False, repr=False, kw_only=True)
class NodePrinted(PassingEvent, on_disk=None):
    """What a command printed or an agent said, masked already."""

    text: Safe[str]


@dataclass(eq=False, repr=False, kw_only=True)
class ToolAnswered(PassingEvent, on_disk=None):
    """The result of an agent's tool call, masked already."""

    outcome: Safe[str]
    is_error: bool
    text: Safe[str]


@dataclass(eq=False, repr=False, kw_only=True)
class NodeHeard(PassingEvent, on_disk=None):
    """A node's process has started or shown life, so its clock starts again with `limit` seconds.

    That is how long it may stay silent or, if its work `has_finished`, how long it may take to exit.
    """

    limit: float
    has_finished: bool


@dataclass(eq=False, repr=False, kw_only=True)
class UsageReported(NodeEvent, on_disk="usage_reported"):
    """All that one agent call has used so far, and the last running total that its CLI gave for the session."""

    usage: Usage
    session_id: Safe[str | None]
    session_total: Usage
    price_follows: bool = False
    """This CLI gives the cost only as it ends, so tokens without one do not show that the model has no price."""


@dataclass(eq=False, repr=False, kw_only=True)
class CliIdentified(NodeEvent, on_disk="cli_identified"):
    """What is known so far of the CLI that makes an agent call, and of who pays for that."""

    version: str | None
    credential: CredentialKind | None
    credential_source: str | None
    """The name of the variable or file that holds the credential."""


@dataclass(eq=False, repr=False, kw_only=True)
class TreeEntered(NodeEvent, on_disk="tree_entered"):
    """A node starts from this snapshot. If a kill keeps it from listing its changes, a resume lists them by this."""

    snapshot: Snapshot
    is_agent: bool


@dataclass(eq=False, repr=False, kw_only=True)
class TestsWeakened(NodeEvent, on_disk="tests_weakened"):
    """An agent has cut, rewritten or deleted tests that were there before it."""

    files: tuple[str, ...]


@dataclass(eq=False, repr=False, kw_only=True)
class WorkRescued(NodeEvent, on_disk="work_rescued"):
    """Uncommitted work of the user's has disappeared during an agent's call."""

    files: tuple[str, ...]
    command: str | None
    """The command that brings the work back, or None if no snapshot could hold any of it."""


@dataclass(eq=False, repr=False, kw_only=True)
class BranchStarted(NodeEvent, on_disk="branch_started"):
    """A node has failed, and its error branch begins."""

    then: Literal["recover", "stop"]
    error: ErrorInfo


@dataclass(eq=False, repr=False, kw_only=True)
class QuestionAsked(NodeEvent, on_disk="question_asked"):
    """An `ask` node has put its question."""

    id: Safe[str]
    """It is random, so that no answer can be left before the question. An answer holds for this id alone."""
    subject: Safe[str]
    """A digest of the question and of the work before it."""
    text: str
    choices: Safe[tuple[str, ...]]
    tree: Safe[str | None] = None
    changes: str = ""
    """One line on the files that the work before the question has changed."""
    diff: Safe[str | None] = None
    """The path of the file that has that change."""


@dataclass(eq=False, repr=False, kw_only=True)
class QuestionAnswered(NodeEvent, on_disk="question_answered"):
    """An attempt has taken up the answer."""

    id: Safe[str]
    choice: Safe[str]
    message: str


@dataclass(eq=False, repr=False, kw_only=True)
class NodeFinished(NodeEvent, on_disk="node_finished"):
    """An execution has ended, was skipped or was reused."""

    kind: Safe[str]
    parent: Safe[str | None]
    role: Role
    section: Section
    status: NodeStatus
    handled: Strategy | None = None
    reused: bool = False
    seconds: float = 0
    condition: str | None = None
    """The node's `when`, as it is written."""
    has_output: bool = False
    output: Any = None
    output_file: Stored | None = None
    error: ErrorInfo | None = None
    stdout: Stored | None = None
    stderr: Stored | None = None
    exit_code: int | None = None
    completed: bool = False
    """An agent gave its completion signal."""
    missed_signal: str | None = None
    """Why a completion signal that was seen did not count."""
    session_id: Safe[str | None] = None
    agent: Safe[str | None] = None
    branch: Safe[str | None] = None
    commits: Safe[tuple[str, ...] | None] = None
    folder: Safe[str | None] = None
    index: int | None = None
    item: Any = None
    changes: tuple[FileChange, ...] = ()
    tree: Safe[str | None] = None
    """The git tree that a command or an agent ran in."""
    move: HeadMove | None = None
    snapshot: Snapshot | None = None
    """The files that the node left. For a check, these are the files that it passed on."""
    is_provisional: bool = False
    """Only the node's own work has ended. Its check or its landing is yet to come, and then its real ending."""
    expected_files: Safe[tuple[str, ...]] = ()
    """The patterns of `expect.files`, as absolute globs."""
    saw: Safe[dict[str, str] | None] = None
    """A digest of each input that the result depends on, by name."""
    fingerprint: Safe[str] = ""
    """The first records have this one digest in place of `saw`."""
    stamp: Safe[str] = ""
    """The result's version, which changes whenever the nodes that depend on it must run again."""

    @property
    def strategy(self) -> Strategy | None:
        """The `on_error` that handled its failure. A failed round needs none, as it is how a loop works."""
        return None if self.handled == "repeat" else self.handled

    @property
    def is_handled_failure(self) -> bool:
        """Whether `on_error` handled a failure. A `for_each` does not count, as it only repeats those of its items."""
        return self.strategy is not None and self.kind != "for_each"


@dataclass(eq=False, repr=False, kw_only=True)
class CheckoutNoted(Event, on_disk="checkout_noted"):
    """The run has found the commit that its worktrees start from."""

    checkout: Checkout


@dataclass(eq=False, repr=False, kw_only=True)
class WorktreeOpened(Event, on_disk="worktree_opened"):
    """A worktree is about to be made or entered. This is written first, so that no worktree goes unrecorded.

    The worktree of the whole workflow has no path or key.
    """

    path: Safe[str | None]
    key: Safe[str | None]
    worktree: Worktree
    labels: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return self.path and with_labels(self.path, self.labels)


@dataclass(eq=False, repr=False, kw_only=True)
class WorktreeTakenOver(Event, on_disk="worktree_taken_over"):
    """What another run has left in a worktree that this one goes on in."""

    folder: Safe[str]
    run_id: Safe[str]
    changes: tuple[FileChange, ...]
    """What the other run's agents changed. It counts as the next agent's work, so that nothing lands unchecked."""
    by_products: dict[str, str | None]


@dataclass(eq=False, repr=False, kw_only=True)
class WorktreeCommitted(Event, on_disk="worktree_committed"):
    """A worktree's own commits. They are recorded before they land, as git cannot tell them apart afterwards."""

    folder: Safe[str]
    commits: Safe[tuple[str, ...]]


@dataclass(eq=False, repr=False, kw_only=True)
class WorktreeFinished(Event, on_disk="worktree_finished"):
    """All the work in a worktree is committed."""

    path: Safe[str | None]
    folder: Safe[str]
    commits: Safe[tuple[str, ...]]
    merged: bool
    passed_checks: Safe[tuple[str, ...]] = ()
    """These checks outside the worktree have passed in it, as its work does not reach their tree."""
    awaited_checks: Safe[tuple[str, ...]] = ()
    """These checks outside the worktree are still to judge its work, in the checkout where it has landed."""


@dataclass(eq=False, repr=False, kw_only=True)
class WorkDiscarded(Event, on_disk="work_discarded"):
    """Recorded results that no attempt may reuse."""

    keys: Safe[list[str]]
    message: str
    reason: str | None = None
    """The same in a few words, for each node's own line."""


class WorkOutdated(WorkDiscarded, on_disk="work_outdated"):
    """Results that must be produced again. If one comes out as before, the work after it is still valid."""


@dataclass(eq=False, repr=False, kw_only=True)
class SnapshotTaken(Event, on_disk="snapshot_taken"):
    """A tree has a snapshot that differs from its last. The next attempt finds outside changes by the newest one."""

    snapshot: Snapshot
    own_files: Safe[tuple[str, ...]] = ()
    """The files that sandrun's output goes to, which no snapshot holds. An attempt names each once."""


@dataclass(eq=False, repr=False, kw_only=True)
class BranchesLeft(Event, on_disk="branches_left"):
    """The commit of each branch that the run has worked on and that still exists, at the end of an attempt."""

    repository: Safe[str]
    tips: Safe[dict[str, str]]


@dataclass(eq=False, repr=False, kw_only=True)
class Notice(Event, on_disk="notice"):
    """A note, a warning or an error for people to read."""

    message: str
    level: Literal["info", "warning", "error"] = "warning"
    path: Safe[str | None] = None
    labels: tuple[str, ...] = ()

    @property
    def name(self) -> str | None:
        return self.path and with_labels(self.path, self.labels)


@dataclass(eq=False, repr=False, kw_only=True)
class HostBlocked(Event, on_disk="host_blocked"):
    """A sandbox's proxy has refused a connection."""

    host: str
    reason: str
    by: str
    """The name of the execution, or which worktree's git it was."""


@dataclass(eq=False, repr=False, kw_only=True)
class AttemptFinished(Event, on_disk="attempt_finished"):
    """The last event of an attempt that was not killed."""

    status: RunStatus
    seconds: float
    output: Any = None
    output_file: Stored | None = None
    error: ErrorInfo | None = None
    signal: Safe[str | None] = None


Listener = Callable[[Event], None]
AnyEvent = TypeVar("AnyEvent", bound=Event)


def masked(event: AnyEvent, masker: Masker) -> AnyEvent:
    return change_text(event, masker.mask)


def unmasked(event: AnyEvent, masker: Masker) -> AnyEvent:
    """Returns a recorded event as it was emitted. Raises MissingSecret."""
    masker.unmask([value.masks for value in vars(event).values() if isinstance(value, Stored)])
    return change_text(event, masker.unmask)
