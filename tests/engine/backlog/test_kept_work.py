"""A new run tries an item's finished or hand-made work before it pays for more, whatever the item's shape."""

from pathlib import Path

import pytest

from tests.support.agents import calls
from tests.support.backlog import AGENT, CHECK, HOPELESS
from tests.support.project import wait_for
from tests.support.repository import files_on
from tests.support.shell_agent import user

pytestmark = pytest.mark.slow

MERGE = {"worktree": {"merge": "main"}}
CHECKED = {"check": CHECK}
ONE_ROUND = {"repeat": {"max": 1}}
GATE = {"run": "switch go"}
DEPLOY = {"run": "mark deploy"}
A_TEST = "def test_it():\n    assert 1 + 1 == 2\n"
SHAPES = {
    "agent": {**AGENT, **CHECKED, **MERGE},
    "group": {"nodes": {"fix": AGENT}, **CHECKED, **MERGE},
    "loop": {"nodes": {"fix": AGENT}, **CHECKED, **ONE_ROUND, **MERGE},
    "inner loop": {"nodes": {"fix": {**AGENT, **CHECKED, **ONE_ROUND}}, **MERGE},
    "inner worktree": {"nodes": {"fix": {**AGENT, **CHECKED, **MERGE}}},
    "plain test": {"nodes": {"fix": AGENT, "test": {"run": CHECK}}, **MERGE},
    "used file": {"uses": "fix.yaml", "with": {"prompt": AGENT["prompt"]}},
}


def agent(name, script):
    return {"agent": "claude", "prompt": f"{name}: {script}"}


def by_hand(backlog, script):
    (folder,) = backlog.entries["1"]["worktrees"]
    user(backlog.project, f"cd {Path(folder)}; {script}")


def retake(backlog):
    backlog.items("--reopen", "all").exits(0)
    return backlog.run()


@pytest.fixture(params=SHAPES)
def any_shape(request, backlog, repo):
    fix = {"agent": "claude", "prompt": "{{ inputs.prompt }}"}
    repo.write("fix.yaml", {"inputs": {"prompt": {"type": "string"}}, "nodes": {"fix": fix}, **CHECKED, **MERGE})
    backlog.define(SHAPES[request.param])


def test_finished_work_that_passes_by_now_lands_with_no_call(backlog, repo, any_shape):
    backlog.list(n1="echo once >> bad")
    backlog.run().exits(1)
    repo.flip("lenient")
    retake(backlog).exits(0)
    assert (backlog.calls(), repo.git("show", "main:bad")) == ("1", "once\n")


def test_kept_work_that_still_fails_goes_to_the_agent_in_the_same_run(backlog, repo, any_shape):
    backlog.list(n1="if test -e bad; then mv bad good; else touch bad; fi")
    backlog.run().exits(1)
    second = retake(backlog).exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1 1", ["good", "tracked.txt"])
    assert "but it failed" in calls(repo)[1]["prompt"] and "failed" not in second.json["tally"]


@pytest.mark.parametrize("ending", ["", "; echo '<promise>BLOCKED</promise>'"])
def test_a_fix_by_hand_lands_with_no_call(backlog, repo, any_shape, ending):
    backlog.list(n1=HOPELESS + ending)
    backlog.run().exits(1)
    by_hand(backlog, "mv bad good")
    backlog.run().exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1", ["good", "tracked.txt"])


def test_a_fix_by_hand_outlasts_a_new_value_and_a_night_that_does_not_reach_it(backlog, repo):
    backlog.define({"nodes": {"read": {"run": "! switch outage"}, "work": SHAPES["loop"]}})
    backlog.list(n1=HOPELESS)
    backlog.run().exits(1)
    by_hand(backlog, "mv bad good")
    backlog.list(n1="touch bad")
    repo.flip("outage")
    backlog.run().exits(1)
    backlog.unflip("outage")
    backlog.run().exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1", ["good", "tracked.txt"])


@pytest.mark.parametrize("edit", ["true", "touch stray.log"])
def test_work_that_a_signal_cut_off_is_finished_by_the_agent(backlog, repo, edit):
    backlog.define(SHAPES["group"])
    backlog.list(n1="echo half >> made; switch go || { mark waiting; sleep 1000; }")
    running = backlog.start()
    wait_for(lambda: "waiting" in repo.marks)
    running.terminate()
    repo.finish(running)
    repo.take_marks()
    repo.flip("go")
    by_hand(backlog, edit)
    backlog.run().exits(0)
    assert backlog.calls() == "1"


def test_a_later_round_that_was_cut_off_leaves_the_work_unfinished(backlog, repo):
    backlog.define({**SHAPES["loop"], "repeat": {"max": 2}})
    backlog.list(n1="switch go && exit; if test -e bad; then mv bad half; exit 1; fi; touch bad")
    backlog.run().exits(1)
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == "1 1 1"


def test_work_that_a_person_has_thrown_away_is_done_again(backlog, repo):
    backlog.define(SHAPES["group"])
    backlog.list(n1="if switch go; then touch good; else touch bad; fi")
    backlog.run().exits(1)
    by_hand(backlog, "rm bad")
    repo.flip("go")
    backlog.run().exits(0)
    assert files_on(repo, "main") == ["good", "tracked.txt"]


def test_an_agent_that_changed_nothing_is_asked_again(backlog):
    backlog.define({"nodes": {"fix": AGENT, "idle": {**agent("idle", "true"), **CHECKED}}, **MERGE})
    backlog.list(1)
    backlog.run().exits(1)
    assert retake(backlog).exits(1).error["type"] == "ExpectationError"
    assert backlog.calls() == "1 idle idle"


def test_a_group_goes_on_at_the_agent_that_a_limit_stopped(backlog, repo):
    plan = agent("plan", "printf Plan")
    tell = {"run": ["mark", "{{ nodes.plan.output }}", "{{ nodes.one.output }}"]}
    nodes = {"one": agent("one", "echo one >> made"), "deploy": DEPLOY, "two": agent("two", "touch two"), "tell": tell}
    backlog.define({"nodes": {"plan": plan, "fix": {"nodes": nodes, "expect": {"changes": True}, **CHECKED, **MERGE}}})
    backlog.list(1)
    repo.flip("limit-two")
    for _ in range(2):
        backlog.run().exits(1)
    backlog.unflip("limit-two")
    backlog.run().exits(0)
    assert backlog.calls() == "plan one deploy two two two Plan Fixed one."
    assert repo.git("show", "main:made") == "one\n"


def test_an_obstructed_landing_repeats_nothing(backlog, repo):
    nodes = {"fix": AGENT, "deploy": DEPLOY, "push": {"run": "mark push", "idempotent": False}}
    backlog.define({"nodes": nodes, "expect": {"changes": True}, **CHECKED, **MERGE})
    backlog.list(1)
    repo.write("1.txt", "mine\n")
    backlog.run().exits(1)
    (repo.dir / "1.txt").unlink()
    backlog.run().exits(0)
    assert backlog.calls() == "1 deploy push"


@pytest.mark.parametrize(
    ("deploy", "second_night"),
    [(DEPLOY, "read"), ({**DEPLOY, "idempotent": True}, "read deploy"), ({"run": "mark better"}, "read better")],
)
def test_a_command_after_the_worktree_runs_again_only_for_a_reason(backlog, repo, deploy, second_night):
    nodes = {"read": {"run": "mark read"}, "fix": SHAPES["agent"], "deploy": DEPLOY, "smoke": GATE}
    backlog.define({"nodes": nodes})
    backlog.list(1)
    backlog.run().exits(1)
    assert backlog.calls() == "read 1 deploy"
    repo.sandrun("clean", "--keep", "0").exits(0)
    repo.flip("go")
    backlog.define({"nodes": {**nodes, "deploy": deploy}})
    backlog.run().exits(0)
    assert backlog.calls() == second_night


def test_a_plain_test_sees_what_a_person_has_edited(backlog, repo):
    backlog.define({"nodes": {"fix": AGENT, "test": {"run": "mark test"}, "gate": GATE}, "worktree": True})
    backlog.list(1)
    backlog.run().exits(1)
    by_hand(backlog, "touch mine")
    repo.flip("go")
    backlog.run().exits(0)
    assert backlog.calls() == "1 test test"


def test_a_conflict_that_no_loop_would_mend_costs_no_call(backlog, repo):
    backlog.define(SHAPES["agent"])
    backlog.list(n1="echo theirs > tracked.txt; touch bad")
    backlog.run().exits(1)
    user(repo, "echo ours > tracked.txt; git commit -qam Mine; touch $SIDE/lenient")
    assert (backlog.run().exits(1).error["type"], backlog.calls()) == ("MergeError", "1")


def test_a_loop_that_carries_on_its_session_starts_a_new_one(backlog):
    backlog.define({**SHAPES["agent"], **ONE_ROUND, "session": {"continue": "issue"}})
    backlog.list(n1="if test -e bad; then mv bad good; else touch bad; fi")
    backlog.run().exits(1)
    retake(backlog).exits(0)


@pytest.mark.parametrize("shape", ["group", "loop"])
def test_a_resume_goes_on_with_the_call_that_kept_work_led_to(backlog, repo, shape):
    backlog.define(SHAPES[shape])
    backlog.list(n1="if test -e bad; then mv bad good; else touch bad; fi")
    backlog.run().exits(1)
    repo.flip("limit-1")
    retake(backlog).exits(1)
    backlog.unflip("limit-1")
    repo.resume("--no-breaker").exits(0)
    assert (backlog.calls(), files_on(repo, "main")) == ("1 1 1", ["good", "tracked.txt"])


def test_protect_judges_an_agent_that_starts_over(backlog, repo):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.define({"nodes": {"fix": {**AGENT, **CHECKED}}, "protect": True, **MERGE})
    backlog.list(n1="if test -e bad; then mv bad good; echo > test_a.py; else touch bad; fi")
    backlog.run().exits(1)
    assert "are protected" in backlog.run().exits(1).error["message"]


@pytest.mark.parametrize(("mend", "code"), [("true", 1), ("git checkout test_a.py", 0), ("echo new > test_a.py", 0)])
@pytest.mark.parametrize("node", [AGENT, {"nodes": {"fix": AGENT}, **ONE_ROUND}])
def test_a_breach_in_the_checkout_holds_until_a_person_mends_the_file(backlog, repo, node, mend, code):
    repo.write("test_a.py", A_TEST)
    repo.commit()
    backlog.define({**node, **CHECKED, "protect": True})
    backlog.list(n1="echo more >> made; switch go || echo > test_a.py")
    backlog.run().exits(1)
    user(repo, f"{mend}; touch $SIDE/go")
    assert ("are protected" in retake(backlog).exits(code).err) == bool(code)
