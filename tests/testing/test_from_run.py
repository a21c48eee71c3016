"""`sandrun test --from-run`: the printed case passes, and holds no secret."""

import json

import pytest
import yaml

from tests.support.agents import SIGNAL, calls, fake_claude
from tests.support.server import reply


def round_trip(project):
    """Returns the case, once it has passed without a call."""
    text = project.sandrun("test", "--from-run", "last").exits(0).out
    (project.dir / "flow.test.yaml").write_text(text)
    before = calls(project), project.marks
    ran = project.sandrun("test")
    assert ran.code == 0 and (calls(project), project.marks) == before, text + ran.out + ran.err
    (case,) = yaml.safe_load(text)["cases"].values()
    return case


def test_awkward_values_come_back_as_they_were(project, server):
    texts = [
        "1e3",
        "1.10",
        "null",
        "~",
        "no",
        "",
        " a\n\n b \n",
        "a\r\nb",
        "\x1b[1m\x85\u2028é",
        "{{ x }}",
        "#: x",
        "<<",
    ]
    server.routes["/"] = reply(200, {"texts": texts, "data": [1e20, 1e-7, -1, True, None, {}], "1": {"<<": "x"}})
    workflow = {
        "inputs": {"texts": {"type": "json"}, "on": {"type": "boolean"}, "n": {"type": "integer"}, "empty": {}},
        "nodes": {
            "each": {"for_each": "inputs.texts", "run": ["printf", "%s", "{{ item }}"]},
            "get": {"http": server.url},
        },
        "output": {"contains": ["{{ nodes.each.output }}", "{{ nodes.get.output }}", "{{ inputs }}"]},
    }
    project.run(workflow, "-i", f"texts={json.dumps(texts)}", "-i", "on=false", "-i", "n=0", "-i", "empty=").exits(0)
    assert round_trip(project)["expect"]["output"]["equals"]["contains"][1]["texts"] == texts
    assert len(server.requests) == 1


@pytest.mark.slow
def test_loops_worktrees_schemas_and_used_files(repo):
    script = f"""
        if "List" in prompt: answer('["a", "b"]')
        elif "Again" in prompt: answer("Done.\\n{SIGNAL}")
        else: open(prompt.strip(), "w").write("x"); answer("Begun.")
    """
    fake_claude(repo, script)
    inner = """
        inputs: {name: {}}
        nodes:
          edit:
            agent: claude
            repeat: {max: 3}
            prompt: "{{ 'Again' if iteration.previous else inputs.name }}"
            expect: {files: ["{{ inputs.name }}"]}
    """
    repo.write("inner.yaml", inner)
    workflow = """
        nodes:
          plan: {agent: claude, prompt: List., output_schema: {type: array}}
          work: {for_each: nodes.plan.output, worktree: {merge: true}, uses: inner.yaml, with: {name: "{{ item }}"}}
          check: {run: mark check; exit 3, on_error: {fallback: unchecked}}
    """
    repo.run(workflow).exits(0)
    case = round_trip(repo)
    assert case["stubs"]["work/edit[1]#1"]["files"].keys() == {"b"}
    assert case["expect"] == {"status": "succeeded", "output": "unchecked", "nodes": {"check": {"handled": "fallback"}}}


def test_a_file_that_a_node_deleted_is_deleted_by_its_stub(repo):
    workflow = """
        nodes:
          make: {run: touch draft}
          tidy: {run: rm draft, expect: {changes: true}}
    """
    repo.run(workflow).exits(0)
    assert round_trip(repo)["stubs"]["tidy"]["files"] == {"draft": None}


@pytest.mark.parametrize("pattern", ["out[1-9]*.txt", "out??.txt", "out[!x]2.txt", "**/out*"])
def test_a_stub_writes_a_file_that_the_expected_glob_matches(project, pattern):
    project.run(f"nodes: {{make: {{run: touch out12.txt, expect: {{files: ['{pattern}']}}}}}}").exits(0)
    assert len(round_trip(project)["stubs"]["make"]["files"]) == 1


@pytest.mark.parametrize(
    ("nodes", "error"),
    [
        ("a: {agent: [claude, other], prompt: limited}, b: {fail: No.}", "FailError"),
        ("a: {agent: claude, prompt: limited}", "AgentError"),
        ("a: {agent: claude, prompt: Hi., output_schema: {type: object}}", "OutputError"),
        ("a: {run: 'true', expect: {files: [missing]}}", "ExpectationError"),
        ("a: {run: mark a; await never}, b: {needs: [], run: await marks; exit 2}", "CommandError"),
        ("a: {run: await never, timeout: 0.1}", "NodeTimeoutError"),
        ("g: {timeout: 0.1, nodes: {a: {run: await never}}}", "NodeTimeoutError"),
    ],
)
def test_failed_runs(project, nodes, error):
    fake_claude(project, "fail('Slow down.', 429) if 'limited' in prompt else answer('Hello.')")
    project.run(f"providers: {{other: {{command: [cat]}}}}\nnodes: {{{nodes}}}").exits(1)
    assert round_trip(project)["expect"]["error"]["type"] == error


def test_under_keep_going_it_expects_each_failure_whichever_comes_first(project):
    workflow = "nodes: {a: {run: await marks; exit 1}, b: {needs: [], run: mark b; exit 2}}"
    project.run(workflow, "--keep-going").exits(1)
    assert round_trip(project)["expect"] == {"status": "failed", "nodes": {"a": "failed", "b": "failed"}}


def test_a_run_that_waits_is_answered_edited_and_resumed(project):
    workflow = """
        nodes:
          old: {run: 'true'}
          each: {needs: [], for_each: [a, b], run: [echo, "{{ item }}"]}
          gate: {ask: Go?}
        output: "{{ nodes.each.output | join }} {{ nodes.gate.output.message }}"
    """
    project.run(workflow).exits(3)
    assert round_trip(project)["expect"] == {"status": "waiting"}
    project.sandrun("answer", "last", "approve", "-m", "Fine.").exits(0)
    project.edit("  old: {run: 'true'}\n", "")
    project.resume().exits(0)
    assert round_trip(project)["expect"]["output"] == "ab Fine."


def test_it_holds_no_secret(project):
    secrets = {"API_KEY": "sk-4f9Qz81LmPx07", "input": "hunter2-Zq81xx", "made": "made-77Lq0Pz4k"}
    (project.side / "made").write_text(secrets["made"])
    workflow = """
        secrets: [SESSION]
        inputs: {password: {secret: true}, note: {}}
        nodes:
          login: {run: cat "$SIDE/made"}
          use:
            env: {SESSION: "{{ nodes.login.output }}", GIVEN: "{{ inputs.password }}"}
            run: echo $API_KEY $GIVEN $SESSION | tee /dev/stderr
    """
    flags = "-i", f"password={secrets['input']}", "-i", f"note=key {secrets['API_KEY']}"
    project.run(workflow, *flags, env={"API_KEY": secrets["API_KEY"]}).exits(0)
    case = round_trip(project)
    assert case["stubs"]["use"]["stdout"].count("***[secret:") == 3
    assert not [secret for secret in secrets.values() if secret in (project.dir / "flow.test.yaml").read_text()]


def test_a_case_too_large_for_a_file_comes_with_a_warning(project):
    project.run("nodes: {a: {run: head -c 6000000 /dev/zero | tr '\\0' x}, b: {value: 1}}").exits(0)
    assert "passes the limit" in project.sandrun("test", "--from-run", "last").exits(0).err
