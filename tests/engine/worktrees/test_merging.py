"""A merge and the user's checkout, in which they go on working."""

import signal

import pytest

from tests.support.project import is_alive, wait_for
from tests.support.repository import files_on, in_worktree, status, worktree_folders


def run_while(repo, users_script, work="echo theirs > tracked.txt; echo theirs > new.txt"):
    """The user runs their script in the checkout while the node is at work."""
    running = repo.start_run(in_worktree(f"mark ran; await go; {work}"))
    wait_for(lambda: repo.marks)
    repo.shell(f"set -e; {users_script}").exits(0)
    before = snapshot(repo)
    repo.flip("go")
    return repo.finish(running), before


def snapshot(repo):
    files = {path.name: path.read_text() for path in repo.dir.iterdir() if path.is_file()}
    states = sorted(path.name for path in (repo.dir / ".git").glob("*_HEAD") if path.name != "ORIG_HEAD")
    return files, repo.git("status", "--porcelain", "--branch"), repo.git("rev-parse", "HEAD"), states


@pytest.mark.slow
def test_uncommitted_changes_elsewhere_and_a_new_commit_stay(repo):
    config = repo.root / "user/.gitconfig"
    config.write_text('[merge]\n\tautoStash = true\n\tff = false\n[branch "main"]\n\tmergeOptions = --squash\n')
    saved = [path.read_bytes() for path in (config, repo.dir / ".git/config")]
    users = "echo 1 | tee a b; git add a b; git commit -qm mine; echo staged > a; git add a; echo dirty | tee b c"
    ran, _ = run_while(repo, users)
    ran.exits(0)
    assert status(repo) == "M  a\n M b\n?? c\n"
    assert [(repo.dir / name).read_text() for name in ("a", "b", "new.txt")] == ["staged\n", "dirty\n", "theirs\n"]
    assert repo.git("log", "--first-parent", "--format=%s").splitlines()[1] == "mine"
    assert [path.read_bytes() for path in (config, repo.dir / ".git/config")] == saved


@pytest.mark.slow
def test_after_a_switch_the_starting_branch_gets_the_merge(repo):
    ran, before = run_while(repo, "git commit -q --allow-empty -m mine; git switch -qc other; echo mine > tracked.txt")
    ran.exits(0)
    assert snapshot(repo) == before
    assert (files_on(repo, "main"), files_on(repo, "other")) == (["new.txt", "tracked.txt"], ["tracked.txt"])


IN_THE_WAY = {
    "edited": ("echo mine > tracked.txt", "git checkout tracked.txt"),
    "staged": ("echo mine > tracked.txt; git add tracked.txt", "git reset -q --hard"),
    "deleted": ("rm tracked.txt", "git checkout tracked.txt"),
    "untracked": ("echo mine > new.txt", "rm new.txt"),
    "ignored": ("echo mine > new.txt; echo /new.txt > .git/info/exclude", "rm new.txt"),
    "merging": (
        "git switch -qc b; touch b; git add b; git commit -qm b; git switch -q -; git merge -q --no-ff --no-commit b",
        "git merge --continue",
    ),
    "rebasing": ("git commit -q --allow-empty -m a; git rebase -q --exec false HEAD~ || true", "git rebase --continue"),
}


@pytest.mark.parametrize("case", IN_THE_WAY)
@pytest.mark.slow
def test_what_is_in_the_way_is_not_touched(repo, case):
    obstruct, clear = IN_THE_WAY[case]
    repo.git("config", "merge.autoStash", "true")
    ran, before = run_while(repo, obstruct, "echo theirs | tee tracked.txt new.txt; git add -f new.txt")
    assert (ran.exits(1).error["type"], ran.error["worktree"]) == ("MergeError", str(worktree_folders(repo)[0]))
    assert snapshot(repo) == before
    repo.shell(clear, env={"GIT_EDITOR": "true"}).exits(0)
    repo.resume().exits(0)
    assert ((repo.dir / "new.txt").read_text(), repo.marks) == ("theirs\n", ["ran"])


@pytest.mark.slow
def test_a_conflict_is_resolved_in_the_worktree(repo):
    ran, before = run_while(repo, "echo mine > tracked.txt; git commit -qam mine")
    assert "conflicts with main in tracked.txt" in ran.exits(1).error["message"]
    (folder,) = worktree_folders(repo)
    assert snapshot(repo) == before and (folder / "tracked.txt").read_text() == "theirs\n"

    repo.shell(ran.error["hint"].splitlines()[-1]).exits(1)
    assert "unresolved conflicts in tracked.txt" in repo.resume().exits(1).error["message"]
    repo.shell("echo both > tracked.txt; git add tracked.txt", cwd=folder).exits(0)
    repo.resume().exits(0)
    assert ((repo.dir / "tracked.txt").read_text(), repo.marks, worktree_folders(repo)) == ("both\n", ["ran"], [])


@pytest.mark.slow
def test_an_editors_brief_hold_on_the_index_is_waited_out(repo):
    script = '[[ $* = *--ff-only* ]] && trap "rm -f .git/index.lock; mark tried" EXIT; PATH=${PATH#*:} git "$@"'
    repo.program("git", script)
    ran, _ = run_while(repo, "touch .git/index.lock")
    ran.exits(0)
    assert repo.marks == ["ran", "tried", "tried"]


@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]])
@pytest.mark.slow
def test_a_fast_forward_under_way_is_finished_however_the_runner_ends(repo, signals):
    repo.program("slow-in-the-checkout", "if [ -d .git ]; then mark $PPID; await go; fi; cat")
    repo.git("config", "filter.slow.smudge", "slow-in-the-checkout")
    repo.write(".gitattributes", "m filter=slow\n")
    repo.commit()
    running = repo.start_run(in_worktree("echo x | tee a m z"))
    git = int(wait_for(lambda: repo.marks)[0])
    for number in signals:
        running.send_signal(number)
    wait_for(lambda: running.poll() or any(event["type"] == "notice" for event in repo.events()))
    repo.flip("go")
    assert repo.finish(running).code < 0
    wait_for(lambda: not is_alive(git) and not (repo.dir / ".git/index.lock").exists())
    assert (status(repo), [(repo.dir / name).read_text() for name in "amz"]) == ("", ["x\n"] * 3)
    repo.resume().exits(0)
    assert (worktree_folders(repo), repo.git("rev-list", "--count", "main")) == ([], "3\n")


@pytest.mark.slow
def test_a_node_that_has_merged_has_succeeded_though_a_sibling_fails_while_it_tidies_up(repo):
    repo.program("git", '[[ $* = *"worktree remove"* ]] && touch "$SIDE/tidying" && await go; PATH=${PATH#*:} git "$@"')
    workflow = """
        nodes:
          lands: {worktree: {merge: true}, run: echo x > new}
          fails: {needs: [], run: await tidying; false}
    """
    running = repo.start_run(workflow)
    wait_for(lambda: (repo.side / "tidying").exists() and any(event.get("error") for event in repo.events()))
    repo.flip("go")
    assert repo.finish(running).exits(1).statuses == {"lands": "succeeded", "fails": "failed"}
