"""What only containers need: their exit codes, their end, and the faults of an engine."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import uuid

import psutil
import pytest

from tests.cli.test_attach import CLAUDE, leave, opened, prints
from tests.support.agents import one_agent
from tests.support.containers import ENGINE, ENGINE_NAMES, IMAGE
from tests.support.engines import containers_of, has_no_containers, kill_with_keepers
from tests.support.project import SCRIPTS, wait_for
from tests.support.repository import files_on, hook, in_worktree

pytestmark = pytest.mark.slow
STAYS = "trap 'touch tidied-$N; exit' TERM; setsid sleep 1000 & touch ready-$N; wait"


@pytest.fixture(params=ENGINE_NAMES)
def container(request):
    """A `sandbox` for each engine."""
    return request.getfixturevalue(request.param)


def staying(sandbox, count=1, script=STAYS, **keys):
    work = {"run": script, "for_each": list(range(count)), "env": {"N": "{{ item }}"}, **keys}
    return {"sandbox": sandbox, "max_parallel": count + 1, "nodes": {"work": work}}


def count(project, kind):
    return len(list(project.dir.glob(f"{kind}-*")))


def test_exit_codes_arrive_exactly(project, container):
    codes = [0, 7, 125, 126, 127, 255]
    nodes = {f"n{code}": {"run": f"echo out; echo err >&2; exit {code}", "on_error": "continue"} for code in codes}
    ran = project.run({"sandbox": container, "nodes": nodes}).exits(0)
    errors = [ran.nodes[name]["error"] for name in list(nodes)[1:]]
    assert (ran.nodes["n0"]["output"], [each["exit_code"] for each in errors]) == ("out", codes[1:])
    assert {(each["type"], each["detail"]) for each in errors} == {("CommandError", "stdout:\nout\nstderr:\nerr")}
    assert has_no_containers(project)


def test_input_arrives_whole_and_need_not_be_read(project, container):
    project.env["BIG"] = "\x10\x11" + "x" * 99_998
    stdin = "{{ env.BIG * 20 }}"
    nodes = {"reads": {"run": "wc -c", "stdin": stdin}, "ignores": {"run": "echo done", "stdin": stdin}}
    ran = project.run({"sandbox": container, "nodes": nodes}).exits(0)
    assert [ran.nodes[name]["output"] for name in nodes] == ["2000000", "done"]


def test_variables_reach_neither_a_command_line_nor_the_client(project, container):
    value = f"first '{uuid.uuid4()}' $(false)\n\"second\" \\"
    steering = dict.fromkeys(("DOCKER_HOST", "CONTAINER_HOST"), f"unix://{project.root}/nothing")
    steering |= dict.fromkeys(("CONTAINERS_CONF", "XDG_RUNTIME_DIR", "DOCKER_CONFIG"), str(project.root / "nothing"))
    script = (
        'printf %s "$VALUE" > value; touch ready; until test -e go; do sleep 0.02; done; echo "$DOCKER_HOST$http_proxy"'
    )
    node = {"run": script, "env": {"VALUE": value, **steering}}
    running = project.start_run({"sandbox": container, "nodes": {"a": node}}, env={"http_proxy": "http://127.0.0.1:9"})
    wait_for((project.dir / "ready").exists)
    (name,) = containers_of(project)
    lines = [" ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])]
    assert any(name in line for line in lines)
    assert value[7:43] not in "".join([*lines, project.command(ENGINE, "inspect", name).exits(0).out])
    (project.dir / "go").touch()
    assert project.finish(running).exits(0).output == steering["DOCKER_HOST"]
    assert (project.dir / "value").read_text() == value


def test_the_proxies_of_the_users_docker_settings_reach_no_process(project, docker):
    proxies = {f"{kind}Proxy": "http://me:Hidden1@127.0.0.1:9" for kind in ("http", "https", "ftp", "all", "no")}
    (project.side / "config.json").write_text(json.dumps({"proxies": {"default": proxies}}))
    project.env["DOCKER_CONFIG"] = str(project.side)
    assert "Hidden1" in project.command("docker", "run", "--rm", "--network=none", IMAGE, "/bin/env").out
    project.write("box/Containerfile", f"FROM {IMAGE}\nENV no_proxy=of-the-image\n")
    script = "cat /proc/[0-9]*/environ 2>/dev/null | grep -ac Hidden[1]; env | grep -i _proxy= | sort"
    sandbox = {"type": "docker", "build": "box", "network": False}
    nodes = {"a": {"run": f"set +eo pipefail; {script}", "env": {"HTTP_PROXY": "declared"}}}
    ran = project.run({"sandbox": sandbox, "nodes": nodes})
    project.sandrun("clean", "--keep", "0").exits(0)
    assert ran.exits(0).output.split() == ["0", "HTTP_PROXY=declared", "no_proxy=of-the-image"]


def test_the_user_has_a_name_where_the_engine_gives_none(project, engine):
    sandbox = {**engine, "args": ["--passwd=false"] if ENGINE == "podman" else []}
    nodes = {"a": {"run": "id -un; id -gn >/dev/null; id -u root; ! (echo >> /etc/passwd) 2>/dev/null"}}
    is_mapped_to_root = project.run({"sandbox": sandbox, "nodes": {"a": {"run": "id -u"}}}).exits(0).output == "0"
    name = "root" if is_mapped_to_root else pwd.getpwuid(os.getuid()).pw_name
    assert project.run({"sandbox": sandbox, "nodes": nodes}).exits(0).output.split() == [name, "0"]


def test_an_engine_in_a_virtual_machine_needs_only_the_project_and_the_store(project, container):
    client = f"""
        for source in $(printf '%s\\n' "$@" | grep -oP '^--mount=type=bind,source=\\K[^,]+'); do
            [[ $source == {project.dir}* || $source == {project.home}/* ]] && continue
            echo "docker: invalid mount config: bind source path does not exist: $source." >&2; exit 125
        done
        exec {shutil.which(container["type"])} "$@"
    """
    project.program(container["type"], client)
    project.run({"sandbox": container, "nodes": {"a": {"run": "true"}}}).exits(0)
    sandbox = {**container, "mounts": [str(project.side)]}
    error = project.run({"sandbox": sandbox, "nodes": {"a": {"run": "true"}}}).exits(1).error
    assert f"cannot see {project.side}. If it runs in a virtual machine" in error["hint"]


def test_odd_paths_are_mounted_and_mount_points_belong_to_the_user(project, container):
    # Podman's service mangles what the docker client sends it.
    (odd := project.side / ('a, "b"=c:d' if container["type"] == "podman" else "a b")).write_text("shown")
    mounts = [{"path": str(odd), "target": target} for target in ("in/side/file", "~/.cache/deep/file")]
    node = {"run": "touch ~/.cache/new; cat in/side/file", "sandbox": {**container, "mounts": mounts}}
    assert project.run({"nodes": {"a": node}}).exits(0).output == "shown"
    assert {path.stat().st_uid for path in project.dir.rglob("*")} == {os.getuid()}


def test_what_a_command_leaves_running_gets_its_grace(project, container):
    script = f"({STAYS}) & until test -e ready-0; do sleep 0.02; done"
    project.run(staying(container, script=script)).exits(0)
    assert count(project, "tidied") == 1 and has_no_containers(project)


@pytest.mark.parametrize("clock", ["timeout", "idle_timeout", "workflow"])
def test_none_is_left_after_a_timeout(project, container, clock):
    workflow = staying(container, script="trap '' TERM; sleep 1000")
    (workflow if clock == "workflow" else workflow["nodes"]["work"])[clock.replace("workflow", "timeout")] = "1s"
    assert "Timeout" in project.run(workflow).exits(1).error["type"]
    assert has_no_containers(project)


def test_none_is_left_when_ended_while_it_starts(project, container):
    items = {f"n{ms}": {"run": "sleep 1000", "timeout": f"{ms}ms", "on_error": "continue"} for ms in (1, 50, 120, 250)}
    assert "warning" not in project.run({"sandbox": container, "nodes": items}).exits(0).err
    assert has_no_containers(project)


def test_none_is_left_after_a_siblings_failure(project, container):
    workflow = staying(container, 2)
    workflow["nodes"]["work"]["needs"] = []
    script = "until test -e ready-0 -a -e ready-1; do sleep 0.02; done; exit 3"
    workflow["nodes"]["fails"] = {"run": script, "needs": [], "sandbox": False}
    assert project.run(workflow).exits(1).error["exit_code"] == 3
    assert count(project, "tidied") == 2 and has_no_containers(project)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_twenty_get_their_grace_and_go_with_the_runner(project, container, number):
    running = project.start_run(staying(container, 20))
    wait_for(lambda: count(project, "ready") == 20)
    assert len(containers_of(project)) == 20
    running.send_signal(number)
    assert "may be left" not in project.finish(running).err
    if number == signal.SIGKILL:
        wait_for(lambda: has_no_containers(project))
    assert count(project, "tidied") == 20 and has_no_containers(project)


@pytest.mark.parametrize("victim", ["client", "keeper"])
def test_the_death_of_its_client_or_keeper_is_the_sandboxs_fault(project, container, victim):
    running = project.start_run(staying(container))
    wait_for((project.dir / "ready-0").exists)
    below = psutil.Process(running.pid).children(recursive=True)
    client = next(each for each in below if "--sig-proxy=false" in each.cmdline())
    (client if victim == "client" else client.parent()).kill()
    assert project.finish(running).exits(1).error["type"] == "SandboxError"
    assert has_no_containers(project)


def test_a_resume_removes_what_outlived_the_keepers(project, container):
    running = project.start_run(staying(container, script=f"test -e ready-0 || {{ {STAYS}; }}", idempotent=True))
    wait_for((project.dir / "ready-0").exists)
    kill_with_keepers(running)
    assert len(containers_of(project)) == 1
    project.resume().exits(0)
    assert has_no_containers(project)


def test_each_fault_of_the_engine_names_its_cause(project, container):
    faults = {
        "has no image localhost/absent": {"run": "true", "sandbox": {**container, "image": "localhost/absent"}},
        "--no-such-option": {"run": "true", "sandbox": {**container, "args": ["--no-such-option"]}},
        f"absent is not on PATH in the image {container['image']}": {"run": ["absent"], "sandbox": container},
    }
    nodes = {f"n{number}": {**node, "on_error": "continue"} for number, node in enumerate(faults.values())}
    ran = project.run({"nodes": nodes}).exits(0)
    for cause, name in zip(faults, nodes, strict=True):
        error = ran.nodes[name]["error"]
        assert (error["type"], error["exit_code"]) == ("SandboxError", None) and cause in error["message"]
    assert has_no_containers(project)


def test_a_cli_that_the_image_lacks_refuses_the_run(project, engine):
    workflow = one_agent("claude", sandbox=engine)
    workflow["nodes"] = {"first": {"run": "mark first"}, **workflow["nodes"]}
    assert f"claude is not on PATH in the image {engine['image']}" in project.run(workflow).exits(2).err
    assert project.marks == []


def test_git_is_confined_without_bubblewrap(repo, container):
    repo.program("bwrap", "exit 1")
    hook(repo, "pre-commit", f"touch {repo.side}/escaped; test -x /usr/bin/perl && touch hooked && git add hooked")
    repo.run(in_worktree("touch made", sandbox=container)).exits(0)
    assert files_on(repo, "main") == ["hooked", "made", "tracked.txt"] and not (repo.side / "escaped").exists()
    assert "1 image" in repo.sandrun("clean", "--keep", "0").exits(0).out


def test_a_worktree_leaves_the_image_its_path(repo, engine):
    repo.write("module.py", "")
    repo.commit()
    subprocess.run([SCRIPTS / "python", "-m", "venv", "--without-pip", repo.dir / ".venv"], check=True)
    repo.write(".git/info/exclude", ".venv\n")
    env = {"VIRTUAL_ENV": f"{repo.dir}/.venv", "PATH": f"{repo.dir}/.venv/bin:{repo.env['PATH']}"}
    ran = repo.run(in_worktree('echo "$PATH$VIRTUAL_ENV"', sandbox=engine), env=env).exits(0)
    assert ran.output == "/usr/local/bin:/usr/bin:/bin"


def test_attach_opens_the_recorded_container_on_a_terminal(project, container):
    project.program("claude", CLAUDE)
    mounts = [{"path": str(project.bin), "target": "/usr/local/bin"}]
    sandbox = {**container, "mounts": mounts, "args": ["--env=FROM_ARGS=yes"]}
    project.run(one_agent("claude", prompt="one", sandbox=sandbox)).exits(0)
    project.write("flow.yaml", one_agent("claude", prompt="one"))
    terminal = opened(project, env={"PRIVATE": "private"})
    assert prints(terminal, "echo $PRIVATE $FROM_ARGS") == "yes"
    terminal.type(b"sh -c 'echo sleep$((1+1)); exec sleep 1000'\n")
    terminal.shows("sleep2")
    terminal.type(b"\x03")
    terminal.shows("^C\nagent>")
    leave(terminal, 125)
    assert has_no_containers(project)


def test_the_version_of_a_cli_is_the_images(project, engine):
    (folder := project.side / "bin").mkdir()
    project.program("opencode", "echo 0.0.1")
    (project.bin / "opencode").rename(folder / "opencode")
    project.program("opencode", "mark host")
    sandbox = {**engine, "mounts": [{"path": str(folder), "target": "/usr/local/bin"}]}
    error = project.run(one_agent("opencode", sandbox=sandbox)).exits(1).error
    assert "opencode 0.0.1" in error["message"] and project.marks == []


def test_a_missing_engine_refuses_the_run(project):
    ran = project.run(staying({"type": "podman", "image": "x"}), env={"PATH": f"{project.bin}:{SCRIPTS}"}).exits(2)
    assert "podman is not on PATH" in ran.err and "bash is not" not in ran.err


def test_an_engine_that_does_not_answer_fails_the_node_and_doctor_says_so(project):
    project.program("docker", '[ "$1" = --version ] && echo 28.0.1 || { echo Cannot connect >&2; exit 1; }')
    project.program("podman", "echo podman version 4.3.1")
    error = project.run(staying({"type": "docker", "image": "x"})).exits(1).error
    assert (error["type"], error["detail"]) == ("SandboxError", "Cannot connect")
    lines = [" ".join(line.split()) for line in project.sandrun("doctor").exits(0).out.splitlines()]
    assert {"podman ok 4.3.1", "docker broken 28.0.1 `docker info` failed: Cannot connect"} <= set(lines)


def test_doctor_reaches_both_engines(project, podman, docker):
    lines = [line.split()[:2] for line in project.sandrun("doctor").exits(0).out.splitlines()]
    assert ["podman", "ok"] in lines and ["docker", "ok"] in lines


@pytest.mark.parametrize(
    ("sandbox", "complaint"),
    [
        ("podman", "give either `image` or `build`"),
        ({"image": "x"}, "`image` is for a container"),
        ({"type": "podman", "image": "x", "network": ["example.com"]}, "cannot enforce a list"),
        ({"type": "docker", "image": "--privileged"}, "not the name of an image"),
        ({"type": "docker", "image": "{{ env.X }}"}, "not templates"),
        ({"type": "docker", "image": "x", "network": False, "args": ["--network=host"]}, "`network: false` forbids"),
        ({"type": "docker", "build": "absent"}, "there is no file"),
    ],
)
def test_bad_keys_are_refused_at_load(project, sandbox, complaint):
    assert complaint in project.run(staying(sandbox)).exits(2).err


@pytest.mark.parametrize("change", [{}, {"type": "docker"}, {"image": "other"}, {"args": ["--privileged"]}])
def test_a_used_file_may_narrow_a_container_but_not_replace_it(project, change):
    outer = {"type": "podman", "image": "x"}
    project.write("inner.yaml", staying({**outer, "network": False, **change}) | {"max_parallel": 8})
    project.write("flow.yaml", {"max_parallel": 8, "sandbox": outer, "nodes": {"a": {"uses": "inner.yaml"}}})
    ran = project.sandrun("validate", "flow.yaml").exits(2 if change else 0)
    assert all(f"would change the `{key}` of" in ran.err for key in change)
