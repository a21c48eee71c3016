"""Gathers what a resume must know to decide: from the record, the workflow as it is now, and the trees."""

from collections import defaultdict
from functools import cache, cached_property

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming import approvals
from sandrun.engine.resuming.acts import is_act, is_reaction, must_act_once
from sandrun.engine.resuming.decision import Ending, Facts, Files, Folder, Work
from sandrun.engine.resuming.finality import Outlasts
from sandrun.engine.resuming.format_1 import trees as format_1
from sandrun.engine.resuming.history import Record
from sandrun.engine.resuming.lost_work import LostWork, is_commit, with_lost_files
from sandrun.engine.resuming.outside_changes import OutsideChange, OutsideChanges
from sandrun.engine.resuming.rehearsal import Rehearsal
from sandrun.engine.resuming.second_tries import second_tries
from sandrun.errors import GitError, MergeError
from sandrun.events import NodeEvent
from sandrun.execution_id import ExecutionId
from sandrun.git.worktrees import is_intact
from sandrun.nodes.leaf import LeafNode
from sandrun.records.imports import read_import_note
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
        known = history.last_settled | history.records | history.provisional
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
        self._stale |= await approvals.void_answers(attempt, self.outside_changes)
        tries = second_tries(attempt)
        # Otherwise nothing here could be refused, and the attempt itself finds what must run again.
        acts = (self._nodes[act.node] for act in history.acts.values() if act.node in self._nodes)
        if needs_rehearsal or self.changed or self._losses or any(map(must_act_once, acts)):
            await self.rehearsal.run()
        events: dict[str, NodeEvent] = {**history.questions, **history.acts}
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
            if record.event.kind in ("agent", "run") and history.stands(record) and (tree := self._tree_of(record)):
                by_tree[tree].append(record)
        if note := read_import_note(attempt.recorder.folder.path):
            for tree, paths in note.missing_before(attempt.number).items():
                self.remade[tree] = f"the import did not bring {some(paths)}"
        for tree in sorted(attempt.own_trees | by_tree.keys()):
            worktree = attempt.worktrees.by_folder.get(tree)
            if worktree and not is_intact(worktree.worktree):
                self.remade[tree] = f"the worktree {tree} is gone"
            if not (worktree and worktree.finished):
                await self._survey(tree, by_tree[tree])

    async def _survey(self, tree: str, records: list[Record]) -> None:
        change = await self.outside_changes.of(tree)
        # After a kill, the changes count as those of the editing agent that was at work there.
        if change.has_new_files and change.is_on_disk and not self._history.trees[tree].agents_at_work:
            self.changed[tree] = change
        lost = LostWork(self._attempt, tree, change, records)
        self._losses |= dict.fromkeys(await lost.commits(), "its commit is gone")
        self._losses |= dict.fromkeys(await lost.edits(), "its edits are gone")
        self._losses |= dict.fromkeys(await lost.branches(), "its branch is gone")
        for record in records:
            if self._is_check(record) and not self._history.is_overtaken(record.event.key):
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
        if record is None or not self._history.stands(record):
            return "unfinished"
        if record.event.status == "succeeded":
            return "succeeded"
        # The check that a loop's last round failed runs again before another round is paid for.
        is_in_last_round = self._nodes[record.event.node].loop and not self._history.is_overtaken(key)
        if record.event.section == "check" and is_in_last_round and key not in self.rehearsal.reused:
            return "unfinished"
        return "handled"

    def _always_runs(self, node: GraphNode, outlasts: Outlasts) -> bool:
        has_key = any(each.spec.always_run for each in node.lineage)
        return has_key and not outlasts and node.id not in self._history.shown_nodes and node.section != "check"

    def _files(self, tree: str | None) -> Files:
        if tree is None or tree not in self.changed:
            return "unchanged"
        return "changed since format 1" if self._history.trees[tree].is_from_format_1 else "changed"

    def _folder(self, record: Record, tree: str) -> Folder:
        """Only a command that may have been set-up minds that its folder is gone."""
        event, node = record.event, self._nodes[record.event.node]
        if tree not in self.remade or event.kind != "run" or event.section == "check" or is_act(node):
            return "there"
        if self._history.is_overtaken(event.key) or (not node.says_idempotent and (event.move or event.changes)):
            return "there"
        worktree = self._attempt.worktrees.by_folder.get(tree)
        return "removed" if worktree and worktree.finished else "remade"

    def _may_have_judged(self, record: Record) -> bool:
        event, node, history = record.event, self._nodes[record.event.node], self._history
        if event.kind == "agent":
            is_judge = node.id in self._attempt.definitions.gates and not (event.move or history.changes[event.key])
        else:
            only_switched = event.move and event.move.branch != event.move.old_branch and not is_commit(record)
            is_judge = event.kind == "run" and not only_switched
        is_set_up_or_clean_up = any(each.spec.always_run or each.section == "finally" for each in node.lineage)
        if (
            not is_judge
            or is_set_up_or_clean_up
            or self._only_has_to_land(record)
            or history.is_overtaken(event.key)
            or self._agent_follows(node)
        ):
            return False
        # A loop that ran out gets new rounds, unless its check now passes.
        loop = node.loop
        goes_on = loop and not loop.check and any(map(history.spent_rounds.__contains__, history.around(event.key)))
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
