"""The tree of `show`, costs over all attempts, and counts that add up."""

import re

import pytest

from sandrun.event_values import Usage
from sandrun.report.result import usage_json
from sandrun.report.words import describe_cost
from tests.support.agents import fake_claude
from tests.support.terminal import Terminal

SIX = {
    "nodes": {
        "task": {
            "for_each": ["a", "b", "c", "slow", "bad", "d", "late"],
            "max_parallel": 2,
            "env": {"I": "{{ item }}"},
            "nodes": {"work": {"run": "case $I in slow) touch $SIDE/on; await go;; bad) await on; false;; esac"}},
        },
        "after": {"value": 1},
    }
}
COUNTS = "3 succeeded, 1 failed, 1 cancelled, 2 not run"


def rows(project, *flags):
    table = project.sandrun("show", "last", *flags).exits(0).out.split("\nNODE ")[1].split("\n\n")[0]
    return [re.split(r"(?<=[^\s│])  +", line) for line in table.splitlines()[1:]]


def test_each_item_is_counted_once_in_the_summary_the_step_summary_and_the_live_view(project):
    project.write("flow.yaml", SIX)
    step = project.side / "step.md"
    ran = project.sandrun("run", "flow.yaml", env={"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(step)})
    tally = f"1 failed, 1 not run; 7 items of task: {COUNTS}"
    assert f": {tally}\n" in ran.exits(1).err and "title=work[4%3A bad]" in ran.err
    for part in (tally, f"| `task` | failed; 7 items: {COUNTS} |", "| `task[4: bad]` | failed |"):
        assert part in step.read_text()
    assert "| `work` | 3 succeeded, 1 failed, 1 cancelled |" in step.read_text()
    assert ["└ 2 items", "not run"] in rows(project)
    (project.side / "on").unlink()
    assert re.search(f"✗ task .* 7 items: {COUNTS}\n", Terminal(project, "exec sandrun run flow.yaml", 120).ends(1))


def test_show_is_a_tree_in_the_order_of_the_run(project):
    loop = {"repeat": {"max": 2, "until": "iteration.number == 2"}, "nodes": {"edit": {"value": 1}}}
    nodes = {
        "last": {"needs": "task", "fail": "No."},
        "task": {"needs": [], "for_each": ["x"], **loop},
        "never": {"needs": "last", "value": 1},
    }
    project.run({"nodes": nodes}).exits(1)
    assert [row[:2] for row in rows(project)] == [
        ["task", "succeeded"],
        ["└ task[0: x]", "succeeded"],
        ["  ├ round 1", "succeeded"],
        ["  │ └ edit[0]#1", "succeeded"],
        ["  └ round 2", "succeeded"],
        ["    └ edit[0]#2", "succeeded"],
        ["last", "failed"],
        ["never", "pending"],
    ]


@pytest.mark.slow
def test_of_1000_items_show_lists_the_ends_and_the_failures(project):
    task = {"for_each": "range(1000)", "on_error": "continue", "value": "{{ 1 / (item - 500) }}"}
    project.run({"nodes": {"task": task}}).exits(0)
    assert [row[:2] for row in rows(project)[1:]] == [
        *([f"├ task[{index}]", "succeeded"] for index in (0, 1)),
        ["├ ... 498 items", "498 succeeded"],
        ["├ task[500]", "failed, handled by continue"],
        ["├ ... 497 items", "497 succeeded"],
        ["├ task[998]", "succeeded"],
        ["└ task[999]", "succeeded"],
        ["--all lists every item, round and warning."],
    ]
    assert len(project.sandrun("show", "last").out.splitlines()) < 70
    assert len(rows(project, "--all")) == 1001


def test_time_and_cost_cover_all_attempts_and_follow_an_item_that_moves(project):
    script = """
        if "free" in prompt: answer("Done.", usd=None)
        elif switch("go"): answer("Done.", usd=0.5)
        else: fail("No.", usd=0.25)
    """
    fake_claude(project, script)

    def flow(*items):
        return {"nodes": {"task": {"for_each": list(items), "agent": "claude", "prompt": "{{ item }}"}}}

    first = project.run(flow("free", "paid")).exits(1).nodes["task"]["runs"]["task[1]"]["seconds"]
    project.write("flow.yaml", flow("paid", "free"))
    project.flip("go")
    ran = project.resume().exits(0)
    assert "at least $0.7500" in ran.err
    assert (ran.json["usage"]["usd"], ran.json["usage"]["usd_at_least"]) == (None, 0.75)
    assert [(row[0], row[4]) for row in rows(project)] == [
        ("task", "at least $0.7500"),
        ("├ task[0: paid]", "$0.7500"),
        ("└ task[1: free]", "unknown"),
    ]
    paid = project.sandrun("show", "last", "task[0]", "--json").nodes["task[0]"]
    assert (paid["usage"]["usd"], paid["total_seconds"]) == (0.75, pytest.approx(first + paid["seconds"]))
    assert "at least $0.7500" in project.sandrun("runs").out
    assert re.search(r"task +3 .* at least \$0.2500 +at least \$0.7500", project.sandrun("stats", "flow.yaml").out)


@pytest.mark.parametrize(
    ("calls", "cost"),
    [
        ([], ""),
        ([Usage(1, 1)], "unknown"),
        ([Usage(1, 1, 0)], "$0.0000"),
        ([Usage(1, 1, 1), Usage(1, 1, 2)], "$3.0000"),
        ([Usage(1, 1, 1), Usage(1, 1), Usage(1, 1, 2)], "at least $3.0000"),
        ([Usage(1, 1, 1, at_least=True)], "at least $1.0000"),
    ],
)
def test_a_partly_known_cost_reads_at_least(calls, cost):
    total = sum(calls, Usage())
    assert describe_cost(total) == describe_cost(Usage(**usage_json(total))) == cost
