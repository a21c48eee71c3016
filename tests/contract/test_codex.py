"""What is particular to the real codex."""

import json
import time

import pytest

from tests.support import model_apis
from tests.support.agents import SIGNAL, one_agent
from tests.support.faults import openai
from tests.support.real_clis import RealCli, can_unshare

DONE = {"text": "done"}


@pytest.fixture
def cli(repo):
    return RealCli(repo, "codex")


def turn(text=None, tool=None, **item):
    events = list(model_apis.responses(0, "mock", text, tool))
    events[1]["item"].update(item)
    return {"events": events}


def tokens(ran):
    return ran.json["usage"]["input_tokens"] + ran.json["usage"]["output_tokens"]


def test_a_spent_window_gives_its_reset_to_the_second_and_the_failed_turn_is_counted(cli):
    ran = cli.run([{**cli.shell_turn("true"), "window": [1, 20]}], one_agent(permissions="full")).exits(1)
    assert (ran.error["kind"], ran.error["retryable"], tokens(ran)) == ("rate_limit", True, 120)
    assert cli.answers[-1][0] - 2 < ran.error["retry_at"] - 20 <= cli.answers[-1][0]


@pytest.mark.parametrize(("seconds", "zone"), [(30, "Asia/Kolkata"), (3 * 86400, "America/New_York")])
def test_a_reset_that_is_only_in_words_is_the_end_of_its_minute(cli, seconds, zone):
    resets_at = int(time.time()) + seconds
    ran = cli.run([{**openai.usage_limit(resets_at), "headers": {}}], one_agent(env={"TZ": zone})).exits(1)
    assert ran.error["retry_at"] == resets_at // 60 * 60 + 60


def test_a_sleep_past_the_stall_timeout_is_not_waited_for(cli):
    error = cli.run([{**openai.FAULTS["429"], "headers": {"Retry-After": 3600}}], one_agent()).exits(1).error
    assert error["kind"] == "rate_limit" and "was stopped" in error["message"]
    assert error["retry_at"] == pytest.approx(cli.answers[0][0] + 3600, abs=2)


def test_a_short_sleep_is_waited_for(cli):
    turns = [{**openai.FAULTS["429"], "headers": {"Retry-After": 1}}, cli.shell_turn("sleep 3"), DONE]
    assert cli.run(turns, one_agent(stall_timeout="2s", permissions="full")).exits(0).output == "done"


def test_the_session_file_gives_the_kind_where_the_message_does_not(cli):
    unknown = openai.error(400, "invalid_request_error", "model_not_found", "In words of a gateway's own.")
    assert cli.run([unknown], one_agent()).exits(1).error["kind"] == "request"


def test_commentary_is_no_answer(cli):
    ran = cli.run(
        [turn(f"I will look first. {SIGNAL}", phase="commentary"), turn("", content=[{"type": "refusal"}])], one_agent()
    )
    assert ran.exits(1).error["kind"] == "incomplete"


def test_a_sandbox_that_cannot_start_fails_with_the_cure(cli, repo):
    if not can_unshare("--map-root-user"):
        pytest.skip("user namespaces do not work here")
    # The limit is that of the new user namespace alone.
    ban = 'echo 0 > /proc/sys/user/max_user_namespaces && exec sandrun "$@"'
    repo.write("flow.yaml", one_agent("codex"))
    arguments = ["--map-root-user", "sh", "-c", ban, "sh", "run", "flow.yaml", "--json"]
    error = repo.finish(cli.start([cli.shell_turn("touch made"), DONE], *arguments, program="unshare")).exits(1).error
    assert error["kind"] is None and "apparmor_restrict_unprivileged_userns=0" in error["message"]


def test_effort_reaches_the_model_and_allow_does_not_lift_the_sandbox(cli, repo):
    workflow = one_agent(permissions="read-only", allow=["touch"], effort="xhigh")
    cli.run([cli.shell_turn("touch made; echo ran-$((1 + 1))"), DONE], workflow).exits(0)
    assert json.loads(cli.requests[0])["reasoning"]["effort"] == "xhigh"
    assert "ran-2" in cli.requests[1] and not (repo.dir / "made").exists()


def test_subagents_are_counted(cli):
    spawn = turn(tool=["spawn_agent", {"message": "look"}], namespace="multi_agent_v1")
    ran = cli.run([spawn, *[cli.shell_turn("sleep 2")] * 2, DONE], one_agent(permissions="full")).exits(0)
    assert len(cli.requests) >= 4 and 120 * (len(cli.requests) - 1) <= tokens(ran) <= 120 * len(cli.requests)


def test_compaction_is_counted_and_a_failed_mcp_server_is_warned_of(cli):
    with (cli.home / ".codex/config.toml").open("a") as settings:
        settings.write('model_auto_compact_token_limit = 50\nmcp_servers.tracker = {command = "false"}\n')
    ran = cli.run([cli.shell_turn("true"), DONE], one_agent(permissions="full")).exits(0)
    assert (len(cli.requests), tokens(ran)) == (3, 360)
    assert "without its MCP server tracker" in ran.err
