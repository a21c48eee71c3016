"""Fast-forwards a checkout, wholly or not at all.

sandrun takes the checkout's `index.lock` itself, writes its name in it, and lets git work on a draft of the index. So
the user cannot switch branch halfway, a lock that a kill leaves is known to be sandrun's, and until the branch has
moved the real index still says what each file was.
"""

import os
import stat
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError, SandboxError
from sandrun.git.calls import Difference, Git, nul_separated, object_in
from sandrun.git.layout import Layout, layout_of
from sandrun.git.steps import StepRecord, head_locks, recorded_step
from sandrun.text import some

# Left to its defaults or the user's config, git would overwrite ignored files, stash changes or squash.
_MERGE = ("merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "--no-autostash", "--no-squash")
_OWNER_PREFIX = "sandrun run "
_EXIT_SWITCHED = 75
_EXIT_LOCKED = 76
# The locking is a script so that it is one process with the merge, which goes on if the runner is killed.
_UNDER_INDEX_LOCK = f"""!locked() {{
    index=$1 owner=$2 branch=$3; shift 3
    set -C
    {{ trap 'rm -f "$index.sandrun" "$index.lock"' EXIT; printf %s "$owner"; }} > "$index.lock" || exit {_EXIT_LOCKED}
    [ "$(git symbolic-ref --quiet HEAD)" = "refs/heads/$branch" ] || exit {_EXIT_SWITCHED}
    rm -f "$index.sandrun" "$index.sandrun.lock"
    [ ! -e "$index" ] || cp -p "$index" "$index.sandrun" || exit
    GIT_INDEX_FILE=$index.sandrun git "$@" && mv -f "$index.sandrun" "$index"
}}; locked"""


class CheckoutBusy(GitError):
    """The user, or a tool of theirs, is at work in the checkout just now."""


async def fast_forward(git: Git, checkout: str, branch: str, tip: str, merged: str) -> None:
    """Moves the checkout's branch and files from the commit `tip` to `merged`."""
    layout = layout_of(checkout)
    changes = await _changed_files(git, checkout, tip, merged)
    before = {each.path: _signature(Path(checkout, each.path)) for each in changes}
    missing = {each.path for each in changes if each.old and each.new and before[each.path] is None}
    if missing:
        await _refuse_deleted(git, checkout, missing)
    move = {"branch": branch, "tip": tip, "merged": merged, "before": before}
    with recorded_step(git, checkout, head_locks(layout, branch), fast_forward=move) as step:
        try:
            try:
                await _under_index_lock(git, checkout, branch, *_MERGE, merged)
            finally:
                _refuse_planted_commondir(layout)
        except CheckoutBusy:
            raise
        except GitError:
            step.needs_repair = True
            with suppress(GitError, OSError):  # On a full disk, the repair is left to the next attempt.
                await repair_fast_forward(git, step)
                step.needs_repair = False
            raise


async def _changed_files(git: Git, checkout: str, tip: str, merged: str) -> list[Difference]:
    return [each for each in await git.differences(checkout, tip, merged) if not each.is_submodule]


async def _refuse_deleted(git: Git, checkout: str, missing: set[str]) -> None:
    """Raises GitError if the user has deleted a `missing` file, the one uncommitted change that git does not guard.

    A file that is only outside a sparse checkout does not count.
    """
    listing = await git.run(checkout, "ls-files", "-z", "--deleted", access="read")
    deleted = sorted(missing.intersection(listing.fields))
    if deleted:
        raise GitError(f"it changes {some(deleted)}, which is deleted in {checkout}")


def _refuse_planted_commondir(layout: Layout) -> None:
    """Removes a `commondir` file that has appeared in a main checkout's git data, and raises SandboxError.

    The file would make git take its config and hooks from another folder.
    """
    planted = layout.own / "commondir"
    if layout.own == layout.common and planted.exists():
        planted.unlink()
        raise SandboxError(f"a git filter wrote {planted} during the merge; it is removed")


async def _under_index_lock(git: Git, checkout: str, branch: str, *arguments: str) -> None:
    """Runs a git command on a draft of the index, which takes the real one's place if the command succeeds."""
    index = layout_of(checkout).own / "index"
    script_arguments = (str(index), _owner(git), branch, *arguments)
    alias = (arguments[0], _UNDER_INDEX_LOCK)
    try:
        await git.run(checkout, *script_arguments, alias=alias, access="update", must_finish=True)
    except GitError as error:
        if error.info.exit_code == _EXIT_SWITCHED:
            raise CheckoutBusy(f"{checkout} has left the branch {branch}", exit_code=_EXIT_SWITCHED) from None
        if error.info.exit_code != _EXIT_LOCKED or error.info.hint:
            raise
        holder = _lock_holder(index)
        if holder.startswith(_OWNER_PREFIX):
            reason = f"{index}.lock is held by {holder}; if that was killed, resume it or run `sandrun clean`"
        else:
            reason = f"another git process holds {index}.lock; if none is running, remove that file"
        raise CheckoutBusy(reason, exit_code=_EXIT_LOCKED) from None


def _owner(git: Git) -> str:
    """Returns what this run writes into `index.lock`."""
    assert git.notes
    run_id = git.notes.parent.name
    return _OWNER_PREFIX + run_id


def _lock_holder(index: Path) -> str:
    with suppress(OSError), index.with_suffix(".lock").open(errors="replace") as lock:
        return lock.read(100)
    return ""


async def repair_fast_forward(git: Git, step: StepRecord) -> None:
    """Finishes a fast-forward that has moved the branch, and takes back one that has not."""
    checkout = step.tree
    move = step.details["fast_forward"]
    branch = move["branch"]
    tip = move["tip"]
    merged = move["merged"]
    index = layout_of(checkout).own / "index"
    draft = index.with_suffix(".sandrun")
    if _lock_holder(index) == _owner(git):
        index.with_suffix(".lock").unlink()
    if await git.branch_of(checkout) != branch:
        return
    current = await git.tip_of(checkout, branch)
    if current == merged and draft.exists():
        await _under_index_lock(git, checkout, branch, "read-tree", "-m", "-i", tip, merged)
    elif current and not await git.contains(checkout, current, merged):
        await _restore_files(git, step, await _changed_files(git, checkout, tip, merged))


async def _restore_files(git: Git, step: StepRecord, changes: list[Difference]) -> None:
    """Restores the files that hold what git wrote. One that the user has edited since stays as it is."""
    checkout = step.tree
    before = step.details["fast_forward"]["before"]
    touched = [each for each in changes if _signature(Path(checkout, each.path)) != before[each.path]]
    ours = [each.path for each in touched if await _is_written_by_git(git, step, each)]
    if not ours:
        return
    for path in ours:
        file = Path(checkout, path)
        if file.is_symlink() or file.is_file():
            file.unlink()
            with suppress(OSError):
                os.removedirs(file.parent)
    tracked = set((await git.run(checkout, "ls-files", "-z")).fields)
    gone = [path for path in ours if path in tracked and not os.path.lexists(Path(checkout, path))]
    await git.run(checkout, "checkout-index", "-z", "--stdin", access="update", stdin=nul_separated(gone))


async def _is_written_by_git(git: Git, step: StepRecord, change: Difference) -> bool:
    """Returns whether the file is as git would leave it at some moment: removed, empty, partly written or whole."""
    file = Path(step.tree, change.path)
    if file.is_symlink():
        content = os.fsencode(os.readlink(file))
        options = ["blob"]
    elif file.is_file():
        content = file.read_bytes()
        options = ["--filters", f"--path={change.path}"]
    else:
        return True
    if not content:
        return True
    blob = object_in(change.new)
    if blob is None:
        return False
    whole = (await git.run(step.tree, "cat-file", *options, blob, access="update")).data
    if content == whole:
        return True
    return whole.startswith(content) and step.was_running_at(file.lstat().st_mtime)


def _signature(file: Path) -> list[int] | None:
    """Returns a value that changes when the file is written, or None if there is no file. It is stored as JSON."""
    try:
        info = file.lstat()
    except OSError:
        return None
    if stat.S_ISDIR(info.st_mode):
        return None
    return [info.st_ino, info.st_size, info.st_mtime_ns]
