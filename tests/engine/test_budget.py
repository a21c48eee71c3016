import signal

import pytest

from tests.support.agents import calls, fake_claude, one_agent
from tests.support.project import wait_for


@pytest.mark.parametrize("budget", [{"usd": 0.6}, {"tokens": 250}])
@pytest.mark.slow
def test_a_retry_loop_cannot_spend_past_the_budget_as_failed_calls_count(project, budget):
    fake_claude(project, "fail('overloaded', 529, tokens=100, usd=0.25)")
    project.write("flow.yaml", {"budget": budget, **one_agent()})
    ran = project.sandrun("retry", "flow.yaml", "--json", "--backoff", "0", "--max-retries", "8").exits(1)
    assert (ran.error["type"], ran.json["attempt"], len(calls(project))) == ("BudgetError", 4, 3)
    assert ran.json["usage"] == {"input_tokens": 300, "output_tokens": 0, "usd": 0.75}


def test_no_strategy_catches_it_and_raising_it_lets_a_resume_go_on(project):
    fake_claude(project, "answer('Done.', tokens=100)")
    workflow = {"budget": {"tokens": 200}, "max_parallel": 1, **one_agent(for_each=[1, 2, 3], on_error="continue")}
    ran = project.run(workflow).exits(1)
    assert (ran.error["type"], len(calls(project))) == ("BudgetError", 2)
    project.edit("tokens: 200", "tokens: 201")
    ran = project.resume().exits(0)
    assert "the budget is spent: 300 of 201 tokens" in ran.err and len(calls(project)) == 3


def test_calls_in_flight_overshoot_by_at_most_max_parallel(project):
    fake_claude(project, "answer('Done.', tokens=100)")
    project.run(
        {"budget": {"tokens": 1}, "max_parallel": 3, **one_agent(for_each="range(20)", permissions="read-only")},
        "--keep-going",
    ).exits(1)
    assert len(calls(project)) == 3


def test_a_call_cut_off_by_a_crash_counts_and_its_unknown_cost_is_not_zero(project):
    fake_claude(project, "say('Thinking.', tokens=100_000); hang()")
    runner = project.start_run({"budget": {"usd": 1}, **one_agent()})
    wait_for(lambda: project.run_folders and any(event["type"] == "usage_reported" for event in project.events()))
    runner.send_signal(signal.SIGKILL)
    runner.wait()
    ran = project.resume().exits(1)
    assert "$1.5000 of $1, counting calls of unknown cost" in ran.error["message"]
    assert (ran.json["usage"]["usd"], len(calls(project))) == (None, 1)


def test_usage_is_in_the_summary_and_in_show_by_node_and_in_all(project):
    fake_claude(project, "answer('Done.', tokens=1500, usd=0.25)")
    ran = project.run({"defaults": {"agent": "claude"}, "nodes": {"a": {"prompt": "1"}, "b": {"prompt": "2"}}}).exits(0)
    assert "a: 1,500 tokens in, 0 out, $0.2500" in ran.err and "in all: 3,000 tokens in, 0 out, $0.5000" in ran.err
    shown = project.sandrun("show", "last").exits(0).out
    assert "3,000 tokens in" in shown and shown.count("1,500   $0.2500") == 2
