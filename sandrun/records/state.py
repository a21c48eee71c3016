"""What a run's events add up to over all its attempts: its status, its usage, its changes and its worktrees.

The summary, the JSON result and `show` are all made from this.
"""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from sandrun.event_values import Checkout, FileChange, Usage, Worktree
from sandrun.events import (
    AttemptStarted,
    CheckoutNoted,
    CliIdentified,
    Event,
    NodeActed,
    NodeFinished,
    NodeStatus,
    RunCreated,
    RunStatus,
    TestsWeakened,
    WorkRescued,
    WorktreeCommitted,
    WorktreeFinished,
    WorktreeOpened,
    WorktreeTakenOver,
)
from sandrun.execution_id import ExecutionId, ends_in_item
from sandrun.records.attempts import Attempt, ExecutionRecord, ItemRows, outcome

KEPT_SUFFIX = ".kept"
OWNER_SUFFIX = ".owner"


def kept_folder(worktree: Worktree) -> Path:
    """Returns where a worktree's files that are not on its branch go when it is removed."""
    return Path(worktree.folder + KEPT_SUFFIX)


def owner_file(folder: str) -> Path:
    """Returns the link that names the run which has taken a worktree over."""
    return Path(folder + OWNER_SUFFIX)


def owner_of(folder: str) -> str:
    """Returns the id of the run that works in a worktree, which stays in the folder of the run that made it."""
    try:
        return os.readlink(owner_file(folder))
    except OSError:
        return Path(folder).parent.name


def hand_over(folder: str, run_id: str) -> None:
    """Makes a run the owner of a worktree. The owner's id is the text of a link, so that it is never half written."""
    draft = Path(f"{folder}.{run_id}{OWNER_SUFFIX}")
    draft.unlink(missing_ok=True)
    draft.symlink_to(run_id)
    draft.replace(owner_file(folder))


class WorktreeRecord:
    """What a run's events say of one worktree."""

    def __init__(self, run_id: str, opened: WorktreeOpened) -> None:
        self.run_id = run_id
        self.opened = opened
        self.finished: WorktreeFinished | None = None
        self.commits: tuple[str, ...] = ()
        """The worktree's own commits so far, also from before it was made anew."""

    @property
    def worktree(self) -> Worktree:
        return self.opened.worktree

    @property
    def is_merged(self) -> bool:
        return self.finished is not None and self.finished.merged

    @property
    def is_kept(self) -> bool:
        return os.path.isdir(self.worktree.folder)

    @property
    def new_owner(self) -> str | None:
        """The run that has taken it over since."""
        owner = owner_of(self.worktree.folder)
        if self.is_kept and owner != self.run_id:
            return owner
        return None

    @property
    def kept_files(self) -> Path | None:
        folder = kept_folder(self.worktree)
        return folder if folder.is_dir() else None


class WorktreeRecords:
    """The worktrees of a run, and the checkouts that they were made from."""

    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.checkouts: dict[str, Checkout] = {}
        self.by_folder: dict[str, WorktreeRecord] = {}
        self.by_branch: dict[tuple[str, str], WorktreeRecord] = {}
        """The latest worktree on each branch, by repository and branch."""
        self.taken_over: set[str] = set()
        """The folders that another run made, and whose branches may have that run's id in their names."""
        self.folders_by_key: dict[str | None, set[str]] = defaultdict(set)
        self.by_outer_check: dict[str, list[WorktreeRecord]] = defaultdict(list)
        """The finished worktrees whose work a check outside them judges, by the key of that check's execution."""

    def apply(self, event: Event) -> None:
        match event:
            case CheckoutNoted():
                self.checkouts[event.checkout.repository] = event.checkout
            case WorktreeOpened(worktree=worktree):
                record = WorktreeRecord(self._run_id, event)
                if worktree.folder in self.by_folder:
                    record.commits = self.by_folder[worktree.folder].commits
                self.by_folder[worktree.folder] = record
                self.by_branch[worktree.repository, worktree.branch] = record
                self.folders_by_key[event.key].add(worktree.folder)
            case WorktreeTakenOver():
                self.taken_over.add(event.folder)
            case WorktreeFinished():
                self._finish(self.by_folder[event.folder], event)
            case WorktreeCommitted():
                self.by_folder[event.folder].commits = event.commits

    def _finish(self, record: WorktreeRecord, event: WorktreeFinished) -> None:
        record.finished = event
        record.commits = event.commits
        steps = ExecutionId.parse(record.opened.key or "").steps
        for check in (*event.passed_checks, *event.awaited_checks):
            # The check is in some of the worktree's items and rounds, from the outermost on.
            for depth in range(len(steps) + 1):
                self.by_outer_check[ExecutionId(check, steps[:depth]).key].append(record)

    def merged_into(self, worktree: Worktree) -> str | None:
        """Returns the branch that is to get a worktree's work.

        If the run has merged the worktree's target into another branch, the work is followed there.
        """
        visited = set()
        while True:
            visited.add(worktree.branch)
            outer = self.by_branch.get((worktree.repository, worktree.target or ""))
            if outer is None or not outer.is_merged or outer.worktree.branch in visited:
                return worktree.target
            worktree = outer.worktree

    def branch_with_work(self, record: WorktreeRecord) -> str:
        if record.is_merged:
            return self.merged_into(record.worktree) or record.worktree.branch
        return record.worktree.branch


MOST_UNCOUNTED_ATTEMPTS = 1000
"""The most attempts that may end at a usage limit without counting, so that even a loop that never waits ends."""


@dataclass(eq=False, repr=False)
class NodeState:
    """The status of one node of the file in one attempt."""

    id: str
    status: str
    main: ExecutionRecord | None
    """The execution of the node as a whole. For a node in a loop, it is the one that failed, or else the last."""
    in_loops: list[ExecutionRecord]


def _counted(attempts: list[Attempt]) -> int:
    """Counts the attempts but for those that only met a usage limit or stopped at a question."""
    at_a_limit = min(sum(attempt.ended_at_a_limit for attempt in attempts), MOST_UNCOUNTED_ATTEMPTS)
    return len(attempts) - at_a_limit - sum(attempt.has_waited for attempt in attempts)


class RunState:
    """The state of a run. Give `apply` each of its events in order."""

    def __init__(self, created: RunCreated) -> None:
        self.created = created
        self.attempts: list[Attempt] = []
        self.worktrees = WorktreeRecords(created.run_id)
        self.clis: dict[str | None, CliIdentified] = {}
        """The CLI of each call, by the call's log folder, which a reused node keeps."""
        self.weakened_tests: dict[str, TestsWeakened] = {}
        """The tests that agents have weakened in any attempt, by the agent's key."""
        self.rescues: list[WorkRescued] = []
        self.changed_files: dict[tuple[str, str], FileChange] = {}
        """By tree and path, what the agents have changed, and the commands among the tracked files."""
        self.choices_given: dict[str, str] = {}
        """By question id, the answers that wait for the next attempt."""
        self.is_live = False
        self.is_torn = False
        """The journal ends in half a line, which no live runner is writing."""
        self.is_for_summary = False
        """A runner sets this, so that its state does not grow with the rounds and items that go by."""
        self._usage_of_items: dict[str, Usage] = {}
        self.unfinished_acts: dict[str, NodeActed] = {}
        """By key, the `act_once` nodes that have acted and that a resume would run again."""
        self._act_holders: dict[str, str | None] = {}
        """By the same keys, the execution around each that has yet to end."""

    def apply(self, event: Event) -> None:
        if isinstance(event, AttemptStarted):
            self._start_attempt(event)
        if not self.attempts:
            return
        attempt = self.attempts[-1]
        attempt.apply(event)
        match event:
            case NodeFinished():
                self._add_changes(event)
                self._end_acts(event)
            case NodeActed() if event.node in attempt.started.act_once:
                self.unfinished_acts[event.key] = event
                self._act_holders[event.key] = event.key
            case TestsWeakened(files=()):  # They have been put back.
                self.weakened_tests.pop(event.key, None)
            case TestsWeakened():
                self.weakened_tests[event.key] = event
            case WorkRescued():
                self.rescues.append(event)
            case CliIdentified() if not self.is_for_summary:
                started = attempt.execution(event).started
                if started:
                    self.clis[started.folder] = event
            case _:
                self.worktrees.apply(event)

    def _start_attempt(self, started: AttemptStarted) -> None:
        if self.attempts:
            self.attempts[-1].items.count_cut_off_calls()
        items = ItemRows(started.nodes, self._usage_of_items, self.is_for_summary)
        self.attempts.append(Attempt(started, items, self.is_for_summary))

    def _end_acts(self, ended: NodeFinished) -> None:
        """Drops each of `unfinished_acts` once its node, or one around it, has succeeded or had its failure handled."""
        for key in [key for key, holder in self._act_holders.items() if holder == ended.key]:
            if ended.status == "succeeded" or ended.handled:
                del self.unfinished_acts[key]
                del self._act_holders[key]
            elif ended.status != "waiting":  # That one ends again in the next attempt.
                self._act_holders[key] = ended.parent

    def _add_changes(self, ended: NodeFinished) -> None:
        if not ended.tree or ended.reused:
            return
        # What a check leaves untracked is a by-product, and so is what a command leaves in the user's checkout.
        is_in_a_worktree = ended.tree in self.worktrees.by_folder
        is_all_work = ended.kind == "agent" or ended.move or (is_in_a_worktree and ended.section != "check")
        for change in ended.changes:
            place = change.repository, change.path
            if is_all_work or change.committed or place in self.changed_files:
                self.changed_files[place] = replace(self.changed_files.get(place, change), after=change.after)

    @property
    def changed_paths(self) -> list[str]:
        """The changed files of all trees. A file that was changed and changed back is not among them."""
        return sorted({each.path for each in self.changed_files.values() if each.before != each.after})

    @property
    def status(self) -> RunStatus:
        if self.attempts:
            return self.status_of(self.attempts[-1])
        if self.is_live:
            return "running"
        return "crashed"

    @property
    def last_attempt(self) -> Attempt | None:
        """This is None for a run that died before its first attempt."""
        return self.attempts[-1] if self.attempts else None

    @property
    def seconds(self) -> float:
        """The time of all attempts, without the waits between them."""
        return round(sum(attempt.seconds for attempt in self.attempts), 3)

    @property
    def counted_attempts(self) -> int:
        """The number of attempts that count toward `max_attempts`."""
        return _counted(self.attempts)

    @property
    def counts_last_attempt(self) -> bool:
        return not self.attempts or _counted(self.attempts) > _counted(self.attempts[:-1])

    def has_used(self, max_attempts: int) -> bool:
        return self.counted_attempts >= max_attempts

    def max_attempts_refusal(self, max_attempts: int) -> str | None:
        """Returns the reason to refuse another attempt, or None if the run has one left."""
        if not self.has_used(max_attempts):
            return None
        return f"run {self.created.run_id} has used its max_attempts of {max_attempts}"

    def status_of(self, attempt: Attempt) -> RunStatus:
        if attempt.finished:
            return attempt.finished.status
        if self.is_live and attempt is self.attempts[-1]:
            return "running"
        return "crashed"

    def node_status(self, execution: ExecutionRecord, attempt: Attempt) -> str:
        if execution.finished:
            return execution.finished.status
        if self.status_of(attempt) == "running":
            return "running"
        return "cancelled"

    def nodes(self, attempt: Attempt) -> list[NodeState]:
        """Returns the state of every node of the file, in its order."""
        states: dict[str, NodeState] = {}
        for node, executions in attempt.by_node().items():
            main = _main_execution(node, executions)
            if main:
                status = self.node_status(main, attempt)
            else:
                around = states.get(attempt.started.nodes[node] or "")
                status = status_if_not_run(around.status if around else None)
            in_loops = [each for each in executions if each.path != node]
            states[node] = NodeState(node, status, main, in_loops)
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


def _main_execution(node: str, executions: list[ExecutionRecord]) -> ExecutionRecord | None:
    for each in executions:
        if each.path == node:
            return each
    for each in executions:
        ended = each.finished
        if ended and ended.status == "failed" and not ended.handled and not each.is_superseded:
            return each
    return executions[-1] if executions else None


def status_if_not_run(around: str | None) -> NodeStatus:
    """Returns the status of a node that has not run, given that of the nearest node `around` it.

    If the node around has ended well, this one will never run, and counts as skipped.
    """
    if around in ("skipped", "succeeded"):
        return "skipped"
    return "pending"


def nodes_inside_items(attempt: Attempt) -> set[str]:
    """Returns the nodes that have no one status, as they may end one way in one item and another in the next."""
    inside: set[str] = set()
    for node, around in attempt.started.nodes.items():
        if around in attempt.item_totals or around in inside:
            inside.add(node)
    return inside


def count_nodes(state: RunState, attempt: Attempt) -> Counter[str]:
    """Counts each node once, but for those inside items. A check is part of its node, unless it alone failed."""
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
    """Counts the items of each node by outcome, also those that never started."""
    items = {node: Counter(attempt.item_outcomes.get(node)) for node in attempt.item_totals}
    for each in attempt.executions.values():
        if not each.finished and each.node in items and ends_in_item(each.path) and each.kind != "for_each":
            items[each.node][state.node_status(each, attempt)] += 1
    for node, counts in items.items():
        counts += Counter({"not run": attempt.item_totals[node] - counts.total()})
    return items
