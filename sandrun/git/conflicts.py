"""Finds conflicts that were staged or committed with git's markers still in them."""

from sandrun.events import Worktree
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of

_MARKER = "^(<<<<<<<|>>>>>>>) "


async def files_with_markers(git: Git, worktree: Worktree) -> list[str]:
    """In the index. A manual or a test's data may show markers, so they count only once git has had a conflict."""

    async def read(*arguments: str) -> list[str]:
        return (await git.run(worktree.folder, *arguments, access="read", may_exit=(0, 1))).fields

    async def changed_since(commit: str) -> list[str]:
        return await read("diff-index", "--cached", "-z", "--name-only", f"-G{_MARKER}", commit, "--")

    if not (changed := set(await changed_since(worktree.base))):
        return []
    if worktree.target and (tip := await git.tip_of(worktree.repository, worktree.target)):
        changed &= set(await changed_since(tip))
    marked = changed.intersection(await read("grep", "--cached", "-z", "-l", "-I", "-E", _MARKER))
    # The index remembers which files were in conflict, but only until the next checkout or step of a rebase.
    resolved = {entry.partition("\t")[2] for entry in await read("ls-files", "-z", "--resolve-undo")}
    if marked - resolved and await _has_merged_or_rebased(git, worktree):
        return sorted(marked)
    return sorted(marked & resolved)


async def _has_merged_or_rebased(git: Git, worktree: Worktree) -> bool:
    if layout_of(worktree.folder).is_merging():
        return True
    steps = await git.run(worktree.folder, "log", "--walk-reflogs", "--format=%gs", "HEAD", "--", access="read")
    after_conflict = ("commit (merge)", "commit (cherry-pick)", "rebase (continue)", "pull --rebase (continue)")
    return any(step.startswith(after_conflict) for step in steps.text.splitlines())
