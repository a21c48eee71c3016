"""A pass rests on no file that the commit lacks, and the commit holds no file that only a check made."""

import pytest

from tests.support.project import is_alive, wait_for
from tests.support.repository import files_on, kept_files, text_on, worktree_folders
from tests.support.shell_agent import agent, last_prompt, workflow

pytestmark = pytest.mark.slow

MERGE = {"merge": True}
NESTED = "git init -q vendor; cd vendor; touch lib; git add lib; git commit -qm lib; cd .."


@pytest.mark.parametrize("worktree", [MERGE, {"branch": "fix"}])
@pytest.mark.parametrize("ending", ["true", "git add vendor; git commit -qm vendor"])
def test_a_nested_repository_is_not_delivered_as_a_gitlink(repo, worktree, ending):
    work = agent(f"mark edit; {NESTED}; {ending}", worktree=worktree, check="test -e vendor/lib")
    error = repo.run(workflow({"work": work})).exits(1).error
    assert "vendor is a repository of its own" in error["message"]
    assert files_on(repo, "main") == ["tracked.txt"]
    repo.shell("rm -rf vendor/.git; git rm -q --cached --ignore-unmatch vendor", cwd=error["worktree"]).exits(0)
    repo.resume().exits(0)
    assert (files_on(repo, worktree.get("branch", "main")), repo.marks) == (["tracked.txt", "vendor/lib"], ["edit"])


def test_a_repository_that_a_check_makes_is_no_obstacle(repo):
    repo.run(workflow({"work": agent("touch new", worktree=MERGE, check=NESTED)})).exits(0)
    assert files_on(repo, "main") == ["new", "tracked.txt"]


@pytest.mark.parametrize("flag", ["skip-worktree", "assume-unchanged"])
@pytest.mark.parametrize("edit", ["echo hidden > tracked.txt", "rm tracked.txt"])
def test_an_edit_that_git_overlooks_is_another_round(repo, flag, edit):
    hide = f"touch new; git update-index --{flag} tracked.txt; {edit}"
    script = f"if test -e new; then git update-index --no-{flag} tracked.txt; else {hide}; fi"
    repo.run(workflow({"work": agent(script, worktree=MERGE, check="true", repeat={"max": 2})})).exits(0)
    assert "told to overlook tracked.txt" in last_prompt(repo)
    assert "tracked.txt" in repo.git("diff", "--name-only", "main~", "main")


@pytest.mark.parametrize("set_up", ["git update-index --assume-unchanged tracked.txt", "git sparse-checkout set new"])
def test_files_that_git_overlooks_and_nobody_edits_are_no_obstacle(repo, set_up):
    repo.write("far/away", "")
    repo.commit()
    repo.run(workflow({"work": agent(f"{set_up}; touch other", worktree=MERGE)})).exits(0)
    assert files_on(repo, "main") == ["far/away", "other", "tracked.txt"]


@pytest.mark.parametrize("rounds", [2, 1], ids=["one attempt", "two attempts"])
def test_what_an_earlier_round_built_does_not_make_the_check_pass(repo, rounds):
    script = "if test -e build; then echo true > build; touch fixed; else echo 'mkdir -p out; touch out/a' > build; fi"
    work = agent(script, worktree=MERGE, check="sh build; test -d out; test -e fixed", repeat={"max": rounds})
    ran = repo.run(workflow({"work": work})).exits(1)
    if rounds == 1:
        ran = repo.resume().exits(1)
    assert (ran.error["type"], files_on(repo, "main")) == ("RepeatLimitError", ["tracked.txt"])
    assert "out/a" in kept_files(repo)


def test_a_check_may_use_what_another_has_built(repo):
    nodes = {"build": {"check": "test -e tracked.txt; touch built"}, "test": {"check": "test -e built; switch go"}}
    repo.run(workflow({"edit": agent("touch new"), **nodes}, worktree=MERGE)).exits(1)
    repo.flip("go")
    repo.resume().exits(0)
    assert files_on(repo, "main") == ["new", "tracked.txt"]


@pytest.mark.parametrize("goes_on", ["resume", "new run"])
def test_after_a_kill_a_checks_file_is_not_committed_and_a_persons_is(repo, goes_on):
    check = "echo tidy > new; mktemp -p . report-XXX; switch go || { mark $PPID; sleep 100; }"
    flow = workflow({"work": agent("echo ugly > new", worktree={"branch": "fix"}, check=check)})
    running = repo.start_run(flow)
    wait_for(lambda: repo.marks)
    running.kill()
    repo.finish(running)
    wait_for(lambda: not is_alive(int(repo.marks[0])))
    (folder,) = worktree_folders(repo)
    repo.shell("touch mine", cwd=folder)
    repo.flip("go")
    if goes_on == "resume":
        repo.resume().exits(0)
    else:
        repo.run(flow).exits(0)
    assert (files_on(repo, "fix"), text_on(repo, "fix", "new")) == (["mine", "new", "tracked.txt"], "tidy\n")


def test_a_check_that_asks_git_for_the_files_sees_the_new_ones(repo):
    nodes = {
        "edit": agent("echo DEBUG > '[n]ew'; mkdir __pycache__; touch __pycache__/a"),
        "report": {"check": "touch report"},
        "list": {"check": "mark $(git ls-files | grep -v gitignore)"},
        "status": {"run": "mark $(git ls-files | grep -v gitignore)"},
        "lint": {"check": "! git grep DEBUG"},
    }
    assert repo.run(workflow(nodes, worktree=MERGE)).exits(1).error["node"] == "lint.check"
    assert repo.marks == ["[n]ew tracked.txt", "tracked.txt"]


def test_checks_side_by_side_all_see_them(repo):
    first = {"check": "await begun", "needs": ["edit"]}
    after_first = {"value": 1, "needs": ["first"], "check": "touch $SIDE/ended"}
    second = {"check": "touch $SIDE/begun; await ended; git grep word", "needs": ["edit"]}
    nodes = {"edit": agent("echo word > new"), "first": first, "after": after_first, "second": second}
    repo.run(workflow(nodes, worktree=MERGE)).exits(0)


def test_work_outside_a_sparse_checkout_is_there_for_the_check_of_a_merge(repo):
    repo.write("near/file", "")
    repo.write("far/file", "")
    repo.commit()
    repo.git("sparse-checkout", "set", "near")
    users = f"cd {repo.dir}; echo mine > far/file; git add --sparse far; touch mine; git add mine; git commit -qm mine"
    edit = agent(f"mkdir other; echo word > other/new; mkdir {repo.dir}/far; {users}")
    work = edit | {"worktree": MERGE, "check": "mark check; grep word other/new"}
    repo.run(workflow({"work": work})).exits(0)
    assert files_on(repo, "main") == ["far/file", "mine", "near/file", "other/new", "tracked.txt"]
    assert (text_on(repo, "main", "far/file"), repo.marks, worktree_folders(repo)) == ("mine\n", ["check"] * 2, [])
