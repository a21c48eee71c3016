"""The change that a question is about: all that approving would deliver, whichever node or attempt has made it."""

from dataclasses import replace

from sandrun.engine.context import AttemptContext
from sandrun.engine.execution import NodeExecution
from sandrun.errors import GitError
from sandrun.events import FileChange, QuestionAsked, Snapshot, Worktree
from sandrun.git.calls import Git, file_errors
from sandrun.records.files import DIFF_FILE
from sandrun.text import some

_MOST_FILES = 1000


async def with_diff(execution: NodeExecution, question: QuestionAsked) -> QuestionAsked:
    """Writes the diff into the node's folder. The question that it returns names that file, and those that changed."""
    from sandrun.git.diffs import unified_diff

    attempt, recorder, tree = execution.attempt, execution.attempt.recorder, question.tree
    if tree is None or attempt.tree_use[tree].is_unreadable:
        return question
    paths: list[str] = []
    diffs: list[str] = []
    try:
        with file_errors():
            for before, after in await _spans(execution, tree):
                changes = await attempt.snapshots.changes(before, after)
                delivered = [each for each in changes if not _stays_behind(attempt, each)]
                paths += [each.path for each in delivered]
                git = attempt.snapshots.reader(tree)
                diffs.append(await unified_diff(git, before, after, delivered, recorder.masker, _MOST_FILES))
    except GitError as error:
        return replace(question, changes=f"not known, as {error}", diff=None)
    file = recorder.folder.path / str(execution.folder) / DIFF_FILE
    if paths or question.diff:
        recorder.write_masked(file, diffs)
    return replace(question, changes=some(list(dict.fromkeys(paths))), diff=str(file) if paths else None)


async def _spans(execution: NodeExecution, tree: str) -> list[tuple[Snapshot, Snapshot]]:
    """For a worktree, from where it left its target. For any other tree, from how the run found it."""
    attempt, snapshots = execution.attempt, execution.attempt.snapshots
    record, checkout = attempt.worktrees.by_folder.get(tree), attempt.worktrees.checkouts.get(tree)
    first = attempt.tree_use[tree].first_snapshot
    if not (record or checkout or first):
        return []
    now = snapshots.latest(tree) or await snapshots.take(tree)
    if record:
        settings = [node.spec.worktree for node in execution.node.lineage if node.spec.worktree]
        will_merge = bool(settings and settings[-1].merge)
        fork = await _fork_of(attempt.git, record.worktree, will_merge)
        return [(await snapshots.of_commit(tree, fork), now)]
    first = first or now
    if checkout and first.commit and first.commit != checkout.commit:
        # Worktrees have landed before any node worked here.
        landed = await snapshots.of_commit(tree, checkout.commit), await snapshots.of_commit(tree, first.commit)
        return [landed, (first, now)]
    return [(first, now)]


async def _fork_of(git: Git, worktree: Worktree, will_merge: bool) -> str:
    """What it has taken in from its target is none of its work. A merge also delivers the branch's older commits."""
    target = worktree.target and await git.tip_of(worktree.repository, worktree.target)
    if not target:
        return worktree.base
    heads = [f"refs/heads/{worktree.branch}"]
    if being_merged := await git.commit_named(worktree.folder, "MERGE_HEAD"):
        heads.append(being_merged)
    fork = (await git.run(worktree.repository, "merge-base", target, *heads, may_exit=(0, 1))).text
    if fork and (will_merge or await git.contains(worktree.repository, fork, worktree.base)):
        return fork
    return worktree.base


def _stays_behind(attempt: AttemptContext, change: FileChange) -> bool:
    """A file that a check has made, or that holds sandrun's own output, is in no commit."""
    tree = change.repository
    return attempt.tree_use[tree].is_by_product(change) or change.path in attempt.snapshots.sorter.own_files[tree]
