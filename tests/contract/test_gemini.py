"""What is particular to the real gemini."""

import json

import pytest

from tests.support import model_apis
from tests.support.agents import one_agent
from tests.support.real_clis import RealCli

DONE = {"text": "done"}


@pytest.fixture
def cli(repo):
    return RealCli(repo, "gemini")


def ending_with(reason, text="Back up, and then nev"):
    events = list(model_apis.gemini(0, "mock", text, None))
    events[-1]["candidates"][0]["finishReason"] = reason
    return {"events": events if reason else events[:-1]}


def test_a_cut_answer_fails_and_the_recording_is_removed(cli):
    error = cli.run([ending_with("MAX_TOKENS")], one_agent()).exits(1).error
    assert error["kind"] == "incomplete" and "MAX_TOKENS" in error["message"]
    assert not list(cli.home.glob(".gemini/tmp/*.jsonl"))


def test_a_broken_response_is_no_part_of_the_answer_and_a_failed_mcp_server_is_warned_of(cli):
    file = cli.home / ".gemini/settings.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "mcpServers": {"tracker": {"command": "false"}}}))
    ran = cli.run([ending_with(None), DONE], one_agent()).exits(0)
    assert ran.output == "done" and "MCP server" in ran.err


@pytest.mark.parametrize("seconds", [20, 3 * 3600])
def test_a_spent_window_gives_its_reset(cli, seconds):
    error = cli.run([{"fault": "usage_limit", "resets_in": seconds}], one_agent(stall_timeout="5s")).exits(1).error
    assert error["kind"] == "rate_limit" and len(cli.requests) == 1
    assert -1.1 < error["retry_at"] - cli.answers[0][0] - seconds < 5


@pytest.mark.parametrize("permissions", ["read-only", "edit"])
def test_allow_lets_its_commands_run_and_no_others(cli, repo, permissions):
    repo.program("mkdirs", "touch no-longer-name")
    refused = [
        "touch no-plain",
        "mkdir a && touch no-and",
        "mkdir b; touch no-semicolon",
        "mkdir c | touch no-pipe",
        "mkdir d \ntouch no-newline",
        "mkdir e$(touch no-substitution)",
        "mkdir f > no-redirection",
        'mkdir"s"',
        "touch no-dot",
        "touch yesterday",
    ]
    turns = [*map(cli.shell_turn, ["mkdir -p made/deep", "touch yes also", *refused]), DONE]
    allow = ["mkdir", "touch yes", "touch no.dot"]
    ran = cli.run(turns, one_agent(permissions=permissions, allow=allow, on_denied="warn")).exits(0)
    assert (repo.dir / "made/deep").is_dir() and (repo.dir / "also").exists()
    assert [*repo.dir.glob("no-*"), *repo.dir.glob("yesterday")] == []
    assert "was denied run_shell_command" in ran.err


@pytest.mark.usefixtures("bubblewrap")
def test_a_filtered_answer_fails_in_the_sandbox_too(cli):
    assert cli.run([ending_with("SAFETY")], one_agent(sandbox=True)).exits(1).error["kind"] == "incomplete"


@pytest.mark.slow
def test_a_worktree_of_a_trusted_checkout_is_refused_until_it_is_trusted_too(cli):
    file = cli.home / ".gemini/settings.json"
    settings = json.loads(file.read_text())
    del settings["security"]["folderTrust"]
    file.write_text(json.dumps(settings))

    def run(trusted, **keys):
        file.with_name("trustedFolders.json").write_text(json.dumps({str(trusted): "TRUST_FOLDER"}))
        return cli.run([cli.write_turn("made", "new"), DONE], one_agent("gemini", worktree=True, **keys))

    assert "not running in a trusted directory" in run(cli.project.dir).exits(1).error["message"]
    for ran in (run(cli.project.dir, args=["--skip-trust"]), run(cli.project.home / "worktrees")):
        assert cli.project.git("show", f"sandrun/{ran.exits(0).json['run_id']}/ask:made") == "new\n"
