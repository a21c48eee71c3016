"""A sandbox's list of hosts, against servers of the test's own.

They all lie on loopback, so a name is reached only if its address and port are listed too.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import sys

import psutil
import pytest

from tests.support import small_network
from tests.support.project import is_alive, wait_for
from tests.support.real_clis import UNSHARE, can_unshare
from tests.support.terminal import Terminal

LISTED = ["allowed.test:8080", "127.0.0.2:8080"]
IN_NETWORK = [*UNSHARE, "--mount", sys.executable, small_network.__file__]
CURL = "curl -sS -m 20"


@pytest.fixture(autouse=True)
def namespaces(bubblewrap):
    if not (can_unshare("--mount") and shutil.which("curl")):
        pytest.skip("needs curl, and namespaces for the network and /etc/hosts")


def run(project, workflow, through=(), **options):
    project.write("flow.yaml", workflow)
    return project.command(*IN_NETWORK, *through, "sandrun", "run", "flow.yaml", "--json", **options)


def run_script(project, hosts, script, **options):
    return run(project, {"sandbox": {"network": hosts}, "nodes": {"a": {"run": script}}}, **options)


def served(project):
    return (project.side / "served").read_text().splitlines()


def blocked(project):
    return {each["host"]: each["reason"] for each in project.events() if each["type"] == "host_blocked"}


@pytest.mark.slow
def test_only_a_listed_host_is_reached_by_name_by_address_or_around_the_proxy(project):
    script = f"""
        {CURL} http://allowed.test:8080/one http://other.test:8080/ http://allowed.test:8080/two
        {CURL} http://a.wild.test:8080/three http://wild.test:8080/ http://allowed.test:8081/
        {CURL} http://elsewhere.test:8080/ http://127.0.0.3:8080/ http://rebound.test:8080/
        {CURL} --noproxy '' http://127.0.0.1:8080/ http://localhost:8082/
        for host in 127.0.0.3:8080 elsewhere.test:8080 127.0.0.1:8080 127.0.0.2:8081; do
            {CURL} --noproxy '*' http://$host/ || echo "direct $?"
        done
    """
    project.env |= {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(summary := project.side / "summary.md")}
    ran = run_script(project, [*LISTED, "*.wild.test:8080", "rebound.test:8080"], script).exits(0)
    assert served(project) == [
        "127.0.0.2:8080 allowed.test:8080 /one",
        "127.0.0.2:8080 allowed.test:8080 /two",
        "127.0.0.2:8080 a.wild.test:8080 /three",
    ]
    assert ran.nodes["a"]["output"].count("direct 7") == 4
    unlisted = "other.test:8080 wild.test:8080 allowed.test:8081 elsewhere.test:8080 127.0.0.3:8080 127.0.0.1:8080"
    assert blocked(project) == {
        **dict.fromkeys([*unlisted.split(), "localhost:8082"], "it is not listed"),
        "rebound.test:8080": "it resolves to the loopback address 127.0.0.1:8080, which is not listed",
    }
    row = r"blocked +other.test:8080, for a: it is not listed"
    assert re.search(row, ran.err) and re.search(row, project.sandrun("show", "last").out)
    assert len(ran.json["blocked"]) == len(project.sandrun("show", "last", "--json").json["blocked"]) == 8
    for page in (summary.read_text(), project.sandrun("report", "last", "-o", "-").exits(0).out):
        assert "other.test:8080, for a: it is not listed" in page


@pytest.mark.slow
def test_a_listed_name_opens_no_other_over_plain_http(project):
    twice = r"GET http://allowed.test:8080/first HTTP/1.1\r\nHost: allowed.test\r\n\r\n"
    twice += r"GET /second HTTP/1.1\r\nHost: other.test\r\n\r\n"
    script = f"""
        {CURL} -H 'Host: in-header.test' http://allowed.test:8080/
        {CURL} -p -H 'Host: in-tunnel.test' http://allowed.test:8080/
        {CURL} -p http://allowed.test:8080/tunnelled
        {CURL} -L http://allowed.test:8080/redirect
        exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf '{twice}' >&3; cat <&3
    """
    run_script(project, LISTED, script).exits(0)
    assert [line.split()[-1] for line in served(project)] == ["/tunnelled", "/redirect", "/first"]
    assert list(blocked(project)) == ["in-header.test:8080", "in-tunnel.test:8080", "other.test:8080"]


@pytest.mark.slow
def test_tls_passes_whole_and_only_under_the_listed_name(project):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=allowed.test -out cert.pem"
    project.command("openssl", *request.split(), "-keyout", project.side / "key.pem").exits(0)
    script = f"""
        {CURL} --cacert cert.pem https://allowed.test:8443/secure
        {CURL} --cacert cert.pem https://allowed.test:8443/large | wc -c
        {CURL} -k --connect-to other.test:8443:allowed.test:8443 https://other.test:8443/ || echo refused
    """
    ran = run_script(project, ["allowed.test:8443", "127.0.0.2:8443"], script).exits(0)
    assert ran.nodes["a"]["output"].splitlines() == ["127.0.0.2:8443 allowed.test:8443 /secure", "20000000", "refused"]
    assert blocked(project) == {"other.test:8443": "it was the TLS name on a connection to another host"}


@pytest.mark.slow
def test_large_bodies_arrive_whole_and_a_listed_loopback_service_answers_directly(project):
    script = f"""
        {CURL} http://allowed.test:8080/large | wc -c
        head -c 5000000 /dev/zero | {CURL} --data-binary @- http://allowed.test:8080/; echo
        {CURL} --noproxy '*' http://localhost:8082/direct
        {CURL} -Z --parallel-immediate --parallel-max 200 'http://allowed.test:8080/[1-300]' 2>/dev/null | wc -l
    """
    ran = run_script(project, [*LISTED, "localhost:8082"], script).exits(0)
    digest = hashlib.md5(bytes(5_000_000)).hexdigest()
    assert ran.nodes["a"]["output"].splitlines() == ["20000000", digest, "127.0.0.1:8082 localhost:8082 /direct", "300"]


@pytest.mark.slow
def test_localhost_reaches_a_server_on_either_address_family(project):
    ways = ["http://127.0.0.1:$port/", "'http://[::1]:'$port/", "--noproxy '' http://localhost:$port/"]
    script = f"for port in 8082 8083; do {'; '.join(f'{CURL} {way}' for way in ways)}; done"
    ran = run_script(project, ["localhost:8082", "localhost:8083"], script).exits(0)
    assert [line.split()[0] for line in ran.output.splitlines()] == ["127.0.0.1:8082"] * 3 + ["::1:8083"] * 3
    run_script(project, ["127.0.0.1:8083"], f"{CURL} http://127.0.0.1:8083/").exits(1)


def test_the_users_own_proxy_gets_listed_hosts_only_and_its_password_stays_outside(project):
    script = f"{CURL} http://far.test/plain http://no.test/ http://exempt.test/; {CURL} -p http://far.test/inner; env"
    env = dict.fromkeys(("http_proxy", "HTTPS_PROXY"), "http://me:hunter22@127.0.0.1:8082") | {
        "no_proxy": "exempt.test"
    }
    ran = run_script(project, ["far.test", "exempt.test"], script, env=env).exits(0)
    assert served(project) == [
        "127.0.0.1:8082 far.test http://far.test:80/plain Basic bWU6aHVudGVyMjI=",
        "127.0.0.1:8082 far.test:80 far.test:80 Basic bWU6aHVudGVyMjI=",
        "127.0.0.1:8082 far.test /inner",
    ]
    output = ran.nodes["a"]["output"]
    assert "cannot reach exempt.test:80: the name does not resolve" in output and "me:" not in output


def test_a_failure_names_the_blocks_which_are_bounded_and_masked(project):
    script = f"{CURL} http://$MY_TOKEN.test/ 'http://host[1-50].test/' >/dev/null; exit 126"
    workflow = {"sandbox": {"network": []}, "env": {"MY_TOKEN": "{{ env.MY_TOKEN }}"}, "nodes": {"a": {"run": script}}}
    ran = run(project, workflow, env={"MY_TOKEN": "Ab3dEf6hIj9kLm2n"}).exits(1)
    assert ran.error["exit_code"] == 126
    assert "the sandbox blocked ***[secret:MY_TOKEN].test:80, host1.test:80" in ran.error["hint"]
    assert len(blocked(project)) == 20 and "and 12 more" in ran.err
    assert "ab3def6hij9klm2n" not in project.everything_recorded().lower()


def test_stdin_signals_variables_and_descriptors_are_as_without_a_list(project):
    script = "cat; grep -E '^(Sig[IB]|Cap[EP])' /proc/self/status; ls /proc/self/fd; env | grep -vi proxy | sort"
    nodes = {
        name: {"sandbox": {"network": network}, "run": script, "stdin": "fed\n"}
        for name, network in {"off": False, "listed": LISTED}.items()
    }
    ran = run(project, {"nodes": nodes}, env={"LANG": "C"}).exits(0)
    assert ran.nodes["listed"]["output"] == ran.nodes["off"]["output"]
    assert ran.nodes["off"]["output"].startswith("fed\nSig")


@pytest.mark.slow
def test_a_command_that_is_being_ended_keeps_its_grace_and_its_proxy(project):
    script = f"trap 'sleep 0.2; {CURL} http://allowed.test:8080/bye; exit' TERM; touch ready; sleep 60 & wait"
    nodes = {
        "stays": {"sandbox": {"network": LISTED}, "run": script},
        "fails": {"needs": [], "run": "until test -e ready; do sleep 0.01; done; exit 1"},
    }
    run(project, {"nodes": nodes}).exits(1)
    assert served(project) == ["127.0.0.2:8080 allowed.test:8080 /bye"]


@pytest.mark.slow
def test_a_worktrees_hooks_get_the_same_list(repo):
    hook = repo.dir / ".git/hooks/pre-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text(f"#!/bin/sh\n{CURL} http://allowed.test:8080/hook http://other.test:8080/\n")
    hook.chmod(0o755)
    workflow = {"sandbox": {"network": LISTED}, "worktree": True, "nodes": {"a": {"run": "touch made"}}}
    ran = run(repo, workflow).exits(0)
    assert served(repo) == ["127.0.0.2:8080 allowed.test:8080 /hook"]
    assert "other.test:8080, for git on " in ran.err
    hook.write_text(f"#!/bin/sh\n{CURL} --fail http://other.test:8080/\n")
    assert "the sandbox blocked other.test:8080; add" in run(repo, workflow).exits(1).error["hint"]


@pytest.mark.parametrize("place", ["home", "project", "linked"])
@pytest.mark.slow
def test_an_agents_api_is_added_from_the_users_settings_but_never_from_the_repositorys(repo, place):
    settings = json.dumps({"env": {"ANTHROPIC_BASE_URL": "http://127.0.0.3:8080"}})
    repo.write(".claude/settings.json", settings)
    own = repo.root / "user/.claude/settings.json"
    own.parent.mkdir()
    if place == "home":
        own.write_text(settings)
    elif place == "linked":
        own.symlink_to(repo.dir / ".claude/settings.json")
    repo.program("claude", f"{CURL} http://127.0.0.3:8080/model >&2; exit 1")
    workflow = {"sandbox": {"network": []}, "worktree": True, "nodes": {"a": {"agent": "claude", "prompt": "Hi."}}}
    ran = run(repo, workflow).exits(1)
    assert bool(served(repo)) == (place == "home") != ("the sandbox blocked 127.0.0.3:8080" in ran.err)


def test_a_websocket_follows_its_upgrade(project):
    head = r"GET http://allowed.test:8080/ HTTP/1.1\r\nHost: allowed.test\r\nUpgrade: websocket\r\n\r\n"
    script = f"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf '{head}frame\\n' >&3; tail -1 <&3"
    assert run_script(project, LISTED, script).exits(0).nodes["a"]["output"] == "FRAME"


def test_it_holds_for_an_ordinary_user_whose_low_ports_go_through_the_proxy(project):
    script = f"id -u; {CURL} http://localhost/low http://allowed.test:8080/named http://other.test:8080/"
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]
    ran = run_script(project, [*LISTED, "localhost:80"], script, through=as_user).exits(0)
    assert ran.nodes["a"]["output"].startswith("1000\n")
    assert served(project) == ["127.0.0.1:80 localhost /low", "127.0.0.2:8080 allowed.test:8080 /named"]


def test_nothing_outlives_a_killed_runner(project):
    project.write("flow.yaml", {"sandbox": {"network": LISTED}, "nodes": {"a": {"run": "touch ready; sleep 1000"}}})
    servers = project.start(*IN_NETWORK, "sandrun", "run", "flow.yaml")
    wait_for((project.dir / "ready").exists)
    (runner,) = psutil.Process(servers.pid).children()
    below = runner.children(recursive=True)
    (socket,) = {word for each in below for word in each.cmdline() if word.startswith("/tmp/sandrun-proxy-")}
    runner.kill()
    wait_for(lambda: not any(is_alive(each.pid) for each in below))
    assert not os.path.exists(socket)


@pytest.mark.slow
def test_attach_gets_the_same_list_and_ctrl_c_reaches_only_the_cli(project):
    result = json.dumps({"type": "result", "result": "Done.", "session_id": "one"})
    project.program("claude", f"test -t 0 && PS1='agent> ' exec bash --norc; echo '{result}'")
    run(project, {"sandbox": {"network": LISTED}, "nodes": {"a": {"agent": "claude", "prompt": "Hi."}}}).exits(0)
    terminal = Terminal(project, f"exec {shlex.join(IN_NETWORK)} sandrun attach last a", columns=250, replies=True)
    terminal.shows("agent>")
    terminal.type(b"\x03")
    terminal.shows("^C")
    terminal.type(f"{CURL} http://allowed.test:8080/attached http://other.test:8080/; exit\n".encode())
    assert "blocked other.test:8080" in terminal.ends(0)
    assert served(project) == ["127.0.0.2:8080 allowed.test:8080 /attached"]


def test_a_failed_expectation_names_the_block_before_it(project):
    node = {"run": f"{CURL} http://other.test/", "expect": {"files": ["fetched"]}}
    ran = run(project, {"sandbox": {"network": []}, "nodes": {"a": node}}).exits(1)
    assert "the sandbox blocked other.test:80" in ran.error["hint"]


def test_a_system_that_forbids_the_second_namespace_is_not_taken_for_a_failed_command(project):
    refusing = '[[ "$*" = *--dev-bind* ]] && { echo not permitted >&2; exit 1; }'
    project.program("bwrap", f'{refusing}; exec {shutil.which("bwrap")} "$@"')
    error = run_script(project, LISTED, "true").exits(1).error
    assert error["type"] == "SandboxError" and "one bwrap to run inside another" in error["hint"]
