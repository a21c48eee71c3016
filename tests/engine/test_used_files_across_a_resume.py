"""A resume treats the nodes of a used file as it would if they were written in place."""

import pytest

pytestmark = pytest.mark.slow


def test_a_new_value_from_a_node_repeats_no_act_but_a_new_input_does(repo):
    repo.program("curl", 'mark "post $2"')
    env, inputs = {"TEXT": "{{ inputs.text }}"}, {"text": {}}
    nodes = {"post": {"run": 'curl -d "$TEXT"', "env": env}, "read": {"run": 'mark "read $TEXT"', "env": env}}
    repo.write("inner.yaml", {"inputs": inputs, "nodes": nodes})
    repo.write(
        "middle.yaml", {"inputs": inputs, "nodes": {"on": {"uses": "inner.yaml", "with": {"text": env["TEXT"]}}}}
    )
    repo.commit()
    nodes = {
        "check": {"run": "cat tracked.txt"},
        "tell": {"uses": "middle.yaml", "with": {"text": "{{ inputs.text }} {{ nodes.check.output }}"}},
        "last": {"run": "switch passes"},
    }
    repo.run({"inputs": inputs, "nodes": nodes}, "-i", "text=saw").exits(1)
    assert repo.take_marks() == ["post saw original", "read saw original"]
    repo.write("tracked.txt", "mended")
    repo.resume("--accept-changes").exits(1)
    assert repo.take_marks() == ["read saw mended"]
    repo.flip("passes")
    repo.resume("-i", "text=found").exits(0)
    assert repo.marks == ["post found mended", "read found mended"]


def test_a_handled_failure_that_the_files_output_reads_is_tried_again(project):
    flaky = {"run": "switch passes && echo fine", "on_error": "continue"}
    project.write("inner.yaml", {"nodes": {"flaky": flaky}, "output": "{{ nodes.flaky.output }}"})
    ran = project.run({"nodes": {"inner": {"uses": "inner.yaml"}}}).exits(1)
    assert "check `nodes.flaky.success` first" in ran.error["message"]
    project.flip("passes")
    assert project.resume().exits(0).output == "fine"


SAID = "{{ inputs.text }} {{ nodes.check.output }}"
TELL = {"post": {"run": 'curl -d "$TEXT"'}, "read": {"run": 'mark "read $TEXT"'}}


@pytest.mark.parametrize(
    "tell",
    [
        {"env": {"TEXT": SAID}, "nodes": TELL},
        {"env": {"TEXT": SAID}, "nodes": {"inner": {"env": {"TEXT": "{{ env.TEXT }}"}, "nodes": TELL}}},
        {"uses": "inner.yaml", "with": {"text": SAID}},
        {"env": {"SAID": SAID}, "uses": "inner.yaml", "with": {"text": "{{ env.get('SAID') }}"}},
    ],
    ids=["group", "two groups", "used file", "whole environment"],
)
def test_a_new_value_from_a_node_repeats_no_act_through_a_variable(repo, tell):
    repo.program("curl", 'mark "post $2"')
    repo.write("inner.yaml", {"inputs": {"text": {}}, "env": {"TEXT": "{{ inputs.text }}"}, "nodes": TELL})
    repo.commit()
    nodes = {"check": {"run": "cat tracked.txt"}, "tell": tell, "last": {"run": "switch passes"}}
    repo.run({"inputs": {"text": {}}, "nodes": nodes}, "-i", "text=saw").exits(1)
    assert repo.take_marks() == ["post saw original", "read saw original"]
    repo.write("tracked.txt", "mended")
    assert "post has acted already" in repo.resume().exits(2).err
    repo.resume("--accept-changes").exits(1)
    assert repo.take_marks() == ["read saw mended"]
    repo.flip("passes")
    repo.resume("-i", "text=found").exits(0)
    assert repo.marks == ["post found mended", "read found mended"]
