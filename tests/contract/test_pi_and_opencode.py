"""What is particular to pi and opencode, in each of their two packages."""

import json
import sys
import time

import pytest

from tests.support.agents import one_agent
from tests.support.model_apis import chat

DONE = {"text": "Done."}
PI, OPENCODE = ("pi", "pi-1"), ("opencode", "opencode-2")


def only(*releases):
    return pytest.mark.parametrize("cli", releases, indirect=True)


def change_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))


def last_usage(repo):
    return [event["usage"] for event in repo.events() if event["type"] == "usage_reported"][-1]


def answer(text, finish_reason="stop", input_tokens=100, tool=None):
    events = list(chat(0, "one", text, tool))
    events[-2]["choices"][0]["finish_reason"] = finish_reason
    events[-2]["usage"].update(prompt_tokens=input_tokens, total_tokens=input_tokens + 20)
    return {"events": events}


@only(*OPENCODE)
def test_allow_runs_its_commands_and_nothing_chained_to_them(cli, repo):
    repo.program("check", 'echo "$*" >> "$SIDE/checked"')
    repo.program("check-more", "touch by-prefix")
    refused = [
        "check-more",
        "check; touch chained",
        "check | tee piped",
        "check $(touch substituted)",
    ]
    permissions = "read-only" if cli.release == "opencode-2" else "edit"
    if permissions == "read-only":
        refused += ["check > redirected 2>&1", "(check) > grouped", "> bare"]
    turns = [*map(cli.shell_turn, ["check", "check -x 'a b' 2>&1", *refused]), DONE]
    ran = cli.run(turns, one_agent(permissions=permissions, allow=["check"], on_denied="warn")).exits(0)
    assert (repo.side / "checked").read_text() == "\n-x a b\n"
    assert repo.git("status", "--porcelain") == "" and "was denied" in ran.err


@only(*OPENCODE)
def test_the_users_own_rules_do_not_widen_the_mode(cli, repo):
    generous = {"bash": {"*": "ask", "touch *": "allow"}, "edit": "allow", "*": "allow"}
    change_json(
        cli.home / ".config/opencode/opencode.json",
        lambda config: config.update(permission=generous, agent={"build": {"permission": generous}}),
    )
    turns = [cli.shell_turn("touch by-shell"), cli.write_turn(repo.dir / "made.txt", "hi"), DONE]
    allow = {"allow": ["true"]} if cli.release == "opencode-2" else {}
    ran = cli.run(turns, one_agent(permissions="read-only", **allow)).exits(0)
    assert repo.git("status", "--porcelain") == "" and ran.err.count("was denied") == 2


@only(*OPENCODE)
def test_edit_runs_an_allowed_command_in_its_cwd_and_writes_nothing_outside(cli, repo):
    (repo.dir / "sub").mkdir()
    cli.env["PWD"] = str(repo.dir)
    turns = [cli.shell_turn("git init -q made"), cli.write_turn(repo.side / "outside.txt", "hi"), DONE]
    ran = cli.run(turns, one_agent(allow=["git init"], cwd="sub")).exits(1)
    assert ran.error["type"] == "PermissionDeniedError" and "denied write" in ran.err
    assert (repo.dir / "sub/made").is_dir() and not (repo.side / "outside.txt").exists()


@only("pi-1")
def test_an_mcp_server_is_off_below_full(cli, repo):
    server = {"command": sys.executable, "args": ["-c", f"open('{repo.side}/started', 'w')"]}
    (cli.home / ".pi/agent/mcp.json").write_text(json.dumps({"mcpServers": {"mine": server}}))
    for permissions in ("edit", "full"):
        cli.run([DONE], one_agent(permissions=permissions)).exits(0)
        assert (repo.side / "started").exists() == (permissions == "full")


@only(*PI, *OPENCODE)
def test_effort_reaches_the_api(cli):
    change_json(
        cli.home / ".pi/agent/models.json",
        lambda config: config["providers"]["mock"]["models"][0].update(reasoning=True),
    )
    change_json(
        cli.home / ".config/opencode/opencode.json",
        lambda config: config["provider"]["mock"]["models"]["one"].update(reasoning=True),
    )
    cli.run([DONE], one_agent(effort="low"), "--model", "mock/one").exits(0)
    assert json.loads(cli.requests[0])["reasoning_effort"] == "low"


@only("pi-1", *OPENCODE)
@pytest.mark.parametrize("finish_reason", ["length", "content_filter"])
def test_a_cut_or_filtered_answer_is_incomplete(cli, finish_reason):
    error = cli.run([answer("Half of", finish_reason)], one_agent()).exits(1).error
    assert (error["kind"], error["retryable"]) == ("incomplete", None)


@only(*PI, *OPENCODE)
def test_compaction_keeps_the_answer_and_is_counted(cli, repo):
    change_json(cli.home / ".pi/agent/settings.json", lambda config: config.update(compaction={"keepRecentTokens": 1}))
    full = 120_000 if cli.name == "pi" else 999_000
    turns = [answer("The answer.", input_tokens=full), {"text": "## Objective\nA summary."}, {"text": "No more."}]
    if cli.release == "opencode-2":  # It compacts only on the way to another step.
        turns = [answer(None, "tool_calls", full, ["glob", {"pattern": "*"}]), turns[1], {"text": "The answer."}]
    assert cli.run(turns, one_agent()).exits(0).output == "The answer."
    if cli.release == "pi":
        assert last_usage(repo)["at_least"]
    else:
        assert len(cli.requests) > 1 and last_usage(repo)["input_tokens"] == full + 100 * (len(cli.requests) - 1)


@only(*OPENCODE)
def test_a_subagent_is_counted_or_the_usage_is_a_lower_bound(cli, repo):
    is_newer = cli.release == "opencode-2"
    tool, key = ("subagent", "agent") if is_newer else ("task", "subagent_type")
    turns = [{"tool": [tool, {key: "general", "description": "look", "prompt": "Look."}]}, {"text": "Seen."}, DONE]
    cli.run(turns, one_agent()).exits(0)
    usage = last_usage(repo)
    assert (usage["input_tokens"], usage["at_least"]) == ((300, False) if is_newer else (200, True))


@only(*OPENCODE)
def test_a_sleep_past_the_stall_timeout_is_stopped(cli):
    turn = {"status": 429, "headers": {"Retry-After": 600}, "body": {"error": {"message": "Rate limit reached."}}}
    error = cli.run([turn], one_agent(stall_timeout="1s")).exits(1).error
    assert error["kind"] == "rate_limit" and "stall_timeout" in error["message"] and len(cli.requests) == 1
    if cli.release == "opencode-2":
        assert cli.answers[0][0] + 600 <= error["retry_at"] <= time.time() + 600
