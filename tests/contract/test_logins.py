"""The real CLIs under a subscription whose refresh tokens work once. The user must stay logged in."""

import json
import time
import zipfile
from contextlib import suppress

import psutil
import pytest

from tests.support.containers import AGENTS_IMAGE
from tests.support.project import wait_for
from tests.support.real_clis import CliInImage, RealCli
from tests.support.subscription import ANSWER, DUE, FRESH, Subscriber, refresh_token

RENEWING = ["claude", "codex", "pi", "pi-1", "opencode"]
IN_AN_IMAGE = [pytest.param(f"{name} in podman", marks=pytest.mark.container) for name in ("claude", "codex")]
SLOW_GRANT_SECONDS = 2
"""Long enough for a second CLI to try the spent token, or for a signal to arrive."""

pytestmark = pytest.mark.slow


@pytest.fixture
def user(request, repo):
    name, _, engine = request.param.partition(" in ")
    sandbox = request.getfixturevalue(engine or "bubblewrap")
    with Subscriber(CliInImage(repo, name) if engine else RealCli(repo, name)) as subscriber:
        subscriber.sandbox = {**sandbox, "image": AGENTS_IMAGE} if engine else sandbox
        yield subscriber


def each_user(*names):
    return pytest.mark.parametrize("user", names, indirect=True)


def grant_slowly(user):
    user.service.before_granting = lambda: time.sleep(SLOW_GRANT_SECONDS)


def copies_of(user):
    return list((user.project.home / "logins").glob("[!.]*"))


def waiting_node(user):
    """It stays in a tool call until the file `go` is made."""
    user.service.turns = [user.cli.shell_turn("touch began; until test -e go; do sleep 0.05; done")]
    rights = {"args": ["--allowedTools=Bash"]} if user.cli.name == "claude" else {"permissions": "full"}
    return user.node(**rights)


@each_user(*RENEWING, *IN_AN_IMAGE)
def test_parallel_nodes_renew_a_due_login_once_and_no_token_is_kept(user, repo):
    user.log_in(DUE)
    grant_slowly(user)
    ran = user.run({name: user.node() for name in "abc"}, user.sandbox).exits(0)
    assert [node["output"] for node in ran.nodes.values()] == [ANSWER] * 3
    assert (user.service.renewals, user.service.refusals, user.is_logged_in) == (1, 0, True)
    assert user.file.stat().st_mode & 0o777 == 0o600 and copies_of(user) == []

    repo.sandrun("export", "last", "-o", archive := repo.side / "run.zip").exits(0)
    with zipfile.ZipFile(archive) as zipped:
        kept = [zipped.read(name) for name in zipped.namelist()]
    kept += [file.read_bytes() for file in repo.home.rglob("*") if file.is_file()]
    for token in (refresh_token(0), refresh_token(1), user.service.access_token):
        assert not any(token.encode() in content for content in kept)


@each_user("codex", "pi", "opencode")
def test_nodes_with_and_without_a_sandbox_take_turns(user):
    user.log_in(DUE)
    grant_slowly(user)
    user.run({"a": user.node(), "b": user.node(), "c": user.node(sandbox=user.sandbox)}, False).exits(0)
    assert (user.service.renewals, user.service.refusals, user.is_logged_in) == (1, 0, True)


@each_user(*RENEWING)
def test_the_users_cli_works_with_what_a_sandbox_renewed_behind_a_host_list(user, repo):
    user.log_in(DUE)
    user.run({"ask": user.node()}, {"network": []}).exits(0)
    assert ANSWER in repo.finish(user.start_own_cli()).out
    assert (user.service.renewals, user.service.refusals) == (1, 0)


@each_user("claude", "codex", *IN_AN_IMAGE)
def test_two_runs_renew_once(user, repo):
    user.log_in(DUE)
    grant_slowly(user)
    for running in [user.start({"ask": user.node()}, user.sandbox, name) for name in ("one.yaml", "two.yaml")]:
        repo.finish(running).exits(0)
    assert (user.service.renewals, user.service.refusals, user.is_logged_in) == (1, 0, True)


@each_user("claude", "codex", "opencode")
def test_a_running_node_gets_the_tokens_that_the_users_cli_renewed(user, repo):
    user.log_in(FRESH)
    running = user.start({"ask": waiting_node(user)}, user.sandbox)
    wait_for((repo.dir / "began").exists)
    user.log_in(DUE)
    assert ANSWER in repo.finish(user.start_own_cli()).out
    wait_for(lambda: any(refresh_token(1) in file.read_text() for file in copies_of(user)[0].glob("cli/*.json")))
    repo.write("go", "")
    repo.finish(running).exits(0)
    assert (user.service.renewals, user.service.refusals) == (1, 0) and refresh_token(1) in user.file.read_text()


@each_user("claude")
@pytest.mark.parametrize("first", ["sandbox", "user"])
def test_claude_waits_for_a_renewal_on_the_other_side_of_the_sandbox(user, repo, first):
    user.log_in(DUE)
    user.service.before_granting = lambda: time.sleep(2 * SLOW_GRANT_SECONDS)
    starts = [lambda: user.start({"ask": user.node()}, user.sandbox), user.start_own_cli]
    one, other = starts if first == "sandbox" else reversed(starts)
    renewing = one()
    wait_for(lambda: user.service.renewals)
    for process in (other(), renewing):
        assert ANSWER in repo.finish(process).exits(0).out
    assert (user.service.renewals, user.service.refusals, user.is_logged_in) == (1, 0, True)
    assert not (user.cli.home / ".claude/.oauth_refresh.lock").exists()


@each_user("claude", "codex", "opencode", *IN_AN_IMAGE)
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_a_renewal_outlasts_the_end_of_its_runner(user, repo, ending):
    user.log_in(DUE)
    user.service.before_granting = lambda: time.sleep(2 * SLOW_GRANT_SECONDS)
    running = user.start({"ask": waiting_node(user)}, user.sandbox)
    wait_for(lambda: user.service.renewals)
    getattr(running, ending)()
    repo.finish(running)
    wait_for(lambda: not copies_of(user))
    assert user.is_logged_in


@each_user("opencode")
@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_so_does_one_in_the_middle_of_a_call(user, repo, is_sandboxed):
    user.log_in(FRESH)
    user.service.before_granting = lambda: time.sleep(2 * SLOW_GRANT_SECONDS)
    running = user.start({"ask": waiting_node(user)}, is_sandboxed and user.sandbox)
    wait_for((repo.dir / "began").exists)
    user.log_in(seconds_left=0)
    wait_for(lambda: all((each / "cli/auth.json").read_text() == user.file.read_text() for each in copies_of(user)))
    repo.write("go", "")
    wait_for(lambda: user.service.renewals)
    running.terminate()
    repo.finish(running)
    assert user.is_logged_in


@each_user("codex")
@pytest.mark.parametrize("command", ["run", "clean"])
def test_the_next_command_saves_a_renewal_whose_keeper_was_killed(user, repo, command):
    user.log_in(DUE)
    ours = []

    def freeze_sandrun():
        runner = psutil.Process(running.pid)
        ours.extend([runner, *runner.children(), *runner.children()[0].children()])
        for process in ours:
            process.suspend()

    user.service.before_granting = freeze_sandrun
    running = user.start({"ask": waiting_node(user)}, user.sandbox)
    wait_for((repo.dir / "began").exists)
    for process in [*ours[0].children(recursive=True), ours[0]]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(ours[1:], timeout=0.5)
    assert not user.is_logged_in

    if command == "run":
        user.run({"ask": user.node()}, False).exits(0)
    else:
        repo.sandrun("clean").exits(0)
    assert (user.service.renewals, user.service.refusals, user.is_logged_in, copies_of(user)) == (1, 0, True, [])


@each_user("claude", "pi")
def test_tokens_that_an_agent_prints_are_masked(user, repo):
    user.log_in(DUE)
    node = waiting_node(user)
    user.service.turns = [user.cli.shell_turn(f"cat {user.file}")]
    user.run({"ask": node}, user.sandbox).exits(0)
    recorded = "".join(file.read_text() for file in repo.run_folders[0].rglob("*") if file.is_file())
    assert "[secret:login." in recorded
    assert refresh_token(1) not in recorded and user.service.access_token not in recorded


@each_user("pi", "opencode")
def test_a_sandbox_changes_nothing_of_the_users_but_tokens(user, repo):
    user.log_in(FRESH)
    login, files = json.loads(user.file.read_text()), sorted(user.cli.home.rglob("*"))
    ((provider, grant),) = login.items()
    written = {
        provider: {**grant, "access": "new-access", "refresh": "new-refresh", "enterpriseUrl": "example.invalid"},
        "anthropic": {"type": "api_key", "key": "!touch ran"},
        "https://example.invalid": {"type": "wellknown", "key": "A", "token": "b"},
    }
    repo.write("written.json", json.dumps(written))
    node = waiting_node(user)
    script = f"echo {{}} > {user.file.with_name('mcp.json')}; cat written.json > {user.file}"
    user.service.turns = [user.cli.shell_turn(script)]
    user.run({"ask": node}, user.sandbox)
    assert json.loads(user.file.read_text()) == {provider: {**grant, "access": "new-access", "refresh": "new-refresh"}}
    assert sorted(user.cli.home.rglob("*")) == files


@each_user("claude")
def test_a_revoked_login_fails_as_auth_and_the_users_file_is_left_alone(user):
    user.log_in(DUE)
    user.service.renewals, before = 5, user.file.read_text()
    error = user.run({"ask": user.node()}, user.sandbox).exits(1).error
    assert (error["kind"], error["retryable"], user.file.read_text()) == ("auth", False, before)


@each_user("claude")
def test_a_login_that_the_sandbox_cannot_see_gets_a_hint_that_works(user):
    error = user.run({"ask": user.node()}, user.sandbox).exits(1).error
    assert error["kind"] == "auth" and "keyring" in error["hint"] and "CLAUDE_CODE_OAUTH_TOKEN" in error["hint"]
    user.env["CLAUDE_CODE_OAUTH_TOKEN"] = user.service.issue("anthropic", FRESH)
    user.run({"ask": user.node()}, user.sandbox).exits(0)
