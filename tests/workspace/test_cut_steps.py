"""A resume gets past a git step of sandrun's own that was cut short, and removes no lock of anybody else's."""

from contextlib import suppress

import psutil
import pytest

from tests.support.project import is_alive, wait_for
from tests.support.repository import files_on, in_worktree, status, worktree_folders

WORK = "echo new | tee a tracked.txt z; echo new > m"


def kill_everything(repo, running):
    runner, processes = psutil.Process(running.pid), set()
    # One may fork between the look and its suspension.
    while new := {runner, *runner.children(recursive=True)} - processes:
        processes |= new
        for process in new:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    repo.finish(running)
    wait_for(lambda: not any(is_alive(process.pid) for process in processes))


def with_filter(repo, kind, script):
    """Has git run `script` as it reaches the file `m`, until the switch `go` is flipped."""
    repo.program("in-filter", f"switch go || {{ {script}; }}; cat")
    repo.write(".gitattributes", "m filter=test\n")
    repo.write("m", "old\n")
    repo.commit()
    for key, value in {"clean": "cat", "smudge": "cat", kind: "in-filter", "required": "true"}.items():
        repo.git("config", f"filter.test.{key}", value)


def killed_in(repo, kind, condition):
    with_filter(repo, kind, f"if {condition}; then mark waiting; sleep 1000; fi")
    running = repo.start_run(in_worktree(WORK))
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    repo.flip("go")
    return locks(repo)


def locks(repo):
    return list(repo.dir.glob(".git/**/*.lock"))


def has_landed(repo):
    texts = {(repo.dir / name).read_text() for name in ("a", "m", "tracked.txt", "z")}
    return (texts, status(repo), locks(repo), worktree_folders(repo)) == ({"new\n"}, "", [], [])


STEPS = {
    "filling": ("smudge", "test -f .git"),
    "staging": ("clean", 'test -e "$(git rev-parse --git-dir)/index.lock" -a -e z'),
    "fast-forward": ("smudge", "test -d .git"),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.slow
def test_a_kill_of_the_whole_tree(repo, step):
    assert killed_in(repo, *STEPS[step])
    repo.resume().exits(0)
    assert has_landed(repo)


def test_a_kill_after_the_branch_has_moved_and_before_the_index_has(repo):
    repo.program("mv", 'switch go || { mark waiting; sleep 1000; }; PATH=/usr/bin:/bin mv "$@"')
    running = repo.start_run(in_worktree(WORK))
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    repo.flip("go")
    repo.resume().exits(0)
    assert has_landed(repo)


@pytest.mark.slow
def test_the_users_own_lock_and_edit_after_a_kill_stay(repo):
    killed_in(repo, *STEPS["fast-forward"])
    (repo.dir / ".git/index.lock").write_text("")
    repo.write("a", "mine\n")
    assert "another git process holds" in repo.resume().exits(1).error["message"]
    assert (repo.dir / ".git/index.lock") in locks(repo) and status(repo) == "?? a\n"
    assert (repo.dir / "a").read_text() == "mine\n"


def test_clean_takes_back_a_half_done_fast_forward(repo):
    killed_in(repo, *STEPS["fast-forward"])
    repo.sandrun("clean").exits(0)
    assert (status(repo), (repo.dir / ".git/index.lock").exists()) == ("", False)


def test_a_lock_that_appears_in_a_kept_worktree_is_not_removed(repo):
    repo.run(in_worktree("touch a; switch go")).exits(1)
    (lock := repo.dir / ".git/worktrees/work/index.lock").touch()
    repo.flip("go")
    assert str(lock) in repo.resume().exits(1).error["message"] and lock.exists()


def test_a_fast_forward_that_fails_halfway_leaves_the_checkout_as_it_was(repo):
    fail = "if test -d .git && mkdir $SIDE/once; then echo No space left on device >&2; exit 1; fi"
    with_filter(repo, "smudge", fail)
    assert "the disk is full" in repo.run(in_worktree(WORK)).exits(1).error["hint"]
    assert (status(repo), locks(repo), "a" in files_on(repo, "main")) == ("", [], False)
    repo.resume().exits(0)
    assert has_landed(repo)
