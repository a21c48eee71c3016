"""A check judges a worktree's work wherever that is delivered, even if the check is written outside the worktree."""

import pytest

from tests.support.repository import files_on, text_on
from tests.support.shell_agent import agent, last_prompt, user, workflow

pytestmark = pytest.mark.slow

FIXED = "mark check; grep -q fixed tracked.txt"
FIX = "mark edit; echo fixed > tracked.txt"
BREAK = "mark edit; echo broken > tracked.txt"
MAIN = {"merge": "main"}


def under_a_check(repo, holder, work):
    if holder == "workflow":
        return workflow({"work": work}, check=FIXED)
    if holder == "group":
        return workflow({"group": {"nodes": {"work": work}, "check": FIXED}})
    if holder == "later node":
        return workflow({"work": work, "test": {"check": FIXED}})
    worktree = work.pop("worktree")
    repo.write("../side/used.yaml", workflow({"work": work}, worktree=worktree))
    return workflow({"part": {"uses": "../side/used.yaml", "check": FIXED}})


@pytest.mark.parametrize("holder", ["workflow", "group", "later node", "uses"])
@pytest.mark.parametrize("worktree", [MAIN, {"branch": "fix"}], ids=["merged", "left"])
def test_work_that_never_reaches_the_checkout_is_checked_in_its_worktree(repo, holder, worktree):
    user(repo, "git switch -qc day")
    branch = worktree.get("branch", "main")
    flow = under_a_check(repo, holder, agent(BREAK, worktree=worktree))
    flow["nodes"]["gate"] = {"run": "switch go"}
    error = repo.run(flow).exits(1).error
    assert (error["type"], "broken" in text_on(repo, branch, "tracked.txt")) == ("CheckError", False)
    repo.shell("echo fixed > tracked.txt", cwd=error["worktree"])
    assert repo.resume().exits(1).error["node"] == "gate"
    repo.flip("go")
    repo.resume().exits(0)
    assert (text_on(repo, branch, "tracked.txt"), repo.marks) == ("fixed\n", ["edit", "check", "check"])


def test_a_check_may_need_two_worktrees_that_land_in_the_checkout(repo):
    work = agent("touch {{ item }}", for_each=["a", "b"], worktree=MAIN)
    repo.run(workflow({"work": work}, check="mark check; test -e a; test -e b")).exits(0)
    assert repo.marks == ["check"]


@pytest.mark.parametrize("other", [agent("touch new"), agent("touch new", worktree={"merge": True})])
def test_it_also_runs_in_a_checkout_that_the_run_has_changed(repo, other):
    nodes = {"work": agent(FIX, worktree={"branch": "fix"}), "other": other}
    assert repo.run(workflow(nodes, check=FIXED)).exits(1).error["node"] == "workflow.check"


def test_it_judges_the_merged_files(repo):
    user(repo, "git switch -qc day; touch mine; git add mine; git commit -qm mine")
    work = agent("touch new; git branch -f main day", worktree=MAIN)
    error = repo.run(workflow({"work": work}, check="! test -e new -a -e mine")).exits(1).error
    assert (error["type"], "new" in files_on(repo, "main")) == ("MergeError", False)


@pytest.mark.parametrize("loop_on", ["group", "work"])
def test_its_failure_is_another_round(repo, loop_on):
    work = agent(f"if grep -q broken tracked.txt; then {FIX}; else {BREAK}; fi", worktree={"branch": "fix"})
    group = {"nodes": {"work": work}, "check": FIXED}
    if loop_on == "group":
        group["repeat"] = {"max": 2}
    else:
        work["repeat"] = {"max": 2, "until": "true"}
    repo.run(workflow({"group": group})).exits(0)
    assert (text_on(repo, "fix", "tracked.txt"), repo.marks) == ("fixed\n", ["edit", "check"] * 2)
    assert "it failed" in last_prompt(repo)


def test_each_worktree_runs_it_in_the_checks_own_folder_and_environment(repo):
    repo.write("sub/file", "")
    repo.commit()
    nodes = {name: agent(f"echo {name} > file", worktree=True, needs=[], env={"WHO": "agent"}) for name in "ab"}
    group = {"nodes": nodes, "cwd": "sub", "env": {"WHO": "group"}, "check": "mark $WHO $(cat file)"}
    repo.run(workflow({"group": group})).exits(0)
    assert sorted(repo.marks) == ["group a", "group b"]


def test_a_worktree_with_no_work_or_with_the_same_check_costs_no_further_one(repo):
    nodes = {"look": {"run": "true", "worktree": True}, "work": agent(FIX, worktree=True, check=FIXED)}
    ran = repo.run(workflow(nodes, check=FIXED)).exits(0)
    assert "[workflow.check] skipped here, as it has passed in the worktrees" in ran.err
    assert repo.marks == ["edit", "check"]


def test_the_check_of_a_later_command_waits_for_that(repo):
    push = {"run": "git branch pushed fix", "check": "git rev-parse pushed"}
    repo.run(workflow({"work": agent(FIX, worktree={"branch": "fix"}), "push": push})).exits(0)


def test_one_that_reads_a_later_node_says_where_it_belongs(repo):
    nodes = {"work": agent(FIX, worktree=True), "later": {"run": "echo true"}}
    error = repo.run(workflow(nodes, check=["{{ nodes.later.output }}"])).exits(1).error
    assert "put it on that node" in error["hint"]


def test_a_switch_after_the_landing_does_not_hide_the_work_from_it(repo):
    user(repo, "git branch day")
    nodes = {"work": agent("touch bad", worktree=MAIN), "gate": {"run": "switch go", "idempotent": True}}
    repo.run(workflow(nodes, check="! test -e bad")).exits(1)
    repo.flip("go")
    user(repo, "git switch -q day")
    assert "switch main" in repo.resume().exits(1).error["hint"]
    user(repo, "git switch -q main")
    assert repo.resume().exits(1).error["type"] == "CheckError"


class TestTheCheckOfAnInnerWorktree:
    CHECK = "mark check; ! test -e new -a -e mine"

    @pytest.mark.parametrize("shape", ["node", "items", "uses"])
    def test_runs_on_the_outer_ones_merged_files_also_after_a_resume(self, repo, shape):
        edit = agent(f"touch new; cd {repo.dir}; touch mine; git add mine; git commit -qm mine")
        keys = {"check": self.CHECK, "worktree": {"merge": True}}
        repo.write("../side/used.yaml", workflow({"edit": edit}, **keys))
        inner = {"node": edit | keys, "items": edit | keys | {"for_each": [1]}, "uses": {"uses": "../side/used.yaml"}}
        assert repo.run(workflow({"inner": inner[shape]}, worktree=MAIN)).exits(1).error["type"] == "MergeError"
        error = repo.resume().exits(1).error
        assert "new" not in files_on(repo, "main")
        repo.shell("mv new other", cwd=error["worktree"])
        repo.resume().exits(0)
        assert files_on(repo, "main") == ["mine", "other", "tracked.txt"]

    def test_does_not_run_again_on_the_same_files(self, repo):
        inner = agent("touch new", check=self.CHECK, worktree={"merge": True})
        repo.run(workflow({"inner": inner}, worktree=MAIN)).exits(0)
        assert repo.marks == ["check"]

    def test_judges_a_later_edit_with_its_set_up(self, repo):
        steps = {"up": {"run": "mark up $(ls)", "always_run": True}, "edit": agent("touch new", check=self.CHECK)}
        nodes = {"inner": {"nodes": steps, "worktree": {"merge": True}}, "later": agent("touch mine")}
        assert repo.run(workflow(nodes, worktree=MAIN)).exits(1).error["node"] == "edit.check"
        assert repo.marks == ["up tracked.txt", "check", "up mine new tracked.txt", "check"]
