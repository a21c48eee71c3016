"""`init`, `doctor`, `graph`, `schema`, help and completion."""

import re
import shutil

import pytest
import yaml
from jsonschema import Draft7Validator

from sandrun import __version__
from tests.support.project import CLIS, ROOT, SCRIPTS, WORKFLOWS

SHAPES = """
    inputs: {go: {type: boolean}}
    nodes:
      end: {agent: echo, prompt: Hi., when: "inputs.go and 'a\\"]<b>' != ''"}
      loop:
        needs: []
        repeat: {max: 2}
        nodes:
          ask: {agent: echo, prompt: Hi.}
        on_error: {then: stop, branch: {alert: {http: {method: POST, url: "http://example.invalid/private"}}}}
      each: {needs: [end, loop], for_each: [1, 2], worktree: {merge: true}, run: "true"}
    finally:
      tidy: {run: "true"}
"""


def test_the_starter_runs_at_once_as_init_says(project):
    advice = project.sandrun("init").exits(0).out
    first, real = re.findall(r"(?m)^  (sandrun .*)", advice)
    assert project.shell(first).exits(0).out.startswith("Say hello to world") and real.endswith("--agent claude")


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.name.partition(".")[0] for path in WORKFLOWS.glob("*.yaml")}))
def test_each_example_is_copied_with_its_files(project, name):
    project.sandrun("init", "my flows/it.yaml", "--template", name).exits(0)
    assert "my flows/it.test.yaml" in project.sandrun("test").exits(0).out
    text = "".join(path.read_text() for path in project.dir.rglob("*.yaml"))
    assert "workflows/" not in text and all(
        (project.dir / path).exists() for path in re.findall("'(my flows.*?)'", text)
    )


def test_a_used_file_is_copied_with_its_prompts_and_cases_and_can_be_shared(project):
    project.sandrun("init", "ci/pr.yaml", "-t", "issue-to-pr").exits(0)
    used = ["review.yaml", "review.test.yaml", "prompts/review.md", "schemas/review.json"]
    assert all((project.dir / "ci" / name).exists() for name in used)
    assert "sandrun run ci/review.yaml" in (project.dir / "ci/review.yaml").read_text()
    assert "review" not in project.sandrun("init", "ci", "-t", "backlog").exits(0).out
    assert "choose another name" in project.sandrun("init", "review.yaml", "-t", "backlog").exits(2).err


def test_init_never_overwrites_and_writes_all_or_nothing(project):
    project.write("workflow.yaml", "mine")
    project.write("prompts/review.md", "mine")
    (project.dir / "link.yaml").symlink_to("nowhere")
    before = sorted(project.dir.rglob("*"))
    for arguments in ([], ["--template", "review"], ["link.yaml"]):
        assert "would be overwritten" in project.sandrun("init", *arguments).exits(2).err
    assert "cannot be written" in project.sandrun("init", "workflow.yaml/x.yaml").exits(2).err
    assert "did you mean `review`?" in project.sandrun("init", "-t", "reveiw").exits(2).err
    assert sorted(project.dir.rglob("*")) == before and (project.dir / "workflow.yaml").read_text() == "mine"


def doctor(project, code=0, **env):
    for program in ("bash", "env", "git"):
        if not (project.bin / program).exists():
            (project.bin / program).symlink_to(shutil.which(program))
    ran = project.sandrun("doctor", env={"PATH": f"{project.bin}:{SCRIPTS}", **env}).exits(code)
    return {line.split()[0]: " ".join(line.split()[1:]) for line in ran.out.splitlines()[2:]}


def test_doctor_says_what_is_found_and_how_to_get_the_rest(project):
    project.program("claude", 'mark "$@"; echo "0.0.1 (Claude Code)"')
    project.program("git", "echo git version 2.30.1")
    project.program("opencode", "echo 3.0.0")
    (project.bin / "codex").unlink()
    found = doctor(project)
    assert re.fullmatch(
        r"untested 0.0.1 tested with (\S+);.* npm install -g @anthropic-ai/claude-code@\1", found["claude"]
    )
    assert found["codex"] == "missing npm install -g @openai/codex" and found["pi"].startswith("broken `pi --version`")
    assert found["opencode"].startswith("broken 3.0.0 sandrun cannot enforce") and "@opencode/cli@" in found["opencode"]
    assert "needs 2.38" in found["git"] and "apt install bubblewrap" in found["bwrap"] and found["bash"][:2] == "ok"
    assert project.marks == ["--version"] and not project.home.exists()


def test_doctor_knows_the_versions_that_are_tested(project):
    for cli, line in zip(CLIS, (ROOT / ".ci/agent-clis.txt").read_text().split(), strict=True):
        project.program(cli, f"echo {line.rpartition('@')[2]}")
    found = doctor(project)
    assert [found[cli].split()[0] for cli in CLIS] == ["ok"] * 6
    newer = [line.rpartition("@") for line in (ROOT / ".ci/agent-clis-node22.txt").read_text().split()]
    for cli, (package, _, version) in zip(("pi", "opencode"), newer, strict=True):
        assert found[cli].endswith(f"the current package is {package}")
        project.program(cli, f"echo {cli} v{version}")
    found = doctor(project)
    assert [found["pi"], found["opencode"]] == [f"ok {version}" for _, _, version in newer]


def test_doctor_finds_a_sandbox_that_cannot_start_and_fails_without_a_place_for_records(project):
    project.program("bwrap", '[ $1 = --version ] && echo bubblewrap 0.8.0 || { echo "no namespaces" >&2; exit 1; }')
    found = doctor(project, 1, SANDRUN_HOME="/dev/null/records")
    assert found["bwrap"].startswith("broken 0.8.0 no namespaces") and "set SANDRUN_HOME" in found["records"]


def test_graph_as_a_tree(project):
    project.write("flow.yaml", SHAPES)
    assert project.sandrun("graph", "flow.yaml").exits(0).out.splitlines() == [
        "flow",
        "├─ end  echo; when inputs.go and 'a\"]<b>' != ''",
        "├─ loop  group; starts at once; on error branch, then stop; up to 2 rounds until the completion signal",
        "│  ├─ ask  echo",
        "│  └─ on error:",
        "│     └─ alert  http POST",
        "├─ each  run; after end, loop; for each of 2 items; merged worktree",
        "└─ finally:",
        "   └─ tidy  run",
    ]


def test_graph_for_mermaid_has_the_edges_and_no_markup_of_the_authors(project):
    project.write("flow.yaml", SHAPES)
    chart = project.sandrun("graph", "flow.yaml", "--mermaid").exits(0).out
    names = dict(re.findall(r'(\w+)\["(\w+)', chart))
    edges = {(names[start], names[end]) for start, end in re.findall(r"(\w+) -.*-> (\w+)", chart)}
    assert edges == {("end", "each"), ("loop", "each"), ("loop", "alert"), ("each", "finally")}
    assert "a#34;#93;#60;b#62;" in chart


def test_the_schema_describes_every_key_and_agrees_with_validate(project):
    schema = project.sandrun("schema").exits(0).json
    Draft7Validator.check_schema(schema)
    sections = [schema, *schema["$defs"].values()]
    assert all(key["description"] for section in sections for key in section["properties"].values())
    nodes = {
        "{run: [sleep, 1], env: {A: true, B: }, timeout: 1h 30m, x-note: 1, sandbox: false, worktree: true}": True,
        "{agent: echo, model: 4.10, prompt: Hi., completion_signal: DONE, timeout: none, needs: []}": True,
        "{run: x, sandbox: {mounts: [/a, {path: /b, writable: true}]}, on_error: {fallback: null}}": True,
        "{http: {url: x, method: post, json: {a: 1}}, timeout: 2.5}": True,
        "{value: null, when: true}": True,
        "{run: x, prompt: y}": False,
        "{agent: echo}": False,
        "{run: x, retry: 3}": False,
        "{run: x, timeout: soon}": False,
        "{run: x, repeat: {until: true}}": False,
        "{run: x, repeat: {max: 10001, until: true}}": False,
        "{run: x, on_error: retry}": False,
        "{run: x, sandbox: docker}": False,
        "{run: x, cwd: }": False,
    }
    files = [project.write(f"{number}.yaml", f"nodes: {{a: {node}}}") for number, node in enumerate(nodes)]
    verdicts = project.sandrun("validate", *files).out
    for file, (node, is_valid) in zip(files, nodes.items(), strict=True):
        by_schema = Draft7Validator(schema).is_valid(yaml.safe_load(file.read_text()))
        assert (by_schema, f"{file}: valid" in verdicts) == (is_valid, is_valid), node


def test_version(project):
    assert project.sandrun("--version").exits(0).out == f"sandrun {__version__}\n"


@pytest.mark.slow
def test_bash_completes_commands_flags_agents_templates_and_runs(project):
    run_id = project.run({"nodes": {"a": {"value": 1}}}).json["run_id"]
    script = """
        eval "$(sandrun --show-completion; true)"
        offer() { COMP_WORDS=(sandrun "$@"); COMP_CWORD=$#; _sandrun_completion sandrun; echo "${COMPREPLY[*]}"; }
        offer res; offer run --keep; offer run x --agent cl; offer init -t rev; offer show ""
    """
    assert project.shell(script).exits(0).out.splitlines() == [
        "resume",
        "--keep-going",
        "claude",
        "review",
        f"last {run_id}",
    ]
