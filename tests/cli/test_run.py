"""The command line of `run` and `validate`: streams, exit codes and refusals."""

import os
import pty
import subprocess
import sys

import pytest

from tests.support.agents import one_agent
from tests.support.project import WORKFLOWS

LINES = {"nodes": {"many": {"run": "seq 500000"}, "again": {"run": "mark again; seq 500000"}}}


def test_hello_runs_with_no_account_and_prints_only_its_output_on_stdout(project):
    ran = project.sandrun("run", WORKFLOWS / "hello.yaml", "-i", "name=Ada").exits(0)
    assert ran.out.startswith("Say hello to Ada") and ran.out.count("\n") == 1
    assert "[greet] started on echo" in ran.err and "2 succeeded" in ran.err


def test_the_json_result_has_its_documented_shape(project):
    result = project.run({"name": "demo", **one_agent("echo")}, "-q").exits(0)
    assert result.err == ""
    node = result.nodes["ask"]
    usage = {"input_tokens": 0, "output_tokens": 0, "usd": None}
    assert result.json == {
        "format": 1,
        "run_id": project.run_folders[0].name,
        "workflow": "demo",
        "status": "succeeded",
        "attempt": 1,
        "output": "Do it.",
        "error": None,
        "usage": usage,
        "tally": "1 succeeded",
        "items": [],
        "passed_over": {},
        "nodes": {"ask": node},
        "worktrees": [],
        "changed_files": [],
        "changed_tests": [],
        "lost_work": [],
        "questions": [],
        "blocked": [],
    }
    assert node | {"seconds": 0, "session_id": ""} == {
        "status": "succeeded",
        "handled": None,
        "reused": False,
        "output": "Do it.",
        "error": None,
        "seconds": 0,
        "session_id": "",
        "agent": "echo",
        "usage": usage,
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--nope"], "--nope"),
        (["--timeout", "soon"], "not a duration"),
        (["--max-parallel", "0"], "--max-parallel"),
        (["--agent", "gemeni"], "did you mean `gemini`?"),
        (["--events", "flow.yaml"], "is the workflow file"),
        (["--events", "no/where"], "cannot be written"),
    ],
)
def test_a_bad_flag_is_refused_in_json_too(project, flags, message):
    ran = project.run({"nodes": {"a": {"run": "mark a"}}}, *flags).exits(2)
    assert ran.json["status"] == "refused"
    assert message in ran.error["message"] and message in ran.err
    assert (project.marks, project.run_folders) == ([], [])


def test_a_missing_file_is_refused(project):
    assert "nope.yaml cannot be read: No such file" in project.sandrun("run", "nope.yaml").exits(2).err


def test_a_missing_cli_is_refused_only_if_it_is_sure_to_be_needed(project):
    providers = {"absent": {"command": ["no-such-cli"]}}
    nodes = {"first": {"run": "mark first"}, "ask": {"agent": "absent", "prompt": "Hi."}}
    assert "no-such-cli is not on PATH" in project.run({"providers": providers, "nodes": nodes}).exits(2).err
    assert project.marks == []
    nodes["ask"]["when"] = "nodes.first.success"
    assert project.run({"providers": providers, "nodes": nodes}).exits(1).error["type"] == "AgentError"


def test_a_dry_run_prints_order_commands_and_prompts_and_runs_nothing(project):
    workflow = """
        description: Looks, then asks.
        inputs: {topic: {}}
        nodes:
          ask: {needs: [look], agent: codex, prompt: "{{ inputs.topic }}: {{ nodes.look.output }} {{ env.MY_TOKEN }}"}
          look: {needs: [], description: First a look., run: [mark, "{{ inputs.topic }}"]}
    """
    project.write("flow.yaml", workflow)
    ran = project.sandrun(
        "run", "flow.yaml", "--dry-run", "-i", "topic=a b", env={"MY_TOKEN": "hunter2-hunter2"}
    ).exits(0)
    assert ran.out.index("1. look") < ran.out.index("mark 'a b'") < ran.out.index("2. ask (codex, after look)")
    assert ran.out.startswith("Looks, then asks.") and "First a look." in ran.out and "codex exec --json" in ran.out
    assert "a b: {{ nodes.look.output }} ***[secret:MY_TOKEN]" in ran.out
    assert (project.marks, project.run_folders) == ([], [])


@pytest.mark.parametrize("redirect", ["-q", "2>&1"])
def test_a_reader_that_leaves_early_ends_nothing_loudly(project, redirect):
    project.write("flow.yaml", LINES)
    ran = project.shell(f"set -o pipefail; sandrun run flow.yaml {redirect} | head -1").exits(0)
    assert (ran.out.count("\n"), ran.err, project.marks) == (1, "", ["again"])


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_an_output_that_cannot_be_written_is_no_success(project):
    project.write("flow.yaml", LINES)
    assert "No space left" in project.shell("sandrun run flow.yaml > /dev/full").exits(1).err


def test_closed_streams_do_not_spoil_the_record(project):
    project.write("flow.yaml", one_agent("echo"))
    project.shell("sandrun run flow.yaml <&- >&- 2>&-").exits(0)
    assert project.events()[-1]["status"] == "succeeded"


def test_outside_text_cannot_drive_a_terminal_or_a_ci_log(project):
    script = r"printf '::error::x\n  ::add-mask::y\r::stop-commands::z a ##[group] \033]0;t\007\033[2Jend\n' >&2; false"
    project.write("flow.yaml", {"nodes": {"a": {"run": script}}})
    shown = [
        project.sandrun("run", "flow.yaml", "-v").err,
        *(project.sandrun(each, "last").out for each in ("show", "logs")),
    ]
    for text in shown:
        assert "error::x" in text and "end" in text
        assert not any(line.lstrip().startswith("::") or "##[" in line or "\x1b" in line for line in text.splitlines())


def test_on_a_terminal_the_output_loses_its_control_sequences(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": r"printf 'a\033[2Jb'"}}})
    assert project.sandrun("run", "flow.yaml").out == "a\x1b[2Jb\n"
    screen, terminal = pty.openpty()
    project.sandrun("run", "flow.yaml", stdout=terminal).exits(0)
    assert os.read(screen, 100) == b"ab\r\n"
    os.close(screen)
    os.close(terminal)


def test_a_plain_run_imports_no_library_that_it_does_not_need(project):
    project.write("flow.yaml", {"nodes": {"a": {"run": "true"}}})
    ran = project.command(
        sys.executable, "-X", "importtime", "-m", "sandrun", "run", "flow.yaml", stdout=subprocess.DEVNULL
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.exits(0).err.splitlines()}
    assert "yaml" in imported
    assert not imported & {"jinja2", "httpx", "jsonschema", "psutil", "rich"}
    screens = {"github", "live_view", "tables", "questions", "result", "show", "html"}
    assert not imported & {f"sandrun.report.{name}" for name in screens}


@pytest.mark.parametrize(
    ("workflow", "worst"),
    [
        ("nodes: {a: {run: x, timeout: 10}, b: {http: 'http://x'}, c: {value: 1}}", "20s at worst"),
        ("nodes: {a: {run: x, timeout: 10}, b: {run: x, timeout: 30, needs: []}}", "30s at worst"),
        ("{max_parallel: 1, nodes: {a: {run: x, timeout: 10}, b: {run: x, timeout: 30, needs: []}}}", "40s at worst"),
        ("nodes: {a: {run: x, timeout: 10, for_each: [1, 2, 3, 4, 5], repeat: {max: 2, until: true}}}", "40s at worst"),
        ("nodes: {a: {run: x, timeout: 5, on_error: {then: stop, branch: {b: {run: x, timeout: 2}}}}}", "7s at worst"),
        ("nodes: {g: {timeout: 1m, nodes: {a: {run: x}}, finally: {b: {run: x, timeout: 5}}}}", "1m5s at worst"),
        ("nodes: {a: {run: x, for_each: range(3)}}", "1h at worst, counting one item for a"),
        ("nodes: {a: {run: x, timeout: none}}", "set no limit"),
    ],
)
def test_validate_prints_the_worst_case(project, workflow, worst):
    project.write("flow.yaml", workflow)
    ran = project.sandrun("validate", "flow.yaml").exits(0)
    assert worst in ran.out and ran.err == ""


def test_validate_and_run_warn_of_what_is_valid_but_unwise(project):
    workflow = """
        timeout: 30m
        nodes:
          a: {run: [bash, -c, "echo {{ env.NOT_SET }}"]}
    """
    project.write("flow.yaml", workflow)
    for ran in (project.sandrun("validate", "flow.yaml").exits(0), project.sandrun("run", "flow.yaml").exits(1)):
        for message in ("more than the workflow's timeout of 30m", "NOT_SET is not set", "as code"):
            assert message in ran.err


@pytest.mark.parametrize("cwd", ["~", "sub/..", "{{ '~' }}"])
def test_a_dry_run_names_the_folder_that_the_run_uses(project, cwd):
    project.write("sub/file", "")
    project.write("~/file", "")
    workflow = {"nodes": {"a": {"run": "pwd -P", "cwd": cwd}}}
    (planned,) = project.run(workflow, "--dry-run").exits(0).json["plan"]
    assert planned["given"]["cwd"] == project.run(workflow).exits(0).output
