"""A worktree's life: made or entered again, committed, and removed once its branch holds all that is in it."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError, MergeError
from sandrun.events import Worktree
from sandrun.text import some, to_bytes
from sandrun.workspace.copies import copy_missing, edited_copies, is_copy
from sandrun.workspace.git import Git, layout_of
from sandrun.workspace.locks import exclusively

_SUBMODULE_MODE = "160000"


def is_intact(worktree: Worktree) -> bool:
    """Whether its folder is there and its repository knows it. After a fresh clone, only the first may hold."""
    try:
        return layout_of(Path(worktree.folder)).common == layout_of(Path(worktree.repository)).common
    except OSError:
        return False


async def enter(git: Git, worktree: Worktree) -> None:
    """Each step is skipped if it is done, so this also finishes what a killed run began."""
    if not is_intact(worktree):
        await _add(git, worktree)
    # git writes the index last, so without one the files are not all there, and no node has run.
    if not os.path.lexists(layout_of(Path(worktree.folder)).own / "index"):
        await git.run(worktree.folder, "read-tree", "-u", "--reset", "HEAD", access="commit")
    if worktree.copies:
        await asyncio.to_thread(copy_missing, worktree)


def set_aside(worktree: Worktree) -> Path | None:
    """Moves a folder that is no worktree any more out of the way. Returns where its files now are."""
    folder = Path(worktree.folder)
    if is_intact(worktree) or not any(path.name != ".git" for path in folder.glob("*")):
        return None
    return folder.rename(f"{folder}.orphaned-{time.time_ns()}")


async def _add(git: Git, worktree: Worktree) -> None:
    repository, folder, branch = worktree.repository, worktree.folder, worktree.branch
    shutil.rmtree(folder, ignore_errors=True)  # At most a `.git` is left in it.
    async with exclusively(repository, git.seconds):
        holders = await checkouts(git, repository)
        if folder in holders:
            await git.run(repository, "worktree", "remove", "--force", "--force", "--", folder, must_finish=True)
        if holder := next((path for path, held in holders.items() if held == branch and path != folder), None):
            fix = "name another branch, or resume the run that works there, or free it with `git worktree remove`"
            raise GitError(f"the branch {branch} is checked out in {holder}; {fix}")
        exists = await git.tip_of(repository, branch)
        what = ("--", folder, branch) if exists else ("--no-track", "-b", branch, "--", folder, worktree.base)
        # The files come later, outside the lock, so that many worktrees fill at once.
        await git.run(repository, "worktree", "add", "--quiet", "--no-checkout", *what, must_finish=True)


async def checkouts(git: Git, repository: str) -> dict[str, str | None]:
    """Every tree of the repository, with its branch."""
    found: dict[str, str | None] = {}
    for entry in (await git.run(repository, "worktree", "list", "--porcelain")).text.split("\n\n"):
        facts = dict(line.partition(" ")[::2] for line in entry.split("\n"))
        found[facts["worktree"]] = facts.get("branch", "").removeprefix("refs/heads/") or None
    return found


async def commit_rest(git: Git, worktree: Worktree, message: str) -> str:
    """Commits what the nodes left, but for the copies. Returns the branch's tip."""
    folder = worktree.folder
    await _return_to_branch(git, worktree)
    changes = await _status(git, worktree)
    if conflicts := [path for state, path in changes if "U" in state or state in ("AA", "DD")]:
        fix = "resolve them, `git add` the files, then resume"
        raise MergeError(f"the worktree has unresolved conflicts in {some(conflicts)}; {fix}")
    is_merging = (layout_of(Path(folder)).own / "MERGE_HEAD").exists()
    if await _stage(git, worktree, changes) or is_merging:
        try:
            await git.run(folder, "commit", "--quiet", "--file=-", access="commit", stdin=to_bytes(message))
        except GitError as error:
            error.note(hint="the repository's hooks run for this commit; the changes are staged in the worktree")
            raise
    head = await git.tip_of(worktree.repository, worktree.branch)
    if head is None:
        raise GitError(f"the worktree's branch {worktree.branch} has been deleted")
    await _refuse_committed_copies(git, worktree, head)
    return head


async def _return_to_branch(git: Git, worktree: Worktree) -> None:
    """An agent likes to make a branch of its own. If that only adds commits, the worktree's branch takes them."""
    folder, branch = worktree.folder, worktree.branch
    if (now_on := await git.branch_of(folder)) == branch:
        return
    tip, head = await git.tip_of(folder, branch), await git.commit_named(folder, "HEAD")
    is_rebasing = any(layout_of(Path(folder)).own.glob("rebase-*"))
    if is_rebasing or not head or (tip and not await git.contains(folder, head, tip)):
        where = "in the middle of a rebase" if is_rebasing else f"on {now_on or 'a detached HEAD'}"
        raise GitError(f"the worktree was left {where}; bring its work to the branch {branch} there, then resume")
    await git.run(folder, "update-ref", f"refs/heads/{branch}", head, access="commit")
    await git.run(folder, "symbolic-ref", "HEAD", f"refs/heads/{branch}", access="commit")


async def _status(git: Git, worktree: Worktree) -> list[tuple[str, str]]:
    options = ("--porcelain", "-z", "--no-renames", "--untracked-files=all", "--ignore-submodules=none")
    entries = (await git.run(worktree.folder, "status", *options, access="read")).fields
    return [(entry[:2], entry[3:].rstrip("/")) for entry in entries]


async def _stage(git: Git, worktree: Worktree, changes: list[tuple[str, str]]) -> bool:
    """Returns whether there is anything to commit."""

    async def run(*arguments: str, paths: list[str]) -> None:
        if paths:
            await git.run(worktree.folder, *arguments, access="commit", stdin=os.fsencode("\0".join([*paths, ""])))

    staged_copies = [path for state, path in changes if state[0] == "A" and is_copy(worktree, path)]
    await run("update-index", "--force-remove", "-z", "--stdin", paths=staged_copies)
    # Deletions first: a file may have become a folder.
    work = sorted((change for change in changes if not is_copy(worktree, change[1])), key=lambda c: c[0][1] != "D")
    await run(
        "update-index", "--force-remove", "-z", "--stdin", paths=[path for state, path in work if state[1] == "D"]
    )
    await run("update-index", "--add", "-z", "--stdin", paths=[path for state, path in work if state[1] not in "D "])
    if not work:
        return False
    differs = ("diff-index", "--quiet", "--cached", "--ignore-submodules=none", "HEAD", "--")
    return (await git.run(worktree.folder, *differs, access="read", may_exit=(0, 1))).code == 1


async def _refuse_committed_copies(git: Git, worktree: Worktree, head: str) -> None:
    if not worktree.copies or head == worktree.base:
        return
    added = (
        "log",
        "-z",
        "--format=",
        "--name-only",
        "--no-renames",
        "--diff-filter=A",
        f"{worktree.base}..{head}",
        "--",
    )
    names = (await git.run(worktree.folder, *added, access="read")).fields
    if copies := [path for path in names if is_copy(worktree, path)]:
        fix = f"take it out of the commits on {worktree.branch}, then resume; to prevent this, put it in .gitignore"
        raise GitError(f"a node committed {some(copies)}, which `worktree.copy` brought in; {fix}", retryable=False)


async def commits_since_base(git: Git, worktree: Worktree, head: str) -> list[str]:
    """Oldest first."""
    if head == worktree.base:
        return []
    listing = await git.run(worktree.repository, "rev-list", "--reverse", "--first-parent", f"{worktree.base}..{head}")
    return listing.text.split()


async def why_keep(git: Git, worktree: Worktree) -> str | None:
    """What its folder holds that its branch does not. Ignored files count for nothing, as they do for git."""
    if not is_intact(worktree):
        return "its repository no longer knows it"
    if (now_on := await git.branch_of(worktree.folder)) != worktree.branch:
        return f"it is on {now_on or 'a detached HEAD'}"
    if not os.path.lexists(layout_of(Path(worktree.folder)).own / "index"):
        return None
    paths = [path for _, path in await _status(git, worktree)]
    if uncommitted := [path for path in paths if not is_copy(worktree, path)]:
        return f"it has uncommitted changes to {some(uncommitted)}"
    if edited := edited_copies(worktree, [*paths, *worktree.copies]):
        return f"its copy of {some(edited)} was edited"
    differences = (await git.run(worktree.folder, "diff-tree", "-r", "-z", worktree.base, "HEAD", access="read")).fields
    for entry, path in zip(differences[::2], differences[1::2], strict=True):
        if entry.split(" ")[1] == _SUBMODULE_MODE and os.path.lexists(os.path.join(worktree.folder, path, ".git")):
            return f"{path} is a repository of its own, whose commits are only there"
    return None


async def remove(git: Git, worktree: Worktree) -> None:
    """Only this worktree: `git worktree prune` would take other runs' too."""
    # Renamed first, or a resume could take a half-removed folder for the nodes' deletions.
    doomed = Path(f"{worktree.folder}.removed")
    await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)
    with suppress(FileNotFoundError):
        Path(worktree.folder).rename(doomed)
    async with exclusively(worktree.repository, git.seconds):
        if worktree.folder in await checkouts(git, worktree.repository):
            await git.run(worktree.repository, "worktree", "remove", "--force", "--", worktree.folder, must_finish=True)
    await asyncio.to_thread(shutil.rmtree, doomed, ignore_errors=True)


async def delete_branch(git: Git, worktree: Worktree, tip: str) -> None:
    """For a branch that sandrun named, once it is merged. Somebody who has checked it out since keeps it."""
    async with exclusively(worktree.repository, git.seconds):
        if worktree.branch not in (await checkouts(git, worktree.repository)).values():
            await git.run(worktree.repository, "update-ref", "-d", f"refs/heads/{worktree.branch}", tip)
