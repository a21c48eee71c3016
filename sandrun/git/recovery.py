"""Clears up after the run's own git steps that a kill or a full disk cut short. `steps.py` records them."""

from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.fast_forward import repair_fast_forward
from sandrun.git.hooks import reattach
from sandrun.git.layout import layout_of
from sandrun.git.locks import exclusively
from sandrun.git.steps import StepRecord, unfinished_steps


async def recover(git: Git, repository: str) -> None:
    """Removes the locks that the run's unfinished git steps left, and finishes or takes back each step.

    The caller must have the run's claim, and the processes of its earlier attempts must be gone.
    """
    if not any(unfinished_steps(git)):
        return
    async with exclusively(repository, git.seconds):
        for step in unfinished_steps(git):
            step.remove_locks()
            if Path(step.tree, ".git").exists():
                await _repair(git, step)
            step.path.unlink()


async def _repair(git: Git, step: StepRecord) -> None:
    if "fast_forward" in step.details:
        await repair_fast_forward(git, step)
    elif "detached_from" in step.details and not await git.branch_of(step.tree):
        await reattach(git, step.tree, step.details["detached_from"])
    elif "rebase" in step.details and layout_of(step.tree).is_rebasing():
        await git.run(step.tree, "rebase", "--abort", access="commit")
