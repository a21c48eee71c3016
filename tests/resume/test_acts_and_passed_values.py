"""A node's new value repeats no act on a resume, by whichever way it gets there."""

import re

import pytest

pytestmark = pytest.mark.slow

SAID = "{{ inputs.text }} {{ nodes.check.output }}"
TELL = {"post": {"run": 'curl -d "$TEXT"'}, "read": {"run": 'mark "read $TEXT"'}}


def post_then_change_the_value(repo, tell, joint=" "):
    """`joint` is what `tell` puts between the input and the node's value."""
    repo.program("curl", 'mark "post $2"')
    repo.commit()
    look = {"run": "cat tracked.txt", "idempotent": True}
    nodes = {"check": look, "tell": tell, "last": {"run": "switch passes"}}
    repo.run({"inputs": {"text": {}}, "nodes": nodes}, "-i", "text=saw").exits(1)
    assert repo.take_marks() == [f"post saw{joint}original", f"read saw{joint}original"]
    repo.write("tracked.txt", "mended")


def assert_only_a_new_input_posts_again(repo, joint=" "):
    repo.resume("--accept-changes").exits(1)
    assert repo.take_marks() == [f"read saw{joint}mended"]
    repo.flip("passes")
    repo.resume("-i", "text=found").exits(0)
    assert repo.marks == [f"post found{joint}mended", f"read found{joint}mended"]


def test_a_new_value_from_a_node_repeats_no_act_through_two_used_files(repo):
    env, inputs = {"TEXT": "{{ inputs.text }}"}, {"text": {}}
    repo.write("inner.yaml", {"inputs": inputs, "nodes": {name: {**node, "env": env} for name, node in TELL.items()}})
    passing_on = {"uses": "inner.yaml", "with": {"text": env["TEXT"]}}
    repo.write("middle.yaml", {"inputs": inputs, "nodes": {"on": passing_on}})
    post_then_change_the_value(repo, {"uses": "middle.yaml", "with": {"text": SAID}})
    assert_only_a_new_input_posts_again(repo)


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
    repo.write("inner.yaml", {"inputs": {"text": {}}, "env": {"TEXT": "{{ inputs.text }}"}, "nodes": TELL})
    post_then_change_the_value(repo, tell)
    assert re.search("post.* not seen these files", repo.resume().exits(2).err)
    assert_only_a_new_input_posts_again(repo)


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
    inside = {"cwd": "{{ inputs.text }}", "nodes": TELL_WHERE}
    repo.write("inner.yaml", {"inputs": {"text": {}}, "nodes": {"inside": inside}})
    for folder in ("saw-original", "saw-mended", "found-mended"):
        repo.write(f"{folder}/file", "")
    post_then_change_the_value(repo, tell, joint="-")
    assert_only_a_new_input_posts_again(repo, joint="-")
