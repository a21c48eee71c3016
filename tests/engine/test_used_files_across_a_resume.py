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
