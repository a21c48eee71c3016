"""No run posts again what another has posted for the item."""

import pytest

from tests.support.backlog import AGENT, HOPELESS, LANDING
from tests.support.cut_steps import kill_everything
from tests.support.project import wait_for

pytestmark = pytest.mark.slow

FIX = {**LANDING, "worktree": {"branch": "fix/{{ item.number }}"}}


def post(script):
    return {"run": script, "idempotent": False}


def test_a_new_run_goes_on_after_the_worktrees_and_acts_that_are_finished(backlog, repo):
    told = ["mark", "{{ nodes.fix.branch }}", "{{ nodes.fix.output }}", "{{ nodes.pr.output }}"]
    nodes = {"fix": FIX, "pr": post("mark pr; echo url"), "gate": {"run": "switch go"}, "tell": {"run": told}}
    backlog.define({"nodes": nodes})
    backlog.list(1)
    backlog.run().exits(1)
    repo.sandrun("clean", "--keep", "0").exits(0)
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == "1 pr fix/1 Fixed 1. url"


def test_an_act_is_repeated_for_work_that_was_done_anew(backlog, repo):
    backlog.define({"nodes": {"fix": AGENT, "push": post("mark push"), "gate": {"run": "switch go"}}})
    backlog.list(n1="echo more >> tracked.txt")
    backlog.run().exits(1)
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == "1 push 1 push"


def test_an_act_that_failed_parks_its_item_and_no_resume_is_refused(backlog, repo):
    backlog.define({"nodes": {"fix": FIX, "pr": post("mark pr; switch go")}})
    backlog.list(1, 2)
    repo.flip("limit-2")
    backlog.run().exits(1)
    backlog.unflip("limit-2")
    repo.flip("go")
    backlog.run("--resume").exits(1)
    assert backlog.calls() == "1 pr 2 2 pr" and "pr[1] may have acted" in backlog.entries["1"]["note"]
    backlog.items("--reopen", "1").exits(0)
    backlog.run("--resume").exits(0)
    assert backlog.calls() == "pr"


@pytest.mark.parametrize(
    ("flags", "code", "calls"), [([], 0, ""), (["--resume"], 1, ""), (["--resume", "--force"], 0, "pr")]
)
def test_an_act_that_a_kill_cut_off_is_left_to_a_person(backlog, repo, flags, code, calls):
    backlog.define(post("mark pr; switch go || sleep 1000"))
    backlog.list(1)
    running = backlog.start()
    wait_for(lambda: repo.marks)
    kill_everything(repo, running)
    repo.take_marks()
    repo.flip("go")
    backlog.run(*flags).exits(code)
    assert (backlog.calls(), backlog.states) == (calls, {"1": "done" if calls else "parked"})


def test_a_limit_lets_an_act_that_is_under_way_end(backlog, repo):
    posting = (
        "touch $SIDE/posting; until grep -qr Agent[E]rror $SANDRUN_HOME/runs; do sleep 0.01; done; sleep 0.1; mark pr"
    )
    wait = {"when": "item.number == 2", "run": "await posting"}
    backlog.define({"nodes": {"wait": wait, "fix": FIX, "pr": post(posting)}, "max_parallel": 2})
    backlog.list(1, 2)
    repo.flip("limit-2")
    backlog.run().exits(1)
    backlog.unflip("limit-2")
    backlog.run().exits(0)
    assert (backlog.calls(), backlog.states) == ("1 2 pr 2 pr", {"1": "done", "2": "done"})


def test_a_resume_takes_a_reopened_item_although_its_error_branch_has_acted(backlog, repo):
    give_up = {"branch": {"tell": post("mark gave-up")}, "then": "recover"}
    backlog.define({"nodes": {"hello": post("mark hello"), "fix": FIX, "pr": post("mark pr")}, "on_error": give_up})
    backlog.list(2, n1=HOPELESS)
    repo.flip("limit-2")
    backlog.run().exits(1)
    backlog.unflip("limit-2")
    backlog.list(2, n1="mv bad good")
    assert backlog.run("--resume").exits(0).json["attempt"] == 2
    assert backlog.calls() == "hello 1 1 gave-up hello 2 1 pr 2 pr"


def test_a_resume_repeats_a_failed_act_once_its_item_is_reopened(backlog, repo):
    backlog.define(post("mark pr; switch go"))
    backlog.list(1)
    backlog.run().exits(1)
    repo.flip("go")
    backlog.items("--reopen", "1").exits(0)
    repo.resume().exits(0)
    assert backlog.calls() == "pr pr"


def test_a_used_files_worktree_is_not_paid_for_again(backlog, repo):
    fix = {"agent": "claude", "prompt": "1: touch made"}
    repo.write("fix.yaml", {"worktree": {"merge": True}, "nodes": {"edit": fix}})
    tell = {"run": ["mark", "{{ nodes.fix.output }}"]}
    backlog.define({"nodes": {"fix": {"uses": "fix.yaml"}, "gate": {"run": "switch go"}, "tell": tell}})
    backlog.list(1)
    backlog.run().exits(1)
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == "1 Fixed 1."


@pytest.mark.parametrize(("first", "second", "calls"), [("gate", "push", "1 1 push"), ("push", "gate", "1 push")])
def test_a_branch_that_is_gone_is_made_again_unless_it_was_pushed(backlog, repo, first, second, calls):
    nodes = {"gate": {"run": "switch go"}, "push": post("mark push")}
    backlog.define({"nodes": {"fix": FIX, first: nodes[first], second: nodes[second]}})
    backlog.list(1)
    backlog.run().exits(1)
    repo.git("branch", "-D", "fix/1")
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == calls
