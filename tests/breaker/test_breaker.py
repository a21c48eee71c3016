import base64
import errno
import json
import time

import pytest

from sandrun.breaker import account, circuit, exclusively
from sandrun.breaker.account import Account
from sandrun.breaker.circuit import Breaker, open_breakers
from sandrun.errors import BreakerError, ErrorInfo
from sandrun.providers.registry import CLIS
from tests.support.agents import calls, fake_claude, one_agent
from tests.support.project import wait_for


@pytest.fixture
def clock(monkeypatch):
    now = [2e9]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def breaker_in(home, key="one", model=""):
    return Breaker(home, "mine", model, Account(None, {"MY_API_KEY": key}, (), ["mine"], []), str)


def fail(breaker, times=1, kind="server", retry_at=None):
    for _ in range(times):
        breaker.record_failure(ErrorInfo("AgentError", "It is down.", kind=kind, retry_at=retry_at))
    return breaker


def refusal(breaker):
    with pytest.raises(BreakerError) as raised:
        breaker.admit()
    assert raised.value.is_breaker and raised.value.info.type == "AgentError"
    return raised.value.info


def test_five_failures_in_a_row_open_it_but_for_a_probe_a_minute(tmp_path, clock):
    fail(mine := breaker_in(tmp_path), 4).record_success()
    assert fail(fail(mine, 4), 3, kind=None).admit() is False
    error = refusal(fail(mine, kind="network"))
    assert (error.kind, error.retry_at, error.retryable) == ("network", clock[0] + 60, True)
    clock[0] += 60
    assert mine.admit() is True
    assert refusal(mine).retry_at == clock[0] + 60
    clock[0] += 60  # The prober was killed.
    assert mine.admit() is True
    mine.return_probe()
    assert mine.admit() is True
    mine.record_success()
    assert mine.admit() is False and not list(tmp_path.rglob("*.json"))


def test_a_reset_opens_it_at_once_outlasts_failed_probes_and_closes_it(tmp_path, clock):
    reset = clock[0] + 7200
    mine = fail(breaker_in(tmp_path), kind="rate_limit", retry_at=reset)
    for _ in range(6):
        assert (refusal(mine).kind, refusal(mine).retry_at) == ("rate_limit", reset)
        clock[0] += 1000
        assert mine.admit() is True
        fail(mine)
    clock[0] = reset
    assert not open_breakers(tmp_path) and fail(mine).admit() is False


def test_it_holds_back_no_other_key_or_model_and_hides_no_other_kind(tmp_path):
    mine = fail(breaker_in(tmp_path), 5)
    for other in (breaker_in(tmp_path, key="two"), breaker_in(tmp_path, model="small")):
        assert other.admit() is False
        other.record_success()
    refusal(mine)
    assert fail(mine, kind="auth").admit() is False


def test_a_clock_that_is_set_back_makes_the_probe_due(tmp_path, clock):
    mine = fail(breaker_in(tmp_path), 5)
    clock[0] -= 1800
    assert mine.admit() is True


def test_a_damaged_file_is_a_closed_breaker_that_can_open_again(tmp_path):
    mine = fail(breaker_in(tmp_path), 5)
    (file,) = tmp_path.rglob("*.json")
    whole = file.read_text()
    edits = ('"failures": 5', '"failures": "5"'), ('"server"', "[]"), ('"reset": null', '"reset": Infinity')
    for damaged in ("", whole[:40], "[1]", '{"accounts": 3}', *(whole.replace(*each) for each in edits)):
        file.write_text(damaged)
        assert mine.admit() is False and not open_breakers(tmp_path)
        refusal(fail(mine, 5))


def test_calls_go_ahead_on_a_full_disk_and_past_a_held_lock(tmp_path, clock, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    mine = fail(breaker_in(tmp_path), 5)
    clock[0] += 60
    monkeypatch.setattr(circuit, "_LOCK_SECONDS", 0)
    with exclusively(tmp_path / "providers" / "breakers", 0):
        assert fail(mine).admit() is False
    monkeypatch.setattr(circuit, "write_json", full)
    assert fail(mine).admit() is False


def test_a_provider_that_works_costs_no_hash_and_no_file(tmp_path, monkeypatch):
    monkeypatch.delattr(account, "slow_hash")
    mine = breaker_in(tmp_path)
    assert mine.admit() is False
    mine.record_success()
    assert not list(tmp_path.iterdir())


def codex_login(user="ann", team="a", renewal=1):
    token = f"e30.{base64.urlsafe_b64encode(json.dumps({'sub': user, 'iat': renewal}).encode()).decode()}.x"
    tokens = {"id_token": token, "access_token": f"a{renewal}", "refresh_token": f"r{renewal}", "account_id": team}
    return json.dumps({"tokens": tokens, "last_refresh": renewal})


def claude_login(access, refresh):
    return json.dumps({"claudeAiOauth": {"accessToken": access, "refreshToken": refresh, "expiresAt": access}})


@pytest.mark.parametrize(
    ("cli", "where", "before", "after", "is_same"),
    [
        ("claude", "ANTHROPIC_API_KEY", "a", "b", False),
        ("claude", "ANTHROPIC_BASE_URL", "http://a", "http://b", False),
        ("claude", "https_proxy", "http://a", "http://b", False),
        ("claude", "CLAUDE_CODE_SESSION_ID", "a", "b", True),
        ("claude", "GITHUB_TOKEN", "a", "b", True),
        ("claude", ".claude/.credentials.json", claude_login("a", "r"), claude_login("b", "r"), True),
        ("claude", ".claude/.credentials.json", claude_login("a", "r"), claude_login("b", "s"), False),
        ("claude", ".claude/.credentials.json", claude_login("a", None), claude_login("b", None), False),
        ("claude", ".claude.json", "", '{"numStartups": 2}', True),
        ("claude", ".claude.json", "{}", '{"oauthAccount": {"accountUuid": "b"}}', False),
        ("claude", ".claude/settings.json", "{}", '{"env": {"ANTHROPIC_API_KEY": "b"}}', False),
        ("codex", ".codex/auth.json", codex_login(), codex_login(renewal=2), True),
        ("codex", ".codex/auth.json", codex_login(), codex_login(user="bob"), False),
        ("codex", ".codex/auth.json", codex_login(), codex_login(team="b"), False),
        ("codex", ".codex/config.toml", "", '[projects."/a"]\ntrust_level = "trusted"', True),
        ("codex", ".codex/config.toml", "", '[model_providers.a]\nbase_url = "http://b"', False),
        ("pi", ".pi/agent/auth.json", '{"a": {"key": "a"}}', '{"a": {"key": "b"}}', False),
        ("gemini", ".gemini/.env", "GEMINI_API_KEY=a", "GEMINI_API_KEY=b", False),
        ("codex", "args", "-c model_provider=a", "-c model_provider=b", False),
        ("pi", "args", "--api-key a", "--api-key b", False),
        ("claude", "args", "--append-system-prompt a", "--append-system-prompt b", True),
    ],
)
def test_what_tells_accounts_apart(tmp_path, cli, where, before, after, is_same):
    def identity(value):
        env = {"HOME": str(tmp_path), where: value}
        if where.startswith("."):
            (tmp_path / where).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / where).write_text(value)
        return Account(CLIS[cli].cli_home(env), env, (), [], value.split() if where == "args" else []).identity

    assert (identity(before) == identity(after)) is is_same


@pytest.mark.slow
def test_runs_stop_calling_a_dead_provider(project):
    fake_claude(project, "answer('A 429 is a rate limit.') if switch('up') else fail('Overloaded', 529)")
    project.env["ANTHROPIC_API_KEY"] = key = "the-first-key-8f3k2"
    project.run({"max_parallel": 1, **one_agent(for_each="range(8)")}, "--keep-going").exits(1)
    assert len(calls(project)) == 5
    error = project.run(one_agent(idempotent=False)).exits(1).error
    assert (error["type"], error["kind"], error["reported"]) == ("AgentError", "server", "Overloaded")
    assert "--no-breaker" in error["message"] and error["retry_at"] and len(calls(project)) == 5
    assert "claude: 5 calls in a row failed (server)" in project.sandrun("doctor").out
    assert key not in project.everything_recorded()

    project.flip("up")
    project.resume("--no-breaker").exits(0)
    assert not open_breakers(project.home)


def test_the_probe_is_not_cancelled_by_the_calls_beside_it(project):
    fake_claude(project, "answer('Done.') if switch('up') else fail('Overloaded', 529)")
    workflow = one_agent(for_each="range(5)", permissions="read-only")
    project.run({"max_parallel": 5, **workflow}, "--keep-going").exits(1)

    def make_probe_due():
        state = json.loads((file := wait_for(lambda: next(project.home.glob("providers/*/*.json"), None))).read_text())
        for outage in state["accounts"].values():
            outage["next_probe"] = 0
        file.write_text(json.dumps(state))

    make_probe_due()
    error = project.resume().exits(1).error
    assert (error["kind"], error["retry_at"], len(calls(project))) == ("server", None, 6)
    make_probe_due()
    project.flip("up")
    assert "waiting for this run's probe" in project.resume().exits(0).err
    assert len(calls(project)) == 11


AT_ITS_LIMIT = """
emit(type="rate_limit_event", rate_limit_info={"status": "rejected", "resetsAt": int(time.time()) + 3600})
fail("You have hit your limit", 429)
"""
DEGRADES = {"on_error": {"after": 2, "fallback": "poor"}}


@pytest.mark.slow
@pytest.mark.parametrize("workflow", [one_agent(**DEGRADES), {"nodes": {"group": {**one_agent(), **DEGRADES}}}])
def test_a_call_that_it_holds_back_does_not_count_toward_after(project, workflow):
    fake_claude(project, AT_ITS_LIMIT)
    assert project.run(one_agent(on_error={"fallback": "plain"})).exits(0).output == "plain"
    assert project.run(one_agent(on_error={"fallback": "held back"})).exits(0).output == "held back"
    assert "counts as no failure" in project.run(workflow).exits(1).error["hint"]
    assert "this is failure 1" in project.resume("--no-breaker").exits(1).error["hint"]
    project.resume().exits(1)
    assert len(calls(project)) == 2
    assert project.resume("--no-breaker").exits(0).output == "poor"


def test_the_last_attempt_applies_after_although_the_call_is_held_back(project):
    fake_claude(project, AT_ITS_LIMIT)
    project.run(one_agent(**DEGRADES)).exits(1)
    assert (project.resume("--last-attempt").exits(0).output, len(calls(project))) == ("poor", 1)


def test_a_call_that_the_budget_holds_back_does_not_count_toward_after(project):
    fake_claude(project, "answer('Done.', usd=1) if call_number == 1 else fail('No.')")
    nodes = {"first": {"agent": "claude", "prompt": "Go."}, **one_agent(**DEGRADES)["nodes"]}
    error = project.run({"budget": {"usd": 1}, "nodes": nodes}).exits(1).error
    assert (error["type"], error["node"]) == ("BudgetError", "ask")
    project.edit("usd: 1", "usd: 9")
    assert "this is failure 1" in project.resume().exits(1).error["hint"]
