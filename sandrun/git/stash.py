"""The stash, which all the trees of a repository share."""

from typing import NamedTuple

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
    arguments = (
        "--walk-reflogs",
        "--ignore-missing",
        "--no-show-signature",
        "-z",
        "--format=%H %gs",
        "refs/stash",
        "--",
    )
    return [Entry(*line.partition(" ")[::2]) for line in (await git.run(repository, "log", *arguments)).fields]


async def files_of(git: Git, repository: str, entry: Entry) -> set[str]:
    """A third parent holds the untracked ones."""
    files = {each.path for each in await git.differences(repository, f"{entry.commit}^", entry.commit)}
    if untracked := await git.commit_named(repository, f"{entry.commit}^3"):
        files.update(await git.files_in(repository, untracked))
    return files


async def put_back(git: Git, repository: str, entry: Entry) -> None:
    await git.run(repository, "stash", "store", "--quiet", f"--message={entry.subject}", entry.commit, must_finish=True)
