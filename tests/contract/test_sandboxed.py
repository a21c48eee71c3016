"""The real CLIs in the sandbox."""

import json

import pytest

from tests.support.agents import one_agent
from tests.support.containers import AGENTS_IMAGE
from tests.support.real_clis import DUMMY_KEY, URL, CliInImage
from tests.support.repository import files_on

LOGIN = "key-from-the-login-file"


def files_in(home):
    """All but the lock that Podman itself makes."""
    return sorted(path for path in home.rglob("*") if not path.is_relative_to(home / ".config/cni"))


def log_in(cli):
    """Moves the key from the environment to where the CLI's own login keeps it."""
    cli.env = {name: value for name, value in cli.env.items() if value != DUMMY_KEY}
    if cli.name == "claude":
        tokens = {"accessToken": LOGIN, "expiresAt": 2**42, "scopes": ["user:inference"]}
        files = {".claude/.credentials.json": json.dumps({"claudeAiOauth": tokens}), ".claude.json": "{}"}
    elif cli.name == "codex":
        config = (cli.home / ".codex/config.toml").read_text()
        files = {
            ".codex/config.toml": config.replace('env_key = "MOCK_API_KEY"', "requires_openai_auth = true"),
            ".codex/auth.json": json.dumps({"OPENAI_API_KEY": LOGIN}),
        }
    elif cli.name == "pi":
        files = {".pi/agent/auth.json": json.dumps({"mock": {"type": "api_key", "key": LOGIN}})}
    elif cli.release == "opencode-2":  # Its own logins lie among its sessions, which the sandbox hides.
        config = (cli.home / ".config/opencode/opencode.json").read_text()
        files = {".config/opencode/opencode.json": config.replace(DUMMY_KEY, "{env:OPENCODE_API_KEY}")}
        cli.env["OPENCODE_API_KEY"] = LOGIN
    elif cli.name == "opencode":
        config = json.loads((cli.home / ".config/opencode/opencode.json").read_text())
        config["provider"]["mock"]["options"] = {"baseURL": f"{URL}/v1"}
        files = {
            ".config/opencode/opencode.json": json.dumps(config),
            ".local/share/opencode/auth.json": json.dumps({"mock": {"type": "api", "key": LOGIN}}),
        }
    elif cli.name == "gemini":
        files = {".gemini/.env": f"GEMINI_API_KEY={LOGIN}\n"}
    else:
        files, cli.env["COPILOT_PROVIDER_API_KEY"] = {}, LOGIN  # Its own login needs GitHub.
    for name, text in files.items():
        (cli.home / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.home / name).write_text(text)


def test_it_finds_its_login_runs_a_tool_and_continues_its_session(cli, repo, bubblewrap):
    check_login_tool_and_session(cli, repo, bubblewrap)


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_so_does_one_that_an_image_supplies(repo, podman, name):
    check_login_tool_and_session(CliInImage(repo, name), repo, {**podman, "image": AGENTS_IMAGE})


def check_login_tool_and_session(cli, repo, sandbox):
    log_in(cli)
    (cli.home / "notes").write_text("PRIVATE-NOTES")
    before = files_in(cli.home)
    rights = {"args": ["--allowedTools=Bash"]} if cli.name == "claude" else {"permissions": "full"}
    nodes = {
        "first": {"prompt": "question-one", **rights},
        "second": {"prompt": "question-two", "session": {"continue": "first"}},
        "third": {"prompt": "question-three", "session": {"continue" if cli.name == "copilot" else "fork": "second"}},
    }
    script = f"cat {cli.home}/notes; echo hi > made.txt; git add made.txt; git commit -qm by-the-agent"
    turns = [cli.shell_turn(script), {"text": "answer-one"}, {"text": "answer-two"}]
    ran = cli.run(turns, {"sandbox": sandbox, "worktree": {"merge": True}, "nodes": nodes}).exits(0)

    assert (files_on(repo, "main"), repo.git("log", "-1", "--format=%s")) == (
        ["made.txt", "tracked.txt"],
        "by-the-agent\n",
    )
    assert all(said in cli.requests[-1] for said in ("question-one", "answer-one", "question-two", "question-three"))
    assert ran.nodes["first"]["session_id"] == ran.nodes["second"]["session_id"]
    assert ran.json["usage"]["input_tokens"] == 400
    assert cli.keys and all(LOGIN in key for key in cli.keys)
    assert "PRIVATE-NOTES" not in "".join(cli.requests)
    assert files_in(cli.home) == before
    assert LOGIN not in repo.everything_recorded()


@pytest.mark.parametrize("cli", ["codex"], indirect=True)
def test_codexs_own_sandbox_runs_commands_inside_ours(cli, repo, bubblewrap):
    workflow = {"sandbox": True, "worktree": {"merge": True}, "env": {"MOCK_API_KEY": DUMMY_KEY}, **one_agent()}
    cli.run([cli.shell_turn("echo hi > made.txt"), {"text": "Done."}], workflow).exits(0)
    assert (repo.dir / "made.txt").read_text() == "hi\n"


def test_edit_mode_writes_a_file(cli, repo, bubblewrap):
    check_edit_mode(cli, repo, True)


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_edit_mode_writes_a_file_in_a_container(repo, podman, name):
    check_edit_mode(CliInImage(repo, name), repo, {**podman, "image": AGENTS_IMAGE})


def check_edit_mode(cli, repo, sandbox):
    workflow = {"sandbox": sandbox, "env": {"MOCK_API_KEY": DUMMY_KEY}, "nodes": {"ask": {"prompt": "Do it."}}}
    cli.run([cli.write_turn(repo.dir / "made.txt", "hi"), {"text": "Done."}], workflow).exits(0)
    assert (repo.dir / "made.txt").read_text() == "hi\n"


@pytest.mark.parametrize("is_sure_to_run", [True, False])
def test_codex_is_refused_before_any_call_where_the_engine_forbids_its_own_sandbox(repo, podman, is_sure_to_run):
    new_user_namespace = 0x10000000
    flag = {"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": new_user_namespace, "valueTwo": new_user_namespace}
    as_docker = [{"names": ["clone", "unshare"], "action": "SCMP_ACT_ERRNO", "args": [flag]}]
    (profile := repo.side / "seccomp.json").write_text(
        json.dumps({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": as_docker})
    )
    cli = CliInImage(repo, "codex")
    sandbox = {**podman, "image": AGENTS_IMAGE, "args": [f"--security-opt=seccomp={profile}"]}
    node = {"prompt": "Do it."} if is_sure_to_run else {"prompt": "Do it.", "when": "true"}
    workflow = {"sandbox": sandbox, "env": {"MOCK_API_KEY": DUMMY_KEY}, "nodes": {"ask": node}}
    turns = [cli.write_turn(repo.dir / "made.txt", "hi"), {"text": "Done."}]
    ran = cli.run(turns, workflow).exits(2 if is_sure_to_run else 1)
    assert "set `permissions: full`" in ran.err and cli.requests == []

    node["permissions"] = "full"
    cli.run(turns, workflow).exits(0)
    assert (repo.dir / "made.txt").read_text() == "hi\n"
