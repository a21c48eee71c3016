"""A resume gets past a git step of sandrun's own that was cut short, and removes no lock of anybody else's."""

import pytest

from tests.support.cut_steps import WORK, has_landed, kill_everything, killed_in, locks, with_filter
from tests.support.project import wait_for
from tests.support.repository import files_on, in_worktree, status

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


@pytest.mark.slow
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


@pytest.mark.slow
def test_clean_takes_back_a_half_done_fast_forward(repo):
    killed_in(repo, *STEPS["fast-forward"])
    repo.sandrun("clean").exits(0)
    assert (status(repo), (repo.dir / ".git/index.lock").exists()) == ("", False)


@pytest.mark.slow
def test_a_power_cut_while_a_nodes_own_git_holds_the_index(repo):
    editor = "switch go || { mark waiting; sleep 1000; }; :"
    running = repo.start_run(in_worktree(f"{WORK}; git add .; GIT_EDITOR='{editor}' git commit -qea -m work"))
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    assert locks(repo)
    repo.flip("go")
    repo.resume().exits(0)
    assert has_landed(repo)


@pytest.mark.parametrize("subfolder", ["", "deep"])
@pytest.mark.slow
def test_the_lock_of_a_person_who_is_committing_in_a_kept_worktree_stays(repo, subfolder):
    folder = repo.run(in_worktree("mkdir -p deep; echo x > tracked.txt; switch go")).exits(1).error["worktree"]
    editor = {"GIT_EDITOR": "mark editing; await saved; :"}
    person = repo.start("git", "commit", "-qea", "-m", "mine", cwd=f"{folder}/{subfolder}", env=editor)
    wait_for(lambda: repo.marks)
    repo.flip("go")
    assert "index.lock" in repo.resume().exits(1).error["message"]
    repo.flip("saved")
    repo.finish(person).exits(0)


@pytest.mark.slow
def test_a_fast_forward_that_fails_halfway_leaves_the_checkout_as_it_was(repo):
    fail = "if test -d .git && mkdir $SIDE/once; then echo No space left on device >&2; exit 1; fi"
    with_filter(repo, "smudge", fail)
    assert "the disk is full" in repo.run(in_worktree(WORK)).exits(1).error["hint"]
    assert (status(repo), locks(repo), "a" in files_on(repo, "main")) == ("", [], False)
    repo.resume().exits(0)
    assert has_landed(repo)
