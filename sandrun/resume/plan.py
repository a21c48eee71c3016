"""Turns the verdicts on a run's executions into a refusal, or into the next attempt's first events."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.definitions import second_act_refusal
from sandrun.engine.history import edits_of
from sandrun.engine.trees import how_to_switch, wrong_branch
from sandrun.errors import GitError, ResumeError, SandboxError, UsageError
from sandrun.events import Event, Notice, WorkDiscarded, WorkOutdated
from sandrun.execution_id import ExecutionId, is_covered_by, without_labels
from sandrun.git.calls import file_errors
from sandrun.git.recovery import recover
from sandrun.nodes.agent.spec import continues_last_round, session_of
from sandrun.nodes.leaf import LeafNode
from sandrun.providers.registry import ECHO
from sandrun.records.side_files import read_import_note
from sandrun.resume.decision import (
    NOT_SET_UP_AGAIN,
    BranchChoice,
    Request,
    ResumeFacts,
    Verdict,
    Work,
    decide,
    is_on_wrong_branch,
)
from sandrun.resume.facts import FactFinder, nodes_asked_about
from sandrun.text import some, suggest
from sandrun.workflow.graph import Graph, GraphNode, container_around

Verdicts = Mapping[Work, Verdict]


@dataclass(eq=False, repr=False)
class ResumePlan:
    """The verdict on each execution, and whether the next attempt may start."""

    verdicts: Verdicts
    refusal: ResumeError | None
    events: list[Event]
    """The attempt begins with these, and they make its history follow the verdicts."""

    def as_rows(self, graph: Graph) -> list[dict[str, str]]:
        """Returns, in the workflow's order, what becomes of each execution that does work of its own, and why."""
        by_node: dict[str, list[dict[str, str]]] = defaultdict(list)
        for work, verdict in self.verdicts.items():
            if work.is_leaf:
                by_node[work.node.id].append({"node": work.path, "action": verdict.action, "reason": verdict.reason})
        entered = {work.node for work in self.verdicts}
        reused = {work.node for work, verdict in self.verdicts.items() if verdict.action == "reuse"}
        rows = []
        for node in graph.nodes.values():
            rows += by_node[node.id]
            nearest = next((each for each in reversed(node.lineage) if each in entered), None)
            is_open = nearest not in reused or node.section == "check"  # Reused work gets a check that is new.
            if isinstance(node.spec, LeafNode) and nearest is not node and is_open:
                is_sure = nearest not in reused and not any(
                    each.spec.when or each.section == "branch" for each in node.lineage
                )
                action = "run" if is_sure else "may run"
                rows.append({"node": node.id, "action": action, "reason": "it has not run yet"})
        return rows


async def plan_resume(attempt: AttemptContext, start: str | None, afresh: str, is_shown: bool) -> ResumePlan:
    """Plans the next attempt. `attempt` is a rehearsal, and `start` is the argument of `--from`.

    `afresh` is a refusal's advice on how to start a new run. A plan that `is_shown` is only printed, so it repairs
    nothing and works out every reason.
    """
    await _find_images(attempt)
    request = _request(attempt, start)
    attempt.history.questions.nodes_asked_about = nodes_asked_about(attempt)
    has_import_note = read_import_note(attempt.recorder.folder.path) is not None
    try:
        if not is_shown:
            await _recover_checkouts(attempt)
        finder = FactFinder(attempt)
        facts = await finder.gather(needs_rehearsal=is_shown or has_import_note)
        verdicts = decide(facts, request)
        attempt.trees.changed_outside.update(finder.changed)
        refusal = await _choose_branches(attempt, finder, verdicts, facts, request)
    except (GitError, SandboxError) as error:
        raise ResumeError(f"it cannot be checked that the run's work is still there: {error}") from None
    refusal = refusal or _refusal(attempt, finder, facts, request, verdicts, afresh)
    if has_import_note and not refusal:
        refuse_lost_sessions(attempt, {work.id.key for work, each in verdicts.items() if each.action == "reuse"})
    return ResumePlan(verdicts, refusal, [*_notices(finder, verdicts), *_changes_to_the_record(verdicts)])


async def _recover_checkouts(attempt: AttemptContext) -> None:
    """Repairs what a kill left half done, as half a merge would look like a change from outside."""
    for repository in attempt.trees.worktrees.checkouts:
        with file_errors():
            await recover(replace(attempt.trees.git, notes=attempt.recorder.folder.git_recovery), repository)


def _request(attempt: AttemptContext, start: str | None) -> Request:
    request = Request(start=start, accepts_changes=attempt.options.accepts_changes, forces=attempt.options.force)
    if start is None:
        return request
    nodes = attempt.loaded.graph.nodes
    path = without_labels(start)
    node_id = ExecutionId.parse(path).node
    if node_id not in nodes:
        raise UsageError(f"--from: there is no node `{node_id}`; {suggest(node_id, nodes)}")
    if path == node_id:
        return replace(request, from_node=nodes[node_id])
    recorded = attempt.history.executions.keys_by_path
    keys = [key for each, key in recorded.items() if is_covered_by(each, path)]
    if not keys:
        own = [each for each in recorded if ExecutionId.parse(each).node == node_id]
        raise UsageError(f"--from: the run has no `{path}`; {suggest(path, own or [node_id])}")
    return replace(request, from_node=nodes[node_id], from_executions=list(map(ExecutionId.parse, keys)))


async def _choose_branches(
    attempt: AttemptContext, finder: FactFinder, verdicts: Verdicts, facts: ResumeFacts, request: Request
) -> ResumeError | None:
    """Sets the branch that each checkout must stay on, and returns a refusal if one is on another.

    Once a node has changed a checkout, the run stays on that branch, or on the one that a node switched to.
    """
    history = attempt.history
    reused = {work.id.key for work, verdict in verdicts.items() if verdict.action in ("reuse", "refuse")}
    changed_trees = {
        record.event.tree
        for record in history.records.known().values()
        if record.event.section != "check" and edits_of(record.event.kind, history.effects.changes[record.event.key])
    }
    for tree, past in sorted(history.effects.trees.items()):
        was_worked_in = tree in changed_trees or past.moves or past.agents_at_work
        if tree in attempt.trees.worktrees.by_folder or not was_worked_in:
            continue
        change = await finder.outside_changes.of(tree)
        if change.now is None:
            continue
        now = change.now.branch
        choice = _last_choice(attempt, tree, reused)
        reused_choice = choice if choice and choice.is_reused else None
        wanted = reused_choice.branch if reused_choice else now
        left_on = change.then.branch if change.then else wanted
        attempt.trees.branches.at_start[tree] = now
        attempt.trees.branches.chosen[tree] = wanted
        if change.now.commit is None or not is_on_wrong_branch(now, left_on, choice):
            continue
        here = replace(request, accepts_changes=True)
        if reused_choice:
            back = wanted
            here = _starting_at(facts.nodes[reused_choice.node], here)
        elif attempt.options.accepts_changes:
            continue
        elif choice:
            back = choice.old_branch
        else:
            back = left_on
        way_on = f"{how_to_switch(tree, back)}, or go on here with `{_command(attempt, facts, here)}`"
        return ResumeError(f"{wrong_branch(tree, now, back)}; {way_on}")
    return None


def _last_choice(attempt: AttemptContext, tree: str, reused: set[str]) -> BranchChoice | None:
    """Returns the last change of branch in the tree. One in `finally` only tidies up, and counts only if reused."""
    nodes = attempt.loaded.graph.nodes
    for record in reversed(attempt.history.effects.trees[tree].moves):
        event = record.event
        move = event.move
        if move and move.branch != move.old_branch:
            is_reused = event.key in reused and attempt.history.records.is_reusable(record)
            lineage = nodes[event.node].lineage if event.node in nodes else []
            if is_reused or all(each.section != "finally" for each in lineage):
                return BranchChoice(event.node, move.old_branch, move.branch, is_reused)
    return None


def _refusal(
    attempt: AttemptContext,
    finder: FactFinder,
    facts: ResumeFacts,
    request: Request,
    verdicts: Verdicts,
    afresh: str,
) -> ResumeError | None:
    in_doubt = {work: verdict for work, verdict in verdicts.items() if verdict.lifted_by == "--accept-changes"}
    if not in_doubt:
        acts = [work.path for work, verdict in verdicts.items() if verdict.lifted_by == "--force"]
        return second_act_refusal(acts, afresh) if acts else None
    paths_by_reason: dict[str, list[str]] = defaultdict(list)
    for work, verdict in in_doubt.items():
        paths_by_reason[verdict.reason].append(work.path)
    nodes_in_doubt = {work.node for work in in_doubt}
    first = next(node for node in facts.nodes.values() if node in nodes_in_doubt)
    again = _command(attempt, facts, _starting_at(first, request))
    accepted = _command(attempt, facts, replace(request, accepts_changes=True))
    return ResumeError(
        "neither reusing this run's work nor repeating it is clearly right:",
        *(f"- {change}" for change in finder.changed.values()),
        *(f"- {_sentence(paths, reason)}" for reason, paths in paths_by_reason.items()),
        f"To run again from there:  {again}",
        f"To go on all the same:    {accepted}",
        "To settle it for good, make a test a `check`, and give any other command `idempotent: true` or `false`.",
    )


def _sentence(paths: list[str], reason: str) -> str:
    """Puts the paths before the reason, whose `has` becomes `have` if they are several."""
    if len(paths) > 1 and reason.startswith("has "):
        reason = reason.replace("has", "have", 1)
    return f"{some(paths)} {reason}"


def _starting_at(node: GraphNode, request: Request) -> Request:
    return replace(request, start=node.id, from_node=node, from_executions=())


def _command(attempt: AttemptContext, facts: ResumeFacts, request: Request) -> str:
    """Returns the command line for the request, with every flag that it needs so as not to be refused too."""
    needed = {verdict.lifted_by for verdict in decide(facts, request).values()}
    words = ["sandrun", "resume", attempt.recorder.folder.id]
    if request.start:
        words += ["--from", request.start]
    if attempt.options.retries_failed:
        words.append("--failed")
    if request.accepts_changes or "--accept-changes" in needed:
        words.append("--accept-changes")
    if request.forces or "--force" in needed:
        words.append("--force")
    return shlex.join(words)


def _notices(finder: FactFinder, verdicts: Verdicts) -> Iterator[Notice]:
    for change in finder.changed.values():
        yield Notice(message=str(change), level="info")
    not_set_up = [work for work, verdict in verdicts.items() if verdict.reason == NOT_SET_UP_AGAIN]
    if not_set_up:
        why = finder.remade[str(not_set_up[0].tree)]
        paths = some([work.path for work in not_set_up])
        fix = "if one leaves files that git ignores, give it `idempotent: true`"
        yield Notice(message=f"{why}, and these commands do not run again: {paths}; {fix}", level="info")


def _changes_to_the_record(verdicts: Verdicts) -> Iterable[WorkDiscarded]:
    by_reason: dict[tuple[str, str], list[Work]] = defaultdict(list)
    for work, verdict in verdicts.items():
        if verdict.record != "keep":
            by_reason[verdict.record, verdict.reason].append(work)
    for (record, reason), works in by_reason.items():
        leaves = [work for work in works if work.is_leaf] or works
        message = f"{some(list(dict.fromkeys(work.path for work in leaves)))}: to run again, as {reason}"
        event = WorkOutdated if record == "outdate" else WorkDiscarded
        yield event(keys=[work.id.key for work in works], message=message, reason=reason)


def refuse_lost_sessions(attempt: AttemptContext, reused: Collection[str]) -> None:
    """Refuses if a node is sure to continue an agent's session that an import did not bring.

    `reused` holds the keys that the plan reuses. A node that only may run is left to fail when it does.
    """
    nodes = attempt.loaded.graph.nodes
    records = attempt.history.records.latest
    ended = {each.event.node for each in records.values() if each.is_resolved}
    kept = (each.event for key, each in records.items() if key in reused and each.event.status == "succeeded")
    without = {each.node for each in kept if each.kind == "agent" and each.agent != ECHO and not each.session_id}
    for node in nodes.values():
        session = session_of(node)
        if not session:
            continue
        source = node.id.removesuffix(node.name) + session.source
        if source in without:
            is_in_doubt = any(each.id in ended or each.spec.when or each.section == "branch" for each in node.lineage)
            if not (is_in_doubt or continues_last_round(node, nodes[source])):
                fix = f"To begin a new one:  sandrun resume {attempt.recorder.folder.id} --from {source}"
                raise ResumeError(f"{node.id} carries on the session of {source}, which the import did not bring", fix)


async def _find_images(attempt: AttemptContext) -> None:
    """Finds the images that earlier results depend on. If one is unavailable, it refuses and keeps the results."""
    if attempt.confinement is None:
        return
    backends = attempt.confinement.backends
    nodes = attempt.loaded.graph.nodes
    records = (*attempt.history.records.latest.values(), *attempt.history.records.last_resolved.values())
    names = set()
    for record in records:
        for dependency in record.event.saw or ():
            if dependency.startswith("image."):
                names.add(dependency.removeprefix("image."))
    for spec in dict.fromkeys(container_around(nodes[name]) for name in sorted(names) if name in nodes):
        try:
            if spec:
                await backends.start(backends.container(spec))
        except SandboxError as error:
            raise ResumeError(f"it cannot be checked that the run's image is the same: {error}") from None
