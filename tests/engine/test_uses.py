"""`uses` runs another file as a group, within one record, budget and resume."""

import re

import pytest
from jsonschema import Draft7Validator

from tests.support.agents import calls, fake_claude
from tests.support.terminal import Terminal

INNER = """
    inputs: {word: {}, times: {type: integer, default: 1}}
    env: {WORD: "{{ inputs.word }}"}
    nodes:
      check: {run: 'mark "check $WORD"; echo "$WORD"'}
      say: {run: 'mark "say $WORD"'}
    output: "{{ nodes.check.output * inputs.times }}"
"""


def uses(file="inner.yaml", given=None, **keys):
    return {"uses": file, **({"with": given} if given else {}), **keys}


@pytest.mark.slow
def test_each_use_keeps_its_results_apart(repo):
    repo.write("inner.yaml", INNER)
    repo.write("lib/middle.yaml", {"nodes": {"check": uses("../inner.yaml", {"word": "deep"})}})
    repo.commit()
    nodes = {
        "check": {"value": "outer"},
        "once": uses(given={"word": "{{ nodes.check.output }}", "times": "{{ '2' }}"}),
        "items": uses(given={"word": "{{ item }}"}, for_each=["x", "y"], worktree=True),
        "rounds": uses(given={"word": "{{ iteration.number }}"}, repeat={"max": 3, "until": "iteration.number == 2"}),
        "nested": uses("lib/middle.yaml"),
    }
    ran = repo.run({"nodes": nodes, "output": [f"{{{{ nodes.{each}.output }}}}" for each in nodes]}).exits(0)
    assert ran.output == ["outer", "outerouter", ["x", "y"], "2", "deep"]
    assert set(ran.nodes["items/check"]["runs"]) == {"items/check[0]", "items/check[1]"}
    assert "output     deep" in repo.sandrun("show", "last", "nested/check/check").exits(0).out
    assert repo.sandrun("logs", "last", "nested").exits(0).out == "==> nested/check/check stdout <==\ndeep\n"


@pytest.mark.slow
def test_a_resume_reruns_only_what_an_edit_or_from_reaches(repo):
    repo.write("inner.yaml", INNER)
    repo.commit()
    nodes = {name: uses(given={"word": name}, needs=[]) for name in "ab"}
    repo.run({"nodes": {**nodes, "gate": {"run": "false", "needs": ["a", "b"]}}}).exits(1)

    def rerun(*flags):
        repo.take_marks()
        ran = repo.resume(*flags).exits(1)
        assert "was changed since" not in ran.err
        return sorted(repo.marks)

    assert rerun() == []
    repo.edit('mark "say', 'mark "said', "inner.yaml")
    assert rerun() == ["said a", "said b"]
    repo.edit("default: 1", "default: 3", "inner.yaml")
    assert rerun() == []
    assert repo.sandrun("show", "last", "a", "--json").json["nodes"]["a"]["output"] == "aaa"
    repo.edit("word: b", "word: c")
    assert rerun() == ["check c", "said c"]
    assert rerun("--from", "a/say") == ["said a"]
    assert rerun("--from", "b") == ["check c", "said c"]


@pytest.mark.slow
def test_a_used_file_has_its_own_worktree_and_finally(repo):
    inner = {
        "inputs": {"name": {}},
        "worktree": {"merge": True},
        "nodes": {"make": {"run": ["touch", "{{ inputs.name }}"]}, "gate": {"run": "switch go"}},
        "finally": {"end": {"run": "mark end"}},
    }
    repo.write("inner.yaml", inner)
    repo.commit()
    each = uses(given={"name": "{{ item }}"}, for_each=["x", "y"], max_parallel=1)
    ran = repo.run({"nodes": {"each": each}}).exits(1)
    assert (ran.error["node"], repo.take_marks(), (repo.dir / "x").exists()) == ("each/gate[0]", ["end"], False)
    assert "each/gate[0: x] (inner.yaml:10)" in ran.err
    repo.flip("go")
    repo.resume().exits(0)
    assert {"x", "y"} <= set(repo.git("ls-files").split())


@pytest.mark.parametrize(
    ("top", "error"),
    [
        ("timeout: 0.05s", "NodeTimeoutError"),
        ("env: {A: '{{ env.UNSET }}'}", "TemplateError"),
        ("output: '{{ nodes.a.output.missing }}'", "TemplateError"),
    ],
)
def test_a_failed_top_level_key_names_its_own_line(project, top, error):
    project.write("inner.yaml", f"nodes:\n  a: {{run: {'await never' if 'timeout' in top else 'echo'}}}\n{top}\n")
    ran = project.run({"nodes": {"it": uses()}}).exits(1)
    assert ran.error["type"] == error and "it (inner.yaml:3)" in ran.err


def test_one_budget_covers_all_and_a_session_stays_in_its_file(project):
    fake_claude(project, "answer('ok')")
    talk = {"first": {"prompt": "a"}, "second": {"prompt": "b", "session": {"continue": "first"}}}
    project.write("inner.yaml", {"defaults": {"agent": "claude"}, "nodes": talk})
    nodes = {"a": uses(), "b": uses()}
    whole = project.run({"nodes": nodes}).exits(0)
    assert ["--resume" in " ".join(call["argv"]) for call in calls(project)] == [False, True, False, True]
    tokens = whole.nodes["a/first"]["usage"]
    ran = project.run({"budget": {"tokens": tokens["input_tokens"] + tokens["output_tokens"] + 1}, "nodes": nodes})
    # Either use fits the budget alone. The fake's totals do not grow within a session, so only a `first` costs.
    assert (ran.exits(1).error["type"], ran.error["node"]) == ("BudgetError", "b/second")


def test_defaults_stay_in_their_file_and_flags_reach_inside(project):
    project.write("inner.yaml", {"defaults": {"agent": "echo"}, "nodes": {"say": {"prompt": "hi"}}})
    flow = {"providers": {"loud": {"command": ["tr", "a-z", "A-Z"]}}, "defaults": {"agent": "loud"}}
    flow["nodes"] = {"it": uses()}
    assert [project.run(flow, *flags).exits(0).output for flags in ([], ["--agent", "loud"])] == ["hi", "HI"]


def test_inputs_shape_a_used_file_before_the_run_or_when_they_are_known(project):
    loop = {
        "value": "{{ iteration.number }}",
        "repeat": {"max": "{{ inputs.n }}", "until": "false", "on_max": "succeed"},
    }
    project.write("inner.yaml", {"inputs": {"n": {"type": "integer"}}, "nodes": {"loop": loop}})
    flow = {
        "inputs": {"count": {}},
        "nodes": {
            "first": {"run": "mark first"},
            "early": uses(given={"n": "{{ inputs.count }}"}),
            "late": uses(given={"n": "{{ item }}"}, for_each=[2, 1]),
        },
        "output": ["{{ nodes.early.output }}", "{{ nodes.late.output }}"],
    }
    for wrong in ("0", "many"):
        ran = project.run(flow, "-i", f"count={wrong}").exits(2)
        assert "inner.yaml:" in ran.err and "flow.yaml:" in ran.err and project.marks == []
    assert project.run(flow, "-i", "count=3").exits(0).output == [3, [2, 1]]
    plan = project.run(flow, "-i", "count=3", "--dry-run").exits(0).json["plan"]
    limits = [each["given"]["repeat"] for each in plan if "repeat" in each["given"]]
    assert limits == ["at most 3, until false", "at most {{ inputs.n }}, until false"]
    del flow["nodes"]["early"], flow["output"]
    project.write("flow.yaml", flow)
    assert "inputs.n of inner.yaml are checked when it runs" in project.sandrun("validate", "flow.yaml").out
    assert "up to {{ inputs.n }} rounds" in project.sandrun("graph", "flow.yaml").out


@pytest.mark.slow
def test_secrets_are_masked_on_their_way_into_and_out_of_a_used_file(project):
    inner = """
        inputs: {code: {secret: true}}
        secrets: [PLAIN]
        nodes:
          show: {run: 'echo "$A $PLAIN"', env: {A: "{{ inputs.code }}"}}
    """
    project.write("inner.yaml", inner)
    project.write("login.yaml", {"nodes": {"get": {"run": "echo from-in$(echo side)"}}})
    flow = {
        "inputs": {"word": {}},
        "nodes": {
            "early": {"run": 'echo "$PLAIN"'},
            "make": {"run": "echo from-a-$(echo node)"},
            "a": uses(given={"code": "{{ nodes.make.output }}"}),
            "b": uses(given={"code": "{{ inputs.word }}"}),
            "c": uses(given={"code": "as-written"}),
            "login": uses("login.yaml"),
            "call": {"run": "switch go", "env": {"API_TOKEN": "{{ nodes.login.output }}"}},
        },
        "output": "{{ nodes.a.output == 'from-a-node in-the-env' }}",
    }
    given = {"env": {"PLAIN": "in-the-env"}}
    flags = "-i", "word=from-a-flag", "-v"
    seen = [project.run(flow, *flags, "--dry-run", **given).exits(0), project.run(flow, *flags, **given).exits(1)]
    project.flip("go")
    seen.append(project.resume(*flags, **given).exits(0))
    assert seen[-1].output is True
    everything = "".join(each.out + each.err for each in seen) + str(project.everything_recorded())
    secrets = ["from-a-node", "from-a-flag", "as-written", "in-the-env", "from-inside"]
    assert [each for each in secrets if each in everything] == []


def test_the_views_and_the_checks_before_a_run_see_inside(project):
    inner = {"providers": {"odd": {"command": ["no-such-cli"]}}, "inputs": {"word": {}}}
    project.write("inner.yaml", inner | {"nodes": {"say": {"agent": "odd", "prompt": "Say {{ inputs.word }}"}}})
    flow = {"nodes": {"it": uses(given={"word": "hi"})}}
    assert "inner.yaml:8:3: no-such-cli is not on PATH" in project.run(flow).exits(2).err
    assert "2 nodes; its clocks allow 1h" in project.sandrun("validate", "flow.yaml").exits(0).out
    assert project.sandrun("graph", "flow.yaml").out == "flow\n└─ it  uses inner.yaml\n   └─ say  odd\n"
    plan = project.run(flow, "--dry-run").exits(0).json["plan"]
    assert [(each["id"], each["depth"], each["given"].get("prompt")) for each in plan] == [
        ("it", 0, None),
        ("it/say", 1, "Say hi"),
    ]


def test_an_edit_to_an_included_file_reruns_only_its_prompt(repo):
    repo.write("prompts/main.md", '{% include "rules.md" %}')
    repo.write("prompts/rules.md", "mark old")
    repo.commit()
    nodes = {"test": {"run": "mark test"}, "ask": {"agent": "shell", "prompt_file": "prompts/main.md"}}
    flow = {"providers": {"shell": {"command": ["bash", "-c", "bash; echo done"]}}}
    repo.run(flow | {"nodes": {**nodes, "gate": {"run": "false"}}}).exits(1)
    repo.write("prompts/rules.md", "mark new")
    repo.resume().exits(1)
    assert repo.marks == ["test", "old", "new"]


def test_the_live_view_shows_the_nodes_of_a_used_file(project):
    project.write("inner.yaml", {"nodes": {"a": {"run": "true"}, "b": {"run": "await go"}, "c": {"run": "true"}}})
    project.write("flow.yaml", {"nodes": {"it": uses()}})
    terminal = Terminal(project, "exec sandrun run flow.yaml")
    screen = terminal.shows("✓ a", "● b", "○ c")
    assert re.search(r"● it .*\n. ✓ a .*\n. ● b .*\n└ ○ c", screen), screen
    project.flip("go")
    assert "✓ it" in terminal.ends(0)


def test_the_editor_schema_knows_uses_and_with(project):
    validator = Draft7Validator(project.sandrun("schema").json)
    assert validator.is_valid({"nodes": {"it": uses(given={"a": 1, "b": ["{{ item }}"]}, for_each=[1])}})
    assert not validator.is_valid({"nodes": {"it": {"uses": "inner.yaml", "with": "a"}}})


def test_a_question_in_a_used_file_is_answered_by_its_path_and_only_for_what_it_showed(repo):
    repo.write("inner.yaml", {"inputs": {"what": {}}, "nodes": {"gate": {"ask": "Ship {{ inputs.what }}?"}}})
    repo.commit()
    nodes = {name: uses(given={"what": f"old {name}"}, needs=[]) for name in "ab"}
    ran = repo.run({"nodes": nodes, "output": "{{ nodes.a.output.message }}"}).exits(3)
    assert sorted(each["node"] for each in ran.json["questions"]) == ["a/gate", "b/gate"]
    repo.sandrun("answer", "last", "approve").exits(2)
    for name in "ba":
        repo.sandrun("answer", "last", "approve", "--node", f"{name}/gate", "-m", f"for {name}").exits(0)
    repo.edit("old b", "new b")
    (question,) = repo.resume().exits(3).json["questions"]
    assert (question["node"], question["question"]) == ("b/gate", "Ship new b?")
    repo.sandrun("answer", "last", "approve", "--node", "b/gate").exits(0)
    assert repo.resume().exits(0).output == "for a"


def test_new_work_before_a_used_file_voids_its_approval(repo):
    repo.write("inner.yaml", {"nodes": {"gate": {"ask": "Ship?"}}})
    repo.commit()
    repo.run({"nodes": {"work": {"run": "mark one"}, "it": uses(), "ship": {"run": "switch go"}}}).exits(3)
    repo.sandrun("answer", "last", "approve").exits(0)
    repo.resume().exits(1)
    repo.edit("mark one", "mark two")
    assert repo.resume().exits(3).statuses["it/gate"] == "waiting"


@pytest.mark.usefixtures("bubblewrap")
def test_the_outer_sandbox_holds_inside_and_cannot_change_what_a_used_file_is_made_of(repo):
    files = ["lib/inner.yaml", "lib/main.md", "lib/rules.md", "lib/shape.json", "lib/.sandrun/settings.yaml"]
    script = f"for f in {' '.join(files)} lib/other; do if (mkdir -p ${{f%/*}}; echo >> $f); then echo $f; fi; done"
    say = {"when": "false", "agent": "echo", "prompt_file": "main.md", "output_schema": "shape.json"}
    repo.write("lib/inner.yaml", {"nodes": {"say": say, "try": {"run": script}}})
    repo.write("lib/main.md", '{% include "rules.md" %}')
    repo.write("lib/rules.md", "Rules.")
    repo.write("lib/shape.json", "{}")
    repo.commit()
    assert repo.run({"sandbox": True, "nodes": {"it": uses("lib/inner.yaml")}}).exits(0).output == "lib/other"
    assert repo.run({"nodes": {"it": uses("lib/inner.yaml")}}).exits(0).output.split() == [*files, "lib/other"]
