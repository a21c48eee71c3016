"""A run that has taken over another's worktree moves to another machine like any other."""

import pytest

from tests.support.backlog import HOPELESS
from tests.support.moving import move, publish
from tests.support.repository import files_on, worktree_folders


@pytest.mark.slow
def test_its_work_lands_there_with_no_new_call(backlog, repo):
    publish(repo)
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    backlog.items("--reopen", "1").exits(0)
    backlog.run().exits(1)
    other = move(repo)
    other.flip("lenient")
    other.resume().exits(0)
    assert (other.marks, files_on(other, "main"), worktree_folders(other)) == ([], ["bad", "tracked.txt"], [])
