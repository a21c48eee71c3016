"""What a run's events say of its worktrees, over all attempts."""

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from sandrun.events import (
    Checkout,
    CheckoutNoted,
    Event,
    Worktree,
    WorktreeCommitted,
    WorktreeFinished,
    WorktreeOpened,
    WorktreeTakenOver,
)

KEPT_SUFFIX = ".kept"
OWNER_SUFFIX = ".owner"


def kept_folder(worktree: Worktree) -> Path:
    """Returns where a worktree's files that are not on its branch go when it is removed."""
    return Path(worktree.folder + KEPT_SUFFIX)


def owner_file(folder: str) -> Path:
    """Returns the link that names the run which has taken a worktree over."""
    return Path(folder + OWNER_SUFFIX)


def owner_of(folder: str) -> str:
    """Returns the id of the run that works in a worktree, which stays in the folder of the run that made it."""
    try:
        return os.readlink(owner_file(folder))
    except OSError:
        return Path(folder).parent.name


def hand_over(folder: str, run_id: str) -> None:
    """The owner is the text of a link, so that it is never half written."""
    draft = Path(f"{folder}.{run_id}{OWNER_SUFFIX}")
    draft.unlink(missing_ok=True)
    draft.symlink_to(run_id)
    draft.replace(owner_file(folder))


@dataclass(eq=False)
class WorktreeRecord:
    """What a run's events say of one worktree."""

    run_id: str
    opened: WorktreeOpened
    finished: WorktreeFinished | None = None
    commits: tuple[str, ...] = ()
    """The worktree's own commits so far, also from before it was made anew."""

    @property
    def worktree(self) -> Worktree:
        return self.opened.worktree

    @property
    def is_merged(self) -> bool:
        return self.finished is not None and self.finished.merged

    @property
    def is_kept(self) -> bool:
        return os.path.isdir(self.worktree.folder)

    @property
    def new_owner(self) -> str | None:
        """The run that has taken it over since."""
        owner = owner_of(self.worktree.folder)
        return owner if self.is_kept and owner != self.run_id else None

    @property
    def kept_files(self) -> Path | None:
        folder = kept_folder(self.worktree)
        return folder if folder.is_dir() else None


class WorktreeRecords:
    def __init__(self, run_id: str) -> None:
        self._run_id = run_id
        self.checkouts: dict[str, Checkout] = {}
        self.by_folder: dict[str, WorktreeRecord] = {}
        self.by_branch: dict[tuple[str, str], WorktreeRecord] = {}
        """The latest worktree on each branch, by repository and branch."""
        self.taken_over: set[str] = set()
        """The folders that another run made, and whose branches may have that run's id in their names."""
        self.folders_by_key: dict[str | None, set[str]] = defaultdict(set)

    def apply(self, event: Event) -> None:
        match event:
            case CheckoutNoted():
                self.checkouts[event.checkout.repository] = event.checkout
            case WorktreeOpened(worktree=worktree):
                earlier = self.by_folder.get(worktree.folder)
                record = WorktreeRecord(self._run_id, event, commits=earlier.commits if earlier else ())
                self.by_folder[worktree.folder] = record
                self.by_branch[worktree.repository, worktree.branch] = record
                self.folders_by_key[event.key].add(worktree.folder)
            case WorktreeTakenOver():
                self.taken_over.add(event.folder)
            case WorktreeFinished():
                self.by_folder[event.folder].finished = event
                self.by_folder[event.folder].commits = event.commits
            case WorktreeCommitted():
                self.by_folder[event.folder].commits = event.commits

    def merged_into(self, worktree: Worktree) -> str | None:
        """Returns the branch that is to get a worktree's work. A target that the run has merged has handed it on."""
        outer = self.by_branch.get((worktree.repository, worktree.target or ""))
        if outer and outer.is_merged and outer.worktree.branch != worktree.branch:
            return self.merged_into(outer.worktree)
        return worktree.target

    def branch_with_work(self, record: WorktreeRecord) -> str:
        return (record.is_merged and self.merged_into(record.worktree)) or record.worktree.branch
