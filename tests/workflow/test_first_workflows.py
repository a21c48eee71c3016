"""What people write in their first workflows either works or gets a message that names the cause."""

import pytest

from tests.support.agents import calls, fake_claude


@pytest.mark.parametrize(
    ("node", "key"),
    [
        ("{run: gh issue list --json number,title,body}", "run"),
        ("{run: gh run list --json name,output, always_run: true}", "run"),
        ("{agent: echo, prompt: Fix it, then say: done}", "prompt"),
        ("{agent: echo, prompt: Wait, and if it fails, retry}", "prompt"),
        ("{run: env, env: {FIELDS: a,b}}", "FIELDS"),
        ("{value: {names: a, b}}", "names"),
    ],
)
def test_a_comma_that_cuts_a_value_in_braces_is_named_once(project, node, key):
    (problem,) = project.run(f"nodes:\n  a: {node}").exits(2).error["message"].splitlines()
    assert problem.startswith("flow.yaml:2:") and f"a comma ends the value of `{key}`" in problem


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("{run: [gh, issue, list, --json, number,title]}", "a comma ends the argument `number`"),
        (
            "{agent: claude, prompt: x, args: [--allowedTools=Read,Edit]}",
            "a comma ends the argument `--allowedTools=Read`",
        ),
        ("{run: echo ${HOME}}", "quote a value that holds a bracket, a brace"),
        ("{run: jq .[0] x.json}", "quote a value that holds a bracket, a brace"),
    ],
)
def test_other_signs_that_yaml_takes_for_its_own_are_named(project, node, cause):
    assert cause in project.run(f"nodes:\n  a: {node}").exits(2).err


def test_commas_that_cut_nothing_are_accepted(project):
    workflow = """
        inputs: {first: {default: a}, second}
        nodes:
          terse: {run: [echo,a,b],always_run: true}
          flag: {run: [echo, x,-n]}
          quoted: {run: "echo a,b", env: {ONE: 1, EMPTY: }}
          data: {value: {a: 1, two words: 2}}
        output: ["{{ nodes.terse.output }}", "{{ nodes.quoted.output }}", "{{ nodes.data.output }}"]
    """
    assert project.run(workflow, "-i", "second=b").exits(0).output == ["a b", "a,b", {"a": 1, "two words": 2}]


REVIEWED = """
    nodes:
      loop:
        repeat: {max: 3, on_max: succeed, until: "false"}
        nodes:
          edit: {run: [mark, "{{ iteration.previous.review.output.notes[0].text %s }}"]}
          review: {when: iteration.number == 2, value: {notes: [{text: mend it}]}}
"""


@pytest.mark.parametrize("guard", ["| default('nothing')", "| d('nothing', true)"])
def test_default_covers_a_chain_that_breaks_at_the_first_round_or_at_a_skipped_node(project, guard):
    project.run(REVIEWED % guard).exits(0)
    assert project.marks == ["nothing", "nothing", "mend it"]


@pytest.mark.parametrize("tail", [".a.b", "['a'][0]", ".items.b()", ".a.strip()", ".a.b | length", ".a.b == 1"])
def test_without_default_a_broken_chain_fails_and_names_where_it_broke(project, tail):
    nodes = {
        "review": {"when": "false", "value": 1},
        "asks": {"value": "{{ nodes.review.output.a.b is defined }}"},
        "reads": {"value": "{{ nodes.review.output" + tail + " }}"},
    }
    ran = project.run({"nodes": nodes}).exits(1)
    assert (
        ran.nodes["asks"]["output"] is False and "`review` was skipped, so it has no `output`" in ran.error["message"]
    )


def test_a_nodes_args_add_to_the_defaults(project):
    fake_claude(project, "answer('Done.')")
    workflow = """
        defaults: {agent: claude, args: [--bare, -c, a=1]}
        nodes:
          inherits: {prompt: x}
          adds: {prompt: x, args: [-c, b=2]}
          repeats: {prompt: x, args: [--bare, --more]}
          listed: {prompt: x, agent: [{agent: claude, args: [--entry]}, codex], args: [--more]}
          none: {prompt: x, args: []}
    """
    project.run(workflow).exits(0)
    own = {"--bare", "-c", "a=1", "b=2", "--entry", "--more"}
    assert [" ".join(word for word in call["argv"] if word in own) for call in calls(project)] == [
        "--bare -c a=1",
        "--bare -c a=1 -c b=2",
        "-c a=1 --bare --more",
        "--bare -c a=1 --entry --more",
        "",
    ]
