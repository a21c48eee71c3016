"""A value that reaches a secret variable is masked where it was first printed."""

import signal

import pytest

from tests.support.agents import fake_claude
from tests.support.project import wait_for

# It does not look random and has no telling name, so only its way to the variable makes it a secret.
TOKEN = "open-sesame"
PRINTS = "printf 'open-%s\\n' sesame"
PRINTS_JSON = """printf '{"t": "open-%s", "user": "somebody-else"}' sesame"""


def use(template, name="TOK"):
    return {"env": {name: template}, "run": f'mark "${name}"'}


def seen(project, ran):
    return ran.out + ran.err + project.everything_recorded()


WAYS = {
    "output": {"a": {"run": f"{PRINTS} | tee /dev/stderr"}, "use": use("{{ nodes.a.output | trim }}")},
    "stderr": {"a": {"run": f"{PRINTS} >&2"}, "use": use("{{ nodes.a.stderr.strip() }}")},
    "a credential's name": {"a": {"run": PRINTS}, "use": use("{{ nodes.a.output }}", "GH_TOKEN")},
    "field": {"a": {"run": PRINTS_JSON, "output_schema": {"type": "object"}}, "use": use("{{ nodes.a.output.t }}")},
    "fromjson": {"a": {"run": PRINTS_JSON}, "use": use("{{ (nodes.a.output | fromjson)['t'] }}")},
    "value in a group": {
        "g": {"nodes": {"a": {"run": PRINTS_JSON}, "v": {"value": {"x": "{{ nodes.a.output | fromjson }}"}}}},
        "use": use("{{ nodes.g.output.x.t }}"),
    },
    "item": {
        "a": {"run": PRINTS},
        "use": {"for_each": "nodes.a.output.splitlines()", **use("{{ item }}")},
    },
    "an outer item in a written list": {
        "a": {"run": PRINTS},
        "g": {
            "for_each": "nodes.a.output.splitlines()",
            "nodes": {"use": {"for_each": ["{{ item }}"], **use("{{ item }}")}},
        },
    },
    "written item": {"use": {"for_each": [{"t": TOKEN}], **use("{{ item.t }}")}},
    "an item's output": {"a": {"for_each": [1], "run": PRINTS}, "use": use("{{ nodes.a.output[0] }}")},
    "outer variable": {
        "a": {"run": PRINTS},
        "g": {"env": {"X": "{{ nodes.a.output }}"}, "nodes": {"use": use("{{ env.X }}")}},
    },
    "error branch": {
        "a": {"fail": "no", "on_error": {"branch": {"b": {"run": PRINTS}}, "then": "recover"}},
        "use": use("{{ nodes.a.output }}"),
    },
    "last round": {
        "loop": {
            "repeat": {"max": 2, "until": "iteration.number == 2"},
            "nodes": {
                "use": {"when": "iteration.number == 2", **use("{{ iteration.previous.a.output }}")},
                "a": {"run": PRINTS},
            },
        }
    },
    "filter": {
        "a": {"run": PRINTS_JSON.replace('"t"', '"access_token"')},
        "pick": {"stdin": "{{ nodes.a.output }}", "run": "cut -d'\"' -f4"},
        "use": use("{{ nodes.pick.output }}"),
    },
}


@pytest.mark.parametrize("way", WAYS)
def test_the_value_arrives_and_is_nowhere_to_be_seen(project, way):
    ran = project.run({"secrets": ["TOK"], "nodes": WAYS[way]}, "-v", "--events", "/dev/stderr").exits(0)
    assert project.marks == [TOKEN]
    assert TOKEN not in seen(project, ran)
    assert way not in ("field", "fromjson", "value in a group") or "somebody-else" in ran.out


def test_an_agents_answer_is_held_back_too(project):
    fake_claude(project, 'answer("open-" + "sesame")')
    nodes = {"a": {"agent": "claude", "prompt": "go"}, "use": use("{{ nodes.a.output }}")}
    ran = project.run({"secrets": ["TOK"], "nodes": nodes}, "-v").exits(0)
    assert project.marks == [TOKEN] and TOKEN not in seen(project, ran)


def test_a_source_that_fails_shows_its_cause_but_not_the_value(project):
    nodes = {"a": {"run": f"{PRINTS}; echo it is locked >&2; false"}, "use": use("{{ nodes.a.output }}")}
    ran = project.run({"secrets": ["TOK"], "nodes": nodes}, "-v").exits(1)
    assert "it is locked" in ran.error["detail"] and TOKEN not in seen(project, ran)


def test_a_source_that_fails_first_does_not_show_the_value_in_its_trace(project):
    script = "set -x; value=$(printf dummyA7k2%s Qz91xw); test -e missing; echo $value"
    ran = project.run({"nodes": {"a": {"run": script}, "use": use("{{ nodes.a.output }}", "GH_TOKEN")}}).exits(1)
    assert "test -e missing" in ran.error["detail"] and "dummyA7k2Qz91xw" not in seen(project, ran)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_run_that_is_ended_in_the_source_has_not_stored_it(project, number):
    # The pipe holds less than this, so the runner has read the value by the time of the mark.
    script = f"{PRINTS}; head -c 2000000 /dev/zero | tr '\\0' ' '; mark printed; await never"
    nodes = {"a": {"run": script}, "use": use("{{ nodes.a.output }}")}
    process = project.start_run({"secrets": ["TOK"], "nodes": nodes})
    wait_for(lambda: project.marks)
    process.send_signal(number)
    assert TOKEN not in seen(project, project.finish(process))


@pytest.mark.parametrize(
    ("script", "template"),
    [
        (PRINTS, "{{ nodes.a.output }}"),
        (f"{PRINTS} >&2", "{{ nodes.a.stderr | trim }}"),
        ("""printf '{"t": "open-%s", "pad": "%90000s"}' sesame .""", "{{ (nodes.a.output | fromjson).t }}"),
    ],
    ids=["output", "stderr", "large"],
)
def test_a_resume_runs_the_source_again(project, script, template):
    nodes = {"first": {"run": "mark first"}, "a": {"run": f"mark a; {script}"}, "gate": {"run": "switch go"}}
    failed = project.run({"secrets": ["TOK"], "nodes": {**nodes, "use": use(template)}}).exits(1)
    project.flip("go")
    resumed = project.resume().exits(0)
    assert project.marks == ["first", "a", "a", TOKEN]
    assert "holds the secret a." in resumed.err and TOKEN not in failed.out + failed.err + seen(project, resumed)


def test_a_value_that_only_chooses_the_secret_is_not_masked(project):
    template = "{{ env['KEY_' ~ inputs.stage] if nodes.a.output == 'yes' else '' }}"
    nodes = {
        "a": {"run": "echo yes"},
        "use": use(template),
        "say": {"value": "{{ nodes.a.output }} {{ inputs.stage }}"},
    }
    workflow = {"secrets": ["TOK"], "inputs": {"stage": {"default": "prod-eu"}}, "nodes": nodes}
    assert project.run(workflow, env={"KEY_prod-eu": "abc"}).exits(0).output == "yes prod-eu"
