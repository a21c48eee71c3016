"""Finds the recorded work that is no longer in the tree, the worktree or the branch that held it."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from sandrun.engine.resuming.history import History, Record
from sandrun.engine.run import Run
from sandrun.errors import GitError, ResumeError, SandboxError
from sandrun.events import FileChange, NodeFinished, WorkDiscarded, lasting
from sandrun.text import some
from sandrun.workspace.copies import is_copy
from sandrun.workspace.git import repository_of
from sandrun.workspace.worktrees import is_intact


async def lost_edits(run: Run) -> list[WorkDiscarded]:
    edits: dict[str, dict[str, list[tuple[FileChange, Record]]]] = defaultdict(lambda: defaultdict(list))
    for record in sorted(run.history.records.values(), key=lambda record: record.order):
        if record.event.kind not in ("agent", "run") or not record.event.changes:
            continue
        stands = _stands(record, run.history)
        for change in record.event.changes:
            if stands or change.before == change.after:
                edits[change.repository][change.path].append((change, record))
    lost: dict[str, NodeFinished] = {}
    files = []
    for repository, by_path in edits.items():
        try:
            now = await _contents(run, repository, by_path)
        except (GitError, SandboxError) as error:
            raise ResumeError(f"it cannot be checked that the run's edits are still there: {error}") from None
        for path, changes in by_path.items():
            if path in now and (undone := _undone(changes, now[path])):
                lost |= {record.event.key: record.event for record in undone}
                files.append(path)
    if not lost:
        return []
    nodes = some(list(dict.fromkeys(event.path for event in lost.values())))
    message = f"this run's changes to {some(files)} are no longer in the tree, so these run again: {nodes}"
    return [WorkDiscarded(keys=list(lost), message=message)]


async def _contents(run: Run, tree: str, paths: Collection[str]) -> dict[str, str | None]:
    """A worktree that is gone has left its work on a branch."""
    record = run.worktrees.by_folder.get(tree)
    if record is None or (is_intact(record.worktree) and not record.finished):
        return await run.trees.contents(tree, paths)
    worktree = record.worktree
    committed = [path for path in paths if not is_copy(worktree, path)]
    if repository_of(Path(worktree.repository)) != worktree.repository:
        return dict.fromkeys(committed)
    return await run.trees.contents_on(worktree.repository, run.worktrees.branch_with_work(record), committed)


def lost_set_up(run: Run) -> Iterator[WorkDiscarded]:
    """What a node left in a worktree without git seeing it, such as installed packages, went with the folder."""
    for record in run.worktrees.by_folder.values():
        if record.finished is None and not is_intact(record.worktree):
            inside = filter(None, map(run.history.records.get, run.history.inside(record.opened.key)))
            unseen = [each.event for each in inside if each.event.kind == "run" and not lasting(each.event.changes)]
            if unseen:
                nodes = some([event.path for event in unseen])
                message = f"the worktree {record.worktree.folder} is gone, so these run again: {nodes}"
                yield WorkDiscarded(keys=[event.key for event in unseen], message=message)


def _stands(record: Record, history: History) -> bool:
    """Whether the next attempt would reuse it. Clean-up counts only with the group that it belongs to."""
    around = [history.records.get(key) for key in history.around(record.event.key)]
    if any(outer and outer.is_settled for outer in around):
        return True
    return record.is_settled and all(each.event.section != "finally" for each in (record, *around) if each)


def _undone(changes: list[tuple[FileChange, Record]], now: str | None) -> list[Record]:
    """Content that the file had earlier means lost work. Content that it never had is the user's own edit."""
    kept = max((count for count, (change, _) in enumerate(changes, 1) if change.after == now), default=0)
    later = changes[kept:]
    if kept or any(now in (change.before, change.committed) for change, _ in later):
        return [record for _, record in later]
    return []
