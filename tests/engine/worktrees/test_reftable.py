"""A repository that keeps its refs in a reftable has no HEAD to read, no file for each branch, and one lock for all."""

import pytest

from tests.support.cut_steps import has_landed, killed_in
from tests.support.project import wait_for
from tests.support.repository import in_worktree, status, with_reftable

pytestmark = pytest.mark.slow


@pytest.fixture
def repo(project):
    return with_reftable(project)


def test_a_resume_gets_past_a_kill_in_the_fast_forward(repo):
    assert killed_in(repo, "smudge", "test -d .git")
    repo.resume().exits(0)
    assert has_landed(repo)


def test_a_switch_after_an_edit_stops_the_next_command(repo):
    workflow = """
        providers: {shell: {command: [bash, -ec, "bash -e; echo done"]}}
        nodes:
          edit: {run: echo edited > tracked.txt}
          meanwhile: {agent: shell, permissions: read-only, prompt: git switch -qc other}
          commit: {run: mark commit}
    """
    assert (repo.run(workflow).exits(1).error["type"], repo.marks) == ("GitError", [])


def test_a_commit_waits_while_another_branch_is_being_written(repo):
    lock = repo.dir / ".git/reftable/tables.list.lock"
    repo.write(".git/hooks/commit-msg", f"#!/bin/sh\ntouch {lock}; mark locked\n").chmod(0o755)
    running = repo.start_run(in_worktree("echo new > new"))
    wait_for(lambda: repo.marks)
    repo.shell("sleep 0.5")  # Past git's own patience.
    lock.unlink()
    repo.finish(running).exits(0)
    assert (repo.dir / "new").read_text() == "new\n"


def test_a_submodule_is_filled_at_the_recorded_commit(repo):
    script = """
        git init -q "$SIDE/lib"; echo recorded > "$SIDE/lib/code"
        git -C "$SIDE/lib" add .; git -C "$SIDE/lib" commit -qm code
        git -c protocol.file.allow=always submodule add -q "$SIDE/lib" lib; git commit -qm lib
        echo later > lib/code; git -C lib commit -qam later
    """
    repo.shell(f"set -e; {script}").exits(0)
    assert repo.run(in_worktree("cat lib/code; git status --short", {})).exits(0).output == "recorded"
    assert ((repo.dir / "lib/code").read_text(), status(repo)) == ("later\n", " M lib\n")
