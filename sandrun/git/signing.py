"""Signs commits outside the sandbox in which they were made, so that no node or hook in there needs the key."""

import re

from sandrun.errors import GitError
from sandrun.events import Worktree
from sandrun.git.calls import Git

_IDENTITY = re.compile(rb"^(author|committer) (.*?) ?<(.*)> (\d+ [+-]\d+)$", re.MULTILINE)


async def signs_commits(git: Git, repository: str) -> bool:
    return (await git.config(repository, "--bool", "commit.gpgSign")).text == "true"


async def sign_new_commits(git: Git, worktree: Worktree, head: str) -> str:
    """Returns the branch's new tip. Commits that its target or a remote has are not the worktree's to change."""
    repository = worktree.repository
    if head == worktree.base or not await signs_commits(git, repository):
        return head
    target = worktree.target and await git.tip_of(repository, worktree.target)
    others = ("--not", worktree.base, "--remotes", *([target] if target else []))
    listing = await git.run(repository, "rev-list", "--reverse", "--topo-order", "--parents", head, *others)
    signed: dict[str, str] = {}
    for commit, *parents in map(str.split, listing.text.splitlines()):
        header, _, message = (await git.run(repository, "cat-file", "commit", commit)).data.partition(b"\n\n")
        if b"\ngpgsig" not in header or any(parent in signed for parent in parents):
            signed[commit] = await _sign(git, repository, header, message, [signed.get(p, p) for p in parents])
    if head in signed:
        await git.run(repository, "update-ref", f"refs/heads/{worktree.branch}", signed[head], head)
    return signed.get(head, head)


async def _sign(git: Git, repository: str, header: bytes, message: bytes, parents: list[str]) -> str:
    people = {
        f"GIT_{role.decode().upper()}_{part}": value.decode(errors="surrogateescape")
        for role, name, email, date in _IDENTITY.findall(header)
        for part, value in (("NAME", name), ("EMAIL", email), ("DATE", b"@" + date))
    }
    arguments = ("-S", *(word for parent in parents for word in ("-p", parent)), header.split()[1].decode())
    try:
        # This runs no hook and no filter.
        return (await git.with_variables(people).run(repository, "commit-tree", *arguments, stdin=message)).text
    except GitError as error:
        error.note(hint="`commit.gpgSign` is set; make the key usable without a prompt, then resume")
        raise
