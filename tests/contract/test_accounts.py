"""The account recipes of docs/providers.md, each with a real CLI."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from tests.support.project import ROOT
from tests.support.real_clis import DUMMY_KEY, UNSHARE, URL, RealCli

PAGE = (ROOT / "docs/providers.md").read_text()
ANSWERS = [{"text": "Looks fine."}]
LOGIN = "sk-ant-oat01-dummy-login-0123456789"
OTHER_KEY = "another-key-9876543210"


def recipe(start):
    (found,) = [block for block in re.findall(r"(?ms)^```\w+\n(.*?)^```$", PAGE) if block.startswith(start)]
    return found.strip()


def run_recipe(cli, file, command, turns=ANSWERS):
    cli.project.write(file, recipe(f"# {file}"))
    return cli.project.finish(cli.start(turns, "-c", command, program="bash"))


def keys_sent(cli):
    return {key.removeprefix("Bearer ") for key in cli.keys}


def models_asked(cli):
    return [json.loads(request)["model"] for request in cli.requests]


def log_in(claude):
    login = {"accessToken": LOGIN, "expiresAt": (time.time() + 8 * 3600) * 1000, "scopes": ["user:inference"]}
    (claude.home / ".claude").mkdir(exist_ok=True)
    (claude.home / ".claude/.credentials.json").write_text(json.dumps({"claudeAiOauth": login}))


@pytest.mark.parametrize("by", ["login", "token"])
@pytest.mark.slow
def test_a_subscription_is_used_although_a_key_is_set(repo, by):
    claude = RealCli(repo, "claude")
    if by == "login":
        log_in(claude)
    else:
        claude.env["CLAUDE_CODE_OAUTH_TOKEN"] = LOGIN
    ran = run_recipe(claude, "review.yaml", recipe("env -u")).exits(0)
    assert (ran.out, keys_sent(claude)) == ("Looks fine.\n", {LOGIN})
    assert "notional" in ran.err and "warning" not in ran.err


@pytest.mark.slow
def test_a_workflows_own_key_is_billed_beside_a_login(repo):
    claude = RealCli(repo, "claude")
    del claude.env["ANTHROPIC_API_KEY"]
    log_in(claude)
    (claude.home / ".config/team-key").write_text(f"{OTHER_KEY}\n")
    ran = run_recipe(claude, "billed.yaml", recipe("sandrun run billed.yaml")).exits(0)
    assert (ran.out, keys_sent(claude)) == ("Looks fine.\n", {OTHER_KEY})
    assert "notional" not in ran.err and "warning" not in ran.err
    assert OTHER_KEY not in ran.err + repo.everything_recorded()


@pytest.mark.slow
def test_a_gateway_gets_only_its_own_key_and_its_spent_budget_brings_the_backup(repo):
    cli = RealCli(repo, "claude")
    assert cli.env["ANTHROPIC_API_KEY"] == DUMMY_KEY
    log_in(cli)
    # Only the recipe may lead the CLIs to the mock.
    del cli.env["ANTHROPIC_BASE_URL"]
    settings = cli.home / ".codex/config.toml"
    settings.write_text(re.sub(r"(?m)^ *model.*\n", "", settings.read_text()))
    cli.env |= {"GATEWAY_URL": URL, "GATEWAY_KEY": OTHER_KEY}
    message = "Budget has been exceeded! Current cost: 5.01, Max budget: 5.0"
    spent = {"status": 422, "body": {"error": {"message": message, "type": "budget_exceeded", "code": "422"}}}
    # claude may repeat a refused request in another form, so a first run learns how often to refuse it.
    run_recipe(cli, "gateway.yaml", "sandrun run gateway.yaml", [spent]).exits(1)
    refusals = models_asked(cli).count("team-large")
    ran = run_recipe(cli, "gateway.yaml", "sandrun run gateway.yaml", [*[spent] * refusals, *ANSWERS]).exits(0)
    assert (ran.out, keys_sent(cli)) == ("Looks fine.\n", {OTHER_KEY})
    assert models_asked(cli) == [*["team-large"] * refusals, "team-small"]
    assert "claude failed (quota), and codex takes over" in ran.err


@pytest.mark.slow
def test_a_real_model_behind_llama_server_answers_through_pi(repo):
    server, model = map(os.environ.get, ("SANDRUN_TEST_LLAMA_SERVER", "SANDRUN_TEST_MODEL"))
    if not (server and model):
        pytest.skip("$SANDRUN_TEST_LLAMA_SERVER and $SANDRUN_TEST_MODEL are not set; .ci/run provides both")
    pi = RealCli(repo, "pi-1")
    pi.unshare = [*UNSHARE, "--pid", "--kill-child", "--mount-proc"]  # The server ends with the script.
    (pi.home / ".pi/agent/models.json").write_text(recipe('{"providers"'))
    (repo.bin / "llama-server").symlink_to(server)
    (repo.dir / "model.gguf").symlink_to(Path(model).resolve())
    repo.python_program("is-ready", "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080/health')")
    # Sampling would make the answer a matter of luck, and several threads crawl on a busy machine.
    script = f"""
        {recipe("llama-server")} --temp 0 --threads 1 > "$SIDE/server.log" 2>&1 &
        until is-ready 2> /dev/null; do
            kill -0 $! || {{ cat "$SIDE/server.log" >&2; exit 1; }}
            sleep 0.2
        done
        sandrun run local.yaml --json
    """
    ran = run_recipe(pi, "local.yaml", script, turns=[]).exits(0)
    assert "Paris" in ran.output
    usage = ran.json["usage"]
    assert usage["usd"] == 0 and usage["input_tokens"] > 0 and usage["output_tokens"] > 0
