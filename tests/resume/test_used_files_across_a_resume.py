"""A resume treats the nodes of a used file as it would if they were written in place."""

import pytest

pytestmark = pytest.mark.slow


def test_a_handled_failure_that_the_files_output_reads_is_tried_again(project):
    flaky = {"run": "switch passes && echo fine", "on_error": "continue"}
    project.write("inner.yaml", {"nodes": {"flaky": flaky}, "output": "{{ nodes.flaky.output }}"})
    ran = project.run({"nodes": {"inner": {"uses": "inner.yaml"}}}).exits(1)
    assert "check `nodes.flaky.success` first" in ran.error["message"]
    project.flip("passes")
    assert project.resume().exits(0).output == "fine"
