"""Each call's credential and CLI version, notional dollars, free models, and calls that report no usage."""

import json

import pytest

from tests.support.agents import calls, fake_claude, one_agent, text_agent
from tests.support.project import FIXTURES

KEY = {"ANTHROPIC_API_KEY": "dummy-key-0123456789"}
CLAUDE_LOGIN = {".claude/.credentials.json": {"claudeAiOauth": {"accessToken": "dummy"}}}
CODEX_LOGIN = {".codex/auth.json": {"auth_mode": "chatgpt", "tokens": {"access_token": "dummy"}}}


def claude_that_says(project, key_source="none", version="2.1.358"):
    facts = {"apiKeySource": key_source, "claude_code_version": version}
    fake_claude(project, f'emit(type="system", subtype="init", session_id=session, **{facts}); answer("Done.")')


def in_home(project, files):
    for name, content in files.items():
        file = project.root / project.env["HOME"] / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))


def replaying(project, cli, case="tool"):
    recorded = json.loads((FIXTURES / f"transcripts/{case if '/' in case else f'{cli}/{case}'}.json").read_text())
    (project.side / "stdout").write_text(recorded["stdout"])
    ending = "exec sleep 1000" if recorded["exit_code"] is None else "exit"
    project.program(cli, f'[ "$1" = --version ] && exit; cat "$SIDE/stdout"; {ending}')


def shown(project, node="ask"):
    return project.sandrun("show", "last", "--json").json["nodes"][node]


def twice(**keys):
    return {**one_agent(repeat={"max": 2, "on_max": "succeed"}), **keys}


@pytest.mark.parametrize(
    ("key_source", "env", "credential"),
    [
        ("none", {}, "login"),
        ("none", {"CLAUDE_CODE_OAUTH_TOKEN": "dummy-token-0123456789"}, "login"),
        ("none", {"ANTHROPIC_AUTH_TOKEN": "dummy-token-0123456789"}, "api_key"),
        ("none", {"CLAUDE_CODE_USE_BEDROCK": "1"}, "cloud"),
        ("ANTHROPIC_API_KEY", KEY, "api_key"),
        ("apiKeyHelper", {}, "api_key"),
    ],
)
def test_claudes_dollars_are_notional_only_under_a_login(project, key_source, env, credential):
    claude_that_says(project, key_source)
    project.env |= env
    ran = project.run(one_agent()).exits(0)
    assert (shown(project)["credential"], shown(project)["cli_version"]) == (credential, "2.1.358")
    assert ran.json["usage"].get("notional_usd") == (0.25 if credential == "login" else None)
    assert ("$0.2500 (notional)" in ran.err) == (credential == "login")
    assert "warning" not in ran.err


@pytest.mark.parametrize(("value", "credential"), [(True, "cloud"), (1, "cloud"), (False, "login"), (0, "login")])
def test_a_switch_in_claudes_settings_need_not_be_a_string(project, value, credential):
    claude_that_says(project)
    in_home(project, {".claude/settings.json": {"env": {"CLAUDE_CODE_USE_BEDROCK": value}}})
    project.run(one_agent()).exits(0)
    assert shown(project)["credential"] == credential


@pytest.mark.parametrize(
    ("cli", "files", "env", "credential"),
    [
        ("codex", CODEX_LOGIN, {"OPENAI_API_KEY": "dummy-key-0123456789"}, "login"),
        ("codex", {".codex/auth.json": {"OPENAI_API_KEY": "dummy"}}, {}, "api_key"),
        ("codex", {**CODEX_LOGIN, ".codex/config.toml": 'model_provider = "ollama"'}, {}, None),
        ("codex", {".codex/auth.json": "not JSON", ".codex/config.toml": "model_provider ="}, {}, None),
        ("pi", {".pi/agent/auth.json": {"mock": {"type": "oauth"}}}, {}, "login"),
        ("pi", {".pi/agent/auth.json": {"another": {"type": "oauth"}}}, {}, "api_key"),
        ("opencode", {".local/share/opencode/auth.json": {"openai": {"type": "oauth"}}}, {}, "login"),
        ("opencode", {}, {"OPENAI_API_KEY": "dummy-key-0123456789"}, "api_key"),
        ("gemini", {".gemini/settings.json": {"security": {"auth": {"selectedType": "oauth-personal"}}}}, {}, "login"),
        ("gemini", {}, {"GOOGLE_GENAI_USE_VERTEXAI": "true"}, "cloud"),
        ("copilot", {}, {}, "login"),
    ],
)
def test_the_other_clis_credentials_come_from_their_settings(project, cli, files, env, credential):
    replaying(project, cli)
    in_home(project, files)
    project.env |= env
    project.run(one_agent(cli, model="openai/gpt-5.5")).exits(0)
    assert shown(project)["credential"] == credential


def test_a_key_that_overrides_a_login_gets_one_warning_unless_the_workflow_sets_it(project):
    claude_that_says(project, "ANTHROPIC_API_KEY")
    in_home(project, CLAUDE_LOGIN)
    assert "API key" not in project.run(twice(env=KEY)).exits(0).err
    project.env |= KEY
    assert project.run(twice()).exits(0).err.count("bills the API key in ANTHROPIC_API_KEY, not your login") == 1


def test_a_key_that_overrides_codexs_login_gets_a_warning(project):
    replaying(project, "codex")
    in_home(project, CODEX_LOGIN)
    project.env["CODEX_API_KEY"] = "dummy-key-0123456789"
    assert "bills the API key in CODEX_API_KEY" in project.run(one_agent("codex")).exits(0).err


@pytest.mark.parametrize(("version", "warnings"), [("3.0.1", 1), ("2.99.0", 0), ("1.0.0", 0)])
def test_only_a_newer_major_version_gets_a_warning(project, version, warnings):
    claude_that_says(project, version=version)
    assert project.run(twice()).exits(0).err.count(f"claude {version} is a newer major version") == warnings
    assert len(calls(project)) == 2


def test_a_reused_call_still_shows_its_version_and_credential(project):
    claude_that_says(project)
    workflow = one_agent()
    workflow["nodes"]["after"] = {"run": 'test -e "$SIDE/up"'}
    project.run(workflow).exits(1)
    (project.side / "up").touch()
    project.sandrun("resume", "last").exits(0)
    rows = [line.split(None, 1) for line in project.sandrun("show", "last", "ask").out.splitlines()]
    assert ["version", "2.1.358"] in rows and ["credential", "subscription login"] in rows
    assert (shown(project)["reused"], shown(project)["credential"]) == (True, "login")


def test_the_price_of_a_model_that_claude_does_not_know_is_notional(project):
    fake_claude(
        project,
        'answer("Done.", modelUsage={"m": {"inputTokens": 9, "costBasis": "unknown" if call_number > 1 else "list"}})',
    )
    ran = project.run(twice()).exits(0)
    assert (ran.json["usage"]["usd"], ran.json["usage"]["notional_usd"]) == (0.5, 0.25)
    assert "$0.5000 (partly notional)" in ran.err


class TestAFreeModel:
    @pytest.mark.parametrize(("model", "entry"), [("local/smol", "local/*"), ("big[1m]", "big[1m]"), (None, "claude")])
    def test_spends_no_dollars_whatever_its_cli_says(self, project, model, entry):
        fake_claude(project, 'answer("Done.")')
        workflow = twice(free_models=[entry], budget={"usd": 0.1}, defaults={"model": model} if model else {})
        usage = project.run(workflow).exits(0).json["usage"]
        assert (usage["usd"], usage["input_tokens"]) == (0, 200)
        assert not any("--max-budget-usd" in word for call in calls(project) for word in call["argv"])

    def test_does_not_make_another_model_free(self, project):
        fake_claude(project, 'answer("Done.")')
        workflow = twice(free_models=["local"], budget={"usd": 0.1}, defaults={"model": "local"})
        assert project.run(workflow, "--model", "opus").exits(1).error["type"] == "BudgetError"

    def test_lets_a_cli_with_no_costs_run_under_a_budget_also_from_the_settings_and_in_a_used_file(self, project):
        replaying(project, "codex")
        project.write("inner.yaml", one_agent("codex", model="local"))
        workflow = {"budget": {"usd": 1}, "nodes": {"inner": {"uses": "inner.yaml"}}}
        assert "`free_models`" in project.run(workflow).exits(2).err
        assert project.run({**workflow, "free_models": "local"}).exits(0).json["usage"]["usd"] == 0
        project.write(".sandrun/settings.yaml", {"free_models": ["local"]})
        project.run(workflow).exits(0)


class TestACallWithNoUsage:
    def test_leaves_the_runs_cost_unknown(self, project):
        fake_claude(project, 'answer("Done.")')
        workflow = text_agent(project, 'print("Done.")')
        workflow["nodes"]["priced"] = {"agent": "claude", "prompt": "Do it."}
        ran = project.run(workflow).exits(0)
        usage = ran.json["usage"]
        assert (usage["usd"], usage["usd_at_least"], usage["unreported_calls"]) == (None, 0.25, 1)
        assert "in all: at least 100 tokens in, 0 out, at least $0.2500" in ran.err
        assert project.run({**workflow, "free_models": ["mine"]}).exits(0).json["usage"]["usd"] == 0.25

    def test_is_the_last_under_a_budget_and_keeps_its_answer(self, project):
        fake_claude(project, 'answer("Done.", tokens=0, usd=0)')
        workflow = twice(budget={"usd": 5})
        error = project.run(workflow).exits(1).error
        assert error["type"] == "BudgetError" and "`ask#1` reported no usage" in error["message"]
        project.write("flow.yaml", {**workflow, "free_models": ["claude"]})
        project.sandrun("resume", "last").exits(0)
        assert len(calls(project)) == 2


def test_the_budget_stops_a_running_call_whose_model_has_no_price(project):
    replaying(project, "pi", "pi-1.11/unpriced-tool-loop")
    error = project.run({**one_agent("pi"), "budget": {"usd": 0.004}}).exits(1).error
    assert error["type"] == "BudgetError" and "at a ceiling price" in error["message"]


def test_tokens_whose_price_comes_at_the_end_are_not_charged_the_ceiling_meanwhile(project):
    fake_claude(project, 'say("Looking.", tokens=10**6); tool(); sys.stdout.flush(); time.sleep(0.3); answer("Done.")')
    assert project.run({**one_agent(), "budget": {"usd": 1}}).exits(0).json["usage"]["usd"] == 0.25
