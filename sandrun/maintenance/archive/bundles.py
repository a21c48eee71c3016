"""The run's commits as a git bundle. Both ways work in a scratch repository, so that the user's gains nothing."""

import shutil
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from sandrun.errors import GitError, RecordAccessError, RepositoryError
from sandrun.git.calls import Git
from sandrun.git.layout import layout_of
from sandrun.maintenance.archive.manifest import Manifest
from sandrun.maintenance.archive.packs import past_a_limit
from sandrun.maintenance.archive.paths import refuse


class Bundled(NamedTuple):
    anchors: list[str]
    revisions: list[str]
    """Its commits, as `git rev-list` takes them."""


async def _object_format(git: Git, repository: str) -> str:
    return (await git.run(repository, "rev-parse", "--show-object-format")).text


async def _limit_passed_by(git: Git, repository: str, bundle: Path) -> str | None:
    with bundle.open("rb") as opened:
        return past_a_limit(opened, await _object_format(git, repository))


async def _borrowing_from(git: Git, repository: str, scratch: Path) -> str:
    """A new repository that sees all the objects of `repository`."""
    common, borrower = layout_of(repository).common, scratch / "repository"
    hashes = await _object_format(git, repository)
    await git.run(scratch, "init", "--quiet", "--template=", f"--object-format={hashes}", str(borrower))
    (borrower / ".git/objects/info/alternates").write_bytes(bytes(common / "objects") + b"\n")
    if (common / "shallow").exists():
        shutil.copy(common / "shallow", borrower / ".git")
    return str(borrower)


def _lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


async def present(git: Git, repository: str, commits: Iterable[str]) -> list[str]:
    asked = _lines(dict.fromkeys(commits))
    listed = (await git.run(repository, "cat-file", "--batch-check", stdin=asked)).text.splitlines()
    return [words[0] for words in map(str.split, listed) if words[1] == "commit"]


async def write_bundle(git: Git, repository: str, start: str, tips: Collection[str], bundle: Path) -> Bundled:
    """Leaves out what a remote had where the run began, and writes no file if that is all.

    What the run pushed itself stays in, as a shallow clone of one branch would lack it.
    """
    own = (await git.run(repository, "rev-list", "--boundary", start, "--not", "--remotes")).text.split()
    shared = [line[1:] for line in own if line[0] == "-"] if own else [start]
    shallow = layout_of(repository).common / "shallow"
    left_out = [f"^{commit}" for commit in (*shared, *(shallow.read_text().split() if shallow.exists() else ()))]
    tips = await present(git, repository, tips)
    if (await git.run(repository, "rev-list", "--max-count=1", "--stdin", stdin=_lines([*tips, *left_out]))).text:
        scratch, refs = await _borrowing_from(git, repository, bundle.parent), [f"refs/heads/c{tip}" for tip in tips]
        await git.run(scratch, "update-ref", "--stdin", stdin=_lines(map("create {} {}".format, refs, tips)))
        await git.run(scratch, "bundle", "create", "--quiet", str(bundle), "--stdin", stdin=_lines([*refs, *left_out]))
        if fault := await _limit_passed_by(git, repository, bundle):
            fix = "history that a remote has is left out, so push what the run began from"
            raise RecordAccessError(f"the run cannot be exported, as {fault}; {fix}")
    roots = (await git.run(repository, "rev-list", "--max-parents=0", start)).text.split()
    return Bundled([*shared, start, *roots], [*tips, *left_out])


async def open_bundle(git: Git, repository: str, manifest: Manifest, bundle: Path) -> str:
    """Returns a scratch repository that has the commits of both."""
    anchors = await present(git, repository, manifest.anchors)
    if manifest.anchors and not anchors:
        fix = "if this is a shallow or an old clone of the right one, fetch more, as with `git fetch --unshallow`"
        raise RepositoryError(f"the run is of another repository: {repository} lacks {manifest.anchors[0]}; {fix}")
    scratch = await _borrowing_from(git, repository, bundle.parent)
    tips = manifest.commits
    if tips and not anchors:
        refuse("it does not say which repository it is of")
    if bundle.exists() and (fault := await _limit_passed_by(git, repository, bundle)):
        refuse(fault)
    try:
        if bundle.exists():
            await git.run(scratch, "bundle", "unbundle", str(bundle))
        wanted = _lines([*(f"{tip}^{{commit}}" for tip in tips), *(f"^{anchor}" for anchor in anchors)])
        await git.run(scratch, "rev-list", "--objects", "--quiet", "--stdin", stdin=wanted)
    except GitError as error:
        fix = "if this clone lacks those that they build on, fetch them, as with `git fetch --unshallow`"
        refuse(f"its commits cannot be read; {fix}\n{error.info.detail or error.info.message}")
    return scratch
