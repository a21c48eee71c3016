"""A node's new value repeats no act on a resume, by whichever way it gets there."""

import pytest

pytestmark = pytest.mark.slow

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


TELL_WHERE = {"post": {"run": 'curl -d "${PWD##*/}"'}, "read": {"run": 'mark "read ${PWD##*/}"'}}
FOLDER = "{{ inputs.text }}-{{ nodes.check.output }}"


@pytest.mark.parametrize(
    "tell",
    [
        {"cwd": FOLDER, "nodes": TELL_WHERE},
        {"cwd": FOLDER, "nodes": {"inner": {"cwd": ".", "nodes": TELL_WHERE}}},
        {"cwd": "saw-{{ nodes.check.output }}", "nodes": {"inner": {"cwd": f"../{FOLDER}", "nodes": TELL_WHERE}}},
        {"uses": "inner.yaml", "with": {"text": FOLDER}},
    ],
    ids=["group", "a fixed one inside", "two groups", "used file"],
)
def test_a_new_value_from_a_node_repeats_no_act_through_a_folder(repo, tell):
    repo.program("curl", 'mark "post $2"')
    inside = {"cwd": "{{ inputs.text }}", "nodes": TELL_WHERE}
    repo.write("inner.yaml", {"inputs": {"text": {}}, "nodes": {"inside": inside}})
    for folder in ("saw-original", "saw-mended", "found-mended"):
        repo.write(f"{folder}/file", "")
    repo.commit()
    nodes = {"check": {"run": "cat tracked.txt"}, "tell": tell, "last": {"run": "switch passes"}}
    repo.run({"inputs": {"text": {}}, "nodes": nodes}, "-i", "text=saw").exits(1)
    assert repo.take_marks() == ["post saw-original", "read saw-original"]
    repo.write("tracked.txt", "mended")
    repo.resume("--accept-changes").exits(1)
    assert repo.take_marks() == ["read saw-mended"]
    repo.flip("passes")
    repo.resume("-i", "text=found").exits(0)
    assert repo.marks == ["post found-mended", "read found-mended"]
