"""Before another attempt: finds the recorded work that no longer holds, and refuses an attempt that is not safe."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.layers.group import run_workflow
from sandrun.engine.resuming import approvals, decision, lost_work
from sandrun.engine.resuming.acts import SecondActs
from sandrun.engine.resuming.branches import how_to_switch, wrong_branch
from sandrun.engine.resuming.decision import BranchChoice, Objection, Work
from sandrun.engine.resuming.history import Record
from sandrun.engine.resuming.lost_work import discarding
from sandrun.engine.resuming.outside_changes import StandingWork, describe, judge_trees
from sandrun.engine.resuming.sessions import refuse_lost_sessions
from sandrun.engine.resuming.sites import Site, Sites
from sandrun.errors import GitError, ResumeError, SandboxError, UsageError
from sandrun.events import Event, NodeFinished, Notice, WorkDiscarded, WorkOutdated, lasting
from sandrun.execution_id import ExecutionId
from sandrun.git.calls import file_errors
from sandrun.git.recovery import recover
from sandrun.git.worktrees import is_intact
from sandrun.records.imports import read_import_note
from sandrun.text import some, suggest
from sandrun.workflow.graph import GraphNode


async def plan_resume(attempt: AttemptContext, from_node: str | None, afresh: str) -> list[Event]:
    """Returns the events that the attempt begins with, which the history has been given. Raises ResumeError.

    `attempt` is a rehearsal: it walks the workflow without starting anything, and so shows what would be reused.
    """
    try:
        return await _Planner(attempt).plan(from_node, afresh)
    except (GitError, SandboxError) as error:
        raise ResumeError(f"it cannot be checked that the run's work is still there: {error}") from None


class _Planner:
    def __init__(self, attempt: AttemptContext) -> None:
        self.attempt, self.history, self.sites = attempt, attempt.history, Sites(attempt)
        self.events: list[Event] = []
        attempt.trees.on_disk.noted = self.history.noted_contents()

    def decide(self, events: Iterable[Event]) -> None:
        for event in list(events):
            self.history.apply(event)
            self.events.append(event)

    async def plan(self, from_node: str | None, afresh: str) -> list[Event]:
        attempt = self.attempt
        for repository in attempt.worktrees.checkouts:  # Or half a merge would look like a change from outside.
            with file_errors():
                await recover(replace(attempt.git, notes=attempt.recorder.folder.git_notes), repository)
        asked = [_from_node(attempt, from_node)] if from_node is not None else []
        self.decide([*_failures_worth_another_try(attempt), *asked])
        self.decide(_handled_failures(attempt) if attempt.options.retries_failed else [])
        for tree in sorted(attempt.branches.chosen.keys() | self.trees_of_nodes()):
            if tree not in attempt.worktrees.by_folder:
                await self.check_branch(tree)
        sites = dict.fromkeys([await self.sites.of(tree) for tree in sorted(attempt.own_trees)])
        changed = [site for site in sites if site.is_changed]
        self.decide(Notice(message=describe(site), level="info") for site in changed)
        before = dict(self.history.records)
        lost_edits = await lost_work.lost_edits(attempt, self.sites)
        self.decide([*lost_edits, *await lost_work.lost_commits(attempt, self.sites)])
        self.decide(lost_work.lost_files(attempt))
        lost = [record for key, record in before.items() if key not in self.history.records and not record.children]

        second_acts, reused = SecondActs(self.history.acts, attempt.loaded.graph.nodes), set[str]()
        note = read_import_note(attempt.recorder.folder.path)
        missing = note.missing_before(attempt.number) if note else {}
        if not (changed or lost or second_acts or note or attempt.worktrees.by_folder):
            return await self.with_answers_judged()
        attempt.recorder.listeners += [second_acts.apply, lambda event: _note_reuse(event, reused)]
        await run_workflow(attempt)
        standing = StandingWork(attempt, reused)
        judgement = await judge_trees(attempt, self.sites, standing)
        if not attempt.options.accepts_changes:
            objections = [*judgement.objections, *self.acts_on_lost_work(standing, lost)]
            _refuse(objections, changed, attempt.recorder.folder.id)
        if not attempt.options.force:
            second_acts.refuse(afresh)
        self.recheck(judgement.rechecks, "checks have not seen the present files", "the files have changed")
        if note:
            refuse_lost_sessions(attempt, reused)
        self.set_up_new_worktrees(standing, reused)
        for tree, paths in missing.items():
            self.set_up_again(standing, tree, f"the import did not bring {some(paths)}", "ignored files are missing")
        return await self.with_answers_judged()

    async def with_answers_judged(self) -> list[Event]:
        self.history.shown_nodes = approvals.shown_nodes(self.attempt)
        self.decide(await approvals.void_answers(self.attempt, self.sites))
        return self.events

    def trees_of_nodes(self) -> set[str]:
        return {record.event.tree for record in self.history.records.values() if record.event.tree}

    async def check_branch(self, tree: str) -> None:
        attempt, left, now = self.attempt, self.history.left.get(tree), (await self.sites.of(tree)).now
        record, choice = _last_choice(attempt, tree)
        if record and choice and choice.is_reused and choice.branch and now.commit:
            was_there = left is None or choice.branch in left.tips
            if was_there and not await attempt.git.tip_of(tree, choice.branch):
                self.decide(discarding([record], f"the branch {choice.branch} is gone", "its branch is gone"))
                record, choice = _last_choice(attempt, tree)
        holds = choice is not None and choice.is_reused
        wanted = choice.branch if choice and holds else now.branch
        left_on = left.tree.branch if left else wanted
        is_wrong = now.commit is not None and decision.is_on_wrong_branch(now.branch, left_on, choice)
        if is_wrong and (holds or not attempt.options.accepts_changes):
            back = wanted if holds else choice.old_branch if choice else left_on
            flag = f"--from {record.event.node}" if record and holds else "--accept-changes"
            raise ResumeError(f"{wrong_branch(tree, now.branch, back)}; {how_to_switch(tree, back)}, or pass {flag}")
        attempt.branches.at_start[tree], attempt.branches.chosen[tree] = now.branch, wanted

    def acts_on_lost_work(self, standing: StandingWork, lost: list[Record]) -> list[Objection]:
        """An act that is not idempotent has a refusal of its own, which --force lifts."""
        nodes = self.attempt.loaded.graph.nodes
        works = [standing.work_of(record) for record in lost if record.event.node in nodes]
        acts = [*standing.acts, *(work for work in works if work.is_act and not work.always_runs)]
        acts = [act for act in acts if act.is_reused or nodes[act.id.node].spec.idempotent]
        return decision.objections_of_acts(acts, works, standing.follows)

    def recheck(self, works: Iterable[Work], why: str, reason: str) -> None:
        # Those that run again anyway need no mention, but must not be reused if they turn out not to.
        records = [self.history.records[work.id.key] for work in works if work.id.key in self.history.records]
        self.decide(discarding(records, why, reason, WorkOutdated))

    def set_up_new_worktrees(self, standing: StandingWork, reused: set[str]) -> None:
        """What a node left in a worktree without git seeing it, such as installed packages, went with the folder."""
        history, nodes = self.history, self.attempt.loaded.graph.nodes
        for folder, opened in self.attempt.worktrees.by_folder.items():
            key = opened.opened.key
            if opened.finished and key:
                node = nodes.get(ExecutionId.parse(key).node)
                is_whole = all(each in reused and each in history.records for each in history.children(key))
                is_needed = node is not None and (not is_whole or self.attempt.definitions.has_always_run(node))
            else:
                is_needed = True
            if is_needed and not is_intact(opened.worktree):
                self.set_up_again(standing, folder, f"the worktree {folder} is gone", "its worktree is new")

    def set_up_again(self, standing: StandingWork, tree: str, why: str, reason: str) -> None:
        unseen = (each for each in standing.in_tree(tree) if not (lasting(each.event.changes) or each.event.move))
        works = map(standing.work_of, unseen)
        set_up = (work for work in works if work.kind == "run" and work.is_reused and not work.is_act)
        self.recheck(decision.last_rounds(set_up), why, reason)


def _note_reuse(event: Event, keys: set[str]) -> None:
    if isinstance(event, NodeFinished) and event.reused:
        keys.add(event.key)


def _refuse(objections: list[Objection], changed: list[Site], run_id: str) -> None:
    if objections:
        facts = dict.fromkeys([*map(describe, changed), *(each.message for each in objections)])
        raise ResumeError(
            "neither reusing this run's work nor repeating it is clearly right:",
            *(f"- {fact}" for fact in facts),
            f"To run again from there:  sandrun resume {run_id} --from {objections[0].from_node}",
            f"To go on all the same:    sandrun resume {run_id} --accept-changes",
        )


def _last_choice(attempt: AttemptContext, tree: str) -> tuple[Record | None, BranchChoice | None]:
    """A switch in `finally` only tidies up."""
    nodes = attempt.loaded.graph.nodes
    for record in reversed(attempt.history.moves.get(tree, [])):
        event, lineage = record.event, nodes[record.event.node].lineage if record.event.node in nodes else []
        if event.move and event.move.branch != event.move.old_branch:
            is_reused = attempt.history.stands(record) and not any(each.spec.always_run for each in lineage)
            if is_reused or all(each.section != "finally" for each in lineage):
                return record, BranchChoice(event.path, event.move.old_branch, event.move.branch, is_reused)
    return None, None


def _from_node(attempt: AttemptContext, node_id: str) -> WorkDiscarded:
    nodes = attempt.loaded.graph.nodes
    if (start := nodes.get(node_id)) is None:
        raise UsageError(f"--from: there is no node `{node_id}`; {suggest(node_id, nodes)}")
    again = {node.id for node in nodes.values() if start in node.lineage or node.follows(start)}
    known = {**attempt.history.records, **attempt.history.last_settled}
    keys = [key for key, record in known.items() if record.event.node in again]
    keys += [key for key, question in attempt.history.open_questions.items() if question.node in again]
    message = f"{node_id} and all that follows it run again, as --from asks"
    return WorkDiscarded(keys=list(dict.fromkeys(keys)), message=message, reason="--from asks for it")


def _handled_failures(attempt: AttemptContext) -> list[WorkDiscarded]:
    """A failure that only told a loop to go on, such as a test in an early round, has been dealt with."""
    history, definitions = attempt.history, attempt.definitions
    failures = (
        record
        for key, record in history.records.items()
        if record.event.handled and record.event.kind != "for_each"
        if record.event.node not in definitions.loop_judges
        if not (record.event.node in definitions.loop_witnesses and history.is_overtaken(key))
    )
    return discarding(failures, "--failed asks for the handled failures", "it had failed", WorkOutdated)


def _failures_worth_another_try(attempt: AttemptContext) -> Iterator[WorkDiscarded]:
    """A handled failure is tried again if the node that failed the run reads it: else no attempt could go better."""
    history, nodes = attempt.history, attempt.loaded.graph.nodes
    if history.last_error is None:
        return
    culprit = next((each for each in history.records.values() if each.event.path == history.last_error.node), None)
    if culprit is None and history.last_error.type != "TemplateError":
        return
    if culprit and culprit.event.node not in nodes:
        return
    read = _read_by(attempt, nodes[culprit.event.node] if culprit else attempt.loaded.graph.root)
    again = []
    for key, record in history.records.items():
        event = record.event
        if event.handled and event.node in read and all(each.spec.idempotent for each in nodes[event.node].walk()):
            around = (history.records.get(outer) for outer in history.around(key))
            in_finished_round = any(outer and outer.event.role == "round" and outer.is_settled for outer in around)
            if not (in_finished_round or (culprit and culprit.id.parting(record.id))):
                again.append(event)
    if again:
        reader = culprit.event.path if culprit else "the output"
        message = f"{reader} reads these handled failures, so they run again: {some([each.path for each in again])}"
        yield WorkDiscarded(keys=[event.key for event in again], message=message, reason=f"{reader} reads its failure")


def _read_by(attempt: AttemptContext, reader: GraphNode) -> set[str]:
    """The nodes that it reads, directly or through `value` nodes."""
    read: set[str] = set()
    readers = [reader]
    while readers:
        reader = readers.pop()
        readers += [reader.body] if reader.used else []  # The file's `output` is the node's.
        for node_id in attempt.definitions.nodes_read(reader) - read:
            read.add(node_id)
            if (node := attempt.loaded.graph.nodes[node_id]).spec.output_form == "data":
                readers.append(node)
    return read
