"""On GitHub Actions."""

import json
import random
import re
from dataclasses import asdict

import pytest
from markdown_it import MarkdownIt

from sandrun.errors import ErrorInfo
from sandrun.report.github import report_result
from sandrun.report.terminal import defusing
from tests.support.agents import fake_claude, one_agent

HOSTILE = (
    "ok\n::add-mask::x\r  ::stop-commands::y\n\u200b:\u200b:error::z ##[group]a 100%0A::warning::b\n"
    "````\n<img src=x> [a](http://example.invalid) @octocat\n# Title | cell"
)


@pytest.fixture
def actions(project):
    project.env |= {"GITHUB_ACTIONS": "true", "GITHUB_WORKSPACE": str(project.root)}
    project.env["GITHUB_STEP_SUMMARY"] = str(project.side / "summary.md")
    return project


def commands(text):
    """The lines that a runner would act on."""
    lines = re.split(r"[\r\n]", text.replace("\u200b", ""))
    return [line for line in lines if line.lstrip().startswith("::") or "##[" in line]


def summary(project):
    return MarkdownIt("commonmark").enable("table").render((project.side / "summary.md").read_text())


def test_a_failure_is_one_annotation_at_its_line_and_the_agents_text_stays_text(actions):
    fake_claude(actions, f"say({HOSTILE!r}); sys.stderr.write({HOSTILE!r} + os.environ['MY_TOKEN']); sys.exit(1)")
    actions.write("a,b:c/flow.yaml", "name: '`<b>x'\nnodes:\n  ok: {value: 1}\n  ask: {agent: claude, prompt: Hi.}\n")
    ran = actions.sandrun(
        "run", "a,b:c/flow.yaml", "-v", "--events", "/dev/stderr", env={"MY_TOKEN": "hunter2-hunter2"}
    ).exits(1)
    (annotation,) = commands(ran.err + ran.out)
    assert annotation.startswith("::error file=work/a%2Cb%3Ac/flow.yaml,line=4,title=ask%3A AgentError::claude exited")
    assert "100%250A" in annotation and "##[" not in annotation
    page = summary(actions)
    assert set(re.findall(r"<(\w+)", page)) == {"h3", "p", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"}
    outside_code = re.sub(r"<code.*?</code>", "", page, flags=re.DOTALL)
    assert "octocat" in page and "octocat" not in outside_code and "hunter2" not in page + ran.err
    assert re.search(r"<code>ask</code></td>\s*<td>failed", page)


@pytest.mark.parametrize("padding", [0, 1024 * 1024 - 5])
def test_the_output_cannot_command_the_runner_but_is_exact_in_a_file_and_in_json(actions, padding):
    text = "x" * padding + HOSTILE
    (actions.side / "text").write_text(text)
    actions.write("flow.yaml", {"nodes": {"a": {"run": 'cat "$SIDE/text"'}}})
    ran = actions.sandrun("run", "flow.yaml").exits(0)
    assert commands(ran.out + ran.err) == [] and "for the exact text" in ran.err
    assert ran.out.replace(" ", "") == text.replace(" ", "") + "\n"
    actions.shell("sandrun run flow.yaml > out").exits(0)
    assert (actions.dir / "out").read_bytes().decode() == text + "\n"
    ran = actions.sandrun("run", "flow.yaml", "--json").exits(0)
    assert (commands(ran.out), ran.output) == ([], text)


@pytest.mark.parametrize("noise", ["x", "\n%", "\U0001f600", "\n::"])
def test_an_annotation_is_short_and_has_the_cause_first(capfd, monkeypatch, noise):
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    message = f"claude exited with code 1:\n{noise * 30_000}the last words"
    error = ErrorInfo("AgentError", message, "a", kind="quota", reported="No credit.", hint="add some", source="f:1")
    report_result({"status": "failed", "error": asdict(error), "nodes": {}})
    (annotation,) = commands(capfd.readouterr().err)
    assert "::[quota] claude exited with code 1%0Areported: No credit.%0Ahint: add some%0A" in annotation
    assert 3000 < len(annotation.encode("utf-16-le")) / 2 < 4096 and annotation.endswith("the last words")


def test_data_as_output_keeps_its_value(actions):
    actions.write("flow.yaml", {"nodes": {"a": {"value": [HOSTILE]}}})
    ran = actions.sandrun("run", "flow.yaml").exits(0)
    assert (commands(ran.out), json.loads(ran.out)) == ([], [HOSTILE])


def test_no_way_of_cutting_a_stream_lets_a_command_through():
    chance = random.Random(1)
    for _ in range(3000):
        chunks = ["".join(chance.choices(":#[ \n\rx\u200b", k=chance.randrange(4))) for _ in range(8)]
        assert commands("".join(defusing(chunks))) == [], chunks


@pytest.mark.parametrize("command", ["run", "validate", "retry"])
def test_each_fault_of_a_file_is_annotated_once(actions, command):
    actions.write("flow.yaml", "nodes:\n  a: {run: x, tmeout: 1}\n  b: {run: x, evn: {}}\n")
    places = [line.split("::")[1] for line in commands(actions.sandrun(command, "flow.yaml").exits(2).err)]
    assert places == [f"error file=work/flow.yaml,line={line},col=15,title=WorkflowError" for line in (2, 3)]


def test_the_harness_reports_only_its_last_attempt(actions):
    fake_claude(actions, "fail('busy') if call_number == 1 else answer('Done.')")
    actions.write("flow.yaml", one_agent())
    assert commands(actions.sandrun("retry", "flow.yaml", "--backoff", "0").exits(0).err) == []
    page = summary(actions)
    assert page.count("<h3>") == 1 and "succeeded</h3>" in page and "attempt 2" in page and "$0.5000" in page


@pytest.mark.parametrize(("script", "code"), [("true", 0), ("test {{ index }} = 0", 1)])
def test_the_harness_reports_a_run_with_items(actions, script, code):
    actions.write("flow.yaml", {"nodes": {"task": {"for_each": ["login", "cart"], "run": ["bash", "-c", script]}}})
    ran = actions.sandrun("retry", "flow.yaml", "--max-retries", "0").exits(code)
    assert "2 items" in summary(actions) and summary(actions).count("<td><code>task[1: cart]") == code
    assert ran.err.count("title=task[1%3A cart]%3A CommandError") == code


def test_a_large_run_gets_a_short_summary_with_its_failure_and_an_unwritable_one_fails_nothing(actions):
    nodes = {f"n{number}": {"value": 1} for number in range(150)}
    actions.run({"nodes": {**nodes, "last": {"fail": "no"}}}).exits(1)
    assert "<td><code>last</code>" in summary(actions) and "51 more nodes" in summary(actions)
    assert "cannot be written" in actions.run(one_agent("echo"), env={"GITHUB_STEP_SUMMARY": "/"}).exits(0).err
