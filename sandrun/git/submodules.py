"""Fills a worktree's submodules from the checkout's with no network, hands their new commits back, and moves them."""

import os
import shlex
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError
from sandrun.event_values import Worktree
from sandrun.git.calls import SUBMODULE_MODE, Git, object_in, tree_entries
from sandrun.git.layout import layout_of
from sandrun.git.status import uncommitted

# A submodule gets these parts of the git data, but not the index or the state of a merge that the user is in.
_COPIED_DATA = ("config", "packed-refs", "shallow", "refs", "reftable", "info", "hooks", "git-crypt")
_LINKED_DATA = ("objects", "lfs/objects")
_LOCKS = shutil.ignore_patterns("*.lock")


async def declared_submodules(git: Git, tree: Path) -> dict[str, str]:
    """Returns the name of each submodule in `.gitmodules`, by its path."""
    file = tree / ".gitmodules"
    if not file.is_file():
        return {}
    listing = await git.config("/", "-z", "--file", str(file), "--get-regexp", r"^submodule\..*\.path$")
    names = {}
    for entry in listing.fields:
        key, _, path = entry.partition("\n")
        names[path] = key.removeprefix("submodule.").removesuffix(".path")
    return {path: name for path, name in names.items() if _stays_inside(path) and _stays_inside(name)}


def _stays_inside(path: str) -> bool:
    return bool(path) and not path.startswith("/") and ".." not in path.split("/")


async def fill_submodules(git: Git, tree: Path, checkout: Path, revision: str = "HEAD") -> list[str]:
    """Fills the submodules of `revision` that the checkout has, nested ones too.

    Returns a warning for each that stays empty even so.
    """
    names = {}
    for path, name in (await declared_submodules(git, tree)).items():
        if (checkout / path / ".git").exists() and not os.path.lexists(tree / path / ".git"):
            names[path] = name
    if not names:
        return []
    warnings = []
    listing = await git.run(tree, "--literal-pathspecs", "ls-tree", "-z", revision, "--", *names)
    for path, mode, commit, _ in tree_entries(listing):
        if mode != SUBMODULE_MODE or path not in names:
            continue
        git_folder = layout_of(tree).own / "modules" / names[path]
        # A node may have emptied it, or put a link in its way that leads out of a sandbox.
        if os.path.lexists(git_folder) or _has_link(git_folder) or _has_link(tree.resolve() / path):
            continue
        if await git.commit_named(str(checkout / path), commit):
            await _fill(git, tree / path, git_folder, checkout / path, commit)
            warnings += await fill_submodules(git, tree / path, checkout / path)
        else:
            warnings.append(f"the submodule {path} stays empty, as {checkout / path} lacks its commit {commit[:10]}")
    return warnings


def _has_link(path: Path) -> bool:
    return path.resolve() != path


async def _fill(git: Git, folder: Path, git_folder: Path, source: Path, commit: str) -> None:
    """Checks out `commit` in the empty submodule `folder`, with a copy of the git data of `source` in `git_folder`.

    If the two shared one repository, `git submodule update` would repoint `source`.
    """
    source_data = layout_of(source).common
    git_folder.mkdir(parents=True)
    for name in _COPIED_DATA:
        if (source_data / name).is_dir():
            shutil.copytree(source_data / name, git_folder / name, ignore=_LOCKS, ignore_dangling_symlinks=True)
        elif (source_data / name).exists():
            shutil.copy(source_data / name, git_folder / name)
    for name in _LINKED_DATA:
        _link_missing(source_data / name, git_folder / name)
    (git_folder / "HEAD").write_text(f"{commit}\n")
    await git.run("/", "config", "--file", str(git_folder / "config"), "core.worktree", str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".git").write_bytes(os.fsencode(f"gitdir: {git_folder}\n"))
    await git.run(folder, "update-ref", "--no-deref", "HEAD", commit)  # A reftable holds a HEAD of its own.
    await git.run(folder, "read-tree", "-u", "--reset", "HEAD", access="update")


def _link_missing(source: Path, target: Path) -> None:
    """Gives `target` the objects that it lacks. Objects never change, so a hard link is as good as a copy."""
    for folder, _, names in os.walk(source):
        target_folder = target / os.path.relpath(folder, source)
        target_folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileExistsError, FileNotFoundError):
                _link_or_copy(Path(folder, name), target_folder / name)


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        if not os.path.lexists(target):
            shutil.copy(source, target, follow_symlinks=False)


async def filled_submodules(git: Git, worktree: Worktree, within: str = "") -> AsyncIterator[str]:
    """Yields the paths of the worktree's submodules that the checkout has too, the outer ones first."""
    folder = Path(worktree.folder)
    modules = layout_of(folder).own / "modules"
    for declared in await declared_submodules(git, folder / within):
        path = os.path.join(within, declared)
        is_in_both = all(Path(top, path, ".git").exists() for top in (folder, worktree.repository))
        if is_in_both and layout_of(folder / path).common.is_relative_to(modules):
            yield path
            async for inner in filled_submodules(git, worktree, path):
                yield inner


async def edits_in_submodules(git: Git, worktree: Worktree) -> list[str]:
    """Returns the tracked files in the worktree's submodules that differ from their commit."""
    edited = []
    async for path in filled_submodules(git, worktree):
        changes = await uncommitted(git, os.path.join(worktree.folder, path), untracked="no", ignore_submodules="dirty")
        edited += [f"{path}/{name}" for _, name in changes]
    return edited


async def hand_back_commits(git: Git, worktree: Worktree) -> list[str]:
    """Gives the checkout's submodules the commits that only the worktree's have. Returns those submodules' paths."""
    paths = []
    async for path in filled_submodules(git, worktree):
        in_worktree = Path(worktree.folder, path)
        in_checkout = Path(worktree.repository, path)
        tips = await git.run(in_worktree, "rev-parse", "HEAD", "--all", access="read")
        lookup = await git.run(in_checkout, "cat-file", "--batch-check", stdin=f"{tips.text}\n".encode())
        missing = {line.split()[0] for line in lookup.text.splitlines() if line.endswith(" missing")}
        if missing:
            git_folder = layout_of(in_worktree).common
            _link_missing(git_folder / "lfs/objects", layout_of(in_checkout).common / "lfs/objects")
            refspecs = [f"{commit}:refs/sandrun/{commit}" for commit in missing]
            await git.fetch_locally(in_checkout, str(git_folder), *refspecs)
            paths.append(path)
    return paths


async def move_for_merge(git: Git, worktree: Worktree, before: str, after: str) -> None:
    """Moves the worktree's submodules from the revision `before` to `after`.

    This comes before the worktree's own files move. Otherwise a submodule that a kill left behind would be committed
    as it was, and undo the merge.
    """
    folder = Path(worktree.folder)
    if not await declared_submodules(git, folder):
        return
    problems = await follow_merge(git, folder, Path(worktree.repository), before, after)
    if problems:
        update = shlex.join(["git", "-C", worktree.repository, "submodule", "update", "--init", "--recursive"])
        raise GitError(problems[0], hint=f"get that commit with `{update}`, then resume")
    # git leaves the folder of a submodule that the merge removes, and the next commit would bring it back.
    for change in await git.differences(worktree.folder, before, after):
        inner = folder / change.path
        was_submodule = (change.old or "").startswith(SUBMODULE_MODE)
        is_removed = was_submodule and not change.is_submodule
        if is_removed and (inner / ".git").exists() and not await uncommitted(git, str(inner)):
            shutil.rmtree(inner)


async def follow_merge(git: Git, checkout: Path, source: Path, before: str, after: str) -> list[str]:
    """Checks out the merged commit in each submodule. Returns a warning for each that cannot be moved.

    Left at its old commit, a submodule would be tested as it was, and `git commit -a` would undo the merge. `source` is
    the tree whose submodules were handed the new commits.
    """
    if not (checkout / ".gitmodules").is_file():
        return []
    warnings = []
    for change in await git.differences(str(checkout), before, after):
        folder = checkout / change.path
        old = object_in(change.old)
        new = object_in(change.new)
        if not (change.is_submodule and old and new and (folder / ".git").exists()):
            continue
        try:
            await _switch(git, folder, source / change.path, old, new)
            warnings += await follow_merge(git, folder, source / change.path, old, new)
        except GitError as error:
            warnings.append(f"the submodule {folder} is not moved to the merged commit {new[:10]}: {error}")
    return warnings


async def _switch(git: Git, folder: Path, source: Path, old: str, new: str) -> None:
    if await git.commit_named(str(folder), "HEAD") not in (old, new):
        raise GitError("it is at a commit of your own")
    if folder != source and not await git.commit_named(str(folder), new):
        await git.fetch_locally(folder, str(source), new)
    options = ("--quiet", "--no-overwrite-ignore", "--detach")
    await git.run(folder, "checkout", *options, new, access="update", must_finish=True)
