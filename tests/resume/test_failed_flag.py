"""`resume --failed` leaves alone the failures that only told a loop to go on."""

import pytest

pytestmark = pytest.mark.slow

TEST = {"test": {"run": 'mark test; test "$(wc -l < "$SIDE/marks")" -ge 2', "on_error": "continue"}}
PASSED = "{{ nodes.test.success }}"
BY_TEST, BY_OUTPUT = ({"max": 3, "until": until} for until in ("nodes.test.success", "nodes.loop.output"))


@pytest.mark.parametrize(
    "loop",
    [
        {"repeat": BY_TEST, "nodes": TEST},
        {"uses": "loop.yaml"},
        {"repeat": BY_OUTPUT, "uses": "round.yaml"},
        {"repeat": BY_OUTPUT, "nodes": {**TEST, "verdict": {"value": PASSED}}},
    ],
    ids=["in place", "loop in a used file", "round in a used file", "through a value"],
)
def test_an_early_round_is_not_run_again(project, loop):
    project.write("loop.yaml", {"nodes": {"loop": {"repeat": BY_TEST, "nodes": TEST}}})
    project.write("round.yaml", {"nodes": TEST, "output": PASSED})
    project.run({"nodes": {"loop": loop, "soft": {"run": "mark soft; false", "on_error": "continue"}}}).exits(0)
    project.resume("--failed").exits(0)
    assert project.marks == ["test", "test", "soft", "soft"]


def test_a_failure_in_the_last_round_is_run_again_though_the_files_output_has_it(project):
    nodes = {"lint": {"run": "mark lint; false", "on_error": "continue"}}
    project.write("round.yaml", {"nodes": nodes, "output": {"done": True, "is_clean": "{{ nodes.lint.success }}"}})
    project.run({"nodes": {"loop": {"repeat": {"max": 3, "until": "nodes.loop.output.done"}, "uses": "round.yaml"}}})
    project.resume("--failed").exits(0)
    assert project.marks == ["lint", "lint"]
