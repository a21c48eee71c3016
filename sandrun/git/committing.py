"""Commits what the nodes left in a worktree, unless that holds a conflict or a copy."""

import os
import re
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.git.caches import is_cache
from sandrun.git.calls import REJECTED_BY_A_HOOK, Git, nul_separated
from sandrun.git.copies import is_copy
from sandrun.git.layout import layout_of
from sandrun.git.step_notes import noted_in_worktree
from sandrun.text import some, to_bytes

_MARKER = "^(<<<<<<<|>>>>>>>) "


def has_conflict_markers(file: Path) -> bool:
    try:
        return not file.is_symlink() and re.search(_MARKER.encode(), file.read_bytes(), re.MULTILINE) is not None
    except OSError:
        return False


async def commit_rest(git: Git, worktree: Worktree, message: str, by_products: Collection[str]) -> None:
    """Commits what the nodes left, but for copies, caches and `by_products`."""
    with noted_in_worktree(git, worktree):
        await _commit_rest(git, worktree, message, by_products)
    await _refuse_committed_copies(git, worktree)


async def _commit_rest(git: Git, worktree: Worktree, message: str, by_products: Collection[str]) -> None:
    folder = worktree.folder
    changes = await uncommitted(git, folder)
    conflicts = [path for state, path in changes if is_conflict(state)]
    if unresolved := [path for path in conflicts if not _is_edited_since_merge(folder, path)]:
        raise _unresolved(
            f"the worktree has unresolved conflicts in {some(unresolved)}",
            "resolve them, `git add` the files, then resume",
        )
    is_merging = layout_of(folder).is_merging()
    has_changes = await _stage(git, worktree, changes, by_products)
    if marked := await _files_with_markers(git, worktree):
        raise _unresolved(f"the worktree has conflict markers in {some(marked)}", "resolve them there, then resume")
    if has_changes or is_merging:
        try:
            await git.run(folder, "commit", "--quiet", "--file=-", access="commit", stdin=to_bytes(message))
        except GitError as error:
            error.is_for_the_agent = error.info.exit_code == REJECTED_BY_A_HOOK
            if error.is_for_the_agent:
                error.note(hint="the repository's hooks reject it; correct the files in the worktree, then resume")
            raise


def is_conflict(state: str) -> bool:
    """`state` is git's two letters for a path."""
    return "U" in state or state in ("AA", "DD")


def _is_edited_since_merge(folder: str, path: str) -> bool:
    """An agent that may only edit cannot `git add`. A file as git left it is one side's, which nobody has chosen."""
    merge, file = layout_of(folder).own / "MERGE_HEAD", Path(folder, path)
    return merge.exists() and (not os.path.lexists(file) or file.lstat().st_mtime_ns > merge.stat().st_mtime_ns)


def _unresolved(message: str, hint: str) -> MergeError:
    error = MergeError(message, hint=hint, retryable=False)
    error.is_for_the_agent = True
    return error


async def return_to_branch(git: Git, worktree: Worktree) -> None:
    """An agent likes to make a branch of its own. If that only adds commits, the worktree's branch takes them."""
    folder, branch = worktree.folder, worktree.branch
    if (now_on := await git.branch_of(folder)) == branch:
        return
    tip, head = await git.tip_of(folder, branch), await git.commit_named(folder, "HEAD")
    is_rebasing = layout_of(folder).is_rebasing()
    if is_rebasing or not head or (tip and not await git.contains(folder, head, tip)):
        where = "in the middle of a rebase" if is_rebasing else f"on {now_on or 'a detached HEAD'}"
        raise GitError(f"the worktree was left {where}; bring its work to the branch {branch} there, then resume")
    with noted_in_worktree(git, worktree):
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

    async def update_index(options: str, paths: list[str]) -> None:
        if paths:
            stdin = nul_separated(paths)
            await git.run(
                worktree.folder, "update-index", *options.split(), "-z", "--stdin", access="commit", stdin=stdin
            )

    work = [(state, path) for state, path in changes if is_work(worktree, state, path, by_products)]
    staged_in_vain = [path for state, path in set(changes) - set(work) if state[0] == "A"]
    # Deletions first: a file may have become a folder.
    deleted = [path for state, path in work if state[1] == "D" and not is_conflict(state)]
    await update_index("--force-remove", staged_in_vain + deleted)
    await update_index("--add", [path for state, path in work if state[1] not in "D " and not is_conflict(state)])
    await update_index("--add --remove", [path for state, path in work if is_conflict(state)])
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


async def _refuse_committed_copies(git: Git, worktree: Worktree) -> None:
    if not worktree.copies:
        return
    added = ("log", "-z", "--format=", "--name-only", "--no-renames", "--diff-filter=A")
    names = (await git.run(worktree.folder, *added, f"{worktree.base}..HEAD", "--", access="read")).fields
    if copies := [path for path in names if is_copy(worktree, path)]:
        fix = f"take it out of the commits on {worktree.branch}, then resume; to prevent this, put it in .gitignore"
        raise GitError(f"a node committed {some(copies)}, which `worktree.copy` brought in; {fix}", retryable=False)


async def own_commits(git: Git, worktree: Worktree, head: str, known: Sequence[str]) -> tuple[str, ...]:
    """Oldest first. The `known` ones stay its own once they have landed, or the worktree is made anew."""
    if head == worktree.base:
        return tuple(known)
    repository = worktree.repository

    async def since(*commits: str) -> list[str]:
        arguments = ("--reverse", "--topo-order", "--no-merges", "--ignore-missing", head, "--not", *commits)
        return (await git.run(repository, "rev-list", *arguments)).text.split()

    # After a merge or a rebase, the target's commits lie between the base and the tip.
    targets = [f"refs/heads/{worktree.target}"] if worktree.target else []
    new = await since(worktree.base, *targets)
    others = [each for each in known if each not in new]
    # One that a rebase or an amend has replaced is on the branch no longer.
    kept = [
        each
        for each in others
        if await git.commit_named(repository, each) and await git.contains(repository, head, each)
    ]
    return (*kept, *new)


async def refuse_early_push(git: Git, worktree: Worktree, head: str) -> None:
    """A node that pushes inside the worktree does so before its work is committed."""
    repository, branch = worktree.repository, worktree.branch
    listing = await git.run(repository, "for-each-ref", "--format=%(objectname) %(refname)", f"refs/remotes/*/{branch}")
    for commit, ref in map(str.split, listing.text.splitlines()):
        if await _was_pushed_since_it_was_made(git, worktree, ref) and not await git.contains(repository, commit, head):
            remote = ref.removeprefix("refs/remotes/").removesuffix(f"/{branch}")
            command = shlex.join(["git", "-C", repository, "push", remote, branch])
            raise GitError(
                f"{branch} was pushed before all its work was committed, so {remote} lacks some of it",
                hint=f"the push belongs in a node after the `worktree`; to go on, push and resume:\n{command}",
                retryable=False,
            )


async def _was_pushed_since_it_was_made(git: Git, worktree: Worktree, ref: str) -> bool:
    """git's reflog tells of a push. It counts in whole seconds, so its file's time is better where it has a file."""
    options = ("--walk-reflogs", "--max-count=1", "--no-show-signature", "--date=unix", "--format=%gd %gs")
    latest = await git.run(worktree.repository, "log", *options, ref, "--")
    pushed = re.search(r"@\{(\d+)\} update by push", latest.text)
    if pushed is None:
        return False
    made_at = Path(worktree.folder, ".git").stat().st_mtime
    reflog = layout_of(worktree.repository).common / "logs" / ref
    return int(pushed[1]) >= int(made_at) and not (reflog.exists() and reflog.stat().st_mtime <= made_at)
