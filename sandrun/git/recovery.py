"""Clears up after the run's own git steps that a kill or a full disk cut short."""

from pathlib import Path

from sandrun.git.calls import Git
from sandrun.git.fast_forward import repair
from sandrun.git.hooks import reattach
from sandrun.git.layout import layout_of
from sandrun.git.locks import exclusively
from sandrun.git.step_notes import unfinished_steps


async def recover(git: Git, repository: str) -> None:
    """The caller has the run's claim, and the processes of its earlier attempts are gone."""
    if not any(unfinished_steps(git)):
        return
    async with exclusively(repository, git.seconds):
        for note in unfinished_steps(git):
            note.remove_locks()
            if Path(note.tree, ".git").exists():
                if "fast_forward" in note.details:
                    await repair(git, note)
                elif "detached_from" in note.details and not await git.branch_of(note.tree):
                    await reattach(git, note.tree, note.details["detached_from"])
                elif "rebase" in note.details and layout_of(note.tree).is_rebasing():
                    await git.run(note.tree, "rebase", "--abort", access="commit")
            note.path.unlink()
