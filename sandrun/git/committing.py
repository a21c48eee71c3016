"""Commits what the nodes left in a worktree, unless that holds a conflict or a copy."""

from collections.abc import Collection

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.git.caches import is_cache
from sandrun.git.calls import Git, nul_separated
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of
from sandrun.git.step_notes import noted_in_worktree
from sandrun.text import some, to_bytes

_MARKER = "^(<<<<<<<|>>>>>>>) "


async def commit_rest(git: Git, worktree: Worktree, message: str, by_products: Collection[str]) -> str:
    """Commits what the nodes left, but for copies, caches and `by_products`. Returns the branch's tip."""
    with noted_in_worktree(git, worktree):
        await _commit_rest(git, worktree, message, by_products)
    head = await git.tip_of(worktree.repository, worktree.branch)
    if head is None:
        raise GitError(f"the worktree's branch {worktree.branch} has been deleted")
    await _refuse_committed_copies(git, worktree, head)
    return head


async def _commit_rest(git: Git, worktree: Worktree, message: str, by_products: Collection[str]) -> None:
    folder = worktree.folder
    await _return_to_branch(git, worktree)
    changes = await uncommitted(git, folder)
    if conflicts := [path for state, path in changes if "U" in state or state in ("AA", "DD")]:
        fix = "resolve them, `git add` the files, then resume"
        raise MergeError(f"the worktree has unresolved conflicts in {some(conflicts)}; {fix}")
    is_merging = layout_of(folder).is_merging()
    has_changes = await _stage(git, worktree, changes, by_products)
    if marked := await _files_with_markers(git, worktree):
        raise MergeError(f"the worktree has conflict markers in {some(marked)}; resolve them there, then resume")
    if has_changes or is_merging:
        try:
            await git.run(folder, "commit", "--quiet", "--file=-", access="commit", stdin=to_bytes(message))
        except GitError as error:
            error.note(hint="the repository's hooks run for this commit; the changes are staged in the worktree")
            raise


async def _return_to_branch(git: Git, worktree: Worktree) -> None:
    """An agent likes to make a branch of its own. If that only adds commits, the worktree's branch takes them."""
    folder, branch = worktree.folder, worktree.branch
    if (now_on := await git.branch_of(folder)) == branch:
        return
    tip, head = await git.tip_of(folder, branch), await git.commit_named(folder, "HEAD")
    is_rebasing = layout_of(folder).is_rebasing()
    if is_rebasing or not head or (tip and not await git.contains(folder, head, tip)):
        where = "in the middle of a rebase" if is_rebasing else f"on {now_on or 'a detached HEAD'}"
        raise GitError(f"the worktree was left {where}; bring its work to the branch {branch} there, then resume")
    await git.run(folder, "update-ref", f"refs/heads/{branch}", head, access="commit")
    await git.run(folder, "symbolic-ref", "HEAD", f"refs/heads/{branch}", access="commit")


async def uncommitted(
    git: Git, tree: str, untracked: str = "all", ignore_submodules: str = "none"
) -> list[tuple[str, str]]:
    """Each changed path, after git's two letters for its state."""
    options = (f"--untracked-files={untracked}", f"--ignore-submodules={ignore_submodules}")
    entries = (await git.run(tree, "status", "--porcelain", "-z", "--no-renames", *options, access="read")).fields
    return [(entry[:2], entry[3:].rstrip("/")) for entry in entries]


def is_work(worktree: Worktree, state: str, path: str, by_products: Collection[str]) -> bool:
    """Whether an uncommitted change belongs on the branch. `state` is git's two letters for it."""
    is_new = state[0] in "?A"
    return not (is_copy(worktree, path) or (is_new and (is_cache(path) or path in by_products)))


async def _stage(git: Git, worktree: Worktree, changes: list[tuple[str, str]], by_products: Collection[str]) -> bool:
    """Returns whether there is anything to commit."""

    async def update_index(option: str, paths: list[str]) -> None:
        if paths:
            stdin = nul_separated(paths)
            await git.run(worktree.folder, "update-index", option, "-z", "--stdin", access="commit", stdin=stdin)

    work = [(state, path) for state, path in changes if is_work(worktree, state, path, by_products)]
    staged_in_vain = [path for state, path in set(changes) - set(work) if state[0] == "A"]
    # Deletions first: a file may have become a folder.
    await update_index("--force-remove", staged_in_vain + [path for state, path in work if state[1] == "D"])
    await update_index("--add", [path for state, path in work if state[1] not in "D "])
    if not work:
        return False
    differs = ("diff-index", "--quiet", "--cached", "--ignore-submodules=none", "HEAD", "--")
    return (await git.run(worktree.folder, *differs, access="read", may_exit=(0, 1))).code == 1


async def _files_with_markers(git: Git, worktree: Worktree) -> list[str]:
    """Those in the index. A manual or a test may show markers, so they count only once git has had a conflict."""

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


async def _refuse_committed_copies(git: Git, worktree: Worktree, head: str) -> None:
    if not worktree.copies or head == worktree.base:
        return
    added = ("log", "-z", "--format=", "--name-only", "--no-renames", "--diff-filter=A")
    names = (await git.run(worktree.folder, *added, f"{worktree.base}..{head}", "--", access="read")).fields
    if copies := [path for path in names if is_copy(worktree, path)]:
        fix = f"take it out of the commits on {worktree.branch}, then resume; to prevent this, put it in .gitignore"
        raise GitError(f"a node committed {some(copies)}, which `worktree.copy` brought in; {fix}", retryable=False)


async def commits_since_base(git: Git, worktree: Worktree, head: str) -> list[str]:
    """Oldest first."""
    if head == worktree.base:
        return []
    repository, before = worktree.repository, [worktree.base]
    # After a rebase, the target's commits lie between the two.
    if worktree.target and not await git.contains(repository, head, worktree.base):
        before += filter(None, [await git.tip_of(repository, worktree.target)])
    listing = await git.run(repository, "rev-list", "--reverse", "--first-parent", head, "--not", *before)
    return listing.text.split()
