"""The repository's hooks judge all that a worktree delivers, and a push comes after its commit."""

import pytest

from tests.support.agents import calls
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for
from tests.support.repository import (
    agent_node,
    commit_files,
    files_on,
    hook,
    in_worktree,
    meanwhile,
    needs,
    only_node,
    shell_agent,
    status,
    text_on,
    worktree_folders,
)

pytestmark = pytest.mark.slow

MERGE = {"merge": True}
LOOP = {"worktree": MERGE, "repeat": {"max": 3}, "check": "mark check"}
LINT = "if git diff --cached | grep -q ^+DEBUG; then echo no debugging; exit 1; fi"
FORMAT = "files=$(git diff --cached --name-only | xargs -r grep -l ugly); [ -z $files ] || sed -i s/ugly/pretty/ $files"
UNVERIFIED = "git add -A; git commit -qm work --no-verify"


@pytest.mark.parametrize("ending", ["true", UNVERIFIED])
def test_a_rejection_is_another_round(repo, ending):
    hook(repo, "pre-commit", LINT)
    shell_agent(repo, f"if [ $CALL = 1 ]; then echo DEBUG > new; {ending}; else echo clean > new; fi")
    repo.run(only_node(**LOOP)).exits(0)
    assert (text_on(repo, "main", "new"), "no debugging" in calls(repo)[1]["prompt"]) == ("clean\n", True)


@pytest.mark.parametrize("worktree", [MERGE, {"branch": "work"}])
@pytest.mark.parametrize("ending", ["true", UNVERIFIED])
def test_without_a_loop_a_person_mends_what_is_rejected(repo, worktree, ending):
    hook(repo, "pre-commit", LINT)
    error = repo.run(in_worktree(f"mark ran; echo work > other; echo DEBUG > new; {ending}", worktree)).exits(1).error
    assert (error["type"], error["detail"], files_on(repo, "main")) == ("GitError", "no debugging", ["tracked.txt"])
    assert repo.resume().exits(1).error["detail"] == "no debugging"
    repo.shell("echo clean > new", cwd=error["worktree"])
    repo.resume().exits(0)
    assert (text_on(repo, worktree.get("branch", "main"), "new"), repo.marks) == ("clean\n", ["ran"])


def test_the_hook_sees_the_whole_change_once_and_not_the_targets(repo):
    hook(repo, "pre-commit", "mark $(git diff --cached --name-only)")
    users = f"(cd {repo.dir}; touch mine; {UNVERIFIED}); git merge -q --no-edit main"
    repo.run(in_worktree(f"touch a; {UNVERIFIED}; touch b; {UNVERIFIED}; {users}")).exits(0)
    assert repo.marks == ["a b"]


def test_a_kill_while_the_hook_sees_the_whole_change(repo):
    hook(repo, "pre-commit", "switch go || { mark waiting; sleep 1000; }; mark $(git diff --cached --name-only)")
    shell_agent(repo, f"touch new; {UNVERIFIED}")
    running = repo.start_run(
        {"nodes": {"group": {"worktree": MERGE, "nodes": {"edit": agent_node(), "b": {"run": ":"}}}}}
    )
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    repo.flip("go")
    repo.resume().exits(0)
    assert (repo.marks, len(calls(repo)), files_on(repo, "main")) == (["waiting", "new"], 1, ["new", "tracked.txt"])


def test_a_resolution_that_skips_the_hook_is_judged_too(repo):
    hook(repo, "pre-commit", LINT)
    script = f"""case $CALL in
        1) echo its > new; {meanwhile(repo, "echo mine > new")};;
        2) echo DEBUG > new; {UNVERIFIED};;
        3) echo both > new;;
    esac"""
    shell_agent(repo, script)
    repo.run(only_node(**LOOP)).exits(0)
    assert text_on(repo, "main", "new") == "both\n"


@pytest.mark.parametrize("ending", ["true", UNVERIFIED])
@pytest.mark.parametrize("then", ["[ -z $files ]", "git add -u"], ids=["rejects", "stages"])
def test_what_a_hook_rewrites_is_checked_and_committed(repo, then, ending):
    hook(repo, "pre-commit", f"{FORMAT}; {then}")
    shell_agent(repo, f"echo ugly > new; {ending}")
    repo.run(only_node(worktree=MERGE, check="mark $(cat new)")).exits(0)
    assert (text_on(repo, "main", "new"), repo.marks, worktree_folders(repo)) == ("pretty\n", ["ugly", "pretty"], [])


@pytest.mark.parametrize("script", [f"{FORMAT}; git add -u", "echo pretty > made; git add made"])
@pytest.mark.parametrize("worktree", [MERGE, {"branch": "work"}])
def test_what_a_hook_breaks_is_not_delivered(repo, script, worktree):
    hook(repo, "pre-commit", script)
    error = repo.run(in_worktree("echo ugly > new", worktree, check="! grep pretty *")).exits(1).error
    assert (error["type"], files_on(repo, "main")) == ("CheckError", ["tracked.txt"])


def test_a_rewrite_hides_no_rejection(repo):
    hook(repo, "pre-commit", f"{FORMAT}; {LINT}")
    ran = repo.run(in_worktree(f"echo ugly > a; echo DEBUG > b; {UNVERIFIED}")).exits(1)
    assert (ran.error["detail"], files_on(repo, "main")) == ("no debugging", ["tracked.txt"])


def test_a_hook_that_never_stops_rewriting(repo):
    hook(repo, "pre-commit", "echo again >> new; exit 1")
    assert "rewrite new each time" in repo.run(in_worktree("touch new")).exits(1).error["message"]


def test_huskys_layout(repo):
    commit_files(repo, {".husky/pre-commit": LINT})
    repo.write(".husky/_/.gitignore", "*")
    hook(repo, "pre-commit", 'sh -e "$(dirname "$(dirname "$0")")/pre-commit"', ".husky/_")
    repo.git("config", "core.hooksPath", ".husky/_")
    shell_agent(repo, f"if [ $CALL = 1 ]; then echo DEBUG > new; {UNVERIFIED}; else echo clean > new; fi")
    repo.run(only_node(**LOOP)).exits(0)
    assert (text_on(repo, "main", "new"), status(repo), worktree_folders(repo)) == ("clean\n", "", [])


@needs("pre-commit")
@pytest.mark.parametrize("ending", ["true", UNVERIFIED])
def test_the_pre_commit_framework(repo, ending):
    hooks = [
        {"id": "format", "name": "format", "language": "system", "entry": "sed -i s/ugly/pretty/", "files": "new"},
        {"id": "lint", "name": "no debugging", "language": "pygrep", "entry": "DEBUG", "files": "new"},
    ]
    commit_files(repo, {".pre-commit-config.yaml": {"repos": [{"repo": "local", "hooks": hooks}]}})
    repo.command("pre-commit", "install").exits(0)
    shell_agent(repo, f"if [ $CALL = 1 ]; then echo ugly DEBUG > new; else echo ugly > new; fi; {ending}")
    repo.run(only_node(**LOOP)).exits(0)
    assert (text_on(repo, "main", "new"), len(calls(repo))) == ("pretty\n", 2)
    assert "new:1:pretty DEBUG" in calls(repo)[1]["prompt"]


class TestPushes:
    @pytest.fixture(autouse=True)
    def _with_a_remote(self, repo):
        repo.shell("git clone -q --bare . $SIDE/origin; git remote add origin $SIDE/origin").exits(0)

    def pushed(self, repo):
        return repo.git("-C", repo.side / "origin", "show", "fix:new")

    def test_one_before_the_commit_fails_until_the_rest_is_pushed(self, repo):
        shell_agent(repo, "echo work > new")
        steps = {"edit": agent_node(), "push": {"run": "git push -q origin HEAD"}}
        error = repo.run({"worktree": {"branch": "fix"}, "nodes": steps}).exits(1).error
        assert "belongs in a node after the `worktree`" in error["hint"]
        assert repo.resume().exits(1).error["message"] == error["message"]
        repo.shell(error["hint"].splitlines()[-1]).exits(0)
        repo.resume().exits(0)
        assert (self.pushed(repo), len(calls(repo))) == ("work\n", 1)

    @pytest.mark.parametrize(("when", "code"), [("true", 1), ("false", 0)])
    def test_one_with_nothing_to_send_fails_too_unless_it_is_skipped(self, repo, when, code):
        repo.shell("git branch fix; git push -q origin fix").exits(0)
        steps = {"edit": {"run": "echo work > new"}, "push": {"run": "git push -q origin HEAD", "when": when}}
        ran = repo.run({"worktree": {"branch": "fix"}, "nodes": steps}).exits(code)
        if code:
            repo.shell(ran.error["hint"].splitlines()[-1]).exits(0)
            repo.resume().exits(0)
            assert self.pushed(repo) == "work\n"

    def test_a_node_may_push_what_it_has_committed(self, repo):
        repo.run(in_worktree(f"echo work > new; {UNVERIFIED}; git push -q origin HEAD", {"branch": "fix"})).exits(0)
        assert self.pushed(repo) == "work\n"

    def test_a_push_after_each_round_is_not_early_for_the_next(self, repo):
        steps = {**in_worktree("echo x >> new", {"branch": "fix"})["nodes"], "push": {"run": "git push -q origin fix"}}
        repo.run({"nodes": {"loop": {"repeat": {"max": 3, "until": "iteration.number == 3"}, "nodes": steps}}}).exits(0)
        assert self.pushed(repo) == "x\n" * 3


CONVENTIONAL = 'grep -q ^fix: "$1" || { echo "start with fix:"; exit 1; }'


@pytest.mark.parametrize("other_hook", ["pre-commit", "post-commit"])
def test_a_rejected_message_costs_no_round_and_a_new_one_no_call(repo, other_hook):
    hook(repo, "commit-msg", CONVENTIONAL)
    hook(repo, other_hook, LINT)
    shell_agent(repo, "echo $CALL >> new")
    error = repo.run(only_node(**LOOP)).exits(1).error
    assert (error["type"], error["retryable"], error["detail"]) == ("GitError", False, "start with fix:")
    assert "`worktree.message`" in error["hint"]
    repo.write("flow.yaml", only_node(**LOOP | {"worktree": {"merge": True, "message": "fix: it"}}))
    repo.resume().exits(0)
    assert (repo.git("log", "-1", "--format=%s", "main"), len(calls(repo))) == ("fix: it\n", 1)


def test_a_rejected_message_that_the_agent_wrote_is_another_round(repo):
    hook(repo, "commit-msg", CONVENTIONAL)
    shell_agent(repo, "touch new; test $CALL = 1 || echo fix: it")
    repo.run(only_node(**LOOP | {"worktree": {"merge": True, "message": "{{ nodes.work.output }}"}})).exits(0)
    assert (repo.git("log", "-1", "--format=%s", "main"), len(calls(repo))) == ("fix: it\n", 2)
