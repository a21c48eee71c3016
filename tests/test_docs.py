"""The manual tells the truth: its examples are valid, its recipes run, and its reference is whole."""

import json
import re
import shutil

import pytest
import yaml
from jsonschema import Draft7Validator

from sandrun import errors
from sandrun.records.journal import EVENT_NAMES
from tests.support.agents import calls, fake_claude
from tests.support.moving import elsewhere, publish
from tests.support.project import ROOT, WORKFLOWS

PAGES = {path: path.read_text() for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md"))}
NO_WORKFLOWS = ("- name:", "# .github/", "apiVersion:", "# .sandrun/", "cases:")


def page(name):
    return PAGES[ROOT / "docs" / f"{name}.md"]


def blocks(text, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```$", text)


def in_code(*names):
    """The words that these pages have as inline code."""
    prose = re.sub(r"(?ms)^```.*?^```$", "", "\n".join(map(page, names)))
    return set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", prose))))


def recipe(language, start, name="ci"):
    (found,) = [block for block in blocks(page(name), language) if block.startswith(start)]
    return found


def needs(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; .ci/run installs it")


def test_every_example_and_shipped_workflow_is_valid_and_fits_the_schema(project):
    examples = [
        project.write(f"{path.stem}-{number}.yaml", block)
        for path, text in PAGES.items()
        for number, block in enumerate(blocks(text, "ya?ml"))
        if not block.startswith(NO_WORKFLOWS)
    ]
    assert len(examples) > 10
    project.write("check.yaml", recipe("yaml", "# check.yaml", "workflow-files"))
    project.write("container/Containerfile", (WORKFLOWS / "container/Containerfile").read_text())
    project.sandrun("validate", *examples).exits(0)
    validator = Draft7Validator(project.sandrun("schema").json)
    for file in {*examples, *WORKFLOWS.glob("*.yaml")} - {*WORKFLOWS.glob("*.test.yaml")}:
        assert validator.is_valid(yaml.safe_load(file.read_text())), file


def test_the_settings_example_reaches_a_workflow(project):
    project.write(".sandrun/settings.yaml", recipe("yaml", "# .sandrun/", "workflow-files"))
    (node,) = project.run("nodes: {a: {prompt: x}}", "--dry-run").exits(0).json["plan"]
    assert node["kind"] == "claude" and "model sonnet, from .sandrun/settings.yaml:2" in node["given"]["settings"]


def test_the_reference_has_every_key(project):
    homes = {
        "providers": ("AgentNode", "Defaults", "DeclaredProvider", "SessionSource", "Budget"),
        "failures": ("Rescue", "ProviderLimits"),
        "checks": ("Repeat", "Expect"),
        "worktrees": ("WorktreeSettings",),
        "isolation": ("SandboxSettings", "MountSettings"),
    }
    schema = project.sandrun("schema").json
    for name, section in {"Workflow": schema, **schema["$defs"]}.items():
        pages = [home for home, sections in homes.items() if name in sections] or ["workflow-files"]
        pages += ["workflow-files"] * (pages == ["providers"])
        assert set(section["properties"]) - in_code(*pages) == set(), name


def test_the_reference_has_every_command_and_flag_and_each_help_has_an_example(project):
    overview = project.sandrun("--help").exits(0).out
    commands = re.findall(r"(?m)^  (\w+)", overview.partition("Commands:")[2])
    helps = [project.sandrun(command, "--help").exits(0).out for command in commands]
    assert len(commands) > 10 and all("Example" in text for text in helps)
    options = "\n".join(text.partition("Options:")[2] for text in (overview, *helps))
    flags = {flag for names in re.findall(r"(?m)^  (-[\w, -]+)", options) for flag in re.findall(r"-[\w-]+", names)}
    assert "--stall-timeout" in flags and {*commands, *flags} - {"-h"} - in_code("command-line") == set()


def test_the_reference_has_every_error_and_event_type():
    kinds = {kind.__name__ for base in (errors.Failure, errors.Refusal) for kind in base.__subclasses__()}
    assert kinds & set(vars(errors)) - in_code("failures") == set()
    assert set(EVENT_NAMES.values()) - in_code("records") == set()


def test_every_link_leads_somewhere():
    for path, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            assert target.exists(), (path, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in ("", *anchors), (path, file, anchor)


@pytest.fixture
def fixing(repo):
    """The recipes' workflow, with an agent that fails its first try at each even issue."""
    repo.write("fix.yaml", recipe("yaml", "inputs:"))
    repo.program("gh", """echo '{"title": "It breaks", "body": "Marker-'$3'"}'""")
    repo.program("pytest", "! switch red")
    script = """
        issue = prompt.partition("Marker-")[2].split()[0]
        if int(issue) % 2 == 0 and not os.path.exists("begun"):
            open("begun", "w").close()
            fail("busy")
        switch("idle") or open("fix", "w").write(issue + os.environ["GH_TOKEN"])
        answer("I give up." if switch("stuck") else f"Fixed {issue}\\n<promise>COMPLETE</promise>")
    """
    fake_claude(repo, script)
    return repo


@pytest.mark.slow
def test_the_shell_loop(fixing):
    ran = fixing.shell(recipe("sh", "until")).exits(0)
    assert ran.out.startswith("Fixed 42\n") and ran.err.count("sandrun wait: waiting") == 1
    fixing.edit("prompt", "promt", "fix.yaml")
    assert "sandrun wait" not in fixing.shell(recipe("sh", "until")).exits(1).err


@pytest.mark.parametrize(
    ("trouble", "error"), [("stuck", "RepeatLimitError"), ("red", "RepeatLimitError"), ("idle", "ExpectationError")]
)
def test_the_recipes_fail_if_the_agent_gives_up_breaks_the_tests_or_changes_nothing(fixing, trouble, error):
    fixing.flip(trouble)
    assert fixing.sandrun("run", "fix.yaml", "-i", "issue=7", "--json").exits(1).error["type"] == error


@pytest.mark.slow
def test_gnu_parallel_runs_every_input_and_then_resumes_only_the_failures(fixing):
    needs("parallel")
    fixing.write("issues.txt", "".join(f"{issue}\n" for issue in range(1, 7)))
    assert fixing.shell(recipe("sh", "parallel")).code == 3
    fixing.shell(recipe("sh", "parallel")).exits(0)
    results = [json.loads((fixing.dir / f"result-{issue}.json").read_text()) for issue in range(1, 7)]
    endings = [(each["output"].splitlines()[0], each["attempt"]) for each in results]
    assert endings == [(f"Fixed {n}", 2 - n % 2) for n in range(1, 7)]
    assert (len(calls(fixing)), fixing.git("show", "fix/4:fix")) == (9, "4")


def actions_step(runner, name, issue):
    """One folder stands for every runner's temporary folder, as the cache carries the export from one to the next."""
    steps = yaml.safe_load(recipe("yaml", "# .github/"))["jobs"]["fix"]["steps"]
    (script,) = [step["run"] for step in steps if step.get("name") == name]
    env = {"ISSUE": str(issue), "GH_TOKEN": "the-jobs-token", "RUNNER_TEMP": str(runner.side)}
    return runner.shell(f"set -e; {script}", env=env)


@pytest.mark.slow
def test_an_actions_job_that_is_run_again_on_a_fresh_clone_resumes(fixing):
    needs("jq")
    fixing.program("pytest", "true")
    fake_claude(
        fixing,
        """
        open("fix", "a").write(str(call_number))
        switch("paid") or fail("Credit balance is too low", 402)
        answer("<promise>COMPLETE</promise>")
        """,
    )
    fixing.commit()
    publish(fixing)
    actions_step(fixing, "Run", 7).exits(1)
    actions_step(fixing, "Export", 7).exits(0)
    fixing.flip("paid")
    fixing.program("gh", 'test "$1" = auth')  # Reading the issue again would fail.
    second = elsewhere(fixing, "--depth=1", name="second")
    for name in ("Import", "Run", "Export"):  # Its push fails.
        actions_step(second, name, 7).exits(0)
    third = elsewhere(fixing, "--depth=1", name="third")
    for name in ("Import", "Run", "Push"):
        actions_step(third, name, 7).exits(0)
    assert (fixing.git("-C", fixing.side / "origin", "show", "fix/7:fix"), len(calls(fixing))) == ("12", 2)


@pytest.mark.slow
def test_the_actions_matrix_passes_actionlint_and_keeps_a_record_that_opens_elsewhere(fixing):
    needs("actionlint")
    text = recipe("yaml", "# .github/")
    fixing.command("actionlint", fixing.write(".github/workflows/fix.yml", text)).exits(0)
    publish(fixing)
    for name in ("Import", "Run", "Push"):
        actions_step(fixing, name, 7).exits(0)
    assert fixing.git("show", "origin/fix/7:fix") == "7"
    shutil.copytree(fixing.home / "runs", fixing.side / "download/runs")
    assert "Fixed 7" in fixing.sandrun("show", "last", env={"SANDRUN_HOME": str(fixing.side / "download")}).exits(0).out


@pytest.mark.slow
def test_the_kubernetes_pod_exits_as_its_failure_policy_expects(fixing):
    job = yaml.safe_load(recipe("yaml", "apiVersion:"))["spec"]
    (container,) = job["template"]["spec"]["containers"]
    fixing.write("issues/0", "42\n")
    codes = [fixing.command(*container["command"], env={"JOB_COMPLETION_INDEX": index}).code for index in "001"]
    assert codes == [1, 0, *job["podFailurePolicy"]["rules"][1]["onExitCodes"]["values"]]
