"""Puts what was changed from outside, and the work that is to be reused, before `decision.py`."""

from collections import defaultdict
from collections.abc import Collection, Iterator

from sandrun.engine.context import AttemptContext
from sandrun.engine.resuming import decision
from sandrun.engine.resuming.acts import is_act
from sandrun.engine.resuming.decision import Judgement, Objection, OutsideChange, Work
from sandrun.engine.resuming.history import Record, edits_of
from sandrun.engine.resuming.sites import Site, Sites
from sandrun.events import NodeFinished, lasting
from sandrun.git.layout import repository_of
from sandrun.records.worktrees import WorktreeRecord
from sandrun.text import some


def describe(site: Site) -> str:
    assert site.then
    how = [f"the files {some(list(site.changes))}"] if site.changes else []
    if site.then.commit != site.now.commit:
        how.append(f"its commit, from {(site.then.commit or 'none')[:7]} to {(site.now.commit or 'none')[:7]}")
    where = f"the branch {site.branch}" if site.branch else site.repository
    return f"{where} was changed since the last attempt: {'; '.join(how)}"


class StandingWork:
    """The commands, agent calls and requests whose results are still on record, in the order in which they ended."""

    def __init__(self, attempt: AttemptContext, reused: Collection[str]) -> None:
        """`reused` are the keys that a rehearsal reused."""
        self._attempt, self._nodes, self._reused = attempt, attempt.loaded.graph.nodes, reused
        history = attempt.history
        known = {**history.records, **history.last_settled}.values()
        self.records = [
            record
            for record in sorted(known, key=lambda record: record.order)
            if record.event.kind in ("agent", "run", "http") and record.event.node in self._nodes
            if record.event.key in reused or history.stands(record)
        ]
        self._by_tree: dict[str | None, list[Record]] = defaultdict(list)
        self._worktrees = {each.opened.key: each for each in attempt.worktrees.by_folder.values()}
        for record in self.records:
            self._by_tree[self._tree_of(record.event)].append(record)
        settled = [record for record in self.records if record.event.status == "succeeded"]
        self.acts = [work for work in map(self.work_of, settled) if work.is_act and not work.always_runs]

    def _tree_of(self, event: NodeFinished) -> str | None:
        if event.saw is not None or event.kind == "http":
            return event.tree
        # The first records do not name it.
        around = (self._worktrees.get(key) for key in (*self._attempt.history.around(event.key), None))
        worktree = next(filter(None, around), None)
        return worktree.worktree.folder if worktree else repository_of(self._attempt.directory)

    def in_tree(self, tree: str) -> list[Record]:
        return self._by_tree[tree]

    def work_of(self, record: Record, more_edits: Collection[str] = ()) -> Work:
        """`more_edits` are files that count as edits although git did not track them at the time."""
        event, node, move = record.event, self._nodes[record.event.node], record.event.move
        edits = [*edits_of(event.kind, event.changes), *(c for c in lasting(event.changes) if c.path in more_edits)]
        return Work(
            id=record.id,
            path=event.path,
            kind=event.kind,
            is_reused=event.key in self._reused,
            edits=frozenset((edit.path, edit.after) for edit in edits),
            has_committed=bool(move and move.commit != move.old_commit),
            has_switched=bool(move and move.branch != move.old_branch),
            is_act=is_act(node),
            is_gate=event.kind == "agent" and event.node in self._attempt.definitions.gates,
            always_runs=any(each.spec.always_run for each in node.lineage),
        )

    def follows(self, node_id: str, other: str) -> bool:
        return self._nodes[node_id].follows(self._nodes[other])


async def judge_trees(attempt: AttemptContext, sites: Sites, standing: StandingWork) -> Judgement:
    edited = {change.path for changes in attempt.history.changes.values() for change in changes}
    acts = [act for act in standing.acts if act.is_reused]
    whole = Judgement()
    for tree in sorted(attempt.own_trees):
        site, worktree = await sites.of(tree), attempt.worktrees.by_folder.get(tree)
        made = {change.path for record in standing.in_tree(tree) for change in lasting(record.event.changes)}
        # Running its maker again would overwrite a user's edit, or add to what a worktree has committed.
        tracked = {path for path in made if site.is_tracked(path) and (worktree or path in site.changes)}
        works = [standing.work_of(record, tracked) for record in standing.in_tree(tree)]
        if worktree and worktree.is_merged:
            # Other files may change under merged work in an unbroken run too.
            own_files = [path for path in site.changes if path in made]
            change = OutsideChange(files=own_files) if own_files else None
            whole.objections += _unseen_from_worktree(await sites.of(site.repository), site, made, works, standing)
        elif site.is_changed:
            foreign = [path for path in site.changes if path not in edited]
            if worktree:
                foreign = await _not_from_target(attempt, worktree, site, foreign)
            # A worktree commits the rest itself.
            uncommitted = [] if worktree else site.uncommitted
            change = OutsideChange(files=list(site.changes), uncommitted=uncommitted, foreign=foreign)
        else:
            change = None
        if change:
            judgement = decision.judge_change(change, works, acts, standing.follows)
            whole.rechecks += judgement.rechecks
            whole.objections += judgement.objections
    return whole


async def _not_from_target(attempt: AttemptContext, record: WorktreeRecord, site: Site, paths: list[str]) -> list[str]:
    """Resolving a conflict brings in the target's files, which the merge would have added unchecked anyway."""
    repository, target = record.worktree.repository, record.worktree.target
    if not (paths and target):
        return paths
    on_target = await attempt.trees.contents_in(repository, await attempt.git.tip_of(repository, target), paths)
    return [path for path in paths if on_target[path] != site.changes[path].after]


def _unseen_from_worktree(
    checkout: Site, merged: Site, made: set[str], works: list[Work], standing: StandingWork
) -> Iterator[Objection]:
    """A new worktree would not hold an uncommitted change, so its checks cannot be made to see one."""
    files = [path for path in checkout.uncommitted if path in made and checkout.now.branch == merged.branch]
    checks = decision.checks_among(works) if files else set()
    if check := next((work for work in reversed(works) if work in checks and work.is_reused), None):
        in_checkout = decision.checks_among([standing.work_of(each) for each in standing.in_tree(checkout.repository)])
        if not any(standing.follows(later.id.node, check.id.node) for later in in_checkout):
            message = f"{check.path} checked merged work in a worktree, and cannot see the uncommitted change to"
            yield Objection(f"{message}: {some(files)}", check.id.node)
