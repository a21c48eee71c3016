"""Locks work on NFS, which grants an exclusive one only on a regular file that is open for writing."""

import pytest

from tests.support.repository import files_on, in_worktree

LIKE_NFS = """
import errno, fcntl, os, stat

def flock(descriptor, mode, real=fcntl.flock):
    is_writable = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    with open(os.environ["SIDE"] + "/locks", "a") as seen:
        print(descriptor, file=seen)
    if not (is_writable and stat.S_ISREG(os.fstat(descriptor).st_mode)):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    real(descriptor, mode)

fcntl.flock = flock
"""


@pytest.mark.slow
def test_a_run_is_made_resumed_shown_and_removed_under_the_rules_of_nfs(repo):
    (repo.side / "sitecustomize.py").write_text(LIKE_NFS)
    repo.env["PYTHONPATH"] = str(repo.side)
    repo.run(in_worktree("touch made; switch go")).exits(1)
    repo.flip("go")
    repo.resume().exits(0)
    repo.sandrun("show", "last").exits(0)
    repo.sandrun("clean", "--keep", "0").exits(0)
    assert (files_on(repo, "main"), repo.run_folders) == (["made", "tracked.txt"], [])
    assert (repo.side / "locks").read_text()
