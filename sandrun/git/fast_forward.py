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
from sandrun.git.calls import Git, nul_separated, object_in
from sandrun.git.layout import layout_of
from sandrun.git.step_notes import StepNote, head_locks, noted
from sandrun.text import some

# Left to its defaults or the user's config, git would overwrite ignored files, stash changes or squash.
_MERGE = ("merge", "--quiet", "--ff-only", "--no-overwrite-ignore", "--no-autostash", "--no-squash")
_SWITCHED, _LOCKED = 75, 76
_OWNER = "sandrun run "
# One process, which goes on if the runner is killed.
_UNDER_INDEX_LOCK = f"""!locked() {{
    index=$1 owner=$2 branch=$3; shift 3
    set -C
    {{ trap 'rm -f "$index.sandrun" "$index.lock"' EXIT; printf %s "$owner"; }} > "$index.lock" || exit {_LOCKED}
    [ "$(git symbolic-ref --quiet HEAD)" = "refs/heads/$branch" ] || exit {_SWITCHED}
    rm -f "$index.sandrun" "$index.sandrun.lock"
    [ ! -e "$index" ] || cp -p "$index" "$index.sandrun" || exit
    GIT_INDEX_FILE=$index.sandrun git "$@" && mv -f "$index.sandrun" "$index"
}}; locked"""


class CheckoutBusy(GitError):
    """The user, or a tool of theirs, is at work in the checkout just now."""


async def fast_forward(git: Git, checkout: str, branch: str, tip: str, merged: str) -> None:
    layout = layout_of(checkout)
    changes = [each for each in await git.differences(checkout, tip, merged) if not each.is_submodule]
    before = {each.path: _signature(Path(checkout, each.path)) for each in changes}
    # git guards every uncommitted change but a deletion. A file may also be missing from a sparse checkout.
    if missing := {each.path for each in changes if each.old and each.new and before[each.path] is None}:
        deleted = (await git.run(checkout, "ls-files", "-z", "--deleted", access="read")).fields
        if both := sorted(missing.intersection(deleted)):
            raise GitError(f"it changes {some(both)}, which is deleted in {checkout}")
    move = {"branch": branch, "tip": tip, "merged": merged, "before": before}
    with noted(git, checkout, head_locks(layout, branch), fast_forward=move) as note:
        try:
            try:
                await _under_index_lock(git, checkout, branch, *_MERGE, merged)
            finally:
                if layout.own == layout.common and (planted := layout.own / "commondir").exists():
                    planted.unlink()
                    raise SandboxError(f"a git filter wrote {planted} during the merge; it is removed")
        except CheckoutBusy:
            raise
        except GitError:
            note.needs_repair = True
            with suppress(GitError, OSError):  # On a full disk, it is left to the next attempt.
                await repair(git, note)
                note.needs_repair = False
            raise


async def _under_index_lock(git: Git, checkout: str, branch: str, *arguments: str) -> None:
    index = layout_of(checkout).own / "index"
    try:
        given = (str(index), _owner(git), branch, *arguments)
        await git.run(checkout, *given, alias=(arguments[0], _UNDER_INDEX_LOCK), access="update", must_finish=True)
    except GitError as error:
        if error.info.exit_code == _SWITCHED:
            raise CheckoutBusy(f"{checkout} has left the branch {branch}", exit_code=_SWITCHED) from None
        if error.info.exit_code != _LOCKED or error.info.hint:
            raise
        reason = f"another git process holds {index}.lock; if none is running, remove that file"
        if (holder := _holder(index)).startswith(_OWNER):
            reason = f"{index}.lock is held by {holder}; if that was killed, resume it or run `sandrun clean`"
        raise CheckoutBusy(reason, exit_code=_LOCKED) from None


async def repair(git: Git, note: StepNote) -> None:
    """Finishes a fast-forward that has moved the branch, and takes back one that has not."""
    checkout, move = note.tree, note.details["fast_forward"]
    branch, tip, merged = move["branch"], move["tip"], move["merged"]
    index = layout_of(checkout).own / "index"
    draft = index.with_suffix(".sandrun")
    if _holder(index) == _owner(git):
        index.with_suffix(".lock").unlink()
    if await git.branch_of(checkout) != branch:
        return
    now = await git.tip_of(checkout, branch)
    if now == merged and draft.exists():
        await _under_index_lock(git, checkout, branch, "read-tree", "-m", "-i", tip, merged)
    elif now and not await git.contains(checkout, now, merged):
        await _restore_files(git, note, await _changed_files(git, checkout, tip, merged))


async def _restore_files(git: Git, note: StepNote, changed: dict[str, str | None]) -> None:
    """Only those that hold what git wrote. One that the user has edited since stays."""
    checkout, before = note.tree, note.details["fast_forward"]["before"]
    touched = [path for path in changed if _signature(Path(checkout, path)) != before[path]]
    ours = [path for path in touched if await _is_written_by_git(git, note, path, changed[path])]
    for file in (Path(checkout, path) for path in ours):
        if file.is_symlink() or file.is_file():
            file.unlink()
            with suppress(OSError):
                os.removedirs(file.parent)
    if ours:
        tracked = set((await git.run(checkout, "ls-files", "-z")).fields)
        gone = [path for path in ours if path in tracked and not os.path.lexists(Path(checkout, path))]
        await git.run(checkout, "checkout-index", "-z", "--stdin", access="update", stdin=nul_separated(gone))


async def _is_written_by_git(git: Git, note: StepNote, path: str, blob: str | None) -> bool:
    file = Path(note.tree, path)
    if not (file.is_symlink() or file.is_file()):
        return True
    is_link = file.is_symlink()
    content = os.fsencode(os.readlink(file)) if is_link else file.read_bytes()
    if not content or blob is None:
        return not content
    how = ("blob",) if is_link else ("--filters", f"--path={path}")
    whole = (await git.run(note.tree, "cat-file", *how, blob, access="update")).data
    return content == whole or (whole.startswith(content) and note.was_running_at(file.lstat().st_mtime))


async def _changed_files(git: Git, checkout: str, tip: str, merged: str) -> dict[str, str | None]:
    """Each with its new blob, or None if it is deleted."""
    changes = await git.differences(checkout, tip, merged)
    return {each.path: object_in(each.new) for each in changes if not each.is_submodule}


def _signature(file: Path) -> list[int] | None:
    try:
        about = file.lstat()
    except OSError:
        return None
    return None if stat.S_ISDIR(about.st_mode) else [about.st_ino, about.st_size, about.st_mtime_ns]


def _owner(git: Git) -> str:
    assert git.notes
    return _OWNER + git.notes.parent.name


def _holder(index: Path) -> str:
    with suppress(OSError), index.with_suffix(".lock").open(errors="replace") as lock:
        return lock.read(100)
    return ""
