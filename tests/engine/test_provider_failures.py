"""What a workflow can do about a provider's failure: `only` and `except`, lists of agents, and `--failed`."""

import pytest

from tests.support.agents import calls, fake_claude, one_agent

# The model's name is the HTTP status that it fails with.
BY_MODEL = """
    model = next((word[8:] for word in sys.argv if word.startswith("--model=")), "")
    if "edits" in prompt: tool()
    if model.isdigit() and not switch("mended"): say("Begun.", tokens=7); fail(f"status {model}", int(model), tokens=7)
    answer("by " + model)
"""


@pytest.fixture
def project(project):
    fake_claude(project, BY_MODEL)
    return project


@pytest.mark.parametrize(
    ("on_error", "code"),
    [
        ({"continue": True, "except": ["rate_limit"]}, 1),
        ({"continue": True, "except": "server"}, 0),
        ({"fallback": "x", "only": ["server", "CommandError"]}, 1),
        ({"fallback": "{{ nodes.ask.error.kind }}", "only": ["AgentError"]}, 0),
    ],
)
def test_a_strategy_applies_only_to_the_failures_that_it_names(project, on_error, code):
    ran = project.run(one_agent(model="429", on_error=on_error)).exits(code)
    assert ran.output == ("rate_limit" if code == 0 and "fallback" in on_error else None)


def test_a_wrong_name_under_only_is_refused(project):
    assert (
        "did you mean `rate_limit`"
        in project.run(one_agent(on_error={"continue": True, "only": "ratelimit"})).exits(2).err
    )


@pytest.mark.parametrize(
    ("status", "on_error", "made"),
    [("429", "continue", 1), ("500", "continue", 2), ("429", {"continue": True, "only": "rate_limit"}, 2)],
)
def test_a_usage_limit_is_no_items_fault(project, status, on_error, made):
    ask = {"agent": "claude", "prompt": "Go.", "model": "{{ item }}", "on_error": on_error}
    each = {"for_each": [status, "good"], "max_parallel": 1, "nodes": {"ask": ask}}
    project.run({"nodes": {"each": each}}).exits(2 - made)
    assert len(calls(project)) == made


def agents(*models):
    return [{"agent": "claude", "model": model} for model in models]


class TestListsOfAgents:
    def test_the_next_takes_over_and_every_call_is_counted(self, project):
        ran = project.run(one_agent([*agents("429", "401", "good"), "echo"])).exits(0)
        assert (ran.output, ran.nodes["ask"]["agent"], ran.json["usage"]["input_tokens"]) == ("by good", "claude", 114)
        assert "claude failed (rate_limit), and claude takes over: status 429" in ran.err
        assert [call["prompt"] for call in calls(project)] == ["Do it."] * 3
        assert len(list(project.run_folders[0].glob("*/*-ask/stdout.log"))) == 3

    def test_it_is_told_of_work_that_was_begun(self, project):
        ran = project.run(one_agent([*agents("500"), "echo"], prompt="Make edits.")).exits(0)
        assert ran.nodes["ask"]["agent"] == "echo" and "Another agent began this task" in ran.output

    @pytest.mark.parametrize(("model", "keys"), [("400", {}), ("500", {"prompt": "edits", "idempotent": False})])
    def test_none_takes_over_a_bad_request_or_an_act(self, project, model, keys):
        project.run(one_agent(agents(model, "good"), **keys)).exits(1)
        assert len(calls(project)) == 1

    def test_if_all_fail_the_advice_is_that_of_the_one_to_try_soonest(self, project):
        ran = project.run(one_agent(agents("401", "500", "402"))).exits(1)
        assert (ran.error["kind"], ran.error["retryable"], ran.error["log"][-7:]) == ("server", True, "002-ask")

    def test_a_session_stays_with_the_provider_that_holds_it(self, project):
        nodes = {"plan": {"prompt": "Plan."}, "edit": {"prompt": "Edit.", "session": {"continue": "plan"}}}
        ran = project.run({"defaults": {"agent": [*agents("429"), "echo"]}, "nodes": nodes}).exits(0)
        assert (ran.output, len(calls(project))) == ("Edit.", 1)

    def test_a_backup_that_is_added_later_repeats_nothing(self, project):
        nodes = {"first": {"prompt": "Go.", "model": "good"}, "second": {"prompt": "Go.", "model": "429"}}
        project.run({"defaults": {"agent": "claude"}, "nodes": nodes}).exits(1)
        project.edit("agent: claude", "agent: [claude, echo]")
        ran = project.resume().exits(0)
        assert (ran.nodes["first"]["reused"], ran.output) == (True, "Go.")

    def test_the_agent_flag_picks_one(self, project):
        assert project.run(one_agent(["echo", *agents("good")]), "--agent", "claude").exits(0).output == "by good"


def test_failed_runs_the_handled_failures_of_a_run_that_succeeded_again(project):
    each = {"for_each": ["500", "good"], "agent": "claude", "prompt": "Go.", "model": "{{ item }}", "max_parallel": 1}
    test = {"run": "mark test; test $(wc -l < $SIDE/marks) -gt 1", "on_error": "continue"}
    loop = {"repeat": {"max": 2, "until": "nodes.test.success"}, "nodes": {"test": test}}
    report = {"run": ["mark", "{{ nodes.each.output | length }}"]}
    project.run({"nodes": {"loop": loop, "each": {**each, "on_error": "continue"}, "report": report}}).exits(0)
    assert "--failed" in project.resume().exits(2).err
    project.resume("--failed").exits(0)
    assert (len(calls(project)), project.marks) == (3, ["test", "test", "1"])
    project.flip("mended")
    project.resume("--failed").exits(0)
    assert (len(calls(project)), project.marks[3:]) == (4, ["2"])


def test_keep_going_can_be_set_in_the_file(project):
    project.run("{keep_going: true, max_parallel: 1, nodes: {a: {run: 'false'}, b: {needs: [], run: mark b}}}").exits(1)
    assert project.marks == ["b"]


def test_the_cause_and_the_hint_stand_below_a_screen_of_noise(project):
    fake_claude(project, "sys.stderr.write('noise\\n' * 50 + 'no credit\\n' + 'noise\\n' * 50); fail('no credit', 402)")
    last = project.run(one_agent()).exits(1).err.splitlines()[-6:]
    assert [line.split()[:2] for line in last[:3]] == [["reported", "no"], ["kind", "quota"], ["hint", "the"]]


def test_allow_takes_no_shell_syntax_from_the_file_or_from_a_value(project):
    assert "no pattern or shell syntax" in project.run(one_agent(allow="make *")).exits(2).err
    ran = project.run(one_agent(allow=["{{ 'pytest' }}", "{{ 'a), Bash(b' }}"])).exits(0)
    rules = [word for word in calls(project)[0]["argv"] if word.startswith("--allowedTools")]
    assert rules == ["--allowedTools=Bash(pytest *)"] and "not allowed" in ran.err


def test_an_effort_that_the_cli_lacks_is_refused(project):
    assert "effort" in project.run(one_agent(effort="boundless")).exits(2).err
