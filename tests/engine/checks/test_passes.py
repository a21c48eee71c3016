"""A pass holds for the snapshot that the check leaves, and the check runs again where that counts."""

import json
from pathlib import Path

import pytest

from tests.support.project import wait_for
from tests.support.repository import files_on
from tests.support.shell_agent import agent, fail_after, user, workflow

GOOD = "mark check; ! grep -r --include='*.txt' broken ."
TEST = {"check": GOOD}
EDIT = agent("mark edit; echo $RANDOM >> tracked.txt")
BREAK = agent("mark edit; echo broken >> tracked.txt")


def test_a_failure_is_a_check_error_with_a_commands_fields(repo):
    error = repo.run({"nodes": {"build": {"run": "true", "check": "echo why >&2; exit 3"}}}).exits(1).error
    assert [error[name] for name in ("type", "node", "exit_code", "detail")] == ["CheckError", "build.check", 3, "why"]


def test_it_runs_in_its_nodes_folder_and_environment_for_each_item(repo):
    repo.write("a/file", "")
    repo.write("b/file", "")
    node = {"for_each": ["a", "b"], "max_parallel": 1, "cwd": "{{ item }}", "env": {"ONE": "{{ index }}"}}
    check = {"run": "mark $(basename $PWD) $ONE $TWO", "env": {"TWO": "{{ item }}"}}
    repo.run({"nodes": {"each": {**node, "run": "true", "check": check}}}).exits(0)
    assert repo.marks == ["a 0 a", "b 1 b"]


def test_files_that_stay_the_same_are_checked_once_even_if_they_are_committed(repo):
    commit = {"run": "git commit -qam fix", "idempotent": False}
    repo.run(workflow({"edit": {**EDIT, **TEST}, "commit": commit})).exits(0)
    assert repo.marks == ["edit", "check"]


def test_a_later_edit_is_checked_before_the_run_ends_and_before_finally(repo):
    tidy = {"tidy": {"run": ["mark", "{{ run.error.type }}"]}}
    ran = repo.run(workflow({"test": TEST, "polish": BREAK}, **{"finally": tidy})).exits(1)
    assert (ran.error["node"], repo.marks) == ("test.check", ["check", "edit", "check", "CheckError"])


@pytest.mark.parametrize(
    "act",
    [
        {"run": "mark act", "idempotent": False},
        {"run": "mark act; git push . HEAD:out"},
        {"run": 'mark act; git commit -qam "Fix #12" && git push . HEAD:out'},
    ],
)
def test_nothing_acts_on_files_that_a_check_has_not_seen(repo, act):
    repo.run(workflow({"test": TEST, "polish": BREAK, "plain": {"run": "mark plain"}, "act": act})).exits(1)
    assert repo.marks == ["check", "edit", "plain", "check"]
    user(repo, "sed -i s/broken/mended/ tracked.txt")
    repo.resume("--accept-changes").exits(0)
    assert repo.marks[4:] == ["check", "act"]


def test_a_handled_set_up_failure_that_passes_for_the_second_check_is_no_longer_reported(repo):
    setup = {"run": "test -e .git/ready || ! touch .git/ready", "always_run": True, "on_error": "continue"}
    group = {
        "nodes": {"setup": setup, "edit": {"run": "echo a >> f"}},
        "check": "true",
        "finally": {"down": {"run": "true"}},
    }
    repo.write("flow.yaml", json.dumps({"nodes": {"group": group, "later": {"run": "echo b >> f"}}}))
    said = repo.sandrun("run", "flow.yaml").exits(0).err
    assert "handled " not in said.partition(" succeeded after ")[2].partition("\n")[2]


def test_an_error_branch_may_act_whatever_the_files_are_like(repo):
    tell = {"then": "stop", "branch": {"tell": {"run": "mark tell", "idempotent": False}}}
    repo.run(workflow({"test": TEST, "edit": BREAK, "fail": {"run": "false", "on_error": tell}})).exits(1)
    assert repo.marks == ["check", "edit", "tell"]


def test_what_finally_changes_is_checked_but_it_posts_once(repo):
    ending = {"spoil": {"run": "echo broken > new.txt"}, "post": {"run": "mark post", "idempotent": False}}
    assert repo.run(workflow({"test": TEST}, **{"finally": ending})).exits(1).error["node"] == "test.check"
    assert repo.marks == ["check", "post", "check"]


def test_a_finally_that_switches_branch_leaves_the_work_as_it_was_checked(repo):
    nodes = {"edit": {"run": "git switch -qc fix; touch new; git add .; git commit -qm new", "check": "test -e new"}}
    repo.run({"nodes": nodes, "finally": {"leave": {"run": "git switch -q main"}}}).exits(0)


def test_equal_checks_run_again_once_and_only_a_loops_last_round_counts(repo):
    each = {**EDIT, **TEST, "for_each": [1, 2, 3]}
    early = {"when": "iteration.number == 1", "check": "mark early"}
    loop = {"repeat": {"max": 2, "until": "iteration.number == 2"}, "nodes": {"early": early}}
    repo.run(workflow({"each": each, "loop": loop, "last": EDIT})).exits(0)
    assert repo.marks == [*["edit", "check"] * 3, "early", "edit", "check"]


def test_a_check_that_on_error_let_fail_is_owed_nothing(repo):
    repo.run(workflow({"lint": {"check": "mark check; false", "on_error": "continue"}, "edit": EDIT})).exits(0)
    assert repo.marks == ["check", "edit"]


def test_outside_git_a_check_runs_once(project):
    assert fail_after(project, test=TEST, edit=agent("mark edit; touch new")) == ["check", "edit"]
    project.resume().exits(0)
    assert project.marks == []


def test_the_checks_before_one_that_rewrites_files_see_those(repo):
    formatter = {"check": "mark format; sed -i s/ugly/broken/ tracked.txt"}
    ran = repo.run(workflow({"test": TEST, "format": formatter, "edit": agent("echo ugly >> tracked.txt")})).exits(1)
    assert (ran.error["node"], repo.marks) == ("test.check", ["check", "format"] * 2 + ["check"])


def test_checks_that_each_write_a_report_do_not_outdate_each_other(repo):
    repo.run({"nodes": {name: {"check": f"mark {name}; date +%N > {name}.xml"} for name in "ab"}}).exits(0)
    assert repo.marks == ["a", "b"]


def test_a_check_beside_an_editing_agent_has_not_seen_its_edit(repo):
    test = {"check": f"{GOOD} || exit; touch $SIDE/checked; await edited"}
    edit = agent("await checked; echo broken > new.txt; touch $SIDE/edited", needs=[])
    assert repo.run(workflow({"test": test, "edit": edit})).exits(1).error["node"] == "test.check"


@pytest.mark.parametrize("worktree", [False, {"merge": True}])
def test_a_file_that_is_saved_during_a_check_is_checked_before_it_is_delivered(repo, worktree):
    check = f"{GOOD} || exit; pwd > $SIDE/folder; mark checked; await saved"
    running = repo.start_run(workflow({"edit": {**EDIT, "check": check, "worktree": worktree}}))
    wait_for(lambda: "checked" in repo.marks)
    Path((repo.side / "folder").read_text().strip(), "tracked.txt").write_text("broken")
    repo.flip("saved")
    assert repo.finish(running).exits(1).error["type"] == "CheckError"
    assert "broken" not in repo.git("show", "main:tracked.txt")


@pytest.mark.parametrize("rewrite", ["echo tidy > tracked.txt", "date +%N > tracked.txt"])
def test_a_check_that_rewrites_a_file_runs_once_more(repo, rewrite):
    repo.run({"nodes": {"test": {"check": f"mark check; {rewrite}"}}}).exits(0)
    assert repo.marks == ["check", "check"]


def test_what_a_check_rewrites_is_checked_although_an_earlier_round_rewrote_that_file_too(repo):
    check = "mark check; grep -q 2 tracked.txt && code=0; sed -i /unused/d tracked.txt; exit ${code:-1}"
    edit = agent("echo unused {{ iteration.number }} >> tracked.txt; date +%N > new", check=check, repeat={"max": 2})
    assert repo.run(workflow({"edit": edit})).exits(1).error["type"] == "CheckError"
    assert repo.marks == ["check"] * 3


def test_a_tracked_file_that_a_check_rewrites_is_named_as_changed(repo):
    ran = repo.run({"nodes": {"test": {"check": "echo tidy > tracked.txt; touch report.xml"}}}).exits(0)
    assert ran.json["changed_files"] == ["tracked.txt"]


def test_a_dry_run_of_a_resume_lists_a_check_that_was_added_to_reused_work(repo):
    fail_after(repo, edit=EDIT)
    repo.write("flow.yaml", workflow({"edit": {**EDIT, **TEST}}))
    assert "edit.check" in repo.sandrun("resume", "last", "--dry-run").exits(0).out


class TestSetUp:
    GROUP = {  # noqa: RUF012
        "env": {"WHERE": "inside"},
        "nodes": {
            "up": {"run": "mark up; touch $SIDE/server", "always_run": True},
            "plain": {"run": "mark plain", "idempotent": False},
            "test": {"check": "mark check $WHERE; switch server"},
        },
        "finally": {"down": {"run": "mark down; rm $SIDE/server"}},
    }

    def test_is_put_up_again_for_the_check_of_a_group_that_has_ended(self, repo):
        repo.run(workflow({"group": self.GROUP, "edit": EDIT})).exits(0)
        assert repo.marks == ["up", "plain", "check inside", "down", "edit", "up", "check inside", "down"]

    def test_also_where_the_group_is_in_a_finished_item_of_an_earlier_attempt(self, repo):
        group = {**self.GROUP, "for_each": ["first"], "env": {"WHERE": "{{ item }}"}}
        fail_after(repo, group=group)
        repo.write("new.txt", "")
        repo.resume().exits(0)
        assert repo.marks == ["up", "check first", "down"]


class TestInAWorktree:
    def test_a_later_edit_is_checked_before_the_commit(self, repo):
        work = {"worktree": {"branch": "fix"}, "nodes": {"test": TEST, "polish": BREAK}}
        assert repo.run(workflow({"work": work})).exits(1).error["node"] == "test.check"
        assert repo.git("rev-parse", "fix") == repo.git("rev-parse", "main")

    def test_no_commit_holds_a_cache_or_what_only_a_check_made(self, repo):
        edit = agent("echo new > new.txt; mkdir __pycache__; touch __pycache__/a.pyc; git add -A")
        check = "echo formatted > new.txt; date +%N > junit.xml"
        repo.run(workflow({"fix": {**edit, "check": check, "worktree": {"merge": True}}})).exits(0)
        assert (files_on(repo, "main"), repo.git("show", "main:new.txt")) == (["new.txt", "tracked.txt"], "formatted\n")

    @pytest.mark.slow
    def test_nor_after_a_resume(self, repo):
        nodes = {"edit": EDIT, "test": {"check": "touch junit.xml"}, "gate": {"run": "switch go"}}
        repo.run(workflow(nodes, worktree={"merge": True})).exits(1)
        repo.flip("go")
        repo.resume().exits(0)
        assert files_on(repo, "main") == ["tracked.txt"]


class TestOnAResume:
    @pytest.mark.parametrize("shape", ["leaf", "group", "item", "worktree"])
    def test_a_failed_check_runs_again_and_not_the_work(self, repo, shape):
        node = {
            "leaf": EDIT,
            "group": {"nodes": {"edit": EDIT}},
            "item": {**EDIT, "for_each": [1]},
            "worktree": {**EDIT, "worktree": {"merge": True}},
        }[shape]
        repo.run(workflow({"fix": {**node, "check": "mark check; switch up"}})).exits(1)
        repo.resume().exits(1)
        repo.flip("up")
        repo.resume().exits(0)
        assert repo.marks == ["edit", "check", "check", "check"]

    def test_nor_does_a_kill_during_the_check_cost_the_work(self, repo):
        check = "mark check; switch up || { kill -KILL $RUNNER; sleep 100; }"
        repo.write("flow.yaml", workflow({"fix": {**EDIT, "check": check}}))
        repo.shell("RUNNER=$$ exec sandrun run flow.yaml")
        repo.flip("up")
        repo.resume().exits(0)
        assert repo.marks == ["edit", "check", "check"]

    def test_nor_does_failed(self, repo):
        repo.run(workflow({"fix": {**EDIT, "check": "mark check; switch up", "on_error": "continue"}})).exits(0)
        repo.flip("up")
        assert repo.resume("--failed").exits(0).statuses["fix"] == "succeeded"
        assert repo.marks == ["edit", "check", "check"]

    @pytest.mark.parametrize("before", [{}, {"check": "true"}], ids=["added", "edited"])
    def test_a_new_check_runs_on_the_work_that_is_reused(self, repo, before):
        fail_after(repo, fix={**EDIT, **before})
        repo.write("flow.yaml", workflow({"fix": {**EDIT, **TEST}, "gate": {"run": "switch go"}}))
        repo.resume().exits(0)
        assert repo.marks == ["check"]

    def test_a_change_is_checked_before_the_next_command(self, repo):
        repo.run(workflow({"test": TEST, "ship": {"run": "switch go; mark ship"}})).exits(1)
        repo.flip("go")
        repo.write("new.txt", "broken")
        assert repo.resume().exits(1).error["node"] == "test.check"
        repo.write("new.txt", "mended")
        repo.resume().exits(0)
        assert repo.marks == ["check", "check", "check", "ship"]

    def test_unless_an_editing_agent_runs_first(self, repo):
        nodes = {"test": TEST, "edit": agent("switch go; rm new.txt"), "ship": {"run": "mark ship"}}
        repo.run(workflow(nodes)).exits(1)
        repo.flip("go")
        repo.write("new.txt", "broken")
        repo.resume().exits(0)
        assert repo.marks == ["check", "ship"]

    def test_checking_again_makes_nothing_after_it_run_again(self, repo):
        review = agent("mark review {{ nodes.test.check.stdout }}", permissions="read-only")
        fail_after(repo, test={"check": "mark check; date +%N"}, review=review)
        repo.write("new.txt", "")
        repo.resume().exits(0)
        assert repo.marks == ["check"]

    def test_a_check_in_a_used_file_has_its_inputs(self, repo):
        used = {"inputs": {"word": {}}, "nodes": {"step": {"value": 1}}, "check": ["mark", "{{ inputs.word }}"]}
        repo.write("../side/used.yaml", used)
        assert fail_after(repo, part={"uses": "../side/used.yaml", "with": {"word": "given"}}) == ["given"]
        repo.write("new.txt", "")
        repo.resume().exits(0)
        assert repo.marks == ["given"]

    def test_a_check_in_a_loops_last_round_has_that_round(self, repo):
        check = ["mark", "{{ iteration.number }}", "{{ iteration.previous and iteration.previous.fix.success }}"]
        fail_after(repo, fix={**EDIT, "check": check, "repeat": {"max": 3, "until": "iteration.number == 2"}})
        repo.write("new.txt", "")
        repo.resume().exits(0)
        assert repo.marks == ["2 true"]
