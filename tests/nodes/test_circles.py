"""An agent that repeats its tool calls, and gets the same results."""

import pytest

from tests.support.agents import calls, fake_claude, one_agent

STEP = """
def step(command, output, parent=None):
    block = {"type": "tool_use", "id": "t", "name": "Bash", "input": {"command": command}}
    emit(type="assistant", message={"content": [block]}, parent_tool_use_id=parent)
    emit(type="user", message={"content": [{"type": "tool_result", "tool_use_id": "t", "content": output}]})
"""


def working(project, loop, ending='answer("Done.")'):
    fake_claude(project, f"{STEP}\nfor n in range(300): {loop}\n{ending}")


@pytest.mark.parametrize(
    "loop",
    [
        'step("grep x", "none")',
        'step(f"cat {n % 3}", "same")',
        'step("toggle", str(n % 2))',
        'step(f"cat {n * n % 7}", "same"); say(f"Thought {n}")',
        'step("grep x", "none", "subagent"); step("count", str(n))',
    ],
)
def test_a_circle_is_stopped_while_it_runs(project, loop):
    working(project, loop, "hang()")
    error = project.run(one_agent()).exits(1).error
    assert error["type"] == "AgentError" and "the same result 21 times" in error["message"]
    assert "`max_tool_repeats`" in error["hint"]


@pytest.mark.parametrize(
    "loop",
    [
        'step("tail -1 log", f"step {n}")',
        'step("sleep 30", ""); step("status", f"{n // 5}%")',
        'step(f"edit {n}", "ok"); step("pytest", "1 failed")',
        'step("git status", "clean", f"subagent {n}")',
    ],
)
def test_anything_new_is_no_circle(project, loop):
    working(project, loop)
    project.run(one_agent()).exits(0)


def test_results_that_the_stream_leaves_out_are_not_taken_for_the_same(project):
    patch = '{"type":"item.completed","item":{"id":"i","type":"file_change","changes":[{"path":"a"}]}}'
    project.program("codex", f"for _ in 1 2 3; do echo '{patch}'; done; echo '{{\"type\":\"turn.completed\"}}'")
    project.run(one_agent("codex", max_tool_repeats=1)).exits(0)


def test_the_node_beats_the_defaults_and_a_bad_value_is_refused(project):
    working(project, 'step("grep x", "none")')
    defaults = {"defaults": {"max_tool_repeats": 2}}
    assert "result 3 times" in project.run(one_agent() | defaults).exits(1).err
    for value in (300, "none"):
        project.run(one_agent(max_tool_repeats=value) | defaults).exits(0)
    for value in (0, "many"):
        assert "a whole number from 1 on, or none" in project.run(one_agent(max_tool_repeats=value)).exits(2).err


def test_raising_the_limit_repeats_no_finished_call(project):
    working(project, 'step("grep x", "none" if prompt == "Poll." else str(n))')
    nodes = {"first": {"nodes": {"work": {"prompt": "Work."}}}, "second": {"prompt": "Poll."}}
    project.run({"defaults": {"agent": "claude"}, "nodes": nodes}).exits(1)
    project.write("flow.yaml", {"defaults": {"agent": "claude", "max_tool_repeats": "none"}, "nodes": nodes})
    project.sandrun("resume", "last").exits(0)
    assert [call["prompt"] for call in calls(project)] == ["Work.", "Poll.", "Poll."]
