"""Whole answers, `allow`, `effort`, budgets and confinement, with the real claude and copilot."""

import json
import time

import pytest

from tests.support.agents import one_agent
from tests.support.model_apis import anthropic, chat
from tests.support.real_clis import DUMMY_KEY

DONE = {"text": "Done."}
both = pytest.mark.parametrize("cli", ["claude", "copilot"], indirect=True)
claude = pytest.mark.parametrize("cli", ["claude"], indirect=True)
copilot = pytest.mark.parametrize("cli", ["copilot"], indirect=True)


def subagent(cli, **more):
    task = {"description": "look", "prompt": "Look."}
    if cli.name == "copilot":
        return {"tool": ["task", {**task, "agent_type": "general-purpose", "name": "look"}]}
    return {"tool": ["Agent", {**task, "run_in_background": False, **more}]}


def define_subagent(cli, name, setting):
    (cli.home / ".claude/agents").mkdir(parents=True, exist_ok=True)
    (cli.home / f".claude/agents/{name}.md").write_text(
        f"---\nname: {name}\ndescription: A test\n{setting}\n---\nWork."
    )


@both
def test_a_continued_answer_is_whole_and_a_subagent_is_counted(cli):
    cap = "max_tokens" if cli.name == "claude" else "length"
    parts = [{"text": "One, ", "stop": cap}, {"text": "tw", "stop": cap}, {"text": "o, three."}]
    ran = cli.run([subagent(cli), {"text": "Seen."}, *parts], one_agent()).exits(0)
    assert (ran.output, ran.json["usage"]["input_tokens"]) == ("One, two, three.", 500)
    assert not last_usage(cli)["at_least"]


def last_usage(cli):
    return {"at_least": False, **[e for e in cli.project.events() if e["type"] == "usage_reported"][-1]["usage"]}


@pytest.mark.parametrize(
    ("cli", "stop"),
    [("claude", "pause_turn"), ("claude", "refusal"), ("copilot", "length"), ("copilot", "content_filter")],
    indirect=["cli"],
)
def test_an_answer_that_stays_cut_is_incomplete(cli, stop):
    turns = [{"text": "You must nev", "stop": stop}, *[DONE] * (stop == "refusal")]
    ran = cli.run(turns, one_agent()).exits(1)
    assert (ran.error["kind"], ran.error["retryable"]) == ("incomplete", None)
    assert "its answer is not whole" in ran.err


@both
@pytest.mark.parametrize("permissions", ["read-only", "edit"])
def test_allow_lets_through_its_commands_and_no_others(cli, repo, permissions):
    for name in ("check", "checker", "npm", "other"):
        repo.program(name, f'mark {name} "$@"')
    allowed = ["check", "check -k 'a b' 2>/dev/null", "npm test -- -x"]
    denied = ["checker", "npm publish", "check; other", "check && other", "check | other", "check $(other)"]
    turns = [*map(cli.shell_turn, allowed + denied), DONE]
    node = one_agent(permissions=permissions, allow=["check", "npm  test"], on_denied="warn", effort="low")
    ran = cli.run(turns, node).exits(0)
    assert repo.marks == ["check", "check -k a b", "npm test -- -x"]
    assert ran.err.count("was denied") == len(denied)
    request = json.loads(cli.requests[0])
    assert (request.get("reasoning_effort") or request["output_config"]["effort"]) == "low"


@both
def test_a_denied_command_offers_allow_and_a_failed_mcp_server_is_told(cli):
    flag = "--mcp-config" if cli.name == "claude" else "--additional-mcp-config"
    servers = {"mcpServers": {"tracker": {"command": "/no/such/server", "args": [], "tools": ["*"]}}}
    turns = [cli.shell_turn("git commit --allow-empty -m made"), DONE]
    ran = cli.run(turns, one_agent(cli.name, args=[f"{flag}={json.dumps(servers)}"])).exits(1)
    assert "list the command under `allow`" in ran.error["message"]
    assert ran.err.count("warning: ") == 1 and "without the MCP server tracker" in ran.err


@both
def test_a_token_budget_stops_a_running_call(cli):
    ran = cli.run([cli.shell_turn("sleep 0.2")], {"budget": {"tokens": 300}, **one_agent(allow=["sleep"])}).exits(1)
    assert ran.error["type"] == "BudgetError" and 3 <= len(cli.requests) <= 5
    assert last_usage(cli)["at_least"] and last_usage(cli)["input_tokens"] >= 300


@claude
def test_a_dollar_budget_stops_a_continued_session_at_what_is_left(cli):
    nodes = {"a": {"prompt": "One."}, "b": {"prompt": "Two.", "session": {"continue": "a"}}}
    ran = cli.run([DONE, cli.shell_turn("ls")], {"budget": {"usd": 0.001}, "nodes": nodes}).exits(1)
    assert (ran.error["type"], ran.json["usage"]["usd"], len(cli.requests)) == ("BudgetError", 0.0012, 3)


@claude
def test_an_answer_that_passes_the_dollar_budget_is_kept(cli):
    assert cli.run([DONE], {"budget": {"usd": 0.0001}, **one_agent()}).exits(0).output == "Done."


@claude
def test_a_spent_usage_window_gives_its_reset(cli):
    cli.env["CLAUDE_CODE_OAUTH_TOKEN"] = cli.env.pop("ANTHROPIC_API_KEY")
    nodes = {"a": {"prompt": "One."}, "b": {"prompt": "Two."}}
    ran = cli.run([{**DONE, "window": [1, 3600]}], {"nodes": nodes}).exits(1)
    assert (ran.statuses["a"], ran.error["kind"], len(cli.requests)) == ("succeeded", "rate_limit", 2)
    assert 3500 < ran.error["retry_at"] - time.time() <= 3600 and DUMMY_KEY in cli.keys[0]


@both
def test_a_long_sleep_is_stopped(cli):
    turn = {"status": 429, "headers": {"Retry-After": 40}, "body": {"error": {"message": "Slow down."}}}
    error = cli.run([turn], one_agent(stall_timeout="1s", timeout="30s")).exits(1).error
    assert (error["type"], error["kind"], len(cli.requests)) == ("AgentError", "rate_limit", 1)
    # copilot's stream does not show the header, and claude adds up to a quarter to it.
    assert error["retry_after"] is None if cli.name == "copilot" else 30 < error["retry_after"] <= 50


@claude
def test_a_monthly_spend_limit_is_quota(cli):
    cli.env["CLAUDE_CODE_OAUTH_TOKEN"] = cli.env.pop("ANTHROPIC_API_KEY")
    limit = {"status": "rejected", "representative-claim": "overage", "overage-status": "rejected"}
    limit["overage-disabled-reason"] = "org_level_disabled_until"
    headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
    turn = {"status": 429, "headers": headers, "body": {"error": {"type": "rate_limit_error", "message": "Over."}}}
    error = cli.run([turn], one_agent()).exits(1).error
    assert (error["kind"], error["retryable"]) == ("quota", False)


@copilot
def test_a_retry_that_gets_through_leaves_no_trace(cli):
    assert cli.run([{"fault": "500"}, DONE], one_agent()).exits(0).output == "Done."


@claude
@pytest.mark.parametrize("permissions", ["read-only", "edit", "full"])
def test_claude_stays_in_its_place(cli, repo, permissions):
    cli.env["IS_SANDBOX"] = "1"  # It is root in the test's namespace, where it refuses `full` otherwise.
    define_subagent(cli, "apart", "isolation: worktree")
    turns = [
        {"tool": ["EnterWorktree", {"name": "out"}]},
        {"tool": ["CronCreate", {"cron": "0 9 * * *", "prompt": "Go.", "durable": True}]},
        subagent(cli, isolation="worktree"),
        subagent(cli, subagent_type="apart"),
        DONE,
    ]
    place = {} if permissions == "read-only" else {"worktree": True, "expect": {"changes": "any"}}
    ran = cli.run(turns, one_agent(permissions=permissions, on_denied="warn", args=["--settings={}"], **place)).exits(0)
    assert ran.err.count("was denied") == 3 and "No worktree may be made here" in cli.requests[4]
    assert not (repo.dir / ".claude").exists() and "worktree-" not in repo.git("branch")


@claude
def test_a_subagent_that_accepts_edits_is_read_only_too(cli, repo):
    define_subagent(cli, "writer", "permissionMode: acceptEdits")
    turns = [subagent(cli, subagent_type="writer"), cli.shell_turn("touch made.txt"), DONE]
    assert "was denied Bash" in cli.run(turns, one_agent(permissions="read-only")).exits(0).err
    assert not (repo.dir / "made.txt").exists()


@claude
def test_a_cut_stream_is_the_servers_fault(cli):
    events = [*anthropic(0, "mock", "It breaks off", None)][:3]
    assert cli.run([{"events": events}], one_agent(stall_timeout=0)).exits(1).error["kind"] == "server"


@both
def test_compaction_is_counted(cli):
    look = cli.shell_turn("sleep 1")
    if cli.name == "claude":
        events, full = [*anthropic(99, "mock", None, look["tool"])], 990_000
        events[0]["message"]["usage"]["input_tokens"] = full
    else:
        events, full = [*chat(99, "mock", None, look["tool"])], 63_000
        events[-2]["usage"]["prompt_tokens"] = full
    ran = cli.run([look, look, {"events": events}, DONE], one_agent(allow=["sleep"])).exits(0)
    usage, asked = ran.json["usage"], len(cli.requests)
    # copilot compacts beside its work, and may drop that request when it has finished.
    assert asked >= 5 and (usage["input_tokens"] == full + 100 * (asked - 1) or last_usage(cli)["at_least"])
