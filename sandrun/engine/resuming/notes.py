"""Notes how an attempt leaves each tree, for the next one to compare."""

from contextlib import suppress

from sandrun.disk import has_git_data
from sandrun.engine.context import AttemptContext
from sandrun.errors import Failure
from sandrun.events import TreeLeft, TreeState, lasting
from sandrun.git.trees import Trees


async def note_trees(attempt: AttemptContext) -> None:
    """A tree that cannot be read gets no note, as after a kill."""
    worktrees = attempt.worktrees.by_folder.values()
    of_worktrees = {name for each in worktrees for name in (each.worktree.branch, each.worktree.target)}
    branches = of_worktrees | attempt.own_branches
    trees = attempt.own_trees | {each.worktree.repository for each in worktrees}
    for tree in sorted(trees - attempt.unwatchable_trees):
        with suppress(Failure):
            if has_git_data(tree):
                state = await attempt.trees.last_state(tree)
                tips = {state.branch: state.commit} if state.branch and state.commit else {}
                if tree not in attempt.worktrees.by_folder and branches - {state.branch, None}:
                    form = "--format=%(refname:strip=2) %(objectname)"
                    listing = await attempt.git.run(tree, "for-each-ref", form, "refs/heads")
                    listed = (line.split(" ") for line in listing.text.splitlines())
                    tips = {name: commit for name, commit in listed if name in branches} | tips
                own = tuple(attempt.trees.on_disk.own_files[tree])
                is_confirmed = bool(attempt.tree_judges[tree]) and await _still_holds(attempt.trees, state)
                fields = attempt.history.tree_notes.fields_for(state, attempt.recorder)
                attempt.recorder.emit(TreeLeft(**fields, tips=tips, own_files=own, is_confirmed=is_confirmed))


async def _still_holds(trees: Trees, state: TreeState) -> bool:
    """No look follows a read-only agent or a command in another folder, though either may have written here."""
    return not lasting(await trees.changes(state, await trees.state(state.repository)))
