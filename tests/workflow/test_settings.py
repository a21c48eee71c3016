"""Settings of a project and a user, and keys that read inputs."""

import pytest

from sandrun import limits
from sandrun.attempt.preflight import load_checked
from sandrun.errors import WorkflowError
from sandrun.workflow.options import Overrides

PROJECT, USER = ".sandrun/settings.yaml", "../user/.config/sandrun/settings.yaml"


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.chdir(project.dir)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.root / "user/.config"))

    def load(text, name="flows/flow.yaml", **flags):
        return load_checked(project.write(name, text), Overrides(**flags))

    return load


def spec(loaded, node="a"):
    return loaded.graph.nodes[node].spec


def test_a_flag_beats_the_node_the_file_the_project_and_the_user(project, load):
    clocks = "idle_timeout: {0}, stall_timeout: {0}, completion_timeout: {0}"
    project.write(USER, f"defaults: {{agent: claude, permissions: full, timeout: 1, {clocks.format(1)}}}")
    project.write(PROJECT, f"defaults: {{timeout: 2, {clocks.format(2)}}}")
    text = f"defaults: {{{clocks.format(3)}}}\nnodes:\n  a: {{prompt: x, idle_timeout: 4, stall_timeout: 4}}"
    a = spec(load(text, idle_timeout=5))
    assert (a.idle_timeout, a.stall_timeout, a.completion_timeout, a.timeout, a.permissions) == (5, 4, 3, 2, "full")


def test_a_model_and_args_stay_with_the_agent_they_were_written_for(project, load):
    project.write(PROJECT, "defaults: {agent: claude, model: opus, args: [--x], effort: high}")
    loaded = load("nodes: {a: {prompt: x}, b: {prompt: x, agent: codex}, c: {prompt: x, agent: gemini}}")
    got = [(each.model, each.args, each.effort) for each in (spec(loaded, node) for node in "abc")]
    assert got == [("opus", ["--x"], "high"), (None, [], "high"), (None, [], None)]
    for other in load("defaults: {agent: codex}\nnodes: {a: {prompt: x}}"), load("nodes: {a: {prompt: x}}", agent="pi"):
        assert (spec(other).model, spec(other).args) == (None, [])


def test_default_commands_do_not_widen_a_read_only_node(load):
    nodes = "{a: {prompt: x}, b: {prompt: x, permissions: read-only}, c: {prompt: x, allow: [], on_denied: fail}}"
    loaded = load(f"defaults: {{agent: claude, allow: pytest, on_denied: warn}}\nnodes: {nodes}")
    got = [(spec(loaded, node).allow, spec(loaded, node).on_denied) for node in "abc"]
    assert got == [(["pytest"], "warn"), (None, "warn"), ([], "fail")]


def test_only_the_nearest_settings_within_the_repository_apply(project, load):
    text = "nodes: {a: {run: x}}"
    project.write(f"../{PROJECT}", "defaults: {timeout: 1}")
    project.init_git()
    assert spec(load(text)).timeout == 3600
    project.write(PROJECT, "defaults: {timeout: 2}\nbudget: {usd: 1}")
    assert spec(load(text)).timeout == 2
    project.git("init", "--quiet", "vendored")
    assert spec(load(text, "vendored/flow.yaml")).timeout == 3600
    project.write(f"flows/{PROJECT}", "# Nothing here.\n")
    assert (spec(nearest := load(text)).timeout, nearest.workflow.budget) == (3600, None)


def test_a_repository_made_in_a_tracked_folder_does_not_hide_the_settings(project, load):
    project.write("flows/kept.txt", "x")
    project.write(PROJECT, "sandbox: true")
    project.init_git()
    project.git("init", "--quiet", "flows")
    assert load("nodes: {a: {run: x}}").graph.nodes["a"].sandbox
    assert not load("sandbox: false\nnodes: {a: {run: x}}").graph.nodes["a"].sandbox


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("\ndefault: {agent: pi}", "settings.yaml:2:1: unknown key `default`; did you mean `defaults`?"),
        ("defaults:\n  agent: claud", "settings.yaml:2:3: there is no provider `claud`"),
        ("limits:\n  codx: {per_minute: 1}", "settings.yaml:2:3: there is no provider `codx`"),
        ("providers:\n  my: {command: ['{{ inputs.no }}']}", "settings.yaml:2:18: there is no input `no`"),
        ("budget: {usd: '{{ inputs.n }}'}", "settings.yaml:1:10: `usd`: only a workflow has inputs"),
        ("defaults:\n\tagent: pi", "indent with spaces"),
        ("- a", "settings.yaml:1:1: settings are a mapping"),
        ("#" * (limits.FILE_BYTES + 1), "settings.yaml is larger than the limit"),
    ],
    ids=range(8),
)
def test_a_fault_in_settings_names_their_file_and_line(project, load, text, said):
    project.write(PROJECT, "").write_text(text)
    with pytest.raises(WorkflowError) as refusal:
        load("nodes: {a: {run: x}}")
    assert said in str(refusal.value)


def test_settings_under_a_wrong_name_are_refused(project, load):
    project.write(".sandrun/settings.yml", "sandbox: true")
    with pytest.raises(WorkflowError, match=r"rename it to settings\.yaml"):
        load("nodes: {a: {run: x}}")


def test_a_run_takes_providers_and_secrets_from_settings_and_a_dry_run_says_so(project):
    project.write(USER, "secrets: [COLOUR]")
    project.write(PROJECT, "providers:\n  mine: {command: [printenv, COLOUR]}\ndefaults:\n  agent: mine")
    ran = project.run("nodes: {a: {prompt: x}}", env={"COLOUR": "ultramarine"}).exits(0)
    assert "ultramarine" not in ran.out + ran.err
    assert "COLOUR" in ran.json["output"]
    plan = project.sandrun("run", "flow.yaml", "--dry-run", "--model", "m").exits(0).out
    for line in ("agent mine, from .sandrun/settings.yaml:4", "model m, from --model", "providers.mine, from .sandrun"):
        assert line in plan


SHAPED = """
inputs: {n: {type: integer}, who: {}, wait: {default: 90s}}
budget: {tokens: "{{ inputs.n * 1000 }}"}
max_parallel: "{{ inputs.n }}"
nodes:
  a: {prompt: x, agent: "{{ inputs.who }}", idle_timeout: "{{ inputs.wait }}", timeout: "{{ inputs.n }}m"}
  b: {prompt: x, agent: [claude, "{{ inputs.who }}"]}
"""


def test_keys_that_shape_a_run_read_inputs(load):
    loaded = load(SHAPED)
    assert loaded.open_inputs == ["n", "who"]
    shaped = loaded.with_inputs({"n": 3, "who": "codex", "wait": "none"})
    assert (shaped.workflow.budget.tokens, shaped.workflow.max_parallel, spec(shaped).timeout) == (3000, 3, 180)
    assert (spec(shaped).agent, spec(shaped).idle_timeout) == ("codex", float("inf"))
    assert shaped.graph.nodes["b"].providers == ["claude", "codex"]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"n": 0}, "`max_parallel`: {{ inputs.n }} gives '0'; it should be greater than or equal to 1"),
        ({"wait": "soon"}, "flow.yaml:5:45: `idle_timeout`: {{ inputs.wait }} gives 'soon'"),
        ({"who": "claud"}, "there is no provider `claud`"),
        ({"who": "{{ inputs.n }}"}, "gives a template, not a value"),
    ],
)
def test_an_input_that_does_not_suit_its_key_is_refused(load, change, said):
    with pytest.raises(WorkflowError) as refusal:
        load(SHAPED).with_inputs({"n": 3, "who": "codex", "wait": "1s", **change})
    assert said in str(refusal.value)


def test_such_a_key_reads_nothing_but_inputs(load):
    with pytest.raises(WorkflowError, match=r"can read only `inputs\.NAME`"):
        load("nodes: {a: {run: x}, b: {run: x, timeout: '{{ nodes.a.output }}'}}")


def test_a_loop_that_ran_out_of_rounds_resumes_with_more(project):
    text = """
        inputs: {rounds: {type: integer}}
        nodes:
          a: {run: mark round, repeat: {max: "{{ inputs.rounds }}", until: iteration.number == 3}}
    """
    project.run(text, "-i", "rounds=2").exits(1)
    assert "checked when it runs" in project.sandrun("validate", "flow.yaml").exits(0).out
    project.resume("-i", "rounds=3").exits(0)
    assert project.marks == ["round"] * 3


def test_a_wrapper_that_takes_a_clis_name_is_handed_effort_and_allow(project):
    project.write(USER, "providers: {claude: {command: [printenv, SANDRUN_EFFORT, SANDRUN_ALLOW]}}")
    assert project.run("nodes: {a: {prompt: x, agent: claude, effort: high, allow: ls}}").exits(0).output == "high\nls"
