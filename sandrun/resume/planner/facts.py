"""Gathers what a resume must know to decide: from the record, the workflow as it is now, and the trees."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property

from sandrun.engine.context import AttemptContext
from sandrun.errors import GitError, MergeError
from sandrun.events import NodeEvent, QuestionAsked
from sandrun.execution_id import ExecutionId, Item
from sandrun.git.worktrees import is_intact
from sandrun.nodes.leaf import LeafNode
from sandrun.records.imports import read_import_note
from sandrun.resume.acts import is_act, is_reaction, must_act_once
from sandrun.resume.finality import Outlasts
from sandrun.resume.format_1 import trees as format_1
from sandrun.resume.history import Record
from sandrun.resume.planner.decision import Ending, Facts, Files, Folder, Work
from sandrun.resume.planner.lost_work import LostWork, is_commit, with_lost_files
from sandrun.resume.planner.outside_changes import OutsideChange, OutsideChanges
from sandrun.resume.planner.rehearsal import Rehearsal
from sandrun.text import some
from sandrun.workflow.graph import GraphNode


class FactFinder:
    def __init__(self, attempt: AttemptContext) -> None:
        """`attempt` is a rehearsal."""
        self._attempt, self._history, self._nodes = attempt, attempt.history, attempt.loaded.graph.nodes
        self.outside_changes = OutsideChanges(attempt)
        self.changed: dict[str, OutsideChange] = {}
        """By tree, for those in which the run is not finished."""
        self.remade: dict[str, str] = {}
        """By tree, why what its commands left beside git is gone."""
        self.rehearsal = Rehearsal(attempt)
        history = self._history
        known = history.last_resolved | history.records | history.provisional
        self._records = {key: record for key, record in known.items() if record.event.node in self._nodes}
        self._losses: dict[str, str] = {}
        self._stale: dict[str, str] = {}
        self._agent_follows = cache(self._is_followed_by_agent)

    async def gather(self, needs_rehearsal: bool) -> Facts:
        attempt, history = self._attempt, self._history
        if history.has_format_1:
            await format_1.complete_history(attempt)
        await self._survey_trees()
        self._losses |= dict.fromkeys(with_lost_files(attempt), "files that `expect.files` names are gone")
        self._stale |= await void_answers(attempt, self.outside_changes)
        tries = second_tries(attempt)
        # Otherwise nothing here could be refused, and the attempt itself finds what must run again.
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
        return Facts(works, self._nodes)

    async def _survey_trees(self) -> None:
        attempt, history = self._attempt, self._history
        by_tree: dict[str, list[Record]] = defaultdict(list)
        for record in sorted(self._records.values(), key=lambda record: record.order):
            if (
                record.event.kind in ("agent", "run")
                and history.is_reusable(record)
                and (tree := self._tree_of(record))
            ):
                by_tree[tree].append(record)
        if note := read_import_note(attempt.recorder.folder.path):
            for tree, paths in note.missing_before(attempt.number).items():
                self.remade[tree] = f"the import did not bring {some(paths)}"
        for tree in sorted(attempt.trees.own | by_tree.keys()):
            worktree = attempt.worktrees.by_folder.get(tree)
            if worktree and not is_intact(worktree.worktree):
                self.remade[tree] = f"the worktree {tree} is gone"
            if not (worktree and worktree.finished):
                await self._survey(tree, by_tree[tree])

    async def _survey(self, tree: str, records: list[Record]) -> None:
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
        event = record.event
        has_passed = event.status == "succeeded" and not (event.changes or event.move)
        return event.section == "check" or (has_passed and event.node in self._attempt.definitions.implied_checks)

    def _tree_of(self, record: Record) -> str | None:
        return record.event.tree or format_1.tree_of(self._attempt, record.event)

    def _work(self, event: NodeEvent, second_try: str | None) -> Work:
        key, node, history = event.key, self._nodes[event.node], self._history
        record, rehearsal = self._records.get(key), self.rehearsal
        outlasts, tree = self._attempt.finality.of(key), self._tree_of(record) if record else None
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
        if record is None or not self._history.is_reusable(record):
            return "unfinished"
        if record.event.status == "succeeded":
            return "succeeded"
        # The check that a loop's last round failed runs again before another round is paid for.
        is_in_last_round = self._nodes[record.event.node].loop and not self._history.executions.is_overtaken(key)
        if record.event.section == "check" and is_in_last_round and key not in self.rehearsal.reused:
            return "unfinished"
        return "handled"

    def _always_runs(self, node: GraphNode, outlasts: Outlasts) -> bool:
        has_key = any(each.spec.always_run for each in node.lineage)
        return (
            has_key and not outlasts and node.id not in self._history.questions.shown_nodes and node.section != "check"
        )

    def _files(self, tree: str | None) -> Files:
        if tree is None or tree not in self.changed:
            return "unchanged"
        return "changed since format 1" if self._history.effects.trees[tree].is_from_format_1 else "changed"

    def _folder(self, record: Record, tree: str) -> Folder:
        """Only a command that may have been set-up minds that its folder is gone."""
        event, node = record.event, self._nodes[record.event.node]
        if tree not in self.remade or event.kind != "run" or event.section == "check" or is_act(node):
            return "there"
        if self._history.executions.is_overtaken(event.key) or (
            not node.says_idempotent and (event.move or event.changes)
        ):
            return "there"
        worktree = self._attempt.worktrees.by_folder.get(tree)
        return "removed" if worktree and worktree.finished else "remade"

    def _may_have_judged(self, record: Record) -> bool:
        event, node, history = record.event, self._nodes[record.event.node], self._history
        if event.kind == "agent":
            is_judge = node.id in self._attempt.definitions.condition_sources and not (
                event.move or history.effects.changes[event.key]
            )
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
        goes_on = (
            loop
            and not loop.check
            and any(map(history.spent_rounds.__contains__, history.executions.around(event.key)))
        )
        return not (loop and goes_on and any(map(_is_editing_agent, loop.walk())))

    def _only_has_to_land(self, record: Record) -> bool:
        """Whether its worktree's work was done and not committed or merged. To mend that, one must change files."""
        worktree = self._attempt.worktrees.by_folder.get(record.event.tree or "")
        holder = self._history.records.get(worktree.opened.key or "") if worktree else None
        error = holder.event.error if holder else self._history.last_error
        return bool(worktree and error and error.type in (MergeError.__name__, GitError.__name__))

    def _is_followed_by_agent(self, node: GraphNode) -> bool:
        return any(agent.follows(node) for agent in self._editing_agents)

    @cached_property
    def _editing_agents(self) -> list[GraphNode]:
        """Those that have run or are yet to, the last first. One in an error branch may never."""
        events = [record.event for record in self._records.values()]
        has_run = {event.node for event in events if event.status != "skipped"}
        skipped = {event.node for event in events} - has_run
        return [
            node
            for node in reversed(self._nodes.values())
            if _is_editing_agent(node)
            if node.id in has_run or not any(each.id in skipped or each.section != "nodes" for each in node.lineage)
        ]


def _is_editing_agent(node: GraphNode) -> bool:
    return node.spec.calls_agent and node.spec.may_edit


async def void_answers(attempt: AttemptContext, outside_changes: OutsideChanges) -> dict[str, str]:
    """By key, the questions that are to be put again, each with the reason."""
    history, void = attempt.history, {}
    for question in _standing_questions(attempt):
        changes = [await outside_changes.of(tree) for tree in _trees_of(attempt, question)]
        if any(change.has_new_files or change.has_new_commit for change in changes):
            void[question.key] = "the files have changed, so no earlier answer counts"
        elif question.key in history.questions.open and question.tree and history.last_status is None:
            void[question.key] = "the files may have changed, so no earlier answer counts"
    return void


def _standing_questions(attempt: AttemptContext) -> Iterator[QuestionAsked]:
    """Those that wait, and those whose answer would be reused. One that a later round has overtaken is spent."""
    history = attempt.history
    for key, question in history.questions.asked.items():
        record = history.last_resolved.get(key)
        is_answered = record is not None and record.event.status == "succeeded"
        if key in history.questions.open or (is_answered and not history.executions.is_overtaken(key)):
            yield question


def _trees_of(attempt: AttemptContext, question: QuestionAsked) -> Iterator[str]:
    """In a worktree, that one and those made from it. Elsewhere, all of the run's but for other items' worktrees."""
    worktrees, asker = attempt.worktrees.by_folder, ExecutionId.parse(question.key)
    own = worktrees.get(question.tree or "")
    if own and own.is_merged:
        return  # What it allowed is done.
    for tree in sorted(attempt.trees.own):
        other = worktrees.get(tree)
        if other is None:
            if own is None:
                yield tree
        elif other is own or own is None or other.worktree.target == own.worktree.branch:
            step, _ = asker.parting(ExecutionId.parse(other.opened.key or "")) or (None, None)
            if not isinstance(step, Item):
                yield tree


def shown_nodes(attempt: AttemptContext) -> set[str]:
    """The questions that the run has waited for, and the nodes that led up to them.

    Running one again would change what is being answered, or lose an answer while the run waits for another.
    """
    history, nodes = attempt.history, attempt.loaded.graph.nodes
    if history.last_status != "waiting":  # Any other ending has run `finally`, which may have undone their work.
        return set()
    asked = {history.questions.asked[key].node for key in history.questions.last_asked} & nodes.keys()
    shown = set(asked)
    for asker in (nodes[name] for name in asked):
        shown.update(name for name, node in nodes.items() if asker.follows(node))
        if loop := next((each for each in asker.lineage if each.spec.repeat), None):
            shown.update(node.id for node in loop.walk())  # All of its earlier rounds come before the question.
    return shown


def second_tries(attempt: AttemptContext) -> dict[str, str]:
    """By key, the reason. Where a node's check failed, that alone is tried again."""
    history = attempt.history
    reasons = _read_by_the_culprit(attempt)
    if attempt.options.retries_failed:
        reasons |= dict.fromkeys(_asked_for(attempt), "it had failed")
    tries = {}
    for record, reason in reasons.items():
        failed_check = next((each for each in record.children if each.event.section == "check"), None)
        key = failed_check.event.key if failed_check and record.event.key in history.provisional else record.event.key
        tries[key] = reason
    return tries


def _handled_failures(attempt: AttemptContext) -> list[Record]:
    records = attempt.history.records.values()
    return [
        each
        for each in records
        if each.event.handled not in (None, "repeat") and each.event.node in attempt.loaded.graph.nodes
    ]


def _asked_for(attempt: AttemptContext) -> list[Record]:
    """By `--failed`. A failure that only told a loop to go on, such as a test in an early round, is dealt with."""
    history, definitions = attempt.history, attempt.definitions
    return [
        record
        for record in _handled_failures(attempt)
        if record.event.kind != "for_each"
        if record.event.node not in definitions.loop_judges
        if not (record.event.node in definitions.loop_witnesses and history.executions.is_overtaken(record.event.key))
    ]


def _read_by_the_culprit(attempt: AttemptContext) -> dict[Record, str]:
    """Those that the node which failed the run reads: without them, no attempt could go better."""
    history, nodes, error = attempt.history, attempt.loaded.graph.nodes, attempt.history.last_error
    if error is None:
        return {}
    culprit = history.records.get(history.executions.keys_by_path.get(error.node or "", ""))
    if culprit is None and error.type != "TemplateError":
        return {}
    if culprit and culprit.event.node not in nodes:
        return {}
    read = _read_by(attempt, nodes[culprit.event.node] if culprit else attempt.loaded.graph.root)
    reason = f"{culprit.event.path if culprit else 'the output'} reads its failure"
    again = {}
    for record in _handled_failures(attempt):
        event = record.event
        if event.node in read and all(each.spec.idempotent for each in nodes[event.node].walk()):
            around = (history.records.get(outer) for outer in history.executions.around(event.key))
            in_finished_round = any(outer and outer.event.role == "round" and outer.is_resolved for outer in around)
            if not (in_finished_round or (culprit and culprit.id.parting(record.id))):
                again[record] = reason
    return again


def _read_by(attempt: AttemptContext, reader: GraphNode) -> set[str]:
    """The nodes that it reads, directly or through `value` nodes."""
    read: set[str] = set()
    readers = [reader]
    while readers:
        reader = readers.pop()
        if reader.used:
            readers.append(reader.body)  # The file's `output` is the node's.
        for node_id in attempt.definitions.nodes_read(reader) - read:
            read.add(node_id)
            if (node := attempt.loaded.graph.nodes[node_id]).spec.output_form == "data":
                readers.append(node)
    return read
