"""What a run's events add up to: the source of the summary, the JSON result and `show`."""

import re
from collections import Counter, defaultdict
from dataclasses import field, replace

from sandrun.errors import CheckError
from sandrun.events import (
    AttemptFinished,
    AttemptStarted,
    CliIdentified,
    Event,
    FileChange,
    HostBlocked,
    LoopSized,
    NodeActed,
    NodeActivity,
    NodeEvent,
    NodeFinished,
    NodeStarted,
    NodeStatus,
    Notice,
    QuestionAnswered,
    QuestionAsked,
    RunCreated,
    RunStatus,
    TestsWeakened,
    Usage,
    UsageReported,
    WorkRescued,
)
from sandrun.execution_id import ends_in_item, fan_out_of, with_labels, without_worktrees
from sandrun.light_dataclasses import light_dataclass, mutable_dataclass
from sandrun.records.items import ItemRows
from sandrun.records.worktrees import WorktreeRecords

ROWS_IN_A_SUMMARY = 8
MOST_BLOCKED_HOSTS = 200
MOST_UNCOUNTED_ATTEMPTS = 1000
"""So that even a loop that never waits comes to an end."""


@mutable_dataclass
class Start:
    """One time that an execution ran its program. Each agent of a list has one, and so has each run of a check."""

    started: NodeStarted
    finished: NodeFinished | None = None
    usage_so_far: Usage | None = None
    """Its own, and that of the starts before it."""


@mutable_dataclass
class ExecutionRecord:
    """What the events say of one node, item or round in one attempt."""

    node: str
    path: str
    key: str = ""
    """Without `@`, as a node and the work in its worktree share a record."""
    labels: tuple[str, ...] = ()
    parent: str | None = None
    """The key of the execution around it."""
    began: float | None = None
    size: int | None = None
    """How many items it has, or how many rounds it may take."""
    started: NodeStarted | None = None
    finished: NodeFinished | None = None
    last_seen: str | None = None
    session_id: str | None = None
    is_superseded: bool = False
    """It failed a check, and a later round has run in its place."""
    starts: list[Start] = field(default_factory=list)
    waits: list[NodeActivity] = field(default_factory=list)
    """What it said while it waited for its turn."""

    @property
    def name(self) -> str:
        return with_labels(self.path, self.labels)

    @property
    def kind(self) -> str | None:
        """In a worktree, that of its work."""
        event = self.started or self.finished
        return event.kind if event else None

    @property
    def folder(self) -> str | None:
        event = self.finished or self.started
        return event.folder if event else None


@light_dataclass
class NodeState:
    """How one node of the file stands in one attempt."""

    id: str
    status: str
    main: ExecutionRecord | None
    """The node as a whole; for one inside a loop, the execution that failed, or else its last."""
    in_loops: list[ExecutionRecord]


class Attempt:
    def __init__(self, started: AttemptStarted, items: ItemRows) -> None:
        self.started, self.items = started, items
        self.finished: AttemptFinished | None = None
        self.executions: dict[str, ExecutionRecord] = {}
        self.notices: list[Notice] = []
        self.blocked: dict[str, HostBlocked] = {}
        """By host, the first time that each was blocked."""
        self.usage: dict[str, UsageReported] = {}
        self.usage_by_key: dict[str, Usage] = {}
        self.questions: dict[str, QuestionAsked] = {}
        """By path."""
        self.answers: dict[str, QuestionAnswered] = {}
        """By the id of their question."""
        self.handled_failures = 0
        self.item_totals: Counter[str] = Counter()
        self.item_outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        self.node_outcomes: dict[str, Counter[str]] = defaultdict(Counter)
        """All three by node, however often it ran."""
        self.last_heard = started.time
        self.forgotten_usage: dict[str, Usage] = defaultdict(Usage)
        """By node."""
        self._last_passes: dict[str, NodeFinished] = {}
        self._failed_checks: dict[str, ExecutionRecord] = {}
        """By path without rounds, the executions that a later round may supersede."""
        self._failed_passes: Counter[tuple[str, bool]] = Counter()

    @property
    def ended_at_a_limit(self) -> bool:
        """It failed only for being too early: it knew when to come back, and that time had not come."""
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
        """One that was cut off counts up to its last event."""
        return self.finished.seconds if self.finished else round(self.last_heard - self.started.time, 3)

    def seconds_in(self, execution: ExecutionRecord) -> float | None:
        """None if this attempt did not run it."""
        if ended := execution.finished:
            return None if ended.reused or ended.status == "skipped" else ended.seconds
        return None if execution.began is None else round(max(0, self.last_heard - execution.began), 3)

    def name_of(self, path: str) -> str:
        return self.executions[path].name if path in self.executions else path

    def execution(self, event: NodeEvent) -> ExecutionRecord:
        if (record := self.executions.get(event.path)) is None:
            record = ExecutionRecord(event.node, event.path, without_worktrees(event.key), event.labels)
            self.executions[event.path] = record
        if isinstance(event, NodeStarted | NodeFinished) and event.parent:
            parent = without_worktrees(event.parent)
            record.parent = record.parent if parent == record.key else parent
        return record

    def count_item(self, ended: NodeFinished) -> None:
        self.item_outcomes[ended.node][outcome(ended.status, ended)] += 1
        # A fan-out tells no size in a group that is reused whole, nor in the first records.
        fan_out = self.executions.get(fan_out_of(ended.path) or "")
        self.item_totals[ended.node] += fan_out is None or fan_out.size is None

    def supersede_failed_check(self, execution: ExecutionRecord, ended: NodeFinished) -> None:
        """A failed check ends only its round. Once the next round has ended the same work, it no longer counts."""
        if "#" not in ended.path:
            return
        work = re.sub(r"#\d+(?![^\[]*\])", "#", ended.path)  # A `#` between brackets belongs to an item's key.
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

    def forget_pass_before(self, latest: NodeFinished) -> None:
        """Of a node in a loop, a summary needs only the last execution and the first few failures."""
        earlier, self._last_passes[latest.node] = self._last_passes.get(latest.node), latest
        if earlier is None or earlier.path in (earlier.node, latest.path):
            return
        if earlier.status == "failed":
            self._failed_passes[sort := (earlier.node, bool(earlier.handled))] += 1
            if self._failed_passes[sort] <= ROWS_IN_A_SUMMARY:
                return
        self.executions.pop(earlier.path, None)
        if call := self.usage.pop(earlier.path, None):
            self.usage_by_key.pop(without_worktrees(call.key), None)
            self.forgotten_usage[call.node] += call.usage

    def by_node(self) -> dict[str, list[ExecutionRecord]]:
        """Every node of the file, in its order, with its executions."""
        nodes: dict[str, list[ExecutionRecord]] = {node: [] for node in self.started.nodes}
        for execution in self.executions.values():
            nodes.setdefault(execution.node, []).append(execution)
        return nodes


def _counted(attempts: list[Attempt]) -> int:
    at_a_limit = min(sum(attempt.ended_at_a_limit for attempt in attempts), MOST_UNCOUNTED_ATTEMPTS)
    return len(attempts) - at_a_limit - sum(attempt.has_waited for attempt in attempts)


class RunState:
    def __init__(self, created: RunCreated) -> None:
        self.created = created
        self.attempts: list[Attempt] = []
        self.worktrees = WorktreeRecords(created.run_id)
        self.clis: dict[str | None, CliIdentified] = {}
        """By the log folder of each call, which a reused node keeps."""
        self.weakened_tests: dict[str, TestsWeakened] = {}
        """By key, over all attempts."""
        self.rescues: list[WorkRescued] = []
        self.changed_files: dict[tuple[str, str], FileChange] = {}
        """By tree and path, what the agents have changed, and the commands among the tracked files."""
        self.choices_given: dict[str, str] = {}
        """By question id, the answers that wait for the next attempt."""
        self.is_live = False
        self.is_torn = False
        self.is_for_summary = False
        """Then it does not grow with the rounds and items that go by."""
        self._usage_of_items: dict[str, Usage] = {}
        self.unfinished_acts: dict[str, NodeActed] = {}
        """By key, those of the `act_once` nodes that have acted, and that a resume would run again."""
        self._act_holders: dict[str, str | None] = {}
        """By the same keys, the execution around each that has yet to end."""

    def apply(self, event: Event) -> None:
        if isinstance(event, AttemptStarted):
            if self.attempts:
                self.attempts[-1].items.count_cut_off_calls()
            self.attempts.append(Attempt(event, ItemRows(event.nodes, self._usage_of_items, self.is_for_summary)))
        if not self.attempts:
            return
        attempt = self.attempts[-1]
        attempt.last_heard = max(attempt.last_heard, event.time)
        attempt.items.apply(event)
        if isinstance(event, NodeFinished) and event.tree and event.section != "check" and not event.reused:
            self._note_changes(event)
        if isinstance(event, NodeFinished) and self.unfinished_acts:
            self._settle_acts(event)
        match event:
            case TestsWeakened(files=()):  # They have been put back.
                self.weakened_tests.pop(event.key, None)
            case NodeActed() if event.node in attempt.started.act_once:
                self.unfinished_acts[event.key], self._act_holders[event.key] = event, event.key
            case TestsWeakened():
                self.weakened_tests[event.key] = event
            case WorkRescued():
                self.rescues.append(event)
            case NodeStarted():
                execution = attempt.execution(event)
                execution.started, execution.began = event, execution.began or event.time
                if event.folder:
                    execution.starts.append(Start(event))
            case LoopSized():
                execution = attempt.execution(event)
                execution.size = event.size
                if execution.kind == "for_each":
                    attempt.item_totals[event.node] += event.size
            case NodeFinished(role="work"):
                pass  # Its node has yet to commit.
            case NodeFinished():
                execution = attempt.execution(event)
                execution.finished, execution.session_id = event, event.session_id or execution.session_id
                if execution.starts and execution.starts[-1].started.folder == event.folder:
                    execution.starts[-1].finished = event
                attempt.handled_failures += event.is_handled_failure
                if event.role == "item":
                    attempt.count_item(event)
                elif event.role == "node":
                    attempt.node_outcomes[event.node][outcome(event.status, event)] += 1
                attempt.supersede_failed_check(execution, event)
                if self.is_for_summary:
                    attempt.forget_pass_before(event)
            case NodeActivity():
                execution = attempt.execution(event)
                execution.last_seen = event.message
                if event.kind == "waiting" and not self.is_for_summary:
                    execution.waits.append(event)
            case UsageReported():
                attempt.usage[event.path] = event
                execution = attempt.execution(event)
                execution.session_id, attempt.usage_by_key[execution.key] = event.session_id, event.usage
                if execution.starts:
                    execution.starts[-1].usage_so_far = event.usage
            case CliIdentified():
                if not self.is_for_summary and (started := attempt.execution(event).started):
                    self.clis[started.folder] = event
            case QuestionAsked():
                attempt.questions[event.path] = event
            case QuestionAnswered():
                attempt.answers[event.id] = event
            case Notice():
                attempt.notices.append(event)
            case HostBlocked():
                if len(attempt.blocked) < MOST_BLOCKED_HOSTS:
                    attempt.blocked.setdefault(event.host, event)
            case AttemptFinished():
                attempt.finished = event
            case _:
                self.worktrees.apply(event)

    def _settle_acts(self, ended: NodeFinished) -> None:
        """An act is over once it, or something around it, has succeeded or had its failure handled."""
        for key in [key for key, holder in self._act_holders.items() if holder == ended.key]:
            if ended.status == "succeeded" or ended.handled:
                del self.unfinished_acts[key], self._act_holders[key]
            elif ended.status != "waiting":  # That one ends again in the next attempt.
                self._act_holders[key] = ended.parent

    def _note_changes(self, ended: NodeFinished) -> None:
        is_all_work = ended.kind == "agent" or ended.move or ended.tree in self.worktrees.by_folder
        for change in ended.changes:
            place = change.repository, change.path
            if is_all_work or change.committed or place in self.changed_files:
                self.changed_files[place] = replace(self.changed_files.get(place, change), after=change.after)

    @property
    def changed_paths(self) -> list[str]:
        """In whichever tree. A file that was changed and changed back is not among them."""
        return sorted({each.path for each in self.changed_files.values() if each.before != each.after})

    @property
    def status(self) -> RunStatus:
        if self.attempts:
            return self.status_of(self.attempts[-1])
        return "running" if self.is_live else "crashed"

    @property
    def seconds(self) -> float:
        """Of all attempts, without the waits between them."""
        return round(sum(attempt.seconds for attempt in self.attempts), 3)

    @property
    def counted_attempts(self) -> int:
        """Those that count toward `max_attempts`."""
        return _counted(self.attempts)

    @property
    def counts_last_attempt(self) -> bool:
        return not self.attempts or _counted(self.attempts) > _counted(self.attempts[:-1])

    def max_attempts_refusal(self, max_attempts: int) -> str | None:
        """Returns the reason to refuse another attempt, or None if the run has one left."""
        if self.counted_attempts < max_attempts:
            return None
        return f"run {self.created.run_id} has used its max_attempts of {max_attempts}"

    def status_of(self, attempt: Attempt) -> RunStatus:
        if attempt.finished:
            return attempt.finished.status
        return "running" if self.is_live and attempt is self.attempts[-1] else "crashed"

    def node_status(self, execution: ExecutionRecord, attempt: Attempt) -> str:
        if execution.finished:
            return execution.finished.status
        return "running" if self.status_of(attempt) == "running" else "cancelled"

    def nodes(self, attempt: Attempt) -> list[NodeState]:
        """Every node of the file, in its order."""
        states: dict[str, NodeState] = {}
        for node, executions in attempt.by_node().items():
            own = next((each for each in executions if each.path == node), None)
            current = (each for each in executions if not each.is_superseded)
            stopped = (each for each in current if each.finished and each.finished.status == "failed")
            failed = next((each for each in stopped if each.finished and not each.finished.handled), None)
            main = own or failed or (executions[-1] if executions else None)
            if main:
                status = self.node_status(main, attempt)
            else:
                around = states.get(attempt.started.nodes[node] or "")
                status = status_if_not_run(around.status if around else None)
            states[node] = NodeState(node, status, main, [each for each in executions if each is not own])
        return list(states.values())

    def usage_of(self, path: str, attempt: Attempt | None = None) -> Usage:
        """What one node, item or round used, over all attempts. `path` is as in `attempt`, or the last that has it."""
        among = [attempt] if attempt else reversed(self.attempts)
        key = next((each.executions[path].key for each in among if path in each.executions), "")
        return sum((each.usage_by_key[key] for each in self.attempts if key in each.usage_by_key), Usage())

    def usage_by_node(self) -> dict[str, Usage]:
        totals: dict[str, Usage] = defaultdict(Usage)
        for attempt in self.attempts:
            for call in attempt.usage.values():
                totals[call.node] += call.usage
            for node, usage in attempt.forgotten_usage.items():
                totals[node] += usage
        return totals

    @property
    def usage(self) -> Usage:
        return sum(self.usage_by_node().values(), Usage())


def outcome(status: str, ended: NodeFinished | None) -> str:
    """What an execution is counted as."""
    if ended and ended.strategy:
        return "failed but handled"
    if ended and ended.reused and status != "failed":
        return "reused"
    return "not run" if status == "pending" else status


def status_if_not_run(around: str | None) -> NodeStatus:
    """`around` is the status of the nearest node around it. If that has ended well, this one will never run."""
    return "skipped" if around in ("skipped", "succeeded") else "pending"


def nodes_inside_items(attempt: Attempt) -> set[str]:
    """These have no one status: they may end one way in one item, and another in the next."""
    inside: set[str] = set()
    for node, around in attempt.started.nodes.items():
        if around in attempt.item_totals or around in inside:
            inside.add(node)
    return inside


def count_nodes(state: RunState, attempt: Attempt) -> Counter[str]:
    """Each node once, but for those inside items. A check is a part of its node, unless it alone has failed."""
    inside = nodes_inside_items(attempt)
    nodes = {node.id: node for node in state.nodes(attempt) if node.id not in inside}
    counts: Counter[str] = Counter()
    for node in nodes.values():
        owner = nodes.get(attempt.started.nodes.get(node.id) or "")
        has_failed_alone = node.status == "failed" and not (owner and owner.status == "failed")
        if has_failed_alone or not node.id.endswith(".check"):
            counts[outcome(node.status, node.main.finished if node.main else None)] += 1
    return counts


def count_items(state: RunState, attempt: Attempt) -> dict[str, Counter[str]]:
    """By node. Each item is counted once, also one that never started."""
    items = {node: Counter(attempt.item_outcomes.get(node)) for node in attempt.item_totals}
    for each in attempt.executions.values():
        if not each.finished and each.node in items and ends_in_item(each.path) and each.kind != "for_each":
            items[each.node][state.node_status(each, attempt)] += 1
    for node, counts in items.items():
        counts += Counter({"not run": attempt.item_totals[node] - counts.total()})
    return items
