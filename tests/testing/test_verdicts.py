"""What `sandrun test` says of cases that fail and of files that are wrong."""

from xml.etree import ElementTree

import pytest

from sandrun import limits
from tests.support.cases import all_pass, failures, run_cases

FLOW = """
    inputs: {count: {type: integer, default: 1}}
    nodes:
      a: {agent: claude, prompt: Say hi.}
      v: {value: true}
      gate: {when: inputs.count > 1, ask: Go?}
    output: "{{ nodes.a.output }}"
"""


def test_every_expectation_can_fail_and_shows_expected_and_got(project):
    with_answer = {
        "status: failed": "status expected failed got succeeded",
        "output: bye": 'output expected "bye" got "hi"',
        "output: null": 'output expected null got "hi"',
        "output: {contains: [h, z]}": 'expected text that contains "z" got "hi"',
        "output: {not_contains: i}": 'expected text that does not contain "i" got "hi"',
        "output: {matches: ^i}": 'expected text that matches ^i got "hi"',
        "nodes: {a: skipped}": "nodes.a.status expected skipped got succeeded",
        "nodes: {a: {calls: 0}}": "nodes.a.calls expected 0 got 1",
        "nodes: {a: {agent: codex}}": "nodes.a.agent expected codex got claude",
        "nodes: {a: {handled: fallback}}": "nodes.a.handled expected fallback got none",
        "nodes: {a: {error: auth}}": "nodes.a.error expected auth got no error",
        "nodes: {v: {output: 1}}": "nodes.v.output expected 1 got true",
        "prompts: {a: Say bye.}": 'prompts.a expected "Say bye." got "Say hi."',
        "prompts: {gate: {not_contains: x}}": "got none",
    }
    with_error = {
        "": "status expected succeeded got failed at a: AgentError",
        "error: quota": "error.kind expected quota got auth",
        "error: OutputError": "error.type expected OutputError got AgentError",
        "error: {node: v}": "error.node expected v got a",
        "error: {message: other}": 'error.message expected "other" got "claude failed (auth)"',
    }
    cases = [
        f"'[{expect}]': {{stubs: {{a: {stub}}}, expect: {{{expect}}}}}"
        for stub, expects in (("hi", with_answer), ("{error: auth}", with_error))
        for expect in expects
    ]
    ran = run_cases(project, FLOW, "\n".join(["good: {stubs: {a: hi}}", *cases]))
    found = failures(ran)
    for expect, text in {**with_answer, **with_error}.items():
        assert text in found[f"[{expect}]"]
    assert "(flow.test.yaml:3)" in ran.out
    assert ran.out.endswith("  no case reached: gate\n20 cases: 1 passed, 19 failed\n")


@pytest.mark.parametrize(
    "faults",
    [
        {
            "stubs: {gates: x}": "there is no node `gates`; did you mean `gate`?",
            "stubs: {'a[0]': x}": "`a[0]` names no item or round of `a`",
            "stubs: {a#2: x}": "`a#2` names no item or round of `a`",
            "stubs: {v: x}": "`v` is a value node",
            "stubs: {a: {choice: x}}": "`choice` is not for",
            "stubs: {gate: aprove}": "did you mean `approve`?",
            "stubs: {a: x}, real: [a]": "has a stub too",
            "real: [b]": "there is no node `b`",
            "expect: {nodes: {b: skipped}}": "there is no node `b`",
            "expect: {nodes: {v: {calls: 0}}}": "makes no call",
            "expect: {prompts: {b: x}}": "there is no node `b`",
            "expect: {error: {node: b}}": "there is no node `b`",
            "inputs: {count: many}": "count",
            "inputs: {cuont: 1}": "did you mean `count`?",
            "agent: cluade": "did you mean `claude`?",
        },
        {
            "stub: {}": "did you mean `stubs`?",
            "stubs: {a: {error: rate-limit}}": "did you mean `rate_limit`?",
            "stubs: {a: {output: x, exit_code: 1}}": "a stub succeeds, fails or",
            "expect: {output: {matches: '('}}": "no regular expression",
            "expect: {prompts: {a: {}}}": "give one of",
        },
    ],
)
def test_all_faults_of_a_file_are_named_with_their_lines_before_any_case_runs(project, faults):
    ran = run_cases(project, FLOW, "\n".join(f"c{n}: {{{text}}}" for n, text in enumerate(faults))).exits(2)
    for line, message in enumerate(faults.values(), 2):
        assert any(f"flow.test.yaml:{line}:" in each and message in each for each in ran.err.splitlines()), ran.err
    assert ran.out == "0 cases: 0 passed, 0 failed, 1 file refused\n"


def test_a_test_file_is_read_like_a_workflow_file(project):
    aliases = "".join(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]\n" for n in range(9))
    texts = {
        "large": "#" * (limits.FILE_BYTES + 1),
        "deep": "k: " + "[" * 200 + "]" * 200,
        "aliases": f"k0: &k0 x\n{aliases}",
        "tab": "k:\n\tx: 1",
        "unclosed": "k: [1",
    }
    for name, text in texts.items():
        project.write(f"{name}.yaml", text)
        project.write(f"{name}.test.yaml", text)
    of_tests = project.sandrun("test", *(f"{name}.yaml" for name in texts)).exits(2).err
    of_workflows = project.sandrun("validate", *(f"{name}.yaml" for name in texts)).exits(2).err
    assert of_tests.count("limit") == 3
    assert all(line.replace(".test.", ".") in of_workflows for line in of_tests.splitlines())


def test_a_file_from_windows_passes_and_a_name_used_twice_is_refused(project):
    all_pass(project, FLOW, 'c:\n  stubs:\n    a: |\n      one\n      two\n  expect: {output: "one\\ntwo"}')
    file = project.dir / "flow.test.yaml"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    project.sandrun("test").exits(0)
    assert "flow.test.yaml:3:" in run_cases(project, FLOW, "c: {}\nc: {}").exits(2).err


def test_finding_files(project):
    assert "--from-run" in project.sandrun("test").exits(2).err
    for folder in ("a", "node_modules/b"):
        project.write(f"{folder}/flow.yml", "nodes: {v: {value: 1}}")
        project.write(f"{folder}/flow.test.yaml", "cases: {c: {}}")
    project.write("docker-compose.test.yaml", "services: {}")
    assert "1 case: 1 passed" in project.sandrun("test", ".", "a/flow.yml", "a/flow.test.yaml").exits(0).out
    project.write("renamed.test.yaml", "cases: {c: {}}")
    ran = project.sandrun("test").exits(2)
    assert "renamed.yaml, does not exist" in ran.err and "1 passed, 0 failed, 1 file refused" in ran.out


def test_the_report_and_junit_keep_text_as_text_and_mask_secrets(project):
    project.write("wrong.test.yaml", "cases: {}")
    workflow = "nodes: {a: {agent: claude, prompt: '{{ env.API_KEY }}'}}"
    cases = r"""
        good: {stubs: {a: hi}}
        "<b> & \"é\" \e[2J\n::error::name":
          stubs: {a: "]]></failure>\0\e[2J\uffff\n::error::output"}
          expect: {output: x, prompts: {a: x}}
    """
    env = {"API_KEY": "sk-4f9Qz81LmPx07"}
    ran = run_cases(project, workflow, cases, "--junit", "out/junit.xml", env=env).exits(2)
    root = ElementTree.parse(report := project.dir / "out/junit.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    good, bad, refused = root.iter("testcase")
    assert (good.get("name"), good.get("line"), len(good), refused[0].tag) == ("good", "2", 0, "error")
    assert bad.get("name").startswith('<b> & "é"') and "]]></failure>" in bad[0].text
    on_github = project.sandrun("test", "flow.yaml", env={**env, "GITHUB_ACTIONS": "true"}).exits(1)
    for text in (ran.out, report.read_text(), on_github.out + on_github.err):
        assert env["API_KEY"] not in text and "***[secret:API_KEY]" in text and "\x1b[2J" not in text
    commands = [line.strip() for line in (on_github.out + on_github.err).splitlines() if line.strip().startswith("::")]
    assert len(commands) == 1 and "file=flow.test.yaml,line=3" in commands[0]


def test_junit_refuses_a_path_that_would_lose_a_workflow_or_cannot_be_written(project):
    assert "would be overwritten" in run_cases(project, FLOW, "c: {}", "--junit", "flow.yaml").exits(2).err
    assert "nodes" in (project.dir / "flow.yaml").read_text()
    assert "directory" in project.sandrun("test", "--junit", ".").exits(2).err
