"""`clean`: removes what runs have left in git and in the container engines.

In git, that is a run's worktrees and the branches that sandrun made for them, wherever nothing would be lost. In an
engine, it is the containers of killed runs, and the images that no run uses any more. Before a killed run is
removed, uncommitted work of the user's that only its record holds is put under a ref.
"""

import shutil
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sandrun.engine.history import History, TreeHistory
from sandrun.engine.survivors import end_survivors
from sandrun.engine.trees import TreeUse, uncommitted_in
from sandrun.errors import Failure, RecordAccessError, SandboxError
from sandrun.event_values import FileChange, Snapshot, Worktree
from sandrun.git import rescue, worktrees
from sandrun.git.calls import Git, file_errors
from sandrun.git.recovery import recover
from sandrun.git.snapshots import Snapshots
from sandrun.git.stand_ins import plain_sorter
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.state import KEPT_SUFFIX, OWNER_SUFFIX, WorktreeRecord, WorktreeRecords, kept_folder, owner_file
from sandrun.records.store import Claim, RunFolder, Store
from sandrun.sandbox.confinement import ConfinedGit, Confinement
from sandrun.sandbox.containers.ownership import Inventory, inventories_of, owner_of

Loss = Literal["none", "folders", "work"]
"""What else may be removed beside merged work: nothing, a folder whose work is on a named branch, or any work."""

_BESIDE_A_WORKTREE = (".python", ".filling", OWNER_SUFFIX)
_HALF_DONE = (".removed", ".copying")


@dataclass(eq=False, repr=False)
class Kept:
    """A worktree or a branch that `clean` leaves, and why."""

    run_id: str
    folder: str | None
    branch: str | None
    reason: str


@dataclass(eq=False, repr=False)
class Cleaned:
    """What `clean` did with the worktrees and branches of some runs."""

    removed: list[str] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    kept_files: dict[Path, str] = field(default_factory=dict)
    """The folders that hold files which were on no branch, each with the id of its run."""


def clean_worktrees(folders: Iterable[RunFolder], dry_run: bool, loss: Loss = "none") -> Cleaned:
    """Cleans the worktrees and branches of those runs that are not live."""
    cleaned = Cleaned()
    with_worktrees = [folder for folder in folders if folder.worktrees.exists()]
    if with_worktrees:
        run_loop(_clean_runs(with_worktrees, cleaned, dry_run, loss))
    return cleaned


async def _clean_runs(folders: list[RunFolder], cleaned: Cleaned, dry_run: bool, loss: Loss) -> None:
    with closing(Spawner()) as spawner:
        for folder in folders:
            with suppress(FileNotFoundError), Claim(folder) as claim:
                if not claim.acquire():
                    continue
                claim.await_earlier_processes()
                if not dry_run:
                    await end_survivors(folder, has_crashed=False)
                await _RunCleaner(spawner, folder, cleaned, dry_run, loss).clean()


@dataclass(eq=False, repr=False)
class Rescued:
    """The user's uncommitted work that `clean` found to be only in the records of killed runs."""

    commands: list[tuple[list[str], str]] = field(default_factory=list)
    """The files that are now under a ref, with the command that brings them back."""
    faults: dict[str, str] = field(default_factory=dict)
    """Why work could not be put there, by the id of its run. Such a run must stay."""


def rescue_uncommitted_work(folders: Iterable[RunFolder]) -> Rescued:
    """Puts the user's uncommitted work under a ref, where only a killed run's record still holds it.

    Call this before runs are removed. A runner that was killed could not look at what its agent had destroyed.
    """
    rescued = Rescued()
    with_stored_files = [folder for folder in folders if any(folder.snapshots.glob("??"))]
    if with_stored_files:
        run_loop(_rescue_from_runs(with_stored_files, rescued))
    return rescued


async def _rescue_from_runs(folders: list[RunFolder], rescued: Rescued) -> None:
    with closing(Spawner()) as spawner:
        for folder in folders:
            with suppress(FileNotFoundError, RecordAccessError), Claim(folder) as claim:
                if not claim.acquire():
                    continue
                claim.await_earlier_processes()
                try:
                    with file_errors():
                        rescued.commands += await _rescue_from(folder, Git(spawner))
                except Failure as failure:
                    rescued.faults[folder.id] = failure.info.message


async def _rescue_from(folder: RunFolder, git: Git) -> list[tuple[list[str], str]]:
    history = History()
    own_worktrees = folder.read(history.apply).worktrees.by_folder
    snapshots = Snapshots(git, folder.snapshots, folder.indexes, plain_sorter())
    lost_by_tree: dict[str, dict[str, FileChange]] = defaultdict(dict)
    for before in history.effects.cut_off.values():
        tree = before.repository
        if tree not in own_worktrees and Path(tree, ".git").exists():
            await end_survivors(folder, has_crashed=False)
            users = await _users_work(snapshots, before, history.effects.trees[tree])
            lost_by_tree[tree] |= {each.path: each for each in await rescue.lost_by_now(snapshots, tree, users)}
    ref = rescue.ref_of_run(folder.id)
    commands = []
    for tree, lost in lost_by_tree.items():
        if lost:
            commands.append((list(lost), await rescue.keep(git, snapshots, tree, list(lost.values()), ref)))
    return commands


async def _users_work(snapshots: Snapshots, before: Snapshot, past: TreeHistory) -> list[FileChange]:
    """Returns the uncommitted changes in the snapshot `before` that the user made, as opposed to a node."""
    use = TreeUse(past)
    await use.learn_first_files(snapshots)
    uncommitted = await uncommitted_in(snapshots, before)
    return list(filter(None, map(use.users_work_in, uncommitted.values())))


def git_for(spawner: Spawner, folder: RunFolder, confinement: Confinement, worktree: Worktree) -> Git:
    """Returns the git to use in a recorded worktree. What a sandbox wrote is only ever given to a git in a sandbox."""
    if not worktree.is_sandboxed:
        return Git(spawner, notes=folder.git_recovery)
    return ConfinedGit(spawner, notes=folder.git_recovery, confinement=confinement, branch=worktree.branch)


class _RunCleaner:
    """Cleans the worktrees and branches of one run."""

    def __init__(self, spawner: Spawner, folder: RunFolder, cleaned: Cleaned, dry_run: bool, loss: Loss) -> None:
        self._spawner = spawner
        self._folder = folder
        self._cleaned = cleaned
        self._dry_run = dry_run
        self._loss = loss
        self._records = WorktreeRecords(folder.id)
        self._confinement = Confinement(spawner, folder.home)

    async def clean(self) -> None:
        kept_before = len(self._cleaned.kept)
        with suppress(RecordAccessError):  # The run's folders are then listed as unknown.
            self._records = self._folder.read().worktrees
        # Inner worktrees come first, while the branches that they were merged into are still there.
        for record in reversed(self._records.by_folder.values()):
            try:
                with file_errors():
                    reason = await self._clean_worktree(record)
            except Failure as failure:
                reason = " ".join(failure.info.message.split())
            if reason:
                folder = record.worktree.folder if record.is_kept else None
                self._keep(folder, record.worktree.branch, reason)
        await self._confinement.stop()
        for path in sorted(self._folder.worktrees.iterdir()):
            if str(path) not in self._records.by_folder:
                self._clean_leftover(path)
        if len(self._cleaned.kept) == kept_before and not self._dry_run:
            with suppress(OSError):
                self._folder.worktrees.rmdir()

    def _clean_leftover(self, path: Path) -> None:
        """Handles a file or folder that lies among the run's worktrees and is not one."""
        if path.suffix == KEPT_SUFFIX:
            self._cleaned.kept_files[path] = self._folder.id
            return
        if path.suffix not in (*_HALF_DONE, *_BESIDE_A_WORKTREE):
            self._keep(str(path), None, "no repository or record knows it; remove it by hand")
            return
        is_in_use = path.suffix in _BESIDE_A_WORKTREE and path.with_suffix("").exists()
        if self._dry_run or is_in_use:
            return
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()

    def _keep(self, folder: str | None, branch: str | None, reason: str) -> None:
        self._cleaned.kept.append(Kept(self._folder.id, folder, branch, reason))

    async def _clean_worktree(self, record: WorktreeRecord) -> str | None:
        """Removes a worktree and perhaps its branch, or returns the reason for keeping them."""
        worktree = record.worktree
        git = git_for(self._spawner, self._folder, self._confinement, worktree)
        if not Path(worktree.repository, ".git").exists():
            if record.is_kept:
                return f"its repository {worktree.repository} is gone"
            return None
        if record.new_owner:
            return f"run {record.new_owner} has taken it over"
        if not self._dry_run:
            await recover(git, worktree.repository)
        if not record.is_kept and worktree.is_named and (record.finished or self._loss != "none"):
            return None  # The branch is what the run was for.
        if record.is_kept and worktree.is_sandboxed:
            await self._confinement.bring_back_commits(Path(worktree.folder))
        tip = await git.tip_of(worktree.repository, worktree.branch)
        is_merged = tip is None or await self._is_merged(git, worktree, tip)
        reason = await self._what_would_be_lost(git, record, is_merged)
        if reason:
            return reason
        if record.is_kept:
            self._cleaned.removed.append(worktree.folder)
        if worktree.is_named:
            # A branch that the workflow named stays, unless it was made for this worktree and nothing came of it.
            drops_branch = worktree.has_new_branch and tip == worktree.base and not record.finished
        else:
            drops_branch = is_merged or not record.finished
        if not self._dry_run:
            await worktrees.remove(git, worktree, kept_folder(worktree))
            owner_file(worktree.folder).unlink(missing_ok=True)
            if tip and drops_branch:
                await worktrees.delete_branch(git, worktree, tip)
        return None

    async def _what_would_be_lost(self, git: Git, record: WorktreeRecord, is_merged: bool) -> str | None:
        worktree = record.worktree
        # A branch without its folder may be finished work, also that of a run which took the folder over.
        if self._loss == "work" and record.is_kept:
            return None
        if record.is_kept:
            reason = await worktrees.why_keep(git, worktree)
            if reason:
                return reason
        if is_merged or (worktree.is_named and self._loss != "none"):
            return None
        return f"it has commits that {self._records.merged_into(worktree) or 'the checkout'} lacks"

    async def _is_merged(self, git: Git, worktree: Worktree, tip: str) -> bool:
        target = self._records.merged_into(worktree)
        revision = f"refs/heads/{target}" if target else "HEAD"
        target_tip = await git.commit_named(worktree.repository, revision)
        return tip == worktree.base or bool(target_tip and await git.contains(worktree.repository, target_tip, tip))


@dataclass(eq=False, repr=False)
class CleanedEngines:
    """What `clean` removed from the container engines, and what went wrong there."""

    containers: list[str] = field(default_factory=list)
    images: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)


def remove_containers(store: Store, dry_run: bool) -> CleanedEngines:
    """Removes the containers whose run is no longer live."""

    async def clean(inventory: Inventory, cleaned: CleanedEngines) -> None:
        containers = [name for name in await inventory.containers() if not inventory.is_live(owner_of(name))]
        if containers and not dry_run:
            await inventory.remove(containers)
        cleaned.containers += containers

    return _in_each_engine(store, clean)


def remove_images(store: Store, removed_runs: Collection[str], dry_run: bool) -> CleanedEngines:
    """Removes the images that no run in the store has used.

    An image stays as long as such a run does, as a new build would have a new id, and a resume would run all again.
    """

    def is_kept_run(owner: str) -> bool:
        return owner not in removed_runs and store.folder(owner).path.exists()

    async def clean(inventory: Inventory, cleaned: CleanedEngines) -> None:
        # Each owner lists its images in a file. It writes that before it builds, so the images must be read first.
        images = await inventory.images()
        lists = [file for file in inventory.folder.iterdir() if not file.name.startswith(".")]
        needed = [file for file in lists if inventory.is_live(file.name) or is_kept_run(file.name)]
        in_use = {image for file in needed for image in file.read_text().split()}
        unused = [image for image in images if image not in in_use]
        if dry_run:
            cleaned.images += unused
            return
        for image in unused:
            # It is removed by name and without force, so the user's own name for it, or container of it, keeps it.
            output = await inventory.engine.call("rmi", image)
            if output.code == 0:
                cleaned.images.append(image)
            else:
                cleaned.faults.append(f"{image} stays: {output.reason}")
        for file in set(lists).difference(needed):
            file.unlink(missing_ok=True)

    return _in_each_engine(store, clean)


def _in_each_engine(store: Store, clean: Callable[[Inventory, CleanedEngines], Awaitable[None]]) -> CleanedEngines:
    """Calls `clean` for each engine that the store has used. One that fails does not stop the others."""
    cleaned = CleanedEngines()

    async def clean_one(inventory: Inventory) -> None:
        try:
            await clean(inventory, cleaned)
        except SandboxError as error:
            cleaned.faults.append(" ".join(error.info.message.split()))

    for inventory in inventories_of(store.home):
        run_loop(clean_one(inventory))
    return cleaned
