"""A sandbox in a worktree moves its own branch, and no other."""

import shutil

import pytest

from tests.support.containers import ENGINE_NAMES
from tests.support.moving import elsewhere, publish
from tests.support.project import wait_for
from tests.support.repository import files_on, hook, in_worktree, with_reftable, worktree_folders


@pytest.fixture(params=["files", pytest.param("reftable", marks=pytest.mark.slow)])
def repo(request, project):
    """A repository in each of git's formats for refs."""
    if request.param == "reftable":
        return with_reftable(project)
    project.init_git()
    return project


def commit(name):
    return f"touch {name}; git add {name}; git commit -qm {name}"


def until(name):
    return f'until test -e "$SANDRUN_ARTIFACTS/{name}"; do sleep 0.01; done'


def signal(name):
    return f'touch "$SANDRUN_ARTIFACTS/{name}"'


def subjects(repo, branch):
    return repo.git("log", "--format=%s", f"main..{branch}").splitlines()


def tips(repo):
    return dict(map(str.split, repo.git("for-each-ref", "--format=%(refname:short) %(objectname)").splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize(("branch", "is_packed"), [("fix", False), ("fix", True), ("work/fix", False)])
def test_it_reads_other_branches_and_moves_only_its_own(repo, bubblewrap, branch, is_packed):
    check_only_its_own_moves(repo, bubblewrap, branch, is_packed)


@pytest.mark.parametrize("repo", ["files"], indirect=True)
@pytest.mark.parametrize("sandbox", ENGINE_NAMES)
def test_a_container_moves_only_its_own_branch(repo, request, sandbox):
    check_only_its_own_moves(repo, request.getfixturevalue(sandbox), "work/fix", is_packed=False)


def check_only_its_own_moves(repo, box, branch, is_packed):
    for name in ("work/other", branch):
        repo.git("branch", name)
    if is_packed:
        repo.git("pack-refs", "--all")
    before = tips(repo)
    moves = "for name in main work/other new work/new; do git update-ref refs/heads/$name HEAD || true; done"
    moves += "; git update-ref refs/tags/new HEAD || true"
    hook(repo, "pre-commit", f"git rev-parse main work/other || exit 1; {moves}")
    script = f"git rev-parse main work/other; {commit('a')}; {moves}; touch b"
    ran = repo.run(in_worktree(script, {"branch": branch}, sandbox=box)).exits(0)
    assert ran.output.split() == [before["main"]] * 2
    assert {name for name, tip in tips(repo).items() if tip != before.get(name)} == {branch}
    assert subjects(repo, branch) == ["flow: work", "a"]


def test_it_cannot_make_its_branch_stand_for_another(repo, bubblewrap):
    script = 'git symbolic-ref "$(git symbolic-ref HEAD)" refs/heads/kept'
    repo.git("branch", "kept")
    repo.run(in_worktree(script, sandbox=True)).exits(0)
    assert repo.git("for-each-ref", "--format=%(refname:short)%(symref)").split() == ["kept", "main"]


@pytest.mark.slow
def test_it_can_neither_stash_its_work_away_nor_take_the_users_stash(repo, bubblewrap):
    repo.shell("echo mine > tracked.txt; git stash -q").exits(0)
    repo.run(in_worktree("git stash drop || true; echo work > tracked.txt; git stash || true", sandbox=True)).exits(0)
    assert (repo.git("show", "main:tracked.txt"), repo.git("show", "stash:tracked.txt")) == ("work\n", "mine\n")


@pytest.mark.slow
def test_commits_on_a_branch_that_it_makes_reach_its_own(repo, bubblewrap):
    nodes = {"a": {"run": f"git switch -qc my/idea; {commit('a')}"}, "b": {"run": commit("b")}}
    repo.run({"sandbox": True, "worktree": {"branch": "fix"}, "nodes": nodes}).exits(0)
    assert (subjects(repo, "fix"), list(tips(repo)), worktree_folders(repo)) == (["b", "a"], ["fix", "main"], [])


@pytest.mark.slow
def test_nodes_side_by_side_and_outside_build_on_each_others_commits(repo, bubblewrap):
    nodes = {
        "first": {"run": commit("a"), "sandbox": False},
        "long": {"run": f"{commit('b')}; {signal('b')}; {until('d')}; {commit('e')}", "needs": ["first"]},
        "short": {"run": f"{until('b')}; {commit('c')}", "needs": ["first"]},
        "outside": {"run": commit("d"), "sandbox": False, "needs": ["short"]},
        "go": {"run": signal("d"), "needs": ["outside"]},
    }
    repo.run({"sandbox": True, "worktree": {"branch": "fix"}, "nodes": nodes}).exits(0)
    assert subjects(repo, "fix") == list("edcba")


def waiting_after_a_commit(repo):
    script = f"test -e a || {{ {commit('a')}; {signal('ready')}; {until('go')}; }}"
    running = repo.start_run(in_worktree(script, {"branch": "fix"}, sandbox=True, idempotent=True))
    return running, wait_for(lambda: list(repo.home.glob("artifacts/*/ready")))[0]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_its_commits_outlast_the_runner(repo, bubblewrap, ending):
    running, _ = waiting_after_a_commit(repo)
    getattr(running, ending)()
    repo.finish(running)
    assert ending == "kill" or subjects(repo, "fix") == ["a"]
    repo.resume().exits(0)
    assert subjects(repo, "fix") == ["a"]


@pytest.mark.slow
def test_clean_keeps_the_commits_of_a_killed_run(repo, bubblewrap):
    running, _ = waiting_after_a_commit(repo)
    running.kill()
    repo.finish(running)
    repo.sandrun("clean", "--keep", "0").exits(0)
    assert (subjects(repo, "fix"), len(worktree_folders(repo))) == (["a"], 1)


@pytest.mark.slow
def test_a_new_run_takes_over_the_commits_of_a_killed_one(repo, bubblewrap):
    running, _ = waiting_after_a_commit(repo)
    running.kill()
    repo.finish(running)
    repo.sandrun("run", "flow.yaml").exits(0)
    assert subjects(repo, "fix") == ["a"]


@pytest.mark.slow
def test_an_export_has_the_commits_of_a_killed_run(repo, bubblewrap):
    publish(repo)
    running, _ = waiting_after_a_commit(repo)
    running.kill()
    repo.finish(running)
    repo.sandrun("export", "last", "-o", repo.side / "run.zip").exits(0)
    other = elsewhere(repo)
    shutil.copy(repo.dir / "flow.yaml", other.dir)
    other.sandrun("import", repo.side / "run.zip").exits(0)
    other.resume().exits(0)
    assert subjects(other, "fix") == ["a"]


@pytest.mark.slow
def test_a_commit_from_outside_meanwhile_fails_the_node_and_loses_nothing(repo, bubblewrap):
    running, ready = waiting_after_a_commit(repo)
    repo.git("update-ref", "refs/heads/fix", repo.git("commit-tree", "-p", "main", "-m", "mine", "main^{tree}").strip())
    ready.with_name("go").touch()
    assert "fix was moved" in repo.finish(running).exits(1).error["message"]
    repo.resume().exits(0)
    assert (subjects(repo, "fix"), files_on(repo, "fix")) == (["flow: work", "mine"], ["a", "tracked.txt"])
