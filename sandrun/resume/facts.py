"""Gathers the facts that `decision.py` needs, from the record, the present workflow and the git trees."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import always_runs, is_act, is_reaction, must_act_once
from sandrun.engine.history import Record
from sandrun.engine.leaf import WouldRun
from sandrun.engine.run_node import run_workflow
from sandrun.errors import GitError, MergeError, NotIdempotentError
from sandrun.events import BranchStarted, Event, LoopSized, NodeEvent, NodeFinished, NodeStarted, QuestionAsked
from sandrun.execution_id import ExecutionId, Item
from sandrun.git.worktrees import is_intact
from sandrun.nodes.leaf import LeafNode
from sandrun.records.side_files import read_import_note
from sandrun.resume import format_1_trees as format_1
from sandrun.resume.decision import Ending, Files, Finality, Folder, Outlasts, ResumeFacts, Work
from sandrun.resume.lost_work import LostWork, OutsideChange, OutsideChanges, is_commit, with_lost_files
from sandrun.text import some
from sandrun.workflow.graph import GraphNode


class FactFinder:
    """Describes each recorded execution as a `Work`. The attempt that it is given is a rehearsal."""

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._history = attempt.history
        self._nodes = attempt.loaded.graph.nodes
        self.outside_changes = OutsideChanges(attempt)
        self.changed: dict[str, OutsideChange] = {}
        """These trees were changed from outside while the run's work in them is unfinished."""
        self.remade: dict[str, str] = {}
        """For each tree that has lost the files that git ignores, this says why."""
        self.rehearsal = Rehearsal(attempt)
        history = self._history
        known = history.records.known()
        self._records = {key: record for key, record in known.items() if record.event.node in self._nodes}
        self._finality = Finality(history, self._nodes, attempt.trees.worktrees)
        self._losses: dict[str, str] = {}
        self._stale: dict[str, str] = {}
        self._agent_follows = cache(self._is_followed_by_agent)

    async def gather(self, needs_rehearsal: bool) -> ResumeFacts:
        attempt = self._attempt
        history = self._history
        if history.has_format_1:
            await format_1.complete_history(attempt)
        await self._survey_trees()
        self._losses |= dict.fromkeys(with_lost_files(attempt), "files that `expect.files` names are gone")
        self._stale |= await void_answers(attempt, self.outside_changes)
        tries = second_tries(attempt)
        # The rehearsal is skipped if nothing could be refused, as the attempt itself finds what must run again.
        acts = (self._nodes[act.node] for act in history.acts.values() if act.node in self._nodes)
        if needs_rehearsal or self.changed or self._losses or any(map(must_act_once, acts)):
            await self.rehearsal.run()
        events: dict[str, NodeEvent] = {**history.questions.asked, **history.acts}
        events |= {key: record.event for key, record in self._records.items()}
        works = [
            self._work(event, tries.get(key))
            for key, event in events.items()
            if event.node in self._nodes and not self.rehearsal.leaves_out(key)
        ]
        return ResumeFacts(works, self._nodes)

    async def _survey_trees(self) -> None:
        attempt = self._attempt
        history = self._history
        by_tree: dict[str, list[Record]] = defaultdict(list)
        for record in sorted(self._records.values(), key=lambda record: record.order):
            if record.event.kind in ("agent", "run") and history.records.is_reusable(record):
                tree = self._tree_of(record)
                if tree:
                    by_tree[tree].append(record)
        note = read_import_note(attempt.recorder.folder.path)
        if note:
            for tree, paths in note.missing_before(attempt.number).items():
                self.remade[tree] = f"the import did not bring {some(paths)}"
        for tree in sorted(attempt.trees.own | by_tree.keys()):
            worktree = attempt.trees.worktrees.by_folder.get(tree)
            if worktree and not is_intact(worktree.worktree):
                self.remade[tree] = f"the worktree {tree} is gone"
            if not (worktree and worktree.finished):
                await self._survey(tree, by_tree[tree])

    async def _survey(self, tree: str, records: list[Record]) -> None:
        """Finds the tree's outside changes, the work that they took away, and the checks that they made stale."""
        change = await self.outside_changes.of(tree)
        # After a kill, the changes count as those of the editing agent that was at work there.
        if change.has_new_files and change.is_on_disk and not self._history.effects.trees[tree].agents_at_work:
            self.changed[tree] = change
        lost = LostWork(self._attempt, tree, change, records)
        self._losses |= dict.fromkeys(await lost.commits(), "its commit is gone")
        self._losses |= dict.fromkeys(await lost.edits(), "its edits are gone")
        self._losses |= dict.fromkeys(await lost.branches(), "its branch is gone")
        for record in records:
            if self._is_check(record) and not self._history.executions.is_overtaken(record.event.key):
                passed_on = record.event.snapshot
                if record.event.status == "succeeded" and await self.outside_changes.differs_from(passed_on, change):
                    self._stale[record.event.key] = "the files have changed"

    def _is_check(self, record: Record) -> bool:
        """Tells whether the execution is a check, or a command that stands in for one and passed with no change."""
        event = record.event
        has_passed = event.status == "succeeded" and not (event.changes or event.move)
        return event.section == "check" or (has_passed and event.node in self._attempt.definitions.implied_checks)

    def _tree_of(self, record: Record) -> str | None:
        return record.event.tree or format_1.tree_of(self._attempt, record.event)

    def _work(self, event: NodeEvent, second_try: str | None) -> Work:
        key = event.key
        node = self._nodes[event.node]
        history = self._history
        rehearsal = self.rehearsal
        record = self._records.get(key)
        outlasts = self._finality.of(key)
        tree = self._tree_of(record) if record else None
        return Work(
            id=ExecutionId.parse(key),
            path=event.path,
            node=node,
            is_leaf=record is None or (isinstance(node.spec, LeafNode) and record.event.kind == node.spec.kind),
            is_check=bool(record and self._is_check(record)),
            ending=self._ending(key, record),
            outlasts=outlasts,
            new_input=rehearsal.new_inputs.get(key),
            is_reached=rehearsal.reaches(key),
            loss=self._losses.get(key),
            second_try=second_try,
            stale=self._stale.get(key),
            tree=tree,
            files=self._files(tree),
            folder=self._folder(record, tree) if record and tree else "there",
            always_runs=self._always_runs(node, outlasts),
            may_have_judged=bool(record and tree in self.changed and self._may_have_judged(record)),
            has_acted=key in history.acts and (not is_reaction(node) or key in rehearsal.second_reactions),
            must_act_once=must_act_once(node),
            publishes=is_act(node) and bool(node.spec.idempotent),
        )

    def _ending(self, key: str, record: Record | None) -> Ending:
        if key in self.rehearsal.kept_failures:
            return "handled"
        if key in self.rehearsal.reused and record and record.event.status == "failed":
            return "handled"
        if record is None or not self._history.records.is_reusable(record):
            return "unfinished"
        if record.event.status == "succeeded":
            return "succeeded"
        # The check that a loop's last round failed runs again before another round is paid for.
        is_in_last_round = self._nodes[record.event.node].loop and not self._history.executions.is_overtaken(key)
        if record.event.section == "check" and is_in_last_round and key not in self.rehearsal.reused:
            return "unfinished"
        return "handled"

    def _always_runs(self, node: GraphNode, outlasts: Outlasts) -> bool:
        if outlasts or node.section == "check" or node.id in self._history.questions.nodes_asked_about:
            return False
        return always_runs(node)

    def _files(self, tree: str | None) -> Files:
        if tree is None or tree not in self.changed:
            return "unchanged"
        return "changed since format 1" if self._history.effects.trees[tree].is_from_format_1 else "changed"

    def _folder(self, record: Record, tree: str) -> Folder:
        """Tells what became of the execution's folder. That matters only to a command that may have been set-up."""
        event = record.event
        node = self._nodes[record.event.node]
        if tree not in self.remade or event.kind != "run" or event.section == "check" or is_act(node):
            return "there"
        if self._history.executions.is_overtaken(event.key):
            return "there"
        if not node.says_idempotent and (event.move or event.changes):
            return "there"
        worktree = self._attempt.trees.worktrees.by_folder.get(tree)
        return "removed" if worktree and worktree.finished else "remade"

    def _may_have_judged(self, record: Record) -> bool:
        """Tells whether the execution may have been a test or a review of the files as the run leaves them."""
        event = record.event
        node = self._nodes[event.node]
        history = self._history
        if event.kind == "agent":
            steers_the_run = node.id in self._attempt.definitions.condition_sources
            is_judge = steers_the_run and not (event.move or history.effects.changes[event.key])
        else:
            only_switched = event.move and event.move.branch != event.move.old_branch and not is_commit(record)
            is_judge = event.kind == "run" and not only_switched
        is_set_up_or_clean_up = any(each.spec.always_run or each.section == "finally" for each in node.lineage)
        if (
            not is_judge
            or is_set_up_or_clean_up
            or self._only_has_to_land(record)
            or history.executions.is_overtaken(event.key)
            or self._agent_follows(node)
        ):
            return False
        # A loop that ran out gets new rounds, unless its check now passes.
        loop = node.loop
        if loop and not loop.check:
            ran_out = any(key in history.retries.spent_rounds for key in history.executions.around(event.key))
            if ran_out and any(each.spec.is_editing_agent for each in loop.walk()):
                return False
        return True

    def _only_has_to_land(self, record: Record) -> bool:
        """Tells whether its worktree failed only to commit or merge. The user must change files to mend that."""
        worktree = self._attempt.trees.worktrees.by_folder.get(record.event.tree or "")
        if not worktree:
            return False
        holder = self._history.records.latest.get(worktree.opened.key or "")
        error = holder.event.error if holder else self._history.last_error
        return bool(error and error.type in (MergeError.__name__, GitError.__name__))

    def _is_followed_by_agent(self, node: GraphNode) -> bool:
        return any(agent.follows(node) for agent in self._editing_agents)

    @cached_property
    def _editing_agents(self) -> list[GraphNode]:
        """Returns the editing agents that have run or will, the last first. One in an error branch may never run."""
        events = [record.event for record in self._records.values()]
        has_run = {event.node for event in events if event.status != "skipped"}
        skipped = {event.node for event in events} - has_run
        return [
            node
            for node in reversed(self._nodes.values())
            if node.spec.is_editing_agent
            if node.id in has_run or not any(each.id in skipped or each.section != "nodes" for each in node.lineage)
        ]


class Rehearsal:
    """Walks the workflow without starting anything, to learn which executions can be reused.

    Only a walk can tell, as a prompt or a list is a template over earlier results. Each chain of nodes ends at the
    first that cannot be reused. What runs again only to see new files, as a check does, is assumed to end as before.
    """

    def __init__(self, attempt: AttemptContext) -> None:
        self._attempt = attempt
        self._has_run = False
        self._entered: set[str] = set()
        self._skipped: set[str] = set()
        self._listed: set[str] = set()
        """The lists of these fan-outs are known."""
        self._fan_outs: set[str] = set()
        self.reused: set[str] = set()
        self.new_inputs: dict[str, str] = {}
        """For each execution that would run again, this says what has changed."""
        self.kept_failures: set[str] = set()
        """These failures are not tried again, as their error branch waits for an answer."""
        self.second_reactions: set[str] = set()
        """These executions in `finally` or a `then: stop` branch would act twice on the same ending."""

    async def run(self) -> None:
        self._attempt.recorder.listeners.append(self._apply)
        await run_workflow(self._attempt)
        self._has_run = True

    def reaches(self, key: str) -> bool:
        """Tells whether the walk got as far as the execution. If there was no rehearsal, it is assumed to."""
        return not self._has_run or key in self._entered

    def leaves_out(self, key: str) -> bool:
        """Tells whether the execution is now skipped, or its item is no longer in the list."""
        for each in (key, *self._attempt.history.executions.around(key)):
            if each in self._entered:
                return each in self._skipped or (each != key and each in self._listed)
        return False

    def _apply(self, event: Event) -> None:
        match event:
            case NodeStarted():
                self._entered.add(event.key)
                if event.kind == "for_each":
                    self._fan_outs.add(event.key)
            case LoopSized() if event.key in self._fan_outs:
                self._listed.add(event.key)
            case BranchStarted(then="recover") if event.error.type != WouldRun.__name__:
                self.kept_failures.add(event.key)
            case NodeFinished():
                self._finish(event)

    def _finish(self, event: NodeFinished) -> None:
        self._entered.add(event.key)
        if event.status == "skipped":
            self._skipped.add(event.key)
        elif event.reused:
            self.reused.add(event.key)
        elif event.error and event.error.node == event.path and event.key not in self.kept_failures:
            if event.error.type == NotIdempotentError.__name__:
                self.second_reactions.add(event.key)
            has_reason = event.error.type == WouldRun.__name__ and event.error.message
            self.new_inputs[event.key] = event.error.message if has_reason else "what it is given has changed"


# Questions


async def void_answers(attempt: AttemptContext, outside_changes: OutsideChanges) -> dict[str, str]:
    """Returns the keys of the questions that must be asked again, each with the reason."""
    history = attempt.history
    void = {}
    for question in _current_questions(attempt):
        changes = [await outside_changes.of(tree) for tree in _trees_of(attempt, question)]
        if any(change.has_new_files or change.has_new_commit for change in changes):
            void[question.key] = "the files have changed, so no earlier answer counts"
        elif question.key in history.questions.open and question.tree and history.last_status is None:
            void[question.key] = "the files may have changed, so no earlier answer counts"
    return void


def _current_questions(attempt: AttemptContext) -> Iterator[QuestionAsked]:
    """Yields the questions that wait, and those whose answer would be reused and is not of an earlier round."""
    history = attempt.history
    for key, question in history.questions.asked.items():
        record = history.records.last_resolved.get(key)
        is_answered = record is not None and record.event.status == "succeeded"
        if key in history.questions.open or (is_answered and not history.executions.is_overtaken(key)):
            yield question


def _trees_of(attempt: AttemptContext, question: QuestionAsked) -> Iterator[str]:
    """Yields the trees that a question is about.

    In a worktree, they are that worktree and those made from it. Elsewhere, they are all of the run's trees. Other
    items' worktrees are left out.
    """
    worktrees = attempt.trees.worktrees.by_folder
    asker = ExecutionId.parse(question.key)
    own = worktrees.get(question.tree or "")
    if own and own.is_merged:
        return  # What it allowed is done.
    for tree in sorted(attempt.trees.own):
        other = worktrees.get(tree)
        if other is None:
            if own is None:
                yield tree
        elif other is own or own is None or other.worktree.target == own.worktree.branch:
            step, _ = asker.first_differing_steps(ExecutionId.parse(other.opened.key or "")) or (None, None)
            if not isinstance(step, Item):
                yield tree


def nodes_asked_about(attempt: AttemptContext) -> set[str]:
    """Returns the questions that the run has waited for, and the nodes that led up to them.

    Running one again would change what is being answered, or lose an answer while the run waits for another.
    """
    history = attempt.history
    nodes = attempt.loaded.graph.nodes
    if history.last_status != "waiting":  # Any other ending has run `finally`, which may have undone their work.
        return set()
    asked = {history.questions.asked[key].node for key in history.questions.last_asked} & nodes.keys()
    shown = set(asked)
    for asker in (nodes[name] for name in asked):
        shown.update(name for name, node in nodes.items() if asker.follows(node))
        loop = next((each for each in asker.lineage if each.spec.repeat), None)
        if loop:
            shown.update(node.id for node in loop.walk())  # All of its earlier rounds come before the question.
    return shown


# Handled failures that are tried again


def second_tries(attempt: AttemptContext) -> dict[str, str]:
    """Returns the keys of the handled failures to try again, each with the reason.

    Where only a node's check failed, the check alone is tried again.
    """
    history = attempt.history
    reasons = _read_by_the_failed_node(attempt)
    if attempt.options.retries_failed:
        reasons |= dict.fromkeys(_retried_by_flag(attempt), "it had failed")
    tries = {}
    for record, reason in reasons.items():
        failed_check = next((each for each in record.children if each.event.section == "check"), None)
        if failed_check and record.event.key in history.records.provisional:
            tries[failed_check.event.key] = reason
        else:
            tries[record.event.key] = reason
    return tries


def _handled_failures(attempt: AttemptContext) -> list[Record]:
    records = attempt.history.records.latest.values()
    return [
        each
        for each in records
        if each.event.handled not in (None, "repeat") and each.event.node in attempt.loaded.graph.nodes
    ]


def _retried_by_flag(attempt: AttemptContext) -> list[Record]:
    """Returns the failures that `--failed` retries. One that only told a loop to go on is not among them."""
    history = attempt.history
    definitions = attempt.definitions
    return [
        record
        for record in _handled_failures(attempt)
        if record.event.kind != "for_each"
        if record.event.node not in definitions.loop_judges
        if not (record.event.node in definitions.loop_witnesses and history.executions.is_overtaken(record.event.key))
    ]


def _read_by_the_failed_node(attempt: AttemptContext) -> dict[Record, str]:
    """Returns the handled failures read by the node that failed the run. Without a retry, it would fail again."""
    history = attempt.history
    nodes = attempt.loaded.graph.nodes
    error = history.last_error
    if error is None:
        return {}
    failed = history.records.latest.get(history.executions.keys_by_path.get(error.node or "", ""))
    if failed is None and error.type != "TemplateError":
        return {}
    if failed and failed.event.node not in nodes:
        return {}
    if failed:
        read = _read_by(attempt, nodes[failed.event.node])
        reason = f"{failed.event.path} reads its failure"
    else:
        read = _read_by(attempt, attempt.loaded.graph.root)
        reason = "the output reads its failure"
    again = {}
    for record in _handled_failures(attempt):
        event = record.event
        if event.node in read and all(each.spec.idempotent for each in nodes[event.node].walk()):
            around = (history.records.latest.get(outer) for outer in history.executions.around(event.key))
            in_finished_round = any(outer and outer.event.role == "round" and outer.is_resolved for outer in around)
            if not (in_finished_round or (failed and failed.id.first_differing_steps(record.id))):
                again[record] = reason
    return again


def _read_by(attempt: AttemptContext, reader: GraphNode) -> set[str]:
    """Returns the nodes that `reader` reads, directly or through `value` nodes."""
    read: set[str] = set()
    readers = [reader]
    while readers:
        reader = readers.pop()
        if reader.used:
            readers.append(reader.body)  # The file's `output` is the node's.
        for node_id in attempt.definitions.nodes_read(reader) - read:
            read.add(node_id)
            node = attempt.loaded.graph.nodes[node_id]
            if node.spec.output_form == "data":
                readers.append(node)
    return read
