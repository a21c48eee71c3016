"""The stash, which all the trees of a repository share."""

from typing import NamedTuple

from sandrun.events import FileChange
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of


class Entry(NamedTuple):
    commit: str
    subject: str

    def was_made_on(self, start_of_branch: str) -> bool:
        return self.subject.startswith((f"WIP on {start_of_branch}", f"On {start_of_branch}"))


async def entries(git: Git, repository: str) -> list[Entry]:
    """The newest first."""
    common = layout_of(repository).common
    if not ((common / "logs/refs/stash").exists() or (common / "reftable").exists()):
        return []
    options = ("--walk-reflogs", "--ignore-missing", "--no-show-signature", "-z", "--format=%H %gs")
    listing = await git.run(repository, "log", *options, "refs/stash", "--")
    return [Entry(*line.partition(" ")[::2]) for line in listing.fields]


async def changes_in(git: Git, repository: str, entry: Entry) -> list[FileChange]:
    """A third parent holds the untracked files."""
    tracked = await git.differences(repository, f"{entry.commit}^", entry.commit)
    changes = [FileChange(repository, each.path, each.old, each.old, each.new) for each in tracked]
    if untracked := await git.commit_named(repository, f"{entry.commit}^3"):
        files = await git.files_in(repository, untracked)
        changes += [FileChange(repository, path, None, None, content) for path, content in files.items()]
    return changes


async def put_back(git: Git, repository: str, entry: Entry) -> None:
    await git.run(repository, "stash", "store", "--quiet", f"--message={entry.subject}", entry.commit, must_finish=True)
