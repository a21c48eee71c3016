"""What the record says of a call under a subscription, and the kinds of a login's failures."""

import pytest

from tests.support.agents import one_agent
from tests.support.real_clis import DUMMY_KEY, RealCli
from tests.support.subscription import DUE, FRESH, Subscriber

pytestmark = pytest.mark.slow


@pytest.fixture
def user(request, repo):
    with Subscriber(RealCli(repo, request.param)) as subscriber:
        yield subscriber


def each_user(*names):
    return pytest.mark.parametrize("user", names, indirect=True)


def shown(user):
    return user.project.sandrun("show", "last", "--json").json["nodes"]["ask"]


@each_user("claude", "codex", "pi", "pi-1", "opencode")
@pytest.mark.parametrize("is_sandboxed", [False, True])
def test_a_login_is_recorded_and_its_dollars_are_notional(user, is_sandboxed, request):
    user.log_in(FRESH)
    user.run({"ask": user.node()}, is_sandboxed and request.getfixturevalue("bubblewrap")).exits(0)
    node = shown(user)
    assert node["credential"] == "login" and node["cli_version"]
    assert node["usage"].get("notional_usd") == node["usage"]["usd"]


@pytest.mark.parametrize(
    ("user", "variable"), [("claude", "ANTHROPIC_API_KEY"), ("codex", "CODEX_API_KEY")], indirect=["user"]
)
def test_a_stray_key_overrides_the_login_and_gets_a_warning(user, variable):
    user.log_in(FRESH)
    user.env[variable] = DUMMY_KEY
    ran = user.run({"ask": user.node(stall_timeout=0)}, False).exits(1)  # The service takes no key.
    assert f"bills the API key in {variable}" in ran.err and shown(user)["credential"] == "api_key"


@each_user("claude", "codex", "pi-1", "opencode")
@pytest.mark.parametrize("is_sandboxed", [False, True])
def test_a_token_service_that_is_down_is_a_passing_fault(user, is_sandboxed, request):
    user.log_in(DUE)
    user.service.cannot_renew = True
    sandbox = is_sandboxed and request.getfixturevalue("bubblewrap")
    error = user.run({"ask": user.node(stall_timeout="1s")}, sandbox).exits(1).error
    assert (error["kind"], error["retryable"]) == ("server", True), error["message"]


@each_user("claude", "codex", "pi-1", "opencode")
def test_a_renewal_that_is_refused_is_auth(user):
    user.log_in(DUE)
    user.service.renewals += 1
    error = user.run({"ask": user.node()}, False).exits(1).error
    assert (error["kind"], error["retryable"]) == ("auth", False), error["message"]


@pytest.mark.parametrize("cli", ["codex", "copilot"], indirect=True)
def test_no_login_at_all_is_auth(cli):
    (cli.home / ".codex/config.toml").unlink()
    cli.env = {name: value for name, value in cli.env.items() if not name.startswith("COPILOT_")}
    error = cli.run([], one_agent(stall_timeout=0)).exits(1).error
    assert error["kind"] == "auth", error["message"]
