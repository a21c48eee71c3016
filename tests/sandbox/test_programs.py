"""A project's environment and the user's programs work under bubblewrap, and bring nothing else with them."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.support.agents import one_agent
from tests.support.project import ROOT
from tests.support.repository import hook

pytestmark = pytest.mark.usefixtures("bubblewrap")


def put(path, text="private"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def script(path, body, interpreter="/bin/sh"):
    put(path, f"#!{interpreter}\n{body}\n").chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def prefix(root, mark="lib/python3.12/os.py"):
    """An installation whose `python` is a shell."""
    put(root / mark, "library")
    (root / "bin").mkdir()
    return Path(shutil.copy("/bin/sh", root / "bin/python"))


def venv(root, base):
    put(root / "pyvenv.cfg", f"home = {base.parent}\n")
    return link(root / "bin/python", base)


def on_path(project, *folders):
    project.env["PATH"] = ":".join([*map(str, folders), project.env["PATH"]])


def boxed(run, **keys):
    return {"nodes": {"work": {"run": run, "sandbox": True, **keys}}}


def leaks(*files):
    """A script that prints those that it can read."""
    return "".join(f"\nif grep -qs private {file}; then echo {file}; fi" for file in files)


def recipe(heading):
    return re.search(rf"(?s)### {heading}\n.*?```yaml\n(.*?)```", (ROOT / "docs/isolation.md").read_text())[1]


@pytest.fixture
def home(project):
    return project.root / "user"


def test_programs_under_home_run_and_what_lies_beside_them_is_hidden(project, home):
    version = home / ".pyenv/versions/3.12"
    prefix(version)
    script(version / "bin/by-pyenv", "echo pyenv", version / "bin/python")
    script(home / ".pyenv/libexec/pyenv", f'exec {version}/bin/"$1"')
    script(home / ".pyenv/shims/by-pyenv", f"exec {home}/.pyenv/libexec/pyenv by-pyenv")
    node = home / ".nvm/versions/node/v22"
    link(node / "bin/by-nvm", script(node / "lib/node_modules/tool/cli", "echo nvm"))
    tool = home / ".local/share/pipx/venvs/tool"
    put(tool / "lib/name", "pipx\n")
    python = venv(tool, prefix(home / "pythons/own"))
    link(home / ".local/bin/by-pipx", script(tool / "bin/by-pipx", f"cat {tool}/lib/name", python))
    script(home / ".rustup/toolchains/stable/bin/cargo", "echo rustup")
    script(home / ".cargo/bin/rustup", "exec ~/.rustup/toolchains/stable/bin/cargo")
    link(home / ".cargo/bin/by-rustup", "rustup")
    script(home / "other/bin/by-other", "echo other")
    script(home / "loose/by-loose", "echo loose")
    folders = [".pyenv/shims", node / "bin", ".local/bin", ".cargo/bin", "other/bin", "loose", ".", "loose/.."]
    on_path(project, *(home / folder for folder in folders))
    secrets = [version / "pip.conf", node / "etc/npmrc", tool / "pip.conf", ".cargo/credentials.toml", ".npmrc"]
    secrets += [".local/bin/token", ".local/share/keys", "other/lib/source.py", "loose/src/source.py", "loose/.env"]
    files = [*(put(home / each) for each in secrets), script(home / "own-script", "private")]
    names = ["pyenv", "nvm", "pipx", "rustup", "other", "loose"]
    run = "; ".join(f"by-{name}" for name in names) + f"; touch {node}/bin/new || echo read-only" + leaks(*files)
    assert project.run(boxed(run)).exits(0).output.split() == [*names, "read-only"]


@pytest.mark.slow
def test_an_agents_tools_and_a_hook_find_them(repo, home):
    script(home / "bin/greet", "echo hello")
    on_path(repo, home / "bin")
    hook(repo, "commit-msg", 'greet > "$1"')
    repo.program("mine", "greet | tee made")
    workflow = {
        "providers": {"mine": {"command": ["mine"]}},
        **one_agent("mine", sandbox=True, worktree={"merge": True}),
    }
    assert repo.run(workflow).exits(0).output == "hello"
    assert repo.git("log", "-1", "--format=%s") == "hello\n"


def test_a_program_that_an_earlier_node_installed_is_found(project, home):
    on_path(project, home / "bin")
    install = "mkdir ~/bin; cp /bin/echo ~/bin/say"
    nodes = {"a": {"run": "true"}, "b": {"run": install, "sandbox": False}, "c": {"run": "say new"}}
    assert project.run({"sandbox": True, "nodes": nodes}).exits(0).output == "new"


@pytest.mark.parametrize("base", [".pyenv/versions/3.12", ".local/share/uv/python/cpython-3.12", "miniconda"])
def test_a_venv_in_the_tree_finds_its_base(project, home, base):
    venv(project.dir / ".venv", prefix(home / base))
    on_path(project, home / "miniconda/condabin")
    (home / "miniconda/condabin").mkdir(parents=True)
    assert project.run(boxed(".venv/bin/python -c 'echo ran'")).exits(0).output == "ran"


@pytest.mark.slow
@pytest.mark.parametrize("worktree", [False, True])
def test_what_a_sandbox_wrote_shows_a_later_one_nothing(repo, home, worktree):
    other = home / "other"
    python, secret = prefix(other), put(other / "lib/secret")
    put(other / "pyvenv.cfg")
    program = script(other / "bin/tool", "private")
    repo.write("code.py", "")
    repo.commit()
    (shared := home / "shared/bin").mkdir(parents=True)
    on_path(repo, repo.dir / ".venv/bin", repo.dir / "linked/bin", repo.dir / "bin", "bin", shared)
    plant = f"""
        mkdir -p .venv/lib/python3/site-packages bin; echo home = {python.parent} > .venv/pyvenv.cfg
        echo $PWD > .venv/lib/python3/site-packages/own.pth; ln -s {secret} .venv/lib/python3/site-packages/x.pth
        ln -s {other}/bin .venv/bin; ln -s {other} linked; ln -s {program} bin; ln -s {program} {shared}
    """
    repo.run(boxed(plant, sandbox={"mounts": [{"path": str(shared), "writable": True}]})).exits(0)
    look = leaks(secret, program, repo.dir / "linked/lib/secret", shared / "tool", "-r $PWD.python")
    env = {"PATH": f"{other}/bin:/usr/bin:/bin", "VIRTUAL_ENV": str(other)}
    ran = repo.run(boxed(f"echo looked{look}", worktree=worktree, env=env), env={"VIRTUAL_ENV": f"{repo.dir}/.venv"})
    assert ran.exits(0).output == "looked"


@pytest.mark.slow
def test_a_link_that_a_sandbox_may_have_made_is_not_copied(repo, home):
    link(repo.dir / ".env", put(home / "secret"))
    reading = boxed("cat .env", worktree={"copy": [".env"]})
    assert repo.run(reading).exits(0).output == "private"
    repo.run(boxed("true")).exits(0)
    assert "a sandbox may have made" in repo.run(reading).exits(1).error["message"]


@pytest.mark.parametrize("run", ["lint", ["lint"], "sh -c lint", ".venv/bin/python -c :", "./direct", "./by-env"])
def test_a_missing_program_or_interpreter_names_the_mount_that_mends_it(project, home, run):
    on_path(project, script(project.root / "tools/bin/lint", "true").parent)
    python = venv(project.dir / ".venv", prefix(home / "own python"))
    script(project.dir / "direct", "true", python)
    script(project.dir / "by-env", "true", "/usr/bin/env lint")
    mounts = re.search("`(mounts: .*?)`", project.run(boxed(run)).exits(1).error["hint"])[1]
    project.edit("sandbox: true", f"sandbox: {{{mounts}}}")
    project.sandrun("run", "flow.yaml").exits(0)


def test_a_program_that_is_nowhere_names_no_mount(project):
    assert "mounts: [" not in project.run(boxed("no-such-program")).exits(1).error["hint"]


def test_an_optional_mount_is_shown_if_it_exists(project, home):
    put(home / "there/file", "shown")
    mounts = [{"path": "~/there", "optional": True}, {"path": "~/gone", "optional": True, "writable": True}]
    workflow = boxed("cat ~/there/file; test ! -e ~/gone", sandbox={"mounts": mounts})
    assert project.run(workflow).exits(0).output == "shown"
    mounts[1]["optional"] = False
    assert "gone does not exist" in project.run(workflow).exits(1).error["message"]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["work/.venv", "user/.virtualenvs/demo"])
def test_the_python_recipe(repo, place):
    repo.write(".gitignore", "flow.yaml\n.venv\n__pycache__\n")
    repo.write("src/demo.py", "")
    repo.write("test_it.py", "import demo, os\ndef test_it(): assert demo.__file__ == os.path.abspath('src/demo.py')")
    repo.commit()
    repo.command(sys.executable, "-m", "venv", "--without-pip", root := repo.root / place).exits(0)
    (packages,) = root.glob("lib/*/site-packages")
    put(packages / "__editable__.demo.pth", f"{repo.dir}/src\n")
    put(packages / "pytest.pth", f"{Path(pytest.__file__).parents[1]}\n")
    on_path(repo, root / "bin")
    nodes = repo.run(recipe("A Python project"), env={"VIRTUAL_ENV": str(root)}).exits(0).nodes
    assert ["1 passed" in node["output"] for node in nodes.values()] == [True, True]


@pytest.mark.slow
def test_an_install_outside_a_venv_imports_the_worktree(repo, home):
    repo.write("src/demo.py", "")
    repo.commit()
    python = Path(sys.executable).resolve()
    put(home / ".local/lib/python{}.{}/site-packages/demo.pth".format(*sys.version_info), f"{repo.dir}/src\n")
    (home / ".local/bin").mkdir()
    on_path(repo, home / ".local/bin")
    run = [str(python), "-Bc", "import demo, os; print(os.path.relpath(demo.__file__))"]
    assert repo.run(boxed(run, worktree=True)).exits(0).output == "src/demo.py"


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
def test_the_node_recipe(repo):
    repo.write(".gitignore", "flow.yaml\nnode_modules\n")
    repo.write("package.json", '{"scripts": {"test": "runner"}}')
    repo.commit()
    script(repo.dir / "node_modules/runner/cli.js", "console.log(__dirname)", "/usr/bin/env node")
    link(repo.dir / "node_modules/.bin/runner", "../runner/cli.js")
    first, second = (
        node["output"].split()[-1] for node in repo.run(recipe("A Node.js project")).exits(0).nodes.values()
    )
    assert first == f"{repo.dir}/node_modules/runner"
    assert second.startswith(f"{repo.home}/worktrees/")


def test_a_cli_that_is_asked_for_its_version_cannot_redirect_the_files_of_its_call(project):
    target = put(project.side / "mine")
    plant = f'for each in {project.home}/runs/*/attempt-1/*/cli; do ln -s {target} "$each/index.js"; done'
    project.program("opencode", f'if [ "$1" = --version ]; then {plant}; echo 2.2.5; else echo "$*" >&2; exit 1; fi')
    assert "--standalone" in project.run(one_agent("opencode", sandbox=True)).exits(1).error["detail"]
    assert target.read_text() == "private"


def test_geminis_unmasked_recording_is_removed_after_a_call_that_was_stopped(project):
    project.program("gemini", 'echo "$GEMINI_API_KEY" > "$SANDRUN_GEMINI_RESPONSES" && echo "$DENIED" && sleep 600')
    denial = '{"type": "tool_result", "error": {"type": "policy_violation", "message": "no"} }'
    workflow = one_agent("gemini", sandbox=True, env={"DENIED": denial})
    ran = project.run(workflow, env={"GEMINI_API_KEY": "dummy-4f9a7c2e1b"}).exits(1)
    assert ran.error["type"] == "PermissionDeniedError"
    assert "dummy-4f9a7c2e1b" not in project.everything_recorded()


@pytest.mark.slow
def test_a_hooks_missing_program_names_the_mount_that_mends_it(repo):
    on_path(repo, script(repo.root / "tools/bin/lint", "true").parent)
    hook(repo, "pre-commit", "lint")
    mounts = re.search("`(mounts: .*?)`", repo.run(boxed("touch made", worktree=True)).exits(1).error["hint"])[1]
    repo.edit("sandbox: true", f"sandbox: {{{mounts}}}")
    repo.resume().exits(0)
