"""A worktree's submodules: filled from the checkout's with no network, and their new commits handed back."""

import os
import shlex
import shutil
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import SUBMODULE_MODE, Git, object_in
from sandrun.git.committing import uncommitted
from sandrun.git.layout import layout_of

# Not the index, nor the state of a merge that the user is in.
_SHARED_DATA = ("config", "packed-refs", "shallow", "refs", "reftable", "info", "hooks", "git-crypt")
_LINKED_DATA = ("objects", "lfs/objects")
_LOCKS = shutil.ignore_patterns("*.lock")


async def _declared(git: Git, tree: Path) -> dict[str, str]:
    """The name of each path in `.gitmodules`."""
    if not (tree / ".gitmodules").is_file():
        return {}
    paths = ("--file", str(tree / ".gitmodules"), "--get-regexp", r"^submodule\..*\.path$")
    entries = (each.partition("\n") for each in (await git.config("/", "-z", *paths)).fields)
    names = {path: key.removeprefix("submodule.").removesuffix(".path") for key, _, path in entries}
    return {path: name for path, name in names.items() if _stays_inside(path) and _stays_inside(name)}


def _stays_inside(path: str) -> bool:
    return bool(path) and not path.startswith("/") and ".." not in path.split("/")


async def fill_submodules(git: Git, tree: Path, checkout: Path, files: str = "HEAD") -> list[str]:
    """Those in `files` that the checkout has, nested ones too. Returns a warning for each that stays empty even so."""
    names = {
        path: name
        for path, name in (await _declared(git, tree)).items()
        if (checkout / path / ".git").exists() and not os.path.lexists(tree / path / ".git")
    }
    if not names:
        return []
    warnings = []
    for entry in (await git.run(tree, "--literal-pathspecs", "ls-tree", "-z", files, "--", *names)).fields:
        about, _, path = entry.partition("\t")
        mode, _, commit = about.split()
        if mode != SUBMODULE_MODE or path not in names:
            continue
        data = layout_of(tree).own / "modules" / names[path]
        # A node may have emptied it, or put a link in its way that leads out of a sandbox.
        if os.path.lexists(data) or any(each.resolve() != each for each in (data, tree.resolve() / path)):
            continue
        if await git.commit_named(str(checkout / path), commit):
            await _fill(git, tree / path, data, checkout / path, commit)
            warnings += await fill_submodules(git, tree / path, checkout / path)
        else:
            warnings.append(f"the submodule {path} stays empty, as {checkout / path} lacks its commit {commit[:10]}")
    return warnings


async def _fill(git: Git, folder: Path, data: Path, source: Path, commit: str) -> None:
    """It gets a repository of its own: in a shared one, `git submodule update` would repoint the checkout's."""
    shared = layout_of(source).common
    data.mkdir(parents=True)
    for name in _SHARED_DATA:
        if (shared / name).is_dir():
            shutil.copytree(shared / name, data / name, ignore=_LOCKS, ignore_dangling_symlinks=True)
        elif (shared / name).exists():
            shutil.copy(shared / name, data / name)
    for name in _LINKED_DATA:
        _link_missing(shared / name, data / name)
    (data / "HEAD").write_text(f"{commit}\n")
    await git.run("/", "config", "--file", str(data / "config"), "core.worktree", str(folder))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".git").write_bytes(os.fsencode(f"gitdir: {data}\n"))
    await git.run(folder, "update-ref", "--no-deref", "HEAD", commit)  # A reftable holds a HEAD of its own.
    await git.run(folder, "read-tree", "-u", "--reset", "HEAD", access="update")


def _link_missing(source: Path, target: Path) -> None:
    """Objects never change, so a hard link is as good as a copy."""
    for folder, _, names in os.walk(source):
        (there := target / os.path.relpath(folder, source)).mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileExistsError, FileNotFoundError):
                try:
                    os.link(Path(folder, name), there / name, follow_symlinks=False)
                except OSError:
                    if not os.path.lexists(there / name):
                        shutil.copy(Path(folder, name), there / name, follow_symlinks=False)


async def filled_submodules(git: Git, worktree: Worktree, within: str = "") -> AsyncIterator[str]:
    """The paths of those that the checkout has too, outer ones first."""
    folder, modules = Path(worktree.folder), layout_of(worktree.folder).own / "modules"
    for path in (os.path.join(within, each) for each in await _declared(git, folder / within)):
        is_in_both = all(Path(top, path, ".git").exists() for top in (folder, worktree.repository))
        if is_in_both and layout_of(folder / path).common.is_relative_to(modules):
            yield path
            async for inner in filled_submodules(git, worktree, path):
                yield inner


async def edits_in_submodules(git: Git, worktree: Worktree) -> list[str]:
    """Tracked files in them that differ from their commit."""
    edited = []
    async for path in filled_submodules(git, worktree):
        changes = await uncommitted(git, os.path.join(worktree.folder, path), untracked="no", ignore_submodules="dirty")
        edited += [f"{path}/{name}" for _, name in changes]
    return edited


async def hand_back_commits(git: Git, worktree: Worktree) -> list[str]:
    """Gives the checkout's submodules the commits that only the worktree's have. Returns their paths."""
    paths = []
    async for path in filled_submodules(git, worktree):
        ours, theirs = Path(worktree.folder, path), Path(worktree.repository, path)
        tips = (await git.run(ours, "rev-parse", "HEAD", "--all", access="read")).text
        known = await git.run(theirs, "cat-file", "--batch-check", stdin=f"{tips}\n".encode())
        if new := {line.split()[0] for line in known.text.splitlines() if line.endswith(" missing")}:
            data = layout_of(ours).common
            _link_missing(data / "lfs/objects", layout_of(theirs).common / "lfs/objects")
            await git.fetch_locally(theirs, str(data), *(f"{commit}:refs/sandrun/{commit}" for commit in new))
            paths.append(path)
    return paths


async def move_for_merge(git: Git, worktree: Worktree, before: str, after: str) -> None:
    """Before the worktree's own files move. One that a kill left behind would be committed so, and undo the merge."""
    folder = Path(worktree.folder)
    if not await _declared(git, folder):
        return
    if problems := await follow_merge(git, folder, Path(worktree.repository), before, after):
        update = shlex.join(["git", "-C", worktree.repository, "submodule", "update", "--init", "--recursive"])
        raise GitError(problems[0], hint=f"get that commit with `{update}`, then resume")
    for change in await git.differences(worktree.folder, before, after):
        # git leaves one that the merge removes, and the next commit would bring it back.
        inner = folder / change.path
        is_removed = (change.old or "").startswith(SUBMODULE_MODE) and not change.is_submodule
        if is_removed and (inner / ".git").exists() and not await uncommitted(git, str(inner)):
            shutil.rmtree(inner)


async def follow_merge(git: Git, checkout: Path, source: Path, before: str, after: str) -> list[str]:
    """Left at its old commit, a submodule would be tested as it was, and `git commit -a` would undo the merge.

    `source` is the tree whose submodules were handed the new commits.
    """
    if not (checkout / ".gitmodules").is_file():
        return []
    warnings = []
    for change in await git.differences(str(checkout), before, after):
        folder, old, new = checkout / change.path, object_in(change.old), object_in(change.new)
        if not (change.is_submodule and old and new and (folder / ".git").exists()):
            continue
        try:
            if await git.commit_named(str(folder), "HEAD") not in (old, new):
                raise GitError("it is at a commit of your own")
            if folder != source / change.path and not await git.commit_named(str(folder), new):
                await git.fetch_locally(folder, str(source / change.path), new)
            switch = ("checkout", "--quiet", "--no-overwrite-ignore", "--detach", new)
            await git.run(folder, *switch, access="update", must_finish=True)
            warnings += await follow_merge(git, folder, source / change.path, old, new)
        except GitError as error:
            warnings.append(f"the submodule {folder} is not moved to the merged commit {new[:10]}: {error}")
    return warnings
