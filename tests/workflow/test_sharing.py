"""What is checked when a file uses another, or a prompt includes one."""

from pathlib import Path

import pytest

from sandrun import limits
from sandrun.attempt.preflight import load_checked, workflow_warnings
from sandrun.errors import WorkflowError
from sandrun.workflow.options import Overrides
from sandrun.workflow.templates import Renderer

NODE = "nodes: {a: {run: ls}}\n"


@pytest.fixture
def load(project, monkeypatch):
    monkeypatch.chdir(project.dir)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(project.side))

    def load(outer, **files):
        for name, text in {"outer": outer, **files}.items():
            project.write(f"{name}.yaml", text)
        return load_checked(Path("outer.yaml"), Overrides())

    return load


def refusal(load, *arguments, **files):
    with pytest.raises(WorkflowError) as raised:
        load(*arguments, **files)
    return str(raised.value)


def using(keys="", top="", file="inner.yaml"):
    return f"nodes:\n  it: {{uses: '{file}', {keys}}}\n{top}\n"


@pytest.mark.parametrize(
    ("outer", "inner", "words"),
    [
        (using("with: {b: 1}"), "inputs: {a: {default: x}}\n" + NODE, "inner.yaml:1 has no input `b`"),
        (using(), NODE + "inputs: {a: {}}", "inner.yaml:2 needs the input `a`"),
        (using("with: {a: x}"), NODE + "inputs: {a: {type: integer}}", "inner.yaml:2: 'x' is not a whole number"),
        (using("with: {a: x}"), NODE + "inputs: {a: {choices: [y]}}", "inner.yaml:2: 'x' is not one of y"),
        (using("with: {a: [x]}"), NODE + "inputs: {a: {}}", "inner.yaml:2: a list or mapping needs"),
        (using("with: {a: }"), NODE + "inputs: {a: {}}", "inner.yaml:2: it has no value"),
        (using(), using(file="outer.yaml"), "inner.yaml:2:8: these files use each other: outer.yaml uses inner.yaml"),
        (using(), using(file="gone.yaml"), "inner.yaml:2:8: gone.yaml cannot be read"),
        (using(), using(file="https://example.invalid/a"), "the path of a local file"),
        (using(), "nodes: [", "invalid YAML"),
        (using(), "nodes:\n  a:\n    run:\u00a0ls", "no-break space"),
        (using("for_each: [1]"), "nodes: {a: {value: '{{ item }}'}}", "inner.yaml:1:13: `item` exists only"),
        (using(), "nodes: {a: {value: '{{ nodes.it.output }}'}}", "there is no node `it`"),
        (using(top="defaults: {agent: echo}"), "nodes: {a: {prompt: hi}}", "`a` names no agent"),
        (using("worktree: true"), NODE + "worktree: true", "inner.yaml:2 gives `it` a worktree already"),
        (using(), NODE + "budget: {usd: 1}", "inner.yaml:2:1: `budget` holds for a whole run"),
        (using(top="budget: {usd: 2}"), NODE + "budget: {usd: 1}", "a stricter one in outer.yaml:3"),
        (using(), NODE + "limits: {echo: {per_minute: 1}}", "`limits` holds"),
        (using(), NODE + "max_parallel: 1", "`max_parallel` holds"),
        (using(), NODE + "max_attempts: 1", "`max_attempts` holds"),
        (using(), NODE + "keep_going: true", "`keep_going` holds"),
        (using(top="sandbox: true"), NODE + "sandbox: false", "step out of the sandbox of outer.yaml:3"),
        (using("sandbox: true"), "nodes: {a: {run: ls, sandbox: false}}", "step out of the sandbox of outer.yaml:2"),
        (using("sandbox: {network: false}"), NODE + "sandbox: true", "open the network"),
        (using("sandbox: {mounts: [/a]}"), NODE + "sandbox: {mounts: [{path: /a, writable: true}]}", "the mount /a"),
        (using("sandbox: {mounts: [/a]}"), NODE + "sandbox: {mounts: [/b]}", "the mount /b"),
        (using("sandbox: {mounts: [/a]}"), NODE + "sandbox: {mounts: [{path: /a, target: /b}]}", "the mount /a"),
        (using("sandbox: true"), "nodes: {a: {agent: pi, prompt: x, env: {SSL_CERT_DIR: /a}}}", "could add a mount"),
    ],
)
def test_a_refusal_names_both_files(load, outer, inner, words):
    message = refusal(load, outer, inner=inner)
    assert words in message and "outer.yaml:2:" in message and "inner.yaml:" in message


def test_a_used_file_may_ask_for_what_the_run_keeps_anyway(load):
    outer = using("sandbox: {mounts: [/a]}", "budget: {usd: 1, tokens: 5}\nmax_parallel: 2")
    loaded = load(outer, inner=NODE + "budget: {usd: 3}\nmax_parallel: 2\nsandbox: {network: false, mounts: [/a]}")
    assert loaded.graph.nodes["it/a"].sandbox.network is False


def test_the_projects_sandbox_reaches_a_used_file_through_its_node(load, project):
    project.write(".sandrun/settings.yaml", "sandbox: true\nbudget: {usd: 1}\ndefaults: {agent: echo}")
    inner = "nodes: {a: {prompt: hi}}"
    assert load(using(), inner=inner).graph.nodes["it/a"].sandbox
    assert not load(using("sandbox: false", "budget: {usd: 2}"), inner=inner).graph.nodes["it/a"].sandbox


def test_of_its_own_settings_a_used_file_gets_only_those_that_are_not_the_runs(load, project):
    settings = """
        sandbox: true
        budget: {usd: 1}
        limits: {mine: {per_minute: 1}}
        defaults: {agent: mine}
        providers: {mine: {command: [cat]}}
        secrets: [PLAIN]
        not_secrets: [A_TOKEN]
    """
    project.write("lib/.sandrun/settings.yaml", settings)
    loaded = load(using(file="lib/inner.yaml"), **{"lib/inner": "nodes: {a: {prompt: hi}}"})
    node, inner = loaded.graph.nodes["it/a"], loaded.used["it"].workflow
    assert (node.providers, loaded.graph.secrets, inner.not_secrets) == (["mine"], {"PLAIN"}, ["A_TOKEN"])
    assert (node.sandbox, inner.budget, inner.limits, loaded.workflow.budget) == (None, None, {}, None)
    assert "settings.yaml:1:1: this does not hold for a used file" in str(*workflow_warnings(loaded, {}))
    assert workflow_warnings(load(using("sandbox: false", file="lib/inner.yaml")), {}) == []


def test_a_refusal_names_the_settings_file_that_gave_the_sandbox(load, project):
    project.write(".sandrun/settings.yaml", "secrets: []\nsandbox: true")
    assert "the sandbox of .sandrun/settings.yaml:2" in refusal(load, using(), inner=NODE + "sandbox: false")


def test_a_key_of_the_run_is_compared_as_soon_as_its_inputs_are_known(load):
    outer = using(top="inputs: {usd: {}}\nbudget: {usd: '{{ inputs.usd }}'}")
    loaded = load(outer, inner=NODE + "budget: {usd: 0.5}")
    assert loaded.with_inputs({"usd": "0.25"}).workflow.budget.usd == 0.25
    with pytest.raises(WorkflowError, match="holds for a whole run"):
        loaded.with_inputs({"usd": "2"})
    inner = NODE + "inputs: {n: {}}\ntimeout: '{{ inputs.n }}'\nkeep_going: true"
    assert "`keep_going` holds" in refusal(load, using("for_each: [1], with: {n: '{{ item }}'}"), inner=inner)


def test_a_prompt_counts_once_for_each_use(load, project, monkeypatch):
    monkeypatch.setattr(limits, "YAML_CHARACTERS", 2500)
    project.write("long.md", "x" * 1000)
    inner = "nodes: {a: {agent: echo, prompt_file: long.md}}"
    twice = using(top="  again: {uses: inner.yaml}")
    assert len(load(twice, inner=inner).used) == 2
    assert "each include counted" in refusal(load, twice + "  more: {uses: inner.yaml}")


def test_a_request_that_passes_by_a_closed_sandbox_is_warned_of(load):
    loaded = load(using("sandbox: {network: false}"), inner="nodes: {a: {http: 'http://127.0.0.1/'}}")
    assert "does not stop it" in str(*workflow_warnings(loaded, {}))


def test_a_value_of_with_keeps_its_spelling_as_text(load):
    inner = NODE + "inputs: {a: {}, b: {type: number}, c: {type: json}}"
    loaded = load(using("with: {a: 1.10, b: 1.10, c: [1, no]}"), inner=inner)
    assert loaded.graph.nodes["it"].spec.with_ == {"a": "1.10", "b": 1.1, "c": [1, "no"]}


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "width", "words"), [(11, 1, "limit of 10 files"), (9, 9, "limit of 1,000 `uses`")])
def test_nesting_has_limits(load, depth, width, words):
    files = {f"f{n}": {"nodes": {f"n{i}": {"uses": f"f{n + 1}.yaml"} for i in range(width)}} for n in range(1, depth)}
    message = refusal(load, using(file="f1.yaml"), **files, **{f"f{depth}": NODE})
    assert words in message and "outer.yaml:2:" in message


@pytest.fixture
def prompt(load, repo):
    def prompt(text, **files):
        for name, content in {"main": text, **files}.items():
            repo.write(f"prompts/{name}.md", content)
        loaded = load("inputs: {x: {}}\nnodes: {a: {agent: echo, prompt_file: prompts/main.md}}")
        return Renderer(loaded.templates, {"inputs": {"x": "X"}}).text(loaded.graph.nodes["a"].spec.prompt, "prompt")

    return prompt


@pytest.mark.parametrize(
    ("text", "rendered"),
    [
        ("<{% include 'a.md' %}>", "<X>"),
        ('< {%- include "sub/b.md" -%} >', "<bX>"),
        ("{% for n in [1, 2] %}{% include 'n.md' %}{% endfor %}", "12"),
        ("{% set n = 1 %}{% include 'sets.md' %}{{ n }}", "21"),
        ("{% include 'brace.md' %}{{ 1 + 1 }}", "{2"),
        ("{% raw %}{% include 'gone.md' %}{% endraw %}{# {% include 'gone.md' %} #}", "{% include 'gone.md' %}"),
        ("{{ \"{% include 'gone.md' %}\" }} ${#a} {% include 'a.md' %}", "{% include 'gone.md' %} ${#a} X"),
    ],
)
def test_an_include_is_put_in_place(prompt, text, rendered):
    files = {"a": "{{ inputs.x }}", "sub/b": "b{% include '../a.md' %}", "n": "{{ n }}", "brace": "{"}
    assert prompt(text, **files, sets="{% set n = 2 %}{{ n }}") == rendered


@pytest.mark.parametrize(
    ("inner", "words"),
    [
        ("x\n{% include 'gone.md' %}", "prompts/a.md:2 includes prompts/gone.md, which cannot be read"),
        ("{% include 'main.md' %}", "makes a cycle"),
        ("{% include '../../side/private' %}", "not among the files of the project"),
        ("{% include 'link.md' %}", "not among the files of the project"),
        ("{% include '../.git/config' %}", "not among the files of the project"),
        ("{% include inputs.x %}", "only as"),
        ("x\n{% if %}", "prompts/a.md: invalid template"),
        ("{{ inputs.y }}", "there is no input `y`"),
        ("{% include 'big1.md' %}", "limit of 5 MiB"),
    ],
)
def test_a_bad_include_is_refused_at_load(prompt, repo, inner, words):
    (repo.side / "private").write_text("private")
    repo.write("prompts/big9.md", "text").with_name("link.md").symlink_to(repo.side / "private")
    big = {f"big{n}": f"{{% include 'big{n + 1}.md' %}}" * 10 for n in range(1, 9)}
    assert words in refusal(prompt, "{% include 'a.md' %}", a=inner, **big)
