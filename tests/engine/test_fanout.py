from itertools import accumulate

import pytest


def fan_out(items, **keys):
    return {"nodes": {"each": {"for_each": items, "env": {"ITEM": "{{ item }}"}, **keys}}}


def most_at_once(marks):
    return max(accumulate(1 if mark == "in" else -1 for mark in marks))


@pytest.mark.slow
def test_1000_items_keep_their_order_and_never_pass_max_parallel(project):
    script = 'echo in >> $SIDE/marks; [ $((ITEM % 50)) != 0 ] || sleep 0.1; echo "item $ITEM"; echo out >> $SIDE/marks'
    ran = project.run(fan_out("range(1000)", run=script), "--max-parallel", "5", "-q").exits(0)
    assert ran.output == [f"item {number}" for number in range(1000)]
    assert 1 < most_at_once(project.marks) <= 5


def test_a_nodes_own_max_parallel_runs_its_items_in_turn(project):
    project.run(fan_out([1, 2, 3], max_parallel=1, run="mark in; sleep 0.05; mark out")).exits(0)
    assert most_at_once(project.marks) == 1


def test_nested_fan_outs_groups_and_loops_do_not_deadlock_on_one_slot(project):
    workflow = """
        max_parallel: 1
        nodes:
          outer:
            for_each: [[a, b], [c]]
            nodes:
              inner:
                for_each: item
                repeat: {max: 2, until: iteration.number == 2}
                nodes:
                  leaf: {run: [echo, "{{ item }}{{ index }}.{{ iteration.number }}"]}
                finally: {tidy: {run: "true"}}
    """
    assert project.run(workflow).exits(0).output == [["a0.2", "b1.2"], ["c0.2"]]


def test_after_one_item_fails_under_keep_going_a_resume_runs_that_item_alone(project):
    workflow = fan_out(list("abcdef"), run="mark $ITEM; test $ITEM != b || switch go; echo $ITEM")
    assert project.run(workflow, "--keep-going").exits(1).error["node"] == "each[1]"
    assert sorted(project.take_marks()) == list("abcdef")
    project.flip("go")
    assert (project.resume().exits(0).output, project.marks) == (list("abcdef"), ["b"])


def test_without_keep_going_no_more_items_start(project):
    project.run(fan_out(list("abc"), run="mark $ITEM; test $ITEM != b"), "--max-parallel", "1").exits(1)
    assert project.marks == ["a", "b"]


def test_an_item_added_to_the_list_is_the_only_one_to_run(project):
    gate = {"gate": {"run": "switch go"}}
    for items in (["b", "c"], ["a", "b", "c", "b"]):
        nodes = {**fan_out(items, run="mark $ITEM; echo $ITEM")["nodes"], **gate}
        project.take_marks()
        ran = project.run({"nodes": nodes}, "--resume").exits(1)
    assert (ran.nodes["each"]["output"], sorted(project.marks)) == (items, ["a", "b"])
    assert ran.nodes["each"]["runs"]["each[2]"]["reused"]


def test_a_strategy_applies_to_each_item(project):
    workflow = fan_out([1, 2, 3], run="test $ITEM != 2; echo $ITEM", on_error="continue")
    workflow["output"] = {
        "output": "{{ nodes.each.output }}",
        "success": "{{ nodes.each.success }}",
        "failed": "{{ nodes.each.results | rejectattr('success') | map(attribute='item') }}",
    }
    assert project.run(workflow).exits(0).output == {"output": ["1", "3"], "success": False, "failed": [2]}


def test_the_run_stops_if_every_item_fails_unrescued_and_a_resume_tries_them_all(project):
    assert project.run(fan_out([1, 2], run="false", on_error={"fallback": "{{ item }}"})).exits(0).output == [1, 2]
    assert "every item failed" in project.run(fan_out([1, 2], run="switch go", on_error="continue")).exits(1).err
    project.flip("go")
    assert project.resume().exits(0).output == ["", ""]


def test_an_empty_list_gives_an_empty_list(project):
    assert project.run(fan_out([], run="false")).exits(0).output == []


@pytest.mark.parametrize(
    ("items", "message"),
    [("'abc'", "gave a text; make a list"), ("{'a': 1}", "gave a mapping"), ("range(10001)", "limit of 10,000")],
)
def test_anything_but_a_list_within_the_limit_is_an_error(project, items, message):
    assert message in project.run(fan_out(items, run="mark ran", on_error="continue")).exits(1).error["message"]
    assert project.marks == []
