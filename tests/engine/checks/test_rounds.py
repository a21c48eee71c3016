"""A `check` beside a `repeat`: what ends the loop, and what the next round is told."""

import pytest

from tests.support.agents import SIGNAL, calls, fake_claude
from tests.support.shell_agent import agent, last_prompt, user, workflow

ROUND = "{{ iteration.number }}"
COUNT = agent(f"mark edit; echo {ROUND} >> tracked.txt")
BLOCKED = "<promise>BLOCKED</promise>"


def wants(text):
    return f"mark check; grep -q {text} tracked.txt || {{ echo the file lacks it; exit 1; }}"


def loop(most=3, **keys):
    return workflow({"fix": {**COUNT, "repeat": {"max": most}, **keys}})


def test_a_failed_check_ends_the_round_and_the_next_agent_gets_its_output(repo):
    ran = repo.run(loop(check=wants(2))).exits(0)
    assert repo.marks == ["edit", "check"] * 2
    assert all(
        text in last_prompt(repo) for text in ("grep -q 2 tracked.txt", "exited with code 1", "\nthe file lacks it")
    )
    assert "handled" not in ran.err.rpartition("Run ")[2]


def test_the_first_round_is_told_the_check_and_may_run_it(repo):
    fake_claude(repo, "open('new', 'w').close(); answer('Done.')")
    repo.run({"nodes": {"fix": {"agent": "claude", "prompt": "Go.", "check": "test -e new"}}}).exits(0)
    (call,) = calls(repo)
    assert call["prompt"].startswith("Go.\n\n") and "test -e new" in call["prompt"] and BLOCKED in call["prompt"]
    assert any(word.startswith("--allowedTools=Bash(test -e new") for word in call["argv"])


@pytest.mark.parametrize(
    ("nodes", "is_told"),
    [
        ({"edit": agent("touch new"), "test": {"check": "true # the-check"}}, True),
        ({"all": {"nodes": {"edit": agent("touch new")}, "check": "true # the-check"}}, True),
        ({"test": {"check": "true # the-check"}, "edit": agent("touch new")}, False),
        ({"plan": agent("true", permissions="read-only"), "test": {"check": "true # the-check"}}, False),
    ],
)
def test_only_an_editing_agent_under_a_check_is_told_of_it(repo, nodes, is_told):
    repo.run(workflow(nodes)).exits(0)
    assert ("the-check" in last_prompt(repo)) == is_told


def test_an_agent_is_offered_no_script_for_a_check_that_has_a_secret_of_its_own(repo):
    check = {"run": 'test "${#API_TOKEN}" = 16', "env": {"API_TOKEN": "{{ env.GIVEN }}"}}
    repo.run(workflow({"edit": agent("touch made", check=check)}), env={"GIVEN": "Zx81kQp0w7Lm3vTq"}).exits(0)
    assert "it needs a secret" in last_prompt(repo) and "use this command" not in last_prompt(repo)


def test_an_agent_is_told_once_of_two_checks_that_are_the_same(repo):
    nodes = {"edit": agent("touch new", check="true # the-check"), "test": {"check": "true # the-check"}}
    repo.run(workflow(nodes)).exits(0)
    assert last_prompt(repo).count("the-check") == 1


def test_a_check_on_an_inner_node_ends_the_round_but_no_loop(repo):
    nodes = {"edit": COUNT, "test": {"check": wants(2)}, "after": {"run": "mark after"}}
    repeat = {"max": 4, "until": "iteration.number == 3"}
    beside = {"needs": [], "run": "await late; mark beside"}
    nodes["after"]["run"] += "; touch $SIDE/late"
    repo.run(workflow({"fix": {"repeat": repeat, "nodes": nodes}, "beside": beside})).exits(0)
    assert [mark for mark in repo.marks if mark != "beside"] == ["edit", "check"] + ["edit", "check", "after"] * 2
    assert "beside" in repo.marks


@pytest.mark.parametrize("repeat", [{"until": "true"}, {"on_max": "succeed"}])
def test_a_loop_never_ends_on_a_failed_check(repo, repeat):
    error = repo.run(loop(check=wants("never"), repeat={"max": 2, **repeat})).exits(1).error
    assert (error["type"], error["retryable"], repo.marks.count("edit")) == ("RepeatLimitError", False, 2)
    assert "the file lacks it" in error["detail"] and error["reported"] == "done"


def test_a_prompt_that_asks_for_the_signal_needs_it_too(repo):
    script = f"mark edit; echo x >> tracked.txt; if [ {ROUND} = 3 ]; then echo '{SIGNAL}'; fi"
    repo.run(workflow({"fix": agent(script, check="true", repeat={"max": 5})})).exits(0)
    assert len(repo.marks) == 3


def test_a_check_that_hangs_is_a_failed_round(repo):
    repo.run(loop(check={"run": "grep -q 2 tracked.txt || sleep 100", "timeout": "0.3s"})).exits(0)
    assert "did not finish within its timeout" in last_prompt(repo)


def test_what_a_check_writes_does_not_stretch_the_loops_patience(repo):
    nodes = {"edit": agent("mark edit")}
    repeat = {"max": 9, "patience": 2}
    ran = repo.run(workflow({"fix": {"nodes": nodes, "check": "date +%N > report; false", "repeat": repeat}}))
    assert "`patience`" in ran.exits(1).error["message"] and len(repo.marks) == 2


@pytest.mark.slow
def test_a_resume_checks_before_it_pays_for_new_rounds(repo):
    repo.run(loop(2, check=wants("mended"))).exits(1)
    repo.take_marks()
    repo.edit("mark edit;", "mark edit ;")
    repo.resume().exits(1)
    assert repo.take_marks() == ["check", *["edit", "check"] * 2]
    user(repo, "echo mended >> tracked.txt")
    repo.resume().exits(0)
    assert repo.marks == ["check"]


def test_a_round_that_a_provider_cut_off_still_gets_the_last_failure(repo):
    script = f"mark edit; [ {ROUND} = 1 ] || switch up; echo {ROUND} >> tracked.txt"
    repo.run(workflow({"fix": agent(script, check=wants(2), repeat={"max": 2})})).exits(1)
    repo.flip("up")
    repo.take_marks()
    repo.resume().exits(0)
    assert repo.marks == ["edit", "check"] and "\nthe file lacks it" in last_prompt(repo)


def test_a_secret_in_a_checks_output_does_not_reach_the_agent(repo):
    check = {"run": "echo $API_TOKEN; grep -q 2 tracked.txt", "env": {"API_TOKEN": "dummy1Aq83kz0Lm"}}
    repo.run(loop(check=check)).exits(0)
    assert "***[secret:" in last_prompt(repo) and "dummy1Aq83kz0Lm" not in last_prompt(repo)


class TestBlocked:
    @pytest.mark.parametrize(
        "answer", [f"I lack the key.\n{BLOCKED}", f"I cannot go on, as I lack the key. **{BLOCKED}**"]
    )
    def test_ends_the_loop_with_the_agents_words(self, repo, answer):
        fake_claude(repo, f"answer({answer!r})")
        node = {"agent": "claude", "prompt": "Go.", "check": "false", "repeat": {"max": 3}}
        error = repo.run({"nodes": {"fix": node}}).exits(1).error
        assert (error["type"], error["retryable"], len(calls(repo))) == ("BlockedError", False, 1)
        assert error["detail"].endswith("I lack the key.")

    @pytest.mark.parametrize("answer", [f"No need for {BLOCKED} here.", f"The signal is `{BLOCKED}`"])
    def test_is_not_given_by_speaking_of_it(self, repo, answer):
        fake_claude(repo, f"answer({answer!r})")
        repo.run({"nodes": {"ask": {"agent": "claude", "prompt": "Go.", "permissions": "read-only"}}}).exits(0)


class TestAnAgentThatChangesNothing:
    @pytest.mark.parametrize(
        "shape",
        [
            lambda edit: workflow({"fix": {**edit, "check": "touch report"}}),
            lambda edit: workflow({"fix": {**edit, "check": "touch report", "repeat": {"max": 2}}}),
            lambda edit: workflow({"fix": {"nodes": {"edit": edit}, "check": "touch report"}}),
            lambda edit: workflow({"edit": edit}, check="touch report"),
        ],
        ids=["leaf", "loop", "group", "workflow"],
    )
    def test_fails_under_a_green_check_and_is_asked_again(self, repo, shape):
        error = repo.run(shape(agent("mark edit; if switch go; then touch new; fi; echo No bug."))).exits(1).error
        assert (error["type"], error["detail"]) == ("ExpectationError", "No bug.")
        repo.flip("go")
        repo.resume().exits(0)
        assert repo.marks == ["edit", "edit"]

    @pytest.mark.parametrize("node", [agent(f"echo '{SIGNAL}'; true"), agent("true", expect={"changes": "any"})])
    def test_has_the_ways_out_of_an_empty_worktree(self, repo, node):
        repo.run(workflow({"fix": {**node, "check": "true"}})).exits(0)

    def test_is_not_paid_again_once_a_person_has_mended_the_files(self, repo):
        repo.run(workflow({"fix": agent("mark edit", check="test -e mended")})).exits(1)
        repo.write("mended", "")
        repo.resume().exits(0)
        assert repo.marks == ["edit"]

    def test_counts_what_it_did_before_a_kill(self, repo):
        script = "switch go || { touch new; kill -KILL $RUNNER; sleep 100; }"
        repo.write("flow.yaml", workflow({"fix": agent(script, check="test -e new")}))
        repo.shell("RUNNER=$$ exec sandrun run flow.yaml")
        repo.flip("go")
        repo.resume(env={"RUNNER": "0"}).exits(0)
