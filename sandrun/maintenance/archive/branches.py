"""Where each of an imported run's branches is to stand. No commit that only this clone has is ever dropped."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from sandrun.errors import RepositoryError
from sandrun.git.calls import Git
from sandrun.git.worktrees import checkout_of
from sandrun.maintenance.archive.manifest import Manifest


class Tips(NamedTuple):
    now: str | None
    wanted: str


async def plan_branches(
    git: Git, root: str, scratch: str, manifest: Manifest, superseded: Mapping[str, str], leaving: Collection[str]
) -> dict[str, Tips]:
    """`superseded` are the tips that an older copy of the run left, and `leaving` its worktrees."""
    planned = {}
    for branch, tip in manifest.branches.items():
        now = await git.tip_of(root, branch)
        if now and await git.contains(scratch, now, tip):
            tip = now
        elif now and now != superseded.get(branch) and not await git.contains(scratch, tip, now):
            fix = f"set it aside with `git branch -m {branch} {branch}-here`, import, and merge the two later"
            raise RepositoryError(f"the branch {branch} has commits here that the run's {branch} lacks; {fix}")
        users = [tree for tree in manifest.trees if tree.branch == branch]
        if now and (users or now != tip) and (holder := await checkout_of(git, root, branch)):
            is_free = holder in leaving or (holder == root and not any(tree.worktree for tree in users))
            if not is_free:
                raise RepositoryError(f"the run needs the branch {branch}, which is checked out in {holder}")
        planned[branch] = Tips(now, tip)
    return planned
