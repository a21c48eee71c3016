"""A new run goes on in a kept worktree, and `clean RUN` gives one up."""

from pathlib import Path

import pytest

from tests.support.agents import calls
from tests.support.backlog import AGENT, CHECK, HOPELESS, LANDING
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for
from tests.support.repository import branches, files_on, in_worktree, worktree_folders
from tests.support.shell_agent import user

pytestmark = pytest.mark.slow

NAMED = in_worktree("echo more >> made; switch go", {"branch": "fix"})
A_TEST = "def test_it():\n    assert 1 + 1 == 2\n"


def kept(backlog, key="1"):
    (folder,) = backlog.entries[key]["worktrees"]
    return Path(folder)


def retake(backlog):
    backlog.items("--reopen", "all").exits(0)
    return backlog.run()


@pytest.mark.parametrize(
    "flow", [NAMED, {"worktree": {"branch": "fix"}, "nodes": {"a": {"run": NAMED["nodes"]["work"]["run"]}}}]
)
def test_a_new_run_that_names_the_branch_goes_on_in_its_folder(repo, flow):
    first = repo.run(flow).exits(1)
    second = repo.run(flow).exits(1)
    assert f"goes on in the worktree that run {first.json['run_id']} kept" in second.err
    repo.flip("go")
    repo.resume().exits(0)
    assert (repo.git("show", "fix:made"), worktree_folders(repo)) == ("more\n" * 3, [])
    repo.sandrun("clean", "--keep", "0").exits(0)
    assert list(repo.home.glob("worktrees/[!.]*")) == []


def test_the_older_run_can_take_it_back(repo):
    first = repo.run(NAMED).exits(1).json["run_id"]
    repo.run(NAMED).exits(1)
    repo.flip("go")
    repo.sandrun("resume", first).exits(0)
    assert repo.git("show", "fix:made") == "more\n" * 3


def test_a_live_runs_worktree_is_not_taken(repo):
    flow = in_worktree("mark in; await go; touch made", {"branch": "fix"})
    running = repo.start_run(flow)
    wait_for(lambda: repo.marks)
    assert "has not ended" in repo.run(flow).exits(1).error["message"]
    repo.flip("go")
    repo.finish(running).exits(0)


@pytest.mark.parametrize("cleaned", [False, True])
def test_a_branch_with_no_work_starts_again_from_the_base(repo, cleaned):
    flow = in_worktree("test -e new; touch made", {"branch": "fix"})
    repo.run(flow).exits(1)
    user(repo, "touch new; git add new; git commit -qm New" + "; sandrun clean" * cleaned)
    repo.run(flow).exits(0)
    assert files_on(repo, "fix") == ["made", "new", "tracked.txt"]


def test_a_branch_of_the_users_is_never_moved_to_the_base(repo):
    repo.git("branch", "fix")
    repo.run(NAMED).exits(1)
    user(repo, "touch new $SIDE/go; git add new; git commit -qm New")
    repo.run(NAMED).exits(0)
    assert files_on(repo, "fix") == ["made", "tracked.txt"]


def test_work_that_was_finished_by_hand_lands_with_no_call(backlog, repo):
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    user(repo, f"cd {kept(backlog)}; mkdir __pycache__; touch __pycache__/a.pyc; touch bad")
    backlog.run().exits(0)
    assert backlog.states == {"1": "parked"}
    user(repo, f"cd {kept(backlog)}; mv bad good")
    backlog.run().exits(0)
    assert (backlog.calls(), files_on(repo, "main"), branches(repo)) == ("1 1", ["good", "tracked.txt"], ["main"])


def test_a_reopened_item_gets_all_its_rounds_and_the_last_failure(backlog, repo):
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    retake(backlog).exits(1)
    assert backlog.calls() == "1 1 1 1" and "but it failed" in calls(repo)[2]["prompt"]
    assert backlog.entries["1"]["usage"]["usd"] == 1


def test_work_that_a_limit_cut_off_does_not_land_unfinished(backlog, repo):
    backlog.list(n1="echo half >> 1.txt; switch go")
    backlog.run().exits(1)
    repo.flip("go")
    backlog.run().exits(0)
    assert repo.git("show", "main:1.txt") == "half\nhalf\n" and "work is still in the files" in calls(repo)[1]["prompt"]


@pytest.mark.parametrize("commit", ["", "; git commit -qam Mine"])
def test_the_worktree_gets_what_has_landed_meanwhile_also_in_a_file_that_it_changed(backlog, repo, commit):
    repo.write("tracked.txt", "red\n1\n2\n3\n4\n")
    repo.commit()
    backlog.define({**LANDING, "check": "! grep -q red tracked.txt"})
    backlog.list(n1=f"echo new >> tracked.txt{commit}")
    backlog.run().exits(1)
    user(repo, "sed -i s/red/green/ tracked.txt; git commit -qam Green")
    retake(backlog).exits(0)
    assert (backlog.calls(), repo.git("show", "main:tracked.txt")) == ("1 1", "green\n1\n2\n3\n4\nnew\nnew\n")


@pytest.mark.parametrize("ending", ["exit 1", "git commit -qam Mine; exit 1", "mark gutted; sleep 1000", "touch bad"])
def test_tests_that_an_earlier_runs_agent_gutted_do_not_land(backlog, repo, ending):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.define({**LANDING, "protect": True})
    backlog.list(n1=f"touch 1.txt; switch lenient && exit; echo > test_a.py; {ending}")
    running = backlog.start()
    if "sleep" in ending:
        wait_for(lambda: "gutted" in repo.marks)
        kill_everything(repo, running)
    else:
        repo.finish(running).exits(1)
    repo.flip("lenient")
    for _ in range(2):
        assert "protected, but were changed or deleted: test_a.py" in retake(backlog).exits(1).error["message"]
    assert repo.git("show", "main:test_a.py") == A_TEST


def test_nor_do_they_when_the_older_run_takes_the_worktree_back(backlog, repo):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.define(
        {"nodes": {"fix": AGENT, "gate": {"run": "switch go"}}, "protect": True, "worktree": {"merge": True}}
    )
    backlog.list(n1="touch 1.txt; if switch gut; then echo > test_a.py; fi")
    older = backlog.run().exits(1).json["run_id"]
    repo.flip("gut")
    backlog.run().exits(1)
    backlog.unflip("gut")
    repo.flip("go")
    backlog.items("--reopen", "1").exits(0)
    assert "are protected" in repo.sandrun("resume", older).exits(1).err


def test_without_protect_they_are_named(backlog, repo):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.list(n1="touch 1.txt; switch go && exit; echo > test_a.py; exit 1")
    backlog.run().exits(1)
    repo.flip("go")
    assert backlog.run().exits(0).json["changed_tests"][0]["files"] == ["test_a.py"]


@pytest.mark.parametrize("how", ["flag", "key"])
def test_changed_tests_are_accepted_with_no_new_call(backlog, repo, how):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.list(n1="echo > test_a.py")
    assert "--accept-changes" in backlog.run().exits(1).error["hint"]
    if how == "flag":
        repo.resume("--accept-changes").exits(0)
    else:
        backlog.define({**LANDING, "protect": False})
        retake(backlog).exits(0)
    assert (backlog.calls(), repo.git("show", "main:test_a.py")) == ("1", "\n")


def test_a_person_may_mend_a_protected_test(backlog, repo):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.define({**LANDING, "protect": True})
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    user(repo, f"cd {kept(backlog)}; mv bad good; echo mended > test_a.py")
    backlog.run().exits(0)
    assert repo.git("show", "main:test_a.py") == "mended\n"


def test_what_an_earlier_runs_check_made_is_not_committed(backlog, repo):
    backlog.define({**LANDING, "check": f"switch lenient || touch failed.log; date +%N > report.txt; {CHECK}"})
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    repo.flip("lenient")
    retake(backlog).exits(0)
    assert files_on(repo, "main") == ["bad", "tracked.txt"]


def test_a_commit_that_main_has_dropped_does_not_come_back(backlog, repo):
    user(repo, "touch mistake; git add mistake; git commit -qm Mistake")
    backlog.define({**LANDING, "worktree": {"merge": "main", "branch": "fix/{{ item.number }}"}})
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    user(repo, "git reset -q --hard HEAD~; touch $SIDE/lenient")
    retake(backlog).exits(0)
    assert files_on(repo, "main") == ["bad", "tracked.txt"]


@pytest.mark.parametrize("cut_off", [False, True])
def test_a_merge_that_was_left_in_progress_lands_only_once_it_is_resolved(backlog, repo, cut_off):
    clash = f"echo theirs > tracked.txt; cd {repo.dir}; echo ours > tracked.txt; git commit -qam Mine"
    first = f"{clash}; touch $SIDE/clashed" + "; touch $SIDE/limit-1" * cut_off
    backlog.list(n1=f"if switch go; then echo both > tracked.txt; elif ! switch clashed; then {first}; fi")
    backlog.run().exits(1)
    if cut_off:
        backlog.unflip("limit-1")
    assert "conflict" in retake(backlog).exits(1).error["message"]
    assert repo.git("show", "main:tracked.txt") == "ours\n" and "no conflict marker" in calls(repo)[2]["prompt"]
    repo.flip("go")
    retake(backlog).exits(0)
    assert repo.git("show", "main:tracked.txt") == "both\n"


def test_a_resume_after_a_takeover_pays_for_nothing_twice(backlog, repo):
    backlog.define({**AGENT, "check": CHECK, "worktree": {"merge": True}})
    backlog.list(1)
    repo.write("1.txt", "mine\n")
    backlog.run().exits(1)
    backlog.run().exits(1)
    (repo.dir / "1.txt").unlink()
    backlog.run("--resume").exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1", ["1.txt", "tracked.txt"])


def test_a_sandboxed_worktree_is_taken_over(repo, bubblewrap):
    flow = {**in_worktree("echo more >> made; test -e new", {"branch": "fix"}), "sandbox": True}
    flow["nodes"]["work"]["run"] += "; echo edit >> tracked.txt"
    repo.run(flow).exits(1)
    user(repo, "touch new; git add new; git commit -qm New")
    repo.run(flow).exits(0)
    assert repo.git("show", "fix:made") == "more\nmore\n"


def test_a_sandboxed_item_is_reopened_by_an_edit(backlog, repo, bubblewrap):
    backlog.define({"run": "touch made; test -e hint", "sandbox": True, "worktree": {"merge": True}})
    backlog.list(1)
    for code in (1, 1, 0):
        backlog.run().exits(code)
    user(repo, f"touch {kept(backlog)}/hint new; git add new; git commit -qm New")
    backlog.run().exits(0)
    assert files_on(repo, "main") == ["hint", "made", "new", "tracked.txt"]


class TestCleanRun:
    def test_it_keeps_work_that_would_be_lost_unless_it_is_forced(self, backlog, repo):
        backlog.list(n1=HOPELESS, n2="touch bad; git add bad; git commit -qm Mine || true")
        run = backlog.run().exits(1).json["run_id"]
        out = repo.sandrun("clean", run).exits(0).out
        assert "uncommitted changes to bad" in out and "commits that main lacks" in out and f"{run} --force" in out
        repo.sandrun("clean", run, "--force", "--dry-run").exits(0)
        assert len(worktree_folders(repo)) == 2
        repo.sandrun("clean", run, "--force").exits(0)
        assert (worktree_folders(repo), branches(repo), set(backlog.states.values())) == ([], ["main"], {"parked"})
        backlog.list(1)
        backlog.run().exits(0)
        assert files_on(repo, "main") == ["1.txt", "tracked.txt"]

    @pytest.mark.parametrize("flags", [[], ["--force"]])
    def test_a_named_branch_keeps_its_commits(self, repo, flags):
        repo.run(in_worktree("touch made; git add made; git commit -qm Mine; false", {"branch": "fix"})).exits(1)
        repo.sandrun("clean", "last", *flags).exits(0)
        assert (worktree_folders(repo), files_on(repo, "fix")) == ([], ["made", "tracked.txt"])

    def test_a_finished_branch_stays(self, repo):
        branch = repo.run(in_worktree("touch made", True)).exits(0).json["worktrees"][0]["branch"]
        repo.sandrun("clean", "last", "--force").exits(0)
        assert "made" in files_on(repo, branch)

    def test_it_leaves_a_folder_that_a_newer_run_has_taken_over(self, repo):
        older, newer = (repo.run(NAMED).exits(1).json["run_id"] for _ in range(2))
        assert f"run {newer} has taken it over" in repo.sandrun("clean", older, "--force").exits(0).out
        repo.sandrun("clean", "--keep", "0").exits(0)
        assert (worktree_folders(repo)[0] / "made").read_text() == "more\nmore\n"
        repo.sandrun("clean", newer, "--force").exits(0)
        assert worktree_folders(repo) == []

    def test_it_refuses_a_live_run_and_a_choice_of_runs(self, repo):
        running = repo.start_run(in_worktree("mark in; await go; touch made"))
        wait_for(lambda: repo.marks)
        assert "still running" in repo.sandrun("clean", "last", "--force").exits(2).err
        repo.sandrun("clean", "--force").exits(2)
        repo.sandrun("clean", "last", "--keep", "1").exits(2)
        repo.flip("go")
        repo.finish(running).exits(0)
