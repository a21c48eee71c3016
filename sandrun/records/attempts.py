"""What the events of one attempt add up to.

Each node, item and round has an `ExecutionRecord`. The items of a `for_each` also have an `ItemRow`, for their table.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from sandrun.errors import CheckError, ErrorInfo
from sandrun.event_values import Usage
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    BacklogRead,
    Event,
    HostBlocked,
    ItemNoted,
    LoopSized,
    NodeActivity,
    NodeEvent,
    NodeFinished,
    NodeStarted,
    Notice,
    QuestionAnswered,
    QuestionAsked,
    UsageReported,
    WorktreeFinished,
    WorktreeOpened,
)
from sandrun.execution_id import (
    ExecutionId,
    fan_out_of,
    is_in_item,
    with_labels,
    without_round_numbers,
    without_worktrees,
)
from sandrun.masking import with_short_masks

ITEMS_IN_A_SUMMARY = 20
_LONGEST_NOTE = 300
_LONGEST_READ = 4000


def cause_of(error: ErrorInfo) -> str:
    """Returns one line with the error's headline and the end of its detail, where a test runner or an agent sums up."""
    headline = error.message.partition("\n")[0]
    lines = (error.detail or error.reported or "").strip().splitlines()
    last_line = "".join(lines[-1:])
    return as_short_line(f"{error.type}: {headline} {last_line}")


def as_short_line(text: str) -> str:
    """Makes text one short, printable line. What looks like a credential is removed before the line is cut."""
    from sandrun.masking.free_text import without_credentials

    line = " ".join(with_short_masks(without_credentials(text[:_LONGEST_READ])).split())
    if not line.isprintable():
        line = "".join(each for each in line if each.isprintable())
    if len(line) > _LONGEST_NOTE:
        return f"{line[: _LONGEST_NOTE - 3]}..."
    return line


def last_words_of(ended: NodeFinished) -> str:
    """Returns the start of a node's output if that is text, for the note of an item."""
    if isinstance(ended.output, str):
        return ended.output[:_LONGEST_READ]
    return ""


class ItemRow:
    """One row in the table of items."""

    def __init__(self, node: str, path: str, key: str, label: str) -> None:
        self.node = node
        self.path = path
        self.key = key
        """The key of the item's execution."""
        self.label = label
        self.state = "running"
        """For an item of a backlog this is what is remembered of it, and for any other how it ended."""
        self.is_of_backlog = False
        self.branch: str | None = None
        self.commit: str | None = None
        """The item's last commit, once its commits have landed."""
        self.error: ErrorInfo | None = None
        self.words = ""
        """The text that `note` is made from if there is no error."""

    @property
    def note(self) -> str:
        if self.error:
            return cause_of(self.error)
        return as_short_line(self.words)


class ItemRows:
    """The rows of one attempt. An item inside another has a row only if it is a backlog's."""

    def __init__(self, parents: Mapping[str, str | None], usage: dict[str, Usage], is_for_summary: bool) -> None:
        """`usage` is what each item has used in the whole run, by key. This attempt's calls are added to it."""
        self.by_key: dict[str, ItemRow] = {}
        self.forgotten: Counter[str] = Counter()
        """By node, the items that ended well and for which a summary has no room."""
        self.passed_over: dict[str, Counter[str]] = defaultdict(Counter)
        """By node and state, the items that earlier runs have finished."""
        self._parents = parents
        self._usage = usage
        self._is_for_summary = is_for_summary
        self._running_calls: dict[str, Usage] = {}
        self._worktree_keys: dict[str, str] = {}
        self._ended: Counter[tuple[str, str]] = Counter()

    def apply(self, event: Event) -> None:
        match event:
            case BacklogRead():
                self.passed_over[event.node].update(event.passed_over)
            case ItemNoted():
                row = self._row(event)
                row.is_of_backlog = True
                row.state = event.state
                row.error = None
                row.words = event.note
                row.branch = event.branch
                row.commit = event.commit
            case NodeStarted() if _is_outermost_item(event):
                self._row(event)
            case NodeFinished():
                self._finish(event)
            case UsageReported() if is_in_item(event.key):
                self._running_calls[event.key] = event.usage
            case WorktreeOpened(key=str(key)):
                self._worktree_keys[event.worktree.folder] = key
                for row in self._rows_around(key):
                    row.branch = event.worktree.branch
            case WorktreeFinished(merged=True, commits=(*_, commit)):
                for row in self._rows_around(self._worktree_keys.pop(event.folder, "")):
                    row.branch = None
                    row.commit = commit

    def usage_of(self, row: ItemRow) -> Usage:
        running = (usage for key, usage in self._running_calls.items() if row in self._rows_around(key))
        return sum(running, self._usage.get(row.key, Usage()))

    def around_path(self, path: str) -> list[ItemRow]:
        """Returns the rows of the items that the execution at `path` is inside."""
        inner = ExecutionId.parse(path)
        nodes_around = set(self._lineage(inner.node))
        rows = []
        for row in self.by_key.values():
            if row.node in nodes_around and inner.is_within(ExecutionId.parse(row.path).steps):
                rows.append(row)
        return rows

    def _lineage(self, node: str | None) -> Iterator[str]:
        """Yields the node and then each node around it."""
        while node:
            yield node
            node = self._parents.get(node)

    def count_cut_off_calls(self) -> None:
        """Adds what the calls that never ended have used, for the sake of the next attempt's totals."""
        for key in list(self._running_calls):
            self._count_call(key)

    def _count_call(self, key: str) -> None:
        usage = self._running_calls.pop(key)
        for row in self._rows_around(key):
            self._usage[row.key] = self._usage.get(row.key, Usage()) + usage

    def _finish(self, ended: NodeFinished) -> None:
        if ended.key in self._running_calls:
            self._count_call(ended.key)
        if ended.role != "item" or not _is_outermost_item(ended):
            return
        row = self._row(ended)
        if row.is_of_backlog:
            return
        row.state = "failed but handled" if ended.handled else ended.status
        row.error = ended.error
        row.words = last_words_of(ended)
        row.branch = row.branch or ended.branch
        self._ended[row.node, row.state] += 1
        if self._is_for_summary and self._ended[row.node, row.state] > ITEMS_IN_A_SUMMARY:
            self.forgotten[row.node] += 1
            del self.by_key[row.key]
            self._usage.pop(row.key, None)

    def _row(self, event: NodeEvent) -> ItemRow:
        if event.key not in self.by_key:
            self.by_key[event.key] = ItemRow(event.node, event.path, event.key, "".join(event.labels[-1:]))
        return self.by_key[event.key]

    def _rows_around(self, key: str) -> Iterator[ItemRow]:
        inner = ExecutionId.parse(key)
        for node in self._lineage(inner.node):
            for depth in range(1, len(inner.steps) + 1):
                row = self.by_key.get(ExecutionId(node, inner.steps[:depth]).key)
                if row:
                    yield row


def _is_outermost_item(event: NodeStarted | NodeFinished) -> bool:
    fan_out = fan_out_of(event.key)
    return fan_out is not None and fan_out == event.parent and not ExecutionId.parse(fan_out).items


ROWS_IN_A_SUMMARY = 8
MOST_BLOCKED_HOSTS = 200


class Start:
    """One time that an execution ran its program. Each agent of a list has one, and so has each run of a check."""

    def __init__(self, started: NodeStarted) -> None:
        self.started = started
        self.finished: NodeFinished | None = None
        self.usage_so_far: Usage | None = None
        """The usage of this start and of those before it."""


class ExecutionRecord:
    """What the events say of one node, item or round in one attempt."""

    def __init__(self, node: str, path: str, key: str, labels: tuple[str, ...]) -> None:
        self.node = node
        self.path = path
        self.key = key
        """The key without its worktrees, as a node and the work in its worktree share a record."""
        self.labels = labels
        self.parent: str | None = None
        """The key of the execution around it."""
        self.began: float | None = None
        self.size: int | None = None
        """How many items it has, or how many rounds it may take."""
        self.started: NodeStarted | None = None
        self.finished: NodeFinished | None = None
        self.last_seen: str | None = None
        """The message of its latest activity, such as an agent's tool call."""
        self.session_id: str | None = None
        self.is_superseded = False
        """The execution failed a check, and a later round has run in its place."""
        self.starts: list[Start] = []
        self.waits: list[NodeActivity] = []
        """What it said while it waited for its turn."""

    @property
    def name(self) -> str:
        return with_labels(self.path, self.labels)

    @property
    def kind(self) -> str | None:
        """The kind of node. For a node in a worktree, it is the kind of its work."""
        event = self.started or self.finished
        return event.kind if event else None

    @property
    def folder(self) -> str | None:
        event = self.finished or self.started
        return event.folder if event else None

    @property
    def error(self) -> ErrorInfo | None:
        return self.finished.error if self.finished else None


class Attempt:
    """The executions, questions, notices and counts of one attempt. `RunState` feeds it the events."""

    def __init__(self, started: AttemptStarted, items: ItemRows, is_for_summary: bool) -> None:
        self._is_for_summary = is_for_summary
        self.started = started
        self.items = items
        self.finished: AttemptFinished | None = None
        self.executions: dict[str, ExecutionRecord] = {}
        self.notices: list[Notice] = []
        self.blocked: dict[str, HostBlocked] = {}
        """The first time that each host was blocked, by host."""
        self.usage: dict[str, UsageReported] = {}
        """The latest report of each execution's usage, by path."""
        self.usage_by_key: dict[str, Usage] = {}
        self.questions: dict[str, QuestionAsked] = {}
        """The questions by the path of their node."""
        self.answers: dict[str, QuestionAnswered] = {}
        """The answers by the id of their question."""
        self.handled_failures = 0
        self.item_totals: Counter[str] = Counter()
        self.item_outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.node_outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        """This and the two counts above are by node, however often it ran."""
        self.last_heard = started.time
        """The time of the latest event."""
        self.forgotten_usage: dict[str, Usage] = defaultdict(Usage)
        """By node, the usage of the executions that a summary has no need to keep."""
        self._last_endings: dict[str, NodeFinished] = {}
        self._failed_checks: dict[str, ExecutionRecord] = {}
        """By path without rounds, the executions that a later round may supersede."""
        self._failures_seen: Counter[tuple[str, bool]] = Counter()

    @property
    def number(self) -> int:
        return self.started.attempt

    @property
    def error(self) -> ErrorInfo | None:
        return self.finished.error if self.finished else None

    @property
    def ended_at_a_limit(self) -> bool:
        """Tells whether the attempt failed with a retryable error whose `retry_at` was yet to come, as at a limit."""
        ended = self.finished
        if not (ended and ended.status == "failed" and ended.error):
            return False
        return ended.error.retryable is not False and (ended.error.retry_at or 0) > ended.time

    @property
    def has_waited(self) -> bool:
        return self.finished is not None and self.finished.status == "waiting"

    @property
    def open_questions(self) -> list[QuestionAsked]:
        return [question for question in self.questions.values() if question.id not in self.answers]

    @property
    def seconds(self) -> float:
        """How long the attempt took. One that was cut off counts up to its last event."""
        if self.finished:
            return self.finished.seconds
        return round(self.last_heard - self.started.time, 3)

    def seconds_in(self, execution: ExecutionRecord) -> float | None:
        """Returns how long the execution ran in this attempt, or None if this attempt did not run it."""
        ended = execution.finished
        if ended and (ended.reused or ended.status == "skipped"):
            return None
        if ended:
            return ended.seconds
        if execution.began is None:
            return None
        return round(max(0, self.last_heard - execution.began), 3)

    def name_of(self, path: str) -> str:
        if path in self.executions:
            return self.executions[path].name
        return path

    def execution(self, event: NodeEvent) -> ExecutionRecord:
        """Returns the record of the event's execution, which its first event makes."""
        record = self.executions.get(event.path)
        if record is None:
            record = ExecutionRecord(event.node, event.path, without_worktrees(event.key), event.labels)
            self.executions[event.path] = record
        if isinstance(event, NodeStarted | NodeFinished) and event.parent:
            parent = without_worktrees(event.parent)
            if parent != record.key:
                record.parent = parent
        return record

    def apply(self, event: Event) -> None:
        match event:
            case NodeStarted():
                execution = self.execution(event)
                execution.started = event
                execution.began = execution.began or event.time
                if event.folder:
                    execution.starts.append(Start(event))
            case NodeFinished() if event.role != "work":  # After its work, a node in a worktree has yet to commit.
                self._finish(event)
            case LoopSized():
                execution = self.execution(event)
                execution.size = event.size
                if execution.kind == "for_each":
                    self.item_totals[event.node] += event.size
            case NodeActivity():
                execution = self.execution(event)
                execution.last_seen = event.message
                if event.kind == "waiting" and not self._is_for_summary:
                    execution.waits.append(event)
            case UsageReported():
                execution = self.execution(event)
                execution.session_id = event.session_id
                self.usage[event.path] = event
                self.usage_by_key[execution.key] = event.usage
                if execution.starts:
                    execution.starts[-1].usage_so_far = event.usage
            case QuestionAsked():
                self.questions[event.path] = event
            case QuestionAnswered():
                self.answers[event.id] = event
            case Notice():
                self.notices.append(event)
            case HostBlocked() if len(self.blocked) < MOST_BLOCKED_HOSTS:
                self.blocked.setdefault(event.host, event)
            case AttemptFinished():
                self.finished = event
        self.last_heard = max(self.last_heard, event.time)
        self.items.apply(event)

    def _finish(self, ended: NodeFinished) -> None:
        execution = self.execution(ended)
        if execution.finished and execution.finished.is_handled_failure:  # A set-up node has run again for a check.
            self.handled_failures -= 1
        execution.finished = ended
        execution.session_id = ended.session_id or execution.session_id
        if execution.starts and execution.starts[-1].started.folder == ended.folder:
            execution.starts[-1].finished = ended
        if ended.is_handled_failure:
            self.handled_failures += 1
        if ended.role == "item":
            self._count_item(ended)
        elif ended.role == "node":
            self.node_outcomes[ended.node][outcome(ended.status, ended)] += 1
        self._supersede_failed_check(execution, ended)
        if self._is_for_summary:
            self._forget_previous_execution(ended)

    def _count_item(self, ended: NodeFinished) -> None:
        self.item_outcomes[ended.node][outcome(ended.status, ended)] += 1
        # A fan-out tells no size in a group that is reused whole, nor in the first records.
        fan_out = self.executions.get(fan_out_of(ended.path) or "")
        if fan_out is None or fan_out.size is None:
            self.item_totals[ended.node] += 1

    def _supersede_failed_check(self, execution: ExecutionRecord, ended: NodeFinished) -> None:
        """Takes a failed check out of the counts once a later round has ended the same work."""
        if "#" not in ended.path:
            return
        work = without_round_numbers(ended.path)
        earlier = self._failed_checks.pop(work, None)
        if earlier and earlier is not execution:
            earlier.is_superseded = True
            if ended.role == "item":
                self.item_outcomes[ended.node] -= Counter(failed=1)
                self.item_totals[ended.node] -= 1
            elif ended.role == "node":
                self.node_outcomes[ended.node] -= Counter(failed=1)
        if ended.error and ended.error.type == CheckError.__name__ and not ended.handled:
            self._failed_checks[work] = execution

    def _forget_previous_execution(self, latest: NodeFinished) -> None:
        """Drops the node's previous execution. Of a loop, a summary needs only the last and the first few failures."""
        earlier = self._last_endings.get(latest.node)
        self._last_endings[latest.node] = latest
        if earlier is None or earlier.path in (earlier.node, latest.path):
            return
        if earlier.status == "failed":
            kind_of_failure = (earlier.node, bool(earlier.handled))
            self._failures_seen[kind_of_failure] += 1
            if self._failures_seen[kind_of_failure] <= ROWS_IN_A_SUMMARY:
                return
        self.executions.pop(earlier.path, None)
        call = self.usage.pop(earlier.path, None)
        if call:
            self.usage_by_key.pop(without_worktrees(call.key), None)
            self.forgotten_usage[call.node] += call.usage

    def by_node(self) -> dict[str, list[ExecutionRecord]]:
        """Returns every node of the file, in its order, with its executions."""
        nodes: dict[str, list[ExecutionRecord]] = {node: [] for node in self.started.nodes}
        for execution in self.executions.values():
            nodes.setdefault(execution.node, []).append(execution)
        return nodes


def outcome(status: str, ended: NodeFinished | None) -> str:
    """Returns the word under which an execution is counted."""
    if ended and ended.strategy:
        return "failed but handled"
    if ended and ended.reused and status != "failed":
        return "reused"
    if status == "pending":
        return "not run"
    return status
