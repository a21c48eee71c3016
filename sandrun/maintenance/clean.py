"""`clean`'s part in git: removes a run's worktrees and generated branches where nothing would be lost."""

import shutil
from collections.abc import Iterable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from sandrun.engine.survivors import end_survivors
from sandrun.errors import Failure, RecordAccessError
from sandrun.events import Worktree
from sandrun.git import worktrees
from sandrun.git.calls import Git, file_errors
from sandrun.git.recovery import recover
from sandrun.light_dataclasses import light_dataclass
from sandrun.process.loop import run_loop
from sandrun.process.spawn import Spawner
from sandrun.records.store import Claim, RunFolder
from sandrun.records.worktrees import (
    KEPT_SUFFIX,
    OWNER_SUFFIX,
    WorktreeRecord,
    WorktreeRecords,
    kept_folder,
    owner_file,
)
from sandrun.sandbox.confinement import ConfinedGit, Confinement

Loss = Literal["none", "folders", "work"]
"""What may go beside merged work: nothing; a folder whose work is all on a named branch; or any unfinished work."""
_BESIDE_A_WORKTREE = (".python", ".filling", OWNER_SUFFIX)


@light_dataclass
class Kept:
    """A worktree or a branch that `clean` leaves, and why."""

    run_id: str
    folder: str | None
    branch: str | None
    reason: str


@dataclass
class Cleaned:
    removed: list[str] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    kept_files: dict[Path, str] = field(default_factory=dict)
    """Folders of files that were on no branch, each with the run that it goes with."""


def clean_worktrees(folders: Iterable[RunFolder], dry_run: bool, loss: Loss = "none") -> Cleaned:
    """A live run's worktrees are passed over."""

    async def clean_all() -> None:
        with closing(Spawner()) as spawner:
            for folder in with_worktrees:
                with suppress(FileNotFoundError), Claim(folder) as claim:
                    if claim.acquire():
                        claim.await_earlier_processes()
                        if not dry_run:
                            await end_survivors(folder, has_crashed=False)
                        await _RunCleaner(spawner, folder, cleaned, dry_run, loss).clean()

    cleaned = Cleaned()
    if with_worktrees := [folder for folder in folders if folder.worktrees.exists()]:
        run_loop(clean_all())
    return cleaned


def git_for(spawner: Spawner, folder: RunFolder, confinement: Confinement, worktree: Worktree) -> Git:
    if not worktree.is_sandboxed:
        return Git(spawner, notes=folder.git_notes)
    return ConfinedGit(spawner, notes=folder.git_notes, confinement=confinement, branch=worktree.branch)


class _RunCleaner:
    def __init__(self, spawner: Spawner, folder: RunFolder, cleaned: Cleaned, dry_run: bool, loss: Loss) -> None:
        self._loss = loss
        self._spawner, self._folder, self._cleaned, self._dry_run = spawner, folder, cleaned, dry_run
        self._records = WorktreeRecords(folder.id)
        self._confinement = Confinement(spawner, folder.home)

    async def clean(self) -> None:
        kept_before = len(self._cleaned.kept)
        with suppress(RecordAccessError):  # Its folders are then listed as unknown.
            self._records = self._folder.read().worktrees
        # Inner ones first, while the branches that they were merged into are still there.
        for record in reversed(self._records.by_folder.values()):
            try:
                with file_errors():
                    reason = await self._clean_one(record)
            except Failure as failure:
                reason = " ".join(failure.info.message.split())
            if reason:
                self._keep(record.worktree.folder if record.is_kept else None, record.worktree.branch, reason)
        await self._confinement.stop()
        for path in sorted(self._folder.worktrees.iterdir()):
            if str(path) in self._records.by_folder:
                continue
            if path.suffix == KEPT_SUFFIX:
                self._cleaned.kept_files[path] = self._folder.id
            elif path.suffix not in (".removed", ".copying", *_BESIDE_A_WORKTREE):
                self._keep(str(path), None, "no repository or record knows it; remove it by hand")
            elif not self._dry_run and not (path.suffix in _BESIDE_A_WORKTREE and path.with_suffix("").exists()):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        if len(self._cleaned.kept) == kept_before and not self._dry_run:
            with suppress(OSError):
                self._folder.worktrees.rmdir()

    def _keep(self, folder: str | None, branch: str | None, reason: str) -> None:
        self._cleaned.kept.append(Kept(self._folder.id, folder, branch, reason))

    async def _clean_one(self, record: WorktreeRecord) -> str | None:
        """Returns why it stays."""
        worktree, git = record.worktree, git_for(self._spawner, self._folder, self._confinement, record.worktree)
        if not Path(worktree.repository, ".git").exists():
            return f"its repository {worktree.repository} is gone" if record.is_kept else None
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
        if reason := await self._what_would_be_lost(git, record, is_merged):
            return reason
        if record.is_kept:
            self._cleaned.removed.append(worktree.folder)
        # One that a workflow named stays, unless it was made for this worktree and nothing came of it.
        is_unused = worktree.has_new_branch and tip == worktree.base and not record.finished
        drops_branch = is_unused if worktree.is_named else is_merged or not record.finished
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
        if record.is_kept and (reason := await worktrees.why_keep(git, worktree)):
            return reason
        if is_merged or (worktree.is_named and self._loss != "none"):
            return None
        return f"it has commits that {self._records.merged_into(worktree) or 'the checkout'} lacks"

    async def _is_merged(self, git: Git, worktree: Worktree, tip: str) -> bool:
        target = self._records.merged_into(worktree)
        holder = await git.commit_named(worktree.repository, f"refs/heads/{target}" if target else "HEAD")
        return tip == worktree.base or bool(holder and await git.contains(worktree.repository, holder, tip))
